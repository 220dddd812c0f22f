"""Partial rollouts: twice as many groups are in flight as a step needs, and it trains on the first to finish.

The rest carry over. Each step starts the next step's tasks, so what carries over is always one step's worth. A group
that has reached --max-staleness is waited for, and there are never more of those than a step takes. None is dropped,
since that would favour short episodes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from episode import Episode, Request, Turn
from verbatim.check import Stamp
from verbatim.console import Progress
from verbatim.data.tasks import content_hash
from verbatim.model_files import load_tokenizer
from verbatim.ranks import WAIT_LIMIT
from verbatim.sampling.engine import Engine, Requests, length_at_stop
from verbatim.sampling.sampler import RankEpisodes, Sampler
from verbatim.sampling.scheduler import IDLE_SECONDS, FinishGroup, Job, Scheduler, StartPlay
from verbatim.user_error import Interrupted, failing_together


class Draw(NamedTuple):
    """A group's task: the place that it has in the batch that a step and a refill draw."""

    step: int
    refill: int
    place: int

    @property
    def batch(self) -> tuple[int, int]:
        return self.step, self.refill


@dataclass
class _Flight:
    """A group that has started and has not been trained. All ranks know of it, and one engine plays it."""

    draw: Draw
    version: int  # Of the weights when it started. None of its tokens is older.
    engine_index: int
    episodes: list[Episode] | None = None  # These two are known only where it is played.
    finish_time: float | None = None

    @property
    def failures(self) -> list[bool]:
        return [episode.failed for episode in self.episodes or ()]


class PartialRollouts:
    """The groups in flight over a whole run. `make_groups` gives the jobs that a step and a refill draw."""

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
        self._failures: dict[Draw, list[bool]] = {}  # Which episodes have failed, in batches with a group in flight.
        sampler.make_room = self._finish_running
        self._leaders = None
        if self._ranks.engine_count > 1:
            leaders = list(range(0, self._ranks.count, self._ranks.tensor_parallel))
            self._leaders = dist.new_group(leaders, backend="gloo", timeout=WAIT_LIMIT)

    @property
    def idle_seconds(self) -> float:
        return self._scheduler.idle_seconds

    def state(self) -> dict[str, Any]:
        """A checkpoint's part. Episodes hold live envs, so a resume plays the groups in flight from their start."""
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

        finish_times = self._gather_outcomes()
        own = []
        for number, flight in enumerate(self._take_first(count, finish_times), refill * count):
            for episode in flight.episodes or ():
                episode.group = number
                own.append(episode)
        with failing_together(ranks):
            rank_episodes = self._score(own)
        return self._sampler.gathered_part(rank_episodes, self._most_fail())

    def _finish_running(self) -> None:
        """Before an evaluation, let the episodes under way end, so that none holds a place or waits for a reply."""
        with failing_together(self._ranks):
            if not self._ranks.is_leader:
                self._engine.follow()
                return
            try:
                for finished in self._scheduler.play_running(lambda: self._ranks.signal):
                    self._flight_of(finished).finish_time = time.time()
            finally:
                self._pausing.pause()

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
        """Give each draw to the engine that has the fewest flights. Returns those of this rank's engine."""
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

        def has_enough() -> bool:
            total = tally.total(self._own_progress())
            return total is not None and total.is_enough(count)

        try:
            self._start(started, start_play, finish_group)
            with Progress(self._scheduler, self._ranks.engine_count) as progress:
                for finished in self._scheduler.play_until(has_enough, progress):
                    self._flight_of(finished).finish_time = time.time()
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

    def _flight_of(self, group: list[Episode]) -> _Flight:
        return next(flight for flight in self._own_flights() if flight.episodes and flight.episodes[0] is group[0])

    def _own_flights(self) -> list[_Flight]:
        return [flight for flight in self._flights.values() if flight.engine_index == self._ranks.engine_index]

    def _is_due(self, flight: _Flight) -> bool:
        return self._engine.version - flight.version >= self._max_staleness

    def _own_progress(self) -> "_Progress":
        flights = self._own_flights()
        unfinished = [flight for flight in flights if flight.finish_time is None]
        overdue = [flight for flight in unfinished if self._is_due(flight)]
        failures = [failed for flight in flights if flight.finish_time for failed in flight.failures]
        return _Progress(
            finished=len(flights) - len(unfinished),
            overdue=len(overdue),
            stops=self._ranks.signal,
            unfinished=len(unfinished),
            excess_failures=failures.count(True) - failures.count(False),
        )

    def _gather_outcomes(self) -> dict[Draw, float]:
        """Learn from all ranks which episodes have failed. Returns the time at which each finished flight did."""
        batches = {draw.batch for draw in self._flights}
        self._failures = {draw: failures for draw, failures in self._failures.items() if draw.batch in batches}
        flights = [flight for flight in self._own_flights() if flight.episodes]
        own_times = {flight.draw: flight.finish_time for flight in flights if flight.finish_time}
        own_failures = {flight.draw: flight.failures for flight in flights}
        finish_times: dict[Draw, float] = {}
        for times, failures in self._ranks.gather((own_times, own_failures)):
            finish_times |= times
            self._failures |= failures
        return finish_times

    def _most_fail(self) -> bool:
        """Whether over half of the batches in flight has failed. They count whole, as failures have their own pace."""
        failures = [failed for group in self._failures.values() for failed in group]
        return failures.count(True) > len(failures) / 2

    def _take_first(self, count: int, finish_times: dict[Draw, float]) -> list[_Flight]:
        """Take the flights that are due, and then those that finished first. Returns them in their starting order.

        A group that has wholly failed comes after the others, so that quick failures leave no step empty.
        """

        def urgency(draw: Draw) -> tuple[bool, bool, float]:
            return not self._is_due(self._flights[draw]), all(self._failures[draw]), finish_times[draw]

        chosen = set(sorted(finish_times, key=urgency)[:count])
        return [self._flights.pop(draw) for draw in list(self._flights) if draw in chosen]

    def _score(self, episodes: list[Episode]) -> RankEpisodes:
        """The scored episodes. A reward model sees a group only once it is taken, so a failure spoils no other step."""
        if self._sampler.reward_model:
            for episode in episodes:
                self._sampler.reward_model.submit(episode)
        return self._sampler.scored(episodes)


