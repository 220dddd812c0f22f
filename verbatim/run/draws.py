"""Which groups a step starts and takes. Partial rollouts start one step ahead."""

from typing import Any

from episode import Episode
from verbatim.data.tasks import TaskSet
from verbatim.sampling.conversation import Group
from verbatim.sampling.sampler import Sampler


class Draws:
    """The groups of a run's steps, `count` in each draw. A step's first draw is its own, and later ones are refills."""

    def __init__(
        self, sampler: Sampler, tasks: TaskSet, seed: int, count: int, size: int, max_staleness: int, last_step: int
    ) -> None:
        self._sampler = sampler
        self._tasks = tasks
        self._seed = seed
        self._count = count
        self._size = size
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._drawn_until = 0  # The last step whose own groups have started.
        self._to_restart: list[Group] = []

    def sample(self, step: int, draw: int) -> list[Episode]:
        """The episodes of `count` groups. With partial rollouts, they are the first to finish of those in flight."""
        groups = self._to_restart
        self._to_restart = []
        if draw:
            groups += self._groups(step, draw)
        else:
            # Nothing starts that the run would not train, so its last step leaves nothing in flight.
            ahead = min(step + 1, self._last_step) if self._max_staleness else step
            for own_step in range(max(step, self._drawn_until + 1), ahead + 1):
                groups += self._groups(own_step, 0)
            self._drawn_until = ahead
        self._sampler.start(groups)
        return self._sampler.take(self._count, self._max_staleness, first_group=draw * self._count)

    def state(self) -> dict[str, Any]:
        """A checkpoint's part. Episodes hold live envs, so a resume plays the groups in flight from their start."""
        keys = [group.key for group in [*self._to_restart, *self._sampler.in_flight]]
        in_flight = [(step, *divmod(number, self._count)) for _, step, number in keys]
        return {"drawn_until": self._drawn_until, "in_flight": in_flight}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn_until = state["drawn_until"]
        self._to_restart = [self._groups(step, draw)[place] for step, draw, place in state["in_flight"]]

    def _groups(self, step: int, draw: int) -> list[Group]:
        tasks = enumerate(self._tasks.batch(self._seed, step, self._count, draw), draw * self._count)
        return [Group(task, (self._seed, step, number), self._size) for number, task in tasks]
