"""Showing how far a rollout has come: as a bar on a terminal, and as an occasional line in a log file."""

import os
import sys
import time
from typing import Any

from tqdm import tqdm

from verbatim.console import say
from verbatim.sampling.debugger import is_debugging
from verbatim.sampling.scheduler import Scheduler

_BAR_SECONDS = 0.5
_LINE_SECONDS = 60.0


class Progress:
    """Call `update` after each poll. It counts this rank's own episodes, and only rank 0 shows it."""

    def __init__(self, scheduler: Scheduler, engine_count: int = 1) -> None:
        self._scheduler = scheduler
        self._title = "rollout" if engine_count == 1 else f"rollout, engine 1 of {engine_count}"
        self._is_shown = os.environ.get("RANK", "0") == "0"
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._start = self._last_shown = time.monotonic()
        self._before = scheduler.counts()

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
        counts = self._scheduler.counts()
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
