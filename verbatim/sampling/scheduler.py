"""Playing many episodes at once. Each moves on as soon as its own sample or env call is done."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from envs.base import Env
from episode import Episode, Request, Turn
from verbatim.compact import compact
from verbatim.console import Progress, is_debugging
from verbatim.data.tasks import Task
from verbatim.user_error import Interrupted
from verbatim.workers.results import EnvTimeout
from verbatim.workers.threads import EnvWorker, OutOfThreads

POLL_SECONDS = 0.1  # How late an idle loop may notice a timeout or a signal.
IDLE_SECONDS = 0.005  # A leader with nothing left to play waits this long between looks at the others.
CLOSE_GRACE_SECONDS = 5  # How long envs get to close when a rollout is abandoned.
_MAX_EPISODES = 2**32  # A request's id is its episode's number, plus this for each request before it in a list.

# Each running episode has a thread, and may hold a few files open. The usual limit on those is 1,024.
MAX_RUNNING_EPISODES = 256


@dataclass
class Job:
    """An episode to play. Its seeds derive from `key`, so they do not depend on the rank or on timing."""

    task: Task
    group: int
    key: tuple[Any, ...]


@dataclass
class AnyOf:
    """Start `requests`, and wait only until `future` is done or any request that was started this way is.

    The episode is sent the turns that have finished, by their numbers. The env's newest call goes on meanwhile, and
    it is that call which can time out.
    """

    requests: dict[int, Request]  # By a number that the episode uses once.
    future: Future[Any]


# An episode is a generator. It yields what it waits for, and is sent the result:
# a turn for a request, a list of turns for a list of requests, and the env's answer for the future of an env call.
Play = Generator[Request | list[Request] | Future[Any] | AnyOf, Any, None]
StartPlay = Callable[[Job, Episode, EnvWorker], Play]
# A group's last work, which runs like an episode once its own have finished. It gets its first job and one of its envs.
FinishGroup = Callable[[Job, list[Episode], Env | None, EnvWorker], Play]


@dataclass
class _Group:
    first_job: Job
    finish: FinishGroup | None
    episodes: list[Episode] = field(default_factory=list)
    unfinished: int = 0
    env: Env | None = None


@dataclass
class _Player:
    """An episode under way, or the finishing of a group, which has no episode."""

    number: int
    episode: Episode | None
    group: _Group
    worker: EnvWorker
    play: Play
    awaited: Request | list[Request] | Future[Any] | AnyOf | None = None  # What it has last yielded.
    request_ids: set[int] = field(default_factory=set)  # Its requests that have not finished.
    turns: dict[int, Turn] = field(default_factory=dict)  # For a list of requests: the answers so far, by place.
    deadline: float = math.inf  # The earliest time at which the env call that it waits for can be overdue.


@dataclass
class RolloutCounts:
    """Counts of episodes and of sampled tokens. `done` and `tokens` count from the scheduler's start."""

    done: int
    running: int
    queued: int
    tokens: int


