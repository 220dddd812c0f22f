"""Groups in flight on the engines. A whole rollout and a partial one are the same thing: `start`, and then `take`.

Each engine's leader plays its groups as asyncio tasks. Their loop turns only inside `take`, between the engine's
steps, so episodes simply stay where they are during an update.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from episode import Episode, Request, Turn
from verbatim.check import Stamp
from verbatim.console import Progress, RolloutCounts, say
from verbatim.data.tasks import content_hash
from verbatim.ranks import Ranks
from verbatim.sampling.conversation import Group, Key
from verbatim.sampling.engine import Engine, Requests, Sample, as_turn
from verbatim.sampling.pacing import Pacer
from verbatim.user_error import Interrupted, RolloutFailed, failing_together
from verbatim.workers.threads import run_on

_IDLE_SECONDS = 0.01  # How late an idle loop may notice a signal, or the other engines' progress.
_CLOSE_SECONDS = 5  # How long envs get to close when a rollout is given up.


@dataclass(eq=False)
class _Flight:
    """A group that has started and has not been taken. All ranks know of it, and one engine plays it."""

    group: Group
    version: int  # Of the weights when it started. None of its tokens is older.
    engine_index: int
    batch: list["_Flight"]  # All that started with it.
    playing: asyncio.Task[list[Episode]] | None = None  # Only the rank that plays it has this.
    finish_time: float | None = None  # Other ranks learn these two at the end of a `take`.
    failed_count: int = 0


class _Progress(NamedTuple):
    """Counts of flights, summed over the engines."""

    finished: int
    unfinished: int
    overdue: int  # These must be waited for.
    excess_failures: int  # By how many the failed episodes outnumber the others, in the finished groups.
    stops: int  # It is above 0 after a signal or an error.

    def is_enough(self, count: int) -> bool:
        # Only the groups that are still running can tell quick failures from an outage.
        can_be_judged = self.excess_failures <= 0 or self.unfinished == 0
        return self.stops > 0 or (self.finished >= count and self.overdue == 0 and can_be_judged)


class Sampler:
    """`play_group` is rollout.py's. With `batched`, the engine waits until every running episode has a request."""

    def __init__(
        self,
        engine: Engine,
        play_group: Callable[[Group, "Sampler"], Awaitable[list[Episode]]],
        max_running: int,
        batched: bool,
    ) -> None:
        self.engine = engine
        self.pacer = Pacer(engine.works_ahead, batched)
        self._ranks: Ranks = engine.ranks
        self._play_group = play_group
        self._max_running = max_running
        self._batched = batched
        self._flights: list[_Flight] = []  # The oldest comes first.
        self._loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(max_running)
        self._unfinished_episodes = 0  # They are running, or waiting for a slot.
        self._finished_episodes = 0
        self._finished_tokens = 0
        self._unsent: list[tuple[Key, Request, asyncio.Future[Turn | None]]] = []
        self._sent: dict[int, asyncio.Future[Turn | None]] = {}
        self._request_count = 0
        self._changed = asyncio.Event()  # It ends the wait of an idle engine.
        self._shown_errors: set[str] = set()

    # ---- For episodes ----

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Play an episode inside this. Those beyond --max-running-episodes wait here, with no env and no timeout."""
        self._unfinished_episodes += 1
        try:
            async with self._slots:
                await self.pause()
                yield
        finally:
            self._unfinished_episodes -= 1
            self._finished_episodes += 1
            self._changed.set()

    async def pause(self) -> None:
        """Let the engine take a step first, if one is due. Await it between a wait and a stretch of our own work."""
        if self.pacer.is_due:
            self._changed.set()
            await self.pacer.wait_for_slice()

    async def sample(self, request: Request, key: Key) -> Turn:
        """One reply for the episode `key`. If an update pauses it, the rest is sampled under the new weights."""
        parts: list[Turn] = []
        while not parts or parts[-1].finish_reason == "paused":
            reply = self._loop.create_future()
            self._unsent.append((key, _rest_of(request, parts), reply))
            self._changed.set()
            if part := await reply:
                parts.append(part)
        await self.pause()
        return parts[0] if len(parts) == 1 else _joined(request, parts, self.engine)

    # ---- For the training loop. Every rank calls these alike ----

    @property
    def in_flight(self) -> list[Group]:
        return [flight.group for flight in self._flights]

    def start(self, groups: list[Group]) -> None:
        """Give each group to the engine that has the fewest. A group stays whole, so its prompt is in one cache."""
        ranks = self._ranks
        batch: list[_Flight] = []
        for group in groups:
            loads = [flight.engine_index for flight in self._flights]
            flight = _Flight(group, self.engine.version, min(range(ranks.engine_count), key=loads.count), batch)
            batch.append(flight)
            self._flights.append(flight)
            if ranks.is_leader and flight.engine_index == ranks.engine_index:
                flight.playing = self._loop.create_task(self._fly(flight))

    def take(self, count: int, max_staleness: int = 0, first_group: int = 0) -> list[Episode]:
        """The episodes of `count` groups, on every rank. The groups are numbered from `first_group` on.

        Those that have reached `max_staleness` are waited for, and never dropped, since that would favour short
        episodes. The rest are the first to have finished. It raises RolloutFailed if most episodes fail.
        """
        due = {flight for flight in self._flights if self.engine.version - flight.version >= max_staleness}
        self._wait(count, due)

        def urgency(flight: _Flight) -> tuple[bool, bool, float | None]:
            # A group that has wholly failed comes last, so that quick failures leave no step empty.
            return flight not in due, flight.failed_count == flight.group.size, flight.finish_time

        first = set(sorted((flight for flight in self._flights if flight.finish_time), key=urgency)[:count])
        # Failures have a pace of their own, so an outage is judged by all that started together.
        started = {sibling for flight in self._flights for sibling in flight.batch}
        is_outage = sum(flight.failed_count for flight in started) > sum(flight.group.size for flight in started) / 2
        episodes = self._land([flight for flight in self._flights if flight in first], first_group)
        failed = [episode for episode in episodes if episode.failed]
        if is_outage and len(failed) > len(episodes) / 2:
            problem = f"{len(failed)} of {len(episodes)} episodes failed. The first, in {failed[0].env}:"
            raise RolloutFailed(f"{problem}\n{failed[0].error}", episodes)
        self._show_new_errors(episodes)
        return episodes

    def play(self, groups: list[Group], first_group: int = 0) -> list[Episode]:
        """The episodes of just these groups. Any that are in flight finish first, and stay to be taken later."""
        if self._flights:
            self._wait(len(self._flights), set(self._flights))
        carried = self._flights
        self._flights = []
        try:
            self.start(groups)
            return self.take(len(groups), first_group=first_group)
        finally:
            self._flights = carried

    def close(self) -> None:
        self._abandon()
        self._loop.close()

    # ---- Driving the engine ----

    async def _fly(self, flight: _Flight) -> list[Episode]:
        try:
            episodes = await self._play_group(flight.group, self)
        finally:
            self._changed.set()
        flight.finish_time = time.time()
        flight.failed_count = sum(episode.failed for episode in episodes)
        return episodes

    def _wait(self, count: int, due: set[_Flight]) -> None:
        """Play until `count` flights have finished, with `due` among them. An error or a signal ends all of them."""
        ranks = self._ranks
        try:
            with failing_together(ranks):
                if ranks.is_leader:
                    self._lead(count, due)
                else:
                    self.engine.follow()
            if ranks.agreed_signal():
                raise Interrupted
        except BaseException:
            self._abandon()
            raise
        known = [(flight.finish_time, flight.failed_count) for flight in self._flights]
        leaders = ranks.gather(known)[:: ranks.tensor_parallel]
        for place, flight in enumerate(self._flights):
            flight.finish_time, flight.failed_count = leaders[flight.engine_index][place]

    def _lead(self, count: int, due: set[_Flight]) -> None:
        own = [flight for flight in self._flights if flight.playing]
        errors: list[BaseException] = []

        def progress() -> _Progress:
            errors.extend(error for flight in own if (error := _error_of(flight)))
            finished = [flight for flight in own if flight.finish_time]
            overdue = [flight for flight in own if flight in due and not flight.finish_time]
            excess_failures = sum(2 * flight.failed_count - flight.group.size for flight in finished)
            stops = len(errors) + self._ranks.signal
            return _Progress(len(finished), len(own) - len(finished), len(overdue), excess_failures, stops)

        self.pacer.begin()
        try:
            with Progress(self._counts, self._ranks.engine_count) as shown:
                for total in _totals(progress, self._ranks):
                    if total and total.is_enough(count):
                        break
                    if errors:  # The other leaders have yet to hear of it.
                        time.sleep(_IDLE_SECONDS)
                        continue
                    try:
                        self._advance()
                    except Exception as error:
                        errors.append(error)
                    shown.update()
            if errors:
                raise errors[0]
            self.pacer.count_wait(bool(self._sent))
            so_far = self.engine.unfinished_turns()
            self._answer({request_id: so_far.get(request_id) for request_id in self._sent})
        finally:
            self.engine.finish()  # After an error too, since the engine's other ranks wait for it.

    def _advance(self) -> None:
        """Take a step of the engine if it has work, and then let the episodes go on."""
        has_requests_running = bool(self._sent)
        requests = self._take_unsent()
        is_stepped = bool(self._sent)
        if is_stepped:
            with self.pacer.engine_step(has_requests_running):
                turns = self.engine.step(requests)
            self._answer(turns)
        self.pacer.start_slice()
        run_on(self._loop, self.pacer.use_slice() if is_stepped or self.pacer.has_waiting else self._next_change())

    async def _next_change(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS):
                await self._changed.wait()

    def _take_unsent(self) -> Requests:
        self._changed.clear()
        if self._batched:
            asking = {key for key, _, reply in self._unsent if not reply.cancelled()}
            if self._sent or len(asking) < min(self._unfinished_episodes, self._max_running):
                return {}
        requests = {}
        for _, request, reply in sorted(self._unsent, key=lambda unsent: unsent[0]):
            self._request_count += 1
            requests[self._request_count] = request
            self._sent[self._request_count] = reply
        self._unsent = []
        return requests

    def _answer(self, turns: Mapping[int, Turn | None]) -> None:
        """None is for a request that was paused before its first token."""
        for request_id, turn in turns.items():
            reply = self._sent.pop(request_id)
            self._finished_tokens += turn.sampled_count if turn else 0
            if not reply.cancelled():  # An agent may have ended without it.
                reply.set_result(turn)

    def _counts(self) -> RolloutCounts:
        running = min(self._unfinished_episodes, self._max_running)
        tokens = self._finished_tokens + self.engine.count_unfinished_tokens()
        return RolloutCounts(self._finished_episodes, running, self._unfinished_episodes - running, tokens)

    def _land(self, flights: list[_Flight], first_group: int) -> list[Episode]:
        """Take these out of the flights, and gather their episodes."""
        own = []
        for number, flight in enumerate(flights, first_group):
            self._flights.remove(flight)
            for episode in flight.playing.result() if flight.playing else ():
                episode.group = number
                own.append(episode)
            flight.playing = None
        episodes = [episode for of_rank in self._ranks.gather(own) for episode in of_rank]
        return sorted(episodes, key=lambda episode: episode.group)

    def _abandon(self) -> None:
        """Cancel the episodes that are under way, which closes their envs. The second time ends those calls too."""
        for _ in range(2):
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                run_on(self._loop, asyncio.wait(tasks, timeout=_CLOSE_SECONDS))
        for flight in self._flights:
            _error_of(flight)  # One is raised, and asyncio must not print the others.
        self._flights = []
        self._unsent = []
        self._sent = {}

    def _show_new_errors(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if episode.error and _kind_of(episode.error) not in self._shown_errors:
                self._shown_errors.add(_kind_of(episode.error))
                say(f"warning: an episode of {episode.env} failed. Others like it are only counted.\n{episode.error}")


def _error_of(flight: _Flight) -> BaseException | None:
    """An error in our own code, which ends the rollout. An env's failure is only recorded in its episode."""
    if flight.playing and flight.playing.done() and not flight.playing.cancelled():
        return flight.playing.exception()
    return None


