"""Running an episode's env in a worker process of its own, so that killing it harms no other episode."""

import inspect
import pickle
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from envs import AgentEnv, Endpoint, Env, Reply, Step, ToolEnv
from envs.agent import _bypass_proxy
from envs.base import Row
from envs.calls import Call, current_call
from envs.loading import load, name_of
from envs.pool import Pool, Worker
from envs.tools import tool_schema
from verbatim.sampling.env_values import checked_messages, checked_step, read_env
from verbatim.user_error import UserError


def placed(make_env: Callable[[], Env], processes: int) -> Callable[[], Env]:
    """`make_env`, or a stand-in if the env belongs in a worker. `processes` is --env-processes."""
    factory = make_env if isinstance(make_env, partial) else partial(make_env)
    own_process = getattr(factory.func, "own_process", None)
    if own_process is None:
        own_process = processes != 0
    if not own_process:
        return make_env
    size = processes if processes > 0 else None
    source = _source_of(factory.func)
    is_agent = isinstance(factory.func, type) and issubclass(factory.func, AgentEnv)
    stand_in = _PooledAgent if is_agent else _PooledEnv
    return partial(stand_in, _pool(source, size), partial(_open, source, factory.args, factory.keywords))


def _source_of(env_class: Callable[..., Env]) -> str | bytes:
    """How a worker finds the class: by the name that it was loaded under, or else by importing its module."""
    name = name_of(env_class)
    if name:
        return name
    if getattr(env_class, "__module__", None) != "__main__":
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            return pickle.dumps(env_class)
    raise UserError(f"a worker process cannot import {env_class!r}. Define it at the top level of a file of its own.")


@cache
def _pool(source: str | bytes, size: int | None) -> Pool:
    return Pool(partial(_prepare, source), size)


class _PooledEnv(Env):
    """It stands in for the env in the trainer's process, and passes each call on."""

    def __init__(self, pool: Pool, open_env: Callable[[Row], Any]) -> None:
        self._pool = pool
        self._open_env = open_env
        self._worker: Worker | None = None
        self._lock = threading.Lock()  # After a timeout, `close` starts on another thread before the kill is done.

    def reset(self, task: Row) -> Any:
        with self._lock, self._pool.slot() as call:
            self._worker = self._pool.new_worker(call)
            messages, (self.tools, self.limits) = self._worker.run(partial(self._open_env, task), call)
        return messages

    def step(self, reply: Reply) -> Step:
        assert self._worker
        with self._lock, self._pool.slot() as call:
            return self._worker.run(partial(_step, reply), call)

    def close(self) -> None:
        with self._lock:
            worker = self._worker
        if worker is None:
            return
        try:
            if worker.is_alive:
                with self._pool.slot() as call:
                    worker.run(_close, call)
        finally:
            worker.end()


class _PooledAgent(_PooledEnv, AgentEnv):
    def run(self, task: Row, endpoint: Endpoint) -> Any:
        """It takes no slot. An agent mostly waits for the engine, which under --batched waits for all the others."""
        assert self._worker
        call = current_call.get() or Call()
        with self._lock, call.uninterrupted():
            return self._worker.run(partial(_run_agent, task, endpoint), call)


# The rest of this file runs in the pool's processes.

_env: Any = None


def _find_class(source: str | bytes) -> Any:
    if isinstance(source, str):
        return load(source)
    return pickle.loads(source)


def _prepare(source: str | bytes) -> None:
    env_class = _find_class(source)
    if isinstance(env_class, type) and issubclass(env_class, ToolEnv):
        tool_schema(_example_tool)  # It imports pydantic, which would take each episode a tenth of a second or more.


def _example_tool(text: str) -> None:
    """It is never called."""


def _open(source: str | bytes, args: tuple[Any, ...], kwargs: dict[str, Any], task: Row) -> Any:
    global _env
    _env = _find_class(source)(*args, **kwargs)
    return _then(_env.reset(task), _opening)


def _step(reply: Reply) -> Any:
    return _then(_env.step(reply), _plain_step)


def _run_agent(task: Row, endpoint: Endpoint) -> Any:
    _bypass_proxy(urlsplit(endpoint.base_url).hostname or "")  # A worker may be older than the endpoint.
    return _then(_env.run(task, endpoint), lambda reward: reward)


def _close() -> Any:
    if _env is None:
        return None
    return _then(_env.close(), lambda ignored: None)


def _opening(messages: Any) -> tuple[Any, Any]:
    if isinstance(_env, AgentEnv):
        return [], read_env(_env)
    return checked_messages(messages, "reset", sys.maxsize), read_env(_env)


def _plain_step(value: Any) -> Step:
    """Leave out what the rollout would leave out, since that may be something that cannot be pickled."""
    step = checked_step(value)
    if step.done:
        step.observation = ""
        step.context = None
    if step.context is not None:
        step.context = checked_messages(step.context, "step", sys.maxsize)
    with suppress(UserError):  # The rollout raises it, if it comes to need the observation.
        if step.observation:
            step.observation = checked_messages(step.observation, "step", sys.maxsize)
    return step


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the result of a sync or an async method."""

    async def convert_later(awaitable: Awaitable[Any]) -> Any:
        return convert(await awaitable)

    if inspect.isawaitable(result):
        return convert_later(result)
    return convert(result)
