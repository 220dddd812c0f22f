"""Partial rollouts: twice as many groups are in flight as a step needs, and it trains on the first to finish.

The rest carry over. Each step starts the next step's tasks, so what carries over is always one step's worth. A group
that has reached --max-staleness is waited for, and there are never more of those than a step takes. None is dropped,
since that would favour short episodes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from episode import Episode
from verbatim.ranks import WAIT_LIMIT
from verbatim.sampling.pausing import PausingEngine
from verbatim.sampling.progress import Progress
from verbatim.sampling.sampler import Sampler, Share
from verbatim.sampling.scheduler import FinishGroup, Job, Scheduler, StartPlay
from verbatim.stopping import Interrupted, failing_together

_IDLE_SECONDS = 0.005  # A leader with nothing left to play waits this long between looks at the others.


class Draw(NamedTuple):
    """A group's task: the place that it has in the batch that a step and a refill draw."""

    step: int
    refill: int
    place: int


@dataclass
class _Flight:
    """A group that has started and has not been trained. All ranks know of it, and one engine plays it."""

    draw: Draw
    version: int  # Of the weights when it started. None of its tokens is older.
    engine_index: int
    episodes: list[Episode] | None = None  # These two are known only where it is played.
    finish_time: float | None = None


class PartialRollouts:
    """`make_groups` gives the jobs of each group that a step and a refill draw."""

    def __init__(
        self,
        sampler: Sampler,
        max_staleness: int,
        last_step: int,
        make_groups: Callable[[int, int], list[list[Job]]],
    ) -> None:
        self._sampler = sampler
        self._ranks = sampler.ranks
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._make_groups = make_groups
        self._engine = sampler.scheduler.engine
        self._pausing = PausingEngine(self._engine)
        self._scheduler: Scheduler = sampler.scheduler.sibling(self._pausing)
        self._flights: dict[Draw, _Flight] = {}  # The oldest comes first.
        self._to_restart: list[Draw] = []
        self._drawn_until = 0  # The last step whose own tasks have started.
        self._leaders = None
        if self._ranks.engine_count > 1:
            leaders = list(range(0, self._ranks.count, self._ranks.tensor_parallel))
            self._leaders = dist.new_group(leaders, backend="gloo", timeout=WAIT_LIMIT)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Episodes hold live envs, so a resume plays the groups in flight again from their start."""
        return {"drawn_until": self._drawn_until, "in_flight": [*self._to_restart, *self._flights]}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn_until = state["drawn_until"]
        self._to_restart = [Draw(*draw) for draw in state["in_flight"]]

    def close(self) -> None:
        self._scheduler.abandon()

    def sample(
        self, step: int, refill: int, count: int, start_play: StartPlay, finish_group: FinishGroup
    ) -> list[Episode]:
        """The episodes of `count` whole groups, on every rank."""
        ranks = self._ranks
        started = self._board(self._new_draws(step, refill, count))
        with failing_together(ranks):
            if ranks.is_leader:
                self._lead(started, count, start_play, finish_group)
            else:
                self._engine.follow()
        if ranks.agreed_signal():
            raise Interrupted

        own = []
        for number, flight in enumerate(self._take_first(count), refill * count):
            for episode in flight.episodes or ():
                episode.group = number
                own.append(episode)
        with failing_together(ranks):
            share = self._score(own)
        return self._sampler.gathered(share)

    def _new_draws(self, step: int, refill: int, count: int) -> list[Draw]:
        draws = self._to_restart
        self._to_restart = []
        if refill:  # A refill, or another attempt at a step, brings its own tasks.
            return draws + [Draw(step, refill, place) for place in range(count)]
        # Nothing starts that the run would not train, so its last step leaves nothing in flight.
        for ahead in range(max(step, self._drawn_until + 1), min(step + 1, self._last_step) + 1):
            draws += [Draw(ahead, 0, place) for place in range(count)]
            self._drawn_until = ahead
        return draws

    def _board(self, draws: list[Draw]) -> list[_Flight]:
        """Each goes to the engine that has the fewest. Returns those of this rank's engine."""
        loads = [0] * self._ranks.engine_count
        for flight in self._flights.values():
            loads[flight.engine_index] += 1
        own = []
        for draw in draws:
            engine_index = loads.index(min(loads))
            loads[engine_index] += 1
            self._flights[draw] = _Flight(draw, self._engine.version, engine_index)
            if engine_index == self._ranks.engine_index:
                own.append(self._flights[draw])
        return own

    def _lead(self, started: list[_Flight], count: int, start_play: StartPlay, finish_group: FinishGroup) -> None:
        tally = _Tally(self._leaders)
        try:
            self._start(started, start_play, finish_group)
            with Progress(self._scheduler, self._ranks.engine_count) as shown:
                while True:
                    total = tally.total(self._own_progress())
                    if total is not None and total.is_enough(count):
                        return
                    self._poll()
                    shown.update()
        except BaseException:
            tally.give_up(count)
            raise
        finally:
            self._pausing.pause()

    def _start(self, flights: list[_Flight], start_play: StartPlay, finish_group: FinishGroup) -> None:
        groups = {}  # By step and refill.
        for flight in flights:
            step, refill, place = flight.draw
            if (step, refill) not in groups:
                groups[step, refill] = self._make_groups(step, refill)
            flight.episodes = self._scheduler.add(groups[step, refill][place], start_play, finish_group)

    def _poll(self) -> None:
        if not self._scheduler.busy:
            time.sleep(_IDLE_SECONDS)
            self._scheduler.idle_seconds += _IDLE_SECONDS
            return
        for finished in self._scheduler.poll():
            flight = next(
                flight for flight in self._own_flights() if flight.episodes and flight.episodes[0] is finished[0]
            )
            flight.finish_time = time.time()

    def _own_flights(self) -> list[_Flight]:
        return [flight for flight in self._flights.values() if flight.engine_index == self._ranks.engine_index]

    def _is_due(self, flight: _Flight) -> bool:
        return self._engine.version - flight.version >= self._max_staleness

    def _own_progress(self) -> "_Progress":
        flights = self._own_flights()
        unfinished = [flight for flight in flights if flight.finish_time is None]
        overdue = [flight for flight in unfinished if self._is_due(flight)]
        return _Progress(len(flights) - len(unfinished), len(overdue), stops=self._ranks.signal)

    def _take_first(self, count: int) -> list[_Flight]:
        """Those that are due, and then those that finished first. They are returned in the order of their start."""
        own_times = {flight.draw: flight.finish_time for flight in self._own_flights() if flight.finish_time}
        finish_times: dict[Draw, float] = {}
        for times in self._ranks.gather(own_times):
            finish_times |= times

        def urgency(draw: Draw) -> tuple[bool, float]:
            return not self._is_due(self._flights[draw]), finish_times[draw]

        chosen = set(sorted(finish_times, key=urgency)[:count])
        return [self._flights.pop(draw) for draw in list(self._flights) if draw in chosen]

    def _score(self, episodes: list[Episode]) -> Share:
        """A reward model sees an episode only once its group is taken, so that its failure spoils no other step."""
        if self._sampler.reward_model:
            for episode in episodes:
                self._sampler.reward_model.submit(episode)
        return self._sampler.scored(episodes)

    @property
    def idle_seconds(self) -> float:
        return self._scheduler.idle_seconds


