"""An error costs a run no finished step, and one bad step or evaluation does not end it."""

import errno
import sys

import pytest
import runs
import torch
from parts import model_config
from runs import assert_same_weights, episodes, metrics, train

import train_grpo
from chat_template import ChatTemplate
from checkpoint import Checkpoints
from verbatim.run.log import RunLog
from verbatim.run.training import Training
from verbatim.sampling.engine import Engine
from verbatim.sampling.sampler import Sampler
from verbatim.training.policy import Policy
from verbatim.user_error import UserError

THREE = ["--steps", 3, "--save-every", 0, "--mini-batch-prompts", 1]


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(tiny_model(), out, *THREE)
    return out


def saved_steps(out):
    return [int(path.name[-6:]) for path in sorted(out.glob("checkpoints/step-*"))]


def after_updates(count, patch, owner, name, action):
    """Call `action` in place of a method, once the policy has taken `count` optimizer steps. A step has two."""
    updates, step = [], Policy.step
    patch.setattr(Policy, "step", lambda *arguments: updates.append(None) or step(*arguments))
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *a, **k: action() if len(updates) >= count else original(*a, **k))


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "action", "error", "cause"),
    [
        (ChatTemplate, "parse", lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (ChatTemplate, "parse", lambda: sys.exit(0), RuntimeError, r"sys.exit\(0\)"),
        (train_grpo, "learn", lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (Engine, "load_weights", lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (RunLog, "step", fill_the_disk, UserError, "cannot log step 2.*No space left"),
    ],
    ids=["rollout", "exit", "update", "sync", "logging"],
)
def test_any_error_saves_the_last_finished_step(owner, name, action, error, cause, whole, tiny_model, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=cause):
        after_updates(4, patch, owner, name, action)
        train(tiny_model(), tmp_path, *THREE)
    assert saved_steps(tmp_path) == [2]
    assert [row["step"] for row in metrics(tmp_path)] == ([1] if owner is RunLog else [1, 2])
    train(tiny_model(), tmp_path, *THREE)
    assert_same_weights(tmp_path / "model", whole / "model")


def test_weights_in_the_middle_of_a_step_are_not_saved_as_the_step_before(tiny_model, tmp_path, monkeypatch, capsys):
    after_updates(3, monkeypatch, Policy, "score", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tiny_model(), tmp_path, *THREE)
    assert saved_steps(tmp_path) == [] and "has already changed the weights" in capsys.readouterr().out


@pytest.mark.slow
def test_an_error_in_one_ranks_rollout_saves_on_all(tiny_model, tmp_path):
    arguments = runs.flags(tiny_model(), tmp_path, *THREE, env="BreaksRollout")
    output = runs.finish(runs.start(arguments, 2, TOY_METRICS=str(tmp_path / "metrics.jsonl")), None)
    assert "unexpected error on rank 1" in output and "rank 1 failed with ZeroDivisionError" in output
    assert saved_steps(tmp_path) == [1]


@pytest.fixture
def outage(monkeypatch):
    """The rollouts whose numbers are in `down` fail. They count from 0, and evaluations are among them."""

    class Outage:
        down, waits, tasks = set(), [], []

    start = Sampler.start

    def flaky(sampler, groups):
        if len(Outage.tasks) in Outage.down:
            for group in groups:
                group.task.make_env = lambda: 1 / 0
        Outage.tasks.append([group.task.row["text"] for group in groups])
        start(sampler, groups)

    monkeypatch.setattr(Sampler, "start", flaky)
    monkeypatch.setattr(Training, "wait", lambda self, seconds: Outage.waits.append(seconds))
    return Outage


def test_a_step_that_fails_is_tried_again_with_other_tasks(outage, tiny_model, tmp_path, capsys):
    outage.down = {1, 2, 4}
    rows = train(tiny_model(), tmp_path, *THREE, "--max-step-attempts", 3)
    assert [(row["step"], row.get("episode/retried_steps"), row["episode/trained"]) for row in rows] == [
        (1, None, 8),
        (2, 2, 8),
        (3, 1, 8),
    ]
    assert outage.waits == [5, 10, 5] and outage.tasks[1] != outage.tasks[2] != outage.tasks[3]
    assert "attempt 2 of 3 at step 2 failed" in capsys.readouterr().out


def test_several_failures_in_a_row_stop_the_run(outage, tiny_model, tmp_path):
    outage.down = set(range(1, 99))
    with pytest.raises(UserError, match="8 of 8 episodes failed"):
        train(tiny_model(), tmp_path, *THREE)
    assert outage.waits == [5, 10, 20, 40] and saved_steps(tmp_path) == [1]


def test_a_first_step_that_fails_stops_at_once(outage, tiny_model, tmp_path):
    outage.down = {0}
    with pytest.raises(UserError, match="8 of 8 episodes failed"):
        train(tiny_model(), tmp_path, *THREE)
    assert outage.waits == []


@pytest.mark.slow
def test_a_failed_evaluation_is_logged_and_passed_over(outage, whole, tiny_model, tmp_path, capsys):
    outage.down = {0, 3}
    rows = train(tiny_model(), tmp_path, *THREE, "--eval-every", 2)
    assert [(row.get("eval/failed"), "eval/reward" in row) for row in rows] == [
        (5, False),
        (None, False),
        (5, False),
        (0, True),
    ]
    assert "ZeroDivisionError" in episodes(tmp_path, 2, "eval")[0].error
    assert "evaluation after step 2 failed" in capsys.readouterr().out
    assert_same_weights(tmp_path / "model", whole / "model")


def test_weights_that_are_not_finite_push_out_no_sound_checkpoint(tiny_model, ranks, tmp_path):
    train(tiny_model(), tmp_path, "--steps", 1)
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    checkpoints = Checkpoints(tmp_path, ranks, keep=1)
    checkpoints.save(2, {"policy": policy})
    next(iter(policy.state().values())).to_local()[0] = torch.nan
    checkpoints.save(3, {"policy": policy})
    checkpoints.wait()
    assert saved_steps(tmp_path) == [2, 3]
