"""The multi-turn env loop. As a script, it evaluates a model without training, and shows episodes:

python rollout.py --env calculator --eval-tasks 16
python rollout.py --env calculator --play
python rollout.py --model runs/mine/model --env gsm8k --eval-data test.jsonl --eval-samples 8
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from envs import AgentEnv, GroupInfo, Limits, Step
from envs.start_folder import in_start_folder, remembering_start_folder
from envs.tasks import DataOptions, Task, content_hash, load_tasks
from episode import Context, Episode, Request, Turn
from verbatim.console import say
from verbatim.defaults import MAX_RUNNING_EPISODES
from verbatim.model_files import context_limit, quiet_libraries
from verbatim.model_revision import ModelSource
from verbatim.run import shared_flags
from verbatim.run.folder import RunFolder, commit_to_resume, data_record
from verbatim.run.metrics import summarise_evaluation
from verbatim.sampling.announcement import announce
from verbatim.sampling.env_values import checked_messages, checked_step, read_env
from verbatim.sampling.env_worker import EnvWorker
from verbatim.sampling.group_rewards import score_group
from verbatim.sampling.pooled_env import placed
from verbatim.sampling.raw_prompts import joined_text, raw_text, refuse_rendered
from verbatim.sampling.sampler import Sampler
from verbatim.sampling.scheduler import (  # noqa: F401
    CLOSE_GRACE_SECONDS,
    POLL_SECONDS,
    EnvTimeout,
    FinishGroup,
    Job,
    Play,
    Scheduler,
    StartPlay,
    describe_failure,
    is_env_failure,
)
from verbatim.sampling.trial import TRIAL_FAILURES, TRIAL_TASKS, try_tasks  # noqa: F401
from verbatim.stopping import Interrupted, RolloutFailed  # noqa: F401
from verbatim.user_error import run_script

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.sampling.engine import Engine
    from verbatim.sampling.partial_rollouts import PartialRollouts
    from verbatim.sampling.reward_model import RewardModel

MAX_OBSERVATION_CHARS = 2_000_000


@dataclass
class RolloutConfig:
    max_turns: int = 4
    max_turn_tokens: int = 256
    max_context_tokens: int = 4096
    temperature: float = 1.0
    top_p: float = 1.0
    stop: list[str] = field(default_factory=list)
    retokenize: bool = False
    single_message: bool = False
    batched: bool = False
    env_timeout: float = 600.0
    env_processes: int = 0
    raw_prompts: bool = False
    max_running_episodes: int = MAX_RUNNING_EPISODES
    agent_host: str = "127.0.0.1"


def play(job: Job, episode: Episode, worker: EnvWorker, template: ChatTemplate, config: RolloutConfig) -> Play:
    """Fill in `episode`, turn by turn. Each `yield` waits for the engine or the env, while other episodes go on."""
    make_env = placed(job.task.make_env, config.env_processes)  # on a thread, or in a worker process
    first = yield worker.open(make_env, copy.deepcopy(job.task.row))
    env: Any = worker.env
    tools, limits = yield worker.call(partial(read_env, env))
    config = _within(config, limits)
    if isinstance(env, AgentEnv):
        from verbatim.sampling.agents.play import play_agent

        return (yield from play_agent(job, episode, worker, template, config))
    episode.tools = tools
    episode.messages += checked_messages(first, "reset", MAX_OBSERVATION_CHARS)
    messages = episode.messages
    start = 0  # The model sees the messages from here on.
    has_prefill = messages[-1]["role"] == "assistant"  # The first reply then goes on from that message.
    opening = len(messages) - 1 if has_prefill else len(messages)  # This many messages come before the first reply.
    text = raw_text(job.task.row, first, messages) if config.raw_prompts else None
    if text is None:
        prompt = template.prompt(messages, tools)
    else:
        prompt = template.raw_prompt(text)
        config = replace(config, single_message=True, retokenize=False)  # There are no messages to put around a reply.
    rewritten = False

    while len(prompt) < config.max_context_tokens:
        number = len(episode.turns)
        max_tokens = min(config.max_turn_tokens, config.max_context_tokens - len(prompt))
        seed = content_hash([*job.key, number]) >> 1  # Engines take a signed 64-bit seed.
        images = getattr(prompt, "images", ())
        turn: Turn = yield Request(prompt, max_tokens, seed, config.temperature, config.top_p, images=images)
        turn.rewritten = rewritten
        episode.turns.append(turn)
        prefill = messages.pop() if has_prefill else None
        reply, message = template.parse(turn, tools, config.stop, number, prefill)
        if start:
            episode.contexts.append(Context(start, reply=len(messages)))
        messages.append(message)

        step = checked_step((yield worker.call(partial(env.step, reply))))
        turn.reward = step.reward
        episode.metrics |= step.metrics
        if step.done:
            episode.stop_reason = "done"
            return
        if len(episode.turns) == config.max_turns:
            episode.stop_reason = "max_turns"
            return

        if step.context is not None:
            context = checked_messages(step.context, "step", MAX_OBSERVATION_CHARS, episode.messages)
            start = _end_context(episode, step)
            messages += context
            has_prefill = context[-1]["role"] == "assistant"
            opening = len(context) - 1 if has_prefill else len(context)
            prompt = template.prompt(context, tools) if text is None else template.raw_prompt(joined_text(context))
            rewritten = not _extends(prompt, turn)
            continue

        observed = checked_messages(step.observation, "step", MAX_OBSERVATION_CHARS, episode.messages)
        has_prefill = config.retokenize and observed[-1]["role"] == "assistant"  # An appended one is a whole message.
        rewritten = False
        if config.retokenize:
            prompt = template.prompt(messages[start:] + observed, tools)
            rewritten = not _extends(prompt, turn)
        elif config.single_message:
            prompt = template.continued(turn, observed)
        else:
            prompt = template.appended(turn, messages[start:-1], opening, observed, tools, message)
        messages += observed
    episode.stop_reason = "context"


def _extends(prompt: list[int], turn: Turn) -> bool:
    seen = turn.prompt_ids + turn.sampled_ids
    return prompt[: len(seen)] == seen


def _end_context(episode: Episode, step: Step) -> int:
    """Keep the record of what the model has seen so far. Returns the place of the new context among the messages."""
    episode.contexts = episode.turn_contexts()
    if step.observation:
        episode.messages += checked_messages(step.observation, "step", MAX_OBSERVATION_CHARS, episode.messages)
    return len(episode.messages)


def play_and_close(
    job: Job, episode: Episode, worker: EnvWorker, template: ChatTemplate, config: RolloutConfig
) -> Play:
    """An env's failure ends only its episode. An error in our own code, or a Ctrl-C, ends the rollout."""
    try:
        yield from play(job, episode, worker, template, config)
    except BaseException as error:
        if not is_env_failure(error, worker):
            raise
        episode.stop_reason = "timeout" if isinstance(error, EnvTimeout) else "error"
        episode.error = describe_failure(error)
    try:
        yield worker.close()
    except BaseException as error:
        if not is_env_failure(error, worker):
            raise
        # The rewards are in by now, and still hold.
        episode.error = episode.error or f"in close(): {describe_failure(error)}"


