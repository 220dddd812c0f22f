"""Episodes to the numbers that are logged. docs/metrics.md explains each."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from statistics import fmean, mean, pstdev, stdev
from typing import Any

import numpy as np

from episode import Episode
from verbatim.console import say

STOP_REASONS = ("done", "max_turns", "context", "timeout", "error")


def grouped(
    episodes: Iterable[Episode], key: Callable[[Episode], Hashable] = lambda e: e.group
) -> dict[Any, list[Episode]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[key(episode)].append(episode)
    return groups


def is_tied(group: list[Episode]) -> bool:
    """Whether each role earned the same in all of the group's episodes."""
    parts = [part for episode in group if episode.usable for part in episode.by_role()]
    by_role = grouped(parts, lambda part: part.turns[0].role)
    return all(len({part.reward for part in same_role}) < 2 for same_role in by_role.values())


def summarise(sampled: list[Episode], pass_reward: float = 1.0) -> dict[str, float]:
    """The metrics of a step's episodes. Failed and skipped ones are counted, but are in no mean reward or length.

    Restarts begin part of the way to their reward, so they have means of their own.
    """
    episodes = [episode for episode in sampled if not episode.restarted]
    usable = [episode for episode in episodes if episode.usable]
    turns = [turn for episode in usable for turn in episode.turns if turn.trained]
    metrics: dict[str, float] = {
        "episode/count": len(sampled),
        "episode/failed": _count(episode.failed for episode in sampled),
        "episode/skipped": _count(not episode.usable and not episode.failed for episode in sampled),
        "tokens/sampled": sum(episode.sampled_tokens for episode in sampled),
        "template/rewrites": _count(turn.rewritten for turn in turns),
    }
    logprobs = b"".join(turn.packed_logprobs for episode in sampled for turn in episode.turns if not turn.given)
    if logprobs:
        metrics["policy/entropy"] = -float(np.frombuffer(logprobs, np.float64).mean())
    for reason in STOP_REASONS if episodes else ():
        metrics[f"stop/{reason}"] = _share(episode.stop_reason == reason for episode in episodes)
    if usable:
        metrics |= {
            "reward/mean": fmean(episode.reward for episode in usable),
            "reward/std": pstdev(part.reward for episode in usable for part in episode.by_role()),
            "reward/tied_groups": _share(is_tied(group) for group in grouped(usable).values()),
            "episode/turns": len(turns) / len(usable),
            "episode/sampled_tokens": sum(turn.sampled_count for turn in turns) / len(usable),
            "episode/longest_reply": max(turn.sampled_count for turn in turns),
            "episode/cut_turns": _share(turn.finish_reason == "length" for turn in turns),
        }
        metrics |= _by_outcome(usable, pass_reward)
    metrics |= _of_restarts([episode for episode in sampled if episode.restarted])
    for env, env_episodes in _by_env(usable).items():
        for name, value in _env_means(env_episodes).items():
            metrics[f"env/{env}/{name}"] = value
    for source, source_episodes in _by_source(usable).items():
        metrics[f"data/{source}/reward"] = fmean(episode.reward for episode in source_episodes)
        metrics[f"data/{source}/episodes"] = len(source_episodes)
    return metrics | _role_means(episodes)


def _by_outcome(usable: list[Episode], pass_reward: float) -> dict[str, float]:
    """Ties and lengths, apart for solved and unsolved episodes. A game between trained roles is neither."""
    if any(len(episode.trained_roles) > 1 for episode in usable):
        return {}
    metrics = {}
    groups = grouped(usable).values()
    for outcome, is_solved in (("solved", True), ("unsolved", False)):
        has_it = [is_tied(group) and (group[0].reward >= pass_reward) == is_solved for group in groups]
        metrics[f"reward/tied_groups_{outcome}"] = _share(has_it)
        lengths = [episode.sampled_tokens for episode in usable if (episode.reward >= pass_reward) == is_solved]
        if lengths:
            metrics[f"episode/sampled_tokens_{outcome}"] = fmean(lengths)
    return metrics


