"""The checks of check_gpu.py, which starts this file with a check's name and a scratch folder."""

import gc
import io
import math
import random
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from benchmarks import update_alone
from count_memory import fullest_turns
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import train_grpo
from chat_template import ChatTemplate
from envs import Env, Message, Reply, Step
from episode import Episode, Turn
from support.random_models import SHAPES, save_random_model, shrunk
from update import make_optimizer
from verbatim.console import say
from verbatim.hardware import compute_dtype, peak_memory
from verbatim.model_files import quiet_libraries, weight_files
from verbatim.ranks import Ranks
from verbatim.run.inputs import Inputs
from verbatim.run.plan import Job, Plan
from verbatim.run.record import read_metrics
from verbatim.sampling.vllm_engine import VllmEngine
from verbatim.training import tree_attention
from verbatim.training.kernels import Kernels
from verbatim.training.memory import GIB, MemorySettings
from verbatim.training.policy import Policy
from verbatim.training.sharding import ModelConfig
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError, run_script

_ON_GPU = torch.cuda.is_available()
_DTYPE = compute_dtype("auto") if _ON_GPU else torch.float32


def _make_model(name: str, folder: Path, ranks: Ranks) -> Path:
    shape = SHAPES[name] if _ON_GPU else shrunk(SHAPES[name])
    return ranks.on_main(lambda: save_random_model(folder / name, shape, ranks.device))


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise UserError(problem)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


# ---- tree ----


@dataclass
class _Computed:
    logprobs: torch.Tensor  # [tokens]
    gradient: torch.Tensor  # [all weights]

    def errors_against(self, exact: "_Computed") -> tuple[float, float]:
        """The mean error of a log-prob, and the gradient's error as a share of its norm."""
        logprob_error = (self.logprobs.cpu() - exact.logprobs.cpu()).abs().mean()
        gradient_error = (self.gradient - exact.gradient).norm() / exact.gradient.norm()
        return float(logprob_error), float(gradient_error)


def _check_tree(folder: Path, ranks: Ranks) -> None:
    """Compare the tree with fp32. bf16 is never exact, so it may be as far off as plain passes are, with some room."""
    batch = TokenBatch(_forking_episodes())
    advantages = torch.randn(batch.size, generator=torch.Generator().manual_seed(0)).to(ranks.device)
    for name in ("Qwen3-0.6B", "Gemma-3-1B", "gpt-oss-20b", "Qwen3.5-0.8B"):
        model = _make_model(name, folder, ranks)
        exact = _on_plain_passes(model, torch.float32, batch, advantages)
        plain_errors = _on_plain_passes(model, _DTYPE, batch, advantages).errors_against(exact)
        # Only the plain products go through this function, so a call of it shows that flash attention was not used.
        with mock.patch.object(tree_attention, "_attend", wraps=tree_attention._attend) as plain_products:
            tree_errors = _on_tree(model, ranks, batch, advantages).errors_against(exact)
        kernel = "plain products" if plain_products.called else "flash attention"
        say(
            f"  {name}, {kernel}: against fp32, log-probs are off by {tree_errors[0]:.2g} and the gradient by "
            f"{tree_errors[1]:.2g}. Plain passes are off by {plain_errors[0]:.2g} and {plain_errors[1]:.2g}."
        )
        for tree_error, plain_error in zip(tree_errors, plain_errors, strict=True):
            _require(tree_error <= 2 * plain_error + 1e-4, f"{name} is computed wrongly on the tree.")
        _require(torch.float32 == _DTYPE or not plain_products.called, f"{name} did not get flash attention.")
        shutil.rmtree(model)
        _free_memory()


def _forking_episodes() -> list[Episode]:
    """A shared prompt that is longer than the models' windows, and second turns that append or rewrite."""
    ids = update_alone.ids
    prompt = ids(150)
    episodes = []
    for index in range(3):
        first = update_alone.turn(prompt, ids(20 + 30 * index))
        history = first.sampled_ids[-5:] if index % 2 else first.sampled_ids
        second = update_alone.turn(prompt + history + ids(10), ids(25))
        episodes.append(Episode(0, turns=[first, second]))
    return episodes


