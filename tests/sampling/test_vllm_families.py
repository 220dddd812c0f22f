"""Each family of models trains with real vLLM, its new weights reach the engine, and vLLM serves its export."""

import importlib.util
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import pytest
import requests
import runs
import torch
from multimodal import save_multimodal
from runs import ROOT, environment, episodes, finish, flags, free_port, metrics, start, train, weights
from safetensors.torch import save_file
from tiny import plain_logprobs, save_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

pytest.importorskip("vllm")

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
# vLLM imports the image processors of Gemma 3 and Qwen3.5, which import torchvision. Text never calls it.
TORCHVISION_STAND_IN = """
import sys
from unittest.mock import MagicMock

__version__ = "0.28.0"
for name in ["io", "transforms", "transforms.functional", "transforms.v2", "transforms.v2.functional"]:
    sys.modules[f"torchvision.{name}"] = MagicMock()
transforms = sys.modules["torchvision.transforms"]
"""
# vLLM's CPU kernels take only the sizes of head that real models have.
HEADS = dict(head_dim=32)
DELTA_HEADS = dict(linear_key_head_dim=128, linear_value_head_dim=128)
LARGEST_GAP = {"float32": 1e-4, "bfloat16": 0.05}


@dataclass
class Family:
    architecture: str
    overrides: dict = field(default_factory=dict)
    dtype: str = "float32"
    multimodal: bool = False
    imports_torchvision: bool = False
    stored_head: float | None = None  # Beside a tied embedding, the files hold a head that is this many times it.

    def save(self, folder):
        save = save_multimodal if self.multimodal else save_model
        save(folder, self.architecture, **self.overrides)
        if self.stored_head:
            stored = weights(folder)
            stored["lm_head.weight"] = self.stored_head * stored["model.embed_tokens.weight"]
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
        return folder

    def variables(self, folder):
        if HAS_TORCHVISION or not self.imports_torchvision:
            return {}
        (folder / "torchvision").mkdir()
        (folder / "torchvision" / "__init__.py").write_text(TORCHVISION_STAND_IN)
        return {"PYTHONPATH": f"{folder}:{ROOT}"}

    def load(self, folder):
        auto_class = AutoModelForImageTextToText if self.multimodal else AutoModelForCausalLM
        return auto_class.from_pretrained(folder)


FAMILIES = {
    "qwen3": Family("qwen3", HEADS),
    "head_stored_twice": Family("llama", stored_head=1),
    "own_head_under_tied_config": Family("llama", stored_head=-1),
    "glm4_moe": Family("glm4_moe"),
    "qwen3_5_moe_text": Family("qwen3_5_moe_text", DELTA_HEADS, "bfloat16", imports_torchvision=True),
    "qwen3_moe": Family("qwen3_moe"),
    "gemma3_text": Family("gemma3_text", HEADS),
    "gemma3": Family("gemma3", multimodal=True, imports_torchvision=True),
    "qwen3_5_text": Family("qwen3_5_text", DELTA_HEADS, "bfloat16", imports_torchvision=True),
    "qwen3_5": Family("qwen3_5", DELTA_HEADS, "bfloat16", multimodal=True, imports_torchvision=True),
    "qwen3_next": Family("qwen3_next", DELTA_HEADS, "bfloat16"),
    "lfm2": Family("lfm2", dict(hidden_size=128)),
    "gpt_oss": Family("gpt_oss"),
}


def each_family(*in_every_run):
    marks = {name: pytest.mark.slow if name in in_every_run else pytest.mark.long for name in FAMILIES}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def gap_to(model, turns):
    differences = [plain_logprobs(model, turn) - torch.tensor(turn.logprobs) for turn in turns]
    return torch.cat(differences).abs().mean().item()


