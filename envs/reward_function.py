"""A one-turn env around reward functions written for TRL, verl or OpenRLHF."""

import asyncio
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from envs import calls
from envs.base import Env, GroupInfo, Message, Reply, Row, Step
from envs.columns import ANSWER_COLUMNS, answer_of, check_prompt, prompt_of
from envs.group_scoring import env_for_group, is_stepped_by_rollout
from envs.reward_arguments import Completion, TrainerState, trl_arguments, verl_arguments  # noqa: F401
from envs.reward_scorer import MESSAGES_SWITCH, Score, Scorer, Settings, Style
from episode import Episode
from verbatim.user_error import UserError

_ANSWER_ARGUMENTS = {Style.VERL: "ground_truth", Style.VERL_BATCH: "ground_truths"}


def reward_function_env(function: Callable[..., Any] | Sequence[Callable[..., Any]]) -> type[Env]:
    """An env class that scores replies with a function, or a list of them. --env-kwargs go to each that takes them."""
    functions = function if isinstance(function, list | tuple) else [function]
    scorers = [Scorer(each) for each in functions]  # type: ignore[arg-type]
    return env_of_scorers(scorers)


def env_of_scorers(given: list[Scorer]) -> type[Env]:
    if not given:
        raise UserError("the list of reward functions is empty.")

    class RewardFunction(_RewardFunctions):
        scorers = given
        # verl's single signature needs no group. Scored in `step`, a reply that hangs it costs only its own episode.
        needs_group = len(given) > 1 or given[0].style is not Style.VERL
        own_process = False if needs_group else None  # Its `step` then does nothing that would need a worker.

    RewardFunction.__name__ = "+".join(scorer.name for scorer in given)
    return RewardFunction


