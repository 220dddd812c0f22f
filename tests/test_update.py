import math

import pytest
import torch
from gradients import assert_a_nan_skips_the_step, assert_gradient_is_the_plain_one, make_batch
from parts import model_config
from pytest import approx
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM

from update import Objective, Optimizer, lr_factor, update_policy
from verbatim.training.policy import Policy
from verbatim.user_error import UserError


@pytest.fixture
def plain(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model())


def make_policy(folder, ranks, dtype=torch.float32, budget=4096):
    return Policy(model_config(folder, dtype, budget), ranks)


def snapshot(policy):
    return {name: tensor.cpu().clone() for name, tensor in policy.full_weights()}


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("average", ["token", "episode", "constant"])
def test_the_gradient_does_not_depend_on_the_micro_batches(average, budget, tiny_model, ranks):
    assert_gradient_is_the_plain_one(tiny_model(), ranks, average, budget)


def test_a_gradient_that_is_not_finite_skips_the_step(tiny_model, ranks):
    assert_a_nan_skips_the_step(tiny_model(), ranks)


def test_a_small_update_is_not_rounded_away_in_bf16(tiny_model, ranks, plain):
    policy, batch = make_policy(tiny_model(), ranks, torch.bfloat16), make_batch(plain)
    before = snapshot(policy)
    update_policy(policy, batch, [batch.everything], torch.ones(batch.size), Objective(), Optimizer(1e-6))
    name = "model.layers.0.mlp.up_proj.weight"
    moved = (snapshot(policy)[name] - before[name])[(before[name].abs() - 0.02).abs() < 0.002].abs()
    assert moved.median() == pytest.approx(1e-6, rel=0.01)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_gap_over_the_limit_stops_before_any_update(steps, tiny_model, ranks, plain):
    policy, batch = make_policy(tiny_model(), ranks), make_batch(plain)
    batch.sampler_logprobs += 0.2
    before = snapshot(policy)
    with pytest.raises(UserError, match="(?s)by 0.2 on average.*Likely causes.*stale weights"):
        update_policy(policy, batch, [batch.everything] * steps, torch.ones(batch.size), Objective(), Optimizer(0.1))
    torch.testing.assert_close(snapshot(policy), before, atol=0, rtol=0)


def test_forward_passes_are_spent_only_where_needed(tiny_model, ranks, plain):
    policy, batch = make_policy(tiny_model(), ranks), make_batch(plain)

    def computed(advantages, steps):
        per_token = torch.tensor(advantages)[batch.episode]
        metrics = update_policy(policy, batch, [batch.everything] * steps, per_token, Objective(), Optimizer(0.0))
        assert metrics["policy/logprob_gap"] < 1e-4
        return metrics["tokens/computed"]

    assert computed([0.0, 1, 0, 0], 1) == 101  # no pass for old log-probs
    assert computed([0.0, 1, 0, 0], 2) == 3 * 101
    assert computed([0.0, 0, 0, 0], 1) == 2  # all tied, and the gap is still measured


def test_a_tied_mini_batch_has_a_zero_gradient_and_momentum_moves_on(tiny_model, ranks, plain):
    policy = make_policy(tiny_model(), ranks)
    policy.optimizer = torch.optim.SGD(policy.trained.values(), momentum=0.5)
    batch = make_batch(plain)
    advantages = torch.tensor([1.0, 0, 0, 0])[batch.episode]
    mini_batches = [batch.group == 0, batch.group == 2]
    update_policy(policy, batch, mini_batches, advantages, Objective(), Optimizer(1e-3, max_grad_norm=0))

    plain_logprobs(plain, batch.episodes[0].turns[0]).sum().backward()
    expected = {name: weight + 1.5e-3 * weight.grad for name, weight in plain.named_parameters()}
    torch.testing.assert_close(snapshot(policy), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("budget", [1, 4096])
def test_two_gspo_steps_equal_the_papers_sequence_form(budget, tiny_model, ranks, plain):
    """With a budget of 1, the rewritten episode's ratio spans two micro-batches."""
    policy, batch = make_policy(tiny_model(), ranks, budget=budget), make_batch(plain)
    advantages = torch.tensor([1.0, -0.5, 0.3, 2.0])
    policy.optimizer = torch.optim.SGD(policy.trained.values())
    objective = Objective(loss="gspo", average="episode")
    update_policy(
        policy, batch, [batch.everything] * 2, advantages[batch.episode], objective, Optimizer(1e-3, 0.1, 0.5)
    )

    def mean_logprobs():
        return torch.stack([torch.cat([plain_logprobs(plain, t) for t in e.turns]).mean() for e in batch.episodes])

    old, optimizer = mean_logprobs().detach(), torch.optim.SGD(plain.parameters(), 1e-3, weight_decay=0.1)
    for _ in range(2):
        ratio = (mean_logprobs() - old).exp()
        (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(snapshot(policy), dict(plain.named_parameters()), atol=1e-7, rtol=0)


ROOT_HALF = math.sqrt(0.5)


def test_learning_rate_schedules():
    def factors(schedule):
        return [lr_factor(step, 6, 2, schedule) for step in range(1, 7)]

    assert factors("constant") == [0.5, 1, 1, 1, 1, 1]
    assert factors("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors("cosine") == approx([0.5, 1, 1, (1 + ROOT_HALF) / 2, 0.5, (1 - ROOT_HALF) / 2])
