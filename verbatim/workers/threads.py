"""Running an env's code off the main thread, so that a slow or hung one holds up nothing else. Start at `Worker`."""

import asyncio
import ctypes
import inspect
import os
import queue
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from verbatim.console import is_debugging
from verbatim.redaction import without_secrets
from verbatim.user_error import UserError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 2  # How long a cancelled method may keep the episode's task, before close() gets another.


class EnvFailed(UserError):
    """An env's call raised, or its process died. The message is the traceback."""


class EnvTimeout(EnvFailed):
    """An env's call took over --env-timeout."""


class CallStopped(BaseException):
    """Raised in the code of a call that has timed out. It is no Exception, so `except Exception` lets it pass."""


def describe_failure(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    return without_secrets("".join(traceback.format_exception(error)).strip())


class Worker:
    """One env, and the thread that runs it. A sqlite connection, for one, must stay on its thread."""

    def __init__(self, timeout: float) -> None:
        self.newest_call = EnvCall()
        self._env: Any = None
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Any] | None = _start_thread()
        self._task: EpisodeTask | None = None  # It awaits the env's async methods, once there has been one.

    async def open(self, make_env: Callable[[], Any]) -> None:
        self._env = await self.call(lambda _: make_env())

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """The result of `function(env, *args)`, which may be async. Whatever goes wrong is raised as EnvFailed."""
        call = self.newest_call = EnvCall(self._env)
        self._jobs = self._jobs or _start_thread()
        self._jobs.put(partial(self._run, call, partial(self._apply, function, *args)))
        try:
            await self._wait_for(call)
        finally:
            if not call.outcome.done():
                self._stop(call)
        if error := call.outcome.exception():
            raise EnvFailed(describe_failure(error))
        return call.outcome.result()

    async def close(self) -> None:
        """Close the env, if there is one, and end its thread."""
        try:
            await self.call(close_env)
        finally:
            self._retire_thread()
            if self._task:
                self._task.end()

    def _apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._env, *args)

    async def _wait_for(self, call: "EnvCall") -> None:
        """The call goes on while the rollout's loop stands still, so one that ended during an update is in time."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The rollout is over, and its loop is closed.
                loop.call_soon_threadsafe(woken.set)

        call.outcome.add_done_callback(wake)
        may_get_more_time = True
        while not call.outcome.done():
            seconds_left = self._timeout - call.seconds
            if seconds_left > 0 or is_debugging():
                alarm = loop.call_later(max(seconds_left, _POLL_SECONDS), woken.set)
                try:
                    await woken.wait()
                finally:
                    alarm.cancel()
                    woken.clear()
                if seconds_left <= 0 and not is_debugging():
                    call.restart_clock()
            elif may_get_more_time and self._task and self._task.was_held_up(call):
                may_get_more_time = False
                call.restart_clock()
            else:
                raise EnvTimeout(f"the env took over --env-timeout {self._timeout:g} s")

    def _stop(self, call: "EnvCall") -> None:
        """End the call's code as far as that can be done. Its thread may be blocked, so the next call gets another."""
        call.stopped = True  # A pool sees this, and kills the call's process.
        self._retire_thread()
        for thread in call.threads.copy():
            threading.Thread(target=_stop_thread, args=[call, thread], daemon=True).start()
        if self._task:
            self._task.stop(call)

    def _retire_thread(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    def _run(self, call: "EnvCall", function: Callable[[], Any]) -> None:
        try:
            result = call.run(function)
        except BaseException as error:  # An env's sys.exit is only its own failure.
            return call.outcome.set_exception(error)
        if not inspect.isawaitable(result):
            return call.outcome.set_result(result)
        with call.paused():
            if self._task and not self._task.becomes_free(_CANCEL_SECONDS):
                self._task.end()
                self._task = None
        self._task = self._task or EpisodeTask(_working_loop())
        self._task.submit(result, call)


def close_env(env: Any) -> Any:
    return None if env is None else then(env.close(), lambda ignored: None)


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert` applied to the result of a sync function, or to that of an async one once it is awaited."""

    async def convert_later() -> Any:
        return convert(await result)

    return convert_later() if inspect.isawaitable(result) else convert(result)


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Turn the loop until `work` is done. A notebook's own loop, which is blocked meanwhile, is set aside."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return loop.run_until_complete(work)
    finally:
        asyncio._set_running_loop(outer)


def _start_thread() -> queue.SimpleQueue[Any]:
    """Start a thread, and return the queue of jobs that it serves until it gets None.

    No thread serves a second env, which would find what the first had left there, such as a closed event loop.
    """
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        for job in iter(jobs.get, None):
            job()

    try:
        threading.Thread(target=serve, daemon=True).start()
    except RuntimeError as error:
        raise UserError(
            f"cannot start a thread for an episode, with {threading.active_count():,} running ({error}). Lower "
            "--max-running-episodes, or raise the limit on processes: `ulimit -u`, or a container's pids limit."
        ) from None
    return jobs


# ---- One call, with its clock ----


class EnvCall:
    """One call of an env. Its clock is paused while it waits for a worker process, or an agent for the engine."""

    def __init__(self, env: Any = None) -> None:
        self.env = env
        self.outcome: Future[Any] = Future()
        self.stopped = False  # Nobody waits for its outcome any longer.
        self.threads: set[threading.Thread] = set()  # These run the env's own code, and may be interrupted.
        self.lock = threading.Lock()
        self._counted = 0.0  # Seconds, up to `_since`.
        self._since = time.monotonic()
        self._pauses = 0  # The tools of one reply can wait at the same time.

    @property
    def seconds(self) -> float:
        self.charge(0)
        return self._counted

    @property
    def is_over(self) -> bool:
        return self.stopped or self.outcome.done()

    def restart_clock(self) -> None:
        self.charge(-self.seconds)

    def charge(self, seconds: float, more_pauses: int = 0) -> None:
        """Bring the clock up to now, and add `seconds` to it."""
        with self.lock:
            now = time.monotonic()
            self._counted += seconds if self._pauses else seconds + now - self._since
            self._since = now
            self._pauses += more_pauses

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.charge(0, more_pauses=1)
        try:
            yield
        finally:
            self.charge(0, more_pauses=-1)

    def run(self, function: Callable[[], Any]) -> Any:
        """Run code of the env on this thread, as a part of this call."""
        thread = threading.current_thread()
        current_call.set(self)
        try:
            self.threads.add(thread)
            if self.stopped:  # It was given up before its thread came to it.
                raise CallStopped
            return function()
        finally:
            self.threads.discard(thread)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Keep interrupts off this thread, for our own code that watches `stopped` itself and could leak a lock."""
        thread = threading.current_thread()
        with self.lock:
            was_listed = thread in self.threads
            self.threads.discard(thread)
        try:
            yield
        finally:
            if was_listed:
                self.threads.add(thread)


current_call: ContextVar[EnvCall | None] = ContextVar("current_call", default=None)


def is_stepped_by_rollout(env: Any) -> bool:
    """Call it in `step`. If a program or another env is the caller, no `score_group` will follow."""
    call = current_call.get()
    return call is not None and call.env is env


# ---- Ending code that has timed out on another thread. An endless loop would hog the GIL, and slow every step ----

_MAX_SWALLOWED = 10  # A thread that has caught this many is put to sleep for good.
_BLOCKED_SECONDS = 30  # How often to look again at a thread that is blocked outside Python.


class _Interrupter:
    """Raises CallStopped in one thread. That takes effect when the thread next runs a line of Python."""

    def __init__(self, thread: threading.Thread) -> None:
        self.delivered = threading.Event()
        self._thread = thread
        self._count = 0
        note_delivery = self._note_delivery

        class TimedOut(CallStopped):
            def __init__(self) -> None:
                note_delivery()  # Python builds the exception on the thread that gets it.

        self._exception = TimedOut

    def interrupt(self) -> None:
        self.delivered.clear()
        _raise_in(self._thread, self._exception)
        # Python 3.11 takes a slow path on all threads until one of them has got such an exception.
        # The target may be blocked for good, so this thread takes one too.
        with suppress(CallStopped):
            _raise_in(threading.current_thread(), CallStopped)
            while True:
                time.sleep(0)

    def _note_delivery(self) -> None:
        self._count += 1
        if self._count > _MAX_SWALLOWED:
            threading.Event().wait()
        self.delivered.set()


def _stop_thread(call: EnvCall, thread: threading.Thread) -> None:
    """Keep interrupting the thread until it has left the env's code."""
    interrupter = _Interrupter(thread)
    while thread.is_alive():
        with call.lock:
            if thread not in call.threads:
                return
            interrupter.interrupt()
        interrupter.delivered.wait(_BLOCKED_SECONDS)
        time.sleep(_POLL_SECONDS)  # Its `finally` blocks get this long.


def _raise_in(thread: threading.Thread, exception: type[BaseException]) -> None:
    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(exception))


# ---- The event loop that async envs share, and the one task in which each episode's async methods run ----

_STUCK_AFTER_TRIES = 5  # A loop that this many interrupts have not freed gets no new episodes until it moves again.


_own_loops: dict[str, asyncio.AbstractEventLoop] = {}


def loop_on_thread(name: str) -> asyncio.AbstractEventLoop:
    """An event loop for our own code, which no env can block. Each name has one."""
    if name not in _own_loops:
        loop = asyncio.new_event_loop()
        if _own_loops.setdefault(name, loop) is loop:  # Several threads may have come here at once.
            threading.Thread(target=loop.run_forever, daemon=True, name=name).start()
        else:
            loop.close()
    return _own_loops[name]


os.register_at_fork(after_in_child=_own_loops.clear)  # A child has none of its parent's threads.


class _ThreadPerJob(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`. Slow tools do not wait for each other, and no interrupt hits a later job."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = current_call.get() or EnvCall()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(call.run(partial(function, *args, **kwargs)))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class SharedLoop:
    """The event loop of all async envs in a process, so that they can share clients and semaphores."""

    def __init__(self, has_thread: bool = True) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_ThreadPerJob())
        self.loop.set_task_factory(self._make_task)
        # Whose work each task is.
        self.calls: WeakKeyDictionary[asyncio.Task[Any], EnvCall | None] = WeakKeyDictionary()
        self.blockages = 0  # How many calls have timed out while they held the loop.
        self.is_stuck = False
        self._freeing = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        if has_thread:
            self._thread.start()

    def holder(self) -> EnvCall | None:
        """The call whose code the loop is running at this moment."""
        task = asyncio.current_task(self.loop)
        if task is None:
            return None
        return self.calls.get(task)

    def free(self) -> None:
        """Interrupt the timed-out code that keeps the loop from turning, if there is any. This returns at once."""
        threading.Thread(target=self._interrupt_until_it_turns, daemon=True).start()

    def _interrupt_until_it_turns(self) -> None:
        with self._freeing:
            turned = threading.Event()
            self.loop.call_soon_threadsafe(turned.set)
            suspect = None
            while not turned.is_set():
                holder = self.holder()
                if holder is None or holder is not suspect:
                    suspect = holder
                    interrupter = _Interrupter(self._thread)
                    tries = 0
                elif holder.is_over:  # A task that a call left behind gets no timeout.
                    interrupter.interrupt()
                    tries += 1
                    self.is_stuck = tries >= _STUCK_AFTER_TRIES
                turned.wait(_POLL_SECONDS)
            self.is_stuck = False

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self.calls[task] = current_call.get()
        return task

    def _run(self) -> None:
        while True:
            # A task that an env started can raise the first two out of the loop, which other envs still need.
            with suppress(SystemExit, KeyboardInterrupt, CallStopped):
                self.loop.run_forever()


