"""What comes once a group has finished: its env's `score_group`, and the hints for its teacher."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from envs.base import Env, GroupInfo, Reply
from episode import Episode, loggable
from verbatim.data.rows import find, plain_name
from verbatim.data.tasks import Task
from verbatim.loading import accepted
from verbatim.sampling.conversation import RolloutConfig
from verbatim.user_error import UserError
from verbatim.workers.calls import add_late_reward, fail
from verbatim.workers.threads import Worker


class GroupScorer:
    """It calls an env's class methods on a group's usable episodes. If one fails, so do all those episodes."""

    def __init__(self, task: Task, template: Any, config: RolloutConfig, info: GroupInfo) -> None:
        self._task = task
        self._template = template  # a ChatTemplate
        self._config = config
        self._info = info

    async def add_rewards(self, episodes: list[Episode]) -> None:
        if _has_own(self._task.env_class, "score_group"):
            for episode, result in await self._ask(self._task.env_class.score_group, episodes, "a reward"):
                add_late_reward(episode, result, "score_group")

    async def add_hints(self, episodes: list[Episode], column: str | None) -> None:
        """They come from the task's `column` if one is named, and otherwise from the env."""
        if column:
            for episode in episodes:
                episode.hint = hint_in(self._task.row, column)
        elif gives_hints(self._task.env_class):
            for episode, hint in await self._ask(self._task.env_class.hint, episodes, "a text or None"):
                _add_hint(episode, hint)

    async def _ask(self, method: Callable[..., Any], episodes: list[Episode], what: str) -> list[tuple[Episode, Any]]:
        """Each usable episode, with what the method gives for it, or the error that it raises."""
        usable = [episode for episode in episodes if episode.usable]
        if not usable:
            return []
        task = self._task
        options = accepted(method, task.env_kwargs | getattr(task.make_env, "keywords", {}))
        if "group" in inspect.signature(method).parameters:
            replies = [_replies_of(episode, self._template, self._config.stop) for episode in usable]
            prompt = self._template.codec.decode(usable[0].turns[0].prompt_ids)
            options["group"] = replace(self._info, replies=replies, rendered_prompt=prompt)
        copies = [episode.copy() for episode in usable]  # The env must not be able to change what is trained.
        worker = Worker(self._config.env_timeout)
        try:
            returned = await worker.call(lambda _: method(copy.deepcopy(task.row), copies, **options))
            results = _as_list(returned, len(usable), f"{method.__name__}() must give {what}")
        except UserError as error:
            results = [error] * len(usable)
        finally:
            await worker.close()
        return list(zip(usable, results, strict=True))


def _has_own(env_class: Any, name: str) -> bool:
    method = getattr(env_class, name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Env, name).__func__


def _replies_of(episode: Episode, template: Any, stop_strings: Sequence[str]) -> list[Reply]:
    replies = []
    for number, (turn, context) in enumerate(zip(episode.turns, episode.turn_contexts(), strict=True)):
        messages, tools = episode.conversation(context)
        message = messages[-1]
        prefill = None
        if "prefill" in message:
            prefill = {"role": "assistant", "content": message["prefill"]}
        reply, _ = template.parse(turn, tools, stop_strings, number, prefill)
        replies.append(reply)
    return replies


def _as_list(returned: Any, count: int, what: str) -> list[Any]:
    if returned is None:
        return [0.0] * count
    is_sequence = isinstance(returned, list | tuple) or getattr(returned, "ndim", None) == 1  # numpy's and torch's too
    if not is_sequence or len(returned) != count:
        raise UserError(f"the env's {what} for each of {count} episodes, not {returned!r:.80}.")
    return list(returned)


# ---- Hints ----


def gives_hints(env_class: Any) -> bool:
    """Whether it has `Env.hint` of its own. An env may use that name for something else, such as a tool."""
    if not _has_own(env_class, "hint"):
        return False
    parameters = list(inspect.signature(env_class.hint).parameters)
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
