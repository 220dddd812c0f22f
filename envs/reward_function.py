"""A one-turn env around reward functions written for TRL, verl or OpenRLHF. The env itself is at the end."""

import asyncio
import copy
import inspect
import math
import numbers
import statistics
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar

from envs import tools
from envs.base import Env, GroupInfo, Message, Reply, Row, Step
from episode import Episode
from verbatim.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, answer_of, check_prompt, find, prompt_of, reference_reply
from verbatim.loading import FunctionOrigin
from verbatim.messages import text_of
from verbatim.sampling.group_rewards import env_for_group, is_stepped_by_rollout
from verbatim.user_error import UserError
from verbatim.workers.placement import MovableFunction
from verbatim.workers.processes import WorkerError
from verbatim.workers.threads import then

# ---- What each of those trainers passes to a reward function ----


@dataclass
class TrainerState:
    """The fields of transformers' class of this name, which would take each worker seconds to import."""

    global_step: int = 0  # steps finished
    max_steps: int = 0
    epoch: float = 0  # A run counts as one epoch, so this is the share of its steps that are finished.
    num_train_epochs: int = 1
    # The rest are never filled in.
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    train_batch_size: int | None = None
    num_input_tokens_seen: int = 0
    total_flos: float = 0
    log_history: list[dict[str, float]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: str | None = None
    trial_params: dict[str, Any] | None = None
    stateful_callbacks: dict[str, Any] = field(default_factory=dict)


@dataclass
class Completion:
    """One reply to be scored."""

    task: Row
    text: str
    ids: list[int] | None = None  # Only a rollout knows them.
    as_messages: bool = False  # Give a TRL function messages, even if the row's prompt is a string.
    rendered_prompt: str | None = None  # As the model saw it. Only a rollout knows it.


@dataclass
class FunctionLog:
    """What a TRL function has logged in one call."""

    metrics: dict[str, list[Any]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # [completions] each

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.columns.setdefault(column, []).extend(values)


def trl_arguments(task: Row, text: str) -> dict[str, Any]:
    """TRL's arguments for a batch of one. As in TRL, the completion is a list of messages if the prompt is."""
    prompt = _trl_prompt(task)
    completion: str | list[Message] = text
    if not isinstance(prompt, str):
        completion = [{"role": "assistant", "content": text}]
    columns = {name: [value] for name, value in task.items() if name != "prompt"}
    return {**columns, "prompts": [prompt], "completions": [completion]}


def _trl_prompt(task: Row) -> str | list[Message]:
    if task.get("prompt"):
        return task["prompt"]
    question = find(task, PROMPT_COLUMNS)
    if isinstance(question, str):
        return question
    return prompt_of(task)


def _answer(task: Row, columns: tuple[str, ...] = ANSWER_COLUMNS) -> Any:
    answer = find(task, columns)
    if answer is None and find(task, PROMPT_COLUMNS) is None:
        return reference_reply(task)
    return answer


def trl_batch(completions: list[Completion], state: TrainerState, log: FunctionLog) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for completion in completions:
        one = trl_arguments(copy.deepcopy(completion.task), completion.text)
        if completion.as_messages:
            one["prompts"] = [copy.deepcopy(prompt_of(completion.task))]
            one["completions"] = [[{"role": "assistant", "content": completion.text}]]
        if completion.ids is not None:
            one["completion_ids"] = [list(completion.ids)]
        for name, values in one.items():
            arguments.setdefault(name, []).extend(values)
    return {**arguments, "trainer_state": state, "log_metric": log.log_metric, "log_extra": log.log_extra}


def verl_arguments(task: Row, text: str) -> dict[str, Any]:
    extra_info = task.get("extra_info")
    return {
        "data_source": task.get("data_source"),
        "solution_str": text,
        "ground_truth": _answer(task),
        "extra_info": {} if extra_info is None else extra_info,
    }


def verl_batch(completions: list[Completion]) -> dict[str, Any]:
    """The arguments of verl's batch manager: a list of each of `verl_arguments`, under its name in the plural."""
    arguments: dict[str, Any] = {}
    for completion in completions:
        for name, value in verl_arguments(copy.deepcopy(completion.task), completion.text).items():
            arguments.setdefault(f"{name}s", []).append(value)
    return arguments


def openrlhf_batch(completions: list[Completion]) -> dict[str, Any]:
    """OpenRLHF's arguments. A query is the prompt, as the chat template rendered it, and then the reply."""
    queries = []
    prompts = []
    labels = []
    for completion in completions:
        prompt = completion.rendered_prompt or "\n".join(map(text_of, prompt_of(completion.task)))
        prompts.append(prompt)
        queries.append(prompt + completion.text)
        labels.append(copy.deepcopy(_answer(completion.task, ("label", *ANSWER_COLUMNS))))
    return {"queries": queries, "prompts": prompts, "labels": labels}


# ---- One function: whose signature it has, how it is called, and what its result means ----

MESSAGES_SWITCH = "as_messages"


class SignatureStyle(Enum):
    TRL = auto()
    VERL = auto()
    VERL_BATCH = auto()
    OPENRLHF = auto()


# The first of these arguments that a function names tells its style.
_STYLE_BY_ARGUMENT = {
    "completions": SignatureStyle.TRL,
    "solution_str": SignatureStyle.VERL,
    "solution_strs": SignatureStyle.VERL_BATCH,
    "completion_ids": SignatureStyle.TRL,
    "queries": SignatureStyle.OPENRLHF,
}


@dataclass
class Score:
    reward: Any  # None means that the row is not this function's. The rollout refuses what is not a number.
    parts: dict[str, Any] = field(default_factory=dict)  # from a dict that the function returned
    logged: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScoringSettings:
    """What all calls for one group share."""

    options: dict[str, Any]  # from --env-kwargs
    state: TrainerState = field(default_factory=TrainerState)
    processes: int = 0  # from --env-processes


class Scorer:
    """One reward function, with what its signature says about how to call it."""

    def __init__(self, function: Callable[..., Any], origin: FunctionOrigin | None = None) -> None:
        inner = function
        while isinstance(inner, partial):
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)

        self.named: set[str] = set()
        self.required: set[str] = set()
        self.takes_any = False
        self._read_signature(function)
        self.style = self._find_style()
        self._function = MovableFunction(function, origin)
        self._takes_one_at_a_time = self.style is SignatureStyle.VERL

    def takes(self, argument: str) -> bool:
        return self.takes_any or argument in self.named

    def missing(self, completion: Completion, options: dict[str, Any]) -> set[str]:
        return self.required - self._job([completion], ScoringSettings(options)).arguments.keys()

    async def score(self, completions: list[Completion], settings: ScoringSettings) -> list[Score | Exception]:
        """A score for each completion. If they are scored one at a time, an error stands in for its own only."""
        if not self._takes_one_at_a_time:
            try:
                return [*await self._call(completions, settings)]
            except _WrittenForOne:
                if not self._takes_one_at_a_time:  # Another group may have found that out meanwhile.
                    note = f"note: {self.name} scores only one completion of a group, so it now gets one at a time."
                    print(note, file=sys.stderr)
                self._takes_one_at_a_time = True

        async def score_one(completion: Completion) -> Score | Exception:
            try:
                (score,) = await self._call([completion], settings)
            except Exception as error:
                return error
            return score

        return await asyncio.gather(*map(score_one, completions))

    def _read_signature(self, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # A built-in function may have no signature. It is refused for its lack of a style.
            return
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any = True
            elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self.named.add(parameter.name)
                if parameter.default is parameter.empty:
                    self.required.add(parameter.name)

    def _find_style(self) -> SignatureStyle:
        for argument, style in _STYLE_BY_ARGUMENT.items():
            if argument in self.named:
                return style
        if not self.takes_any:
            raise UserError(
                f'reward function {self.name} needs an argument "completions" or "completion_ids" (TRL), '
                '"solution_str" or "solution_strs" (verl), or "queries" (OpenRLHF). '
                "If it makes a reward function, call it in a file, and name the result."
            )
        if self.name == "compute_score":  # It reads all from **kwargs, and this is verl's default name.
            return SignatureStyle.VERL
        return SignatureStyle.TRL

    def _job(self, completions: list[Completion], settings: ScoringSettings) -> "_Job":
        log = FunctionLog()
        if self.style is SignatureStyle.TRL:
            offered = trl_batch(completions, settings.state, log)
        elif self.style is SignatureStyle.VERL:
            offered = verl_arguments(copy.deepcopy(completions[0].task), completions[0].text)
        elif self.style is SignatureStyle.VERL_BATCH:
            offered = verl_batch(completions)
        else:
            offered = openrlhf_batch(completions)
            # OpenRLHF passes its arguments by place, and its users often call the third "answers".
            if "answers" in self.named and "labels" not in self.named:
                offered["answers"] = offered["labels"]
        arguments = {name: value for name, value in (offered | settings.options).items() if self.takes(name)}
        if MESSAGES_SWITCH not in self.named:
            arguments.pop(MESSAGES_SWITCH, None)
        return _Job(arguments, log)

    async def _call(self, completions: list[Completion], settings: ScoringSettings) -> list[Score]:
        count = len(completions)
        make_job = partial(self._job, completions, settings)
        try:
            outcome: _Outcome = await self._function.run(make_job, settings.processes)
        except Exception as error:
            if count > 1 and "too many values to unpack (expected 1" in str(error):
                raise _WrittenForOne from None
            if self._may_want_messages(error, completions[0]):
                raise TypeError(
                    f"{error}\n{self.name} got strings, since the row's prompt is one. If it reads messages, "
                    f"""pass --env-kwargs '{{"{MESSAGES_SWITCH}": true}}'."""
                ) from error
            raise

        if self.style is SignatureStyle.VERL:
            return [self._one_score(outcome.result)]
        if self.style is SignatureStyle.OPENRLHF:
            return self._openrlhf_scores(outcome.result, count)
        scores = [self._one_score(value) for value in self._one_for_each(outcome.result, count)]
        for name, values in outcome.log.metrics.items():
            _log_on_each(scores, name, statistics.fmean(values))
        for name, values in outcome.log.columns.items():
            _log_on_each(scores, name, values)
        return scores

    def _may_want_messages(self, error: Exception, completion: Completion) -> bool:
        if self.style is not SignatureStyle.TRL:
            return False
        (given,) = trl_batch([completion], TrainerState(), FunctionLog())["completions"]
        if not isinstance(given, str):
            return False
        if isinstance(error, TypeError | AttributeError | IndexError | WorkerError):
            return any(sign in str(error) for sign in ("string ind", "'str' object"))
        return False

    def _one_for_each(self, result: Any, count: int) -> list[Any]:
        if not isinstance(result, list):
            raise UserError(f"{self.name} must return a list with a reward for each completion, not {result!r:.80}.")
        if len(result) == 1 and count > 1:
            raise _WrittenForOne
        if len(result) != count:
            raise UserError(f"{self.name} returned {len(result)} rewards for {count} completions. Return one for each.")
        return result

    def _one_score(self, value: Any) -> Score:
        if isinstance(value, dict):
            if "score" not in value:
                raise UserError(f'{self.name} returned a dict with no "score" (found: {", ".join(map(str, value))}).')
            return Score(value["score"], parts=value)
        if self.style is SignatureStyle.TRL and isinstance(value, float) and math.isnan(value):
            return Score(None)  # TRL turns None into NaN, and so treats both alike.
        return Score(value)

    def _openrlhf_scores(self, result: Any, count: int) -> list[Score]:
        if not isinstance(result, dict):
            result = {"rewards": result}
        if "rewards" not in result:
            raise UserError(f'{self.name} returned a dict with no "rewards" (found: {", ".join(map(str, result))}).')
        rewards = result["rewards"]
        if isinstance(rewards, numbers.Number):  # Its newer versions pass one query at a time.
            rewards = [rewards]
        scores = [Score(reward) for reward in self._one_for_each(rewards, count)]
        if result.get("scores") is not None:
            _log_on_each(scores, "score", result["scores"])
        for name, values in (result.get("extra_logs") or {}).items():
            _log_on_each(scores, name, values)
        return scores


def _log_on_each(scores: list[Score], name: str, values: Any) -> None:
    """Log a value on each score. `values` has one for each completion, or one for them all."""
    if not isinstance(values, list):
        values = [values]
    if len(values) == 1:
        values = values * len(scores)
    for score, value in zip(scores, values, strict=False):
        score.logged[name] = value


class _WrittenForOne(Exception):
    """The function takes a list, but was written for a list of one."""


@dataclass
class _Outcome:
    result: Any
    log: FunctionLog


@dataclass
class _Job:
    """One call. In a worker it is a copy, so its log travels back with its result."""

    arguments: dict[str, Any]
    log: FunctionLog

    def __call__(self, function: Callable[..., Any]) -> _Outcome | Awaitable[_Outcome]:
        return then(function(**self.arguments), self._outcome)

    def _outcome(self, result: Any) -> _Outcome:
        result = _plain(result)
        self.log.columns = _plain(self.log.columns)
        return _Outcome(result, self.log)


def _plain(value: Any) -> Any:
    """The value with its tensors, arrays, tuples and generators turned into lists and Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator | MappingView):
        return [_plain(item) for item in value]  # type: ignore[union-attr]
    return value


# ---- The env ----

_ANSWER_ARGUMENTS = {SignatureStyle.VERL: "ground_truth", SignatureStyle.VERL_BATCH: "ground_truths"}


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
        needs_group = len(given) > 1 or given[0].style is not SignatureStyle.VERL
        own_process = False if needs_group else None  # Its `step` then does nothing that would need a worker.

    RewardFunction.__name__ = "+".join(scorer.name for scorer in given)
    return RewardFunction


def env_of_origins(origins: list[FunctionOrigin]) -> type[Env]:
    """The env for the functions that --env names."""
    scorers = []
    for origin in origins:
        function = origin.find()
        if not callable(function) or isinstance(function, type):
            raise UserError(
                f"{origin.source}:{origin.attribute} holds {function!r:.80}, which is not a reward function. "
                "For a reward model, pass --reward-model."
            )
        scorers.append(Scorer(function, origin))
    return env_of_scorers(scorers)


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
    def check(cls, task: Row, /, **options: Any) -> None:  # type: ignore[override]
        check_prompt(task, used={name for scorer in cls.scorers for name in scorer.named})
        prompt_of(task)  # This checks the images and other media too, even in a column that a function names.
        # verl's rows may leave it empty, but a row with no such column would score 0 in silence.
        needs_answer = any(_ANSWER_ARGUMENTS.get(scorer.style) in scorer.required for scorer in cls.scorers)
        has_answer_column = any(column.partition(".")[0] in task for column in ANSWER_COLUMNS)
        if needs_answer and not has_answer_column:
            answer_of(task)  # It raises the error that lists the columns.
        may_add_arguments = vars(cls).keys() & {"__init__", "check"} or cls._has_own_methods()  # as a subclass can
        if not may_add_arguments:
            cls._check_columns(task, options)

    @classmethod
    def _check_columns(cls, task: Row, options: dict[str, Any]) -> None:
        """Refuse a row without a column that a function requires, unless --env-kwargs give that argument."""
        names_only = Completion(dict.fromkeys(task) | {"prompt": "?"}, "", ids=[])  # The cells need not be copied.
        for scorer in cls.scorers:
            if missing := scorer.missing(names_only, options):
                raise UserError(
                    f"{scorer.name} needs a column {', '.join(sorted(missing))} (found: {', '.join(task)}). "
                    "Add the column, give the argument a default, or pass it in --env-kwargs."
                )

    @classmethod
    def check_reward_weights(cls, weights: Sequence[float]) -> None:
        if cls._has_own_methods():
            raise UserError(f"{cls.__name__} has its own reset() or step(), so --reward-weights cannot reach it.")
        if len(weights) != len(cls.scorers):
            names = ", ".join(scorer.name for scorer in cls.scorers)
            raise UserError(f"--reward-weights has {len(weights)} numbers. Give one for each of: {names}.")

    def reset(self, task: Row) -> list[Message]:
        self.task = task
        self._check_columns(task, self.options)
        return prompt_of(task)

    async def step(self, reply: Reply) -> Step:
        is_in_own_worker = self.own_process and tools.in_worker
        if self._scores_in_groups() and (is_in_own_worker or is_stepped_by_rollout(self)):
            return Step(done=True)

        for scorer in self.scorers:
            if "completion_ids" in scorer.required:
                raise UserError(f'{scorer.name} needs "completion_ids", which only a rollout\'s own step() can give.')
        (step,) = await self._score(
            [self._completion(self.task, reply.text)], ScoringSettings(self.options), weights=None
        )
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
        return await env._score(completions, ScoringSettings(env.options, state, processes), group.reward_weights)

    @classmethod
    def _has_own_methods(cls) -> bool:
        """Whether a subclass has its own `reset` or `step`. No group would see what they do to a task or reward."""
        return cls.reset is not _RewardFunctions.reset or cls.step is not _RewardFunctions.step

    @classmethod
    def _scores_in_groups(cls) -> bool:
        return cls.needs_group and not cls._has_own_methods()

    def _is_used(self, option: str) -> bool:
        if option == MESSAGES_SWITCH and any(scorer.style is SignatureStyle.TRL for scorer in self.scorers):
            return True
        return any(scorer.takes(option) for scorer in self.scorers)

    def _completion(self, task: Row, text: str, ids: list[int] | None = None) -> Completion:
        return Completion(task, text, ids, as_messages=bool(self.options.get(MESSAGES_SWITCH)))

    async def _score(
        self, completions: list[Completion], settings: ScoringSettings, weights: Sequence[float] | None
    ) -> list[Step | Exception]:
        """A step for each completion. As in TRL, sync functions run in order, and then the async ones together."""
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
    """The names under which the scorers are logged. Two partials of one function have the same name."""
    names: list[str] = []
    for place, scorer in enumerate(scorers, start=1):
        if scorer.name in names or (scorer.name == "reward" and len(scorers) > 1):  # The sum is logged as "reward".
            names.append(f"{scorer.name}_{place}")
        else:
            names.append(scorer.name)
    return names
