"""Worker processes, for code that needs a main thread, a core of its own, or a time limit that can kill it.

    pool = Pool(prepare=import_what_is_slow)
    pool.call(function, argument, timeout=5)

Functions, arguments and results are pickled, so a function must stand at the top level of a module.
Workers are forks of a small server. A fork of the trainer would copy its threads' locks and CUDA.
"""

import asyncio
import ctypes
import gc
import inspect
import json
import math
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from envs import tools
from verbatim.workers.threads import (
    CallStopped,
    EnvCall,
    EnvFailed,
    EpisodeTask,
    SharedLoop,
    current_call,
    describe_failure,
)

_POLL_SECONDS = 0.05  # How late a worker may be killed.
_KILL_SECONDS = 5  # How long to wait for the server's word that a worker is dead.
_SERVER_CODE = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"

_slots: dict[int, threading.Semaphore] = {}  # By size. Pools of one size share their slots, as they share the cores.
os.register_at_fork(after_in_child=_slots.clear)


class WorkerDied(Exception):
    """A worker process ended before it answered."""

    def __init__(self, status: int | None) -> None:
        super().__init__(status)
        self.status = status  # Its exit status, minus the signal that ended it, or None if the server is gone too.

    def __str__(self) -> str:
        return f"the worker process ended with status {self.status}"


class Pool:
    """Worker processes that any thread may use. No process starts before the first call.

    `prepare` runs once, in the server, and every worker starts with what it has imported or built.
    At most `size` calls run at once. By default that is this rank's share of the node's cores.
    """

    def __init__(self, prepare: Callable[[], Any] | None = None, size: int | None = None) -> None:
        self._prepare = prepare
        self._size = size or _cores_for_this_rank()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def call(self, function: Callable[..., Any], /, *args: Any, timeout: float = math.inf) -> Any:
        """`function(*args)` on the main thread of any worker. It is killed, with a TimeoutError, after `timeout`.

        Inside an env's call, it is also killed when that passes --env-timeout. Waiting counts towards neither.
        """
        with self.slot() as call:
            worker = self._idle_worker() or self.new_process(call)
            try:
                return worker.run(partial(function, *args), call, timeout)
            finally:
                self._idle.append(worker)

    @contextmanager
    def slot(self) -> Iterator[EnvCall]:
        """Wait for a turn to run. A worker that is between calls holds no slot, so any number of them can be alive."""
        call = current_call.get() or EnvCall()
        slots = _slots.setdefault(self._size, threading.Semaphore(self._size))
        with call.uninterrupted():
            with call.paused():
                slots.acquire()
            try:
                if call.stopped:
                    raise CallStopped
                yield call
            finally:
                slots.release()

    def new_process(self, call: EnvCall) -> "Process":
        """A process that is the caller's until it calls `end`. Start it, and run things on it, inside a `slot`."""
        with call.paused():
            channel, their_channel = socket.socketpair()
            lifeline, their_lifeline = socket.socketpair()
            worker = Process(Connection(channel.detach()), lifeline)
            with self._lock, their_channel, their_lifeline:
                socket.send_fds(self._server_socket(), [b"+"], [their_channel.fileno(), their_lifeline.fileno()])
            try:
                worker.receive(call)  # Its first word says whether `prepare` has worked.
            except BaseException:
                worker.end()
                raise
        return worker

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Process] = []
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def _idle_worker(self) -> "Process | None":
        with self._lock:
            while self._idle:
                worker = self._idle.pop()  # The last one has the warmest caches.
                if worker.is_alive:
                    return worker
                worker.end()
        return None

    def _server_socket(self) -> socket.socket:
        if self._control and self._server and self._server.poll() is None:
            return self._control
        prepare = pickle.dumps(self._prepare)
        allow_many_open_files()
        self._control, theirs = socket.socketpair()
        path = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _SERVER_CODE, json.dumps(path), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer.
            )
        assert self._server.stdin
        with self._server.stdin as stdin:
            stdin.write(prepare)
        return self._control


class Process:
    """One worker process. Calls go over `channel`.

    The server kills the worker when `lifeline` is shut, and writes its status there.
    """

    def __init__(self, channel: Connection, lifeline: socket.socket) -> None:
        self._channel = channel
        self._lifeline = lifeline
        self._status: int | None = None

    @property
    def is_alive(self) -> bool:
        return not self._channel.closed and not wait([self._channel, self._lifeline], 0)

    def run(self, function: Callable[[], Any], call: EnvCall, timeout: float = math.inf) -> Any:
        request = pickle.dumps(function)
        try:
            self._channel.send_bytes(request)
        except OSError:
            raise WorkerDied(self.end()) from None
        return self.receive(call, timeout)

    def receive(self, call: EnvCall, timeout: float = math.inf) -> Any:
        deadline = time.monotonic() + timeout
        try:
            while not wait([self._channel, self._lifeline], _POLL_SECONDS):
                if call.stopped:
                    raise CallStopped
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the call took over {timeout:g} s")
        except BaseException:
            self.end()
            raise
        if not self._channel.poll():
            raise WorkerDied(self.end())
        try:
            answer = self._channel.recv_bytes()
        except (EOFError, OSError):
            raise WorkerDied(self.end()) from None
        result, error = pickle.loads(answer)
        if error is not None:
            raise error
        return result

    def end(self) -> int | None:
        """Kill the worker and its children, and return its exit status."""
        if self._channel.closed:
            return self._status
        with self._channel, self._lifeline, suppress(OSError, ValueError):
            self._lifeline.settimeout(_KILL_SECONDS)
            with suppress(OSError):  # The server has closed its end if the worker is dead already.
                self._lifeline.shutdown(socket.SHUT_WR)
            self._status = int(self._lifeline.recv(16))
        return self._status


