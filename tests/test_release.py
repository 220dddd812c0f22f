"""The runs that earlier releases stored still open.

tests/releases has a folder for each release, named for its commit, with a run of two steps that the release itself made
and that run's flags. The runs share one model.

    8d6a730  PPO on all weights. It finished, so it has a model/.
    0e4f9e4  PPO with LoRA and a cosine schedule. A signal stopped it after two steps of four.
    0fa586f  Roles, LoRA, partial rollouts and a held-out split of --data. It was stopped in the same way.
"""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import report
import runs
import torch
from safetensors.torch import load_file
from tiny import ROOT

import checkpoint
import train_grpo
import train_sft
from episode import Episode
from verbatim.user_error import UserError

RELEASES = ROOT / "tests" / "releases"
COMMITS = ("8d6a730", "0e4f9e4", "0fa586f")
RUN = Path("run")
CHECKPOINT = RUN / "checkpoints" / "step-000002"
MANUAL_FLAGS = (RELEASES / "0fa586f" / "manual_flags.txt").read_text().splitlines()  # A script, and then its flags.


@pytest.fixture(params=COMMITS)
def release(request, tmp_path, monkeypatch):
    """Work in a copy of a release's folder, since its run's flags name paths that are relative to it."""
    folder = shutil.copytree(RELEASES / request.param, tmp_path / "release")
    shutil.copytree(RELEASES / "model", folder / "model")
    shutil.copy(RELEASES / "noise.py", folder)
    monkeypatch.chdir(folder)


def only(commit):
    return pytest.mark.parametrize("release", [commit], indirect=True)


def resume(*flags):
    assert runs.call(train_grpo.main, [*Path("flags.txt").read_text().split(), *flags]) == 0


def logged(name):
    """The lines of an episode file, read without any code of ours."""
    return [json.loads(line) for line in (RUN / "episodes" / f"{name}.jsonl").read_text().splitlines()]


def tensors_of(folder):
    (shard,) = folder.glob("*.safetensors")
    return load_file(shard)


def stored_weights():
    """The policy's weights in the stored checkpoint, with any adapters merged into the starting model by hand."""
    flags = json.loads((RUN / "config.json").read_text())["flags"]
    stored = tensors_of(CHECKPOINT)
    weights = {}
    for name, start in runs.weights(Path("model")).items():
        key = f"policy.model.{name}"
        down = stored.get(key.removesuffix("weight") + "lora_A.default.weight")
        up = stored.get(key.removesuffix("weight") + "lora_B.default.weight")
        if not flags["lora_rank"]:
            weights[name] = stored[key]
        elif down is None:
            weights[name] = start
        else:
            weights[name] = start + flags["lora_alpha"] / flags["lora_rank"] * up @ down
    return weights


def assert_holds(model_folder, weights):
    torch.testing.assert_close(runs.weights(model_folder), weights, atol=1e-6, rtol=0)  # A step moves them by 1e-3.


def test_a_resume_restores_the_stored_weights(release):
    expected = stored_weights()
    shutil.rmtree(RUN / "model", ignore_errors=True)
    resume("--steps", 2, "--allow-changes")  # No step remains, so the run exports what it has loaded.
    assert_holds(RUN / "model", expected)


def test_a_stored_run_trains_on(release):
    rows_before = runs.metrics(RUN)
    before = tensors_of(CHECKPOINT)
    resume("--steps", 4)
    rows = runs.metrics(RUN)
    for row_before, row in zip(rows_before, rows[:3], strict=True):
        assert row_before.items() <= row.items()  # A resume adds an evaluation that the signal cut off.
    assert [(row["step"], row["episode/trained"]) for row in rows[3:]] == [(3, 4), (4, 4)]

    after = tensors_of(RUN / "checkpoints" / "step-000004")
    trained = [name.removesuffix(".step") for name in before if name.endswith(".step")]
    assert trained
    for name in trained:
        assert after[f"{name}.step"] == 2 * before[f"{name}.step"], name  # AdamW has counted on from where it was.
        assert 0 < (after[name] - before[name]).abs().max() < 0.01, name


