"""The multi-turn env loop. As a script, it evaluates a model without training, and shows episodes:

python rollout.py --env calculator --eval-tasks 16
python rollout.py --env calculator --play
python rollout.py --model runs/mine/model --env gsm8k --eval-data test.jsonl --eval-samples 8
python rollout.py --run runs/mine --model runs/mine/checkpoints/step-000020
"""

import argparse
import asyncio
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from checkpoint import load_policy
from envs import Env, GroupInfo
from episode import Episode
from verbatim.console import say
from verbatim.data.supervised import load_conversations
from verbatim.data.tasks import DataOptions, content_hash, load_tasks
from verbatim.loading import remembering_start_folder
from verbatim.model_files import quiet_libraries
from verbatim.run import limits, resume, shared_flags, startup
from verbatim.run.by_hand import Keyboard, readable_template, show_outcome
from verbatim.run.metrics import held_out_loss, summarise_evaluation
from verbatim.run.record import Flags, Record, is_checkpoint, record_of_checkpoint, trained_questions
from verbatim.run.shared_flags import Kind
from verbatim.sampling.conversation import Conversation, Group, Key, RolloutConfig
from verbatim.sampling.group_rewards import GroupScorer
from verbatim.user_error import UserError, run_script
from verbatim.workers.calls import cut_env_short, fail, reset_env, step_env
from verbatim.workers.placement import worker_for
from verbatim.workers.threads import Worker, run_on

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.run.handover import Handover
    from verbatim.run.inputs import Inputs
    from verbatim.sampling.engine import Engine
    from verbatim.sampling.reward_model import RewardModel
    from verbatim.sampling.sampler import Sampler
    from verbatim.training.policy import Policy
    from verbatim.training.teacher import Teacher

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


async def play(episode: Episode, group: Group, key: Key, env: Worker, sampler: "Sampler", rules: Rules) -> None:
    """Fill in `episode`, turn by turn. Its seeds derive from `key`.

    `env.call(function, *args)` runs `function(the_env, *args)` on the env's own thread, or in its process.
    Rendering a prompt takes a while, so before that, `sampler.pause()` lets the engine go first.
    """
    task = group.task
    opening = await env.call(reset_env, task.row)
    await sampler.pause()
    config = rules.config.within(opening)
    episode.has_own_context = config.max_context_tokens < rules.config.max_context_tokens
    if opening.is_agent:  # It has a loop of its own, and each of its calls to the endpoint is a turn.
        from verbatim.agents.play import play_agent

        return await play_agent(episode, task.row, key, env, sampler, rules.template, config)

    conversation = Conversation(episode, task.row, key, opening, rules.template, config)
    while conversation.has_room:
        given = conversation.given_turn(group.recorded)  # Only a restart has any.
        turn = given or await sampler.sample(conversation.request(), key)  # The engine's sample,
        reply = conversation.add_reply(turn)
        step = await env.call(step_env, reply)  # the env's step,
        episode.add_step(step)
        if step.done or len(episode.turns) == config.max_turns:
            episode.stop_reason = "done" if step.done else "max_turns"
            return
        await sampler.pause()
        conversation.add_observation(step)  # and the next prompt.
    episode.stop_reason = "context"


async def play_episode(group: Group, key: Key, sampler: "Sampler", rules: Rules) -> Episode:
    """Open an env, `play` and close it. An env's failure ends only its episode, and an error of ours the rollout."""
    task = group.task
    episode = Episode(0, task.env_name, task=task.record, task_id=task.id, source=task.source)
    episode.restarted = bool(group.recorded)
    async with sampler.slot():
        env = worker_for(task.env_class, rules.config.env_timeout, rules.config.env_processes)
        try:
            await env.open(task.make_env)
            await play(episode, group, key, env, sampler, rules)
            if len(episode.turns) < len(group.recorded):
                raise UserError("a restart failed, since the env answered otherwise than it did: it ended sooner.")
            is_cut_short = episode.turns and episode.stop_reason in ("max_turns", "context")
            may_answer = getattr(task.env_class, "cut_short", None) is not Env.cut_short  # A dead agent is not asked.
            if is_cut_short and may_answer and (step := await env.call(cut_env_short, episode.stop_reason)):
                episode.add_late_step(step)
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
    episodes = await asyncio.gather(*(play_episode(group, key, sampler, rules) for key in keys))

    scorer = GroupScorer(group.task, rules.template, rules.config, replace(rules.info, seed=content_hash(keys[0])))
    await scorer.add_rewards(episodes)
    if rules.has_hints:
        await scorer.add_hints(episodes, rules.hint_column)
    if rules.reward_model:
        await rules.reward_model.add_scores(episodes)
    return episodes


