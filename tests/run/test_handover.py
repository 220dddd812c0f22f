"""The form in which the policy's weights go to vLLM."""

from types import SimpleNamespace

import pytest
import runs
import torch
from parts import model_config

from verbatim.run.handover import Handover
from verbatim.training.policy import Policy


@pytest.mark.parametrize(("architecture", "is_fused"), [("qwen3_moe", True), ("phimoe", False)])
def test_experts_go_fused_where_vllm_takes_them_so_and_else_as_stored(architecture, is_fused, tiny_model, ranks):
    policy = Policy(model_config(tiny_model(architecture), torch.float32), ranks)
    engine = SimpleNamespace(checkpoint_names=True, takes_adapter=False)
    sent = dict(Handover(engine, policy, [policy], torch.float32)._weights())
    expected = dict(policy.full_weights()) if is_fused else runs.weights(tiny_model(architecture))
    torch.testing.assert_close(sent, expected, atol=0, rtol=0)
