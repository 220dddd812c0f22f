"""Running an env's code off the main thread, so that a slow or hung one holds up nothing else. Start at `EnvWorker`."""

import asyncio
import ctypes
import inspect
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from envs.base import Env
from verbatim.user_error import UserError


class CallStopped(BaseException):
    """Raised in the code of a call that has timed out. It is no Exception, so `except Exception` lets it pass."""


class EnvCall:
    """One call of an env. The rollout times it, and the pool of workers pauses that clock."""

    def __init__(self) -> None:
        self.stopped = False  # Nobody waits for its result any longer.
        self.returned = False  # Its coroutine has ended, though tasks that it started may go on.
        self.threads: set[threading.Thread] = set()  # These run the env's own code, and may be interrupted.
        self.entry: Callable[[], Any] | None = None  # What the rollout has called, such as the env's `step`.
        self.lock = threading.Lock()
        self._counted = 0.0  # Seconds, up to `_since`.
        self._since = time.monotonic()
        self._pauses = 0  # The tools of one reply can wait at the same time.

    @property
    def seconds(self) -> float:
        """How long the call has taken, without the time that it waited for a worker."""
        with self.lock:
            if self._pauses:
                return self._counted
            return self._counted + time.monotonic() - self._since

    def restart_clock(self) -> None:
        with self.lock:
            self._counted = 0.0
            self._since = time.monotonic()

    def charge(self, seconds: float) -> None:
        """Count time for which the clock was paused."""
        with self.lock:
            self._counted += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._change_pauses(1)
        try:
            yield
        finally:
            self._change_pauses(-1)

    def run(self, function: Callable[[], Any]) -> Any:
        """Run code of the env on this thread, as a part of this call."""
        thread = threading.current_thread()
        current_call.set(self)
        if self.entry is None:
            self.entry = function
        try:
            self.threads.add(thread)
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

    def _change_pauses(self, change: int) -> None:
        with self.lock:
            now = time.monotonic()
            if not self._pauses:
                self._counted += now - self._since
            self._since = now
            self._pauses += change


current_call: ContextVar[EnvCall | None] = ContextVar("current_call", default=None)


