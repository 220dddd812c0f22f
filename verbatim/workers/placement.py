"""Whether an env runs on a thread or in a process. Each episode's may get its own, so that a kill harms no other."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from envs.base import Env, Step
from envs.tools import ToolEnv, tool_schema
from verbatim.loading import load, name_of
from verbatim.redaction import hidden
from verbatim.user_error import UserError
from verbatim.workers.calls import checked_messages, run_agent
from verbatim.workers.processes import Pool, Process
from verbatim.workers.threads import EnvCall, Worker, close_env, current_call, then


def worker_for(env_class: Any, timeout: float, processes: int) -> Worker:
    """The worker for one episode's env. The last two are --env-timeout and --env-processes."""
    own_process = getattr(env_class, "own_process", None)
    if own_process is None:
        own_process = processes != 0
    return _ProcessWorker(_source_of(env_class), timeout, processes) if own_process else Worker(timeout)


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
def pool_for(find: Callable[[Any], Any], source: str | bytes, processes: int) -> Pool:
    """The workers that have run `find(source)`, which imports the user's code. `processes` is --env-processes."""
    return Pool(partial(_prepare, find, source), size=processes if processes > 0 else None)


class _ProcessWorker(Worker):
    """A worker whose thread passes each call on to the process that holds the env."""

    def __init__(self, source: str | bytes, timeout: float, processes: int) -> None:
        super().__init__(timeout)
        self._source = source
        self._pool = pool_for(_find_class, source, processes)
        self._process: Process | None = None
        self._lock = threading.Lock()  # After a timeout, `close` starts on another thread before the kill is done.

    async def open(self, make_env: Callable[[], Any]) -> None:
        await self.call(_make_env, self._source, getattr(make_env, "args", ()), getattr(make_env, "keywords", {}))

    def _apply(self, function: Callable[..., Any], *args: Any) -> Any:
        call = current_call.get()
        assert call
        job = partial(_on_env, function, *args)
        with call.uninterrupted(), self._lock:
            if function is close_env:
                return self._close(job, call)
            # An agent holds no slot. It mostly waits for the engine, which under --batched waits for all agents.
            if function is run_agent and self._process:
                return self._process.run(job, call)
            with self._pool.slot():
                self._process = self._process or self._pool.new_process(call)
                return self._process.run(job, call)

    def _close(self, job: Callable[[], None], call: EnvCall) -> None:
        if self._process is None:
            return
        try:
            if self._process.is_alive:
                with self._pool.slot():
                    self._process.run(job, call)
        finally:
            self._process.end()


# ---- What runs in the pool's processes ----

_env: Any = None


def _find_class(source: str | bytes) -> Any:
    if isinstance(source, str):
        return load(source)
    return pickle.loads(source)


def _prepare(find: Callable[[Any], Any], source: str | bytes) -> None:
    found = find(source)
    if isinstance(found, type) and issubclass(found, ToolEnv):
        tool_schema(_example_tool)  # It imports pydantic, which would take each episode a tenth of a second or more.


def _example_tool(text: str) -> None:
    """A tool whose schema is built only to load pydantic."""


def _make_env(_: None, source: str | bytes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global _env
    hidden(kwargs)  # This process must know the secrets too, to keep them out of what tools raise.
    _env = _find_class(source)(*args, **kwargs)


def _on_env(function: Callable[..., Any], *args: Any) -> Any:
    return then(EnvCall(_env).run(partial(function, _env, *args)), _portable)


def _portable(step: Any) -> Any:
    """A result without what the rollout would leave out of a Step, since that may be something that cannot travel."""
    if not isinstance(step, Step):
        return step
    if step.done:
        step.observation = ""
        step.context = None
    if step.context is not None:
        step.context = checked_messages(step.context, "step")
    with suppress(UserError):  # The rollout raises it, if it comes to need the observation.
        if step.observation:
            step.observation = checked_messages(step.observation, "step")
    for name in vars(step).keys() - vars(Step()).keys():  # A subclass may keep anything there, such as a connection.
        try:
            pickle.dumps(getattr(step, name))
        except Exception:
            delattr(step, name)
    return step