class _RewardFunctions(Env):
    scorers: ClassVar[list[Scorer]]
    needs_group: ClassVar[bool]
    wants_null_cells = True

    def __init__(self, **options: Any) -> None:
        unknown = [key for key in options if not self._is_used(key)]
        if unknown:
            names = " or ".join(scorer.name for scorer in self.scorers)
            raise TypeError(f"{names} takes no argument {', '.join(sorted(unknown))}")
        self.options = options

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task, used={name for scorer in cls.scorers for name in scorer.named})
        prompt_of(task)  # This checks the images and other media too, even in a column that a function names.
        # verl's rows may leave it empty, but a row with no such column would score 0 in silence.
        needs_answer = any(_ANSWER_ARGUMENTS.get(scorer.style) in scorer.required for scorer in cls.scorers)
        if needs_answer and not _has_answer_column(task):
            answer_of(task)  # It raises the error that lists the columns.

    @classmethod
    def check_reward_weights(cls, weights: Sequence[float]) -> None:
        if cls._has_own_methods():
            raise UserError(f"{cls.__name__} has its own reset() or step(), so --reward-weights cannot reach it.")
        if len(weights) != len(cls.scorers):
            names = ", ".join(scorer.name for scorer in cls.scorers)
            raise UserError(f"--reward-weights has {len(weights)} numbers. Give one for each of: {names}.")

    def reset(self, task: Row) -> list[Message]:
        self.task = task
        for scorer in self.scorers:
            missing = scorer.missing(self._completion(task, "", ids=[]), self.options)
            if missing:
                columns = ", ".join(sorted(missing))
                raise UserError(f"{scorer.name} needs a column {columns} (found: {', '.join(task)}).")
        return prompt_of(task)

    async def step(self, reply: Reply) -> Step:
        is_in_own_worker = self.own_process and calls.in_worker
        if self._scores_in_groups() and (is_in_own_worker or is_stepped_by_rollout(self)):
            return Step(done=True)

        for scorer in self.scorers:
            if "completion_ids" in scorer.required:
                raise UserError(f'{scorer.name} needs "completion_ids", which only a rollout\'s own step() can give.')
        (step,) = await self._score([self._completion(self.task, reply.text)], Settings(self.options), weights=None)
        if isinstance(step, Exception):
            raise step
        return step

    @classmethod
    async def score_group(  # type: ignore[override]
        cls, task: Row, episodes: list[Episode], /, group: GroupInfo, **options: Any
    ) -> list[Any] | None:
        if not cls._scores_in_groups():  # `step` has given the rewards, with a weight of 1.
            if not group.reward_weights:
                return None
            return [episode.reward * (group.reward_weights[0] - 1) for episode in episodes]

        env = env_for_group(cls, options, group)
        completions = []
        for episode, replies in zip(episodes, group.replies, strict=True):
            completion = env._completion(task, replies[-1].text, episode.turns[-1].sampled_ids)
            completion.rendered_prompt = group.rendered_prompt
            completions.append(completion)
        epoch = group.step / group.last_step if group.last_step else 0
        state = TrainerState(global_step=group.step, max_steps=group.last_step, epoch=epoch)
        processes = group.env_processes
        if cls.own_process and processes == 0:
            processes = -1
        return await env._score(completions, Settings(env.options, state, processes), group.reward_weights)

    @classmethod
    def _has_own_methods(cls) -> bool:
        """A subclass may change the task in its `reset`, or use the reward in its `step`. No group would see that."""
        return cls.reset is not _RewardFunctions.reset or cls.step is not _RewardFunctions.step

    @classmethod
    def _scores_in_groups(cls) -> bool:
        return cls.needs_group and not cls._has_own_methods()

    def _is_used(self, option: str) -> bool:
        if option == MESSAGES_SWITCH and any(scorer.style is Style.TRL for scorer in self.scorers):
            return True
        return any(scorer.takes(option) for scorer in self.scorers)

    def _completion(self, task: Row, text: str, ids: list[int] | None = None) -> Completion:
        return Completion(task, text, ids, as_messages=bool(self.options.get(MESSAGES_SWITCH)))

    async def _score(
        self, completions: list[Completion], settings: Settings, weights: Sequence[float] | None
    ) -> list[Step | Exception]:
        """As in TRL, the sync functions run in their order, and then the async ones run together."""
        scores = {}  # [completions] for each scorer
        for scorer in self.scorers:
            if not scorer.is_async:
                scores[scorer] = await scorer.score(completions, settings)
        waiting = [scorer for scorer in self.scorers if scorer.is_async]
        results = await asyncio.gather(*(scorer.score(completions, settings) for scorer in waiting))
        scores.update(zip(waiting, results, strict=True))

        names = _distinct_names(self.scorers)
        steps = []
        for index in range(len(completions)):
            by_name = {name: scores[scorer][index] for name, scorer in zip(names, self.scorers, strict=True)}
            steps.append(_weighted_sum(by_name, weights or [1.0] * len(names)))
        return steps


def _weighted_sum(scores: dict[str, Score | Exception], weights: Sequence[float]) -> Step | Exception:
    """One completion's reward, from the score that each function gave it."""
    terms = []
    metrics: dict[str, Any] = {}
    for (name, score), weight in zip(scores.items(), weights, strict=True):
        if isinstance(score, Exception):
            return score
        metrics |= score.logged
        if score.reward is None:
            continue
        if not isinstance(score.reward, numbers.Number):
            return UserError(f"{name} gave the reward {score.reward!r:.80}, which is not a finite number.")
        terms.append(weight * float(score.reward))  # type: ignore[arg-type]
        if len(scores) == 1:
            metrics |= score.parts
        else:
            metrics[name] = score.reward
            metrics |= {f"{name}/{key}": value for key, value in score.parts.items()}
    if not terms:
        # TRL leaves such a completion out of the baseline too. A reward of 0 would give it an advantage.
        return UserError(f"no reward function scored this reply: {', '.join(scores)} gave None.")
    return Step(reward=sum(terms), done=True, metrics=metrics)


def _distinct_names(scorers: list[Scorer]) -> list[str]:
    """The names under which they are logged. Two partials of one function have the same name."""
    names: list[str] = []
    for place, scorer in enumerate(scorers, start=1):
        if scorer.name in names or (scorer.name == "reward" and len(scorers) > 1):  # The sum is logged as "reward".
            names.append(f"{scorer.name}_{place}")
        else:
            names.append(scorer.name)
    return names


def _has_answer_column(task: Row) -> bool:
    return any(column.partition(".")[0] in task for column in ANSWER_COLUMNS)
