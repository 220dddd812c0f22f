"""scripts/check_gpu.py, on a CPU."""

import re

import pytest
import runs


@pytest.mark.slow
def test_check_gpu_passes_on_a_cpu():
    output = runs.finish(runs.start(["--device", "cpu"], script="scripts/check_gpu.py"))
    assert re.findall(r"^(\w+): passed", output, re.MULTILINE) == ["tree", "train", "vllm", "speed"]
    assert "With a LoRA adapter in vLLM" in output


@pytest.mark.slow
def test_check_gpu_finds_a_tree_that_is_computed_wrongly(ranks, tmp_path, monkeypatch):
    from support import gpu_checks

    from verbatim.training import tree_attention
    from verbatim.user_error import UserError

    attend = tree_attention._attend
    monkeypatch.setattr(tree_attention, "_attend", lambda q, k, v, *rest: attend(q, k, v * (1 + (len(k) > 200)), *rest))
    with pytest.raises(UserError, match="Qwen3-0.6B is computed wrongly"):
        gpu_checks._check_tree(tmp_path, ranks)
