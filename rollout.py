"""The multi-turn env loop. As a script, it evaluates a model without training, and shows episodes:

python rollout.py --env calculator --eval-tasks 16
python rollout.py --env calculator --play
python rollout.py --model runs/mine/model --env gsm8k --eval-data test.jsonl --eval-samples 8
python rollout.py --run runs/mine --model runs/mine/checkpoints/step-000020
"""

import argparse
import asyncio
import gc
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from checkpoint import export_checkpoint
from envs import GroupInfo
from episode import Episode
from verbatim.console import say
from verbatim.data.tasks import DataOptions, Task, content_hash, load_tasks
from verbatim.disk import files_by_step
from verbatim.loading import remembering_start_folder
from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags, startup
from verbatim.run.branches import is_checkpoint, run_and_step_of, take_as_defaults
from verbatim.run.by_hand import Keyboard, readable_template, show_outcome
from verbatim.run.folder import flags_at, read_config
from verbatim.run.metrics import summarise_evaluation
from verbatim.sampling.conversation import Conversation, Group, Key, RolloutConfig
from verbatim.sampling.group_rewards import GroupScorer
from verbatim.user_error import UserError, run_script
from verbatim.workers.calls import fail, reset_env, step_env
from verbatim.workers.placement import worker_for
from verbatim.workers.threads import Worker, run_on

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.run.setup import Setup
    from verbatim.sampling.engine import Engine
    from verbatim.sampling.reward_model import RewardModel
    from verbatim.sampling.sampler import Sampler

# ---- Playing episodes. All of a step's run at once, and at each `await` the others go on ----


@dataclass
class Rules:
    """What all the groups of a rollout are played and scored by."""

    template: ChatTemplate
    config: RolloutConfig
    info: GroupInfo
    reward_model: "RewardModel | None" = None
    has_hints: bool = False
    hint_column: str | None = None  # Without one, hints come from the env.


async def play(episode: Episode, task: Task, key: Key, env: Worker, sampler: "Sampler", rules: Rules) -> None:
    """Fill in `episode`, turn by turn. Its seeds derive from `key`.

    `env.call(function, *args)` runs `function(the_env, *args)` on the env's own thread, or in its process.
    """
    opening = await env.call(reset_env, task.row)
    config = rules.config.within(opening.limits)
    if opening.is_agent:  # It has a loop of its own, and each of its calls to the endpoint is a turn.
        from verbatim.agents.play import play_agent

        return await play_agent(episode, task.row, key, env, sampler, rules.template, config)

    conversation = Conversation(episode, task.row, key, opening, rules.template, config)
    while conversation.has_room:
        turn = await sampler.sample(conversation.request(), key)  # The engine's sample,
        reply = conversation.add_reply(turn)
        step = await env.call(step_env, reply)  # the env's step,
        episode.add_step(step)
        if step.done or len(episode.turns) == config.max_turns:
            episode.stop_reason = "done" if step.done else "max_turns"
            return
        conversation.add_observation(step)  # and the next prompt.
    episode.stop_reason = "context"


async def play_episode(task: Task, key: Key, sampler: "Sampler", rules: Rules) -> Episode:
    """Open an env, `play` and close it. An env's failure ends only its episode, and an error of ours the rollout."""
    episode = Episode(0, task.env_name, task=task.record, task_id=task.id, source=task.source)
    async with sampler.slot():
        env = worker_for(task.env_class, rules.config.env_timeout, rules.config.env_processes)
        try:
            await env.open(task.make_env)
            await play(episode, task, key, env, sampler, rules)
        except UserError as error:
            fail(episode, error)
        finally:
            try:
                await env.close()
            except UserError as error:  # The rewards are in by now, and still hold.
                episode.error = episode.error or f"in close(): {error}"
    return episode


