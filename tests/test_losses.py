"""Losses, against cases worked on paper and against trl."""

import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import losses
from episode import Episode, Turn
from losses import Clip, Tokens
from update import Objective, _policy_loss, token_weights
from verbatim.training.token_batch import TokenBatch


def loss_and_gradient(name, ratios, advantages, clip, episode_ratio=1.0):
    logprobs = (torch.tensor(ratios).log() - 1).requires_grad_()
    old, episode = torch.full_like(logprobs, -1), torch.full_like(logprobs, math.log(episode_ratio))
    loss = losses.LOSSES[name](Tokens(logprobs, old, torch.tensor(advantages), episode), clip)
    return loss.tolist(), torch.autograd.grad(loss.sum(), logprobs)[0].tolist()


def test_the_clipped_loss_has_separate_bounds_and_a_dual_clip():
    case = [1.0, 1.25, 1.5, 0.5, 0.5, 2.0, 5.0], [2.0, 1, 1, 1, -1, -1, -1]
    loss, gradient = loss_and_gradient("clipped", *case, Clip(0.2, 0.3, dual=3))
    assert loss == approx([-2, -1.25, -1.3, -0.5, 0.8, 2, 3])
    assert gradient == approx([-2, -1.25, 0, -0.5, 0, 2, 0])
    assert loss_and_gradient("clipped", *case, Clip(0.2, 0.3))[0][-1] == approx(5)


def test_gspo_clips_all_tokens_by_the_episodes_ratio():
    assert loss_and_gradient("gspo", [9.0, 0.1], [1.0, -1], Clip(), 1.1) == (approx([-1.1, 1.1]), approx([-1.1, 1.1]))
    assert loss_and_gradient("gspo", [1.0, 1.0], [1.0, -1], Clip(), 1.5) == (approx([-1.2, 1.5]), approx([0, 1.5]))


def test_cispo_keeps_a_gradient_for_clipped_tokens():
    assert loss_and_gradient("cispo", [0.5, 9.0], [2.0, 1], Clip(1, 4))[1] == approx([-1, -5])


def test_dppo_leaves_out_a_token_whose_probability_has_moved_far_the_way_that_its_advantage_favours():
    now = torch.tensor([0.5, 0.5, 0.1, 0.1, 0.1, 0.3]).log().requires_grad_()
    sampled_at = torch.tensor([0.25, 0.25, 0.4, 0.4, 0.001, 0.2]).log()
    tokens = Tokens(now, now.detach(), torch.tensor([1.0, -1, 1, -1, 1, 2]), now * 0, sampler_logprobs=sampled_at)
    (gradient,) = torch.autograd.grad(losses.dppo(tokens, Clip()).sum(), now)
    assert gradient.tolist() == approx([0, 2, -0.25, 0, -20, -3])


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    values, old, returns = torch.tensor([[0.1, 1.0, -1.0], [0, 0, 0], [1, 1, 1]])
    assert losses.clipped_value_loss(values, old, returns, 0.2).tolist() == approx([0.405, 0.32, 2])


def test_kl_estimators_and_corrections():
    log_two = math.log(2)
    found = {name: float(estimate(torch.tensor(log_two))) for name, estimate in losses.KL_ESTIMATORS.items()}
    assert found == approx({"k1": log_two, "k2": log_two**2 / 2, "k3": 0.5 - 1 + log_two})
    weights = {name: weigh(torch.tensor([0.25, 1.5, 3]), 2).tolist() for name, weigh in losses.CORRECTIONS.items()}
    assert weights == {"truncate": [0.25, 1.5, 2], "mask": [0, 1.5, 0], "sequence": [0, 1, 0], "none": [1, 1, 1]}


def test_averaging_modes():
    weights = {name: weigh(torch.tensor([1.0, 3]), 10).tolist() for name, weigh in losses.AVERAGES.items()}
    assert weights == {"token": [0.25, 0.25], "episode": approx([1 / 2, 1 / 6]), "constant": approx([0.05, 0.05])}


def token_loss(objective, weights, advantages, episode_log_ratio, sampler, reference, old=None):
    known = losses.Tokens(
        None, old, advantages, episode_log_ratio, sampler_logprobs=sampler, reference_logprobs=reference
    )
    return partial(_policy_loss, objective, known, weights)


