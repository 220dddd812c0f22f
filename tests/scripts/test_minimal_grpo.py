"""scripts/minimal_grpo.py is short, stands alone, and has the gradient of train_grpo.py."""

import ast
import re

import pytest
import runs
import torch
from tiny import ROOT

from verbatim.training.policy import Policy

SCRIPT = ROOT / "scripts" / "minimal_grpo.py"


def test_it_is_short_and_of_ours_imports_only_envs():
    nodes = list(ast.walk(ast.parse(SCRIPT.read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {path.stem for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/*.py")]} | {"verbatim", "envs"}
    assert {name for name in imported if name.partition(".")[0] in ours} == {"envs"}
    assert len(SCRIPT.read_text().splitlines()) <= 400


def test_it_has_the_gradient_of_train_grpo_on_the_same_episodes(tiny_model, tmp_path, monkeypatch):
    import minimal_grpo

    expected = {}

    def note(policy, *_):
        expected.update({name: weight.grad.full_tensor() for name, weight in policy.model.named_parameters()})
        return 0.0

    monkeypatch.setattr(Policy, "step", note)
    runs.train(tiny_model(), tmp_path, "--steps", 1, "--prompts-per-step", 5, env="HalfTied")
    episodes = []
    for logged in runs.episodes(tmp_path, 1):
        last = logged.turns[-1]
        episodes.append(minimal_grpo.Episode(last.prompt_ids + last.sampled_ids, reward=logged.reward))
        for turn in logged.turns:
            episodes[-1].sampled_at += range(len(turn.prompt_ids), len(turn.prompt_ids) + len(turn.sampled_ids))
            episodes[-1].logprobs += turn.logprobs
    model = minimal_grpo.load_policy(tiny_model(), "float32")
    assert minimal_grpo.add_gradient(model, episodes, group_size=4, micro_batch_episodes=3) < 1e-4
    found = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=pytest.mark.long)])
def test_it_learns_on_real_vllm_and_saves_the_model(rank_count, tiny_model, tmp_path):
    pytest.importorskip("vllm")
    flags = ["--model", tiny_model(), "--env", f"{runs.TOYS}:LikesEs", "--out", tmp_path, "--lr", 3e-3, "--steps", 10]
    flags += "--prompts-per-step 2 --group-size 16 --max-turn-tokens 2 --micro-batch-episodes 16".split()
    output = runs.run(flags, rank_count, script=SCRIPT)
    steps = [tuple(map(float, found)) for found in re.findall(r"step \d+  reward (\S+)  gap (\S+)", output)]
    assert len(steps) == 10 and max(gap for _, gap in steps) < 1e-4
    assert steps[-1][0] > steps[0][0] + 0.5
    assert runs.weights(tmp_path).keys() >= runs.weights(tiny_model()).keys()


@pytest.mark.long
def test_it_learns_the_quickstarts_task():
    pytest.importorskip("vllm")
    process = runs.start(["--steps", 6], script=SCRIPT, OMP_NUM_THREADS="2")
    before, after = map(float, re.findall(r"held out, \w+  reward (\S+)", process.communicate()[0]))
    assert before < 0.6 and after > 0.8