def _within(config: RolloutConfig, limits: Limits) -> RolloutConfig:
    """An env's own limits can only lower those of the flags."""
    lowered = {name: min(limit, getattr(config, name)) for name, limit in vars(limits).items() if limit is not None}
    return replace(config, **lowered)


def _group_scorer(template: ChatTemplate, config: RolloutConfig, info: GroupInfo) -> FinishGroup:
    info = replace(info, env_processes=config.env_processes)
    return partial(score_group, template=template, stop_strings=config.stop, info=info)


def collect(
    jobs: list[Job],
    engine: "Engine",
    template: ChatTemplate,
    config: RolloutConfig,
    on_finish: Callable[[Episode], None] = lambda episode: None,
    interrupted: Callable[[], Any] = lambda: False,
    info: GroupInfo | None = None,
) -> list[Episode]:
    """Play all jobs at once on one engine, and return their episodes in the same order."""
    scheduler = Scheduler(engine, config.env_timeout, config.batched, on_finish, config.max_running_episodes)
    try:
        start_play = partial(play_and_close, template=template, config=config)
        info = info or GroupInfo(step=getattr(engine, "version", 0))
        episodes = scheduler.add(jobs, start_play, _group_scorer(template, config, info))
        while scheduler.busy:
            if interrupted():
                raise Interrupted
            scheduler.poll()
    finally:
        scheduler.abandon()
    return episodes


