"""Each family of models trains with real vLLM, and its new weights reach the engine."""

import importlib.util
from dataclasses import dataclass, field

import pytest
import torch
from multimodal import save_multimodal
from runs import episodes, finish, flags, metrics, start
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

    def save(self, folder):
        save = save_multimodal if self.multimodal else save_model
        return save(folder, self.architecture, **self.overrides)

    def load(self, folder):
        auto_class = AutoModelForImageTextToText if self.multimodal else AutoModelForCausalLM
        return auto_class.from_pretrained(folder)


FAMILIES = {
    "qwen3": Family("qwen3", HEADS),
    "qwen3_moe": Family("qwen3_moe"),
    "gemma3_text": Family("gemma3_text", HEADS),
    "gemma3": Family("gemma3", multimodal=True, imports_torchvision=True),
    "qwen3_5_text": Family("qwen3_5_text", DELTA_HEADS, "bfloat16", imports_torchvision=True),
    "qwen3_5": Family("qwen3_5", DELTA_HEADS, "bfloat16", multimodal=True, imports_torchvision=True),
    "qwen3_next": Family("qwen3_next", DELTA_HEADS, "bfloat16"),
    "lfm2": Family("lfm2", dict(hidden_size=128)),
    "gpt_oss": Family("gpt_oss"),
}
IN_EVERY_RUN = ["gemma3", "lfm2", "gpt_oss"]


def with_mark(name):
    return pytest.param(name, marks=pytest.mark.slow if name in IN_EVERY_RUN else pytest.mark.long)


def gap_to(model, turns):
    differences = [plain_logprobs(model, turn) - torch.tensor(turn.logprobs) for turn in turns]
    return torch.cat(differences).abs().mean().item()


@pytest.mark.parametrize("name", list(map(with_mark, FAMILIES)))
def test_it_trains_two_steps_and_vllm_samples_the_second_with_new_weights(name, tmp_path):
    family = FAMILIES[name]
    model = family.save(tmp_path / "model")
    variables = {}
    if family.imports_torchvision and not HAS_TORCHVISION:
        (tmp_path / "torchvision").mkdir()
        (tmp_path / "torchvision" / "__init__.py").write_text(TORCHVISION_STAND_IN)
        variables["PYTHONPATH"] = str(tmp_path)
    out = tmp_path / "run"
    finish(start(flags(model, out, "--engine", "vllm", "--dtype", family.dtype, "--lr", 2e-2), **variables))

    gaps = [row["policy/logprob_gap"] for row in metrics(out)]
    second_step = [turn for episode in episodes(out, 2) for turn in episode.turns]
    gap_to_old_weights = gap_to(family.load(model), second_step)
    print(f"{name}: gaps {gaps}, and {gap_to_old_weights:.2f} to the old weights")
    assert len(gaps) == 2
    assert max(gaps) < LARGEST_GAP[family.dtype]
    assert gap_to_old_weights > 0.2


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
    output = finish(start(flags(tiny_model("qwen3_next"), tmp_path, "--engine", "vllm")), 1)
    assert "Pass --dtype bfloat16" in output
    assert "Traceback" not in output
