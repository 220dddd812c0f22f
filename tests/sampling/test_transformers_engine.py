"""The transformers engine, against a loop that runs one plain forward pass for each token."""

import random

import pytest
import torch
from second_device import HOST, second_device, side_of
from transformers import AutoModelForCausalLM

from episode import Request
from verbatim.ranks import Ranks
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
    monkeypatch.setattr("verbatim.sampling.prefix_cache.SPARE_TOKENS", 1)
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


def watch_cache(engine):
    """The rows of each decoding pass, and the bytes of their keys and values."""
    passes = []

    def note(model, arguments, inputs, output):
        if inputs["input_ids"].size(1) == 1:
            layers = [layer for layer in output.past_key_values.layers if hasattr(layer, "keys")]
            passes.append((len(inputs["input_ids"]), sum(2 * layer.keys.nbytes for layer in layers)))

    engine.model.register_forward_hook(note, with_kwargs=True)
    return passes


def test_a_batch_has_all_the_rows_that_its_cache_has_room_for(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks)
    passes = watch_cache(engine)
    sample(engine, [Request([5, 6, 7], 2, seed) for seed in range(200)])
    assert [rows for rows, _ in passes] == [200]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_replies_that_outgrow_the_cache_wait_and_draw_the_same(architecture, tiny_model, ranks, monkeypatch):
    monkeypatch.setattr("verbatim.sampling.transformers_engine._TOKENS_AHEAD", 2)
    monkeypatch.setattr("verbatim.sampling.transformers_engine.SPARE_TOKENS", 0)
    requests = [Request([20 + seed] * 3, 40, seed) for seed in range(6)]
    roomy = sample(make_engine(tiny_model(architecture), ranks), requests)
    room = 150_000 if architecture == "llama" else 400_000
    engine = make_engine(tiny_model(architecture), ranks, cpu_kv_cache_gib=room / 2**30)
    passes = watch_cache(engine)
    turns = engine.step(dict(enumerate(requests)))
    while not passes or passes[-1][0] == 6:
        turns |= engine.step({})
    assert not turns and len(engine.unfinished_turns()) == 6  # A pause loses no part of those that wait.
    while engine.running:
        turns |= engine.step({})
    assert max(size for _, size in passes) <= room
    for number, expected in enumerate(roomy):
        assert (turns[number].sampled_ids, turns[number].stamp) == (expected.sampled_ids, expected.stamp)
        assert turns[number].logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "granite"])
def test_a_start_that_all_rows_share_is_held_once(architecture, tiny_model, ranks):
    engine = make_engine(tiny_model(architecture), ranks)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture))
    passes = watch_cache(engine)
    requests = [Request([*range(20, 220), *[5 + seed] * seed], 2 + seed % 3, seed) for seed in range(5)]
    for request, turn in zip(requests, sample(engine, requests), strict=True):
        assert_draws_as_plain_passes(plain, request, turn)
    assert max(size for _, size in passes) < 50 * 1024  # A token has at most 1 KiB.


def test_each_row_of_a_batch_is_sampled_by_its_own_settings(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks)
    logits = AutoModelForCausalLM.from_pretrained(tiny_model())(torch.tensor([[5, 6]])).logits[0, -1].detach()
    top = logits.softmax(-1).topk(3)
    top_p = float(top.values[:2].sum() + top.values[2] / 2)
    requests = [Request([5, 6], 1, 0, temperature=0), Request([5, 6], 1, 1, temperature=0.5)]
    greedy, cool, *cut = sample(engine, requests + [Request([5, 6], 1, seed, top_p=top_p) for seed in range(40)])
    assert greedy.sampled_ids == [logits.argmax()]
    assert cool.logprobs == pytest.approx((2 * logits).log_softmax(-1)[cool.sampled_ids].tolist(), abs=1e-4)
    expected = dict(zip(top.indices.tolist(), (top.values / top.values.sum()).log().tolist(), strict=True))
    assert {turn.sampled_ids[0]: turn.logprobs[0] for turn in cut} == pytest.approx(expected, abs=1e-4)


def test_cudnns_attention_is_off_only_in_the_engines_passes(tiny_model, ranks):
    engine = make_engine(tiny_model(), ranks)
    allowed = []
    engine.model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    sample(engine, [Request([5, 6], 2, 0)])
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_sleep_drops_the_weights_and_copies_none_to_the_host(tiny_model):
    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    request = Request([5, 6, 7], 3, 0)
    with second_device():
        engine = make_engine(tiny_model(), Ranks())
        engine.sleep()
        assert {(side_of(weight), weight.untyped_storage().nbytes()) for weight in engine.model.parameters()} == {
            (HOST, 4)
        }
        engine.load_weights(plain.model.state_dict(prefix="model.").items(), version=1)
        assert engine.receipt.unloaded == []  # The head is still tied.
        (turn,) = sample(engine, [request])
    assert_draws_as_plain_passes(plain, request, turn)
