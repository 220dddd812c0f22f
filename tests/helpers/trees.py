"""Random turns, and the comparison of their tree with plain passes."""

import random
from itertools import accumulate

import torch
from parts import model_config
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM

from episode import Turn
from verbatim.training.policy import Policy

RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "lfm2", "lfm2_moe"]
ON_TREE = ["llama", "qwen3", "qwen3_moe", "gemma3_text", "gpt2", "granite", "phimoe", "gpt_oss", *RECURRENT]


def random_turns(seed):
    """Groups that fork at the first token, repeat an episode, append turns and rewrite history."""
    rng = random.Random(seed)

    def ids(low, high):
        return [rng.randrange(20, 24) for _ in range(rng.randint(low, high))]

    turns = []
    for first_id in (1, 2):
        prompt = [first_id, *ids(0, 9)]
        for first_sampled in (30, 31, 31):
            turn = Turn.of(prompt, [first_sampled, *ids(0, 6)])
            appended = Turn.of(prompt + turn.sampled_ids + ids(1, 4), ids(1, 6))
            rewritten = Turn.of(prompt + turn.sampled_ids[-1:] + ids(1, 4), ids(1, 6))
            turns += [turn, appended, rewritten]
    return [*turns, turns[0]]


def placed(turns):
    starts = [0, *accumulate(len(turn.sampled_ids) for turn in turns)]
    return list(zip(starts[:-1], turns, strict=True)), starts[-1]


def assert_matches_plain_passes(
    folder, ranks, seed, tolerance=1e-4, dtype=torch.float32, make_turns=random_turns, **config
):
    policy = Policy(model_config(folder, dtype, **config), ranks, temperature=0.7)
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(ranks.device)
    turns = make_turns(seed)
    placed_turns, count = placed(turns)
    advantages = torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(ranks.device)
    repeated = len(turns[0].sampled_ids)
    advantages[-repeated:] = -advantages[:repeated]  # equal episodes, opposite advantages

    scores = policy.score(placed_turns, count, lambda logprobs, _, tokens: (logprobs * advantages[tokens]).sum())
    expected = torch.cat([plain_logprobs(plain, turn, 0.7) for turn in turns])
    (expected * advantages).sum().backward()

    torch.testing.assert_close(scores.outputs, expected.detach().cpu(), atol=tolerance, rtol=0)
    for name, weight in plain.named_parameters():
        error = (policy.model.get_parameter(name).grad.full_tensor() - weight.grad).norm()
        assert error <= tolerance * max(1.0, weight.grad.norm()), name
    return policy, scores
