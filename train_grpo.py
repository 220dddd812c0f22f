"""Multi-turn GRPO, PPO and their relatives, on FSDP2 with vLLM in the same process.

    python train_grpo.py --env calculator --lr 1e-5 --steps 10 --out runs/first
    torchrun --nproc-per-node 8 train_grpo.py --model Qwen/Qwen2.5-1.5B-Instruct --env gsm8k --out runs/gsm8k

The same --out resumes a run. docs/forking.md shows how to change the method, and how to write a loop of your own.
"""

# A step plays a group of episodes for each of its tasks. By default it then maximises, on average over sampled tokens,
#
#     w * min(r * A, clip(r, 1 - clip_low, 1 + clip_high) * A) - kl_coef * KL + entropy_coef * entropy
#
#     A   the advantage: the episode's reward, standardised within its group, or for PPO what a critic makes of it.
#         With --teacher, it gains the teacher's log-prob of the token less the policy's
#     r   the token's probability now, over its probability under the weights that sampled it
#     w   the trainer's probability under those weights over the engine's, capped, which corrects for their rounding
#     KL  an estimate of the divergence from the starting model

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from checkpoint import Checkpoints
from episode import Episode
from rollout import Rollout
from verbatim.console import say
from verbatim.data.tasks import Task
from verbatim.model_files import quiet_libraries
from verbatim.run import limits, resume, shared_flags
from verbatim.run.metrics import CacheWatch, TieWatch, grouped, is_tied, summarise
from verbatim.run.record import Record
from verbatim.run.shared_flags import (
    COUNT,
    COUNT_OR_ALL,
    COUNT_OR_ZERO,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Kind,
    Parser,
    bounded,
)
from verbatim.sampling.conversation import DEFAULT_TURNS
from verbatim.user_error import RolloutFailed, Stopped, UserError, run_script

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from torch import Tensor

    from update import Objective
    from verbatim.ranks import Ranks
    from verbatim.run.draws import Draws, Restart
    from verbatim.run.inputs import Inputs
    from verbatim.training.policy import Critic, Policy
    from verbatim.training.sharding import ModelConfig
    from verbatim.training.teacher import Teacher
    from verbatim.training.token_batch import TokenBatch

# ---- The flags ----

# --algo only picks defaults for the other flags. docs/algorithms.md has the table.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae"},
    "dr_grpo": {"advantage": "dr_grpo", "loss_average": "constant"},
    "rloo": {"advantage": "rloo", "loss_average": "constant"},
    "reinforce_pp": {"advantage": "reinforce_pp"},
    "dapo": {
        "clip_high": 0.28,
        "dual_clip": 10.0,
        "max_refills": 2,
        "overlong_filter": True,
        "length_penalty_fraction": 0.2,
    },
    "gspo": {"loss": "gspo", "loss_average": "episode", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "distill": {"advantage": "none"},
}
_FIRST_FLAGS = (
    "--model --env --data --out --steps --prompts-per-step --group-size --max-turn-tokens --lr --lora-rank --algo "
    "--wandb-project"
)
_SEQUENCE_CAP = 1.01  # A mean over a whole episode varies far less than one token's ratio.


