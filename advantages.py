"""Rewards to an advantage for each sampled token. To add an estimator, write a function and list it in ESTIMATORS.

Tensors are flat over the sampled tokens of a step, episode after episode. Prompts and observations have no entry,
so their length cannot change a return. With roles, each role of an episode is an episode here, and each role of a group
is a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from episode import Episode, Turn
from verbatim.user_error import UserError

EPSILON = 1e-6


@dataclass
class Rollouts:
    """A step's sampled tokens, as an estimator gets them."""

    rewards: Tensor  # [tokens], with each turn's reward on its last token
    episode: Tensor  # [tokens], each token's episode
    turn: Tensor  # [tokens], each token's turn, counted over the whole step
    group: Tensor  # [episodes], each episode's group
    values: Tensor | None = None  # [tokens], the critic's, for the state before each token
    gamma: float = 1.0
    gae_lambda: float = 1.0
    episodes: Sequence[Episode] = ()  # the records, in the order that `episode` counts them
    turns: Sequence[Turn] = ()  # likewise for `turn`. Each has the env's notes in `info`.


def grpo(r: Rollouts) -> Tensor:
    """Shao et al., 2024 (arXiv:2402.03300): the episode's reward, standardised within its group."""
    episode_rewards = sum_by(r.rewards, r.episode)  # [episodes]
    return _standardised(episode_rewards, r.group)[r.episode]


def dr_grpo(r: Rollouts) -> Tensor:
    """Liu et al., 2025 (arXiv:2503.20783): not divided by the spread, which favours easy and hard tasks."""
    episode_rewards = sum_by(r.rewards, r.episode)  # [episodes]
    return _centred(episode_rewards, r.group)[r.episode]


def rloo(r: Rollouts) -> Tensor:
    """Ahmadian et al., 2024 (arXiv:2402.14740): the baseline is the mean of the group's other episodes."""
    group_size = r.group.bincount()[r.group][r.episode]  # [tokens]
    others = (group_size - 1).clamp(min=1)
    return dr_grpo(r) * group_size / others


def maxrl(r: Rollouts) -> Tensor:
    """arXiv:2602.02710: divided by the group's mean, so that a rare success counts for more."""
    episode_rewards = sum_by(r.rewards, r.episode)  # [episodes]
    if episode_rewards.min() < 0:
        raise UserError(
            f"--advantage maxrl is for rewards from 0 to 1, and an episode earned {episode_rewards.min():g}. "
            "A negative mean would turn it upside down. Shift the rewards, or choose another estimator."
        )
    means = sum_by(episode_rewards, r.group) / r.group.bincount()  # [groups]
    return (_centred(episode_rewards, r.group) / (means[r.group] + EPSILON))[r.episode]


def reinforce_pp(r: Rollouts) -> Tensor:
    """Hu, 2025 (arXiv:2501.03262): each token's discounted return, standardised over the whole step."""
    return _whitened(_discounted(r.rewards, r.episode, r.gamma))


def turn_grpo(r: Rollouts) -> Tensor:
    """Baronio et al., 2025 (arXiv:2507.11948): each turn's reward to go, standardised over its group's turns.

    Here gamma discounts by the turn, not by the token.
    """
    returns, group = _turn_returns(r)
    return _standardised(returns, group)[r.turn]


def gae(r: Rollouts) -> Tensor:
    """Schulman et al., 2015 (arXiv:1506.02438), standardised over the whole step as PPO usually has it."""
    assert r.values is not None
    return _whitened(lambda_returns(r) - r.values)


def _none(r: Rollouts) -> Tensor:
    """The rewards are ignored, so that only a teacher is learned from."""
    return torch.zeros_like(r.rewards)


def lambda_returns(r: Rollouts) -> Tensor:
    """What the critic learns to predict. The value after an episode's last token is 0."""
    assert r.values is not None
    next_values = r.values.roll(-1)  # [tokens]
    last_tokens = r.episode.bincount().cumsum(0) - 1  # [episodes]
    next_values[last_tokens] = 0
    errors = r.rewards + r.gamma * next_values - r.values
    return r.values + _discounted(errors, r.episode, r.gamma * r.gae_lambda)


