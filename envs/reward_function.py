"""A one-turn env around reward functions written for TRL, verl or OpenRLHF. The env itself is at the end."""

import asyncio
import copy
import inspect
import math
import numbers
import statistics
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

from envs.base import Env, GroupInfo, Message, Reply, Row, Step
from envs.tools import call_from_async
from episode import Episode
from verbatim.data.rows import (
    ANSWER_COLUMNS,
    answer_of,
    check_prompt,
    chosen_column,
    find,
    find_answer,
    plain_name,
    prompt_of,
    read_row,
)
from verbatim.loading import FunctionOrigin, alarm_watch, import_source, watch_for_alarms
from verbatim.messages import text_of
from verbatim.user_error import UserError
from verbatim.workers.placement import pool_for
from verbatim.workers.threads import is_stepped_by_rollout, then

MESSAGES_SWITCH = "as_messages"
_LABEL_COLUMNS = ("label", *ANSWER_COLUMNS)  # OpenRLHF keeps its answers in the first.

# ---- What each of those trainers passes to a reward function ----


@dataclass
class Batch:
    """The replies to one task."""

    task: Row
    texts: list[str]
    ids: list[list[int]] | None  # Only a rollout knows them.
    options: dict[str, Any]  # from --env-kwargs
    group: GroupInfo = field(default_factory=GroupInfo)

    def each(self, value: Any) -> list[Any]:
        """A copy for each reply, since a function may change what it is given."""
        return [copy.deepcopy(value) for _ in self.texts]


def _trl(batch: Batch) -> dict[str, Any]:
    reading = read_row(batch.task)
    prompt: Any = reading.prompt
    completions: list[Any] = [[{"role": "assistant", "content": text}] for text in batch.texts]
    if reading.text and not batch.options.get(MESSAGES_SWITCH):  # As in TRL, a prompt that is a string gives strings.
        systems = [message["content"] for message in reading.prompt if message["role"] == "system"]
        prompt = "\n\n".join([*systems, reading.text])
        completions = list(batch.texts)
    step, last_step = batch.group.step, batch.group.last_step
    # transformers' own class would take each worker seconds to import. A run counts as one epoch.
    state = SimpleNamespace(global_step=step, max_steps=last_step, epoch=step / max(last_step, 1))
    arguments = {name: batch.each(value) for name, value in batch.task.items() if plain_name(name) != "prompt"}
    if batch.ids is not None:
        arguments["completion_ids"] = copy.deepcopy(batch.ids)
    return arguments | {"prompts": batch.each(prompt), "completions": completions, "trainer_state": state}


def _verl_batch(batch: Batch) -> dict[str, Any]:
    return {
        "data_sources": batch.each(find(batch.task, ["data_source"])),
        "solution_strs": list(batch.texts),
        "ground_truths": batch.each(find_answer(batch.task)),
        "extra_infos": batch.each(find(batch.task, ["extra_info"]) or {}),
    }


def _verl(batch: Batch) -> dict[str, Any]:
    """For a batch of one reply."""
    return {name.removesuffix("s"): value for name, (value,) in _verl_batch(batch).items()}


def _openrlhf(batch: Batch) -> dict[str, Any]:
    """A query is the prompt, as the chat template rendered it, and then the reply."""
    prompt = batch.group.rendered_prompt or "\n".join(map(text_of, prompt_of(batch.task)))
    labels = batch.each(find_answer(batch.task, _LABEL_COLUMNS))
    return {"queries": [prompt + text for text in batch.texts], "prompts": batch.each(prompt), "labels": labels}


# The first of these arguments that a function names tells whose signature it has.
_STYLES = {
    "completions": _trl,
    "solution_str": _verl,
    "solution_strs": _verl_batch,
    "completion_ids": _trl,
    "queries": _openrlhf,
}

# ---- One function: how it is called, and what its result means ----


@dataclass
class Score:
    reward: Any  # None means that the row is not this function's.
    parts: dict[str, Any] = field(default_factory=dict)  # from a dict that the function returned
    logged: dict[str, Any] = field(default_factory=dict)


