"""Calling an env's `score_group` on a finished group, and adding what it gives to the episodes."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from envs import Env, Message, Reply, Step
from envs.base import GroupInfo
from envs.tasks import accepted, content_hash
from episode import Episode, Turn, copy_nested
from verbatim.sampling.env_values import checked_step
from verbatim.sampling.env_worker import EnvWorker
from verbatim.sampling.scheduler import EnvTimeout, Job, Play, describe_failure, is_env_failure
from verbatim.templates.text_codec import TextCodec
from verbatim.user_error import UserError


class Reader(Protocol):
    """Turns ids back into text. chat_template.ChatTemplate is one."""

    codec: TextCodec

    def parse(
        self, turn: Turn, tools: Any, stop_strings: Sequence[str], number: int, prefill: Message | None
    ) -> tuple[Reply, Message]: ...


def score_group(
    job: Job,
    episodes: list[Episode],
    env: Env | None,
    worker: EnvWorker,
    template: Reader,
    stop_strings: Sequence[str],
    info: GroupInfo,
) -> Play:
    """`job` is the group's first. If the env fails here, the rewards are not whole, so all its episodes fail."""
    factory: Any = job.task.make_env
    env_class: Any = getattr(factory, "func", factory)  # For an env in a worker process, `env` is only a stand-in.
    if not isinstance(env_class, type):
        env_class = type(env)
    usable = [episode for episode in episodes if episode.usable]
    if not usable or not _scores_groups(env_class):
        return
    options = accepted(env_class.score_group, job.task.env_kwargs | getattr(factory, "keywords", {}))
    if "group" in inspect.signature(env_class.score_group).parameters:
        options["group"] = replace(
            info,
            replies=[_replies_of(episode, template, stop_strings) for episode in usable],
            rendered_prompt=template.codec.decode(usable[0].turns[0].prompt_ids),
            env=env,
            seed=content_hash(job.key),
        )
    call = partial(env_class.score_group, copy.deepcopy(job.task.row), list(map(_copy_of, usable)), **options)
    try:
        results = _as_list((yield worker.call(call)), len(usable))
    except BaseException as error:
        if not is_env_failure(error, worker):
            raise
        results = [error] * len(usable)
    for episode, result in zip(usable, results, strict=True):
        _add(episode, result)
    yield worker.close()


def _scores_groups(env_class: type[Env]) -> bool:
    method = getattr(env_class, "score_group", None)
    return method is not None and getattr(method, "__func__", None) is not Env.score_group.__func__  # type: ignore[attr-defined]


def _replies_of(episode: Episode, template: Reader, stop_strings: Sequence[str]) -> list[Reply]:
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
        task=copy_nested(episode.task),
        contexts=copy.deepcopy(episode.contexts),
    )


def _as_list(returned: Any, count: int) -> list[Any]:
    if returned is None:
        return [0.0] * count
    is_sequence = isinstance(returned, list | tuple) or getattr(returned, "ndim", None) == 1  # numpy's and torch's too
    if not is_sequence or len(returned) != count:
        raise UserError(
            f"the env's score_group() must give a reward for each of {count} episodes, not {returned!r:.80}."
        )
    return list(returned)


def _add(episode: Episode, result: Any) -> None:
    if isinstance(result, BaseException):
        episode.stop_reason = "timeout" if isinstance(result, EnvTimeout) else "error"
        episode.error = describe_failure(result)
        return
    try:
        step = checked_step(result if isinstance(result, Step) else Step(result), "score_group")
    except UserError as error:
        _add(episode, error)
        return
    episode.turns[-1].reward += step.reward
    episode.metrics |= step.metrics