class _Progress(NamedTuple):
    finished: int  # Groups that are ready to be trained.
    overdue: int  # Groups that must be waited for.
    stops: int  # Above 0 after a signal or an error.

    def is_enough(self, count: int) -> bool:
        return self.stops > 0 or (self.finished >= count and self.overdue == 0)


class _Tally:
    """Sums the leaders' progress without making any wait. All see the same sums, and so stop on the same one."""

    def __init__(self, leaders: Any) -> None:
        self._leaders = leaders
        self._sum = torch.zeros(len(_Progress._fields), dtype=torch.long)
        self._summing: Any = None

    def total(self, own: _Progress) -> _Progress | None:
        """A sum that has just come in, or None. If none is under way, `own` goes into the next."""
        if self._leaders is None:
            return own
        if self._summing is None:
            self._sum = torch.tensor(own)
            self._summing = dist.all_reduce(self._sum, group=self._leaders, async_op=True)
        if not self._summing.is_completed():
            return None
        self._summing.wait()
        self._summing = None
        return _Progress(*self._sum.tolist())

    def give_up(self, count: int) -> None:
        """After an error here: take part until the others stop too."""
        while True:
            total = self.total(_Progress(0, 0, stops=1))
            if total is not None and total.is_enough(count):
                return
            time.sleep(_IDLE_SECONDS)
