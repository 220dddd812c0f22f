"""What became of a run's episodes: whether each was trained, and how each task scored."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from episode import Episode, Turn
from verbatim.run.metrics import grouped, is_tied

_MOST_LISTED = 200


@dataclass
class Use:
    label: str  # "trained", "not trained" or "not known"
    reason: str


_TRAINED = Use("trained", "Trained: this episode reached the loss.")
EVALUATED = Use("not trained", "Not trained: this episode is part of an evaluation.")
_FAILED = Use("not trained", "Not trained: this episode failed, so it has no reward.")
_SKIPPED = Use("not trained", "Not trained: the first prompt left no room for a reply.")
_NO_TRAINED_TURN = Use("not trained", "Not trained: only untrained roles moved.")
_WARM_UP = Use("not trained", "Not trained: only the critic learned in this step (--critic-warmup-steps).")
_OVERLONG = Use("not trained", "Not trained: a token limit cut one of its replies (--overlong-filter).")
_REPLACED = Use("not trained", "Not trained: the step kept other groups in place of this one (--max-refills).")
_NO_UPDATE = Use("not known", "Not known to be trained: this step has logged no update.")
_UPDATE_SKIPPED = Use("not known", "Not known to be trained: an optimizer step was skipped in this step.")
_SOME_LEFT_OUT = Use("not known", "Not known to be trained: the step left some episodes out, and did not log which.")


def without_ids(episode: Episode) -> Episode:
    """The episode without its ids and log-probs, so that a whole step of long episodes fits in memory."""
    turns = [replace(turn, ids=Turn.of([], []).ids, packed_logprobs=b"") for turn in episode.turns]
    return replace(episode, turns=turns)


def uses_in_step(episodes: list[Episode], flags: dict[str, Any], row: dict[str, Any]) -> list[Use]:
    """The use of each episode that a step logged. `row` has the step's metrics, and is empty if it has none yet."""
    kept_groups = _kept_groups(episodes, flags, row)
    return [_use(episode, flags, row, kept_groups) for episode in episodes]


def _use(episode: Episode, flags: dict[str, Any], row: dict[str, Any], kept_groups: dict[int, bool]) -> Use:
    if episode.failed:
        return _FAILED
    if not episode.turns:
        return _SKIPPED
    if not episode.usable:
        return _NO_TRAINED_TURN
    if "episode/trained" not in row:
        return _NO_UPDATE
    if row["step"] <= flags.get("critic_warmup_steps", 0):
        return _WARM_UP

    usable = row["episode/count"] - row["episode/failed"] - row["episode/skipped"]
    if row["episode/trained"] < usable:
        if _is_overlong(episode, flags):
            return _OVERLONG
        if episode.group not in kept_groups:
            return _SOME_LEFT_OUT
        if not kept_groups[episode.group]:
            return _REPLACED
    if row.get("policy/skipped_updates"):
        return _UPDATE_SKIPPED
    return _TRAINED


def _is_overlong(episode: Episode, flags: dict[str, Any]) -> bool:
    was_cut = any(turn.finish_reason == "length" for turn in episode.turns)
    return was_cut and flags.get("overlong_filter", False)


def _kept_groups(episodes: list[Episode], flags: dict[str, Any], row: dict[str, Any]) -> dict[int, bool]:
    """Whether `roll_out` in train_grpo.py kept each group. A group for which the log cannot tell has no entry."""
    groups = grouped(episodes)
    if "episode/trained" not in row:
        return {}
    wanted = flags["prompts_per_step"]
    was_refilled = flags.get("max_refills") and row["episode/count"] > wanted * flags["group_size"]
    if not was_refilled:
        if flags.get("overlong_filter"):
            return dict.fromkeys(groups, True)
        return {}  # These flags leave nothing out, so they are not those that the step ran with.
    if flags.get("max_staleness"):
        return {}  # Groups then come in the order in which they finish.
    if len(episodes) < row["episode/count"]:
        # Only part of the step was logged. A group of the first draw is always kept if its rewards differ.
        return {number: True for number, group in groups.items() if number < wanted and not is_tied(group)}
    untied_first = sorted(sorted(groups), key=lambda number: is_tied(groups[number]))
    return {number: number in untied_first[:wanted] for number in groups}


# ---- Tasks, from the lines of scores.jsonl ----


@dataclass
class TaskScore:
    key: str  # the same in every evaluation; empty in a run that did not log its tasks' ids
    label: str
    group: int
    reward: float | None = None  # the mean over its scored episodes; None if it has none
    samples: int = 0  # how many were scored
    failed: int = 0
    solved: int = 0


class TaskTally:
    """The scores of some tasks. An episode is solved if it earned `pass_reward`."""

    def __init__(self, pass_reward: float = 1.0) -> None:
        self._pass_reward = pass_reward
        self._tasks: dict[Any, TaskScore] = {}
        self._totals: dict[Any, float] = defaultdict(float)

    def add(self, line: dict[str, Any]) -> None:
        name = (line["env"], line["task_id"] or line["group"])
        if name not in self._tasks:
            key = f"{line['env']} {line['task_id']}" if line["task_id"] else ""
            label = line.get("task") or f"{line['env']}, task {line['group']}"
            self._tasks[name] = TaskScore(key, label, line["group"])
        task = self._tasks[name]
        if line["stop_reason"] in ("error", "timeout"):
            task.failed += 1
        if line["reward"] is None:
            return
        task.samples += 1
        self._totals[name] += float(line["reward"])
        task.reward = self._totals[name] / task.samples
        if float(line["reward"]) >= self._pass_reward:
            task.solved += 1

    def scores(self) -> list[TaskScore]:
        return list(self._tasks.values())

    def extremes(self) -> dict[str, Any]:
        """How many tasks were never solved and how many always, and of each kind those that were tried most."""
        tried = sorted((task for task in self.scores() if task.key and task.samples), key=lambda task: -task.samples)
        kinds = {
            "never": [task for task in tried if task.solved == 0],
            "always": [task for task in tried if task.solved == task.samples],
        }
        extremes: dict[str, Any] = {"tried": len(tried), "pass_reward": self._pass_reward}
        for kind, tasks in kinds.items():
            extremes[kind] = {"count": len(tasks), "listed": [asdict(task) for task in tasks[:_MOST_LISTED]]}
        return extremes


class RunScores:
    """A run's tasks, in training and in each evaluation. Steps and evaluations are named as their episode files are."""

    def __init__(self, pass_reward: float, lines: Iterable[dict[str, Any]]) -> None:
        self.training = TaskTally(pass_reward)
        self.evaluations: dict[str, TaskTally] = defaultdict(TaskTally)
        self.counts: Counter[str] = Counter()
        self.has_all = True
        self._add(lines)

    def add_logged(self, lines: Iterable[dict[str, Any]]) -> None:
        self.has_all = False
        self._add(lines)

    def _add(self, lines: Iterable[dict[str, Any]]) -> None:
        for line in lines:
            is_evaluation = line["split"] == "eval"
            name = f"{'eval' if is_evaluation else 'step'}-{line['step']:06d}"
            self.counts[name] += 1
            tally = self.evaluations[name] if is_evaluation else self.training
            tally.add(line)
