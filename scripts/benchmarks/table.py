"""Timing, and the rows of the benchmark's Markdown table."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[f"time/{phase}"] = seconds.get(f"time/{phase}", 0) + time.perf_counter() - start


def show(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def show_speedup(name: str, against: str, seconds: float, other_seconds: float, note: str = "") -> None:
    show(name, against, f"{other_seconds / seconds:.2f}x", f"{seconds:.3g} s against {other_seconds:.3g} s{note}")
