"""Ranks that share a micro-batch give the gradient of plain passes. Under torchrun, this file is their program."""

import sys
from pathlib import Path

import pytest
import runs
import torch
from gradients import assert_gradient_is_the_plain_one
from parts import model_config
from tiny import plain_logprobs
from transformers import AutoConfig, AutoModelForCausalLM

from episode import Turn
from verbatim.ranks import Ranks
from verbatim.training.policy import Critic, Policy
from verbatim.training.sequence_parallel import check_size
from verbatim.user_error import UserError

PROMPT = list(range(20, 31))
BRANCHING = [
    Turn.of(PROMPT, [5, 6, 7]),
    Turn.of(PROMPT, [5, 8, 9]),
    Turn.of([*PROMPT, 5, 8, 9, 40], [41, 42, 43]),
    Turn.of([3], [4, 5, 6]),
]


def gradient_of_squares(model):
    placed = [(3 * index, turn) for index, turn in enumerate(BRANCHING)]
    scores = model.score(placed, 12, lambda outputs, *_: (outputs - 1).square().sum())
    return scores, {name: weight.grad.full_tensor() for name, weight in model.trained.items()}


def assert_a_branching_tree_is_plain(folder, ranks, **config):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    expected = torch.cat([plain_logprobs(plain, turn) for turn in BRANCHING])
    (expected - 1).square().sum().backward()
    scores, found = gradient_of_squares(Policy(model_config(folder, torch.float32, **config), ranks))
    torch.testing.assert_close(scores.outputs, expected.detach(), atol=1e-4, rtol=0)
    wanted = {f"model.{name}": weight.grad for name, weight in plain.named_parameters()}
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)


def assert_a_critic_is_the_same(folder, ranks, size):
    gradients = []
    for sharing in (1, size):
        critic = Critic(model_config(folder, torch.float32, sequence_parallel=sharing), ranks)
        torch.nn.init.constant_(critic.root.value.weight, 0.1)  # At zero, the backbone would get no gradient.
        gradients.append(gradient_of_squares(critic)[1])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "sizes"), [(2, "2"), (4, "2,4")], ids=["2", "2x2 and 4"])
def test_shared_micro_batches_give_the_plain_gradient(tiny_model, ranks, sizes):
    """The models have two key heads, which four ranks must share. gpt-oss has sinks, a window and experts."""
    arguments = [sizes, tiny_model("qwen3"), tiny_model("gpt_oss")]
    path = f"{runs.ROOT}:{runs.ROOT / 'tests' / 'helpers'}"
    output = runs.run(arguments, ranks=ranks, script=__file__, PYTHONPATH=path)
    assert output.count("agrees") == ranks


@pytest.mark.parametrize(
    ("config", "size", "sizes"),
    [
        (AutoConfig.for_model("qwen2", num_attention_heads=12), 8, "1, 2, 4"),
        (AutoConfig.for_model("qwen2", num_attention_heads=12), 3, "1, 2, 4"),
        (AutoConfig.for_model("qwen3_next"), 2, "1"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_do(config, size, sizes):
    with pytest.raises(UserError, match=f"These sizes work: {sizes}.$"):
        check_size(size, config, rank_count=8)


if __name__ == "__main__":
    every_rank = Ranks()
    dense, with_sinks = map(Path, sys.argv[2:])
    for size in map(int, sys.argv[1].split(",")):
        # With a budget of 1, some micro-batches have fewer nodes than ranks.
        assert_gradient_is_the_plain_one(dense, every_rank, "token", 1, sequence_parallel=size)
        assert_a_branching_tree_is_plain(dense, every_rank, sequence_parallel=size, activation_checkpointing=True)
        assert_a_branching_tree_is_plain(with_sinks, every_rank, sequence_parallel=size)
        assert_a_critic_is_the_same(dense, every_rank, size)
    print(f"rank {every_rank.rank} agrees")