class Scorer:
    """One reward function, with what its signature says about how to call it."""

    def __init__(self, function: Callable[..., Any], origin: FunctionOrigin | None = None) -> None:
        inner = function.func if isinstance(function, partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # A built-in function may have no signature. It is refused for its lack of a style.
            parameters = []
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self.named = {one.name for one in named}
        self._required = {one.name for one in named if one.default is one.empty}
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.style = self._find_style()
        self._function = _MovableFunction(function, origin)

    def takes(self, argument: str) -> bool:
        return argument in self.named or (self._takes_any and argument != MESSAGES_SWITCH)

    def check(self, task: Row, options: dict[str, Any]) -> None:
        """Refuse a task that lacks what the function needs."""
        # The cells need not be copied to learn which arguments they give.
        call = self._call_for(Batch(dict.fromkeys(task) | {"prompt": "?"}, [""], [[]], options))
        if missing := self._required - {*call.arguments, *call.loggers}:
            raise UserError(
                f"{self.name} needs a column {', '.join(sorted(missing))} (found: {', '.join(task)}). "
                "Add the column, give the argument a default, or pass it in --env-kwargs."
            )
        answer_arguments = (self.named - options.keys()) & {"ground_truth", "ground_truths", "labels", "answers"}
        columns = _LABEL_COLUMNS if self.style is _openrlhf else ANSWER_COLUMNS
        if column := chosen_column(task, columns):
            needs_answer = not column.startswith("reward_")  # verl's own rows may leave it empty.
        else:
            needs_answer = self.style is not _openrlhf and bool(answer_arguments & self._required)
        if needs_answer and answer_arguments and self.style is not _trl:
            answer_of(task, columns)

    async def score(self, batch: Batch) -> Sequence[Score | BaseException]:
        """A score for each reply. If they are scored one at a time, an error stands in for its own only."""
        if self.style is not _verl:
            return await self._score(batch)
        singles = [self._score(replace(batch, texts=[text])) for text in batch.texts]
        results = await asyncio.gather(*singles, return_exceptions=True)
        return [result if isinstance(result, BaseException) else result[0] for result in results]

    def _find_style(self) -> Callable[[Batch], dict[str, Any]]:
        for argument, style in _STYLES.items():
            if argument in self.named:
                return style
        if not self._takes_any:
            raise UserError(
                f'reward function {self.name} needs an argument "completions" or "completion_ids" (TRL), '
                '"solution_str" or "solution_strs" (verl), or "queries" (OpenRLHF). '
                "If it makes a reward function, call it in a file, and name the result."
            )
        return _verl if self.name == "compute_score" else _trl  # It reads all from **kwargs. That name is verl's.

    def _call_for(self, batch: Batch) -> "_Call":
        offered = self.style(batch)
        if self.style is _openrlhf and "answers" in self.named:  # OpenRLHF passes its labels by place.
            offered["answers"] = offered["labels"]
        # An argument `final_answer` gets the column "Final Answer".
        by_plain_name = {plain_name(name): value for name, value in offered.items()}
        named = {name: by_plain_name[plain_name(name)] for name in self.named if plain_name(name) in by_plain_name}
        arguments = {name: value for name, value in (named | offered | batch.options).items() if self.takes(name)}
        loggers = [name for name in ("log_metric", "log_extra") if self.style is _trl and self.takes(name)]
        return _Call(arguments, loggers)

    async def _score(self, batch: Batch) -> list[Score]:
        try:
            result, logs = await self._function.run(partial(self._call_for, batch), batch.group.env_processes)
        except Exception as error:
            reads_messages = "string ind" in str(error) or "'str' object" in str(error)
            if reads_messages and self.style is _trl and isinstance(_trl(batch)["prompts"][0], str):
                raise TypeError(
                    f"{error}\n{self.name} got strings, since the row's prompt is one. If it reads messages, "
                    f"""pass --env-kwargs '{{"{MESSAGES_SWITCH}": true}}'."""
                ) from error
            raise
        if self.style is _verl:
            result = [result]
        if self.style is _openrlhf:
            result = result if isinstance(result, dict) else {"rewards": result}
            logs = {"score": result.get("scores")} | (result.get("extra_logs") or {})
            result = _for_each(self._entry(result, "rewards"), 1)
        count = len(batch.texts)
        if not isinstance(result, list):
            raise UserError(f"{self.name} must return a list with a reward for each completion, not {result!r:.80}.")
        if len(result) != count:
            raise UserError(f"{self.name} returned {len(result)} rewards for {count} completions. Return one for each.")
        scores = [self._one_score(value) for value in result]
        for name, values in logs.items():
            for score, value in zip(scores, _for_each(values, count), strict=False):
                score.logged[name] = value
        return scores

    def _one_score(self, value: Any) -> Score:
        if isinstance(value, dict):
            return Score(self._entry(value, "score"), parts=value)
        if self.style is _trl and isinstance(value, float) and math.isnan(value):
            return Score(None)  # TRL turns None into NaN, and so treats both alike.
        return Score(value)

    def _entry(self, result: dict[str, Any], key: str) -> Any:
        if key not in result:
            raise UserError(f'{self.name} returned a dict with no "{key}" (found: {", ".join(map(str, result))}).')
        return result[key]


def _for_each(values: Any, count: int) -> list[Any]:
    """`values` has one for each reply, or one for them all."""
    if not isinstance(values, list):
        values = [values]
    return values * count if len(values) == 1 else values


@dataclass
class _Call:
    """One call. It may travel to a worker process, so what the function logs comes back with its result."""

    arguments: dict[str, Any]
    loggers: list[str]  # which of TRL's two it takes

    def __call__(self, function: Callable[..., Any]) -> Any:
        metrics: dict[str, list[float]] = {}
        columns: dict[str, list[Any]] = {}
        loggers = {
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: columns.setdefault(column, []).extend(values),
        }

        def with_logs(result: Any) -> tuple[Any, dict[str, Any]]:
            means = {name: statistics.fmean(values) for name, values in metrics.items()}
            return _plain(result), means | _plain(columns)

        return then(function(**self.arguments | {name: loggers[name] for name in self.loggers}), with_logs)


def _plain(value: Any) -> Any:
    """The value with its tensors, arrays, tuples and generators turned into lists and Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator | MappingView):
        return [_plain(item) for item in value]  # type: ignore[union-attr]
    return value


# ---- A function may set an alarm, as math-verify does, which Python allows only on a main thread ----
#
# A function runs on a thread of this process until it is caught trying. That call is given up, and it and all later
# ones run in a worker process. So a function that never tries keeps its state, its models and its connections.

FunctionJob = Callable[[Callable[..., Any]], Any]  # It is given the function, and calls it. It may be pickled.


class _MovableFunction:
    """A reward function, which runs on a thread until it is caught setting an alarm, and then in workers."""

    def __init__(self, function: Callable[..., Any], origin: FunctionOrigin | None) -> None:
        watch_for_alarms()
        self._function = function
        self._origin = origin
        self._needs_worker = False

    async def run(self, make_job: Callable[[], FunctionJob], processes: int = 0) -> Any:
        """The job's result. `make_job` is called for each try, since one that was given up may have changed it.

        `processes` is --env-processes. Any value but 0 asks for a worker from the start.
        """
        if processes == 0 and not self._needs_worker:
            tried_alarm = threading.Event()
            token = alarm_watch.set(tried_alarm)
            try:
                result = await call_from_async(make_job(), self._function)
                if not tried_alarm.is_set():  # A bare `except:` swallows even _NotOnMainThread.
                    return result
            except BaseException:
                if not tried_alarm.is_set():
                    raise
            finally:
                alarm_watch.reset(token)
            self._needs_worker = True
        origin = self._origin or _origin_of(self._function)
        pool = pool_for(import_source, origin.source, processes)
        return await call_from_async(pool.call, _run_in_worker, origin, make_job())


def _origin_of(function: Callable[..., Any]) -> FunctionOrigin:
    """Where a worker finds a function that a program has passed to `reward_function_env` itself."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module and module.__name__ != "__main__":
        is_run_by_path = module.__name__.startswith(("user_env_", "user_package_"))
        source = inspect.getfile(module) if is_run_by_path else module.__name__
        for attribute, value in list(vars(module).items()):
            if value is function:
                return FunctionOrigin(source, attribute)
    raise UserError(
        f"{function!r:.80} needs a worker process, as for an alarm, and a worker cannot import it. "
        "Give it a name at the top level of a file, and load it as file.py:name."
    )


def _run_in_worker(origin: FunctionOrigin, job: FunctionJob) -> Any:
    return job(origin.find())


# ---- The env ----


def reward_function_env(function: Any) -> type[Env]:
    """An env class that scores replies with a function, or a list of them. --env-kwargs go to each that takes them."""
    functions = function if isinstance(function, list | tuple) else [function]
    given = [one if isinstance(one, Scorer) else Scorer(one) for one in functions]
    if not given:
        raise UserError("the list of reward functions is empty.")

    class RewardFunction(_RewardFunctions):
        scorers = given
        # verl's single signature needs no group. Scored in `step`, a reply that hangs it costs only its own episode.
        needs_group = len(given) > 1 or given[0].style is not _verl
        own_process = False if needs_group else None  # Its `step` then does nothing that would need a worker.

    RewardFunction.__name__ = "+".join(scorer.name for scorer in given)
    return RewardFunction


def env_of_origins(origins: list[FunctionOrigin]) -> type[Env]:
    """The env for the functions that --env names."""
    for origin in origins:
        if not callable(origin.find()) or isinstance(origin.find(), type):
            raise UserError(
                f"{origin.source}:{origin.attribute} holds {origin.find()!r:.80}, which is not a reward function. "
                "For a reward model, pass --reward-model."
            )
    return reward_function_env([Scorer(origin.find(), origin) for origin in origins])


class _RewardFunctions(Env):
    scorers: ClassVar[list[Scorer]]
    needs_group: ClassVar[bool]
    wants_null_cells = True

    def __init__(self, **options: Any) -> None:
        for key in options.keys() - {MESSAGES_SWITCH}:
            if not any(scorer.takes(key) for scorer in self.scorers):
                raise TypeError(f"{type(self).__name__} takes no argument {key}")
        self.options = options

    @classmethod
    def check(cls, task: Row, /, **options: Any) -> None:  # type: ignore[override]
        check_prompt(task, used={name for scorer in cls.scorers for name in scorer.named})
        prompt_of(task)  # This checks the images and other media too, even in a column that a function names.
        for scorer in cls.scorers:
            scorer.check(task, options)

    @classmethod
    def check_reward_weights(cls, weights: Sequence[float]) -> None:
        if len(weights) != len(cls.scorers):
            names = ", ".join(scorer.name for scorer in cls.scorers)
            raise UserError(f"--reward-weights has {len(weights)} numbers. Give one for each of: {names}.")

    def reset(self, task: Row) -> list[Message]:
        self.task = task
        return prompt_of(task)

    async def step(self, reply: Reply) -> Step:
        if self.needs_group and is_stepped_by_rollout(self):
            return Step(done=True)  # `score_group` follows.
        (step,) = await self._steps(Batch(self.task, [reply.text], None, self.options))
        if isinstance(step, BaseException):
            raise step
        return step

    @classmethod
    async def score_group(  # type: ignore[override]
        cls, task: Row, episodes: list[Episode], /, group: GroupInfo, **options: Any
    ) -> list[Any]:
        if not cls.needs_group:  # `step` has given the rewards, with a weight of 1.
            (weight,) = group.reward_weights or [1]
            return [episode.reward * (weight - 1) for episode in episodes]
        texts = [replies[-1].text for replies in group.replies]
        ids = [episode.turns[-1].sampled_ids for episode in episodes]
        return await cls._steps(Batch(task, texts, ids, options, group))

    @classmethod
    async def _steps(cls, batch: Batch) -> list[Step | BaseException]:
        """A step for each reply. As in TRL, sync functions run in order, and then the async ones together."""
        scores = {scorer: await scorer.score(batch) for scorer in cls.scorers if not scorer.is_async}
        waiting = [scorer for scorer in cls.scorers if scorer.is_async]
        scores |= zip(waiting, await asyncio.gather(*(scorer.score(batch) for scorer in waiting)), strict=True)

        names = _distinct_names(cls.scorers)
        weights = batch.group.reward_weights or [1.0] * len(names)
        by_reply = zip(*(scores[scorer] for scorer in cls.scorers), strict=True)
        return [_weighted_sum(dict(zip(names, of_reply, strict=True)), weights) for of_reply in by_reply]


def _weighted_sum(scores: dict[str, Score | BaseException], weights: Sequence[float]) -> Step | BaseException:
    """One completion's reward, from the score that each function gave it."""
    terms = []
    metrics: dict[str, Any] = {}
    for (name, score), weight in zip(scores.items(), weights, strict=True):
        if isinstance(score, BaseException):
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
    """The names under which the scorers are logged. Two partials of one function have the same name."""
    names: list[str] = []
    for place, scorer in enumerate(scorers, start=1):
        if scorer.name in names or (scorer.name == "reward" and len(scorers) > 1):  # The sum is logged as "reward".
            names.append(f"{scorer.name}_{place}")
        else:
            names.append(scorer.name)
    return names
