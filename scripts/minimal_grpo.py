"""Multi-turn GRPO in one file, to read from top to bottom and to copy. Of this repo it imports only `envs`.

    python scripts/minimal_grpo.py                      # teaches a 135M model to use a calculator
    torchrun --nproc-per-node 8 scripts/minimal_grpo.py --model Qwen/Qwen2.5-1.5B-Instruct --env gsm8k --lr 1e-6

A step plays a group of episodes for each task, pushes the tokens of each group's better episodes up and those of its
worse ones down, and gives the new weights to vLLM. An episode is the very ids that vLLM was given and that it
returned. Text is never tokenized twice, so each token is trained in the context that it was sampled in.

train_grpo.py has the same gradient by default. It adds:
  - any chat template, also one that rewrites history, and text that cannot forge a control token
  - tools, agents, images, data files, and rewards for a whole group
  - envs that run at once, with timeouts, and whose failure costs only their episode
  - a prefix tree, which computes a shared prompt once, and no pass at all for a tied group
  - exact checks of each context and each sync, where this file only compares log-probs
  - other estimators and losses, a critic, a KL, LoRA, and several optimizer steps for a rollout
  - models with experts or recurrent layers, and models that are too large for one GPU or one host
  - checkpoints, resuming and logs
"""

import argparse
import asyncio
import copy
import inspect
import os
import random
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # vLLM runs in this process, where it can take our tensors.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import envs

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MAX_CORRECTION = 2.0
REPLY_MARK = "verbatimreply"  # It stands in for a reply, to find what the template writes after one.


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A model's name on the Hub, or its folder.")
    add("--env", default="calculator", help="A built-in env, or file.py:Class.")
    add("--out", help="Save the trained model in this folder.")
    add("--steps", type=int, default=12, help="The number of steps.")
    add("--prompts-per-step", type=int, default=8, help="The number of tasks in a step, over all ranks.")
    add("--group-size", type=int, default=8, help="The number of episodes for each task.")
    add("--max-turns", type=int, default=3, help="The most replies in an episode.")
    add("--max-turn-tokens", type=int, default=32, help="The most sampled tokens in a reply.")
    add("--max-context-tokens", type=int, default=1024, help="The most tokens in an episode.")
    add("--micro-batch-episodes", type=int, default=4, help="The number of episodes in one forward pass.")
    add("--eval-tasks", type=int, default=128, help="How many held-out tasks to play before and after. 0 plays none.")
    add("--lr", type=float, default=2e-5, help="The learning rate.")
    add("--seed", type=int, default=0, help="The seed for the order of the tasks, and for sampling.")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if ON_GPU else "float32", help="The precision.")
    args = parser.parse_args(argv)
    if args.group_size < 2:
        parser.error("--group-size must be at least 2, since GRPO compares the episodes of a group.")
    if args.prompts_per_step % int(os.environ.get("WORLD_SIZE", "1")):
        parser.error("the number of ranks must divide --prompts-per-step.")
    return args


# ---- Playing episodes ----


@dataclass
class Episode:
    ids: list[int]  # each prompt, reply and observation, in order
    sampled_at: list[int] = field(default_factory=list)  # the places in `ids` that the model wrote
    logprobs: list[float] = field(default_factory=list)  # vLLM's, one for each of those
    reward: float = 0.0