def _of_restarts(restarts: list[Episode]) -> dict[str, float]:
    if not restarts:
        return {}
    metrics: dict[str, float] = {"restart/count": len(restarts)}
    if usable := [episode for episode in restarts if episode.usable]:
        metrics["restart/reward"] = fmean(episode.reward for episode in usable)
        metrics["restart/given_turns"] = fmean(_count(turn.given for turn in episode.turns) for episode in usable)
    return metrics


def _role_means(episodes: list[Episode]) -> dict[str, float]:
    """Each named role's mean reward, over the episodes in which it moved or was paid."""
    rewards = defaultdict(list)
    for episode in episodes:
        for role, reward in episode.role_rewards.items():
            if role and not episode.failed:
                rewards[role].append(reward)
    return {f"role/{role}/reward": fmean(rewards[role]) for role in sorted(rewards)}


def _count(conditions: Iterable[bool]) -> int:
    return sum(1 for holds in conditions if holds)


def _share(conditions: Iterable[bool]) -> float:
    """The fraction that are true."""
    return fmean(conditions)


def _by_env(episodes: list[Episode]) -> dict[str, list[Episode]]:
    return grouped(episodes, lambda episode: episode.env)


def _by_source(episodes: list[Episode]) -> dict[str, list[Episode]]:
    """The episodes of each source, or nothing unless there are several sources."""
    return grouped((episode for episode in episodes if episode.source), lambda episode: episode.source)