# ---- From the flags to the tasks, the rules and the sampler ----


class Rollout:
    """A run's tasks, and the rules that they are played by. Making one checks all that it can without weights.

    `training` are the flags of a run of train_grpo.py, or none, for what its method adds to a rollout.
    """

    def __init__(self, args: argparse.Namespace, inputs: "Inputs", splits: list[str], training: Flags) -> None:
        self._args = args
        self._inputs = inputs
        self.is_at_start = inputs.saved is None  # A run turns this off after its first rollout.
        self._engine_name = startup.choose_engine(args.engine, args.tensor_parallel, args.engine_kwargs)
        template = inputs.template
        options = DataOptions(
            weights=args.data_weights,
            reward_weights=args.reward_weights,
            skip_bad_rows=args.skip_bad_rows,
            allowed_envs=args.allow_envs,
            needs_reward=training.get("advantage") != "none",
            check_row=lambda row: startup.refuse_rendered(template, row),
            check_takes_images=template.image_processor,
            record=inputs.data_record,
            check_settings=[inputs.model_folder, template.source, template.kwargs, args.raw_prompts],
        )
        load = partial(load_tasks, splits, args.env, args.env_kwargs, args.data, args.eval_data, options)
        self.tasks = inputs.ranks.main_first(load)
        config = _config_of(args, inputs.max_context_tokens)
        last_step = training.get("steps", 0)
        info = GroupInfo(env_processes=args.env_processes, last_step=last_step, reward_weights=args.reward_weights)
        self.rules = Rules(template, config, info, self._make_reward_model())
        inputs.ranks.on_main(lambda: startup.try_tasks(self.tasks, template, config))
        self.has_images = any(inputs.ranks.gather(template.has_met_images))
        if self.has_images and args.engine_kwargs.get("language_model_only"):
            raise UserError('the tasks have images, and --engine-kwargs has "language_model_only". Leave that out.')
        self._teacher_folder = self._find_teacher(training) if training.get("teacher_coef") else None

    @property
    def has_teacher(self) -> bool:
        return self._teacher_folder is not None

    @property
    def model_reader(self) -> str | None:
        """What reads the starting model's weights here, whatever the policy's have become."""
        return "the teacher of hints" if self.has_teacher and "teacher" not in self._inputs.models else None

    def evaluation_hash(self) -> int | None:
        if "eval" not in self.tasks:
            return None
        return content_hash([task.id for task in self.tasks["eval"].sample(self._args.eval_tasks)])

    def prepare(self, policy: "Policy") -> "Teacher | None":
        """Get the policy ready for the tasks' images, and load its teacher if it has one."""
        from verbatim.training.hints import with_hint
        from verbatim.training.teacher import Teacher

        inputs = self._inputs
        if self.has_images:
            policy.prepare_for_images()
        if self._teacher_folder is None:
            return None
        teacher = Teacher(replace(policy.config, folder=self._teacher_folder), inputs.ranks, policy.root.temperature)
        teacher.accept_endings_of(inputs.model_folder, inputs.template)
        if self.rules.has_hints:
            teacher.with_hint = partial(
                with_hint, template=inputs.template, max_context_tokens=inputs.max_context_tokens
            )
        return teacher

    def check_limits(self, episodes: list[Episode]) -> None:
        """At the start of a new run, stop if a limit that nobody chose has cut most of these episodes."""
        if self.is_at_start and not self._args.max_context_tokens:
            limits.refuse_cut_by_default(episodes, self._inputs.max_context_tokens, self._inputs.model_folder)

    def rest(self) -> None:
        """Leave the devices to the trainer."""
        if self.rules.reward_model:
            self.rules.reward_model.rest()

    @contextmanager
    def started(self, lora_rank: int = 0) -> Iterator["Sampler"]:
        """Load the engine, and close it at the end."""
        from verbatim.sampling.sampler import Sampler

        args = self._args
        ranks = self._inputs.ranks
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

    def evaluate(
        self, sampler: "Sampler", handover: "Handover | None" = None
    ) -> tuple[list[Episode], dict[str, float]]:
        """The same tasks and seeds each time, so that a change in reward comes from the weights."""
        args = self._args
        tasks = enumerate(self.tasks["eval"].sample(args.eval_tasks))
        groups = [Group(task, (args.seed, "eval", number), args.eval_samples, True) for number, task in tasks]
        episodes = sampler.play(groups)
        self.rest()
        self.check_limits(episodes)
        metrics = summarise_evaluation(episodes, args.eval_samples, args.eval_pass_reward)
        metrics |= handover.teacher_kl(episodes) if handover else {}
        return episodes, metrics | self._inputs.data_record.labels()

    def _find_teacher(self, training: Flags) -> Path | None:
        """The folder of --teacher, or else of the starting model if the tasks have hints."""
        from verbatim.training.teacher import check_teacher

        inputs = self._inputs
        rules = self.rules
        rules.hint_column = training["teacher_hint"]
        rules.has_hints = startup.has_hints(next(iter(self.tasks.values())), rules.hint_column, bool(self._args.env))
        if name := training["teacher"]:
            folder = inputs.fetch_model("teacher", name).folder
            check_teacher(name, folder, inputs.template.tokenizer, inputs.max_context_tokens, self.has_images)
            return folder
        if not rules.has_hints:
            return None
        is_loaded = inputs.models["model"].name == training["model"]
        return inputs.model_folder if is_loaded else inputs.fetch_model("teacher", training["model"]).folder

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
            model=self._inputs.model_folder,
            dtype=self._inputs.dtype,
            max_context_tokens=self.rules.config.max_context_tokens,
            stop_ids=self.rules.template.stop_ids,
            stop_strings=[*args.stop, *self.rules.template.stop_strings],
            seed=args.seed,
            gpu_memory_fraction=args.gpu_memory_fraction,
            cpu_kv_cache_gib=args.cpu_kv_cache_gib,
            kwargs=args.engine_kwargs,
            processor_kwargs=args.processor_kwargs,
            lora_rank=lora_rank,
            fp32_head=self._inputs.fp32_head,
        )
        engine_class = VllmEngine if self._engine_name == "vllm" else TransformersEngine
        return engine_class(config, self._inputs.ranks)

    def _make_reward_model(self) -> "RewardModel | None":
        args = self._args
        if not args.reward_model:
            return None
        from verbatim.sampling.reward_model import Colocated, Pool

        inputs = self._inputs
        urls = args.reward_model_url
        folder = inputs.fetch_model("reward_model", args.reward_model, weights=not urls).folder
        if urls:
            return Pool(args.reward_model, folder, args.reward_model_weight, urls, args.reward_model_timeout)
        return Colocated(args.reward_model, folder, args.reward_model_weight, inputs.dtype, inputs.ranks.device)

    def _announce(self) -> None:
        """Say what is about to be sampled, and what about it may surprise."""
        args = self._args
        inputs = self._inputs
        dtype = str(inputs.dtype).removeprefix("torch.")
        devices = f"{inputs.ranks.count} x {inputs.ranks.device.type}"
        counts = " and ".join(f"{len(tasks):,} {split}" for split, tasks in self.tasks.items())
        say(f"{args.model} in {dtype} on {devices}, {self._engine_name} engine, {counts} tasks")
        notes = list(inputs.data_record.notes)
        if args.engine == "auto" and self._engine_name != "vllm":
            notes.append("vLLM is not installed, so the slower transformers engine samples.")
        notes += limits.notes_on(self.rules.config)
        notes += startup.notes_on_data(self.tasks, args.env, args.data, args.eval_data)
        notes += startup.notes_on_template(inputs.template, self.rules.config)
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