def _on_plain_passes(folder: Path, dtype: torch.dtype, batch: TokenBatch, advantages: torch.Tensor) -> _Computed:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model.to(advantages.device)
    logprobs = torch.cat([_plain_logprobs(model, turn) for _, turn in batch.turns(batch.everything)])
    (logprobs * advantages).sum().backward()
    gradients = [weight.grad.float().flatten() for _, weight in sorted(model.named_parameters())]
    return _Computed(logprobs.detach(), torch.cat(gradients))


def _plain_logprobs(model: Any, turn: Turn) -> torch.Tensor:
    ids = torch.tensor(turn.prompt_ids + turn.sampled_ids, device=model.device)
    start = len(turn.prompt_ids)
    logits = model(ids[None]).logits[0, start - 1 : -1].float()  # [sampled ids, vocabulary]
    return logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def _on_tree(folder: Path, ranks: Ranks, batch: TokenBatch, advantages: torch.Tensor) -> _Computed:
    policy = Policy(ModelConfig(folder, _DTYPE), ranks)
    _require(policy.tree_obstacle is None, f"{folder.name} is not on the tree: it has {policy.tree_obstacle}.")

    def loss(logprobs: torch.Tensor, entropy: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return (logprobs * advantages[tokens]).sum()

    scores = policy.score(batch.turns(batch.everything), batch.size, loss)
    gradients = [weight.grad.to_local().flatten() for _, weight in sorted(policy.model.named_parameters())]
    return _Computed(scores.outputs, torch.cat(gradients))


# ---- train and vllm ----


class Dice(Env):
    """An env in which each reply seeds its own reward, since a random model says nothing that could be scored."""

    @classmethod
    def tasks(cls, split: str) -> list[dict[str, Any]]:
        return [{"text": f"Task {number}. " * 8} for number in range(64)]

    def reset(self, task: dict[str, Any]) -> list[Message]:
        return [{"role": "user", "content": task["text"]}]

    def step(self, reply: Reply) -> Step:
        return Step(reward=random.Random(reply.text).random(), observation="Again.")


def _train(model: Path, out: Path, ranks: Ranks, *flags: str) -> list[dict[str, Any]]:
    """Train, and return each step's metrics. The run stops by itself if the trainer and the engine disagree."""
    common = f"--group-size 4 --prompts-per-step {2 * ranks.count} --max-turns 2 --max-turn-tokens 16 --batched"
    common += f" --max-context-tokens 512 --eval-every 0 --lr 1e-4 --dtype {str(_DTYPE).removeprefix('torch.')}"
    places = ["--model", str(model), "--out", str(out), "--env", f"{__file__}:Dice"]
    with redirect_stdout(io.StringIO()):
        status = train_grpo.main([*places, *common.split(), *flags])
    _require(status == 0, "the run was stopped.")
    ranks.gather(None)  # Rank 0 is the last to finish writing.
    _free_memory()
    return read_metrics(out)


def _check_training(folder: Path, ranks: Ranks) -> None:
    model = _make_model("Qwen3-0.6B", folder, ranks)
    flags = ["--engine", "transformers", "--algo", "ppo", "--kl-coef", "0.01", "--steps", "2", "--save-every", "1"]
    whole = _train(model, folder / "whole", ranks, *flags)[-1]
    say(f"  PPO with a KL on {ranks.count} x {ranks.device.type}: the gap is {whole['policy/logprob_gap']:.2g}.")

    second_step = shutil.ignore_patterns("step-000002", "model")
    ranks.on_main(lambda: shutil.copytree(folder / "whole", folder / "resumed", ignore=second_step))
    resumed = _train(model, folder / "resumed", ranks, *flags, "--offload")[-1]
    for name in ("policy/grad_norm", "critic/grad_norm"):
        is_close = abs(resumed[name] - whole[name]) < 0.02 * whole[name]
        _require(is_close, f"after a resume, {name} is {resumed[name]:.4g}. Without one it was {whole[name]:.4g}.")

    start = _flat_weights(model)
    moved = _flat_weights(folder / "whole" / "model") - start
    moved_again = _flat_weights(folder / "resumed" / "model") - start
    difference = float((moved_again - moved).norm() / moved.norm())
    say(f"  Resumed with --offload, the weights differ by {difference:.2g} of the way that they have moved.")
    _require(difference < 0.05, "the resumed run took another step than the one that never stopped.")


def _flat_weights(folder: Path) -> torch.Tensor:
    weights: dict[str, torch.Tensor] = {}
    for file in weight_files(folder):
        weights |= load_file(file)
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


def _check_vllm(folder: Path, ranks: Ranks) -> None:
    freed_gib = []
    real_sleep = VllmEngine.sleep

    def measured_sleep(engine: VllmEngine) -> None:
        free_before = _free_gib()
        real_sleep(engine)
        freed_gib.append(_free_gib() - free_before)

    model = _make_model("Qwen3-0.6B", folder, ranks)
    flags = ["--engine", "vllm", "--steps", "3", "--gpu-memory-fraction", "0.3", "--cpu-kv-cache-gib", "0.05"]
    with mock.patch.object(VllmEngine, "sleep", measured_sleep):
        rows = _train(model, folder / "run", ranks, *flags)
    gaps = ", ".join(f"{row['policy/logprob_gap']:.2g}" for row in rows)
    say(f"  The gaps of three steps are {gaps}. A sync takes {rows[-1]['time/sync']:.2g} s.")
    if _ON_GPU:
        say(f"  Each sleep frees at least {min(freed_gib):.1f} GiB.")
        share_gib = 0.3 * torch.cuda.mem_get_info()[1] / 2**30
        _require(min(freed_gib) > share_gib / 2, "vLLM kept most of its memory while it slept.")


def _free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 if _ON_GPU else 0.0


def _check_adapter(folder: Path, ranks: Ranks) -> None:
    """The start-up trial stops the run if vLLM ignores the adapter, and the gap if it loses one when it sleeps."""
    model = _make_model("Qwen3-0.6B", folder, ranks)
    flags = ["--engine", "vllm", "--steps", "2", "--lora-rank", "8", "--lr", "1e-3", "--dtype", "bfloat16"]
    rows = _train(model, folder / "run", ranks, *flags, "--cpu-kv-cache-gib", "0.05")
    say(f"  With a LoRA adapter in vLLM, the gap after a step is {rows[-1]['policy/logprob_gap']:.2g}.")


# ---- memory ----


def _check_memory(folder: Path, ranks: Ranks) -> None:
    """Take the fullest step that the plan allows for, and compare torch's peak with it."""
    model = _make_model("Qwen2.5-1.5B", folder, ranks)
    context = 16384 if _ON_GPU else 64
    common = f"--engine transformers --env none --max-context-tokens {context} --micro-batch-tokens {context // 4}"
    common += " --activation-checkpointing --dtype bfloat16"
    cases = ["--offload-optimizer", "--lora-rank 16"]
    if ranks.count % 2 == 0:
        cases.append("--sequence-parallel 2")
    for case in cases:
        args = train_grpo.parse(["--model", str(model), *common.split(), *case.split()])
        job = Job.from_flags(args, has_critic=False)
        settings = MemorySettings(**{field.name: getattr(args, field.name) for field in fields(MemorySettings)})
        planned = Plan(job, settings, ranks.count, ranks.per_node, capacity=0).phases["update"] / GIB
        config = Inputs(args, ranks, ChatTemplate, None, args.model).model_config(make_optimizer)
        policy = Policy(config, ranks, lora_rank=args.lora_rank)
        turns = fullest_turns(args.micro_batch_tokens, context, 2 * ranks.count // args.sequence_parallel)
        if _ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        policy.score(turns, sum(turn.sampled_count for _, turn in turns), lambda logprobs, *_: logprobs.sum())
        _require(math.isfinite(policy.step(lr=1e-6)), f"with {case}, the gradient is not finite.")
        if _ON_GPU:
            measured = torch.cuda.max_memory_allocated() / GIB
            say(f"  With {case}, the plan says {planned:.1f} GiB, and the peak is {measured:.1f}.")
            _require(measured < 1.1 * planned, "the update took over a tenth more memory than planned.")
        del policy
        _free_memory()


# ---- speed ----


def _check_speed(folder: Path, ranks: Ranks) -> None:
    groups = 8 if _ON_GPU else 1
    prompt_tokens = 512 if _ON_GPU else 32
    reply_tokens = prompt_tokens // 2
    episodes = []
    for group in range(groups):
        prompt = update_alone.ids(prompt_tokens)
        for _ in range(8):
            episodes.append(Episode(group, turns=[update_alone.turn(prompt, update_alone.ids(reply_tokens))]))
    model = "Qwen2.5-1.5B's shape" if _ON_GPU else "A tiny model"
    say(f"  {model}, {groups} x 8 episodes, prompts of {prompt_tokens} and replies of {reply_tokens}:")

    policy = update_alone.load_policy(_make_model("Qwen2.5-1.5B", folder, ranks), _DTYPE)
    products = update_alone.matrix_products(8192 if _ON_GPU else 512, policy)
    on_tree = partial(update_alone.update, policy, episodes, True)
    on_rows = partial(update_alone.update, policy, episodes, False)
    tree, rows, peak = update_alone.alternate([on_tree, on_rows, products], repeats=3)
    tree_seconds, tree_tokens = tree
    row_seconds, _ = rows
    peak_seconds, peak_operations = peak
    rate = 6 * policy.model.num_parameters() * tree_tokens / tree_seconds
    peak_rate = peak_operations / peak_seconds
    memory = peak_memory()
    say(f"  The update computes {tree_tokens / tree_seconds:,.0f} tokens a second.")
    say(f"  That is {rate / peak_rate:.0%} of the matrix-product peak of {peak_rate / 1e12:.3g} TFLOP/s.")
    speedup = row_seconds / tree_seconds
    say(f"  The tree is {speedup:.2f}x as fast as rows: {tree_seconds:.3g} s against {row_seconds:.3g} s.")
    say(f"  Peak memory is {memory.get('memory/gpu_gib', memory['memory/host_gib']):.1f} GiB.")
    _time_kernels(policy, episodes)

    del policy, products, on_tree, on_rows
    _free_memory()
    context = 30_000 if _ON_GPU else 300
    say(f"  One episode of {context:,} tokens whose reasoning is dropped, with --activation-checkpointing:")
    policy = update_alone.load_policy(folder / "Qwen2.5-1.5B", _DTYPE, activation_checkpointing=True)
    _time_kernels(policy, [update_alone.long_episode(context)])


def _time_kernels(policy: Policy, episodes: list[Episode]) -> None:
    """The update on the plain path, and with each kernel that the start-up probe has let in."""
    chosen = policy.kernels
    variants = {"On the plain path": Kernels()}
    if chosen.compiled:
        variants["With torch.compile"] = Kernels(compiled=True)
    if chosen.flash:
        variants[f"With {chosen.flash}"] = Kernels(flash=chosen.flash)
    if chosen.compiled and chosen.flash:
        variants["With both"] = chosen

    def update(kernels: Kernels) -> int:
        policy.kernels = kernels
        return update_alone.update(policy, episodes, as_tree=True)

    timings = update_alone.alternate([partial(update, kernels) for kernels in variants.values()], repeats=3)
    plain_seconds, _ = timings[0]
    for name, (seconds, _) in zip(variants, timings, strict=True):
        say(f"  {name}, it takes {seconds:.3g} s, which is {plain_seconds / seconds:.2f}x as fast.")


def _main() -> None:
    check, folder = sys.argv[1:]
    quiet_libraries()
    disable_progress_bar()
    checks = {
        "tree": _check_tree,
        "train": _check_training,
        "vllm": _check_vllm,
        "adapter": _check_adapter,
        "memory": _check_memory,
        "speed": _check_speed,
    }
    checks[check](Path(folder), Ranks())


if __name__ == "__main__":
    run_script(_main)
