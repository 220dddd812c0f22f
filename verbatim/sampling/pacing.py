"""Sharing one thread between an engine and the episodes, so that the engine seldom waits for our own Python.

An engine on a GPU queues one step ahead, and then idles until it is called again. So between two of its steps, episodes
get only a slice of time. Those that do not fit go on in the next slice, in the order in which they came.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

_SHARE_OF_STEP = 0.5  # The rest is for the engine's own Python, and for the episode that runs over the slice.
_FIRST_STEP_SECONDS = 0.01  # It stands in until steps have been timed.


class Pacer:
    """There are no slices for an engine that works only while it is called, or that waits for all episodes anyway."""

    def __init__(self, engine_works_ahead: bool, batched: bool) -> None:
        self.idle_seconds = {"envs": 0.0, "ours": 0.0}  # In all, how long the engine has waited for each.
        self._has_slices = engine_works_ahead and not batched
        self._engine_works_ahead = engine_works_ahead
        self._periods = deque([_FIRST_STEP_SECONDS], maxlen=16)  # From the end of one step to the end of the next.
        self._slice_end = math.inf
        self._waiting: deque[asyncio.Future[None]] = deque()
        self.begin()

    def begin(self) -> None:
        """A rollout starts. What came before it was no wait for episodes."""
        self._left_at = time.perf_counter()
        self._own_seconds = time.thread_time()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def is_due(self) -> bool:
        """Whether an episode must wait for a later slice before it goes on."""
        return self.has_waiting or time.perf_counter() > self._slice_end

    async def wait_for_slice(self) -> None:
        self._waiting.append(asyncio.get_running_loop().create_future())
        await self._waiting[-1]

    def start_slice(self) -> None:
        if self._has_slices:
            self._slice_end = time.perf_counter() + _SHARE_OF_STEP * median(self._periods)

    async def use_slice(self) -> None:
        """Let the episodes that have paused go on, one by one. At least one does, so that none waits for good."""
        await asyncio.sleep(0)
        while self._waiting:
            if not (episode := self._waiting.popleft()).cancelled():
                episode.set_result(None)
            await asyncio.sleep(0)
            if time.perf_counter() > self._slice_end:
                return

    @contextmanager
    def engine_step(self, has_requests_running: bool) -> Iterator[None]:
        """Step the engine inside this. `has_requests_running` says that it had work since its last step."""
        last_end = self._left_at
        self.count_wait(has_requests_running)
        start = last_end if has_requests_running else time.perf_counter()
        yield
        self.begin()
        self._periods.append(self._left_at - start)

    def count_wait(self, has_requests_running: bool) -> None:
        """Add the time since the engine's last step. The part in which this thread was not computing is the envs'."""
        away = time.perf_counter() - self._left_at
        own_share = min(1.0, (time.thread_time() - self._own_seconds) / away) if away else 0.0
        if has_requests_running and self._engine_works_ahead:
            away = max(0.0, away - median(self._periods))
        self.idle_seconds["ours"] += own_share * away
        self.idle_seconds["envs"] += (1 - own_share) * away