_TEMPLATE_FLAGS = {"chat_template_kwargs", "tool_format", "processor_kwargs", "raw_prompts"}


# fmt: off
def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, Record | None]:
    """The flags, and the record of --run as of the step that is scored."""
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    shared_flags.add_rollout_flags(parser)
    add = parser.group("run")
    add("--run", kind=Kind.ONE_START, metavar="FOLDER",
        help="Take this run's flags as the defaults, and its newest weights unless --model names others. "
             "--model may be a checkpoint.")
    add("--out", kind=Kind.ONE_START, metavar="FOLDER", help="Also write the metrics and the episodes to this folder.")
    add("--seed", type=shared_flags.COUNT_OR_ZERO, default=0, help="The seed for sampling.")
    add("--log-episodes", kind=Kind.FREE, type=shared_flags.COUNT_OR_ALL, default=-1,
        help="How many episodes to write to --out. -1 writes all.")
    add("--show-episodes", kind=Kind.ONE_START, type=shared_flags.COUNT_OR_ALL, default=2,
        help="How many episodes to print, each of another task. -1 prints all.")
    add("--play", kind=Kind.ONE_START, action="store_true",
        help="Type the replies yourself, and see the env's observations and rewards. No model is loaded.")
    add("--wandb-project", kind=Kind.FREE, help="Also log to this project of Weights & Biases.")
    parser.put_first("--model --run --env --data --eval-tasks --eval-samples --max-turn-tokens --play --out")
    args = parser.parse_args(argv)
    run = _inherit_flags(args)
    limits.refuse_conflict(args, run)
    shared_flags.check_rollout_flags(args)
    if args.play and (args.out or args.wandb_project or args.reward_model):
        parser.error("--play logs nothing and loads no model, so it takes no --out, --wandb-project or --reward-model")
    return args, run
