"""Running an experiment: a budget of tokens, every episode's score, branches, and scoring a saved step."""

import json
import shutil

import pytest
import runs
from runs import assert_same_weights, call, metrics, train

import rollout
import train_grpo
from verbatim.run.log import read_scores
from verbatim.run.record import Record
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow
OPTIONS = "--steps 4 --save-every 1 --keep-checkpoints -1 --eval-every 2 --eval-samples 2 --log-episodes 1 --algo dapo"


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(tiny_model(), folder, *OPTIONS.split(), "--no-overlong-filter")
    return folder


def at(run, step):
    return run / "checkpoints" / f"step-{step:06d}"


def branch(checkpoint, out, *flags):
    assert call(train_grpo.main, ["--from-checkpoint", checkpoint, "--out", out, *flags]) == 0
    return metrics(out)


def test_every_episode_has_a_score_however_few_are_logged(whole):
    scores = list(read_scores(whole))
    for row in metrics(whole):
        for split, metric in (("train", "reward/mean"), ("eval", "eval/reward")):
            rewards = [one["reward"] for one in scores if (one["step"], one["split"]) == (row["step"], split)]
            assert len(rewards) == (row.get("episode/count", 0) if split == "train" else 10 * (metric in row))
            assert not rewards or sum(rewards) / len(rewards) == pytest.approx(row[metric])
    (logged,) = runs.episodes(whole, 1)
    assert any((one["task_id"], one["reward"]) == (logged.task_id, logged.reward) for one in scores)


def test_a_resume_scores_each_episode_once(whole, tiny_model, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("step-00000[34]"))
    with (run / "scores.jsonl").open("a") as file:
        file.write('{"step": 5, "spl')
    train(tiny_model(), run, *OPTIONS.split(), "--no-overlong-filter")
    assert (run / "scores.jsonl").read_text() == (whole / "scores.jsonl").read_text()


def test_the_budget_ends_a_run_after_the_step_that_reaches_it_also_across_a_resume(tiny_model, tmp_path, capsys):
    first, second = (row["tokens/sampled"] for row in train(tiny_model(), tmp_path, "--max-sampled-tokens", 9999))
    assert "short of --max-sampled-tokens" in capsys.readouterr().out
    manifest = at(tmp_path, 2) / "manifest.json"  # As an earlier release left it.
    manifest.write_text(
        json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "sampled_tokens"})
    )
    for _ in range(2):
        rows = train(
            tiny_model(), tmp_path, "--steps", 9, "--eval-every", 5, "--max-sampled-tokens", first + second + 1
        )
        assert [row["step"] for row in rows] == [1, 2, 3] and "eval/reward" in rows[-1]
    assert rows[-1]["tokens/sampled_total"] == first + second + rows[-1]["tokens/sampled"]


def test_a_branch_with_no_change_ends_on_the_same_weights_and_outlives_its_checkpoint(whole, tmp_path):
    source = shutil.copytree(whole, tmp_path / "source")
    branch(at(source, 2), tmp_path / "branch", "--steps", 3)
    shutil.rmtree(source)
    rows = branch(at(source, 2), tmp_path / "branch", "--steps", 4)
    assert_same_weights(tmp_path / "branch" / "model", whole / "model")
    assert rows[-1]["tokens/sampled_total"] == metrics(whole)[-1]["tokens/sampled_total"]
    assert Record.read(tmp_path / "branch").id != Record.read(whole).id


def test_a_branch_records_what_it_changes_and_is_then_a_run_like_any_other(whole, tmp_path):
    branch(at(whole, 3), tmp_path, "--algo", "dr_grpo", "--lr", 0)
    record = Record.read(tmp_path)
    assert {"step": 3, "flag": "lr", "old": 1e-3, "new": 0} in record.changes
    assert [record.flags[name] for name in ("advantage", "clip_high", "group_size")] == ["dr_grpo", 0.2, 4]
    with pytest.raises(UserError, match="--lr was 0.0, now 0.5"):
        branch(at(whole, 3), tmp_path, "--lr", 0.5, "--steps", 5)


def test_a_branch_is_refused_in_another_runs_folder_or_from_what_is_no_checkpoint(whole, tmp_path):
    for checkpoint, out, expected in [
        (at(whole, 2), whole, "no branch of"),
        (at(whole, 9), tmp_path, r"\[1, 2, 3, 4\]"),
    ]:
        with pytest.raises(UserError, match=expected):
            branch(checkpoint, out)
    with pytest.raises(UserError, match="is a checkpoint.*--from-checkpoint"):
        train(at(whole, 2), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("step", [2, None])
def test_a_saved_step_scores_as_it_did_in_training(step, whole, tmp_path):
    call(rollout.main, ["--run", whole, "--out", tmp_path, *(["--model", at(whole, step)] if step else [])])
    assert metrics(tmp_path)[0]["eval/reward"] == metrics(whole)[step or 4]["eval/reward"]


def test_other_tasks_replace_a_runs_own(tiny_model, tmp_path):
    own, other = (
        runs.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(9)]) for name in "ab"
    )
    train(tiny_model(), tmp_path / "run", "--data", own, "--eval-data", own, "--steps", 1)
    call(rollout.main, ["--run", tmp_path / "run", "--data", other, "--out", tmp_path / "scored"])
    assert {episode.task["text"][0] for episode in runs.episodes(tmp_path / "scored", 0, "eval")} == {"b"}