# fmt: off
def add_algorithm_flags(parser: Parser) -> None:
    add = parser.group("algorithm")
    add("--algo", choices=PRESETS, default="grpo",
        help="A preset of the flags below. Any of them overrides it.")
    add("--prompts-per-step", type=COUNT, default=8,
        help="The number of tasks in a step, over all ranks.")
    add("--group-size", type=COUNT, default=8,
        help="The number of episodes for each task.")
    add("--mini-batch-prompts", type=COUNT,
        help="The number of tasks in an optimizer step. If not given, it is all of a step's tasks.")
    add("--epochs", type=COUNT, default=1,
        help="The number of passes over a step's episodes.")
    add("--advantage", default="grpo", metavar="NAME",
        help="An estimator in advantages.py: grpo, dr_grpo, rloo, maxrl, reinforce_pp, turn_grpo, "
             "gae, which adds a critic, or none, which ignores the rewards.")
    add("--gamma", type=FRACTION, default=1.0,
        help="The discount for each sampled token, or for each turn with --advantage turn_grpo.")
    add("--loss", default="clipped", metavar="NAME",
        help="A loss in losses.py: clipped, gspo, cispo or dppo.")
    add("--loss-average", default="token", metavar="NAME",
        help="What the loss is averaged over: token, episode, or constant for a fixed divisor.")
    add("--clip-low", type=FRACTION, default=0.2,
        help="The ratio is clipped below at 1 minus this.")
    add("--clip-high", type=NOT_NEGATIVE, default=0.2,
        help="The ratio is clipped above at 1 plus this.")
    add("--dual-clip", type=NOT_NEGATIVE, default=0.0,
        help="A cap on the ratio where the advantage is negative. 0 sets none.")
    add("--correction", default="truncate", metavar="NAME",
        help="How to correct for the engine's rounding: truncate, mask, sequence or none.")
    add("--correction-cap", type=bounded(float, 1, above=True), default=2.0,
        help="The correction's cap on the trainer's probability over the engine's. "
             f"With --correction sequence it is {_SEQUENCE_CAP} unless it is given.")
    add("--kl-coef", type=NOT_NEGATIVE, default=0.0,
        help="The weight of the KL to the starting model. With 0, no reference model is loaded.")
    add("--kl-estimator", default="k3", metavar="NAME",
        help="How the KL is estimated: k1, k2 or k3.")
    add("--kl-in", choices=["loss", "reward"], default="loss",
        help="Whether the KL is a term of the loss, or is taken from each token's reward.")
    add("--entropy-coef", type=NOT_NEGATIVE, default=0.0,
        help="The weight of the entropy bonus.")
    add("--max-refills", type=COUNT_OR_ZERO, default=0,
        help="Sample up to this many more batches of tasks, to replace groups whose rewards are all equal.")
    add("--overlong-filter", action=argparse.BooleanOptionalAction, default=False,
        help="Leave an episode out of the loss if a token limit cut one of its replies.")
    add("--length-penalty-fraction", type=FRACTION, default=0.0,
        help="A reply loses up to 1 of reward as it runs into this last share of --max-turn-tokens, or "
             "without that flag, of the room that it had.")

    add = parser.group("distillation")
    add("--teacher", kind=Kind.BOTH, metavar="MODEL",
        help="A model with the same tokenizer. Each token's advantage gains its log-prob less the policy's.")
    add("--teacher-hint", kind=Kind.BOTH, metavar="COLUMN",
        help="A column of the tasks that only the teacher sees, such as a worked solution. "
             "Without --teacher, the starting model teaches.")
    add("--teacher-coef", type=NOT_NEGATIVE, default=1.0,
        help="The weight of the teacher's term. With any --algo but distill, it is added to the advantage of the "
             "rewards. 0 turns off an env's own hints.")

    add = parser.group("critic")
    add("--gae-lambda", type=FRACTION, default=1.0,
        help="GAE's lambda. 1 gives Monte Carlo returns.")
    add("--critic-lr", type=NOT_NEGATIVE, default=1e-5,
        help="The critic's learning rate. It follows the policy's schedule.")
    add("--critic-warmup-steps", type=COUNT_OR_ZERO, default=0,
        help="For this many steps at the start, only the critic learns.")
    add("--value-clip", type=POSITIVE, default=0.2,
        help="How far a value may move within a step.")


def parse(argv: Sequence[Any] | None = None, add_flags: Callable[[Parser], Any] | None = None) -> argparse.Namespace:
    """The flags in `argv`, or else on the command line, checked and with --algo's preset applied.

    `add_flags(parser)` adds a loop's own flags, which are recorded and compared like ours.
    """
    if isinstance(argv, str):
        raise UserError("train_grpo.parse takes a list of flags, such as ['--steps', '3'], and not one string.")
    parser = shared_flags.make_parser(sys.modules["__main__"].__doc__ if add_flags else __doc__)
    if add_flags:
        add_flags(parser)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    shared_flags.add_rollout_flags(parser)
    add_algorithm_flags(parser)
    shared_flags.add_optimizer_flags(parser, lr=1e-6)
    _add_run_flags(parser)
    if not add_flags:  # A loop's own come first as they are.
        parser.put_first(_FIRST_FLAGS)

    typed = parser.parse_args(argv)
    saved = resume.saved_run(typed.out, typed.from_checkpoint, "train_grpo")
    inherited = _flags_to_inherit(typed, saved) if saved else {}
    parser.set_defaults(**PRESETS[inherited.get("algo", typed.algo)])
    if inherited.get("correction", typed.correction) == "sequence":
        parser.set_defaults(correction_cap=_SEQUENCE_CAP)
    args = parser.parse_args(argv)
    if saved:
        resume.inherit(args, saved, inherited)
    shared_flags.check_rollout_flags(args)
    shared_flags.check_run_flags(args)
    limits.refuse_conflict(args, saved)
    _check_names(args)
    _refuse_idle_flags(args, parser)
    _check_values(args)
    return args