# fmt: on


def _inherit_flags(args: argparse.Namespace) -> Record | None:
    """Take the flags of --run. A checkpoint without it brings only those of its template."""
    own_record = record_of_checkpoint(args.model)[0] if is_checkpoint(args.model) else None
    if not args.run:
        if own_record:
            flags = resume.flags_to_inherit(args, own_record, is_whole=False)
            resume.inherit(args, own_record, {name: flags[name] for name in flags.keys() & _TEMPLATE_FLAGS})
        return None
    run = Record.read(Path(args.run).resolve())
    if "model" not in args.given:
        saved = [run.folder / "model", *run.checkpoints.values()]  # A run that was extended may be beyond its export.
        has_moved = not (run.revision("model").commit or os.path.exists(run.flags["model"]))
        if has_moved and saved[0].exists():  # A checkpoint needs the starting model, and the export does not.
            saved = saved[:1]
        args.model = next((os.path.relpath(path) for path in reversed(saved) if path.exists()), run.flags["model"])
    elif own_record and own_record.folder == run.folder:
        run = own_record
    left_out = ["model", "wandb_project", "log_episodes", "tensor_parallel", "gpu_memory_fraction"]
    if "data" in args.given:
        left_out.append("eval_data")  # It would be scored in place of the tasks that were asked for.
    if args.play:
        left_out += ["reward_model", "reward_model_url"]
    flags = resume.flags_to_inherit(args, run, is_whole=False)
    resume.inherit(args, run, {name: value for name, value in flags.items() if name not in left_out})
    if not args.play:
        say(f"scoring {args.model}")
    return run


def _play_by_hand(args: argparse.Namespace) -> None:
    options = DataOptions(
        reward_weights=args.reward_weights, skip_bad_rows=args.skip_bad_rows, allowed_envs=args.allow_envs
    )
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
    args, run = _parse(argv)
    quiet_libraries()
    if args.play:
        return _play_by_hand(args)
    from verbatim.hardware import keep_freed_memory
    from verbatim.ranks import Ranks
    from verbatim.run.folder import RunFolder
    from verbatim.run.log import RunLog

    keep_freed_memory()
    ranks = Ranks(args.tensor_parallel)
    with ExitStack() as stack:
        folder = None
        if args.out or args.wandb_project:
            folder = RunFolder(args, ranks, "rollout", why_fixed=lambda name, saved: None)
            stack.callback(folder.release)
        scoring = _Scoring(args, run, ranks)
        if folder:
            folder.claim(scoring.inputs, readers={}, evaluation=None)
        log = stack.enter_context(RunLog(folder, ranks, 0, args.log_episodes, args.wandb_project))
        episodes, metrics = scoring.evaluate(stack)
        shown = episodes if args.show_episodes < 0 else episodes[:: args.eval_samples][: args.show_episodes]
        for episode in shown:
            say(f"\n{episode.env}, task {episode.group}: reward {episode.reward:g} ({episode.stop_reason})")
            say(f"{episode.transcript()}\n")
        log.step(0, metrics, eval_episodes=episodes)
        for name, value in metrics.items():
            say(f"  {name:<36}{value:.4g}")


