"""What comes once a group has finished: its env's `score_group`, and the hints for its teacher."""

import copy
import inspect
import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from envs.base import Env, GroupInfo, Reply
from episode import Episode, copy_nested, loggable
from verbatim.data.rows import find, plain_name
from verbatim.data.tasks import accepted, content_hash
from verbatim.sampling.conversation import RolloutConfig
from verbatim.sampling.scheduler import FinishGroup, Job, Play
from verbatim.user_error import UserError
from verbatim.workers.results import add_late_reward, fail, is_env_failure
from verbatim.workers.threads import EnvWorker, current_call


def score_group(
    job: Job,
    episodes: list[Episode],
    env: Env | None,
    worker: EnvWorker,
    template: Any,  # a ChatTemplate
    stop_strings: Sequence[str],
    info: GroupInfo,
    hint_column: str | None = None,
    asks_for_hints: bool = False,
) -> Play:
    """Play the scoring of a finished group, of which `job` is the first.

    If the env fails here, the rewards are not whole, so all of the group's episodes fail.
    """
    factory: Any = job.task.make_env
    env_class: Any = getattr(factory, "func", factory)  # For an env in a worker process, `env` is only a stand-in.
    if not isinstance(env_class, type):
        env_class = type(env)

    def ask(method: Callable[..., Any], what: str) -> Generator[Any, Any, list[tuple[Episode, Any]]]:
        """Each usable episode, with what the method gives for it, or the error that it raises."""
        usable = [episode for episode in episodes if episode.usable]
        if not usable:
            return []
        options = accepted(method, job.task.env_kwargs | getattr(factory, "keywords", {}))
        if "group" in inspect.signature(method).parameters:
            options["group"] = replace(
                info,
                replies=[_replies_of(episode, template, stop_strings) for episode in usable],
                rendered_prompt=template.codec.decode(usable[0].turns[0].prompt_ids),
                env=env,
                seed=content_hash(job.key),
            )
        call = partial(method, copy.deepcopy(job.task.row), list(map(_copy_of, usable)), **options)
        try:
            results = _as_list((yield worker.call(call)), len(usable), what)
        except BaseException as error:
            if not is_env_failure(error, worker):
                raise
            results = [error] * len(usable)
        return list(zip(usable, results, strict=True))

    if _scores_groups(env_class):
        for episode, result in (yield from ask(env_class.score_group, "score_group() must give a reward")):
            add_late_reward(episode, result, "score_group")
    if hint_column:
        for episode in episodes:
            episode.hint = hint_in(job.task.row, hint_column)
    elif asks_for_hints and gives_hints(env_class):
        for episode, hint in (yield from ask(env_class.hint, "hint() must give a text or None")):
            _add_hint(episode, hint)
    if worker.latest is not None:
        yield worker.close()


def group_scorer(
    template: Any, config: RolloutConfig, info: GroupInfo, hint_column: str | None = None, asks_for_hints: bool = False
) -> FinishGroup:
    """`score_group`, in the form that a scheduler calls."""
    info = replace(info, env_processes=config.env_processes)
    return partial(
        score_group,
        template=template,
        stop_strings=config.stop,
        info=info,
        hint_column=hint_column,
        asks_for_hints=asks_for_hints,
    )


def _scores_groups(env_class: type[Env]) -> bool:
    method = getattr(env_class, "score_group", None)
    return method is not None and getattr(method, "__func__", None) is not Env.score_group.__func__  # type: ignore[attr-defined]


def _replies_of(episode: Episode, template: Any, stop_strings: Sequence[str]) -> list[Reply]:
    replies = []
    for number, (turn, context) in enumerate(zip(episode.turns, episode.turn_contexts(), strict=True)):
        messages, tools = episode.conversation(context)
        message = messages[-1]
        prefill = None
        if "prefill" in message:
            prefill = {"role": "assistant", "content": message["prefill"]}
        reply, _ = template.parse(turn.lazy_copy(), tools, stop_strings, number, prefill)
        replies.append(reply)
    return replies


def _copy_of(episode: Episode) -> Episode:
    """The env must not be able to change what is trained. A deep copy would take each id apart, which is slow."""
    return replace(
        episode,
        turns=[turn.lazy_copy() for turn in episode.turns],
        messages=copy_nested(episode.messages),
        tools=copy_nested(episode.tools),
        metrics=dict(episode.metrics),
        absent_rewards=dict(episode.absent_rewards),
        task=copy_nested(episode.task),
        contexts=copy.deepcopy(episode.contexts),
    )


def _as_list(returned: Any, count: int, what: str) -> list[Any]:
    if returned is None:
        return [0.0] * count
    is_sequence = isinstance(returned, list | tuple) or getattr(returned, "ndim", None) == 1  # numpy's and torch's too
    if not is_sequence or len(returned) != count:
        raise UserError(f"the env's {what} for each of {count} episodes, not {returned!r:.80}.")
    return list(returned)


# ---- Hints ----


def gives_hints(env_class: Any) -> bool:
    """Whether it has `Env.hint` of its own. An older env may use that name for something else, such as a tool."""
    method = getattr(env_class, "hint", None)
    if not callable(method) or getattr(method, "__func__", None) is Env.hint.__func__:  # type: ignore[attr-defined]
        return False
    parameters = list(inspect.signature(method).parameters)
    if parameters[:3] == ["self", "task", "episodes"]:
        raise UserError(f"{env_class.__name__}.hint is called for a whole group, so it must be a @classmethod.")
    is_of_class = isinstance(inspect.getattr_static(env_class, "hint"), classmethod | staticmethod)
    return is_of_class and len(parameters) >= 2


def hint_in(row: Any, column: str) -> str:
    """The column's text, or "" where the row has none."""
    value = find(row, (column, plain_name(column)))
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(loggable(value), ensure_ascii=False)


def _add_hint(episode: Episode, hint: Any) -> None:
    if isinstance(hint, BaseException):
        fail(episode, hint)
    elif hint and not isinstance(hint, str):
        fail(episode, UserError(f"the env's hint() must give a text or None for each episode, not {hint!r:.80}."))
    else:
        episode.hint = hint or ""


# ---- For our envs that leave their reward to `score_group`, which is a class method and so has no env of its own ----

_EnvType = TypeVar("_EnvType", bound=Env)


def is_stepped_by_rollout(env: Env) -> bool:
    """Call it in `step`. If a program or another env is the caller, no `score_group` will follow."""
    call = current_call.get()
    return call is not None and isinstance(call.entry, partial) and call.entry.func == env.step


def env_for_group(env_class: type[_EnvType], options: dict[str, Any], group: GroupInfo) -> _EnvType:
    """An env that has played the group, or a new one like it if those were in worker processes."""
    if isinstance(group.env, env_class):
        return group.env
    parameters = inspect.signature(env_class).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {key: value for key, value in options.items() if key in parameters}
    return env_class(**options)
