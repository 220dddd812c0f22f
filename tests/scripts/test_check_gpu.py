"""scripts/check_gpu.py and its checks, on a CPU."""

import re

import pytest
import runs
import test_gpu
import torch
from real_shapes import SHAPES, save_real_shape
from transformers import AutoConfig, AutoModelForCausalLM

import train_grpo
from verbatim.training import tree_attention


@pytest.mark.long
@pytest.mark.parametrize("check", ["tree", "train", "vllm", "speed"])
def test_check_gpu_passes_on_a_cpu(check):
    output = runs.finish(runs.start(["--device", "cpu", "--checks", check], script="scripts/check_gpu.py"))
    assert f"{check}: passed" in output and re.search(r"^\d+ passed, \d+ deselected", output, re.MULTILINE)


@pytest.mark.slow
def test_check_gpu_finds_a_tree_that_is_computed_wrongly(ranks, tmp_path, monkeypatch):
    model = save_real_shape(tmp_path, test_gpu.DENSE)
    check = test_gpu.test_tree_is_at_most_twice_as_far_from_fp32_as_plain_passes_are
    check(test_gpu.DENSE, lambda name: model, ranks)
    attend = tree_attention._attend
    monkeypatch.setattr(tree_attention, "_attend", lambda q, k, v, *rest: attend(q, k, v * (1 + (len(k) > 200)), *rest))
    with pytest.raises(AssertionError, match="is computed wrongly"):
        check(test_gpu.DENSE, lambda name: model, ranks)


RUNS = [(test_gpu.DENSE, test_gpu.PPO), (test_gpu.DENSE, test_gpu.FULLEST), *test_gpu.WITH_VLLM.values()]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("name", "flags"), RUNS)
def test_its_runs_fit_a_card_that_is_sold_as_16_gb(name, flags, dtype, tmp_path):
    AutoConfig.for_model(**SHAPES[name]).save_pretrained(tmp_path)
    gpus = "2x15" if "parallel" in flags else "1x15"
    options = ["--model", tmp_path, "--plan", gpus, "--dtype", dtype, "--max-context-tokens", 1024, *flags.split()]
    assert runs.call(train_grpo.main, options) == 0


@pytest.mark.parametrize("name", SHAPES)
def test_the_models_of_its_tree_check_leave_half_of_such_a_card_free(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    assert 24 * model.num_parameters() < 7.5 * 2**30  # A weight, its copy, two moments, a gradient and its sum.
