"""What became of a run's episodes: whether each was trained, and how each task of an evaluation scored."""

import json
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from episode import Episode
from verbatim.run.metrics import grouped, is_tied

_MAX_LABEL = 200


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
    turns = [replace(turn, prompt_ids=[], sampled_ids=[], logprobs=[]) for turn in episode.turns]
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


@dataclass
class TaskScore:
    key: str  # the same in every evaluation; empty in a run that did not log its tasks' ids
    label: str
    group: int
    reward: float | None  # the mean over its scored episodes; None if it has none
    samples: int


def task_scores(episodes: list[Episode]) -> list[TaskScore]:
    scores = []
    for same_task in grouped(episodes, lambda episode: (episode.env, episode.task_id or episode.group)).values():
        first = same_task[0]
        rewards = [episode.reward for episode in same_task if episode.usable]
        key = f"{first.env} {first.task_id}" if first.task_id else ""
        reward = fmean(rewards) if rewards else None
        scores.append(TaskScore(key, _label(first), first.group, reward, len(rewards)))
    return scores


def _label(episode: Episode) -> str:
    if not episode.task:
        return f"{episode.env}, task {episode.group}"
    text = json.dumps(episode.task, ensure_ascii=False)
    if len(text) > _MAX_LABEL:
        return text[:_MAX_LABEL] + "…"
    return text
