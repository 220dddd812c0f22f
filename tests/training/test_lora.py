"""LoRA holds its base once, reaches the engine in bf16, and refuses to teach what a frozen head cannot learn."""

import json
from pathlib import Path

import pytest
import runs
import torch
from parts import ENGINES, model_config
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer, save_model
from transformers import AutoModelForSequenceClassification

import train_sft
from episode import Request
from verbatim.ranks import Ranks
from verbatim.run.handover import Handover
from verbatim.sampling.engine import EngineConfig
from verbatim.training.policy import Policy
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow


def test_the_base_is_held_in_the_compute_dtype_and_the_adapters_in_fp32(tiny_model, ranks):
    policy = Policy(model_config(tiny_model(), torch.bfloat16), ranks, lora_rank=2)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in policy.root.parameters()}
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}


def test_an_export_has_the_precision_of_the_base_models_files(tiny_model, tmp_path):
    runs.train(tiny_model(), tmp_path, "--lora-rank", 2, "--lora-alpha", 2, "--dtype", "bfloat16", "--steps", 1)
    expected = runs.weights(tiny_model())
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    for name, b in adapter.items():
        if "lora_B" in name:
            assert b.any()
            weight = name.removeprefix("base_model.model.").replace(".lora_B", "")
            expected[weight] += b @ adapter[name.replace("lora_B", "lora_A")]
    torch.testing.assert_close(runs.weights(tmp_path / "model"), expected, atol=1e-7, rtol=0)
    assert json.loads((tmp_path / "model" / "config.json").read_text())["dtype"] == "float32"


def save_base_model(folder, architecture, eos):
    """Its chat tokens, and the rows past its tokenizer, were never trained: they differ only by a little noise."""
    tokenizer = make_tokenizer(eos=eos)
    save_model(folder, architecture, tokenizer=tokenizer)
    weights = runs.weights(folder)
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    first = tokenizer.convert_tokens_to_ids("<|im_start|>")
    head[first:] = head[first] + 1e-3 * torch.randn_like(head[first:])
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("architecture", ["llama", "qwen3"], ids=["tied", "untied"])
def test_supervised_lora_is_refused_if_it_could_not_teach_a_token_of_the_replies(architecture, tiny_model, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hello"}]
    data = runs.write_jsonl(tmp_path / "data.jsonl", [{"messages": messages}])
    base = save_base_model(tmp_path / "base", architecture, eos="</s>")
    flags = ["--data", data, "--eval-every", 0, "--prompts-per-step", 1, "--steps", 1]
    with pytest.raises(UserError, match=r"cannot teach this model to write <\|im_end\|>\..*--lora-rank 0"):
        runs.call(train_sft.main, [*flags, "--model", base, "--out", tmp_path / "refused", "--lora-rank", 2])
    assert runs.call(train_sft.main, [*flags, "--model", base, "--out", tmp_path / "whole"]) == 0
    trained = ["--model", tiny_model(architecture), "--out", tmp_path / "lora", "--lora-rank", 2]
    assert runs.call(train_sft.main, [*flags, *trained]) == 0


def test_rl_with_lora_is_refused_only_if_no_stop_token_was_ever_trained(tmp_path):
    options = ["--lora-rank", 2, "--steps", 1, "--max-turns", 1]
    with pytest.raises(UserError, match=r"cannot teach this model to write <\|im_end\|>"):
        runs.train(save_base_model(tmp_path / "never", "qwen3", eos="<|im_end|>"), tmp_path / "refused", *options)
    assert runs.train(save_base_model(tmp_path / "base", "qwen3", eos="</s>"), tmp_path / "run", *options)


def test_a_model_that_was_saved_without_its_head_is_refused_in_words(tmp_path):
    model = save_model(tmp_path / "model", "qwen3", AutoModelForSequenceClassification)
    with pytest.raises(UserError, match="lacks weights that the model needs: lm_head.weight"):
        runs.train(model, tmp_path / "run", "--lora-rank", 2)


def first_logprobs(engine):
    requests = {seed: Request([9 + seed, 20, 30, 40 + seed], 1, seed) for seed in range(128)}
    turns = engine.step(requests)
    while len(turns) < len(requests):
        turns |= engine.step({})
    engine.finish()
    return [turns[seed] for seed in requests]


def follow_an_update(folder, engine_name):
    """How much of the trainer's change in log-probs shows in the engine's."""
    ranks = Ranks()
    config = EngineConfig(folder, torch.bfloat16, 64, [0], [], cpu_kv_cache_gib=0.05, lora_rank=2)
    engine = ENGINES[engine_name](config, ranks)
    policy = Policy(model_config(folder, torch.bfloat16), ranks, lora_rank=2)
    exact = Policy(model_config(folder, torch.float32), ranks, lora_rank=2)
    handover = Handover(engine, policy, [policy], torch.bfloat16)
    handover.to_engine(0)
    before = first_logprobs(engine)

    # Every weight is over 1/16 in size, so merging would round all of this update away.
    for model in (policy, exact):
        for name, weight in model.trained.items():
            weight.data.to_local().fill_(0.002 if "lora_A" in name else 0.003)
    merged = dict(policy.full_weights(torch.bfloat16))
    assert all(merged[name].equal(base) for name, base in policy.full_weights(torch.bfloat16, merged=False))
    handover.to_trainer()
    handover.to_engine(1)
    pairs = [
        pair for pair in zip(before, first_logprobs(engine), strict=True) if pair[0].sampled_ids == pair[1].sampled_ids
    ]
    placed = list(enumerate(old for old, _ in pairs))
    wanted = exact.score(placed, len(pairs)).outputs - exact.score_without_adapters(placed, len(pairs)).outputs
    found = torch.tensor([new.logprobs[0] - old.logprobs[0] for old, new in pairs])
    return float(found @ wanted / (wanted @ wanted))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_engine_follows_an_update_that_merging_would_round_away(engine, tmp_path):
    pytest.importorskip(engine)
    path = f"{runs.ROOT}:{runs.ROOT / 'tests' / 'helpers'}"
    output = runs.run([tmp_path, engine], script=__file__, PYTHONPATH=path)
    assert json.loads((tmp_path / "share.json").read_text()) == pytest.approx(1, abs=0.3), output


if __name__ == "__main__":
    import sys

    model = save_model(Path(sys.argv[1]) / "model")
    # Positive embeddings make the update add up over a layer's inputs, and so stand out from the rounding of outputs.
    weights = {name: value.sign() * value.abs().clamp(min=0.07) for name, value in runs.weights(model).items()}
    weights["model.embed_tokens.weight"].abs_()
    save_file({name: value.bfloat16() for name, value in weights.items()}, model / "model.safetensors")
    share = follow_an_update(model, sys.argv[2])
    print(share)
    (model.parent / "share.json").write_text(json.dumps(share))
