"""A loss for each sampled token, and its weight. To add a loss, write a function and list it in LOSSES."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
_DPPO_MAX_RATIO = 20.0
_NOT_GIVEN: Any = None


@dataclass
class Tokens:
    """The sampled tokens of one micro-batch. Only `logprobs` and `entropy` have a gradient."""

    logprobs: Tensor  # [tokens], under the weights as they are now
    old_logprobs: Tensor  # [tokens], the trainer's, under the weights that sampled them
    advantages: Tensor  # [tokens]
    episode_log_ratio: Tensor  # [tokens], the mean of logprobs - old_logprobs over each token's whole episode
    entropy: Tensor = _NOT_GIVEN  # [tokens], of the distribution that each token was drawn from, as it is now
    sampler_logprobs: Tensor = _NOT_GIVEN  # [tokens], as the engine recorded them
    reference_logprobs: Tensor = _NOT_GIVEN  # [tokens], the starting model's, if --kl-coef is set

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        """A copy with `change` applied to each tensor that is given."""
        return replace(self, **{name: change(column) for name, column in vars(self).items() if column is not None})


@dataclass
class Clip:
    """The ratio of new to old probability is clipped to the range from 1 - low to 1 + high."""

    low: float = 0.2
    high: float = 0.2
    dual: float = 0.0  # the largest ratio that counts where the advantage is negative; 0 turns this off


def ratio_of(log_ratio: Tensor) -> Tensor:
    """Bounded before exp: an infinite ratio gives a NaN gradient even where it is then clipped."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, clip: Clip) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip.low, 1 + clip.high) * advantages)


def clipped(t: Tokens, clip: Clip) -> Tensor:
    """Schulman et al., 2017 (arXiv:1707.06347), with the dual clip of Ye et al., 2019 (arXiv:1912.09729)."""
    loss = _surrogate(ratio_of(t.logprobs - t.old_logprobs), t.advantages, clip)
    if not clip.dual:
        return loss
    bounded = loss.minimum(-clip.dual * t.advantages)
    return torch.where(t.advantages < 0, bounded, loss)


def gspo(t: Tokens, clip: Clip) -> Tensor:
    """Zheng et al., 2025 (arXiv:2507.18071): one ratio for the episode. The paper's token form lets it be split."""
    # This has the value of the episode's log-ratio, and the gradient of the token's own log-prob.
    log_ratio = t.episode_log_ratio + t.logprobs - t.logprobs.detach()
    return _surrogate(ratio_of(log_ratio), t.advantages, clip)


def cispo(t: Tokens, clip: Clip) -> Tensor:
    """MiniMax, 2025 (arXiv:2506.13585): clip the weight, not the update, so that every token keeps a gradient."""
    weight = ratio_of(t.logprobs - t.old_logprobs).clamp(1 - clip.low, 1 + clip.high).detach()
    return -weight * t.advantages * t.logprobs


def dppo(t: Tokens, clip: Clip) -> Tensor:
    """Qi et al., 2026 (arXiv:2602.04879), in its binary form: `clip` bounds a probability's move, and not its ratio."""
    move = t.logprobs.exp() - t.sampler_logprobs.exp()
    has_moved_enough = torch.where(t.advantages > 0, move > clip.high, move < -clip.low)
    weight = ratio_of(t.logprobs - t.sampler_logprobs).clamp(max=_DPPO_MAX_RATIO).detach()
    return -weight.masked_fill(has_moved_enough, 0) * t.advantages * t.logprobs


LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo, "dppo": dppo}
NEED_NO_CORRECTION = {"dppo"}  # These go by the sampler's log-probs themselves.
NEED_EPISODE_RATIO = {"gspo"}  # For these, policy/clip_fraction is about the episode's ratio.
# Short cuts that a function may opt into. Each saves forward passes, and is tried on a few tokens before it is taken.
ZERO_WITHOUT_ADVANTAGE = [clipped, gspo, cispo, dppo]  # An episode with no advantage is then not computed.
IGNORE_EPISODE_RATIO = [clipped, cispo, dppo]  # `episode_log_ratio` is then left at 0.


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """As in the code of Schulman et al., 2017: no gain from moving further than `clip` from the old value."""
    near = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (near - returns).square())


# Estimates of KL(policy, reference) from logprobs - reference_logprobs. Schulman, 2020, "Approximating KL Divergence".
KL_ESTIMATORS = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": lambda log_ratio: ratio_of(-log_ratio) - 1 + log_ratio,
}

# Weights for the gap between trainer and sampler, from their ratio and a cap. Yao et al., 2025, "Your Efficient RL
# Framework Secretly Brings You Off-Policy RL Training"; for masking, Ling Team, 2025 (arXiv:2510.18855).
CORRECTIONS = {
    "truncate": lambda ratio, cap: ratio.clamp(max=cap),
    "mask": lambda ratio, cap: ratio.masked_fill((ratio < 1 / cap) | (ratio > cap), 0),
    "sequence": lambda ratio, cap: ((ratio >= 1 / cap) & (ratio <= cap)).to(ratio.dtype),
    "none": lambda ratio, cap: torch.ones_like(ratio),
}
CORRECT_WHOLE_EPISODES = {"sequence"}  # Each token's ratio is then the geometric mean of those of its episode.

# The weight of each episode's tokens, from the lengths of all episodes in the optimizer step. It is fixed before
# they are split over micro-batches and ranks, and so the split cannot change the gradient.
AVERAGES = {
    "token": lambda lengths, max_length: torch.ones_like(lengths) / lengths.sum(),
    "episode": lambda lengths, max_length: 1 / (lengths * len(lengths)),
    "constant": lambda lengths, max_length: torch.ones_like(lengths) / (max_length * len(lengths)),
}