def _flags_to_inherit(typed: argparse.Namespace, saved: Record) -> dict[str, Any]:
    """The saved run's flags, but for those that a new --algo or --correction sets anew."""
    is_whole = bool(typed.given & {"env", "data"}) and not typed.from_checkpoint
    flags = resume.flags_to_inherit(typed, saved, is_whole)
    set_anew: set[str] = set()
    if flags.get("algo", typed.algo) != saved.flags["algo"]:
        set_anew.update(PRESETS[typed.algo], PRESETS.get(saved.flags["algo"], ()))
    if flags.get("correction", typed.correction) != saved.flags["correction"]:
        set_anew.add("correction_cap")
    return {name: value for name, value in flags.items() if name not in set_anew}


def _add_run_flags(parser: Parser) -> None:
    shared_flags.add_run_flags(parser)
    add = parser.group("run")
    add("--max-sampled-tokens", kind=Kind.LENGTH, type=COUNT, metavar="N",
        help="End after the step in which training has sampled this many tokens in all, unless --steps comes first.")
    add("--from-checkpoint", kind=Kind.ONE_START, metavar="PATH",
        help="Start a new --out from this checkpoint's weights, optimizer and step. Its run's flags are the defaults.")

    add = parser.group("logging")
    add("--log-episodes", kind=Kind.FREE, type=COUNT_OR_ALL, default=32,
        help="How many episodes to write for each step and each evaluation: the worst, the best, and a spread over "
             "the tasks. -1 writes all.")

    add = parser.group("memory")
    add("--offload", kind=Kind.MEMORY, action="store_true",
        help="Keep the trainer's weights and optimizer state on the host while the engine samples.")

    add = parser.group("running the envs")
    add("--max-step-attempts", kind=Kind.FREE, type=COUNT, default=5,
        help="A step is tried again with other tasks if over half of its episodes fail. The run stops after this "
             "many failures in a row, or at once if its very first step fails.")
    add("--step-retry-seconds", kind=Kind.FREE, type=NOT_NEGATIVE, default=5.0, metavar="SECONDS",
        help="The wait before the second attempt. It doubles for each further one, up to ten minutes.")

    add = parser.group("rollout")
    add("--max-staleness", type=COUNT_OR_ZERO, default=0,
        help="Above 0, more groups are in flight than a step needs, and slow ones carry over to later steps. "
             "The oldest token that is trained was then sampled at most this many updates ago.")

    add = parser.group("engine")
    add("--max-logprob-gap", kind=Kind.FREE, type=POSITIVE,
        help="Stop if the trainer's log-probs differ from the engine's by more than this on average. "
             "If not given, it is 0.15 in bf16 and 0.01 in fp32.")
# fmt: on


# ---- The loop ----


def train(args: argparse.Namespace) -> None:
    """Run or resume the training that the flags describe."""
    with Run(args) as run:
        for _step in run.steps:
            episodes = run.sample()  # The engine has the GPU.
            metrics = run.learn(episodes)  # The trainer has the GPU.
            run.sync()
            run.finish(metrics)  # Evaluate, log and save.
            del episodes  # Their memory is needed for the next step's.


def roll_out(draws: "Draws", groups_wanted: int, group_size: int | None, max_refills: int) -> list[Episode]:
    """The episodes of a step's own tasks."""
    sampled = draws.next_draw(group_size)
    # This is DAPO's dynamic sampling. Tied groups teach nothing, so sample more and prefer the groups that differ.
    for _refill in range(max_refills):
        untied = [group for group in grouped(sampled).values() if not is_tied(group)]
        if len(untied) >= groups_wanted:
            break
        sampled += draws.next_draw(group_size)

    untied_first = sorted(grouped(sampled).values(), key=is_tied)
    return [episode for group in untied_first[:groups_wanted] for episode in group]


