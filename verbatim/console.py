"""What the person who watches a run sees: messages, and the progress of a rollout."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from tqdm import tqdm

from verbatim.redaction import without_secrets


def say(text: str) -> None:
    """Print on rank 0, above the progress bar. Control characters in sampled text are shown, not obeyed."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError), tqdm.external_write_mode():  # A run whose terminal has closed must still save.
            print("".join(map(_shown, without_secrets(text))), flush=True)


def _shown(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return repr(character)[1:-1]


def is_debugging() -> bool:
    """Whether any thread waits inside pdb, or a debugger built on it. No timeout or bar may disturb its user."""
    if "pdb" not in sys.modules:
        return False
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code.co_name == "interaction" and frame.f_globals.get("__name__") == "pdb":
                return True
            frame = frame.f_back
    return False


_BAR_SECONDS = 0.5
_LINE_SECONDS = 60.0


class RolloutCounts(NamedTuple):
    """Counts of episodes, and of sampled tokens. `done` and `tokens` count from the start of the run."""

    done: int
    running: int
    queued: int
    tokens: int


class Progress:
    """How far a rollout has come: a bar on a terminal, and an occasional line in a log file.

    Call `update` after each step of the engine. It counts this rank's own episodes, and only rank 0 shows it.
    """

    def __init__(self, count: Callable[[], RolloutCounts], engine_count: int = 1) -> None:
        self._count = count
        self._title = "rollout" if engine_count == 1 else f"rollout, engine 1 of {engine_count}"
        self._is_shown = os.environ.get("RANK", "0") == "0"
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._start = self._last_shown = time.monotonic()
        self._before = count()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self) -> None:
        now = time.monotonic()
        interval = _BAR_SECONDS if self._is_terminal else _LINE_SECONDS
        if not self._is_shown or now - self._last_shown < interval:
            return
        self._last_shown = now
        if is_debugging():
            return  # The bar would write over the debugger's prompt.
        counts = self._count()
        done = counts.done - self._before.done
        rate = max(0, counts.tokens - self._before.tokens) / (now - self._start)
        text = f"{self._title}: {done} done, {counts.running} running, {counts.queued} queued, {rate:,.0f} tokens/s"
        if not self._is_terminal:
            say(text)
            return
        total = done + counts.running + counts.queued
        if self._bar is None:
            self._bar = tqdm(desc=text, total=total, bar_format="{desc} |{bar}|", leave=False)
        self._bar.total = total
        self._bar.n = done
        self._bar.set_description_str(text)
