"""Models that are refused, runs that keep to their revision, and checkpoints with a vision tower."""

import functools
import json
import shutil
import socket
from argparse import Namespace

import pytest
import runs
import torch
from hub import serve_hub
from huggingface_hub import constants, snapshot_download
from multimodal import FAMILIES, save_multimodal
from safetensors.torch import load_file, save_file
from tiny import plain_logprobs, save_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    Mxfp4Config,
)

import checkpoint
import train_sft
from verbatim.model_files import fetch
from verbatim.run.limits import context_tokens
from verbatim.user_error import UserError

NAME = "someone/tiny"
LORA = ["--lora-rank", 2]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads HF_ENDPOINT and the like on import, so this sets the constants that hold them."""
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a request for {host} missed the stand-in"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    with serve_hub() as hub:
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "base")


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=1)


def save_scorer(folder, seed=0):
    return save_model(folder, "qwen3", AutoModelForSequenceClassification, seed=seed, num_labels=1)


def add_to_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def add_tensor(folder, name, dtype):
    save_file(runs.weights(folder) | {name: torch.zeros(4, 4, dtype=dtype)}, folder / "model.safetensors")


def revisions(run):
    return json.loads((run / "config.json").read_text())["revisions"]


def refusal(name):
    with pytest.raises(UserError) as caught:
        fetch(str(name))
    assert "\n" not in str(caught.value)
    return str(caught.value)


# ---- Refused models ----

FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.mark.parametrize("settings", [FP8, {"text_config": FP8}])
def test_a_quantized_model_is_refused_before_its_weights_are_downloaded(settings, hub, model):
    add_to_config(model, **settings)
    hub.push(NAME, model)
    assert "is quantized (fp8)" in refusal(model)
    assert "is quantized (fp8)" in refusal(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    assert fetch(NAME, weights=False)  # A pool may serve it, and only its tokenizer is then read.


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("up.weight", torch.float8_e4m3fn), ("up.qweight", torch.int32), ("experts.down_proj_blocks", torch.uint8)],
)
def test_quantized_weights_are_refused_though_the_config_is_silent(name, dtype, model):
    add_tensor(model, name, dtype)
    assert f"is quantized ({name} is " in refusal(model)


def test_integer_buffers_and_files_that_are_never_read_are_no_obstacle(model):
    add_tensor(model, "embeddings.position_ids", torch.int64)
    add_tensor(model, "attention.bias", torch.uint8)
    add_to_config(model, quantization_config=None)
    (model / "trainer_state.json").write_text("{")
    (model / "tokenizer.model").write_text(POINTER)
    assert fetch(str(model)) == model


def test_a_quantized_reward_model_is_refused(model, tmp_path):
    scorer = save_scorer(tmp_path / "scorer")
    add_to_config(scorer, **FP8)
    with pytest.raises(UserError, match="scorer is quantized"):
        runs.train(model, tmp_path / "run", "--reward-model", scorer)


@pytest.mark.slow
def test_the_advice_for_gpt_oss_gives_a_model_that_is_accepted(tmp_path):
    published = save_model(tmp_path / "published", "gpt_oss")
    weights = runs.weights(published)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # two values of 1 in each byte
        weights[f"{name}_scales"] = torch.full(shape, 126, dtype=torch.uint8)  # 2 ** (126 - 127)
    save_file(weights, published / "model.safetensors")
    add_to_config(published, quantization_config={"quant_method": "mxfp4"})
    assert "quantization_config=Mxfp4Config(dequantize=True)" in refusal(published)

    copy = tmp_path / "bf16"
    loaded = AutoModelForCausalLM.from_pretrained(published, quantization_config=Mxfp4Config(dequantize=True))
    loaded.save_pretrained(copy, save_original_format=False)
    shutil.copy(published / "tokenizer.json", copy)
    assert runs.weights(fetch(str(copy)))["model.layers.0.mlp.experts.down_proj"].unique().tolist() == [0.5]


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "tokenizer.json", "config.json"])
def test_a_pointer_or_a_cut_file_is_named_with_its_fix(name, model):
    index = {"weight_map": dict.fromkeys(runs.weights(model), "model.safetensors")}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    file = model / name
    whole = file.read_bytes()
    for length in (0, 20, len(whole) - 3):
        file.write_bytes(whole[:length])
        assert refusal(model).startswith(f"{file} is cut short")
    file.write_text(POINTER)
    assert refusal(model).startswith(f"{file} is a Git LFS pointer")


def test_a_cut_file_in_the_cache_gets_the_command_that_replaces_it(hub, model):
    commit = hub.push(NAME, model)
    (fetch(NAME) / "model.safetensors").write_bytes(b"cut")
    assert refusal(NAME).endswith(f"hf download {NAME} model.safetensors --revision {commit} --force-download")


def test_a_gated_model_and_an_unknown_one_each_get_their_fix(hub, model):
    hub.push(NAME, model)
    hub.gated.add(NAME)
    assert f"is gated. Ask for access at {hub.url}/{NAME}, then run `hf auth login`" in refusal(NAME)
    assert "Check the name" in refusal("someone/else")


def test_a_download_brings_the_processor_and_is_then_used_without_the_hub(hub, model):
    processor = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
    (model / "onnx").mkdir()
    for name in [*processor, "onnx/config.json"]:
        (model / name).write_text("{}")
    hub.push(NAME, model)
    folder = fetch(NAME)
    assert {file.name for file in folder.iterdir()} == {file.name for file in model.iterdir()} - {"onnx"}
    hub.requests.clear()
    assert fetch(NAME) == folder
    assert hub.requests == []


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("llama4_text", dict(head_dim=16, intermediate_size_mlp=64, num_local_experts=2), "Llama4ForCausalLM"),
        ("opt", dict(ffn_dim=64, word_embed_proj_dim=64), "OPTForCausalLM"),  # Its head calls a part of its backbone.
    ],
)
def test_a_model_whose_layers_cannot_be_run_apart_from_its_head_is_refused(architecture, settings, name, tmp_path):
    with pytest.raises(UserError, match=f"{name} cannot be trained here"):
        runs.train(save_model(tmp_path / "model", architecture, **settings), tmp_path / "run")


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_a_context_is_refused_in_which_longrope_would_change_the_tokens_before(architecture, tmp_path):
    factors = dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=16)
    rope = dict(rope_type="longrope", rope_theta=1e4, **factors)
    save_model(tmp_path, architecture, hidden_size=64, original_max_position_embeddings=16, rope_parameters=rope)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    short, longest, too_long = (plain(torch.arange(length)[None]).logits[0, :8] for length in (8, 16, 17))
    assert (longest - short).abs().max() < 1e-5 < 0.01 < (too_long - short).abs().max()
    for asked in (16, None):
        assert context_tokens(Namespace(max_context_tokens=asked), tmp_path) == 16
    with pytest.raises(UserError, match="LongRoPE.*Pass --max-context-tokens 16"):
        context_tokens(Namespace(max_context_tokens=17), tmp_path)


# ---- Revisions ----


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["holds a newer commit", "is empty"])
def test_a_run_resumes_and_exports_on_the_commits_that_it_began_with(cache, hub, model, other_model, tmp_path):
    options = [*LORA, "--reward-model", "someone/scorer"]
    commits = [hub.push(NAME, model), hub.push("someone/scorer", save_scorer(tmp_path / "scorer"))]
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"
    runs.train(NAME, whole, *options)
    runs.train(NAME, resumed, *options, "--steps", 1)

    newer = hub.push(NAME, other_model)
    hub.push("someone/scorer", save_scorer(tmp_path / "scorer", seed=1))
    for name in hub.main:
        snapshot_download(name)
    if cache == "is empty":
        shutil.rmtree(tmp_path / "cache")
    runs.train(NAME, resumed, *options)
    runs.call(checkpoint.main, [resumed / "checkpoints" / "step-000002", tmp_path / "exported"])
    runs.assert_same_weights(resumed / "model", whole / "model")
    runs.assert_same_weights(tmp_path / "exported", whole / "model")
    assert [revision["commit"] for revision in revisions(resumed).values()] == commits
    assert fetch(NAME).name == newer
    adapter = json.loads((resumed / "adapter" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commits[0])


@pytest.mark.slow
def test_a_supervised_run_whose_commit_is_gone_is_refused(hub, model, other_model, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hello"}]
    data = runs.write_jsonl(tmp_path / "data.jsonl", [{"messages": messages}])
    arguments = ["--model", NAME, "--data", data, "--out", tmp_path / "run", "--eval-every", 0, "--prompts-per-step", 1]
    commit = hub.push(NAME, model)
    runs.call(train_sft.main, [*arguments, "--steps", 1])
    hub.push(NAME, other_model)
    del hub.files[commit]
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=f"the run uses commit {commit}"):
        runs.call(train_sft.main, [*arguments, "--steps", 2])


@pytest.mark.slow
def test_a_node_whose_cache_is_newer_takes_the_commit_of_rank_0(hub, model, other_model, tmp_path):
    caches = [tmp_path / "first", tmp_path / "second"]
    commits = []
    for cache, folder in zip(caches, (model, other_model), strict=True):
        commits.append(hub.push(NAME, folder))
        snapshot_download(NAME, cache_dir=cache)
    job = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(runs.free_port()))
    job |= dict(GLOO_SOCKET_IFNAME="lo", HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    arguments = runs.flags(NAME, tmp_path / "run", "--steps", 1)
    nodes = [runs.start(arguments, RANK=str(rank), HF_HUB_CACHE=str(caches[rank]), **job) for rank in (0, 1)]
    for node in nodes:
        runs.finish(node)
    assert revisions(tmp_path / "run")["model"]["commit"] == commits[0]
    assert any(caches[1].glob(f"*/snapshots/{commits[0]}/model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "needed_by"), [(LORA, "LoRA adapter"), (["--kl-coef", 0.1], "KL's reference")])
def test_a_folder_may_be_a_copy_but_not_hold_other_weights(
    options, needed_by, model, tiny_model, other_model, tmp_path
):
    run = tmp_path / "run"
    runs.train(model, run, *options, "--steps", 1)
    shutil.copy(other_model / "model.safetensors", model)
    with pytest.raises(UserError, match=f"other weights than the run began with, and the {needed_by}"):
        runs.train(model, run, *options)
    shutil.copy(tiny_model() / "model.safetensors", model)
    assert len(runs.train(model, run, *options)) == 2


@pytest.mark.slow
def test_an_adapter_is_exported_only_onto_its_own_model(model, tiny_model, other_model, tmp_path):
    runs.train(model, tmp_path / "run", *LORA, "--steps", 1)
    arguments = [tmp_path / "run" / "checkpoints" / "step-000001", tmp_path / "exported", "--model"]
    with pytest.raises(UserError, match="other weights than the run began with"):
        runs.call(checkpoint.main, [*arguments, other_model])
    runs.call(checkpoint.main, [*arguments, tiny_model()])
    runs.assert_same_weights(tmp_path / "exported", tmp_path / "run" / "model")


@pytest.mark.slow
def test_other_weights_get_a_warning_where_the_checkpoint_replaces_them(model, other_model, tmp_path, capsys):
    runs.train(model, tmp_path / "whole")
    runs.train(model, tmp_path / "resumed", "--steps", 1)
    shutil.copy(other_model / "model.safetensors", model)
    runs.train(model, tmp_path / "resumed")
    assert f"warning: {model} holds other weights" in "".join(capsys.readouterr())
    runs.assert_same_weights(tmp_path / "resumed" / "model", tmp_path / "whole" / "model")
    assert revisions(tmp_path / "resumed") == revisions(tmp_path / "whole")


@pytest.mark.slow
def test_a_run_whose_export_takes_tensors_from_its_model_refuses_other_weights(model, tiny_model, tmp_path):
    run = tmp_path / "run"
    add_tensor(model, "mtp.fc.weight", torch.float32)
    runs.train(model, run, "--steps", 1)
    changed = runs.weights(tiny_model()) | {"mtp.fc.weight": torch.ones(4, 4)}
    for weights in (changed, runs.weights(tiny_model())):  # In the second, the draft head is gone.
        save_file(weights, model / "model.safetensors")
        with pytest.raises(UserError, match="other weights than the run began with, and the export"):
            runs.train(model, run)
        with pytest.raises(UserError, match="other weights than the run began with, and the export"):
            runs.call(checkpoint.main, [run / "checkpoints" / "step-000001", tmp_path / "exported"])


TOWERS = ("vision_tower", "multi_modal_projector", "visual")


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return functools.cache(lambda family: save_multimodal(tmp_path_factory.mktemp(family), family))


def is_tower(name):
    return any(tower in name for tower in TOWERS)


def assert_is_the_policy(model, out):
    turn = runs.episodes(out, 2, "eval")[0].turns[-1]
    assert plain_logprobs(model, turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_part_trains_and_the_whole_is_exported(family, multimodal, tmp_path, capsys):
    options = ["--algo", "ppo", "--weight-decay", 0.1, "--eval-every", 2, "--eval-tasks", 1]
    rows = runs.train(multimodal(family), tmp_path, *options)
    assert rows[2]["policy/logprob_gap"] < 1e-4

    original, exported = runs.weights(multimodal(family)), runs.weights(tmp_path / "model")
    assert exported.keys() == original.keys()
    unchanged = {name for name in original if torch.equal(original[name], exported[name])}
    assert unchanged == set(filter(is_tower, original)) != set()
    (shard,) = tmp_path.glob("checkpoints/*/*.safetensors")
    assert list(filter(is_tower, load_file(shard))) == []

    model, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == [type(model).__name__]
    assert (tmp_path / "model" / "preprocessor_config.json").read_text() == '{"do_resize": false}'
    assert_is_the_policy(model, tmp_path)


def test_an_adapter_beside_the_weights_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="holds a LoRA adapter .*adapter_config.json.*merge_and_unload"):
        runs.train(folder, tmp_path / "run")