def _env_means(episodes: list[Episode]) -> dict[str, float]:
    """The mean reward, and for each of the env's own metrics, how many episodes report it and its mean over those."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[name].append(value)
    means: dict[str, float] = {}
    for name in sorted(values):
        means[name] = _mean_of_any_size(values[name])
        means[f"{name}/count"] = len(values[name])
    if sum(values["tool_calls"]) > 0 and values["tool_errors"]:
        means["tool_error_share"] = sum(values["tool_errors"]) / sum(values["tool_calls"])
    means["reward/count"] = len(episodes)
    means["reward"] = fmean(episode.reward for episode in episodes)
    return means


def _mean_of_any_size(values: list[float]) -> float:
    """The mean, even of values whose sum is too large for a float. Only rewards have a limit, not an env's metrics."""
    try:
        return fmean(values)
    except OverflowError:
        return mean(values)  # This one is slower, and sums exact fractions.


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that one of k samples passes, by the unbiased estimate of Chen et al., 2021 (arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summarise_evaluation(episodes: list[Episode], samples: int, pass_reward: float) -> dict[str, float]:
    summary = summarise(episodes)
    metrics = _scores(episodes, samples, pass_reward)
    rewards = [episode.reward for episode in episodes if episode.usable]
    if rewards:
        metrics["reward_min"] = min(rewards)
        metrics["unscored"] = 1 - len(rewards) / len(episodes)
    for name in ("turns", "sampled_tokens", "cut_turns", "failed", "skipped"):
        if f"episode/{name}" in summary:
            metrics[name] = summary[f"episode/{name}"]
    for name, value in summary.items():
        if name.startswith(("env/", "role/")):
            metrics[name] = value
    for env, env_episodes in _by_env(episodes).items():
        for name, value in _scores(env_episodes, samples, pass_reward).items():
            metrics[f"env/{env}/{name}"] = value
    for source, source_episodes in _by_source(episodes).items():
        for name, value in _scores(source_episodes, samples, pass_reward).items():
            metrics[f"data/{source}/{name}"] = value
    return {f"eval/{name}": value for name, value in metrics.items()}


def held_out_loss(policy: Any, sets: dict[str, list[Episode]]) -> dict[str, float]:
    """SFT's evaluation: the mean negative log-prob over the tokens of all sets, and of each where there are several."""
    losses = {f"eval/data/{name}/loss": -float(policy.logprobs(episodes).mean()) for name, episodes in sets.items()}
    token_counts = [sum(episode.sampled_tokens for episode in episodes) for episodes in sets.values()]
    return {"eval/loss": fmean(losses.values(), token_counts)} | (losses if len(sets) > 1 else {})


def _scores(episodes: list[Episode], samples: int, pass_reward: float) -> dict[str, float]:
    """The mean reward, its standard error and pass@k. Each task counts once, however many of its samples are usable."""
    groups = grouped(episode for episode in episodes if episode.usable).values()
    task_means = [fmean(episode.reward for episode in group) for group in groups]
    scores = {}
    if task_means:
        scores["reward"] = fmean(task_means)
        rewards = [episode.reward for episode in episodes if episode.usable]
        scores["reward_all"] = sum(rewards) / len(episodes)  # Here an episode that failed or was skipped earns 0.
    if len(task_means) > 1:  # over tasks, because the samples of one task are not independent
        scores["reward_stderr"] = stdev(task_means) / math.sqrt(len(task_means))
    # Every k goes over the same tasks: those that have all of their samples.
    passed_counts = [_count(one.reward >= pass_reward for one in group) for group in groups if len(group) == samples]
    if passed_counts:
        powers_of_two = {2**power for power in range(samples.bit_length())}
        for k in sorted(powers_of_two | {samples}):
            scores[f"pass@{k}"] = fmean(pass_at_k(samples, passed, k) for passed in passed_counts)
        scores["pass_tasks"] = len(passed_counts)
    return scores


_STEPS_TO_WARN = 3


class TieWatch:
    """Notices a run that learns nothing from its rewards, which otherwise looks like a success."""

    def __init__(self) -> None:
        self._steps_in_a_row = 0

    def note(self, metrics: dict[str, float]) -> None:
        """Take a step's metrics, and warn once for each stretch of steps in which every group is tied."""
        # An estimator that compares across groups or turns still learns from tied ones, unless all rewards are equal.
        has_no_signal = metrics.get("reward/no_advantage", 1) == 1 or metrics.get("reward/std") == 0
        if metrics.get("reward/tied_groups") != 1 or not has_no_signal:
            self._steps_in_a_row = 0
            return
        self._steps_in_a_row += 1
        if self._steps_in_a_row == _STEPS_TO_WARN:
            say(
                f"warning: in {_STEPS_TO_WARN} steps in a row, every group was tied, now at a mean reward of "
                f"{metrics['reward/mean']:g}, so the rewards give no gradient. Look at some episodes, in the run's "
                "episodes/ folder or with rollout.py. If all score low, check that the reward reads the replies as you "
                "expect, and that --max-turn-tokens does not cut them (episode/cut_turns). If all score high, the "
                "tasks are too easy. If the replies are all alike, raise --temperature."
            )


_LONG_PROMPT = 1024  # tokens


class CacheWatch:
    """Notices an engine whose cache is too small for its episodes, which otherwise is only slow."""

    def __init__(self) -> None:
        self._has_warned = False

    def metrics(self, episodes: list[Episode], prompt_tokens: int, cached_tokens: int) -> dict[str, float]:
        """The share of the episodes' prompt tokens that came from the engines' caches."""
        if not prompt_tokens:
            return {}
        reusable = 0  # the tokens of long prompts that the next turn went on from
        for episode in episodes:
            for turn, next_turn in pairwise(episode.turns):
                if turn.ids.prompt_length >= _LONG_PROMPT and not (next_turn.rewritten or turn.given):
                    reusable += turn.ids.prompt_length
        if cached_tokens < reusable / 2 and not self._has_warned:
            self._has_warned = True
            say(
                "warning: long episodes are being prefilled again at each turn, since the engine's cache does not keep "
                "them. Lower --max-running-episodes, or raise --gpu-memory-fraction (on a CPU, --cpu-kv-cache-gib).",
            )
        return {"tokens/cached_share": cached_tokens / prompt_tokens}
