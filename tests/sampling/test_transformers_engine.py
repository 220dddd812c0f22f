"""The transformers engine, against a loop that runs one plain forward pass for each token."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from episode import Request
from verbatim.sampling.engine import EngineConfig
from verbatim.sampling.transformers_engine import TransformersEngine


def make_engine(folder, ranks, **config):
    return TransformersEngine(EngineConfig(folder, torch.float32, 2048, [], [], **config), ranks)


def sample(engine, requests):
    turns = engine.step(dict(enumerate(requests)))
    while engine.running:
        turns |= engine.step({})
    return [turns[number] for number in range(len(requests))]


def watch_passes(engine):
    shapes = []
    engine.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


@torch.no_grad()
def assert_draws_as_plain_passes(model, request, turn):
    generator = torch.Generator(model.device).manual_seed(request.seed)
    ids = list(request.prompt_ids)
    expected = []
    for _ in range(request.max_tokens):
        logprobs = model(torch.tensor([ids], device=model.device)).logits[0, -1].log_softmax(-1)
        ids.append(int(torch.multinomial(logprobs.exp(), 1, generator=generator)))
        expected.append(float(logprobs[ids[-1]]))
    assert turn.prompt_ids + turn.sampled_ids == ids
    assert turn.logprobs == pytest.approx(expected, abs=1e-4)


OTHERS = ["gemma3_text", "gemma2", "gpt2", "gpt_oss", "phimoe", "lfm2", "qwen3_5_text", "falcon_h1"]


@pytest.mark.parametrize("architecture", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_shared_prefixes_and_rows_that_leave_change_no_draw(architecture, tiny_model, ranks, monkeypatch):
    monkeypatch.setattr("verbatim.sampling.prefix_cache._SPARE_TOKENS", 1)
    engine = make_engine(tiny_model(architecture), ranks)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture), attn_implementation="eager")
    rng = random.Random(0)

    def ids(count):
        return rng.choices(range(20, 200), k=count)

    examples = ids(40)
    prompts = [examples + ids(3), examples + ids(25), examples, examples[:9], ids(1)] * 2
    for _ in range(3):
        requests = [Request(prompt, rng.randint(1, 4), rng.randrange(99)) for prompt in prompts]
        turns = sample(engine, requests)
        for request, turn in zip(requests, turns, strict=True):
            assert_draws_as_plain_passes(plain.to(ranks.device), request, turn)
        # Some go on from the reply, and the others drop a part of it.
        prompts = [
            turn.prompt_ids + turn.sampled_ids[rng.randint(0, 1) :] + ids(rng.choice([0, 2, 30])) for turn in turns
        ]


def test_no_token_is_computed_twice_within_a_group_or_between_turns(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks)
    passes = watch_passes(engine)
    examples = list(range(20, 120))
    requests = [Request([*examples, *[question] * 20], 3 - seed, seed) for question in (5, 6) for seed in (0, 1)]
    turns = sample(engine, requests)
    assert passes == [(1, 120), (1, 20), (4, 1), (2, 1)]

    passes.clear()
    sample(engine, [Request(turn.prompt_ids + turn.sampled_ids + [7] * 4, 1, 0) for turn in turns])
    assert passes == [(4, 1 + 4)]  # A reply's last id was never fed.
    assert engine.prompt_tokens - engine.cached_tokens == 120 + 20 + 4 * 5


@pytest.mark.parametrize("architecture", ["llama", pytest.param("gemma3_text", marks=pytest.mark.slow)])
def test_late_requests_join_a_running_batch(architecture, tiny_model, ranks):
    engine = make_engine(tiny_model(architecture), ranks)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).to(ranks.device)
    passes = watch_passes(engine)
    prompt = list(range(20, 60))
    requests = [Request(prompt, 6, 0), Request(prompt, 4, 1), Request([7] * 9, 2, 2), Request([8] * 9, 3, 3)]
    turns = {}
    for arriving in [[0], [], [1], [2], [3]]:
        turns |= engine.step({number: requests[number] for number in arriving})
    while engine.running:
        turns |= engine.step({})
    # The third request alone would not double the batch, so it waits for the fourth.
    assert passes == [(1, 40), (1, 1), (1, 1), (2, 1), (2, 1), (2, 9), (4, 1), (2, 1)]
    for number, request in enumerate(requests):
        assert_draws_as_plain_passes(plain, request, turns[number])

    passes.clear()
    sample(engine, [Request(prompt + turns[0].sampled_ids + [7], 1, 0)])
    assert passes == [(1, 2)]


def test_a_recurrent_model_computes_a_groups_prompt_once(tiny_model, ranks):
    engine = make_engine(tiny_model("lfm2"), ranks)
    passes = watch_passes(engine)
    sample(engine, [Request([5] * 30, 1 + seed, seed) for seed in range(3)])
    assert passes == [(1, 30), (2, 1), (1, 1)]


def test_no_cache_outlives_a_sync(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks)
    request = Request(list(range(20, 60)), 3, 0)
    sample(engine, [request])
    assert engine.count_cached_blocks() == 42
    changed = AutoModelForCausalLM.from_pretrained(tiny_model()).to(ranks.device)
    changed.model.layers[0].self_attn.v_proj.weight.data *= -1
    engine.load_weights(changed.state_dict().items(), version=1)
    assert engine.count_cached_blocks() == 0
    assert_draws_as_plain_passes(changed, request, *sample(engine, [request]))


def test_a_full_cache_starts_afresh(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks, cpu_kv_cache_gib=1e-6, gpu_memory_fraction=1e-9)
    for first in range(3):
        sample(engine, [Request([first] * 10, 1, 0)])
        assert engine.count_cached_blocks() == 10