def settle(future: Future[Any], function: Callable[[], Any]) -> None:
    """Call `function`, and give its result or its error to `future`."""
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert` applied to the result of a sync function, or to that of an async one once it is awaited."""

    async def convert_later() -> Any:
        return convert(await result)

    return convert_later() if inspect.isawaitable(result) else convert(result)


# ---- Ending code that has timed out on another thread. An endless loop would hog the GIL, and slow every step ----

RETRY_SECONDS = 0.1
_MAX_SWALLOWED = 10  # A thread that has caught this many is put to sleep for good.
_BLOCKED_SECONDS = 30  # How often to look again at a thread that is blocked outside Python.


class Interrupter:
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


def stop_threads(call: EnvCall) -> None:
    """Keep interrupting each thread of a call until it has left the env's code. This returns at once."""
    for thread in call.threads.copy():
        threading.Thread(target=_stop_thread, args=[call, thread], daemon=True).start()


def _stop_thread(call: EnvCall, thread: threading.Thread) -> None:
    interrupter = Interrupter(thread)
    while thread.is_alive():
        with call.lock:
            if thread not in call.threads:
                return
            interrupter.interrupt()
        interrupter.delivered.wait(_BLOCKED_SECONDS)
        time.sleep(RETRY_SECONDS)  # Its `finally` blocks get this long.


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
        job = partial(call.run, partial(function, *args, **kwargs))
        threading.Thread(target=settle, args=[future, job], daemon=True).start()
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
                    interrupter = Interrupter(self._thread)
                    tries = 0
                elif holder.stopped or holder.returned:  # A task that a call left behind gets no timeout.
                    interrupter.interrupt()
                    tries += 1
                    self.is_stuck = tries >= _STUCK_AFTER_TRIES
                turned.wait(RETRY_SECONDS)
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


@dataclass
class _Job:
    awaitable: Awaitable[Any]
    call: EnvCall
    outcome: Future[Any]


class EpisodeTask:
    """The task that awaits an episode's methods, so a context manager can be entered in one and left in another."""

    def __init__(self, shared: SharedLoop | None = None) -> None:
        self.shared = shared or _working_loop()
        self._jobs: asyncio.Queue[_Job | None] = asyncio.Queue()
        self._newest: _Job | None = None
        self._running: _Job | None = None
        self._blockages_before = 0
        self._task: asyncio.Task[None] | None = None
        self.shared.loop.call_soon_threadsafe(self._start)

    @property
    def is_busy(self) -> bool:
        return self._newest is not None and not self._newest.outcome.done()

    def submit(self, awaitable: Awaitable[Any], call: EnvCall) -> Future[Any]:
        job = _Job(awaitable, call, Future())
        self._newest = job
        self._blockages_before = self.shared.blockages
        self.shared.loop.call_soon_threadsafe(self._jobs.put_nowait, job)
        return job.outcome

    def run_here(self, awaitable: Awaitable[Any]) -> Any:
        """The awaitable's result, on a loop that has no thread. The loop then runs only during a call."""
        outcome = self.submit(awaitable, EnvCall())
        outcome.add_done_callback(lambda _: self.shared.loop.stop())
        while not outcome.done():
            self.shared.loop.run_forever()
        return outcome.result()

    def was_held_up(self, call: EnvCall) -> bool:
        """Whether another episode's code has kept the loop from this call."""
        holder = self.shared.holder()
        if not self.is_busy or holder is call:
            return False
        return holder is not None or self.shared.blockages > self._blockages_before

    def stop(self, call: EnvCall) -> None:
        if not self.is_busy:
            return
        if self.shared.holder() is call:
            self.shared.blockages += 1
        self.shared.loop.call_soon_threadsafe(self._cancel, call)
        self.shared.free()

    def becomes_free(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.is_busy and not self.shared.is_stuck and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.is_busy

    def end(self) -> None:
        self.shared.loop.call_soon_threadsafe(self._jobs.put_nowait, None)

    def _start(self) -> None:
        self._task = self.shared.loop.create_task(self._serve())

    def _cancel(self, call: EnvCall) -> None:
        if self._task and self._running and self._running.call is call:
            self._task.cancel()

    async def _serve(self) -> None:
        while True:
            # A task group that `reset` opened can cancel this task between calls.
            with suppress(asyncio.CancelledError):
                job = await self._jobs.get()
                if job is None:
                    return
                await self._run(job)

    async def _run(self, job: _Job) -> None:
        assert self._task
        if job.call.stopped:  # It timed out while another episode held the loop.
            if asyncio.iscoroutine(job.awaitable):
                job.awaitable.close()
            job.outcome.set_exception(CallStopped())
            return
        current_call.set(job.call)
        self.shared.calls[self._task] = job.call
        self._running = job
        try:
            result = await job.awaitable
        except GeneratorExit:
            raise  # Python is discarding this task.
        except BaseException as error:
            job.outcome.set_exception(error)
        else:
            job.outcome.set_result(result)
        self._running = None
        job.call.returned = True
        if job.call.stopped:
            self._task.uncancel()  # Otherwise an `asyncio.timeout` in close() would take our cancellation for its own.


# ---- An episode's env on its thread ----

_CANCEL_SECONDS = 2  # How long a cancelled method may keep the episode's task, before close() gets another.


class OutOfThreads(UserError):
    """No thread could be started. That is the machine's failure, and no env's."""


class EnvWorker:
    """One episode's env and the thread that runs it. A sqlite connection, for one, must stay on its thread."""

    def __init__(self) -> None:
        self.env: Env | None = None
        self.made_env: Env | None = None  # Unlike `env`, it stays when the env is closed.
        self.calls: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self.latest: Future[Any] | None = None  # The newest call's result.
        self.awaited: Future[Any] | None = None  # That of its coroutine, if it is async.
        self.closing: Future[Any] | None = None
        self._call = EnvCall()  # The newest call.
        self._got_more_time = False
        self._task: EpisodeTask | None = None

    def open(self, make_env: Callable[[], Env], task: dict[str, Any]) -> Future[Any]:
        def make_and_reset() -> Any:
            self.env = make_env()
            self.made_env = self.env
            return self.env.reset(task)

        return self.call(make_and_reset)

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        self.stop_call()
        if self.calls is None:
            self.calls = _start_thread()
        self.latest = Future()
        self._call = EnvCall()
        self._got_more_time = False
        self.calls.put(partial(settle, self.latest, partial(self._run, function, self._call)))
        return self.latest

    def close(self) -> Future[Any]:
        if self.closing is None:
            self.closing = self.call(self._close_env)
            self.closing.add_done_callback(self._end_task)
            self._retire_thread()
        return self.closing

    def raised(self, error: BaseException) -> bool:
        """Whether `error` came out of the env's newest call."""
        return self.latest is not None and self.latest.done() and self.latest.exception() is error

    def seconds_left(self, timeout: float) -> float:
        """The time that the newest call has left. It starts again, once, if another episode has blocked the loop."""
        may_get_more = self._call.seconds >= timeout and not self._got_more_time
        if may_get_more and self._task and self._task.was_held_up(self._call):
            self._got_more_time = True
            self._call.restart_clock()
        return timeout - self._call.seconds

    def restart_clock(self) -> None:
        """Give the newest call all its time again."""
        self._call.restart_clock()

    def stop_call(self) -> None:
        """Give up on the newest call, if it is still running, and end its code as far as that can be done."""
        if self.latest is None or self.latest.done() or self._call.stopped:
            return
        self._call.stopped = True  # The pool sees this, and kills the call's worker.
        self._retire_thread()
        stop_threads(self._call)
        if self._task:
            self._task.stop(self._call)

    def _close_env(self) -> Any:
        env = self.env
        self.env = None
        if env is None:
            return None
        return env.close()

    def _end_task(self, closing: Future[Any]) -> None:
        if self._task:
            self._task.end()

    def _retire_thread(self) -> None:
        if self.calls:
            self.calls.put(None)
        self.calls = None

    def _run(self, function: Callable[[], Any], call: EnvCall) -> Any:
        try:
            result = call.run(function)
        except StopIteration as error:
            # An episode is a generator, which cannot pass this one on.
            raise RuntimeError("the env raised StopIteration") from error
        if not inspect.isawaitable(result):
            return result
        awaited = self._free_task(call).submit(result, call)
        self.awaited = awaited
        return awaited.result()

    def _free_task(self, call: EnvCall) -> EpisodeTask:
        if self._task is not None:
            with call.paused():
                is_free = self._task.becomes_free(_CANCEL_SECONDS)
            if is_free and not self._task.shared.is_stuck:
                return self._task
            self._task.end()
        self._task = EpisodeTask()
        return self._task


def _start_thread() -> queue.SimpleQueue[Any]:
    """Start a thread, and return the queue of calls that it serves."""
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    try:
        threading.Thread(target=_serve, args=[calls], daemon=True).start()
    except RuntimeError as error:
        raise OutOfThreads(
            f"cannot start a thread for an episode, with {threading.active_count():,} running ({error}). Lower "
            "--max-running-episodes, or raise the limit on processes: `ulimit -u`, or a container's pids limit."
        ) from None
    return calls


def _serve(calls: queue.SimpleQueue[Any]) -> None:
    for run in iter(calls.get, None):
        run()