def learn(
    args: argparse.Namespace,
    step: int,
    episodes: list[Episode],
    objective: "Objective",
    policy: "Policy",
    critic: "Critic | None",
    reference: "Policy | None",
    teacher: "Teacher | None" = None,
    max_staleness: int = 0,
) -> dict[str, float]:
    """From rewards to advantages to the optimizer's steps. Each tensor here is [tokens], over all sampled tokens."""
    from advantages import Rollouts, estimate, lambda_returns, soft_length_penalty, with_penalties
    from losses import KL_ESTIMATORS
    from update import Optimizer, lr_factor, update_critic, update_policy
    from verbatim.training.token_batch import TokenBatch

    batch = TokenBatch(episodes)
    if max_staleness:
        batch.set_ages(version=step - 1)
    turns = batch.turns(batch.everything)

    # A turn's reward sits on its last token.
    rewards = batch.rewards
    if fraction := args.length_penalty_fraction:
        length_penalties = []
        for _, turn in turns:
            limit = args.max_turn_tokens or turn.max_tokens or objective.max_episode_tokens
            length_penalties.append(soft_length_penalty(turn.sampled_count, limit, fraction))
        rewards = rewards + batch.on_last_tokens(length_penalties)

    reference_logprobs = None
    if reference:
        reference_logprobs = reference.score(turns, batch.size).outputs
    elif args.kl_coef:  # Under LoRA, the policy's own frozen weights are the reference.
        reference_logprobs = policy.score_without_adapters(turns, batch.size).outputs

    values = None
    if critic:
        values = critic.score(turns, batch.size).outputs.double()
    rollouts = Rollouts(
        rewards=rewards,
        episode=batch.episode,
        turn=batch.turn,
        group=batch.role_group,
        values=values,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        episodes=batch.episodes,
        turns=[turn for _, turn in turns],
    )

    advantages = estimate(args.advantage, rollouts)
    metrics = {"reward/no_advantage": float((advantages == 0).double().mean())}

    kl_is_in_reward = bool(args.kl_coef) and args.kl_in == "reward"
    old_scores = None
    if kl_is_in_reward or teacher:
        old_scores = policy.score(turns, batch.size)

    if kl_is_in_reward:
        assert old_scores and reference_logprobs is not None
        penalties = -args.kl_coef * KL_ESTIMATORS[args.kl_estimator](old_scores.outputs - reference_logprobs)
        advantages = with_penalties(args.advantage, rollouts, penalties)
        rollouts = replace(rollouts, rewards=rewards + penalties)  # The critic learns the penalised return.

    if teacher:
        assert old_scores
        teachers_view, hint_counts = teacher.view_of(episodes)
        metrics |= hint_counts
        log_ratio = teacher.logprobs(teachers_view) - old_scores.outputs
        advantages = advantages + args.teacher_coef * log_ratio
        metrics["policy/teacher_kl"] = -float(log_ratio.mean())

    metrics |= {"advantage/min": float(advantages.min()), "advantage/max": float(advantages.max())}
    in_loss = _episodes_in_loss(batch, args.overlong_filter)  # [episodes]
    mini_batches = []
    for chosen in batch.mini_batches(args.mini_batch_prompts, args.epochs, seed=f"{args.seed}/{step}"):
        if (chosen & in_loss).any():
            mini_batches.append(chosen & in_loss)

    factor = lr_factor(step, args.steps, args.lr_warmup_steps, args.lr_schedule)
    optimizer = Optimizer(args.lr * factor, args.weight_decay, args.max_grad_norm)
    policy_batches = mini_batches if step > args.critic_warmup_steps else []
    metrics |= update_policy(
        policy, batch, policy_batches, advantages, objective, optimizer, old_scores, reference_logprobs
    )
    if critic and values is not None:
        optimizer = replace(optimizer, lr=args.critic_lr * factor)
        metrics |= update_critic(critic, batch, mini_batches, values, lambda_returns(rollouts), objective, optimizer)
    metrics["episode/trained"] = len(batch.whole[in_loss].unique())
    with_gradient = set(batch.whole[batch.gave_gradient].tolist())
    for index, episode in enumerate(episodes):
        episode.gave_gradient = index in with_gradient
    return metrics


