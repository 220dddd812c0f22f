"""From the flags to a step's episodes, for training and for evaluation alike."""

import argparse
import gc
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from envs.base import GroupInfo
from episode import Episode
from verbatim.console import say
from verbatim.data.tasks import DataOptions, Task, TaskSet, as_list, load_tasks
from verbatim.loading import in_start_folder
from verbatim.ranks import Ranks
from verbatim.run import shared_flags
from verbatim.run.metrics import summarise_evaluation
from verbatim.run.setup import Setup
from verbatim.sampling.conversation import RolloutConfig, raw_text, refuse_rendered
from verbatim.sampling.engine import Engine, EngineConfig
from verbatim.sampling.group_rewards import gives_hints, group_scorer, hint_in
from verbatim.sampling.partial_rollouts import PartialRollouts
from verbatim.sampling.sampler import Sampler
from verbatim.sampling.scheduler import FinishGroup, Job, Play, Scheduler, StartPlay
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.sampling.vllm_engine import VllmEngine
from verbatim.sampling.vllm_start import check_kwargs
from verbatim.user_error import UserError

if TYPE_CHECKING:
    from verbatim.sampling.reward_model import RewardModel

ENGINES = {"vllm": VllmEngine, "transformers": TransformersEngine}
TRIAL_TASKS = 1000  # How many tasks to try, at most, for one whose prompt fits.
TRIAL_FAILURES = 4  # The env is taken to be broken if this many fail before any other is tried.
_LONG_PROMPT = 1024  # tokens


