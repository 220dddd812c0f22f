"""Estimators, against cases worked on paper."""

import math

import pytest
import torch
from pytest import approx

from advantages import ESTIMATORS, Rollouts, lambda_returns, soft_length_penalty
from episode import Episode, Turn
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError


def rollouts(*episodes, observation=1, **options):
    """Each episode is (group, [(sampled tokens, reward) for each turn])."""
    batch = TokenBatch(
        [
            Episode(group, turns=[Turn.of([1] * observation, [2] * n, reward=r) for n, r in turns])
            for group, turns in episodes
        ]
    )
    return Rollouts(batch.rewards, batch.episode, batch.turn, batch.group, **options)


# Group 5 earns 1, 0 and 2: mean 1, sample deviation 1. Group 9 earns 4 and 0: mean 2, deviation √8.
ROOT_HALF = math.sqrt(0.5)
GROUPS = [(5, [(1, 0.5), (1, 0.5)]), (5, [(1, 0.0)]), (9, [(2, 4.0)]), (5, [(1, 2.0)]), (9, [(1, 0.0)])]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [0, 0, -1, ROOT_HALF, ROOT_HALF, 1, -ROOT_HALF]),
        ("dr_grpo", [0, 0, -1, 2, 2, 1, -2]),
        ("maxrl", [0, 0, -1, 2 / 2, 2 / 2, 1, -2 / 2]),
        ("rloo", [0, 0, 0 - 1.5, 4 - 0, 4 - 0, 2 - 0.5, 0 - 4]),
    ],
)
def test_group_baselines(name, expected):
    assert ESTIMATORS[name](rollouts(*GROUPS)).tolist() == approx(expected, abs=1e-5)


def standardised(values):
    mean = sum(values) / len(values)
    deviation = math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1))
    return [(value - mean) / deviation for value in values]


def test_reinforce_pp_discounts_by_token_and_standardises_over_the_step():
    found = ESTIMATORS["reinforce_pp"](rollouts((0, [(2, 1.0), (1, 4.0)]), (1, [(2, 2.0)]), gamma=0.5))
    assert found.tolist() == approx(standardised([1.5, 3, 4, 1, 2]), abs=1e-5)


def test_turn_grpo_credits_each_turn_with_its_reward_to_go():
    found = ESTIMATORS["turn_grpo"](rollouts((0, [(2, 1.0), (1, 4.0)]), (0, [(2, 2.0)]), (1, [(1, 9.0)]), gamma=0.5))
    assert found.tolist() == approx([0, 0, 1, -1, -1, 0], abs=1e-5)  # of returns 3, 4 and 2


@pytest.mark.parametrize("observation", [1, 5000])
def test_gae_runs_across_turns_over_sampled_tokens_only(observation):
    values = torch.tensor([0.5, 1.0, 2.0, 3.0], dtype=torch.float64)
    r = rollouts(
        (0, [(2, 1.0), (1, 4.0)]), (0, [(1, 2.0)]), observation=observation, values=values, gamma=0.5, gae_lambda=0.5
    )
    # Errors: 0 + 0.5 - 0.5 = 0, 1 + 1 - 1 = 1, 4 - 2 = 2, and 2 - 3 = -1. Summed with gamma * lambda = 0.25:
    raw = [0.375, 1.5, 2, -1]
    assert (lambda_returns(r) - values).tolist() == approx(raw)
    assert ESTIMATORS["gae"](r).tolist() == approx(standardised(raw), abs=1e-5)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "maxrl", "reinforce_pp", "turn_grpo"])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_tied_group_has_advantages_of_exactly_zero(name, size):
    assert ESTIMATORS[name](rollouts(*[(0, [(2, 0.2)])] * size)).tolist() == [0.0] * 2 * size


def test_the_length_penalty_ramps_over_the_last_part_of_the_limit():
    assert [soft_length_penalty(n, 100, 0.2) for n in (10, 80, 90, 100)] == approx([0, 0, -0.5, -1])
    assert soft_length_penalty(100, 100, 0) == 0


def test_maxrl_favours_a_rare_success_and_refuses_a_negative_reward():
    found = ESTIMATORS["maxrl"](
        rollouts(*[(0, [(1, reward)]) for reward in (1, 0, 0, 0)], (1, [(1, 0)]), (1, [(1, 0)]))
    )
    assert found.tolist() == approx([3, -1, -1, -1, 0, 0], abs=1e-4)
    with pytest.raises(UserError, match="earned -1"):
        ESTIMATORS["maxrl"](rollouts((0, [(1, -1.0)]), (0, [(1, 0.0)])))