def _episodes_in_loss(batch: "TokenBatch", overlong_filter: bool) -> "Tensor":
    """A filtered episode leaves the loss, but stays in its group's baseline."""
    in_loss = batch.everything.clone()  # [episodes]
    if overlong_filter:
        for index, episode in enumerate(batch.episodes):
            if any(turn.finish_reason == "length" for turn in episode.turns):
                in_loss[index] = False
    if not in_loss.any():
        say("warning: --overlong-filter left no episode to train on. Raise --max-turn-tokens.")
    return in_loss


# ---- The run that the loop drives ----

_IN_FLIGHT = "partial_rollouts"  # A checkpoint's note of the groups that were in flight.
_SAMPLED = "sampled_tokens"  # Its note of how many tokens training has sampled in all.
_MAX_RETRY_SECONDS = 600


class Run:
    """A training run, for the loop in `train` or for one of your own. `args` is what `parse` returns.

    Entering it loads or resumes. It saves on an error or a signal, and exports the model at the end. In each of
    `steps`, call `sample` as often as you like, and then `learn`, `sync` and `finish`, alike on every rank.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self._ties = TieWatch()
        self._cache = CacheWatch()
        self._due = "with Run(args) as run"  # what must come next

    def __enter__(self) -> "Run":
        self._check_due("with Run(args) as run")
        if self.args.plan:
            raise UserError("--plan trains nothing. Pass it to train_grpo.py itself.")
        quiet_libraries()
        from advantages import NEED_CRITIC
        from verbatim.run.training import Training

        with ExitStack() as stack:
            self._training = stack.enter_context(
                Training(self.args, "train_grpo", ChatTemplate, Checkpoints, NEED_CRITIC)
            )
            self._start()
            stack.pop_all()
        self._due = "for step in run.steps"
        return self

    def __exit__(self, *error: Any) -> bool:
        self._due = "with Run(args) as run"
        return self._training.__exit__(*error)

    @property
    def steps(self) -> Iterator[int]:
        """The numbers of the steps that remain. It ends early after a signal."""
        self._check_due("for step in run.steps")
        for step in self._training.steps():
            self._draws.begin(step)
            self._sampler.engine.take_cache_counts()  # Those of an evaluation do not count.
            self._due = "run.learn(episodes)"
            yield step
            self._check_due("for step in run.steps")

    @property
    def tasks(self) -> Sequence[Task]:
        """The training tasks. Each has an `id` and a `row`."""
        return self._draws.tasks

    @property
    def state(self) -> dict[Any, Any]:
        """A loop's own JSON values and episodes. A checkpoint holds them as they were when its step finished."""
        return self._training.state

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        self._training.state = state

    def sample(self, tasks: Iterable["Task | Restart"] | None = None, group_size: int | None = None) -> list[Episode]:
        """Play a group for each task, or else for the step's own draw. Returns the episodes that can be trained."""
        self._check_due("run.learn(episodes)", came="run.sample()")
        args = self.args
        if tasks is None:
            attempt = partial(roll_out, self._draws, args.prompts_per_step, group_size, args.max_refills)
        else:
            attempt = partial(self._draws.of_tasks, list(tasks), group_size)
        idle_before = dict(self._sampler.pacer.idle_seconds)
        with self._training.timed("rollout"):
            episodes = self._retrying(attempt)
        for cause, seconds in self._sampler.pacer.idle_seconds.items():
            self._training.add(f"time/engine_idle_{cause}", seconds - idle_before[cause])
            self._training.add("time/engine_idle", seconds - idle_before[cause])
        self._rollout.check_limits(self._draws.sampled)
        self._rollout.is_at_start = False
        return [episode for episode in episodes if episode.usable]

    def restart(self, episode: Episode, turn: int) -> "Task | Restart":
        """A task for `sample`: that episode's, with its first `turn` turns already played."""
        return self._draws.restart(episode, turn)

    def learn(self, episodes: Iterable[Episode], max_staleness: int | None = None) -> dict[str, float]:
        """Check the episodes and train on them. You may have filtered, re-scored or added some. Returns the metrics.

        No token may have been sampled more than `max_staleness` updates ago. By default that is the flag's.
        """
        from verbatim.training.check import check_episodes, check_versions

        self._check_due("run.learn(episodes)")
        args = self.args
        training = self._training
        sampled = self._draws.sampled
        if args.max_staleness and not sampled:
            raise UserError("with --max-staleness, each step must call run.sample(), to take the groups in flight.")
        if max_staleness is None:
            max_staleness = args.max_staleness
        episodes = list(episodes)
        check_episodes(episodes, training.ranks)
        step = training.done + 1
        metrics: dict[str, float] = {}
        with training.timed("update"):
            self._rollout.rest()
            self._handover.to_trainer()
            if episodes:
                check_versions(episodes, step - 1, max_staleness)
                models = (self.policy, self.critic, self.reference, self.teacher)
                metrics = learn(args, step, episodes, self.objective, *models, max_staleness)
        self._draws.note_gradients(episodes)
        cache_use = self._cache.metrics(sampled, *self._sampler.engine.take_cache_counts())
        metrics = summarise(sampled, args.eval_pass_reward) | cache_use | metrics
        notes = training.checkpoints.notes
        notes[_SAMPLED] = metrics["tokens/sampled_total"] = notes.get(_SAMPLED, 0) + metrics["tokens/sampled"]
        if args.max_staleness:
            notes[_IN_FLIGHT] = self._draws.state()
        training.learned(metrics, sampled)
        self._end_at_budget()
        if args.group_size > 1 and args.advantage != "none":
            self._ties.note(metrics)
        self._due = "run.sync()"
        return metrics

    def sync(self) -> None:
        """Give the engine the policy's weights, and check that they have arrived."""
        self._check_due("run.sync()")
        with self._training.timed("sync"):
            self._handover.to_engine(self._training.done)
        self._due = "run.finish(metrics)"

    def finish(self, metrics: dict[str, float]) -> None:
        """Evaluate if that is due, log `metrics`, and save if that is due."""
        self._check_due("run.finish(metrics)")
        self._training.finish(metrics)
        self._due = "for step in run.steps"

    def _start(self) -> None:
        """Check all that can be checked without weights, and then load the engine, the models and any checkpoint."""
        from update import make_optimizer
        from verbatim.run.draws import Draws
        from verbatim.run.handover import Handover
        from verbatim.training.lora import check_can_stop

        args = self.args
        training = self._training
        inputs = training.inputs
        self.template = inputs.template
        self._rollout = rollout = _checked_rollout(args, inputs)
        config = replace(inputs.model_config(make_optimizer), offload=args.offload)
        if args.lora_rank and not args.stop:
            check_can_stop(inputs.model_folder, inputs.template)
        model_reader = "the KL's reference" if args.kl_coef else rollout.model_reader
        training.claim(model_reader, rollout.evaluation_hash())

        # Start vLLM before the trainer: it sizes its cache from the GPU memory that is free.
        self._sampler = sampler = training.stack.enter_context(rollout.started(args.lora_rank))
        sampler.engine.sleep()
        training.before_export = self._put_engine_to_sleep
        self.objective = make_objective(args, inputs)
        self.policy, self.critic, self.reference = load_models(args, config, inputs.ranks)
        self.teacher = rollout.prepare(self.policy)
        models = [model for model in (self.policy, self.critic, self.reference, self.teacher) if model]
        self._handover = Handover(sampler.engine, self.policy, models, inputs.dtype)
        training.computing += [model for model in (self.reference, self.teacher) if model]
        trained = {"policy": self.policy, "critic": self.critic} if self.critic else {"policy": self.policy}
        training.resume(trained, partial(rollout.evaluate, sampler, self._handover), args.log_episodes)

        sizes = (args.prompts_per_step, args.group_size, args.max_staleness, args.steps)
        self._draws = Draws(sampler, rollout.tasks["train"], args.seed, *sizes)
        if _IN_FLIGHT in training.checkpoints.notes:
            self._draws.restore(training.checkpoints.notes[_IN_FLIGHT])
        self._end_at_budget()
        if training.done == training.last_step < args.steps:
            say(f"warning: --max-sampled-tokens {args.max_sampled_tokens} leaves no step to take. Raise it to go on.")
        self._handover.to_engine(training.done)

    def _put_engine_to_sleep(self) -> None:
        self._rollout.rest()
        self._sampler.engine.sleep()

    def _retrying(self, attempt: Callable[[], Any]) -> Any:
        """Call `attempt` until most of its episodes hold up. The wait doubles each time."""
        training = self._training
        most = self.args.max_step_attempts
        seconds = self.args.step_retry_seconds
        for failures in count(1):
            try:
                return attempt()
            except RolloutFailed as error:
                # If the very first step fails, the cause is most likely a mistake, and someone is watching.
                if training.done == 0 or failures == most:
                    raise
                say(f"warning: attempt {failures} of {most} at step {training.done + 1} failed. {error}")
            training.add("episode/retried_steps", 1)
            training.save()
            say(f"trying again in {seconds:g} s")
            training.wait(seconds)
            seconds = max(seconds, min(2 * seconds, _MAX_RETRY_SECONDS))

    def _end_at_budget(self) -> None:
        training = self._training
        budget = self.args.max_sampled_tokens
        sampled = training.checkpoints.notes.get(_SAMPLED, 0)
        if budget and sampled >= budget:
            training.last_step = training.done
        elif budget and training.done == self.args.steps:
            say(f"warning: --steps ends the run at {sampled:,} tokens, short of --max-sampled-tokens {budget:,}.")

    def _check_due(self, due: str, came: str | None = None) -> None:
        if due != self._due:
            raise UserError(
                f"`{came or due}` came where `{self._due}` is due. Inside `with Run(args) as run`, each of run.steps "
                "takes any number of samples, and then learn, sync and finish. To train on nothing, call run.learn([])."
            )