class _Progress(NamedTuple):
    finished: int  # Groups that are ready to be trained.
    overdue: int  # Groups that must be waited for.
    stops: int  # Above 0 after a signal or an error.
    unfinished: int = 0
    excess_failures: int = 0  # By how many the failed episodes outnumber the others, in the finished groups.

    def is_enough(self, count: int) -> bool:
        # Only the groups that are still running can tell quick failures from an outage.
        can_be_judged = self.excess_failures <= 0 or self.unfinished == 0
        return self.stops > 0 or (self.finished >= count and self.overdue == 0 and can_be_judged)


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
            time.sleep(IDLE_SECONDS)


# ---- Pausing the replies that are under way for an update, and going on with them under the new weights ----


@dataclass
class _Reply:
    """A reply that has been paused at least once."""

    request: Request  # As the episode made it.
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # One for each sampled id.
    wrong_stamp: str | None = None  # That of a part which the engine ran in another context than it should have.

    def remainder(self) -> Request:
        """The request for the rest of the reply. Its seed is new, since the old would draw the same numbers again."""
        if not self.sampled_ids:
            return self.request
        return replace(
            self.request,
            prompt_ids=[*self.request.prompt_ids, *self.sampled_ids],
            max_tokens=self.request.max_tokens - len(self.sampled_ids),
            seed=content_hash([self.request.seed, len(self.sampled_ids)]) >> 1,
        )

    def add(self, part: Turn) -> None:
        if part.stamp != self._stamp(self.remainder().prompt_ids, part.sampled_ids):
            self.wrong_stamp = self.wrong_stamp or part.stamp
        self.sampled_ids += part.sampled_ids
        self.logprobs += part.logprobs
        self.versions += [part.weight_version] * len(part.sampled_ids)

    def as_turn(self, length: int, finish_reason: str) -> Turn:
        """The parts as one turn with one stamp. If a part's stamp was wrong, that is kept for the trainer to find."""
        sampled_ids = self.sampled_ids[:length]
        versions = self.versions[:length]
        turn = Turn(self.request.prompt_ids, sampled_ids, self.logprobs[:length], finish_reason, versions[0])
        turn.stamp = self.wrong_stamp or self._stamp(self.request.prompt_ids, sampled_ids)
        turn.images = list(self.request.images) or None
        if versions[-1] != versions[0]:
            turn.token_versions = versions
        return turn

    def _stamp(self, prompt_ids: list[int], sampled_ids: list[int]) -> str:
        return str(Stamp.of(prompt_ids, sampled_ids, self.request.temperature, self.request.image_hashes))


class PausingEngine:
    """An engine whose replies can be paused. To the scheduler, a paused request is simply still running."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.running: Requests = {}
        self._replies: dict[int, _Reply] = {}
        self._paused: list[int] = []

    def step(self, requests: Requests) -> dict[int, Turn]:
        self.running |= requests
        resumed = {request_id: self._replies[request_id].remainder() for request_id in self._paused}
        self._paused = []
        turns = self._engine.step(resumed | requests)
        for request_id, turn in turns.items():
            del self.running[request_id]
            if request_id in self._replies:
                turns[request_id] = self._joined(self._replies.pop(request_id), turn)
        return turns

    def count_unfinished_tokens(self) -> int:
        before_pauses = sum(len(reply.sampled_ids) for reply in self._replies.values())
        return before_pauses + self._engine.count_unfinished_tokens()

    def pause(self) -> None:
        """Take what the engine has sampled so far, and leave it free for an update or an evaluation."""
        try:
            for request_id, part in self._engine.unfinished_turns().items():
                self._replies.setdefault(request_id, _Reply(self.running[request_id])).add(part)
        finally:
            self._engine.finish()  # After an error too, since the engine's other ranks wait for it.
        for request_id, request in self.running.items():
            self._replies.setdefault(request_id, _Reply(request))
        self._paused = list(self.running)

    def _joined(self, reply: _Reply, last_part: Turn) -> Turn:
        reply.add(last_part)
        stop = self._length_at_stop_string(reply)
        if stop is None:
            return reply.as_turn(len(reply.sampled_ids), last_part.finish_reason)
        return reply.as_turn(stop, "stop")

    def _length_at_stop_string(self, reply: _Reply) -> int | None:
        """The reply's length at its first stop string, if any. The engine misses one that lies across a pause."""
        config = getattr(self._engine, "config", None)
        stop_strings = [*config.stop_strings, *reply.request.stop] if config else []
        if not stop_strings:
            return None
        return length_at_stop(self._tokenizer, reply.sampled_ids, stop_strings)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._engine.config.model)