class _Scoring:
    """The evaluation of --model. With the record of a `run`, it is the one that the run itself would make."""

    def __init__(self, args: argparse.Namespace, run: Record | None, ranks: "Ranks") -> None:
        from verbatim.run.inputs import Inputs

        self._args = args
        self._path = Path(args.model).resolve()
        self._origin, self._step = _origin_of(self._path, run)
        origin = self._origin
        # The weights come from their own run, and all else from --run. Mostly those are the same.
        saved = run or origin
        if saved and origin:
            flags = saved.flags | {"model": origin.flags["model"]}
            saved = replace(
                saved, flags=flags, revisions=saved.revisions | {"model": origin.revisions.get("model", {})}
            )
        self.inputs = inputs = Inputs(args, ranks, ChatTemplate, saved, origin.flags["model"] if origin else args.model)
        if saved and "chat_template" not in args.given - args.inherited:
            inputs.use_template_of(saved)
        inputs.template.now = datetime.fromisoformat(saved.started) if saved else ranks.on_main(datetime.now)
        inputs.data_record.repeats_evaluation = bool(run) and not (args.given - args.inherited) & {"data", "eval_data"}
        if origin:
            inputs.data_record.add_inherited(trained_questions(origin.folder))

        self._rollout = None
        if run and run.trainer == "train_sft" and not args.env:
            as_sft = argparse.Namespace(**run.flags | vars(args) | {"eval_every": 1})
            _, self._sets = load_conversations(as_sft, inputs.template, inputs.max_context_tokens, inputs.data_record)
        else:
            self._rollout = Rollout(args, inputs, ["eval"], run.flags if run and run.trainer == "train_grpo" else {})
        if run and inputs.data_record.repeats_evaluation and not (args.given - args.inherited) & {"env", "env_kwargs"}:
            now = inputs.data_record.own_tasks.get("eval")
            if now and run.data.get("own_tasks", {}).get("eval", now) != now:
                raise UserError("the env no longer gives the tasks that the run evaluated. Pass --eval-data, or --env.")
        for flag, reader in (("teacher", "the KL to the teacher"), ("reward_model", "the reward")):
            if run and flag in inputs.models and run.flags.get(flag) == inputs.models[flag].name:
                inputs.checked_revision(flag, reader)
        if origin:
            model_reader = self._rollout.model_reader if self._rollout else None
            inputs.checked_revision("model", "the LoRA adapter" if origin.flags["lora_rank"] else model_reader)

    def evaluate(self, stack: ExitStack) -> tuple[list[Episode], dict[str, float]]:
        from verbatim.run.handover import Handover

        rollout = self._rollout
        if rollout is None:
            return [], held_out_loss(self._load_policy(1.0), self._sets) | self.inputs.data_record.labels()
        sampler = stack.enter_context(rollout.started(self._origin.flags["lora_rank"] if self._origin else 0))
        if not (self._origin or rollout.has_teacher):
            return rollout.evaluate(sampler)
        sampler.engine.sleep()
        policy = self._load_policy(self._args.temperature or 1.0)
        teacher = rollout.prepare(policy)
        handover = Handover(sampler.engine, policy, [policy, teacher] if teacher else [policy], self.inputs.dtype)
        handover.to_engine(self._step)
        return rollout.evaluate(sampler, handover)

    def _load_policy(self, temperature: float) -> "Policy":
        from verbatim.training.policy import Policy
        from verbatim.training.sharding import ModelConfig

        inputs = self.inputs
        config = ModelConfig(
            inputs.model_folder,
            inputs.dtype,
            offload=True,
            processor_kwargs=self._args.processor_kwargs,
            fp32_head=inputs.fp32_head,
        )
        if self._origin:
            return load_policy(self._path, self._origin, config, inputs.ranks, temperature)
        return Policy(config, inputs.ranks, temperature, frozen=True)


def _origin_of(path: Path, run: Record | None) -> tuple[Record | None, int]:
    """The run and the step of weights that need the run's starting model: a checkpoint, or an unmerged adapter."""
    if is_checkpoint(path):
        return record_of_checkpoint(path)
    if run and run.flags.get("lora_rank") and path == (run.folder / "model").resolve():
        return run, run.flags["steps"]
    return None, 0


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
