"""The lines that only a GPU reaches. Run them with: scripts/test.sh -m gpu"""

import pytest
import runs
import torch
from parts import model_config
from runs import finish, flags, metrics, start
from trees import ON_TREE, assert_matches_plain_passes, placed, random_turns

from verbatim.training import tree_attention
from verbatim.training.policy import Policy

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
ON_VLLM = ["--engine", "vllm", "--gpu-memory-fraction", 0.2, "--steps", 3]


@pytest.mark.parametrize("architecture", ON_TREE)
def test_the_tree_equals_plain_passes_in_fp32(architecture, tiny_model, ranks):
    assert_matches_plain_passes(tiny_model(architecture), ranks, seed=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_flash_attention_on_branches_equals_masked_attention(architecture, tiny_model, ranks, monkeypatch):
    calls, flash = [], tree_attention.varlen_attn
    monkeypatch.setattr(tree_attention, "varlen_attn", lambda *a, **k: calls.append(1) or flash(*a, **k))
    policy = Policy(model_config(tiny_model(architecture), torch.bfloat16), ranks)

    def run():
        outputs = policy.score(*placed(random_turns(0)), lambda logprobs, *_: logprobs.sum()).outputs
        gradient = torch.cat([weight.grad.full_tensor().flatten() for weight in policy.trained.values()])
        policy.optimizer.zero_grad()
        return outputs, gradient

    found = run()
    assert calls and policy.tree_obstacle is None
    monkeypatch.setattr(tree_attention, "_has_flash_kernel", lambda *args: False)
    for own, expected in zip(found, run(), strict=True):
        assert (own - expected).norm() < 0.03 * expected.norm()


def test_offloading_leaves_the_gpu_and_changes_nothing(tiny_model, ranks, tmp_path):
    policy = Policy(model_config(tiny_model(), torch.float32, offload=True), ranks)
    policy.state()  # makes the optimizer's moments
    policy.offload()
    assert not any(tensor.is_cuda for tensor in policy.state().values())
    options = ["--algo", "ppo", "--kl-coef", 0.1]
    expected = runs.train(tiny_model(), tmp_path / "plain", *options)
    for steps in (1, 2):
        found = runs.train(tiny_model(), tmp_path / "offload", *options, "--offload", "--steps", steps)
    assert found[1]["policy/grad_norm"] == pytest.approx(expected[1]["policy/grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("rank_count", "extra"),
    [
        (1, []),
        (1, ["--offload", "--lora-rank", 4]),
        pytest.param(2, ["--offload"], marks=needs_two),
        pytest.param(2, ["--tensor-parallel", 2], marks=needs_two),
    ],
)
def test_vllm_sleeps_wakes_and_samples_with_the_new_weights(rank_count, extra, tiny_model, tmp_path):
    pytest.importorskip("vllm")
    arguments = flags(tiny_model(), tmp_path, *ON_VLLM, "--dtype", "bfloat16", *extra)
    finish(start(arguments, rank_count, PYTORCH_ALLOC_CONF="expandable_segments:True"))
    assert [row["policy/logprob_gap"] < 0.05 < row["policy/grad_norm"] for row in metrics(tmp_path)] == [True] * 3
