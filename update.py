"""The optimizer steps of one rollout.

`make_optimizer` chooses the optimizer. `update_policy` minimises `_policy_loss`, whose parts are in losses.py.

A tensor marked [tokens] has an entry for each sampled token of the batch. One marked [episodes] is a set of episodes,
as booleans. Indexing with `batch.episode` turns a value for each episode into a value for each token.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import losses
from advantages import sum_by
from losses import Tokens
from verbatim.training.check import check_contexts, check_logprob_gap
from verbatim.training.policy import Critic, Loss, Policy, Scores
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError

Metrics = dict[str, float]


@dataclass
class Objective:
    """The settings of the policy's loss and of the critic's."""

    loss: str = "clipped"  # a name in losses.LOSSES
    clip: losses.Clip = field(default_factory=losses.Clip)
    average: str = "token"  # a name in losses.AVERAGES
    max_episode_tokens: int = 1  # the constant of --loss-average constant
    correction: str = "truncate"  # a name in losses.CORRECTIONS
    correction_cap: float = 2.0
    kl_coef: float = 0.0  # for the KL in the loss; a KL in the reward is already part of the advantages
    kl_estimator: str = "k3"  # a name in losses.KL_ESTIMATORS
    entropy_coef: float = 0.0
    value_clip: float = 0.2
    max_logprob_gap: float = 0.15


@dataclass
class Optimizer:
    """The settings of one rollout's optimizer steps."""

    lr: float
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


def make_optimizer(weights: dict[str, Tensor]) -> torch.optim.Optimizer | list[torch.optim.Optimizer]:
    """The optimizer of a policy's or a critic's trained weights, which are sharded and come by name.

    Any torch optimizer will do, or a list of them. Each step sets every group's rate to --lr times the group's
    "lr_scale", or 1, and its weight decay to --weight-decay unless the group has named its own.
    """
    return torch.optim.AdamW(weights.values(), fused=True)


def update_policy(
    policy: Policy,
    batch: TokenBatch,
    mini_batches: list[Tensor],  # each [episodes]
    advantages: Tensor,  # [tokens]
    objective: Objective,
    optimizer: Optimizer,
    old: Scores | None = None,  # the policy's scores of all tokens, if the caller already has them
    reference: Tensor | None = None,  # [tokens], the reference model's log-probs
) -> Metrics:
    """Check the turns, and then take one optimizer step for each mini-batch. With none, only check them."""
    has_gradient = _episodes_with_gradient(batch, mini_batches, advantages, objective)  # [episodes]
    # The others get no forward pass. If there is nothing to learn, one group does, since each step checks the gap.
    to_score = has_gradient if has_gradient.any() else batch.group == 0  # [episodes]
    check_contexts(batch, policy.find_faults(batch.turns(~to_score)))  # The others are checked as they are scored.
    metrics: Metrics = {"tokens/computed": 0.0}
    history = defaultdict(list)  # each metric's value at each optimizer step

    def score(episodes: Tensor, loss: Loss | None = None) -> Scores:
        """A forward pass. With a `loss`, also a backward pass."""
        scores = policy.score(batch.turns(episodes), batch.size, loss)
        metrics["tokens/computed"] += scores.computed_tokens
        return scores

    # The old log-probs usually take a pass of their own. A single step needs none: the weights have not moved
    # when it makes its forward pass. In that case alone `old` stays None, and the gap is checked on that pass.
    corrects_episodes = objective.correction in losses.CORRECT_WHOLE_EPISODES
    if old is None and (len(mini_batches) != 1 or corrects_episodes):
        old = score(to_score)
    if old is not None:
        metrics |= check_logprob_gap(batch, to_score, old, objective.max_logprob_gap)
    episode_corrections = torch.ones(batch.size)  # [tokens]
    if corrects_episodes:
        assert old is not None
        episode_corrections = _corrections(objective, _episode_means(batch, old.outputs - batch.sampler_logprobs))
        metrics["policy/masked_tokens"] = float((episode_corrections[to_score[batch.episode]] == 0).float().mean())

    for index, mini_batch in enumerate(mini_batches):
        scored = to_score if old is None else to_score & mini_batch  # [episodes]

        # An episode may span micro-batches, so its ratio must be known before the pass that has the loss.
        episode_log_ratio = torch.zeros(batch.size)
        weights_have_moved = index > 0
        if weights_have_moved and not _ignores_episode_ratio(objective):
            assert old is not None
            episode_log_ratio = _episode_means(batch, score(scored).outputs - old.outputs)

        known = _known_of_tokens(batch, advantages, episode_log_ratio, old, reference)
        weights = token_weights(batch, mini_batch, objective) * episode_corrections
        to_device = partial(_as_floats_on, policy.ranks.device)
        loss = partial(_policy_loss, objective, known.map(to_device), to_device(weights))
        # A mini-batch that is all tied has a gradient of zero, and AdamW's momentum must still move on. AdamW skips
        # weights that have no gradient at all, so one episode from outside it, at weight 0, supplies the zeros.
        computed = scored if scored.any() else _first_of(to_score)
        scores = score(computed, loss)
        check_contexts(batch, scores.faults)
        if old is None:
            metrics |= check_logprob_gap(batch, scored, scores, objective.max_logprob_gap)

        grad_norm = policy.step(optimizer.lr, optimizer.weight_decay, optimizer.max_grad_norm)

        if math.isfinite(grad_norm):
            batch.gave_gradient |= has_gradient & (sum_by(weights, batch.episode) != 0)
        history["policy/grad_norm"].append(grad_norm)
        for name, value in _measure_drift(objective, known, scores.outputs, scored[batch.episode]).items():
            history[name].append(value)
        history["policy/loss"].append(scores.loss)
    return metrics | _summarise_steps(history, "policy", optimizer)


