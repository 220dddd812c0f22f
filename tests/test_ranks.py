"""Several processes under torchrun, on gloo."""

import re

import pytest
import runs
import torch
from runs import finish, flags, metrics, sampled, start, train
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow


def flat_weights(folder):
    return torch.cat([weight.flatten() for _, weight in sorted(runs.weights(folder).items())])


def test_three_ranks_with_uneven_work_give_the_plain_gradient(tiny_model):
    output = runs.run([tiny_model()], ranks=3, script="tests/helpers/gradients.py", PYTHONPATH=str(runs.ROOT))
    held = [int(count) for count in re.findall(r"agrees, and holds (\d+)", output)]
    assert len(held) == 3 and sum(held) == AutoModelForCausalLM.from_pretrained(tiny_model()).num_parameters()
    assert max(held) < 0.4 * sum(held)


def test_two_nodes_train_as_one_rank_does_and_resume_on_one(tiny_model, tmp_path):
    """One prompt, so that the second node has no group to play."""
    options = ["--algo", "ppo", "--kl-coef", 0.1, "--prompts-per-step", 1, "--group-size", 8, "--lr", 1e-4]
    nodes, alone = tmp_path / "nodes", tmp_path / "alone"
    common = ["--nnodes", 2, "--nproc-per-node", 1, "--master-port", runs.free_port()]
    arguments = flags(tiny_model(), nodes, *options, "--hybrid-shard", "--activation-checkpointing")
    launchers = [runs.torchrun(*common, "--node-rank", node) for node in (0, 1)]
    for agent in [start(arguments, launcher=launcher, GLOO_SOCKET_IFNAME="lo") for launcher in launchers]:
        finish(agent)
    expected = train(tiny_model(), alone, *options, "--steps", 3)
    for step, row in enumerate(train(tiny_model(), nodes, *options, "--steps", 3), 1):
        assert sampled(nodes, step) == sampled(alone, step)
        for name in ("policy/grad_norm", "critic/grad_norm"):
            assert row[name] == pytest.approx(expected[step - 1][name], rel=1e-3)


def test_a_signal_to_one_rank_saves_on_all_and_one_rank_carries_on(tiny_model, tmp_path):
    two, one = tmp_path / "two", tmp_path / "one"
    arguments = flags(tiny_model(), two, "--steps", 3, "--offload", env="Meddles")
    output = finish(start(arguments, 2, TOY_ACTION="SIGUSR1", TOY_METRICS=str(two / "metrics.jsonl")), None)
    assert "stopped after step 1" in output and len(list(two.glob("checkpoints/step-000001/*.safetensors"))) == 2
    found, expected = (train(tiny_model(), out, "--steps", 3, env="Meddles") for out in (two, one))
    assert [row["policy/grad_norm"] for row in found] == pytest.approx([r["policy/grad_norm"] for r in expected], 1e-3)
    # AdamW moves a weight by about --lr a step, so a bound on each weight would hide a lost step.
    base, on_two, on_one = (flat_weights(folder) for folder in (tiny_model(), two / "model", one / "model"))
    assert (on_two - on_one).norm() < 0.01 * (on_one - base).norm()
    model = AutoModelForCausalLM.from_pretrained(two / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_rank_that_fails_ends_the_job_with_its_own_error(tiny_model, tmp_path):
    """It first resumes a LoRA checkpoint of one rank on two."""
    train(tiny_model(), tmp_path, "--lora-rank", 1, "--steps", 1, env="Meddles")
    arguments = flags(tiny_model(), tmp_path, "--lora-rank", 1, env="Meddles")
    output = finish(start(arguments, 2, TOY_ACTION="crash", TOY_METRICS=str(tmp_path / "metrics.jsonl")), None)
    assert "unexpected error on rank 1" in output and "ZeroDivisionError" in output
    assert "unexpected error on rank 0" not in output and len(metrics(tmp_path)) == 1