class Collector(Setup):
    """Wires the flags to tasks, a template and a sampler.

    Building one checks all that can be checked without weights. `started` then loads the engine.
    `play` is `rollout.play_and_close`, and `template_class` is `ChatTemplate`. Both lie above this package.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        ranks: Ranks,
        splits: list[str],
        needs_reward: bool = True,
        play: Callable[..., Play] | None = None,
        template_class: Any = None,
    ) -> None:
        args = shared_flags.completed(args, shared_flags.add_template_flags, shared_flags.add_rollout_flags)
        self.engine_name = choose_engine(args.engine, args.tensor_parallel, args.engine_kwargs)
        super().__init__(args, ranks, template_class)
        self._play = play
        self.splits = splits
        self._has_warned_of_prefills = False
        self.tasks = self._load_tasks(needs_reward)
        self.has_hints = self._find_hints()
        self.config = RolloutConfig(
            max_turns=args.max_turns,
            max_turn_tokens=args.max_turn_tokens,
            max_context_tokens=self.max_context_tokens,
            temperature=args.temperature,
            stop=args.stop,
            retokenize=args.retokenize,
            single_message=args.single_message,
            batched=args.batched,
            env_timeout=args.env_timeout,
            env_processes=args.env_processes,
            raw_prompts=args.raw_prompts,
            max_running_episodes=args.max_running_episodes,
            agent_host=args.agent_host,
        )
        with in_start_folder():
            self.reward_model = self._make_reward_model()
        self.engine = Engine(ranks)  # It samples nothing. `started` replaces it.
        self._sampler = Sampler(
            ranks, self.engine, self.reward_model, args.env_timeout, args.batched, args.max_running_episodes
        )
        self.partial_rollouts: PartialRollouts | None = None  # `started` makes them, for --max-staleness.
        self.shown_errors = self._sampler.shown_errors
        for split in splits:
            ranks.on_main(partial(self._try_tasks, split))
        self.has_images = any(ranks.gather(self.template.has_met_images))
        if self.has_images and args.engine_kwargs.get("language_model_only"):
            raise UserError('the tasks have images, and --engine-kwargs has "language_model_only". Leave that out.')

    @contextmanager
    def started(self, now: datetime | None = None) -> Iterator[Engine]:
        """Load the engine, and close it at the end. `now` is the run's date, for templates that print one."""
        self.template.now = now or self.ranks.gather(self.template.now)[0]
        announce(self)
        config = EngineConfig(
            model=self.model_folder,
            dtype=self.dtype,
            max_context_tokens=self.config.max_context_tokens,
            stop_ids=self.template.stop_ids,
            stop_strings=self.args.stop,
            seed=self.args.seed,
            gpu_memory_fraction=self.args.gpu_memory_fraction,
            cpu_kv_cache_gib=self.args.cpu_kv_cache_gib,
            kwargs=self.args.engine_kwargs,
            processor_kwargs=self.args.processor_kwargs,
            lora_rank=self.args.lora_rank,
        )
        self.engine = ENGINES[self.engine_name](config, self.ranks)
        self._sampler.scheduler.engine = self.engine
        with ExitStack() as stack:
            if self.ranks.count == 1:  # Then it can be closed after an error too, which makes room for another run.
                stack.callback(self.engine.close)
            # A full garbage collection would walk all of the libraries' objects, for a fifth of a second each time.
            gc.freeze()
            stack.callback(gc.unfreeze)
            if self.args.max_staleness:
                rollouts = PartialRollouts(self._sampler, self.args.max_staleness, self.args.steps, self._train_groups)
                self.partial_rollouts = stack.enter_context(closing(rollouts))
            yield self.engine
        if self.ranks.count > 1:
            self.ranks.gather(None)  # No rank may leave while another still talks to it.
            self.engine.close()

    def sample(self, step: int, refill: int = 0) -> list[Episode]:
        """A group for each of the step's tasks. Each `refill` draws other tasks."""
        plays = self._plays(self.config, is_evaluation=False)
        if self.partial_rollouts:
            return self.partial_rollouts.sample(step, refill, self.args.prompts_per_step, *plays)
        return self._sampler.play(self._train_groups(step, refill), *plays)

    def evaluate(self) -> tuple[list[Episode], dict[str, float]]:
        """The same tasks and seeds each time, so that a change in reward comes from the weights."""
        args = self.args
        temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
        config = replace(self.config, temperature=temperature, top_p=args.eval_top_p)
        groups = self._groups(self.tasks["eval"].sample(args.eval_tasks), args.eval_samples, "eval")
        episodes = self._sampler.play(groups, *self._plays(config, is_evaluation=True))
        return episodes, summarise_evaluation(episodes, args.eval_samples, args.eval_pass_reward)

    @property
    def idle_seconds(self) -> float:
        """For how long, in all, this rank's engine has had nothing to do while its rollouts waited for envs."""
        if self.partial_rollouts:
            return self.partial_rollouts.idle_seconds
        return self._sampler.scheduler.idle_seconds

    def cache_use(self, episodes: list[Episode]) -> dict[str, float]:
        """The share of prompt tokens that came from the engines' caches since the last call. All ranks call it."""
        engine = self.engine
        counts = self.ranks.gather((engine.prompt_tokens, engine.cached_tokens))[:: self.ranks.tensor_parallel]
        engine.prompt_tokens = engine.cached_tokens = 0
        prompt_tokens, cached_tokens = map(sum, zip(*counts, strict=True))
        if not prompt_tokens:
            return {}
        reusable = 0  # the tokens of long prompts that the next turn went on from
        for episode in episodes:
            for turn, next_turn in pairwise(episode.turns):
                length = turn.compact_ids().prompt_length
                if length >= _LONG_PROMPT and not next_turn.rewritten:
                    reusable += length
        if cached_tokens < reusable / 2 and not self._has_warned_of_prefills:
            self._has_warned_of_prefills = True
            say(
                "warning: long episodes are being prefilled again at each turn, since the engine's cache does not keep "
                "them. Lower --max-running-episodes, or raise --gpu-memory-fraction (on a CPU, --cpu-kv-cache-gib).",
            )
        return {"tokens/cached_share": cached_tokens / prompt_tokens}

    def _train_groups(self, step: int, refill: int) -> list[list[Job]]:
        count = self.args.prompts_per_step
        tasks = self.tasks["train"].batch(self.args.seed, step, count, refill)
        return self._groups(tasks, self.args.group_size, step, first_group=refill * count)

    def _groups(self, tasks: list[Task], samples: int, step: int | str, first_group: int = 0) -> list[list[Job]]:
        groups = []
        for group, task in enumerate(tasks, first_group):
            groups.append([Job(task, group, (self.args.seed, step, group, sample)) for sample in range(samples)])
        return groups

    def _plays(self, config: RolloutConfig, is_evaluation: bool) -> tuple[StartPlay, FinishGroup]:
        """How an episode is played, and how its group is then scored."""
        # A program may have put in an engine or a reward model of its own.
        self._sampler.scheduler.engine = self.engine
        self._sampler.reward_model = self.reward_model
        info = GroupInfo(
            step=self.engine.version,
            last_step=self.args.steps,
            is_evaluation=is_evaluation,
            reward_weights=self.args.reward_weights,
        )
        start_play = partial(self._play, template=self.template, config=config)
        if self.has_hints:
            return start_play, group_scorer(self.template, config, info, self.args.teacher_hint, asks_for_hints=True)
        return start_play, group_scorer(self.template, config, info)

    def _find_hints(self) -> bool:
        """Whether training tasks come with hints, from --teacher-hint or from their env."""
        column = self.args.teacher_hint
        if "train" not in self.splits or not self.args.teacher_coef:
            return False
        tasks = self.tasks["train"]
        count = min(len(tasks), TRIAL_TASKS if column or not self.args.env else 1)
        tried = (tasks[number * len(tasks) // count] for number in range(count))
        if not column:
            return any(gives_hints(task.make_env.func) for task in tried)
        if not any(hint_in(task.row, column) for task in tried):
            found = ", ".join(tasks[0].record)
            raise UserError(f"--teacher-hint {column}: none of {count} tasks has text in that column (found: {found}).")
        return True

    def _load_tasks(self, needs_reward: bool) -> dict[str, Any]:
        args = self.args
        options = DataOptions(
            weights=args.data_weights,
            reward_weights=args.reward_weights,
            skip_bad_rows=args.skip_bad_rows,
            needs_reward=needs_reward,
            check_takes_images=self.template.image_processor,
            record=self.data_record,
            check_settings=[self.model_folder, self.template.source, self.template.kwargs, args.raw_prompts],
        )
        if not args.raw_prompts:
            options.check_row = partial(refuse_rendered, self.template.is_rendered)
        return load_tasks(self.splits, args.env, args.env_kwargs, args.data, args.eval_data, options)

    def _make_reward_model(self) -> "RewardModel | None":
        from verbatim.sampling.reward_model import Colocated, Pool

        args = self.args
        if not args.reward_model:
            return None
        urls = args.reward_model_url
        model = self.fetch_model("reward_model", args.reward_model, weights=not urls)
        if urls:
            return Pool(model.name, args.reward_model_weight, urls, args.reward_model_timeout, model.commit)
        return Colocated(model.name, args.reward_model_weight, self.dtype, self.ranks.device, model.commit)

    def _try_tasks(self, split: str) -> None:
        no_room = replace(self.config, max_context_tokens=0)  # The env is reset, and nothing is sampled.

        def open_episode(task: Task) -> Episode:
            scheduler = Scheduler(self.engine, no_room.env_timeout, no_room.batched)
            return scheduler.play_all([Job(task, 0, ())], *self._plays(no_room, is_evaluation=False))[0]

        def prompt_length(episode: Episode) -> int:
            if not episode.messages:
                return 0  # An agent writes its own prompts, once it runs.
            text = raw_text(episode.task, None, episode.messages) if self.config.raw_prompts else None
            if text is not None:
                return len(self.template.raw_prompt(text))
            if not self.config.single_message:  # There, a result goes on in the reply, in no form of the template's.
                self.template.check_round_trip(episode.messages, episode.tools, self.config.retokenize)
            return len(self.template.prompt(episode.messages, episode.tools))

        try_tasks(self.tasks[split], split, open_episode, prompt_length, self.config.max_context_tokens)


def choose_engine(name: str, tensor_parallel: int, kwargs: dict[str, Any] | None = None) -> str:
    """The name in ENGINES for --engine. It refuses flags that this engine cannot honour."""
    has_vllm = importlib.util.find_spec("vllm") is not None
    if name == "auto":
        name = "vllm" if has_vllm else "transformers"
    if name == "vllm" and not has_vllm:
        raise UserError(
            "--engine vllm, but vLLM is not installed. Run scripts/setup.sh, or pass --engine transformers."
        )
    if name == "transformers" and tensor_parallel > 1:
        raise UserError("--tensor-parallel needs the vLLM engine.")
    if name == "transformers" and kwargs:
        raise UserError(
            f"--engine-kwargs ({', '.join(kwargs)}) are arguments for vLLM, but the engine is transformers. "
            "Leave them out, or pass --engine vllm."
        )
    check_kwargs(kwargs or {})
    return name


def try_tasks(
    tasks: TaskSet,
    split: str,
    open_episode: Callable[[Task], Episode],
    prompt_length: Callable[[Episode], int],
    max_context_tokens: int,
) -> None:
    """Open episodes, spread over the tasks, until one has a prompt that leaves room for a reply.

    This comes before any weights load, so that an env which cannot start fails at once.
    """
    count = min(len(tasks), TRIAL_TASKS)
    errors = []
    for attempt in range(count):
        episode = open_episode(tasks[attempt * len(tasks) // count])
        if episode.failed:
            errors.append(episode.error)
            all_failed = len(errors) == attempt + 1
            if all_failed and len(errors) == min(count, TRIAL_FAILURES):
                raise UserError(f"{episode.env} cannot start an episode: {errors[0]}")
        elif prompt_length(episode) < max_context_tokens:
            return
    raise UserError(
        f"none of {count} {split} prompts leaves room for a reply in {max_context_tokens} tokens. "
        "Raise --max-context-tokens."
    )


def announce(collector: Collector) -> None:
    """Say what is about to be sampled, and what about it may surprise."""
    args = collector.args
    dtype = str(collector.dtype).removeprefix("torch.")
    devices = f"{collector.ranks.count} x {collector.ranks.device.type}"
    counts = " and ".join(f"{len(collector.tasks[split]):,} {split}" for split in collector.splits)
    say(f"{args.model} in {dtype} on {devices}, {collector.engine_name} engine, {counts} tasks")

    for note in collector.data_record.notes:
        say(f"note: {note}")
    if args.engine == "auto" and collector.engine_name != "vllm":
        say("note: vLLM is not installed, so the slower transformers engine samples.")
    engines = collector.ranks.engine_count
    if "train" in collector.splits and args.prompts_per_step < engines:
        say(
            f"note: a group stays on one engine, so {engines - args.prompts_per_step} of {engines} engines will idle. "
            "Raise --prompts-per-step or --tensor-parallel."
        )
    _note_data(args, collector.tasks, collector.splits[0])
    _note_template(args, collector.template)


def _note_data(args: argparse.Namespace, tasks: dict[str, Any], first_split: str) -> None:
    if args.data and not args.eval_data and "eval" in tasks:
        sources = " and ".join(as_list(args.data))
        say(f"note: evaluation uses rows held out of {sources}. --eval-data evaluates on a whole file.")
    if args.data or args.eval_data:
        rows_env = tasks[first_split][0].row.get("env_class")
        if rows_env and args.env not in (None, rows_env, "skyrl_gym"):
            say(f'note: --env {args.env} plays all rows, whatever their "env_class". Leave it out to go by that.')


def _note_template(args: argparse.Namespace, template: Any) -> None:
    if not template.end_of_turn:
        say(f"note: {template.name} ends a turn with text that is no token here. Only EOS and --stop end a reply.")
    if not (args.retokenize or args.single_message):
        change = template.history_change()
        if change:
            say(f"note: in deployment {template.name} {change}, unlike here. --retokenize trains on that.")
