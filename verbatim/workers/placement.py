"""Whether the user's code runs on a thread or in a worker process, and the stand-ins for code that is in a worker."""

import inspect
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from envs.base import AgentEnv, Endpoint, Env, Reply, Row, Step, bypass_proxy
from envs.tools import ToolEnv, call_from_async, tool_schema
from verbatim.loading import FunctionOrigin, alarm_watch, import_source, load, name_of, watch_for_alarms
from verbatim.user_error import UserError
from verbatim.workers.processes import Pool, Worker
from verbatim.workers.results import checked_messages, checked_step, read_env
from verbatim.workers.threads import EnvCall, current_call, then

# ---- Envs. Each episode's may get a worker of its own, so that killing it harms no other episode ----


def in_thread_or_process(make_env: Callable[[], Env], processes: int) -> Callable[[], Env]:
    """`make_env`, or a stand-in if the env belongs in a worker. `processes` is --env-processes."""
    factory = make_env if isinstance(make_env, partial) else partial(make_env)
    own_process = getattr(factory.func, "own_process", None)
    if own_process is None:
        own_process = processes != 0
    if not own_process:
        return make_env
    source = _source_of(factory.func)
    is_agent = isinstance(factory.func, type) and issubclass(factory.func, AgentEnv)
    stand_in = _PooledAgent if is_agent else _PooledEnv
    pool = _pool(_find_class, source, processes)
    return partial(stand_in, pool, partial(_open, source, factory.args, factory.keywords))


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
def _pool(find: Callable[[Any], Any], source: str | bytes, processes: int) -> Pool:
    """The workers that have run `find(source)`, which imports the user's code. `processes` is --env-processes."""
    return Pool(partial(_prepare, find, source), size=processes if processes > 0 else None)


class _PooledEnv(Env):
    """The stand-in, in the trainer's process, for an env in a worker. It passes each call on."""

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
        """Run the agent without a slot. It mostly waits for the engine, which under --batched waits for all agents."""
        assert self._worker
        call = current_call.get() or EnvCall()
        with self._lock, call.uninterrupted():
            return self._worker.run(partial(_run_agent, task, endpoint), call)


# The functions from here to the next heading run in the pool's processes.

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


def _open(source: str | bytes, args: tuple[Any, ...], kwargs: dict[str, Any], task: Row) -> Any:
    global _env
    _env = _find_class(source)(*args, **kwargs)
    return then(_env.reset(task), _opening)


def _step(reply: Reply) -> Any:
    return then(_env.step(reply), _plain_step)


def _run_agent(task: Row, endpoint: Endpoint) -> Any:
    bypass_proxy(urlsplit(endpoint.base_url).hostname or "")  # A worker may be older than the endpoint.
    return _env.run(task, endpoint)


def _close() -> Any:
    if _env is None:
        return None
    return then(_env.close(), lambda ignored: None)


def _opening(messages: Any) -> tuple[Any, Any]:
    if isinstance(_env, AgentEnv):
        return [], read_env(_env)
    return checked_messages(messages, "reset", sys.maxsize), read_env(_env)


def _plain_step(value: Any) -> Step:
    """The step without what the rollout would leave out, since that may be something that cannot be pickled."""
    step = checked_step(value)
    if step.done:
        step.observation = ""
        step.context = None
    if step.context is not None:
        step.context = checked_messages(step.context, "step", sys.maxsize)
    with suppress(UserError):  # The rollout raises it, if it comes to need the observation.
        if step.observation:
            step.observation = checked_messages(step.observation, "step", sys.maxsize)
    for name in vars(step).keys() - vars(Step()).keys():  # A subclass may keep anything there, such as a connection.
        try:
            pickle.dumps(getattr(step, name))
        except Exception:
            delattr(step, name)
    return step


# ---- Reward functions. One may set an alarm, as math-verify does, which Python allows only on a main thread ----
#
# A function runs on a thread of this process until it is caught trying. That call is given up, and it and all later
# ones run in a worker process. So a function that never tries keeps its state, its models and its connections.

FunctionJob = Callable[[Callable[..., Any]], Any]  # It is given the function, and calls it. It may be pickled.


class MovableFunction:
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
        pool = _pool(import_source, origin.source, processes)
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