async def play_group(group: Group, sampler: "Sampler", rules: Rules) -> list[Episode]:
    """A task's episodes, and then the rewards and hints that come once all of them have ended."""
    keys = [(*group.key, number) for number in range(group.size)]
    episodes = await asyncio.gather(*(play_episode(group.task, key, sampler, rules) for key in keys))

    scorer = GroupScorer(group.task, rules.template, rules.config, replace(rules.info, seed=content_hash(keys[0])))
    await scorer.add_rewards(episodes)
    if rules.has_hints:
        await scorer.add_hints(episodes, rules.hint_column)
    if rules.reward_model:
        await rules.reward_model.add_scores(episodes)
    return episodes


# ---- From the flags to the tasks, the rules and the sampler ----


class Rollout:
    """A run's tasks, and the rules that they are played by. Making one checks all that it can without weights."""

    def __init__(self, args: argparse.Namespace, setup: "Setup", splits: list[str], needs_reward: bool = True) -> None:
        self._args = args
        self._setup = setup
        self._engine_name = startup.choose_engine(args.engine, args.tensor_parallel, args.engine_kwargs)
        template = setup.template
        options = DataOptions(
            weights=args.data_weights,
            reward_weights=args.reward_weights,
            skip_bad_rows=args.skip_bad_rows,
            needs_reward=needs_reward,
            check_row=lambda row: startup.refuse_rendered(template, row),
            check_takes_images=template.image_processor,
            record=setup.data_record,
            check_settings=[setup.model_folder, template.source, template.kwargs, args.raw_prompts],
        )
        self.tasks = load_tasks(splits, args.env, args.env_kwargs, args.data, args.eval_data, options)
        config = _config_of(args, setup.max_context_tokens)
        info = GroupInfo(env_processes=args.env_processes, reward_weights=args.reward_weights)
        self.rules = Rules(template, config, info, self._make_reward_model())
        setup.ranks.on_main(lambda: startup.try_tasks(self.tasks, template, config))
        self.has_images = any(setup.ranks.gather(template.has_met_images))
        if self.has_images and args.engine_kwargs.get("language_model_only"):
            raise UserError('the tasks have images, and --engine-kwargs has "language_model_only". Leave that out.')

    @contextmanager
    def started(self, lora_rank: int = 0) -> Iterator["Sampler"]:
        """Load the engine, and close it at the end."""
        from verbatim.sampling.sampler import Sampler

        args = self._args
        ranks = self._setup.ranks
        self._announce()
        engine = self._make_engine(lora_rank)
        with ExitStack() as stack:
            if ranks.count == 1:  # Then it can be closed after an error too, which makes room for another run.
                stack.callback(engine.close)
            # A full garbage collection would walk all of the libraries' objects, for a fifth of a second each time.
            gc.freeze()
            stack.callback(gc.unfreeze)
            yield stack.enter_context(
                closing(Sampler(engine, self._play_group, args.max_running_episodes, args.batched))
            )
        if ranks.count > 1:
            ranks.gather(None)  # No rank may leave while another still talks to it.
            engine.close()

    def evaluate(self, sampler: "Sampler") -> tuple[list[Episode], dict[str, float]]:
        """The same tasks and seeds each time, so that a change in reward comes from the weights."""
        args = self._args
        tasks = enumerate(self.tasks["eval"].sample(args.eval_tasks))
        groups = [Group(task, (args.seed, "eval", number), args.eval_samples, True) for number, task in tasks]
        episodes = sampler.play(groups)
        return episodes, summarise_evaluation(episodes, args.eval_samples, args.eval_pass_reward)

    async def _play_group(self, group: Group, sampler: "Sampler") -> list[Episode]:
        args = self._args
        info = replace(self.rules.info, step=sampler.engine.version, is_evaluation=group.is_evaluation)
        config = self.rules.config
        if group.is_evaluation:
            temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
            config = replace(config, temperature=temperature, top_p=args.eval_top_p)
        return await play_group(group, sampler, replace(self.rules, config=config, info=info))

    def _make_engine(self, lora_rank: int) -> "Engine":
        from verbatim.sampling.engine import EngineConfig
        from verbatim.sampling.transformers_engine import TransformersEngine
        from verbatim.sampling.vllm_engine import VllmEngine

        args = self._args
        config = EngineConfig(
            model=self._setup.model_folder,
            dtype=self._setup.dtype,
            max_context_tokens=self.rules.config.max_context_tokens,
            stop_ids=self.rules.template.stop_ids,
            stop_strings=args.stop,
            seed=args.seed,
            gpu_memory_fraction=args.gpu_memory_fraction,
            cpu_kv_cache_gib=args.cpu_kv_cache_gib,
            kwargs=args.engine_kwargs,
            processor_kwargs=args.processor_kwargs,
            lora_rank=lora_rank,
        )
        engine_class = VllmEngine if self._engine_name == "vllm" else TransformersEngine
        return engine_class(config, self._setup.ranks)

    def _make_reward_model(self) -> "RewardModel | None":
        args = self._args
        if not args.reward_model:
            return None
        from verbatim.sampling.reward_model import Colocated, Pool

        setup = self._setup
        urls = args.reward_model_url
        folder = setup.fetch_model("reward_model", args.reward_model, weights=not urls).folder
        if urls:
            return Pool(args.reward_model, folder, args.reward_model_weight, urls, args.reward_model_timeout)
        return Colocated(args.reward_model, folder, args.reward_model_weight, setup.dtype, setup.ranks.device)

    def _announce(self) -> None:
        """Say what is about to be sampled, and what about it may surprise."""
        args = self._args
        setup = self._setup
        dtype = str(setup.dtype).removeprefix("torch.")
        devices = f"{setup.ranks.count} x {setup.ranks.device.type}"
        counts = " and ".join(f"{len(tasks):,} {split}" for split, tasks in self.tasks.items())
        say(f"{args.model} in {dtype} on {devices}, {self._engine_name} engine, {counts} tasks")
        notes = list(setup.data_record.notes)
        if args.engine == "auto" and self._engine_name != "vllm":
            notes.append("vLLM is not installed, so the slower transformers engine samples.")
        notes += startup.notes_on_data(self.tasks, args.env, args.data, args.eval_data)
        notes += startup.notes_on_template(setup.template, self.rules.config)
        for note in notes:
            say(f"note: {note}")