@each_family("gemma3", "lfm2", "gpt_oss")
def test_it_trains_two_steps_and_vllm_samples_the_second_with_new_weights(name, tmp_path):
    family = FAMILIES[name]
    model = family.save(tmp_path / "model")
    variables = family.variables(tmp_path)
    out = tmp_path / "run"
    runs.run(flags(model, out, "--engine", "vllm", "--dtype", family.dtype, "--lr", 2e-2), **variables)

    gaps = [row["policy/logprob_gap"] for row in metrics(out)]
    second_step = [turn for episode in episodes(out, 2) for turn in episode.turns]
    gap_to_old_weights = gap_to(family.load(model), second_step)
    print(f"{name}: gaps {gaps}, and {gap_to_old_weights:.2f} to the old weights")
    assert len(gaps) == 2
    assert max(gaps) < LARGEST_GAP[family.dtype]
    assert gap_to_old_weights > 0.2


@contextmanager
def serving(folder, dtype, variables):
    """The address of `vllm serve`, which is started by a name that also works with the community build for CPUs."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, "--dtype", dtype]
    command += f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 512 --language-model-only".split()
    command += f"--kv-cache-memory-bytes {2**26}".split()
    if "lfm2" in (folder / "config.json").read_text():  # As in vllm_start.py, which says why.
        command += ["--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}']
    local = dict(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    variables = environment(**local, **variables, VLLM_LOGGING_LEVEL="INFO", TORCHDYNAMO_DISABLE="1")
    log = folder.with_name("server.log")
    with log.open("w") as file:
        server = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
    try:
        while True:
            assert server.poll() is None, log.read_text()[-6000:]
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health", timeout=600)
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()  # It ends its own workers, and frees their shared memory.
        server.wait(120)


@each_family("qwen3_moe")
def test_a_vllm_server_gives_the_log_probs_of_the_policy_that_was_exported(name, tmp_path):
    """The files of an export are laid out alike with and without LoRA. tests/run/test_export.py holds that."""
    family = FAMILIES[name]
    if name == "lfm2":  # vLLM reads two widths that only the published configs have, so the export must keep them.
        family = replace(family, overrides=family.overrides | dict(conv_dim=128, block_dim=128))
    model = family.save(tmp_path / "model")
    out = tmp_path / "run"
    train(model, out, "--lr", 2e-2, "--eval-every", 2, "--eval-tasks", 2, "--max-turns", 1)
    turns = [episode.turns[0] for episode in episodes(out, 2, "eval")]
    differences = []
    with serving(out / "model", family.dtype, family.variables(tmp_path)) as address:
        for turn in turns:
            request = dict(prompt=turn.prompt_ids + turn.sampled_ids, max_tokens=1, prompt_logprobs=0)
            (choice,) = requests.post(f"{address}/v1/completions", json=request, timeout=600).json()["choices"]
            served = choice["prompt_logprobs"][len(turn.prompt_ids) :]
            for entry, id, logprob in zip(served, turn.sampled_ids, turn.logprobs, strict=True):
                differences.append(abs(entry[str(id)]["logprob"] - logprob))
    assert sum(differences) / len(differences) < LARGEST_GAP[family.dtype]
    assert gap_to(family.load(model), turns) > 0.2


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_vllm_takes_the_logits_in_fp32_if_it_is_asked_to(name, tmp_path):
    family = FAMILIES[name]
    arguments = [family.save(tmp_path / "model")]
    variables = {"PYTHONPATH": str(ROOT)} | family.variables(tmp_path)
    assert "logits: torch.float32" in runs.run(arguments, script="tests/helpers/vllm_logits.py", **variables)


@pytest.mark.long
@pytest.mark.skipif(HAS_TORCHVISION, reason="needs a machine without torchvision")
def test_a_missing_torchvision_is_named_though_vllm_only_logs_it(tmp_path):
    model = FAMILIES["gemma3"].save(tmp_path / "model")
    arguments = flags(model, tmp_path / "run", "--engine", "vllm")
    output = finish(start(arguments, VLLM_CACHE_ROOT=str(tmp_path / "empty_cache")), 1)
    assert "No module named 'torchvision'" in output
    assert "Install the torchvision that was built for this torch" in output
    assert "Traceback" not in output


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="a limit of vLLM's CPU kernels")
def test_gated_delta_layers_in_fp32_on_a_cpu_are_refused_with_the_remedy(tiny_model, tmp_path):
    output = runs.run(flags(tiny_model("qwen3_next"), tmp_path, "--engine", "vllm"), status=1)
    assert "Pass --dtype bfloat16" in output
    assert "Traceback" not in output