def test_the_terms_of_the_token_loss_add_up():
    columns = dict(weights=0.5, advantages=2.0, episode_log_ratio=0.0, sampler=-1 - math.log(1.5), reference=-3.0)
    objective = Objective(kl_coef=0.1, kl_estimator="k2", entropy_coef=0.01)
    loss = token_loss(objective, **{name: torch.tensor([value]) for name, value in columns.items()})
    assert float(loss(torch.tensor([-1.0]), torch.tensor([3.0]), torch.tensor([0]))) == approx(0.5 * (-3 + 0.2 - 0.03))


@pytest.mark.parametrize("name", losses.LOSSES)
@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_a_log_ratio_of_100_stays_finite(name, log_ratio):
    logprobs = torch.full((2,), -101.0, requires_grad=True)
    old = logprobs.detach() - log_ratio
    columns = dict(
        weights=torch.ones(2), advantages=torch.tensor([1.0, -1]), episode_log_ratio=torch.full((2,), log_ratio)
    )
    columns |= dict(old=old, sampler=old - log_ratio, reference=old)
    loss = token_loss(Objective(loss=name, kl_coef=0.1), **columns)(logprobs, logprobs, torch.arange(2))
    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()


class Anything(SimpleNamespace):
    """A trainer with every option that the test does not name turned off."""

    def __getattr__(self, name):
        return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trl_options", "objective"),
    [
        (dict(loss_type="grpo", beta=0.04), Objective(average="episode", kl_coef=0.04)),
        (dict(loss_type="dr_grpo"), Objective(average="constant", max_episode_tokens=6)),
        (dict(loss_type="dapo", epsilon_high=0.28), Objective(clip=Clip(0.2, 0.28))),
        (dict(loss_type="cispo", epsilon_high=1.3), Objective(loss="cispo", clip=Clip(1, 0.3))),
        (dict(loss_type="grpo", importance_sampling_level="sequence"), Objective(loss="gspo", average="episode")),
    ],
    ids=["grpo", "dr_grpo", "dapo", "cispo", "gspo"],
)
def test_losses_and_gradients_agree_with_trl(trl_options, objective):
    from trl import GRPOTrainer

    torch.manual_seed(0)
    lengths, advantages = torch.tensor([6, 1, 4, 3]), torch.tensor([1.0, -0.5, 0.3, -2])
    mask = torch.arange(6) < lengths[:, None]
    logprobs = (-2 - torch.rand(4, 6)).requires_grad_()
    old, reference = (logprobs.detach() + 0.4 * torch.randn(4, 6) for _ in range(2))
    settings = dict(
        epsilon_low=0.2, epsilon_high=0.2, beta=0.0, importance_sampling_level="token", top_entropy_quantile=1.0
    )
    trainer = Anything(
        **settings | trl_options,
        args=Anything(steps_per_generation=1),
        model=Anything(training=True),
        accelerator=Anything(num_processes=1, gather=lambda x: x, reduce=lambda x, *args, **kwargs: x),
        current_gradient_accumulation_steps=1,
        max_completion_length=6,
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *args, **kwargs: (logprobs, torch.zeros(4, 6), None),
    )
    inputs = dict(
        prompt_ids=mask, prompt_mask=mask, completion_ids=mask, completion_mask=mask.long(), advantages=advantages
    )
    inputs |= dict(old_per_token_logps=old, ref_per_token_logps=reference, num_items_in_batch=lengths.sum())
    expected = GRPOTrainer._compute_loss(trainer, None, inputs)

    batch = TokenBatch([Episode(0, turns=[Turn.of([1], [2] * length)]) for length in lengths])
    columns = dict(weights=token_weights(batch, batch.everything, objective), advantages=advantages[batch.episode])
    columns |= dict(episode_log_ratio=(((logprobs.detach() - old) * mask).sum(1) / lengths)[batch.episode])
    columns |= dict(old=old[mask], sampler=old[mask], reference=reference[mask])
    found = token_loss(objective, **columns)(logprobs[mask], None, torch.arange(batch.size))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs)[0] for loss in (found, expected)))