def _config_of(args: argparse.Namespace, max_context_tokens: int) -> RolloutConfig:
    return RolloutConfig(
        max_turns=args.max_turns,
        max_turn_tokens=args.max_turn_tokens,
        max_context_tokens=max_context_tokens,
        temperature=args.temperature,
        stop=args.stop,
        retokenize=args.retokenize,
        single_message=args.single_message,
        env_timeout=args.env_timeout,
        env_processes=args.env_processes,
        raw_prompts=args.raw_prompts,
        agent_host=args.agent_host,
    )


# ---- The script ----


# fmt: off
def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    shared_flags.add_rollout_flags(parser)
    add = parser.add_argument_group("run").add_argument
    add("--run", metavar="FOLDER",
        help="Take this run's flags as the defaults, and its newest weights unless --model names others. "
             "--model may be a checkpoint.")
    add("--out", metavar="FOLDER", help="Also write the metrics and the episodes to this folder.")
    add("--seed", type=shared_flags.COUNT_OR_ZERO, default=0, help="The seed for sampling.")
    add("--log-episodes", type=shared_flags.COUNT_OR_ALL, default=-1,
        help="How many episodes to write to --out. -1 writes all.")
    add("--show-episodes", type=shared_flags.COUNT_OR_ALL, default=2,
        help="How many episodes to print, each of another task. -1 prints all.")
    add("--play", action="store_true",
        help="Type the replies yourself, and see the env's observations and rewards. No model is loaded.")
    add("--wandb-project", help="Also log to this project of Weights & Biases.")
    args = parser.parse_args(argv)
    if args.run:
        _take_flags_of_run(parser, args)
        args = parser.parse_args(argv)
    shared_flags.check_rollout_flags(args)
    if args.play and (args.out or args.wandb_project or args.reward_model):
        parser.error("--play logs nothing and loads no model, so it takes no --out, --wandb-project or --reward-model")
    return args
# fmt: on


