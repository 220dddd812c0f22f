"""How a run ends early: on an error that the user can fix, on a failed check, or on a signal."""

import argparse
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from verbatim.redaction import without_secrets

EXIT_GRACE_SECONDS = 10
_is_script = threading.Event()  # It is set once `run_script` has the process.


class UserError(Exception):
    """Says what is wrong, where, and what to do. Shown without a traceback."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[0]


def _is_scripts_own(error: SystemExit) -> bool:
    """Whether `main` itself or argparse asked to exit, and not code that they called, such as an env's."""
    called_frames = traceback.extract_tb(error.__traceback__)[1:]  # The first is that of `run_script`.
    return len(called_frames) <= 1 or called_frames[-1].filename == argparse.__file__


def run_script(main: Callable[[], int | None]) -> NoReturn:
    """Run `main`, report its error, and end the process whatever threads are left."""
    has_other_ranks = int(os.environ.get("WORLD_SIZE", "1")) > 1
    where = f" on rank {os.environ['RANK']}" if has_other_ranks else ""
    _is_script.set()
    status = 1
    process = os.getpid()
    try:
        status = main() or 0
    except UserError as error:
        print(f"error{where}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        status = 130
    except Stopped as stop:
        status = stop.status
    except SystemExit as error:
        is_forked_child = os.getpid() != process
        if is_forked_child or _is_scripts_own(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        if place.filename.startswith("<frozen"):  # The built-in exit() has a frame of its own.
            place = traceback.extract_tb(error.__traceback__)[-2]
        print(
            f"error{where}: {place.filename}, line {place.lineno}, called sys.exit({error.code!r}) "
            "before the work was done. Remove that call.",
            file=sys.stderr,
        )
    except Exception as error:
        lost_connection = "gloo" in str(error) and " by peer" in str(error)
        if has_other_ranks and lost_connection:
            print(f"stopping{where}: another rank has ended. Its error is the cause.", file=sys.stderr)
        else:
            print(without_secrets(f"unexpected error{where}:\n{traceback.format_exc()}"), file=sys.stderr)
    with suppress(OSError):  # The terminal may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
    if status and has_other_ranks:
        os._exit(status)  # An orderly shutdown would wait for ranks that are waiting for this one.
    # Python joins its threads at exit, and a hung env may own one.
    watchdog = threading.Timer(EXIT_GRACE_SECONDS, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)


# ---- Stopping with all ranks in step, so that they can still save together ----


class Interrupted(Exception):
    """A signal asked the run to stop."""


class Stopped(SystemExit):
    """A run has saved after a signal. A program that does not catch it exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number
        super().__init__(self.status)


class RolloutFailed(UserError):
    """Most of a rollout's episodes failed. It is raised on all ranks alike."""

    def __init__(self, message: str, episodes: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.episodes = episodes


class CheckFailed(UserError):
    """The trainer would not train what was sampled. It is raised on all ranks alike."""


@contextmanager
def failing_together(ranks: Any) -> Iterator[None]:
    """An error in this block on one rank is raised on all. The block itself must not wait for all ranks."""
    try:
        yield
    except (Exception, SystemExit) as error:
        ranks.gather(f"{type(error).__name__}: {first_line(error)}")
        raise
    for rank, failure in enumerate(ranks.gather(None)):
        if failure:
            raise UserError(f"rank {rank} failed with {failure}")


# ---- Catching the signals that ask a run to stop, in this process and not in the children that an env forks ----

_Handler = Callable[[int, FrameType | None], object]

_USUAL_HANDLERS: dict[int, _Handler | signal.Handlers] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_installed: dict[int, _Handler] = {}
_forking_thread = threading.local()


def catch_stop_signals(handler: _Handler) -> None:
    """Python gives signals only to the main thread, so a run on another thread leaves them to its program."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in _USUAL_HANDLERS:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # Under nohup, the run is meant to outlive its terminal.
        signal.signal(number, handler)
        _installed[number] = handler


@contextmanager
def restoring_stop_signals() -> Iterator[None]:
    """Give a program its own handlers back at the end.

    A script keeps ours. When one rank ends, torchrun signals the others, which may have yet to print their error.
    """
    before = {number: signal.getsignal(number) for number in _USUAL_HANDLERS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and not _is_script.is_set():
            for number, handler in before.items():
                if signal.getsignal(number) is _installed.get(number):
                    signal.signal(number, handler)


def _hold_signals() -> None:
    """Otherwise a terminate() that follows the fork at once would reach our handler in the child, and be lost."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _installed)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _restore_usual_handlers() -> None:
    for number, handler in _installed.items():
        if signal.getsignal(number) is handler:
            signal.signal(number, _USUAL_HANDLERS[number])
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_usual_handlers)
