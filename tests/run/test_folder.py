"""Neither an env's oddities, nor a resume, nor a full disk spoils a run's folder."""

import gc
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from runs import episodes, metrics, train
from safetensors.torch import load_file, save_file
from tiny import ROOT

import checkpoint
import rollout
import train_sft
from chat_template import ChatTemplate
from verbatim.data.supervised import _episode_files
from verbatim.run.folder import RunFolder
from verbatim.run.inputs import Inputs
from verbatim.run.log import RunLog
from verbatim.run.record import Record
from verbatim.training.policy import Policy
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow

sys.path.insert(0, str(ROOT / "scripts"))


def odd(name):
    return ["--env", f"{ROOT / 'tests' / 'helpers' / 'odd_envs.py'}:{name}"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def strict_json(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(tiny_model(), out, "--steps", 3, "--save-every", 2)
    return out


@pytest.fixture
def run(finished, tmp_path):
    """A copy of a run of 3 steps, with checkpoints 2 and 3."""
    return shutil.copytree(finished, tmp_path / "run")


def test_relative_paths_hold_when_an_env_changes_folder(tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "base").symlink_to(tiny_model())
    for steps in (1, 2):
        monkeypatch.chdir(tmp_path)
        assert runs.call(runs.train_grpo.main, runs.flags("base", "out", *odd("Wanders"), "--steps", steps)) == 0
    os.chdir(tmp_path)
    flags = json.loads(Path("out/config.json").read_text())["flags"]
    assert (flags["out"], flags["model"], len(metrics(Path("out")))) == ("out", "base", 2)
    output = capsys.readouterr().out
    assert "resuming out after step 1" in output and "the model is in out/model" in output


MOVES_AT_IMPORT = """
import os
from toy_envs import Noise
os.chdir(os.path.dirname(__file__))
class Moved(Noise):
    def reset(self, task):
        return open("prompt.txt").read()
"""


@pytest.mark.parametrize("main", [runs.train_grpo.main, rollout.main], ids=["train_grpo", "rollout"])
def test_they_also_hold_when_it_moves_at_import_and_so_do_its_own(main, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("base").symlink_to(tiny_model())
    shutil.copy(ROOT / "chat_templates" / "chatml.jinja", "mine.jinja")
    Path("own").mkdir()
    Path("own/prompt.txt").write_text("Hello")
    files = [f"own/{main.__module__}_{name}.py" for name in ("first", "second")]
    for file in files:
        Path(file).write_text(MOVES_AT_IMPORT)
    runs.write_jsonl(Path("rows.jsonl"), [{"env_class": f"{file}:Moved"} for file in files])
    options = "--model base --out out --data rows.jsonl --eval-data rows.jsonl --chat-template mine.jinja".split()
    options += "--engine transformers --dtype float32 --max-turns 1 --max-turn-tokens 2".split()
    if main is not rollout.main:
        options += ["--steps", 1, "--prompts-per-step", 1]
    runs.call(main, [*options, "--allow-envs", *files])
    assert [episode.messages[0]["content"] for episode in episodes(tmp_path / "out", 0, "eval")] == ["Hello"] * 2


def test_a_huge_reward_fails_only_its_episode_and_a_huge_metric_is_averaged(tiny_model, tmp_path):
    [row] = train(tiny_model(), tmp_path, *odd("Huge"), "--algo", "ppo", "--prompts-per-step", 5, "--steps", 1)
    assert (row["episode/failed"], row["env/Huge/size"], row["critic/skipped_updates"]) == (4, 1.5e308, 0)
    assert None not in row.values()
    assert all("reward 1e+308" in episode.error for episode in episodes(tmp_path, 1) if episode.failed)


@pytest.mark.parametrize("count", [1, 2])
def test_any_message_field_is_logged_as_it_was_given(count, tiny_model, tmp_path):
    options = [*odd("OddFields"), "--steps", 1]
    if count == 1:
        train(tiny_model(), tmp_path, *options)
    else:
        runs.run(runs.flags(tiny_model(), tmp_path, *options), count)
    logged = strict_json(tmp_path / "episodes" / "step-000001.jsonl")
    assert [episode["error"] for episode in logged] == [None] * 8
    message = logged[-1]["messages"][0]
    assert [message[key] for key in ("content", "notes", "itself")] == ["Hi ?", ["before"], "..."]
    assert [message[key] for key in ("odd", "long")] == ["<Unprintable>", "<int>"]
    assert logged[-1]["tools"][0]["function"] == {"name": "f", "description": "?", "limit": "inf"}


def test_the_users_files_are_neither_read_nor_removed(run, tiny_model):
    from verbatim.report.reading import read_run

    names = ["episodes/best-100.jsonl", "episodes/step-000002-good.jsonl", "episodes/step-9.jsonl"]
    names += ["checkpoints/step-1/notes", "checkpoints/step-9/notes", "checkpoints/step-000002-good/notes"]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    assert len(train(tiny_model(), run, "--steps", 4)) == 4
    assert [(run / name).read_text() for name in names] == ["mine"] * 6
    ours = [f"step-00000{step}" for step in (1, 2, 3, 4)]
    assert list(read_run(run, -1, 1, None)["episodes"]) == ours
    assert [Path(file).stem for file in _episode_files(run)] == ours


def lose_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")


def as_released(run, **flags):
    config = json.loads((run / "config.json").read_text())
    for key in ("has_saved", "trainer", "given", "deciding", "code", "evaluation", "context_tokens"):
        del config[key]
    config["flags"] |= flags
    (run / "config.json").write_text(json.dumps(config))


def rewrite_checkpoint(run, step, change, ranks):
    """It stays sound: its manifest gets the new hashes."""
    folder = run / "checkpoints" / f"step-{step:06d}"
    [file] = folder.glob("*.safetensors")
    tensors = load_file(file)
    change(tensors)
    save_file(tensors, file)
    (folder / "manifest.json").write_text(json.dumps({"sha256": checkpoint.Checkpoints(run, ranks)._hashes(folder)}))


@pytest.mark.parametrize("reason", ["few steps", "gone", "gone from a released run", "damaged", "no fit"])
def test_a_refused_resume_changes_nothing(reason, run, tiny_model, ranks):
    if reason.startswith("gone"):
        lose_checkpoints(run)
    if reason.endswith("released run"):
        as_released(run)
    if reason in ("damaged", "no fit"):
        (run / "checkpoints" / "step-000003" / "manifest.json").unlink()
    if reason == "damaged":
        (run / "checkpoints" / "step-000002" / "manifest.json").unlink()
    if reason == "no fit":
        rewrite_checkpoint(run, 2, lambda tensors: tensors.popitem(), ranks)
    before = contents(run)
    expected = {"few steps": "already at step 3", "no fit": "does not fit"}.get(reason, "no sound checkpoint")
    with pytest.raises(UserError, match=expected):
        train(tiny_model(), run, "--steps", 2 if reason == "few steps" else 4)
    assert contents(run) == before


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_killed_before_it_saved_starts_again_and_keeps_its_rows(is_released, tiny_model, tmp_path):
    def kill(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.Checkpoints, "save", kill)
        train(tiny_model(), tmp_path)
    if is_released:
        as_released(tmp_path, steps=5)
    before = metrics(tmp_path)
    assert len(train(tiny_model(), tmp_path)) == len(before) == 2
    assert strict_json(tmp_path / "dropped-metrics.jsonl") == before


def test_non_finite_weights_are_not_exported(run, tiny_model, tmp_path, monkeypatch):
    step = Policy.step

    def diverge(policy, *arguments):
        norm = step(policy, *arguments)
        list(policy.trained.values())[-1].detach().fill_(math.nan)
        return norm

    before = contents(run / "model")
    monkeypatch.setattr(Policy, "step", diverge)
    sft = ["--model", tiny_model(), "--data", run, "--out", tmp_path / "sft", "--steps", 1, "--eval-every", 0]
    with pytest.raises(UserError, match="inf or nan"):
        runs.call(train_sft.main, [*sft, "--prompts-per-step", 2])
    with pytest.raises(UserError, match="inf or nan"):
        runs.call(checkpoint.main, [tmp_path / "sft" / "checkpoints" / "step-000001", tmp_path / "exported"])
    with pytest.raises(UserError, match="inf or nan"):
        train(tiny_model(), run, "--steps", 4)
    assert contents(run / "model") == before
    assert not [*tmp_path.glob("*exported*"), *tmp_path.glob("sft/*model*")]


def test_two_ranks_refuse_to_export_non_finite_weights(run, tmp_path, ranks):
    def spoil(tensors):
        [name] = [name for name in tensors if name.endswith(".norm.weight")]
        tensors[name][-1] = math.inf

    rewrite_checkpoint(run, 3, spoil, ranks)
    process = runs.start([run / "checkpoints" / "step-000003", tmp_path / "exported"], 2, "checkpoint.py")
    assert "inf or nan, first in model.norm.weight" in runs.finish(process, None)
    assert not (tmp_path / "exported").exists()


def test_an_env_can_terminate_a_child_that_it_forked(tiny_model, tmp_path):
    options = [*odd("Terminates"), "--steps", 1, "--prompts-per-step", 1, "--group-size", 1, "--algo", "ppo"]
    assert train(tiny_model(), tmp_path, *options)[0]["env/Terminates/status"] == -signal.SIGTERM


@pytest.fixture
def claim(tiny_model, tmp_path, ranks):
    def claimed():
        args = runs.train_grpo.parse(runs.flags(tiny_model(), tmp_path))
        folder = RunFolder(args, ranks, "train_grpo", lambda name, saved: None)
        folder.claim(Inputs(args, ranks, ChatTemplate, None, args.model), {}, None)
        return folder

    return claimed


def test_a_forked_child_neither_holds_nor_frees_the_folder(claim):
    folder = claim()
    child = os.fork()
    if child == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    try:
        os.waitpid(child, os.WUNTRACED)
        with pytest.raises(UserError, match="in use"):
            claim()
        del folder
        gc.collect()
        claim()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_disk_that_fills_in_mid_row_leaves_whole_rows(claim, tmp_path, ranks, capsys):
    log = RunLog(claim(), ranks, 0, 0)
    log.step(1, {"a": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))  # The kernel refuses a write, as on a full disk.
    try:
        for step in (2, 1):
            with pytest.raises(OSError, match="too large"):
                log.step(step, {"a long name": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert metrics(tmp_path) == [{"step": 1, "a": 1}] and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(("name", "evaluated"), [("eval/failed", False), ("eval/reward", True), ("eval/loss", True)])
def test_only_a_score_counts_as_an_evaluation(name, evaluated, claim, ranks, capsys):
    folder = claim()
    RunLog(folder, ranks, 0, 0).step(1, {name: 1, "episode/retried_steps": 2})
    assert RunLog(folder, ranks, 0, 0, done=1).evaluated == evaluated
    assert "(episode/retried_steps 2)" in capsys.readouterr().out


@pytest.mark.parametrize("call", ["sys.exit(0)", "exit()"])
def test_an_env_that_exits_is_named_and_help_still_succeeds(call, tmp_path):
    file = tmp_path / "quits.py"
    file.write_text(f"import sys\n{call}\n")
    output = runs.run(["--env", f"{file}:Env", "--engine", "transformers"], script="rollout.py", status=1)
    assert str(file) in output and "line 2" in output
    assert subprocess.run([sys.executable, ROOT / "rollout.py", "--help"], capture_output=True).returncode == 0


@pytest.mark.slow
def test_allow_changes_keeps_the_optimizer_and_the_step_and_records_each_change(tiny_model, tmp_path):
    from safetensors.torch import load_file

    files = [runs.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(9)]) for name in "ab"]
    run = tmp_path / "run"
    runs.train(tiny_model(), run, "--data", files[0], "--eval-every", 2)
    changed = ["--data", files[1], "--eval-every", 2, "--steps", 3, "--lr", 1e-4, "--max-turns", 2]
    with pytest.raises(UserError, match="--lr was 0.001, now 0.0001.*--allow-changes"):
        runs.train(tiny_model(), run, *changed)
    for fixed in (["--lora-rank", 2], ["--algo", "ppo"], ["--model", tiny_model("qwen3")]):
        with pytest.raises(UserError, match="Even --allow-changes cannot help"):
            runs.train(tiny_model(), run, *changed, "--allow-changes", *fixed)

    rows = runs.train(tiny_model(), run, *changed, "--allow-changes")
    assert [row["policy/lr"] for row in rows[1:]] == [1e-3, 1e-3, 1e-4]
    (held_out,) = {episode.task["text"] for episode in runs.episodes(run, 3, "eval")}
    assert held_out[0] == "b" and held_out not in {episode.task["text"] for episode in runs.episodes(run, 3)}
    state = load_file(next((run / "checkpoints" / "step-000003").glob("*.safetensors")))
    assert {float(value) for name, value in state.items() if name.endswith(".step")} == {3}

    runs.train(tiny_model(), run, *changed, "--steps", 4)  # These are the run's own flags now.
    config = json.loads((run / "config.json").read_text())
    assert {"step": 2, "flag": "lr", "old": 1e-3, "new": 1e-4} in config["changes"] and len(config["changes"]) == 3
    assert [Record.read(run).at(step).flags["max_turns"] for step in (2, 3)] == [3, 2]


@pytest.mark.slow
def test_what_a_resume_says_of_other_data_is_true(tiny_model, tmp_path, capsys):
    a, b = [runs.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(9)]) for name in "ab"]

    def resumed(step, *flags):
        runs.train(tiny_model(), tmp_path / "run", "--steps", step, "--max-turns", 1, "--allow-changes", *flags)
        return capsys.readouterr().out

    resumed(1, "--data", a, b)
    with pytest.raises(UserError, match="b.jsonl has no held-out question that these weights have not been trained on"):
        resumed(2, "--data", b, "--eval-every", 1)
    assert "has changed" not in resumed(2, "--data", b)
    runs.write_jsonl(b, [{"text": f"b{n}"} for n in range(60)])
    assert "b.jsonl has changed" in resumed(3, "--data", b, "--eval-every", 1)
    assert all(int(episode.task["text"][1:]) >= 9 for episode in episodes(tmp_path / "run", 3, "eval"))
