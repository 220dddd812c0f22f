"""In bf16, LoRA holds its base once, and the engine follows an update that merging would round away."""

import json
from pathlib import Path

import pytest
import runs
import torch
from parts import ENGINES, model_config
from safetensors.torch import load_file

from episode import Request
from verbatim.ranks import Ranks
from verbatim.run.handover import Handover
from verbatim.sampling.engine import EngineConfig
from verbatim.training.policy import Policy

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
    output = runs.finish(runs.start([tmp_path, engine], script=__file__, PYTHONPATH=path))
    assert json.loads((tmp_path / "share.json").read_text()) == pytest.approx(1, abs=0.3), output


if __name__ == "__main__":
    import sys

    from safetensors.torch import save_file
    from tiny import save_model

    model = save_model(Path(sys.argv[1]) / "model")
    # Positive embeddings make the update add up over a layer's inputs, and so stand out from the rounding of outputs.
    weights = {name: value.sign() * value.abs().clamp(min=0.07) for name, value in runs.weights(model).items()}
    weights["model.embed_tokens.weight"].abs_()
    save_file({name: value.bfloat16() for name, value in weights.items()}, model / "model.safetensors")
    share = follow_an_update(model, sys.argv[2])
    print(share)
    (model.parent / "share.json").write_text(json.dumps(share))