def _policy_loss(
    objective: Objective, known: Tokens, weights: Tensor, logprobs: Tensor, entropy: Tensor, places: Tensor
) -> Tensor:
    """The loss of one micro-batch. The last three are [its tokens], which lie at `places` in `known` and `weights`."""
    if len(places) == 0:
        return logprobs.sum()  # A filler only keeps this rank in step, and a loss need not cope with no tokens.
    t = known.map(lambda column: column[places])
    t.logprobs = logprobs
    t.entropy = entropy
    if t.old_logprobs is None:
        t.old_logprobs = logprobs.detach()

    correction = torch.ones_like(t.old_logprobs)
    if objective.correction not in losses.CORRECT_WHOLE_EPISODES and objective.loss not in losses.NEED_NO_CORRECTION:
        correction = _corrections(objective, t.old_logprobs - t.sampler_logprobs)

    token_losses = losses.LOSSES[objective.loss](t, objective.clip)
    if token_losses.shape != logprobs.shape:
        raise UserError(f"--loss {objective.loss} must give a loss for each token. --loss-average then averages them.")
    loss = correction * token_losses
    if objective.kl_coef:
        assert t.reference_logprobs is not None, "a KL in the loss needs the reference model's log-probs"
        loss = loss + objective.kl_coef * losses.KL_ESTIMATORS[objective.kl_estimator](logprobs - t.reference_logprobs)
    if objective.entropy_coef:
        loss = loss - objective.entropy_coef * entropy
    return (weights[places] * loss).sum()


def _corrections(objective: Objective, log_ratio: Tensor) -> Tensor:
    """The engine's numerics differ a little from the trainer's, so even fresh samples are slightly off-policy."""
    return losses.CORRECTIONS[objective.correction](losses.ratio_of(log_ratio), objective.correction_cap)


def _known_of_tokens(
    batch: TokenBatch, advantages: Tensor, episode_log_ratio: Tensor, old: Scores | None, reference: Tensor | None
) -> Tokens:
    """All of the batch's tokens, with None for what only the forward pass will give."""
    known: dict[str, Any] = {
        "logprobs": None,
        "old_logprobs": old.outputs if old else None,
        "advantages": advantages,
        "episode_log_ratio": episode_log_ratio,
        "sampler_logprobs": batch.sampler_logprobs,
        "reference_logprobs": reference,
    }
    return Tokens(**known)


def _as_floats_on(device: torch.device, column: Tensor) -> Tensor:
    return column.float().to(device)


def token_weights(batch: TokenBatch, chosen: Tensor, objective: Objective) -> Tensor:
    """[tokens]: each token's share of the loss of the mini-batch `chosen`. It is 0 for the other episodes."""
    average = losses.AVERAGES[objective.average]
    weights = torch.zeros(len(chosen))  # one for each episode
    weights[chosen] = average(batch.lengths[chosen].float(), objective.max_episode_tokens)
    return weights[batch.episode]


def _episodes_with_gradient(
    batch: TokenBatch, mini_batches: list[Tensor], advantages: Tensor, objective: Objective
) -> Tensor:
    """[episodes]: those whose loss has a gradient. The others still count in the loss's denominator."""
    in_loss = torch.zeros_like(batch.everything)
    for mini_batch in mini_batches:
        in_loss |= mini_batch
    if _is_zero_without_advantage(objective):
        return in_loss & (sum_by(advantages.abs(), batch.episode) != 0)
    return in_loss


def _is_zero_without_advantage(objective: Objective) -> bool:
    has_other_terms = objective.kl_coef or objective.entropy_coef
    if has_other_terms or losses.LOSSES[objective.loss] not in losses.ZERO_WITHOUT_ADVANTAGE:
        return False
    return not _trial_loss(objective, advantage=0.0, episode_log_ratio=0.1).any()


def _ignores_episode_ratio(objective: Objective) -> bool:
    if objective.loss in losses.NEED_EPISODE_RATIO or losses.LOSSES[objective.loss] not in losses.IGNORE_EPISODE_RATIO:
        return False
    at_zero = _trial_loss(objective, advantage=1.0, episode_log_ratio=0.0)
    return torch.equal(at_zero, _trial_loss(objective, advantage=1.0, episode_log_ratio=-1.0))


