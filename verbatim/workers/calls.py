"""The calls that a worker makes of an env, and the checks of what comes back: messages, steps and rewards.

Whatever is wrong with those is the env's failure, and is raised as a UserError.
"""

import copy
import json
import math
import numbers
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from envs.base import AgentEnv, Endpoint, Env, Limits, Message, Reply, Row, Step, bypass_proxy, image_sources
from envs.tools import refuse_unserved_schemas, tool_schema
from episode import Episode, copy_nested
from verbatim.messages import text_of
from verbatim.templates.message_forms import as_text_message
from verbatim.user_error import UserError, first_line
from verbatim.workers.threads import EnvTimeout, describe_failure, then

# The critic squares returns in float32, which ends at 3e38. This leaves room for sums over turns, and for gradients.
MAX_REWARD = 1e12
MAX_OBSERVATION_CHARS = 2_000_000


@dataclass
class Opening:
    """What an env starts an episode with."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    limits: Limits
    is_text: bool = False  # `reset` gave a string.
    is_agent: bool = False  # Then it has neither messages nor tools, since an agent sends its own.


def reset_env(env: Env, row: Row) -> Any:
    """An `Opening`. The env gets a copy of the row, which its group shares."""

    def as_opening(returned: Any) -> Opening:
        if not isinstance(env, AgentEnv):
            messages = checked_messages(returned, "reset")
            return Opening(messages, _tool_schemas(env), _limits(env), is_text=isinstance(returned, str))
        if getattr(env.run, "__func__", None) is AgentEnv.run:
            raise UserError(f"{type(env).__name__} needs a run(task, endpoint) method.")
        return Opening([], [], _limits(env), is_agent=True)

    return then(env.reset(copy.deepcopy(row)), as_opening)


def step_env(env: Env, reply: Reply) -> Any:
    """A checked `Step`."""
    return then(env.step(reply), checked_step)


def cut_env_short(env: Env, stop_reason: str) -> Any:
    """A checked `Step`, or None if the env has nothing to add."""

    def as_step(returned: Any) -> Step | None:
        if returned is None:
            return None
        return checked_step(returned if isinstance(returned, Step) else Step(returned), "cut_short")

    return then(env.cut_short(stop_reason), as_step) if hasattr(env, "cut_short") else None


def run_agent(env: AgentEnv, row: Row, endpoint: Endpoint) -> Any:
    bypass_proxy(urlsplit(endpoint.base_url).hostname or "")  # A worker process may be older than the endpoint.
    return env.run(copy.deepcopy(row), endpoint)


def checked_messages(value: Any, method: str, earlier: list[Message] | None = None) -> list[Message]:
    """The opening messages of `reset`, or the observation of `step`. They are copies, which the env cannot change.

    `earlier` are the episode's messages so far, whose images count towards its limit.
    """
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not value:
        raise UserError(f"the env's {method}() must give a string or a list of messages, not {value!r:.80}.")
    try:
        messages = [as_text_message(message) for message in copy_nested(value, _tuple_key_as_text)]
        json.dumps([message.get("tool_calls") for message in messages])
    except (TypeError, ValueError) as error:
        raise UserError(f"the env's {method}() gave a message that cannot be read: {first_line(error)}") from None
    size = sum(len(text_of(message)) for message in messages)
    if size > MAX_OBSERVATION_CHARS:
        raise UserError(f"the env's {method}() gave {size:,} characters. The limit is {MAX_OBSERVATION_CHARS:,}.")
    if image_sources(messages):
        from verbatim.pictures import with_pictures

        return with_pictures(messages, earlier or [])
    return messages


def checked_step(step: Any, method: str = "step") -> Step:
    """A copy that holds plain Python values. Metrics that are not numbers are left out."""
    if not isinstance(step, Step):
        raise UserError(f"the env's {method}() must return a Step, not {step!r:.80}.")
    reward = _checked_reward(step.reward, method)
    try:
        done = bool(step.done)
        observation = step.observation or ""
        reported = step.metrics or {}
    except (RuntimeError, ValueError) as error:  # An array of several values is neither true nor false.
        raise UserError(f"the env's {method}() gave a Step that cannot be read: {first_line(error)}") from None
    if not isinstance(reported, Mapping):
        raise UserError(f"the metrics of the env's {method}() must be a dict, not {reported!r:.80}.")
    metrics = {str(name): float(value) for name, value in reported.items() if _is_number(value)}
    checked = Step()
    vars(checked).update(vars(step))  # This keeps any field that a fork has added.
    vars(checked).update(reward=reward, done=done, observation=observation, metrics=metrics)
    checked.info = _checked_info(checked.info or {}, method)
    roles = checked.role_rewards or {}
    if not isinstance(roles, Mapping) or not all(isinstance(role, str) for role in [checked.role, *roles]):
        raise UserError(
            f"the env's {method}() must give a role as a string, and role_rewards as a dict by role, "
            f"not {checked.role!r:.40} and {roles!r:.80}."
        )
    checked.role_rewards = {role: _checked_reward(earned, method) for role, earned in roles.items()}
    checked.trained = bool(checked.trained)
    return checked


def _checked_reward(reward: Any, method: str) -> float:
    if isinstance(reward, int) and abs(reward) > sys.float_info.max:  # It may be too long to print.
        raise UserError(f"the env's {method}() gave a reward that is too large for a float. Scale it down.")
    if not _is_number(reward):
        raise UserError(f"the env's {method}() gave the reward {reward!r:.80}, which is not a finite number.")
    if abs(float(reward)) > MAX_REWARD:
        raise UserError(
            f"the env's {method}() gave the reward {float(reward):g}, and training takes none beyond "
            f"{MAX_REWARD:g} in size. Scale it down or clip it."
        )
    return float(reward)


def _checked_info(info: Any, method: str) -> dict[str, Any]:
    """A deep copy, since the env may go on changing its notes. A pickle is also how they will reach other ranks."""
    if not isinstance(info, Mapping):
        raise UserError(f"the info of the env's {method}() must be a dict, not {info!r:.80}.")
    try:
        return pickle.loads(pickle.dumps(dict(info)))
    except Exception as error:
        raise UserError(f"the info of the env's {method}() must survive pickling: {first_line(error)}.") from None


def _limits(env: Env) -> Limits:
    limits = getattr(env, "limits", None)
    if not isinstance(limits, Limits):  # An env may use that name for something else.
        return Limits()
    for name, limit in vars(limits).items():
        if limit is not None and not (isinstance(limit, numbers.Integral) and int(limit) > 0):
            raise UserError(f"the env's limit {name} must be a whole number above 0, or None, not {limit!r:.80}.")
    return limits


def _tool_schemas(env: Env) -> list[dict[str, Any]]:
    schemas = [tool_schema(tool) for tool in env.tools or ()]
    for schema in schemas:
        if not isinstance(schema["function"], dict):
            raise UserError(f'the "function" of a tool\'s schema must be a dict, not {schema["function"]!r:.80}.')
    try:
        json.dumps(schemas)
    except (TypeError, ValueError) as error:
        raise UserError(f"a tool's schema must be JSON, since the model is shown it: {first_line(error)}.") from None
    refuse_unserved_schemas(env)
    return copy_nested(schemas)


def _tuple_key_as_text(leaf: Any) -> Any:
    """Rendering turns tuples into lists, which cannot be keys. Other values stay as they are, for templates to use."""
    return str(leaf) if isinstance(leaf, tuple) else leaf


def _is_number(value: Any) -> bool:
    """numpy's and torch's scalars count too."""
    if not isinstance(value, numbers.Number) and getattr(value, "ndim", None) != 0:
        return False
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):  # It is complex, text, or too large for a float.
        return False


def fail(episode: Episode, error: BaseException) -> None:
    """Mark the episode as failed, which leaves it out of its group's baseline and out of the loss."""
    episode.stop_reason = "timeout" if isinstance(error, EnvTimeout) else "error"
    episode.error = describe_failure(error)


def add_late_reward(episode: Episode, result: Any, method: str) -> None:
    """Add a reward that comes after the last turn: from `score_group`, an agent's `run` or a reward model.

    `result` is a number, a Step, or an exception, which fails the episode. `method` names its source in an error.
    """
    if isinstance(result, BaseException):
        return fail(episode, result)
    try:
        step = checked_step(result if isinstance(result, Step) else Step(result), method)
    except UserError as error:
        return fail(episode, error)
    episode.add_late_step(step)