@only("0fa586f")
def test_the_groups_in_flight_are_each_trained_once(release):
    """The tasks are those that the release itself trained when it resumed this run."""
    in_flight = ["Game 10", "Game 7"]  # The first step drew the one, and the third the other.
    not_yet_drawn = ["Game 5", "Game 4"]
    resume()
    trained = [episode["task"]["prompt"] for episode in logged("step-000003") + logged("step-000004")]
    assert sorted(trained) == sorted(2 * (in_flight + not_yet_drawn))  # A group has two episodes.


@only("0fa586f")
def test_the_same_questions_stay_held_out_when_the_data_grows(release):
    with Path("rows.jsonl").open("a") as rows:
        rows.writelines(f'{{"prompt": "Game {number}"}}\n' for number in range(20, 40))
    resume("--allow-changes")
    held_out = {episode["task"]["prompt"] for episode in logged("eval-000004")}
    had_before = {f"Game {number}" for number in range(20)}
    assert held_out & had_before == {"Game 18", "Game 19"}


def test_a_stored_checkpoint_exports(release):
    runs.call(checkpoint.main, [CHECKPOINT, "exported"])
    assert_holds(Path("exported"), stored_weights())


def test_a_stored_run_is_reported_whole(release):
    report.main([str(RUN)])
    page = (RUN / "report.html").read_text()
    data, _ = json.JSONDecoder().raw_decode(page, page.index('{"charts":'))
    (shown,) = data["runs"]
    keys, values = shown["rows"].values()
    assert [dict(zip(keys[kind], row, strict=True)) for kind, *row in values] == runs.metrics(RUN)
    assert shown["episodes"].keys() == {file.stem for file in RUN.glob("episodes/*.jsonl")}
    for name, episodes in shown["episodes"].items():
        assert [episode["messages"] for episode in episodes] == [episode["messages"] for episode in logged(name)]


def test_sft_reads_a_stored_runs_episodes(release, capsys):
    flags = "--model model --data run/episodes --out sft --dtype float32 --steps 1 --prompts-per-step 8 --eval-every 0"
    assert runs.call(train_sft.main, flags.split()) == 0
    (row,) = runs.metrics(Path("sft"))
    assert "8 train conversations" in capsys.readouterr().out
    assert row["episode/skipped"] == 0
    assert row["train/loss"] == pytest.approx(5.95, abs=0.2)  # The model is random, and has e ** 5.95 tokens.


def test_a_stored_episode_keeps_every_key(release):
    for stored in logged("step-000002"):
        again = json.loads(Episode.from_json(json.dumps(stored)).to_json())
        for stored_turn, turn in zip(stored.pop("turns"), again["turns"], strict=True):
            assert stored_turn.items() <= turn.items()
        assert stored.items() <= again.items()


def forget_flag(name):
    config = json.loads((RUN / "config.json").read_text())
    del config["flags"][name]
    (RUN / "config.json").write_text(json.dumps(config))


@pytest.mark.slow
@only("8d6a730")
@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("entropy_coef", ["--entropy-coef", 0.5], "--entropy-coef was 0.0, now 0.5"),
        ("max_grad_norm", ["--max-grad-norm", 0], "--max-grad-norm was 1.0, now 0.0"),
        ("retokenize", ["--retokenize"], "--retokenize was False, now True"),
    ],
)
def test_a_flag_that_a_saved_run_lacks_counts_as_its_old_behaviour(name, given, expected, release):
    forget_flag(name)
    with pytest.raises(UserError, match=expected):
        resume(*given, "--steps", 3)
    resume("--steps", 3)


@only("8d6a730")
def test_a_preset_cannot_switch_on_a_flag_that_a_saved_run_lacks(release, monkeypatch):
    forget_flag("entropy_coef")
    monkeypatch.setitem(train_grpo.PRESETS["ppo"], "entropy_coef", 0.5)
    with pytest.raises(UserError, match="--entropy-coef was 0.0, now 0.5"):
        resume("--steps", 3)


@pytest.mark.parametrize("line", MANUAL_FLAGS, ids=lambda line: line.split()[0])
def test_each_flag_that_the_released_manual_shows_is_still_there(line, capsys):
    script, *released = line.split()
    with pytest.raises(SystemExit):
        importlib.import_module(script).main(["--help"])
    offered = re.findall(r"(?:^  |, )(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(released) - set(offered) == set()