class Player:
    """Plays episodes of one env on vLLM."""

    def __init__(self, args: argparse.Namespace, llm: Any, tokenizer: Any) -> None:
        self.args = args
        self.llm = llm
        self.tokenizer = tokenizer
        self.env_class = envs.load(args.env)
        self.seeds = random.Random(f"{args.seed}/{dist.get_rank()}")
        self.loop = asyncio.new_event_loop()

    def play(self, tasks: list[dict[str, Any]]) -> list[Episode]:
        """An episode for each task. Those that are still going take each turn together."""
        games = [self.env_class() for _ in tasks]
        openings = [self.reset(env, task) for env, task in zip(games, tasks, strict=True)]
        episodes = [Episode(self.encode(self.render(opening))) for opening in openings]
        if max(len(episode.ids) for episode in episodes) >= self.args.max_context_tokens:
            sys.exit("error: a prompt leaves no room for a reply. Raise --max-context-tokens.")

        playing = list(zip(episodes, games, openings, strict=True))
        for _ in range(self.args.max_turns):
            replies = self.sample([episode for episode, _, _ in playing])
            going_on = []
            for (episode, env, opening), text in zip(playing, replies, strict=True):
                step = self.result(env.step(envs.Reply(text, text.strip())))
                episode.reward += step.reward
                if step.context is not None:
                    sys.exit("error: this env replaces its context. Train it with train_grpo.py.")
                if not step.done and self.observe(episode, opening, as_messages(step.observation)):
                    going_on.append((episode, env, opening))
            playing = going_on
        for env in games:
            self.result(env.close())
        return episodes

    def sample(self, episodes: list[Episode]) -> list[str]:
        """Add a reply to each episode. Returns their texts, which only the env sees."""
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": episode.ids} for episode in episodes]
        settings = [
            SamplingParams(max_tokens=self.args.max_turn_tokens, logprobs=0, seed=self.seeds.getrandbits(62))
            for _ in episodes
        ]
        with nullcontext() if ON_GPU else torch.compiler.set_stance("force_eager"):  # A CPU may have no compiler.
            outputs = self.llm.generate(prompts, settings, use_tqdm=False)
        texts = []
        for episode, output in zip(episodes, outputs, strict=True):
            (reply,) = output.outputs
            for id, logprobs in zip(reply.token_ids, reply.logprobs, strict=True):
                episode.sampled_at.append(len(episode.ids))
                episode.ids.append(id)
                episode.logprobs.append(logprobs[id].logprob)
            texts.append(reply.text)
        return texts

    def observe(self, episode: Episode, opening: list[envs.Message], observed: list[envs.Message]) -> bool:
        """Append what the template writes between a reply and the next one. Returns whether there was room."""
        stand_in = {"role": "assistant", "content": REPLY_MARK}
        added = self.encode(self.render([*opening, stand_in, *observed]).partition(REPLY_MARK)[2])
        if added[0] == episode.ids[-1]:  # The model has ended its turn itself.
            added = added[1:]
        episode.ids += added
        return len(episode.ids) < self.args.max_context_tokens

    def reset(self, env: envs.Env, task: dict[str, Any]) -> list[envs.Message]:
        opening = self.result(env.reset(copy.deepcopy(task)))
        scores_groups = inspect.getattr_static(env, "score_group") is not vars(envs.Env)["score_group"]
        has_limits = env.limits != envs.Limits() or type(env).cut_short is not envs.Env.cut_short
        if env.tools or scores_groups or isinstance(env, envs.AgentEnv) or has_limits:
            sys.exit("error: this env has tools, limits, an agent or a group's reward. Train it with train_grpo.py.")
        return as_messages(opening)

    def render(self, messages: list[envs.Message]) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)  # The template writes any BOS itself.

    def result(self, returned: Any) -> Any:
        """An env's methods may be async."""
        return self.loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned


def as_messages(given: str | list[envs.Message]) -> list[envs.Message]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


# ---- Learning from them ----


def advantages_of(episodes: list[Episode], group_size: int) -> list[float]:
    """GRPO (Shao et al., 2024): each episode's reward, standardised within its group."""
    advantages = []
    for start in range(0, len(episodes), group_size):
        rewards = [episode.reward for episode in episodes[start : start + group_size]]
        advantages += [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
    return advantages


def logprobs_of(model: Any, episodes: list[Episode]) -> list[torch.Tensor]:
    """For each episode, the trainer's log-prob of each sampled token."""
    rows = [torch.tensor(episode.ids[: episode.sampled_at[-1] + 1]) for episode in episodes]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(DEVICE)  # No token sees the padding after it.
    first = min(episode.sampled_at[0] for episode in episodes) - 1  # The prompts need no logits.
    logits = model(ids, use_cache=False, logits_to_keep=ids.size(1) - first).logits  # [episodes, places, vocabulary]
    logprobs = []
    for episode, own_ids, own_logits in zip(episodes, ids, logits, strict=True):
        places = torch.tensor(episode.sampled_at, device=DEVICE)
        predicting = own_logits[places - 1 - first].float()  # A token is predicted at the place before it.
        logprobs.append(-torch.nn.functional.cross_entropy(predicting, own_ids[places], reduction="none"))
    return logprobs


def add_gradient(model: Any, episodes: list[Episode], group_size: int, micro_batch_episodes: int) -> float:
    """The backward passes of this rank's episodes. Returns the mean gap between the trainer's log-probs and vLLM's."""
    advantages = advantages_of(episodes, group_size)
    token_count = total(sum(len(episode.sampled_at) for episode in episodes))
    gap = 0.0
    for start in range(0, len(episodes), micro_batch_episodes):
        batch = episodes[start : start + micro_batch_episodes]
        terms = []
        for episode, advantage, logprobs in zip(batch, advantages[start:], logprobs_of(model, batch), strict=False):
            log_ratio = logprobs.detach() - torch.tensor(episode.logprobs, device=DEVICE)
            correction = log_ratio.exp().clamp(max=MAX_CORRECTION)  # vLLM rounds otherwise than the trainer does.
            # With one optimizer step for each rollout, PPO's ratio is 1, and its gradient is that of this term.
            terms.append(-advantage * (correction * logprobs).sum())
            gap += float(log_ratio.abs().sum())
        # FSDP averages gradients over ranks; undo that, since token_count is already global.
        loss = torch.stack(terms).sum() * dist.get_world_size() / token_count
        loss.backward()
    return total(gap) / token_count


def total(value: float) -> float:
    """The sum over all ranks."""
    tensor = torch.tensor(float(value), device=DEVICE)
    dist.all_reduce(tensor)
    return float(tensor)


# ---- The trainer and the engine, which take turns on the same devices ----


def join_ranks() -> None:
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)  # torchrun sets these, and vLLM reads them too.
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank = int(os.environ["RANK"])
    count = int(os.environ["WORLD_SIZE"])
    if count == int(os.environ.get("LOCAL_WORLD_SIZE", count)):  # One machine needs only loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    store = dist.HashStore() if count == 1 else None
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=count)


