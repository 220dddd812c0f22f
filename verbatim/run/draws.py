"""What a step samples: its own draws, a loop's choice of tasks, and restarts. It keeps all of them for the log."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from envs.base import AgentEnv, Row
from episode import Episode, Turn
from verbatim.console import say
from verbatim.data.tasks import Task, content_hash
from verbatim.run.metrics import grouped
from verbatim.sampling.conversation import Group
from verbatim.sampling.sampler import Sampler
from verbatim.user_error import RolloutFailed, UserError


class Tasks(Sequence[Task]):
    """The training tasks. Each is made when it is asked for, since a data set may have millions."""

    def __init__(self, task_set: Any) -> None:
        self._task_set = task_set
        self._positions: dict[str, int] = {}  # by id, for the tasks that `with_id` has gone through
        self._searched = 0

    def __len__(self) -> int:
        return len(self._task_set)

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self._task_set[position] for position in positions]
        return self._task_set[positions]

    def with_id(self, id: str) -> Task | None:
        while id not in self._positions and self._searched < len(self):
            self._positions.setdefault(self[self._searched].id, self._searched)
            self._searched += 1
        return self[self._positions[id]] if id in self._positions else None


@dataclass
class Restart:
    """A task whose first turns are played already. `recorded` is as in a `Group`."""

    task: Task
    recorded: list[Turn]

    @property
    def id(self) -> str:
        return self.task.id

    @property
    def row(self) -> Row:
        return self.task.row


class Draws:
    """The groups of a run's steps. A draw is `count` tasks, and partial rollouts start the next step's first one."""

    def __init__(
        self, sampler: Sampler, task_set: Any, seed: int, count: int, size: int, max_staleness: int, last_step: int
    ) -> None:
        self.tasks = Tasks(task_set)
        self._task_set = task_set
        self._sampler = sampler
        self._seed = seed
        self._count = count
        self._size = size
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._drawn_until = 0  # The last step whose first draw has started.
        self._to_start_again: list[Group] = []
        self.begin(0)

    def begin(self, step: int) -> None:
        self.sampled: list[Episode] = []  # Copies of all the step's episodes, which no loop can change.
        self._step = step
        self._draw_count = 0
        self._group_count = 0
        self._tasks_by_id: dict[str, Task] = {}  # This step's, which spares most restarts a search.

    def next_draw(self, size: int | None = None) -> list[Episode]:
        """The episodes of `count` groups. With partial rollouts, they are the first to finish of those in flight."""
        size = self._checked_size(size)
        step = self._step
        groups = self._to_start_again
        self._to_start_again = []
        if self._draw_count:
            groups += self._groups(step, self._draw_count, size)
        else:
            # Nothing starts that the run would not train, so its last step leaves nothing in flight.
            ahead = min(step + 1, self._last_step) if self._max_staleness else step
            for own_step in range(max(step, self._drawn_until + 1), ahead + 1):
                groups += self._groups(own_step, 0, size)
            self._drawn_until = ahead
        self._draw_count += 1
        return self._play(groups, self._count)

    def of_tasks(self, tasks: Sequence[Task | Restart], size: int | None = None) -> list[Episode]:
        """The episodes of a group for each of these tasks."""
        self._refuse_partial("tasks of your own choice")
        size = self._checked_size(size)
        groups = []
        for number, task in enumerate(tasks, self._group_count):
            key = (self._seed, self._step, "chosen", number)
            if isinstance(task, Restart):
                groups.append(Group(task.task, key, size, recorded=task.recorded))
            elif isinstance(task, Task):
                groups.append(Group(task, key, size))
            else:
                raise UserError(f"run.sample takes items of run.tasks, or what run.restart gives, not {task!r:.80}.")
        choice = content_hash([[group.task.id, size, [turn.stamp for turn in group.recorded]] for group in groups])
        if len(set(self._sampler.engine.ranks.gather(choice))) > 1:
            raise UserError(
                "the ranks gave different tasks to run.sample. Choose them alike on each: seed any random choice by "
                "the step."
            )
        return self._play(groups, len(groups), are_chosen=True) if groups else []

    def restart(self, episode: Episode, turn: int) -> Task | Restart:
        self._refuse_partial("restarts")
        turn = operator.index(turn)
        if not 0 <= turn < len(episode.turns):
            raise UserError(
                f"run.restart cannot give {turn} turns of an episode that has {len(episode.turns)}. At least its last "
                "one must be left to sample."
            )
        task = self._tasks_by_id.get(episode.task_id) or self.tasks.with_id(episode.task_id)
        if task is None:
            raise UserError(f"run.restart needs an episode of one of run.tasks, and none has the id {episode.task_id}.")
        if issubclass(task.env_class, AgentEnv):
            raise UserError(f"{task.env_name} is an agent, whose own loop cannot be restarted in the middle.")
        return Restart(task, episode.copy().turns[: turn + 1]) if turn else task

    def note_gradients(self, trained: Iterable[Episode]) -> None:
        """Record which of the step's episodes gave a gradient, from those that the loop has trained on."""
        gave = {episode.id for episode in trained if episode.gave_gradient}
        for episode in self.sampled:
            episode.gave_gradient = episode.id in gave

    def state(self) -> dict[str, Any]:
        """A checkpoint's part. Episodes hold live envs, so a resume plays the groups in flight from their start."""
        keys = [group.key for group in [*self._to_start_again, *self._sampler.in_flight]]
        in_flight = [(step, *divmod(number, self._count)) for _, step, number in keys]
        return {"drawn_until": self._drawn_until, "in_flight": in_flight}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn_until = state["drawn_until"]
        self._to_start_again = [self._groups(step, draw, self._size)[place] for step, draw, place in state["in_flight"]]

    def _groups(self, step: int, draw: int, size: int) -> list[Group]:
        tasks = enumerate(self._task_set.batch(self._seed, step, self._count, draw), draw * self._count)
        return [Group(task, (self._seed, step, number), size) for number, task in tasks]

    def _play(self, groups: list[Group], count: int, are_chosen: bool = False) -> list[Episode]:
        """Start the groups, and take `count`. It raises RolloutFailed if the env seems to be down."""
        self._tasks_by_id |= {group.task.id: group.task for group in groups}
        self._sampler.start(groups)
        first_group = self._group_count
        self._group_count += count
        try:
            return self._kept(self._sampler.take(count, self._max_staleness, first_group))
        except RolloutFailed as error:
            episodes = self._kept(list(error.episodes))
            # Restarts that went astray are no outage, and neither are broken tasks that a loop insists on.
            fresh = [episode for episode in self.sampled if not episode.restarted]
            most_failed = sum(episode.failed for episode in fresh) > len(fresh) / 2
            is_only_restarts = all(episode.restarted for episode in episodes)
            has_sound_group = any(not any(one.failed for one in group) for group in grouped(episodes).values())
            if most_failed and not is_only_restarts and not (are_chosen and has_sound_group):
                raise
            say(f"warning: {error}")
            return episodes

    def _kept(self, episodes: list[Episode]) -> list[Episode]:
        for number, episode in enumerate(episodes, len(self.sampled)):
            episode.step = self._step
            episode.id = f"{self._step}/{episode.group}/{number}"
        self.sampled += [episode.copy() for episode in episodes]
        return episodes

    def _checked_size(self, size: int | None) -> int:
        if size is None:
            return self._size
        self._refuse_partial("a group_size")
        if operator.index(size) < 1:
            raise UserError(f"run.sample needs a group_size of at least 1, not {size}.")
        return int(size)

    def _refuse_partial(self, what: str) -> None:
        if self._max_staleness:
            raise UserError(
                f"--max-staleness cannot serve {what}, since it starts each step's groups during the step before. "
                "Leave that flag out. To train on old episodes, pass max_staleness to run.learn."
            )