class Collector:
    """Wires the flags to tasks, a template and a sampler, for training and for this script alike.

    Building one checks all that can be checked without weights. `started` then loads the engine.
    """

    def __init__(self, args: argparse.Namespace, ranks: "Ranks", splits: list[str], needs_reward: bool = True) -> None:
        from verbatim.hardware import compute_dtype
        from verbatim.sampling.engine import Engine, choose_engine

        args = shared_flags.completed(args, shared_flags.add_template_flags, shared_flags.add_rollout_flags)
        self.args = args
        self.ranks = ranks
        self.splits = splits
        self.engine_name = choose_engine(args.engine, args.tensor_parallel, args.engine_kwargs)
        self.dtype = compute_dtype(args.dtype)
        self.models: dict[str, ModelSource] = {}  # by the flag that names each
        self.model_folder = self.fetch_model("model", args.model).folder
        with in_start_folder():
            self.template = ChatTemplate.from_flags(args, self.model_folder)
        self.data_record = data_record(args)
        self.tasks = self._load_tasks(needs_reward)
        self.config = RolloutConfig(
            max_turns=args.max_turns,
            max_turn_tokens=args.max_turn_tokens,
            max_context_tokens=context_limit(self.model_folder, args.max_context_tokens),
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

    @contextmanager
    def started(self, now: datetime | None = None) -> Iterator["Engine"]:
        """`now` is the run's date, for templates that print one."""
        from verbatim.sampling.engine import ENGINES, EngineConfig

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
        )
        self.engine = ENGINES[self.engine_name](config, self.ranks)
        self._sampler.scheduler.engine = self.engine
        with ExitStack() as stack:
            if getattr(self.args, "max_staleness", 0):
                from verbatim.sampling.partial_rollouts import PartialRollouts

                rollouts = PartialRollouts(self._sampler, self.args.max_staleness, self.args.steps, self._train_groups)
                self.partial_rollouts = stack.enter_context(closing(rollouts))
            yield self.engine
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
            last_step=getattr(self.args, "steps", 0),
            is_evaluation=is_evaluation,
            reward_weights=self.args.reward_weights,
        )
        start_play = partial(play_and_close, template=self.template, config=config)
        return start_play, _group_scorer(self.template, config, info)

    def fetch_model(self, flag: str, name: str, weights: bool = True) -> ModelSource:
        """The model that a flag names, at the revision that the run began with."""
        commit = commit_to_resume(getattr(self.args, "out", None), flag, name)
        self.models[flag] = ModelSource.fetch(self.ranks, name, commit, weights)
        return self.models[flag]

    def _load_tasks(self, needs_reward: bool) -> dict[str, Any]:
        args = self.args
        options = DataOptions(
            weights=args.data_weights,
            reward_weights=args.reward_weights,
            skip_bad_rows=args.skip_bad_rows,
            needs_reward=needs_reward,
            check_takes_images=self.template.image_processor,
            record=self.data_record,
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
            return collect([Job(task, 0, ())], self.engine, self.template, no_room)[0]

        def prompt_length(episode: Episode) -> int:
            if not episode.messages:
                return 0  # An agent writes its own prompts, once it runs.
            text = raw_text(episode.task, None, episode.messages) if self.config.raw_prompts else None
            if text is not None:
                return len(self.template.raw_prompt(text))
            return len(self.template.prompt(episode.messages, episode.tools))

        try_tasks(self.tasks[split], split, open_episode, prompt_length, self.config.max_context_tokens)


# fmt: off
def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    shared_flags.add_rollout_flags(parser)
    add = parser.add_argument_group("run").add_argument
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
    shared_flags.check_rollout_flags(args)
    if args.play and (args.out or args.wandb_project or args.reward_model):
        parser.error("--play logs nothing and loads no model, so it takes no --out, --wandb-project or --reward-model")
    return args
# fmt: on


def _play_by_hand(args: argparse.Namespace) -> None:
    from verbatim.sampling.by_hand import Keyboard, readable_template, show_outcome

    options = DataOptions(reward_weights=args.reward_weights, skip_bad_rows=args.skip_bad_rows)
    split = "train" if args.data and not args.eval_data else "eval"  # There is no need to hold rows out.
    tasks = load_tasks([split], args.env, args.env_kwargs, args.data, args.eval_data, options)[split]
    template = readable_template(ChatTemplate)
    config = RolloutConfig(
        max_turns=args.max_turns,
        max_context_tokens=sys.maxsize,  # Without the model's tokenizer, its tokens cannot be counted.
        stop=args.stop,
        env_timeout=args.env_timeout,
        env_processes=args.env_processes,
        agent_host=args.agent_host,
    )
    info = GroupInfo(is_evaluation=True, reward_weights=args.reward_weights)
    say("Type a reply and press Enter. A backslash at the end of a line continues it, and Ctrl-D quits.")
    with suppress(EOFError):
        for number, task in enumerate(tasks.sample(args.eval_tasks)):
            say(f"\n{task.env_name}, task {number}")
            keyboard: Any = Keyboard(template)
            (episode,) = collect([Job(task, number, (number,))], keyboard, template, config, info=info)
            show_outcome(episode)


@remembering_start_folder()
def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    quiet_libraries()
    if args.play:
        return _play_by_hand(args)
    from verbatim.hardware import keep_freed_memory
    from verbatim.ranks import Ranks
    from verbatim.run.log import RunLog

    keep_freed_memory()
    ranks = Ranks(args.tensor_parallel)
    collector = Collector(args, ranks, splits=["eval"])
    folder = None
    if args.out or args.wandb_project:
        folder = RunFolder(args, ranks, "rollout", collector.template.source, collector.models)

    with RunLog(folder, args, ranks) as log, collector.started():
        episodes, metrics = collector.evaluate()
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