def start_vllm(args: argparse.Namespace) -> Any:
    from vllm import LLM

    options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.5}
    if not ON_GPU:
        options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "block_size": 32}
        options["enable_chunked_prefill"] = False  # On a CPU it fails for seeded requests.
    return LLM(
        args.model,
        dtype=args.dtype,
        max_model_len=args.max_context_tokens,
        distributed_executor_backend="external_launcher",  # Each of our ranks has an engine of its own.
        generation_config="vllm",  # The checkpoint's top-k or repetition penalty must not apply.
        **options,
    )


def load_policy(name: str, dtype: str) -> Any:
    """fp32 weights, sharded over the ranks. It stays in eval mode, since dropout would part it from vLLM."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(getattr(torch, dtype), reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def sync(model: Any, llm: Any) -> None:
    """Give vLLM the trainer's weights, one whole tensor at a time."""

    def whole_weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in model.named_parameters():
            yield name, weight.detach().to(llm.model_config.dtype).full_tensor()

    if ON_GPU:
        torch.cuda.empty_cache()
        llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": whole_weights()})
    if not ON_GPU:  # A CPU's kernels read a repacked copy of a tied head, which the reload leaves stale.
        llm.apply_model(lambda served: served.lm_head.quant_method.process_weights_after_loading(served.lm_head))
    llm.reset_prefix_cache()  # The old weights computed it.


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    env_class = envs.load(args.env)
    train_tasks = env_class.tasks("train")
    eval_tasks = list(env_class.tasks("eval"))[: args.eval_tasks] if args.eval_tasks else []
    join_ranks()
    rank = dist.get_rank()
    own = slice(rank, None, dist.get_world_size())  # this rank's share of some tasks

    llm = start_vllm(args)  # It comes first, since it sizes its cache from the memory that is free.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    player = Player(args, llm, tokenizer)
    model = load_policy(args.model, args.dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0, fused=True)
    max_gap = 0.01 if args.dtype == "float32" else 0.15

    def report(label: str, episodes: list[Episode], more: str = "") -> None:
        reward = total(sum(episode.reward for episode in episodes)) / total(len(episodes))
        if rank == 0:
            print(f"{label}  reward {reward:.3f}{more}", flush=True)

    if eval_tasks:
        report("held out, before", player.play(eval_tasks[own]))
    for step in range(1, args.steps + 1):
        tasks = random.Random(f"{args.seed}/{step}").choices(train_tasks, k=args.prompts_per_step)
        episodes = player.play([task for task in tasks[own] for _ in range(args.group_size)])
        if ON_GPU:
            llm.sleep(level=1)

        gap = add_gradient(model, episodes, args.group_size, args.micro_batch_episodes)
        if not gap <= max_gap:  # NaN fails this too.
            sys.exit(f"error: the trainer's log-probs differ from vLLM's by {gap:.3g}, so it would learn wrongly.")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        sync(model, llm)
        report(f"step {step}", episodes, f"  gap {gap:.1e}")
    if eval_tasks:
        report("held out, after", player.play(eval_tasks[own]))

    if args.out:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if rank == 0:
            model.save_pretrained(args.out, state_dict=weights)
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