def _checked_rollout(args: argparse.Namespace, inputs: "Inputs") -> Rollout:
    """The tasks and their rules, with the checks of a teacher and of hints, which need the env."""
    splits = ["train", "eval"] if args.eval_every else ["train"]
    rollout = Rollout(args, inputs, splits, vars(args))
    _check_teaching(args, rollout.rules.has_hints)
    engines = inputs.ranks.engine_count
    if args.prompts_per_step < engines:
        say(
            f"note: a group stays on one engine, so {engines - args.prompts_per_step} of {engines} engines will idle. "
            "Raise --prompts-per-step or --tensor-parallel."
        )
    return rollout


def load_models(
    args: argparse.Namespace, config: "ModelConfig", ranks: "Ranks"
) -> tuple["Policy", "Critic | None", "Policy | None"]:
    """The policy, and the critic and the reference if the flags call for them."""
    from advantages import NEED_CRITIC
    from verbatim.training.policy import Critic, Policy

    policy = Policy(config, ranks, args.temperature, args.lora_rank, args.lora_alpha, args.seed)
    critic = None
    if args.advantage in NEED_CRITIC:
        critic = Critic(config, ranks)
    reference = None
    if args.kl_coef and not args.lora_rank:
        reference = Policy(config, ranks, args.temperature, frozen=True)
    return policy, critic, reference


