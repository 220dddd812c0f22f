"""The weights that transformers loads can be put back as their files held them."""

import pytest
import runs
import torch
from multimodal import QWEN_TOWER
from safetensors.torch import save_file
from tiny import EXPERTS, SIZES, save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import WeightTransform

from verbatim.stored_weights import StoredLayout


def assert_gives_the_files_back(folder, auto_class):
    layout = StoredLayout(folder)
    loaded = auto_class.from_pretrained(folder).state_dict()
    weights = [(name, tensor) for name, tensor in loaded.items() if ".visual." not in name]
    found = dict([*layout.as_stored(weights), *layout.carried_tensors()])
    torch.testing.assert_close(found, runs.weights(folder), atol=0, rtol=0)


def test_several_weights_that_are_stored_in_one_tensor(tmp_path):
    save_model(tmp_path, "hrm_text", head_dim=16, num_key_value_heads=4)
    assert any("gqkv_proj" in name for name in runs.weights(tmp_path))
    assert_gives_the_files_back(tmp_path, AutoModelForCausalLM)


def test_experts_that_are_stored_transposed(tmp_path):
    text = dict(SIZES, **EXPERTS | {"moe_intermediate_size": 24}, vocab_size=64, head_dim=16)
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=QWEN_TOWER)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    stored = runs.weights(tmp_path)
    stored |= {name: tensor.mT.contiguous() for name, tensor in stored.items() if ".experts." in name}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    assert_gives_the_files_back(tmp_path, AutoModelForImageTextToText)


@pytest.mark.parametrize(("split_experts", "count"), [(True, 2 * 4 * 3), (False, 2 * 2)])
def test_experts_are_given_whole_or_in_parts_and_no_rule_is_built_for_either(
    split_experts, count, tiny_model, monkeypatch
):
    layout = StoredLayout(tiny_model("qwen3_moe"))
    weights = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_moe")).state_dict()
    monkeypatch.delattr(WeightTransform, "__init__")
    for _ in range(2):
        names = [name for name, _ in layout.as_stored(weights.items(), split_experts=split_experts)]
        assert len([name for name in names if ".experts." in name]) == count
