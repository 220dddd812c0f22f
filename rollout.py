"""The multi-turn env loop. As a script, it evaluates a model without training, and shows episodes:

python rollout.py --env calculator --eval-tasks 16
python rollout.py --env calculator --play
python rollout.py --model runs/mine/model --env gsm8k --eval-data test.jsonl --eval-samples 8
python rollout.py --run runs/mine --model runs/mine/checkpoints/step-000020
"""

import argparse
import copy
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from envs import AgentEnv, GroupInfo
from episode import Episode
from verbatim.console import say
from verbatim.data.tasks import DataOptions, load_tasks
from verbatim.disk import files_by_step
from verbatim.loading import remembering_start_folder
from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags
from verbatim.run.branches import is_checkpoint, run_and_step_of, take_as_defaults
from verbatim.run.folder import flags_at, read_config
from verbatim.sampling.conversation import Conversation, RolloutConfig
from verbatim.sampling.group_rewards import group_scorer
from verbatim.sampling.scheduler import (
    Job,
    Play,
    Scheduler,
)
from verbatim.user_error import UserError, run_script
from verbatim.workers.placement import in_thread_or_process
from verbatim.workers.results import (
    checked_step,
    describe_failure,
    fail,
    is_env_failure,
    read_env,
)
from verbatim.workers.threads import EnvWorker

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.sampling.engine import Engine


def play(job: Job, episode: Episode, worker: EnvWorker, template: ChatTemplate, config: RolloutConfig) -> Play:
    """Fill in `episode`, turn by turn. Each `yield` waits for the engine or the env, while other episodes go on."""
    make_env = in_thread_or_process(job.task.make_env, config.env_processes)
    opening = yield worker.open(make_env, copy.deepcopy(job.task.row))
    env: Any = worker.env
    tools, limits = yield worker.call(partial(read_env, env))
    config = config.within(limits)
    if isinstance(env, AgentEnv):
        return (yield from _play_agent(job, episode, worker, template, config))

    conversation = Conversation(job, episode, template, config, opening, tools)
    while conversation.has_room:
        request = conversation.request()  # The prompt,
        turn = yield request  # the engine's sample,
        reply = conversation.add_reply(turn)
        step = checked_step((yield worker.call(partial(env.step, reply))))  # the env's step,
        episode.add_step(step)
        if step.done or len(episode.turns) == config.max_turns:
            episode.stop_reason = "done" if step.done else "max_turns"
            return
        conversation.add_observation(step)  # and the next prompt.
    episode.stop_reason = "context"


def _play_agent(job: Job, episode: Episode, worker: EnvWorker, template: ChatTemplate, config: RolloutConfig) -> Play:
    """An agent has a loop of its own, and each of its calls to the endpoint is a turn."""
    try:
        from verbatim.agents.play import play_agent
    except ModuleNotFoundError as error:
        raise UserError(f"an agent needs an optional package. Run: pip install {error.name}") from None
    return play_agent(job, episode, worker, template, config)


def play_and_close(
    job: Job, episode: Episode, worker: EnvWorker, template: ChatTemplate, config: RolloutConfig
) -> Play:
    """`play`, and then the env's `close`.

    An env's failure ends only its episode. An error in our own code, or a Ctrl-C, ends the rollout.
    """
    try:
        yield from play(job, episode, worker, template, config)
    except BaseException as error:
        if not is_env_failure(error, worker):
            raise
        fail(episode, error)
    try:
        yield worker.close()
    except BaseException as error:
        if not is_env_failure(error, worker):
            raise
        # The rewards are in by now, and still hold.
        episode.error = episode.error or f"in close(): {describe_failure(error)}"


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
    start_play = partial(play_and_close, template=template, config=config)
    info = info or GroupInfo(step=getattr(engine, "version", 0))
    return scheduler.play_all(jobs, start_play, group_scorer(template, config, info), interrupted)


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

    from checkpoint import export_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(ranks.gather(scratch)[0], "model")
        export_checkpoint(Path(model), folder)
        gc.collect()
        torch.cuda.empty_cache()
        yield str(folder)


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

    keep_freed_memory()
    ranks = Ranks(args.tensor_parallel)
    with _exported(args.model, ranks) as model:
        _evaluate(args, model, ranks)


def _evaluate(args: argparse.Namespace, model: str, ranks: "Ranks") -> None:
    from verbatim.run.log import RunLog
    from verbatim.sampling.collector import Collector

    named_model = args.model
    args.model = model
    collector = Collector(args, ranks, ["eval"], play=play_and_close, template_class=ChatTemplate)
    args.model = named_model  # The log names a checkpoint, and not its export.
    folder = None
    if args.out or args.wandb_project:
        folder = collector.claim_folder("rollout")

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