def _cores_for_this_rank() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, cores // ranks)


def allow_many_open_files() -> None:
    """Raise the limit on open files. Each worker takes two, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


# ---- The far side: a server that forks and kills workers, and the loop that each worker runs ----
#
# The server runs no calls, so it is always free to kill the workers when the trainer ends, even by SIGKILL.

_SERVER_POLL_SECONDS = 0.1  # How late the server may notice that the trainer or a worker has died.
_PR_SET_PDEATHSIG = 1  # From Linux's prctl.h.


def serve() -> None:
    trainer = os.getppid()
    control = socket.socket(fileno=int(sys.argv[2]))
    control.set_inheritable(False)
    tools.in_worker = True
    server = _Server(control, greeting=_prepare())
    gc.freeze()  # The workers' garbage collectors would write to, and so copy, every page that they share.
    try:
        while os.getppid() == trainer and server.poll():
            pass
    finally:
        server.kill_all()
    os._exit(0)  # Threads that an env's file started must not keep this process.


def _prepare() -> bytes:
    try:
        prepare = pickle.load(sys.stdin.buffer)
        if prepare is not None:
            prepare()
    except BaseException as error:
        return _failure(error)
    finally:
        _flush_prints()  # Otherwise every worker would print them again.
    return pickle.dumps((None, None))


class _Server:
    def __init__(self, control: socket.socket, greeting: bytes) -> None:
        self._control = control
        self._greeting = greeting
        self._lifelines: dict[int, socket.socket] = {}  # By the worker's process id.
        self._selector = selectors.PollSelector()  # A fork would share an epoll object.
        self._selector.register(control, selectors.EVENT_READ)

    def poll(self) -> bool:
        """Fork and kill workers as the trainer asks. Returns whether the trainer is still there."""
        for key, _ in self._selector.select(_SERVER_POLL_SECONDS):
            if key.fileobj is not self._control:
                self._kill(key.data)
                continue
            message, descriptors, _, _ = socket.recv_fds(self._control, 1, 2)
            if not message:
                return False
            self._fork(*descriptors)
        self._bury_the_dead()
        return True

    def kill_all(self) -> None:
        for pid in self._lifelines:
            _kill_with_children(pid)

    def _fork(self, channel: int, lifeline: int) -> None:
        try:
            pid = os.fork()
        except OSError as error:  # The machine has no room for another process. That fails only this call.
            with Connection(channel) as connection, suppress(OSError):
                connection.send_bytes(_failure(error))
            os.close(lifeline)
            return
        if pid == 0:
            os.close(lifeline)
            for inherited in (self._control, *self._lifelines.values()):
                inherited.close()
            _work(channel, self._greeting)
        os.close(channel)
        self._lifelines[pid] = socket.socket(fileno=lifeline)
        self._selector.register(self._lifelines[pid], selectors.EVENT_READ, pid)

    def _kill(self, pid: int) -> None:
        _kill_with_children(pid)
        _, status = os.waitpid(pid, 0)
        self._report(pid, status)

    def _bury_the_dead(self) -> None:
        while self._lifelines:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid in self._lifelines:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                self._report(pid, status)

    def _report(self, pid: int, status: int) -> None:
        with self._lifelines.pop(pid) as lifeline:
            self._selector.unregister(lifeline)
            with suppress(OSError):
                lifeline.send(str(os.waitstatus_to_exitcode(status)).encode())


def _kill_with_children(pid: int) -> None:
    """Kill a worker's process group, which has its orphans, and the children that have started groups of their own."""
    members = [pid]
    with suppress(psutil.Error):
        members += [child.pid for child in psutil.Process(pid).children(recursive=True)]
    for member in members:
        with suppress(OSError):
            os.killpg(member, signal.SIGKILL)
        with suppress(OSError):
            os.kill(member, signal.SIGKILL)


def _work(descriptor: int, greeting: bytes) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case the server itself is killed.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()  # Otherwise all workers would draw the same numbers.
        os.set_inheritable(descriptor, False)
        channel = Connection(descriptor)
        channel.send_bytes(greeting)
        _answer_calls(channel)
    finally:
        # Stay until the server kills this process, since it finds the children through their parent.
        while True:
            signal.pause()


def _answer_calls(channel: Connection) -> None:
    """A worker's loop. Sync calls run outside any event loop, so they may start one. Async calls share one task."""
    while True:
        request = channel.recv_bytes()
        try:
            result = pickle.loads(request)()
            if inspect.isawaitable(result):
                result = _awaited(result)
            answer = pickle.dumps((result, None))
        except BaseException as error:
            answer = _failure(error)
        _flush_prints()
        channel.send_bytes(answer)


@cache
def _loop_and_task() -> tuple[asyncio.AbstractEventLoop, EpisodeTask]:
    shared = SharedLoop(has_thread=False)
    return shared.loop, EpisodeTask(shared)


def _awaited(awaitable: Awaitable[Any]) -> Any:
    """Its result, from a loop on the main thread that runs only during a call."""
    loop, task = _loop_and_task()
    caller = current_call.get()
    call = EnvCall(caller and caller.env)
    call.outcome.add_done_callback(lambda _: loop.stop())
    task.submit(awaitable, call)
    while not call.outcome.done():
        loop.run_forever()
    return call.outcome.result()


def _failure(error: BaseException) -> bytes:
    """The pickled answer for an error. It travels as text, since tracebacks and many exceptions cannot be pickled."""
    return pickle.dumps((None, EnvFailed(describe_failure(error))))


def _flush_prints() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