def _totals(own: Callable[[], _Progress], ranks: Ranks) -> Iterator[_Progress | None]:
    """Sums over the leaders, or None while one is under way. None waits, and all see the same sums in turn."""
    while ranks.engine_count == 1:
        yield own()
    while True:
        total = torch.tensor(own())
        summing = dist.all_reduce(total, group=ranks.leaders, async_op=True)
        while not summing.is_completed():
            yield None
        summing.wait()
        yield _Progress(*total.tolist())


def _kind_of(error: str) -> str:
    """Errors count as one kind if they come from the same lines, whatever values they quote."""
    places = [line for line in error.splitlines() if line.startswith("  File")]
    return "".join(places) or error[:30]


# ---- A reply that an update has paused ----


def _rest_of(request: Request, parts: list[Turn]) -> Request:
    """The request for what follows `parts`. Its seed is new, since the old one would draw the same numbers again."""
    if not parts:
        return request
    so_far = [id for part in parts for id in part.sampled_ids]
    return replace(
        request,
        prompt_ids=[*request.prompt_ids, *so_far],
        max_tokens=request.max_tokens - len(so_far),
        seed=content_hash([request.seed, len(so_far)]) >> 1,
    )


def _joined(request: Request, parts: list[Turn], engine: Engine) -> Turn:
    """The parts as one turn, with one stamp."""
    ids = [id for part in parts for id in part.sampled_ids]
    logprobs = [logprob for part in parts for logprob in part.logprobs]
    versions = [part.weight_version for part in parts for _ in range(part.sampled_count)]
    length = engine.length_at_stop(request, ids)  # The engine misses a stop string that lies across a pause.
    finish_reason = "stop" if length else parts[-1].finish_reason

    def stamp_of(prompt_ids: list[int], sampled_ids: list[int]) -> Stamp:
        return Stamp.of(prompt_ids, sampled_ids, request.temperature, request.image_hashes)

    sample = Sample(ids[:length], logprobs[:length], finish_reason, stamp_of(request.prompt_ids, ids[:length]))
    turn = as_turn(request, sample, versions[0])
    if len(set(versions[:length])) > 1:
        turn.token_versions = versions[:length]
    for part in parts:
        if part.stamp != str(stamp_of(part.prompt_ids, part.sampled_ids)):
            turn.stamp = part.stamp  # The engine ran it in another context, which the trainer's check will find.
    return turn
