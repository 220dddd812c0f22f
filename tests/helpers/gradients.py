"""The gradient that `update_policy` hands to the optimizer, beside one from plain passes.

As a script under torchrun, it compares them with the episodes spread over the ranks.
"""

import math
import sys
from pathlib import Path

import torch
from parts import model_config
from tiny import plain_logprobs, set_logprobs
from transformers import AutoModelForCausalLM

from episode import Episode, Turn
from update import Objective, Optimizer, update_policy
from verbatim.training.policy import Policy
from verbatim.training.token_batch import TokenBatch

ADVANTAGES = [1.0, -0.5, 0.0, 2.0]


def make_batch(plain):
    """Episodes of 1 and 100 tokens, one with no advantage, and one whose history is rewritten."""
    turns = [[Turn.of([5, 6], [7])], [Turn.of([5, 6], list(range(100, 200)))], [Turn.of([8], [9, 9])]]
    turns.append([Turn.of([10, 11], [12, 13, 14]), Turn.of([10, 11, 14, 15], [16, 17])])
    for turn in sum(turns, []):
        set_logprobs(turn, plain_logprobs(plain, turn).tolist())
    return TokenBatch([Episode(group, turns=own) for group, own in enumerate(turns)])


def assert_gradient_is_the_plain_one(folder, ranks, average, budget, **config):
    plain = AutoModelForCausalLM.from_pretrained(folder).to(ranks.device)
    batch = make_batch(plain)
    sums = [torch.cat([plain_logprobs(plain, turn) for turn in episode.turns]).sum() for episode in batch.episodes]
    divisors = {"token": [108] * 4, "episode": [4 * 1, 4 * 100, 4 * 2, 4 * 5], "constant": [4 * 128] * 4}[average]
    sum(-a * total / divisor for a, total, divisor in zip(ADVANTAGES, sums, divisors, strict=True)).backward()

    policy, found = Policy(model_config(folder, torch.float32, budget, **config), ranks), {}
    policy.optimizer.step = lambda: found.update({n: w.grad.full_tensor() for n, w in policy.model.named_parameters()})
    objective, advantages = Objective(average=average, max_episode_tokens=128), torch.tensor(ADVANTAGES)[batch.episode]
    metrics = update_policy(policy, batch, [batch.everything], advantages, objective, Optimizer(0.1, max_grad_norm=0))
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert math.isclose(metrics["policy/grad_norm"], torch.nn.utils.get_total_norm(expected.values()), rel_tol=1e-4)


def assert_a_nan_skips_the_step(folder, ranks):
    policy = Policy(model_config(folder, torch.float32), ranks)
    before = {name: tensor.clone() for name, tensor in policy.full_weights()}
    batch = make_batch(AutoModelForCausalLM.from_pretrained(folder))
    advantages = torch.tensor([1.0, 1, 1, math.nan])[batch.episode]  # it reaches one rank only
    metrics = update_policy(policy, batch, [batch.everything], advantages, Objective(), Optimizer(0.1))
    assert metrics["policy/skipped_updates"] == 1
    torch.testing.assert_close(dict(policy.full_weights()), before, atol=0, rtol=0)


if __name__ == "__main__":
    from verbatim.ranks import Ranks

    model, every_rank = Path(sys.argv[1]), Ranks()
    for mode in ("token", "episode", "constant"):
        for tokens in (1, 4096):  # 4 micro-batches over 3 ranks, so that two ranks need a filler; then 3 or fewer
            assert_gradient_is_the_plain_one(model, every_rank, mode, tokens)
    assert_a_nan_skips_the_step(model, every_rank)
    held = sum(
        weight.to_local().numel() for weight in Policy(model_config(model, torch.float32), every_rank).trained.values()
    )
    print(f"rank {every_rank.rank} agrees, and holds {held} weights")
