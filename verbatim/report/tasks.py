"""How each of a run's tasks scored, in training and in each evaluation, from the lines of scores.jsonl."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

_MOST_LISTED = 200

Line = dict[str, Any]  # as `score_lines` in verbatim/run/log.py gives it


def rewards_of(line: Line) -> dict[str, float]:
    """An episode's reward by role, or nothing if it was not scored. Without roles, the one key is empty.

    The rewards of several players are never added up, since in a zero-sum game that gives 0 whoever wins.
    """
    if line["reward"] is None:
        return {}
    earned = line.get("role_rewards", {"": line["reward"]})
    players = [role for role in earned if role not in line.get("untrained_roles", ())]
    if len(players) == 1:
        return {players[0]: float(line["reward"])}
    return {role: float(earned[role]) for role in players}


@dataclass
class TaskScore:
    key: str  # the same in every step and run
    group: int
    episodes: int = 0
    solved: int = 0
    unscored: Counter[str] = field(default_factory=Counter)  # by the reason: "timeout", "error" or "skipped"
    rewards: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by role

    def add(self, line: Line, pass_reward: float) -> None:
        self.episodes += 1
        for role, reward in rewards_of(line).items():
            self.rewards[role].append(reward)
        if line["stop_reason"] in ("timeout", "error"):
            self.unscored[line["stop_reason"]] += 1
        elif line["reward"] is None:
            self.unscored["skipped"] += 1
        elif float(line["reward"]) >= pass_reward:
            self.solved += 1

    def shown(self) -> dict[str, Any]:
        return vars(self) | {"rewards": {role: fmean(rewards) for role, rewards in self.rewards.items()}}


class RunTasks:
    """A run's tasks. An episode is solved if it earned `pass_reward`."""

    def __init__(self, run_id: str, pass_reward: float) -> None:
        self._run_id = run_id
        self._pass_reward = pass_reward
        self._training: dict[str, TaskScore] = {}
        self._questions: dict[str, str] = {}
        self._rows: dict[str, str] = {}
        self.evaluations: dict[int, dict[str, TaskScore]] = defaultdict(dict)  # by step

    def add(self, line: Line) -> None:
        self.learn_label(line)
        if line.get("restarted"):
            return  # It started part of the way to a success, so it says little of its task.
        if line["split"] == "eval":
            scores = self.evaluations[line["step"]]
        elif line["task_id"]:
            scores = self._training
        else:
            return
        key = self._key(line)
        if key not in scores:
            scores[key] = TaskScore(key, line["group"])
        scores[key].add(line, self._pass_reward)

    def learn_label(self, line: Line) -> None:
        key = self._key(line)
        if not self._questions.get(key):
            self._questions[key] = line.get("question", "")
        if not self._rows.get(key):
            self._rows[key] = line.get("task", "")

    def _key(self, line: Line) -> str:
        """A task without an id is known only by its place, which is the same in each evaluation of one run."""
        place = f"task {line['group']} of run {self._run_id}"
        return f"{line['env']} {line['task_id'] or place}"

    def labels(self) -> dict[str, str]:
        """What tells each task from the others: its question, or else its row, or else its id."""
        question_counts = Counter(self._questions.values())
        row_counts = Counter(self._rows.values())
        labels = {}
        for key, question in self._questions.items():
            row = self._rows[key]
            if question and question_counts[question] == 1:
                labels[key] = question
            elif row and row_counts[row] == 1:
                labels[key] = row
            else:
                labels[key] = f"{question or row} ({key})".lstrip()
        return labels

    def training_lists(self) -> tuple[dict[str, int], dict[str, list[dict[str, Any]]]]:
        """How many training tasks there are of each kind, and the first of each kind, which were tried most."""
        tried = sorted(self._training.values(), key=lambda task: -task.episodes)
        of_one_player = [task for task in tried if len(task.rewards) == 1]
        kinds = {
            "unscored": sorted((task for task in tried if task.unscored), key=lambda task: -task.unscored.total()),
            "never": [task for task in of_one_player if task.solved == 0],
            "always": [task for task in of_one_player if task.solved == task.episodes],
            "by-role": [task for task in tried if len(task.rewards) > 1],
        }
        counts = {"tried": len(tried)} | {kind: len(tasks) for kind, tasks in kinds.items()}
        return counts, {kind: [task.shown() for task in tasks[:_MOST_LISTED]] for kind, tasks in kinds.items()}