def make_objective(args: argparse.Namespace, inputs: "Inputs") -> "Objective":
    """The loss's settings, from the flags."""
    from losses import Clip
    from update import Objective

    usual_gap_limit = 0.01 if inputs.dtype.itemsize == 4 else 0.15
    max_episode_tokens = inputs.max_context_tokens
    if args.max_turn_tokens:
        max_episode_tokens = min(max_episode_tokens, (args.max_turns or DEFAULT_TURNS) * args.max_turn_tokens)
    return Objective(
        loss=args.loss,
        clip=Clip(args.clip_low, args.clip_high, args.dual_clip),
        average=args.loss_average,
        max_episode_tokens=max_episode_tokens,
        correction=args.correction,
        correction_cap=args.correction_cap,
        kl_coef=args.kl_coef if args.kl_in == "loss" else 0.0,
        kl_estimator=args.kl_estimator,
        entropy_coef=args.entropy_coef,
        value_clip=args.value_clip,
        max_logprob_gap=args.max_logprob_gap or usual_gap_limit,
    )


# ---- Checks of the flags ----


def _check_names(args: argparse.Namespace) -> None:
    import advantages
    import losses

    def check(flag: str, name: str, table: dict[str, Any]) -> None:
        if name not in table:
            raise UserError(f"{flag} {name} is not one of: {', '.join(table)}.")

    check("--advantage", args.advantage, advantages.ESTIMATORS)
    check("--loss", args.loss, losses.LOSSES)
    check("--loss-average", args.loss_average, losses.AVERAGES)
    check("--correction", args.correction, losses.CORRECTIONS)
    check("--kl-estimator", args.kl_estimator, losses.KL_ESTIMATORS)