class Scheduler:
    """The episodes in flight on one engine. `add` starts groups, and `play_until` gives them back finished.

    With `batched`, the engine gets no request until every episode has one, which makes its batches reproducible.
    Episodes beyond `max_running` wait in line. Their envs are not made yet, so no timeout runs for them.
    """

    def __init__(
        self,
        engine: Any,  # An Engine, or a PausingEngine.
        env_timeout: float,
        batched: bool,
        on_finish: Callable[[Episode], None] = lambda episode: None,
        max_running: int = MAX_RUNNING_EPISODES,
    ) -> None:
        self.idle_seconds = 0.0  # In all, how long it has waited for envs while the engine had nothing to do.
        self._max_running = max_running
        self._queued: deque[_Player] = deque()
        self.engine = engine
        self._env_timeout = env_timeout
        self._batched = batched
        self._on_finish = on_finish
        self._done_count = 0
        self._token_count = 0  # In the turns that have finished.
        self._next_number = 0
        self._players: dict[int, _Player] = {}  # By number.
        self._unsent: dict[int, Request] = {}  # By id.
        self._unwanted: set[int] = set()  # Requests in the engine whose episodes have gone on without them.
        self._calls: dict[Future[Any], _Player] = {}  # Who waits for each env call.
        self._next_deadline = math.inf  # No call is overdue before this.
        self._returned: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()  # Envs' threads fill this.
        self._finished: list[list[Episode]] = []

    @property
    def busy(self) -> bool:
        return bool(self._players or self._finished or self._unwanted)

    def add(self, jobs: list[Job], start_play: StartPlay, finish_group: FinishGroup | None = None) -> list[Episode]:
        """Start whole groups. Returns an episode for each job, which is filled in as it is played."""
        if not self._players and not self._unwanted:
            self._next_number = 0
        groups: dict[int, _Group] = {}
        episodes = []
        for job in jobs:
            task = job.task
            episode = Episode(job.group, task.env_name, task=task.record, task_id=task.id, source=task.source)
            episodes.append(episode)
            group = groups.setdefault(job.group, _Group(job, finish_group))
            group.episodes.append(episode)
            group.unfinished += 1
            worker = EnvWorker()
            self._queued.append(self._new_player(episode, group, worker, start_play(job, episode, worker)))
        self._start_queued()
        return episodes

    def counts(self) -> RolloutCounts:
        episodes = [player for player in self._players.values() if player.episode is not None]
        tokens = self._token_count + self.engine.count_unfinished_tokens()
        return RolloutCounts(self._done_count, len(episodes) - len(self._queued), len(self._queued), tokens)

    def sibling(self, engine: Any) -> "Scheduler":
        """A scheduler with the same settings, whose episodes are apart from this one's."""
        return Scheduler(engine, self._env_timeout, self._batched, max_running=self._max_running)

    def play_all(
        self,
        jobs: list[Job],
        start_play: StartPlay,
        finish_group: FinishGroup,
        interrupted: Callable[[], object] = lambda: False,
    ) -> list[Episode]:
        """The finished episode of each job."""
        try:
            episodes = self.add(jobs, start_play, finish_group)
            list(self.play_until(lambda: not self.busy or interrupted()))
            if self.busy:
                raise Interrupted
        finally:
            self.abandon()
        return episodes

    def play_until(self, is_over: Callable[[], object], progress: Progress | None = None) -> Iterator[list[Episode]]:
        """Play on, and yield each group as it finishes. Episodes that are under way at the end stay so."""
        while not is_over():
            if not self.busy:  # Other ranks are still at work.
                time.sleep(IDLE_SECONDS)
                self.idle_seconds += IDLE_SECONDS
            yield from self.poll()
            if progress:
                progress.update()

    def play_running(self, interrupted: Callable[[], object]) -> Iterator[list[Episode]]:
        """Play the episodes that are under way to their end, and start none that is queued. Yields finished groups."""

        def is_over() -> object:
            has_running = len(self._players) > len(self._queued)
            return interrupted() or not (has_running or self._finished)

        max_running = self._max_running
        self._max_running = 0
        try:
            yield from self.play_until(is_over)
        finally:
            self._max_running = max_running

    def poll(self) -> list[list[Episode]]:
        """Do what can be done now, or wait a moment if that is nothing. Returns the groups that have finished."""
        self._take_env_answers()
        self._time_out_calls()
        self._start_queued()
        self._step_engine()
        finished = self._finished
        self._finished = []
        for episodes in finished:
            for episode in episodes:
                compact(episode.turns)
        return finished

    def abandon(self) -> None:
        """Drop the episodes that are under way, and close their envs. The engine's `finish` drops their requests."""
        workers = [player.worker for player in self._players.values() if player.worker.latest is not None]
        closing = []
        for worker in workers:
            with suppress(OutOfThreads):  # That has been raised already, and the other envs must still be closed.
                closing.append(worker.close())
        self._queued.clear()
        self._players.clear()
        self._unsent.clear()
        self._unwanted.clear()
        self._calls.clear()
        self._finished.clear()
        wait(closing, timeout=CLOSE_GRACE_SECONDS)
        for worker in workers:
            worker.stop_call()

    def _start_queued(self) -> None:
        while self._queued and len(self._players) - len(self._queued) < self._max_running:
            self._resume(self._queued.popleft())

    def _take_env_answers(self) -> None:
        has_work = bool(self.engine.running) or self._may_send()
        wait_seconds = POLL_SECONDS if self._calls and not has_work else 0
        start = time.perf_counter()
        returned = _drain(self._returned, wait_seconds)
        if not has_work:
            self.idle_seconds += time.perf_counter() - start
        for future in returned:
            player = self._calls.pop(future, None)
            if player is None:
                continue  # It has already timed out.
            error = future.exception()
            if isinstance(player.awaited, AnyOf):
                self._resume(player, {})
            elif error is None:
                self._resume(player, future.result())
            else:
                self._resume(player, error=error)

    def _time_out_calls(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        if is_debugging():
            for player in self._calls.values():
                player.worker.restart_clock()
            time.sleep(POLL_SECONDS)
            return
        for future, player in list(self._calls.items()):
            # The future of an `AnyOf` is done at each call that an agent makes, though the env's own call goes on.
            env_call = player.worker.latest if isinstance(player.awaited, AnyOf) else future
            if (env_call and env_call.done()) or now < player.deadline:
                continue
            seconds_left = player.worker.seconds_left(self._env_timeout)
            if seconds_left > 0:  # It has spent time waiting, which does not count.
                player.deadline = now + seconds_left
                continue
            del self._calls[future]
            player.worker.stop_call()
            timeout = EnvTimeout(f"the env took over --env-timeout {self._env_timeout:g} s")
            self._resume(player, error=timeout)
        self._next_deadline = min((player.deadline for player in self._calls.values()), default=math.inf)

    def _may_send(self) -> bool:
        if not self._batched or not self._unsent:
            return bool(self._unsent)
        all_have_asked = all(player.request_ids for player in self._calls.values())
        return all_have_asked and not self.engine.running

    def _step_engine(self) -> None:
        requests = {}
        if self._may_send():
            requests = dict(sorted(self._unsent.items()))
            self._unsent.clear()
        if requests or self.engine.running:
            for request_id, turn in self.engine.step(requests).items():
                self._token_count += turn.sampled_count
                self._deliver(request_id, turn)

    def _deliver(self, request_id: int, turn: Turn) -> None:
        if request_id in self._unwanted:
            self._unwanted.remove(request_id)
            return
        player = self._players[request_id % _MAX_EPISODES]
        place = request_id // _MAX_EPISODES
        player.request_ids.remove(request_id)
        if isinstance(player.awaited, AnyOf):
            del self._calls[player.awaited.future]
            self._resume(player, {place: turn})
        elif isinstance(player.awaited, Request):
            self._resume(player, turn)
        else:
            player.turns[place] = turn
            if not player.request_ids:
                self._resume(player, [player.turns.pop(each) for each in sorted(player.turns)])

    def _resume(self, player: _Player, result: Any = None, error: BaseException | None = None) -> None:
        """Run an episode's code up to the next thing that it waits for."""
        try:
            awaited = player.play.send(result) if error is None else player.play.throw(error)
        except StopIteration:
            self._drop_requests(player)
            self._finish(player)
            return
        player.awaited = awaited
        if isinstance(awaited, AnyOf):
            self._add_requests(player, awaited.requests)
            self._wait_for(player, awaited.future, player.worker.seconds_left(self._env_timeout))
            return
        self._drop_requests(player)
        if isinstance(awaited, Future):
            self._wait_for(player, awaited, self._env_timeout)
            return
        requests = [awaited] if isinstance(awaited, Request) else awaited
        if not requests:
            self._resume(player, [])
            return
        if player.episode:
            # The next prompt has been made, so the lists of the turn before are no longer needed.
            turns = player.episode.turns
            compact(turns, start=max(0, len(turns) - 2))
        self._add_requests(player, dict(enumerate(requests)))

    def _wait_for(self, player: _Player, future: Future[Any], seconds: float) -> None:
        player.deadline = time.monotonic() + seconds
        self._calls[future] = player
        self._next_deadline = min(self._next_deadline, player.deadline)
        future.add_done_callback(self._returned.put)

    def _add_requests(self, player: _Player, requests: dict[int, Request]) -> None:
        for place, request in requests.items():
            request_id = player.number + place * _MAX_EPISODES
            player.request_ids.add(request_id)
            self._unsent[request_id] = request

    def _drop_requests(self, player: _Player) -> None:
        """Give up the requests that an `AnyOf` has left unfinished."""
        while player.request_ids:
            request_id = player.request_ids.pop()
            if self._unsent.pop(request_id, None) is None:
                self._unwanted.add(request_id)

    def _new_player(self, episode: Episode | None, group: _Group, worker: EnvWorker, play: Play) -> _Player:
        player = _Player(self._next_number, episode, group, worker, play)
        self._players[player.number] = player
        self._next_number += 1
        return player

    def _finish(self, player: _Player) -> None:
        del self._players[player.number]
        group = player.group
        if player.episode is None:
            self._finished.append(group.episodes)
            return
        self._done_count += 1
        self._on_finish(player.episode)
        if player.episode.usable:
            group.env = player.worker.made_env
        group.unfinished -= 1
        if group.unfinished:
            return
        if group.finish is None:
            self._finished.append(group.episodes)
            return
        worker = EnvWorker()
        play = group.finish(group.first_job, group.episodes, group.env, worker)
        self._resume(self._new_player(None, group, worker, play))


def _drain(items: queue.SimpleQueue[Any], wait_seconds: float) -> list[Any]:
    try:
        drained = [items.get(timeout=wait_seconds)]
    except queue.Empty:
        return []
    for _ in range(items.qsize()):
        drained.append(items.get())
    return drained
