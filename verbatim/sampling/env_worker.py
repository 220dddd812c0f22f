"""Running an env's code off the main thread, so that a slow or hung one holds up nothing else."""

import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from envs import Env
from envs.calls import Call
from verbatim.sampling.env_loop import EpisodeTask, settle
from verbatim.sampling.interrupts import stop_threads
from verbatim.user_error import UserError

_CANCEL_SECONDS = 2  # How long a cancelled method may keep the episode's task, before close() gets another.


class OutOfThreads(UserError):
    """The machine's failure, and no env's."""


class EnvWorker:
    """One episode's env and the thread that runs it. A sqlite connection, for one, must stay on its thread."""

    def __init__(self) -> None:
        self.env: Env | None = None
        self.made_env: Env | None = None  # Unlike `env`, it stays when the env is closed.
        self.calls: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self.latest: Future[Any] | None = None  # The newest call's result.
        self.awaited: Future[Any] | None = None  # That of its coroutine, if it is async.
        self.closing: Future[Any] | None = None
        self._call = Call()  # The newest call.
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
        self._call = Call()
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
        """For the newest call. Its time starts again, once, if another episode has blocked the event loop."""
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

    def _run(self, function: Callable[[], Any], call: Call) -> Any:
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

    def _free_task(self, call: Call) -> EpisodeTask:
        if self._task is not None:
            with call.paused():
                is_free = self._task.becomes_free(_CANCEL_SECONDS)
            if is_free and not self._task.shared.is_stuck:
                return self._task
            self._task.end()
        self._task = EpisodeTask()
        return self._task


def _start_thread() -> queue.SimpleQueue[Any]:
    """Returns the queue that the new thread serves."""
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
