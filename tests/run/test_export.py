"""An export loads, by the usual call, as the model that was trained, and lacks nothing that its source had."""

import functools
import json
import shutil
import sys
import weakref
from pathlib import Path

import multimodal
import pytest
import runs
import torch
import vision_models
from parts import model_config
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import save_file
from second_device import ACCELERATOR, second_device, side_of
from tiny import ARCHITECTURES, make_tokenizer, plain_logprobs, save_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from trees import placed, random_turns

import checkpoint
from chat_template import ChatTemplate
from verbatim.ranks import Ranks
from verbatim.run import export as exporting
from verbatim.run import training
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.training.policy import Critic, Policy
from verbatim.user_error import UserError

TURNS = random_turns(0)[:3]
EMBEDDING = "model.embed_tokens.weight"
# Qwen3-Next keeps its head for speculative decoding under the first name, and GLM-4.5 as one more layer.
DRAFT_HEAD = {
    "mtp.fc.weight": torch.ones(2, 4, dtype=torch.bfloat16),
    "model.layers.2.eh_proj.weight": torch.ones(2, 4),
}


def rewrite(folder, change):
    save_file(change(runs.weights(folder)), folder / "model.safetensors", {"format": "pt"})
    return folder


def tied_llama(change):
    return lambda folder: rewrite(save_model(folder), change)


def without_prefix(folder):
    """GPT-2 is published without the name of its backbone."""
    save_model(folder, "gpt2")
    return rewrite(folder, lambda old: {name.removeprefix("transformer."): old[name] for name in old})


def fused_experts(folder):
    AutoModelForCausalLM.from_pretrained(save_model(folder, "qwen3_moe")).save_pretrained(
        folder, save_original_format=False
    )
    return folder


def own_head_beside_a_tower(folder):
    multimodal.save_multimodal(folder, "gemma3")
    return rewrite(folder, lambda old: old | {"language_model.lm_head.weight": 0.1 * torch.randn(384, 64)})


TEXT_SOURCES = {name: functools.partial(save_model, architecture=name) for name in ARCHITECTURES} | {
    "own_head_under_tied_config": tied_llama(lambda old: old | {"lm_head.weight": old[EMBEDDING].flip(0)}),
    "head_stored_twice": tied_llama(lambda old: old | {"lm_head.weight": old[EMBEDDING].clone()}),
    "only_the_head_stored": tied_llama(lambda old: {"lm_head.weight": old.pop(EMBEDDING), **old}),
    "without_prefix": without_prefix,
    "fused_experts": fused_experts,
}
SOURCES_WITH_TOWER = {
    "mistral3": functools.partial(multimodal.save_multimodal, family="mistral3"),
    "own_head_beside_a_tower": own_head_beside_a_tower,
    **{name: functools.partial(vision_models.save_vision_model, family=name) for name in vision_models.FAMILIES},
}
SOURCES = TEXT_SOURCES | SOURCES_WITH_TOWER


@functools.cache
def template():
    return ChatTemplate(make_tokenizer())


def export(folder, policy, dtype="float32"):
    exporting.export(folder, policy, template(), "base", folder.parent, dtype)
    return folder


def take_step(policy, lr):
    """Returns the trainer's log-probs after it."""
    policy.score(*placed(TURNS), lambda logprobs, *_: -logprobs.sum())
    policy.step(lr)
    return policy.score(*placed(TURNS)).outputs


def logprobs(model):
    with torch.no_grad():
        return torch.cat([plain_logprobs(model, turn) for turn in TURNS])


def shapes(folder):
    return {name: tensor.shape for name, tensor in runs.weights(folder).items()}