_loops: list[SharedLoop] = []  # There is a second only if the first has been stuck, as in a `time.sleep(3600)`.
_loops_lock = threading.Lock()


def _working_loop() -> SharedLoop:
    with _loops_lock:
        for shared in _loops:
            if not shared.is_stuck:
                return shared
        _loops.append(SharedLoop())
        return _loops[-1]


class EpisodeTask:
    """The task that awaits an episode's methods, so a context manager can be entered in one and left in another."""

    def __init__(self, shared: SharedLoop) -> None:
        self._shared = shared
        self._jobs: asyncio.Queue[tuple[Awaitable[Any], EnvCall] | None] = asyncio.Queue()
        self._newest: EnvCall | None = None
        self._blockages_before = 0
        self._task: asyncio.Task[Any] | None = None
        asyncio.run_coroutine_threadsafe(self._serve(), shared.loop)

    def submit(self, awaitable: Awaitable[Any], call: EnvCall) -> None:
        """Await it after any earlier one, and give the call its outcome."""
        self._newest = call
        self._blockages_before = self._shared.blockages
        self._shared.loop.call_soon_threadsafe(self._jobs.put_nowait, (awaitable, call))

    def was_held_up(self, call: EnvCall) -> bool:
        """Whether another episode's code has kept the loop from this call."""
        holder = self._shared.holder()
        if call is not self._newest or holder is call:
            return False
        return holder is not None or self._shared.blockages > self._blockages_before

    def stop(self, call: EnvCall) -> None:
        def cancel() -> None:
            if self._task and self._shared.calls.get(self._task) is call and not call.outcome.done():
                self._task.cancel()

        if self._shared.holder() is call:
            self._shared.blockages += 1
        self._shared.loop.call_soon_threadsafe(cancel)
        self._shared.free()

    def becomes_free(self, seconds: float) -> bool:
        """Wait for a method that was cancelled to end. Returns whether the task can take another."""
        deadline = time.monotonic() + seconds
        while not self._shared.is_stuck and time.monotonic() < deadline:
            if self._newest is None or self._newest.outcome.done():
                return True
            time.sleep(0.01)
        return False

    def end(self) -> None:
        self._shared.loop.call_soon_threadsafe(self._jobs.put_nowait, None)

    async def _serve(self) -> None:
        task = self._task = asyncio.current_task()
        assert task
        while True:
            # A task group that `reset` opened can cancel this task between calls.
            with suppress(asyncio.CancelledError):
                job = await self._jobs.get()
                if job is None:
                    return
                await self._run(task, *job)

    async def _run(self, task: asyncio.Task[Any], awaitable: Awaitable[Any], call: EnvCall) -> None:
        current_call.set(call)
        self._shared.calls[task] = call
        if call.stopped:  # It timed out while another episode held the loop.
            task.cancel()
        try:
            result = await awaitable
        except GeneratorExit:
            raise  # Python is discarding this task.
        except BaseException as error:
            call.outcome.set_exception(error)
        else:
            call.outcome.set_result(result)
        if call.stopped:
            task.uncancel()  # Otherwise an `asyncio.timeout` in close() would take our cancellation for its own.