def _refuse_idle_flags(args: argparse.Namespace, parser: Parser) -> None:
    """A flag that would have no effect is most likely a mistake."""
    import advantages
    import losses

    def refuse(reason: str, *names: str) -> None:
        for name in names:
            if name in args.given and getattr(args, name) != parser.get_default(name):
                flag = f"--{name.replace('_', '-')}"
                way_out = f" The saved run had it. Clear it with {flag}=None." if name in args.inherited else ""
                raise UserError(f"{flag} has no effect {reason}.{way_out}")

    if args.advantage not in advantages.NEED_CRITIC:
        refuse("without a critic (--algo ppo)", "critic_lr", "critic_warmup_steps", "gae_lambda", "value_clip")
    if args.advantage in advantages.IGNORE_GAMMA:
        refuse(f"with --advantage {args.advantage}", "gamma")
    if args.dual_clip and args.loss in ("gspo", "cispo", "dppo"):
        refuse(f"with --loss {args.loss}", "dual_clip")
    if not args.kl_coef:
        refuse("without --kl-coef", "kl_estimator", "kl_in")
    if args.correction == "none":
        refuse("with --correction none", "correction_cap")
    elif args.loss in losses.NEED_NO_CORRECTION:
        refuse(f"with --loss {args.loss}, which goes by the engine's log-probs itself", "correction", "correction_cap")
    if not args.reward_model:
        refuse("without --reward-model", "reward_model_timeout", "reward_model_weight")
    if not args.teacher_coef:
        refuse("with --teacher-coef 0", "teacher", "teacher_hint")
    if args.advantage == "none":
        refuse("with --algo distill, which ignores the rewards", "length_penalty_fraction", "max_refills")
    if not args.lora_rank:
        refuse("without --lora-rank", "lora_alpha")


def _check_values(args: argparse.Namespace) -> None:
    import advantages

    needs_groups = "compares the episodes of a group. Raise --group-size, or use --algo ppo."
    if args.group_size == 1 and args.max_refills:
        raise UserError(f"--max-refills {needs_groups}")
    if args.group_size == 1 and args.advantage in advantages.NEED_GROUPS:
        raise UserError(f"--advantage {args.advantage} {needs_groups}")
    if args.advantage == "maxrl" and args.length_penalty_fraction:
        raise UserError(
            "--advantage maxrl needs rewards from 0 to 1, and the length penalty takes them below 0. "
            "Pass --length-penalty-fraction 0, or choose another estimator."
        )
    if args.temperature == 0:
        raise UserError("--temperature 0 has no gradient. For greedy evaluation, use --eval-temperature 0.")
    if args.temperature < 0.01:
        raise UserError("--temperature must be at least 0.01, to which vLLM would raise it.")
    if 0 < args.dual_clip <= 1:
        raise UserError("--dual-clip must be above 1, or 0 for none.")
    if args.mini_batch_prompts and args.prompts_per_step % args.mini_batch_prompts:
        raise UserError(f"--mini-batch-prompts must divide --prompts-per-step {args.prompts_per_step}.")


def _check_teaching(args: argparse.Namespace, has_hints: bool) -> None:
    """This waits for the env, which may have hints of its own."""
    if args.teacher or has_hints:
        return
    if args.advantage == "none":
        raise UserError("--algo distill ignores the rewards, so it needs --teacher MODEL, or hints, to learn from.")
    if args.teacher_coef not in (0, 1):
        raise UserError("--teacher-coef has no effect without --teacher, --teacher-hint or an env that has hints.")


def main(argv: list[str] | None = None) -> int:
    quiet_libraries()
    args = parse(argv)
    if args.plan:
        from advantages import NEED_CRITIC
        from verbatim.run.plan import print_plan

        return print_plan(args, has_critic=args.advantage in NEED_CRITIC)
    try:
        train(args)
    except Stopped as stop:
        return stop.status
    return 0


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