def load_adapter(folder):
    """By the class of peft that the adapter's own config calls for."""
    task = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    loader = {"CAUSAL_LM": AutoPeftModelForCausalLM, None: AutoPeftModel}[task]
    return loader.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_an_export_is_its_source_at_a_rate_of_0_and_the_trainers_model_after_a_step(name, ranks, tmp_path):
    source = rewrite(SOURCES[name](tmp_path / "source"), lambda old: old | DRAFT_HEAD)
    auto_class = AutoModelForCausalLM if name in TEXT_SOURCES else AutoModelForImageTextToText
    load = functools.partial(auto_class.from_pretrained, attn_implementation="eager")
    assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    of_source = logprobs(load(source))

    for lora_rank in (0, 2):
        policy = Policy(model_config(source, torch.float32), ranks, lora_rank=lora_rank)
        assert_close(take_step(policy, lr=0), of_source)
        unchanged = export(tmp_path / f"unchanged-{lora_rank}", policy)
        runs.assert_same_weights(unchanged, source)
        assert logprobs(load(unchanged)).equal(of_source)

        of_trainer = take_step(policy, lr=3e-3)
        assert (of_trainer - of_source).abs().mean() > 0.05
        trained = export(tmp_path / f"trained-{lora_rank}", policy)
        assert shapes(trained) == shapes(source)
        assert {file.name for file in source.iterdir()} <= {file.name for file in trained.iterdir()}
        assert_close(logprobs(load(trained)), of_trainer)
        if lora_rank:
            assert_close(logprobs(load_adapter(exporting.adapter_folder(trained))), of_trainer)


@pytest.mark.slow
def test_a_head_of_its_own_under_a_tied_config_is_sampled_trained_and_exported(tmp_path):
    source = SOURCES["own_head_under_tied_config"](tmp_path / "source")
    rows = runs.train(source, tmp_path / "run")
    assert max(row["policy/logprob_gap"] for row in rows) < 1e-4
    turn = runs.episodes(tmp_path / "run", 1)[0].turns[0]
    plain = AutoModelForCausalLM.from_pretrained(source)
    assert plain_logprobs(plain, turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)
    assert json.loads((tmp_path / "run" / "model" / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.slow
def test_an_adapter_loads_from_any_folder_and_never_quietly_as_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    multimodal.save_multimodal(tmp_path / "source", "qwen3_5")
    runs.train("source", tmp_path / "run", "--lora-rank", 2, "--steps", 1)
    adapter = tmp_path / "run" / "adapter"
    monkeypatch.chdir(adapter)
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "run" / "model")
    for loader in (AutoPeftModel, AutoPeftModelForCausalLM, AutoModelForImageTextToText):
        torch.testing.assert_close(logprobs(loader.from_pretrained(adapter)), logprobs(merged), atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(adapter).chat_template
    with pytest.raises(ValueError, match="not found in the base model"):
        AutoModelForCausalLM.from_pretrained(adapter)  # It loads the text part alone.
    with pytest.raises(UserError, match="is a LoRA adapter.*pass the model/ beside it"):
        runs.train(adapter, tmp_path / "next")


@pytest.mark.slow
def test_two_ranks_load_and_export_the_tensors_of_the_source(tmp_path):
    names = ["olmo_hybrid", "qwen3_moe", "own_head_under_tied_config", "head_stored_twice"]
    sources = [SOURCES[name](tmp_path / name) for name in names]
    path = f"{runs.ROOT}:{runs.ROOT / 'tests' / 'helpers'}"
    runs.run(sources, ranks=2, script=__file__, PYTHONPATH=path)
    for source in sources:
        for lora_rank in (0, 2):
            runs.assert_same_weights(source.with_suffix(f".{lora_rank}"), source)


def export_unchanged(source, ranks):
    config = model_config(source, torch.float32)
    for lora_rank in (2, 0):
        policy = Policy(config, ranks, lora_rank=lora_rank)
        take_step(policy, lr=0)
        export(source.with_suffix(f".{lora_rank}"), policy)
    for name, weight in Critic(config, ranks).model.named_parameters():
        assert weight.full_tensor().equal(policy.model.base_model.get_parameter(name).full_tensor()), name


def test_a_source_in_several_files_is_exported_in_several(tiny_model, ranks, tmp_path, monkeypatch):
    plain = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_moe"))
    plain.save_pretrained(tmp_path / "source", max_shard_size=2**16)
    monkeypatch.setattr(exporting, "SHARD_BYTES", 2**17)
    folder = export(tmp_path / "model", Policy(model_config(tmp_path / "source", torch.float32), ranks))
    assert len(list(folder.glob("*.safetensors"))) > 2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), plain.state_dict())


# ---- Precision ----