def _trial_loss(objective: Objective, advantage: float, episode_log_ratio: float) -> Tensor:
    """The loss of some made-up tokens. It shows whether a short cut still holds for a loss that has been edited."""
    logprobs = torch.linspace(-8, -0.01, 16)
    t = Tokens(
        logprobs=logprobs,
        old_logprobs=logprobs * 1.1,
        advantages=torch.full_like(logprobs, advantage),
        episode_log_ratio=torch.full_like(logprobs, episode_log_ratio),
        entropy=-logprobs,
        sampler_logprobs=logprobs * 1.2,
        reference_logprobs=logprobs * 0.8,
    )
    return losses.LOSSES[objective.loss](t, objective.clip)


def _first_of(episodes: Tensor) -> Tensor:
    """[episodes]: the set that holds only the first of `episodes`."""
    first = torch.zeros_like(episodes)
    first[episodes.nonzero()[0]] = True
    return first


def _episode_means(batch: TokenBatch, values: Tensor) -> Tensor:
    """[tokens]: for each token, the mean of `values` over its episode."""
    means = sum_by(values, batch.episode) / batch.lengths
    return means[batch.episode]


def _measure_drift(objective: Objective, known: Tokens, logprobs: Tensor, is_scored: Tensor) -> Metrics:
    """How far the policy is from the old one and from the reference. Both tensors are [tokens]."""
    if not is_scored.any():
        return {}
    if objective.loss in losses.NEED_EPISODE_RATIO:
        log_ratio = known.episode_log_ratio
    elif known.old_logprobs is None:
        log_ratio = torch.zeros_like(logprobs)
    else:
        log_ratio = logprobs - known.old_logprobs
    ratio = losses.ratio_of(log_ratio)
    is_clipped = (ratio < 1 - objective.clip.low) | (ratio > 1 + objective.clip.high)
    metrics = {"policy/clip_fraction": float(is_clipped[is_scored].float().mean())}
    if known.reference_logprobs is not None:
        kl = losses.KL_ESTIMATORS[objective.kl_estimator](logprobs - known.reference_logprobs)
        metrics["policy/kl"] = float(kl[is_scored].mean())
    return metrics


def update_critic(
    critic: Critic,
    batch: TokenBatch,
    mini_batches: list[Tensor],  # each [episodes]
    old_values: Tensor,  # [tokens], the critic's before any step
    returns: Tensor,  # [tokens], what it should have predicted
    objective: Objective,
    optimizer: Optimizer,
) -> Metrics:
    """Take one optimizer step for each mini-batch."""
    history = defaultdict(list)
    for mini_batch in mini_batches:
        columns = (token_weights(batch, mini_batch, objective), old_values, returns)
        loss = partial(_critic_loss, objective, *(_as_floats_on(critic.ranks.device, column) for column in columns))
        scores = critic.score(batch.turns(mini_batch), batch.size, loss)
        grad_norm = critic.step(optimizer.lr, optimizer.weight_decay, optimizer.max_grad_norm)
        if math.isfinite(grad_norm):
            batch.gave_gradient |= mini_batch
        history["critic/loss"].append(scores.loss)
        history["critic/grad_norm"].append(grad_norm)

    metrics = _summarise_steps(history, "critic", optimizer)
    metrics["critic/value"] = float(old_values.mean())
    variance = returns.var(correction=0)
    if variance != 0:
        unexplained = (returns - old_values).var(correction=0)
        metrics["critic/explained_variance"] = float(1 - unexplained / variance)
    return metrics


def _critic_loss(
    objective: Objective,
    weights: Tensor,
    old_values: Tensor,
    returns: Tensor,
    values: Tensor,
    _: Tensor,
    places: Tensor,
) -> Tensor:
    """The loss of one micro-batch, whose `values` lie at `places` in the three tensors before them."""
    loss = losses.clipped_value_loss(values, old_values[places], returns[places], objective.value_clip)
    return (weights[places] * loss).sum()


def _summarise_steps(history: dict[str, list[float]], model: str, optimizer: Optimizer) -> Metrics:
    """The mean of each metric over the optimizer steps, and how many steps were skipped."""
    metrics = {}
    for name, values in history.items():
        all_finite = all(math.isfinite(value) for value in values)
        metrics[name] = fmean(values) if all_finite else math.nan
    grad_norms = history.get(f"{model}/grad_norm", [])
    skipped = [norm for norm in grad_norms if not math.isfinite(norm)]
    metrics[f"{model}/skipped_updates"] = len(skipped)
    metrics[f"{model}/lr"] = optimizer.lr
    return metrics


def lr_factor(step: int, steps: int, warmup_steps: int, schedule: str) -> float:
    """What multiplies the learning rate. Steps count from 1, and a decay would reach 0 one step after the last."""
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - 1 - warmup_steps) / (steps - warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return factors[schedule]