ESTIMATORS = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "maxrl": maxrl,
    "reinforce_pp": reinforce_pp,
    "turn_grpo": turn_grpo,
    "gae": gae,
    "none": _none,
}
NEED_GROUPS = {"grpo", "dr_grpo", "rloo", "maxrl", "turn_grpo"}  # --group-size 1 is refused for these.
NEED_CRITIC = {"gae"}  # These get `values`.
IGNORE_GAMMA = {"grpo", "dr_grpo", "rloo", "maxrl", "none"}  # --gamma is refused for these.
# These functions never divide by a spread that a penalty alone could make, so a KL can simply join their rewards.
TAKE_PENALTIES_AS_REWARDS = [dr_grpo, rloo]


def estimate(name: str, r: Rollouts) -> Tensor:
    """[tokens]: the advantages of estimator `name`."""
    advantages = ESTIMATORS[name](r)
    if advantages.shape != r.rewards.shape:
        raise UserError(
            f"--advantage {name} gave shape {list(advantages.shape)} for {len(r.rewards)} tokens. Index a value for "
            "each episode with r.episode, and one for each turn with r.turn."
        )
    return advantages


def with_penalties(name: str, r: Rollouts, penalties: Tensor) -> Tensor:
    """The advantages of estimator `name`, when each token's reward also gets one of `penalties`, which is [tokens].

    Where the task's rewards are tied, dividing by the spread would blow any penalty up to full size, whatever its
    coefficient. So a penalty is never divided by a spread that it alone could make.
    """
    estimator = ESTIMATORS[name]
    penalties_alone = replace(r, rewards=penalties.double())
    # reinforce_pp divides by the spread of the whole step, and a critic's errors make a spread of their own.
    has_own_spread = name in NEED_CRITIC or (estimator is reinforce_pp and bool(reinforce_pp(r).any()))
    if has_own_spread or estimator in TAKE_PENALTIES_AS_REWARDS:
        return estimate(name, replace(r, rewards=r.rewards + penalties))
    if estimator is _none:
        return penalties_alone.rewards
    if estimator is turn_grpo:
        returns, group = _turn_returns(penalties_alone)
        return turn_grpo(r) + _centred(returns, group)[r.turn]
    if estimator is reinforce_pp or r.group.bincount().max() == 1:  # There is no group to give a baseline.
        returns = _discounted(penalties_alone.rewards, r.episode, r.gamma)
        return estimate(name, r) + (returns - returns.mean())
    return estimate(name, r) + dr_grpo(penalties_alone)


def soft_length_penalty(tokens: int, limit: int, fraction: float) -> float:
    """Yu et al., 2025 (arXiv:2503.14476): from 0 down to -1 over the last `fraction` of the limit."""
    if not fraction:
        return 0.0
    share_used = 1 - (limit - tokens) / (limit * fraction)
    return -min(1.0, max(0.0, share_used))


def sum_by(values: Tensor, index: Tensor) -> Tensor:
    """Entry i is the sum of the values whose index is i."""
    return values.new_zeros(int(index.max()) + 1).index_add(0, index, values)


def _turn_returns(r: Rollouts) -> tuple[Tensor, Tensor]:
    """Each turn's reward to go, and its group. Both are [turns]."""
    turn_rewards = sum_by(r.rewards, r.turn)
    episode_of_turn = r.episode.new_zeros(len(turn_rewards)).scatter(0, r.turn, r.episode)
    return _discounted(turn_rewards, episode_of_turn, r.gamma), r.group[episode_of_turn]


def _centred(values: Tensor, group: Tensor) -> Tensor:
    # Taking off the group's largest first makes a tied group exactly 0, where a rounded mean would not.
    largest = values.new_zeros(int(group.max()) + 1)  # [groups]
    largest.scatter_reduce_(0, group, values, "amax", include_self=False)
    values = values - largest[group]
    means = sum_by(values, group) / group.bincount()  # [groups]
    return values - means[group]


def _standardised(values: Tensor, group: Tensor) -> Tensor:
    centred = _centred(values, group)
    variance = sum_by(centred.square(), group) / (group.bincount() - 1).clamp(min=1)  # [groups]
    return centred / (variance.sqrt()[group] + EPSILON)


def _whitened(values: Tensor) -> Tensor:
    one_group = torch.zeros(len(values), dtype=torch.long)
    return _standardised(values, one_group)


def _discounted(values: Tensor, episode: Tensor, factor: float) -> Tensor:
    """Each entry plus `factor` times the result for the next one of its episode, for all episodes at once."""
    totals = values.clone()
    lengths = episode.bincount()  # [episodes]
    last = lengths.cumsum(0) - 1  # [episodes]
    for distance in range(1, int(lengths.max())):
        index = last[lengths > distance] - distance
        totals[index] += factor * totals[index + 1]
    return totals