@pytest.mark.slow
def test_the_default_keeps_a_small_update_and_the_flag_halves_the_size(tiny_model, tmp_path):
    precise = "model.norm.weight"  # As Qwen3.5 does with some weights, the source holds this one in fp32.
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    rewrite(
        source, lambda old: {name: tensor if name == precise else tensor.bfloat16() for name, tensor in old.items()}
    )
    run = tmp_path / "run"
    options = ["--lr", 1e-6, "--steps", 1]
    runs.train(source, run, *options)
    exact = runs.weights(run / "model")
    update = exact[EMBEDDING] - runs.weights(source)[EMBEDDING]
    assert update.abs().median() == pytest.approx(1e-6, rel=0.05)

    runs.train(source, run, *options, "--export-dtype", "bfloat16")  # A finished run only exports again.
    step = run / "checkpoints" / "step-000001"
    runs.call(checkpoint.main, [step, tmp_path / "as_the_run"])
    runs.call(checkpoint.main, [step, tmp_path / "half", "--export-dtype", "float16"])
    for folder, dtype in [
        (run / "model", "bfloat16"),
        (tmp_path / "as_the_run", "bfloat16"),
        (tmp_path / "half", "float16"),
    ]:
        expected = {name: exact[name].to(getattr(torch, dtype)) for name in exact} | {precise: exact[precise]}
        torch.testing.assert_close(runs.weights(folder), expected, atol=0, rtol=0)
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == getattr(torch, dtype)


@pytest.mark.parametrize(
    ("number", "dtype", "problem"),
    [
        (torch.nan, "float32", "inf or nan"),
        (-torch.inf, "bfloat16", "inf or nan"),
        (1e5, "float16", "too large for float16"),
    ],
)
def test_one_number_that_is_not_finite_stops_the_export(number, dtype, problem, tiny_model, ranks, tmp_path):
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    policy.model.get_parameter(EMBEDDING).data.to_local()[200, 77] = number
    with pytest.raises(UserError, match=problem):
        export(tmp_path / "model", policy, dtype)
    assert list(tmp_path.iterdir()) == []


# ---- What an export asks of the devices ----


class DeviceBytes(TorchDispatchMode):
    """The most bytes that operations have newly held on the accelerator at one time."""

    def __init__(self):
        super().__init__()
        self.held = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # A tensor gets its side only after the operation that made it, so the sum is taken before the next one.
        self.peak = max(
            self.peak, sum(size for one, size in self.held.items() if getattr(one, "side", 0) == ACCELERATOR)
        )
        result = operation(*args, **kwargs or {})
        given = storages([args, kwargs])
        self.held.update({storage: storage.nbytes() for storage in storages(result) if storage not in given})
        return result


def storages(values):
    with torch._C.DisableTorchFunction():
        tensors = [getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(values)]
        return [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)]


@pytest.mark.slow
def test_the_device_holds_one_whole_weight_at_a_time_and_no_temporary_of_its_size(tiny_model, tmp_path):
    source = tiny_model("qwen3_moe")
    with second_device():
        policy = Policy(model_config(source, torch.float32, offload=True), Ranks())
        largest = 4 * max(policy.sizes_of_full_weights())
        policy.offload()
        assert ACCELERATOR not in set(map(side_of, policy.state().values()))
        with DeviceBytes() as counted:
            export(tmp_path / "model", policy)
    assert largest <= counted.peak < 1.01 * largest
    runs.assert_same_weights(tmp_path / "model", source)


@pytest.mark.slow
def test_the_engine_sleeps_during_the_export(tiny_model, tmp_path, monkeypatch):
    events = []
    load = TransformersEngine._load
    monkeypatch.setattr(TransformersEngine, "_load", lambda *arguments: events.append("wake") or load(*arguments))
    monkeypatch.setattr(TransformersEngine, "sleep", lambda self: events.append("sleep"))
    monkeypatch.setattr(training, "export", lambda *_: events.append("export"))
    runs.train(tiny_model(), tmp_path, "--steps", 1)
    assert events[-3:] == ["wake", "sleep", "export"]


def test_ranks_meet_on_the_host_between_the_gathers_of_an_export(tiny_model, ranks, tmp_path, monkeypatch):
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    events = []
    weights = list(policy.full_weights())
    monkeypatch.setattr(policy, "full_weights", lambda: (events.append("gather") or item for item in weights))
    monkeypatch.setattr(ranks, "gather", lambda value: events.append("meet") or [value])
    export(tmp_path / "model", policy)
    assert events == ["gather", "meet"] * len(weights)
    runs.assert_same_weights(tmp_path / "model", tiny_model())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        export_unchanged(Path(argument), Ranks())