def _take_flags_of_run(parser: shared_flags.Parser, given: argparse.Namespace) -> None:
    run = Path(given.run)
    config = read_config(run)
    checkpoints = files_by_step(run / "checkpoints", "step")
    model = given.model
    if "model" not in given.given:
        saved = [run / "model", *checkpoints.values()]  # A run that was extended may have got beyond its export.
        model = next((str(path) for path in reversed(saved) if path.exists()), config["flags"]["model"])
    flags = config["flags"]
    if is_checkpoint(model) and run_and_step_of(model)[0] == run.resolve():
        flags = flags_at(config, run_and_step_of(model)[1])
    left_out = ["wandb_project", "log_episodes", "tensor_parallel", "gpu_memory_fraction"]
    if "data" in given.given:
        left_out.append("eval_data")  # It would be scored in place of the tasks that were asked for.
    if given.play:
        left_out += ["reward_model", "reward_model_url"]
    take_as_defaults(parser, given, flags | {"model": model}, but=left_out)
    if not given.play:
        say(f"scoring {model} with the flags of {run}")


@contextmanager
def _exported(model: str, ranks: "Ranks") -> Iterator[str]:
    """The model as an engine can load it. A checkpoint is exported to a temporary folder."""
    if not is_checkpoint(model):
        yield model
        return
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(ranks.gather(scratch)[0], "model")
        export_checkpoint(Path(model), folder)
        gc.collect()
        torch.cuda.empty_cache()
        yield str(folder)


def _play_by_hand(args: argparse.Namespace) -> None:
    options = DataOptions(reward_weights=args.reward_weights, skip_bad_rows=args.skip_bad_rows)
    split = "train" if args.data and not args.eval_data else "eval"  # There is no need to hold rows out.
    tasks = load_tasks([split], args.env, args.env_kwargs, args.data, args.eval_data, options)[split]
    template = readable_template(ChatTemplate)
    # Without the model's tokenizer and template, its tokens cannot be counted and its forms not shown.
    config = _config_of(args, max_context_tokens=sys.maxsize)
    config = replace(config, retokenize=False, single_message=False, raw_prompts=False)
    info = GroupInfo(env_processes=args.env_processes, is_evaluation=True, reward_weights=args.reward_weights)
    say("Type a reply and press Enter. A backslash at the end of a line continues it, and Ctrl-D quits.")
    with suppress(EOFError), closing(asyncio.new_event_loop()) as loop:
        for number, task in enumerate(tasks.sample(args.eval_tasks)):
            say(f"\n{task.env_name}, task {number}")
            keyboard: Any = Keyboard(template)
            (episode,) = run_on(loop, play_group(Group(task, (number,), 1), keyboard, Rules(template, config, info)))
            show_outcome(episode)


@remembering_start_folder()
def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    quiet_libraries()
    if args.play:
        return _play_by_hand(args)
    from verbatim.hardware import keep_freed_memory
    from verbatim.ranks import Ranks

    keep_freed_memory()
    ranks = Ranks(args.tensor_parallel)
    with _exported(args.model, ranks) as model:
        _evaluate(args, model, ranks)


def _evaluate(args: argparse.Namespace, model: str, ranks: "Ranks") -> None:
    from verbatim.run.log import RunLog
    from verbatim.run.setup import Setup

    setup = Setup(args, ranks, model, ChatTemplate)
    rollout = Rollout(args, setup, ["eval"])
    setup.template.now = ranks.gather(setup.template.now)[0]
    folder = None
    if args.out or args.wandb_project:
        folder = setup.claim_folder("rollout")

    with RunLog(folder, ranks, 0, args.log_episodes, args.wandb_project) as log, rollout.started() as sampler:
        episodes, metrics = rollout.evaluate(sampler)
        shown = episodes
        if args.show_episodes >= 0:
            shown = episodes[:: args.eval_samples][: args.show_episodes]
        for episode in shown:
            say(f"\n{episode.env}, task {episode.group}: reward {episode.reward:g} ({episode.stop_reason})")
            say(f"{episode.transcript()}\n")
        log.step(0, metrics, eval_episodes=episodes)
        for name, value in metrics.items():
            say(f"  {name:<36}{value:.4g}")


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
