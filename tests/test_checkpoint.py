"""Stopping a run in every way, and carrying on."""

import gc
import json
import os
import pty
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime

import pytest
import runs
from runs import assert_same_weights, episodes, metrics, sampled, train
from tiny import CHATML
from transformers import AutoModelForCausalLM, AutoTokenizer

import checkpoint
import rollout
from episode import Episode, Turn
from verbatim.run.metrics import summarise_evaluation
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow

PPO_WITH_KL = ["--algo", "ppo", "--kl-coef", 0.1, "--critic-lr", 1e-3, "--mini-batch-prompts", 1]
SAVING = ["--save-every", 1, "--prompts-per-step", 5]  # each step is one epoch of the 5 tasks


def learned(rows):
    return [
        {name: value for name, value in row.items() if not name.startswith(("time/", "speed/", "memory/"))}
        for row in rows
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(tiny_model(), out, "--steps", 3, "--save-every", 1)
    return out


@pytest.fixture
def run(finished, tmp_path):
    """A copy of a run of 3 steps, with checkpoints 2 and 3."""
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("extra", [[], PPO_WITH_KL, ["--lora-rank", 2, "--kl-coef", 0.1, "--offload"]], ids=str)
def test_an_extended_run_equals_one_that_never_stopped(extra, tiny_model, tmp_path, capsys):
    options = [*SAVING, "--group-size", 2, "--lr-warmup-steps", 3, "--eval-every", 2, "--eval-tasks", 2, *extra]
    whole = train(tiny_model(), tmp_path / "whole", *options, "--steps", 4)
    train(tiny_model(), tmp_path / "parts", *options, "--steps", 2)
    capsys.readouterr()
    assert learned(train(tiny_model(), tmp_path / "parts", *options, "--steps", 4)) == learned(whole)
    assert "after step 2" in capsys.readouterr().out  # starting again would also end on the same bits
    assert_same_weights(tmp_path / "parts" / "model", tmp_path / "whole" / "model")
    assert {turn.weight_version for episode in episodes(tmp_path / "parts", 3) for turn in episode.turns} == {2}
    assert sorted(path.name for path in (tmp_path / "parts" / "checkpoints").iterdir()) == [
        "step-000003",
        "step-000004",
    ]


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, run, finished, tiny_model, capsys):
    newest = run / "checkpoints" / "step-000003"
    file = newest / "manifest.json" if damage == "manifest" else next(newest.glob("*.safetensors"))
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if damage == "flip" else data[: len(data) // 2])
    if damage == "delete":
        file.unlink()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    assert learned(train(tiny_model(), run, "--steps", 3)) == learned(metrics(finished))
    output = capsys.readouterr().out
    assert f"{newest} is damaged" in output and "after step 2" in output
    assert_same_weights(run / "model", finished / "model")
    assert newest.with_suffix(".damaged").is_dir()


def test_with_no_sound_checkpoint_nothing_is_started_again(run, tiny_model):
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    with pytest.raises(UserError, match="no sound checkpoint"):
        train(tiny_model(), run, "--steps", 4)
    assert len(metrics(run)) == 3


def test_a_checkpoint_holds_no_pickle(run, tiny_model, monkeypatch, capsys):
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".safetensors", ".json"}
    monkeypatch.setattr("pickle.load", None)
    monkeypatch.setattr("torch.load", None)
    assert len(train(tiny_model(), run, "--steps", 4)) == 4
    assert "after step 3" in capsys.readouterr().out


def test_a_disk_that_fills_in_mid_save_leaves_the_only_checkpoint_whole(finished, tiny_model, tmp_path):
    options = ["--save-every", 1, "--keep-checkpoints", 1]
    train(tiny_model(), tmp_path, *options, "--steps", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))  # the kernel refuses a write, as on a full disk
    try:
        with pytest.raises(UserError, match="cannot save .*step-000002.*too large.*Make room"):
            train(tiny_model(), tmp_path, *options, "--steps", 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert learned(train(tiny_model(), tmp_path, *options, "--steps", 3)) == learned(metrics(finished))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (["--lr", 0.5, "--seed", 7], "--lr was 0.001, now 0.5; --seed was 0, now 7"),
        (["--retokenize"], "--retokenize was False"),
        (["--algo", "ppo"], "--algo was grpo"),
    ],
)
def test_flags_that_conflict_are_refused_by_name(extra, expected, run, tiny_model):
    before = contents(run)
    with pytest.raises(UserError, match=expected):
        train(tiny_model(), run, "--steps", 4, *extra)
    assert contents(run) == before


def test_fewer_steps_than_were_done_are_refused(run, tiny_model):
    with pytest.raises(UserError, match="already at step 3"):
        train(tiny_model(), run, "--steps", 2)
    assert len(metrics(run)) == 3


@pytest.mark.parametrize(
    ("name", "expected"), [("notes.txt", "holds other files"), ("config.json", "not a run folder")]
)
def test_a_folder_of_other_files_is_left_alone(name, expected, tiny_model, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=expected):
        train(tiny_model(), tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_the_templates_date_is_kept_across_a_resume(tiny_model, tmp_path):
    template, out = tmp_path / "dated.jinja", tmp_path / "run"
    template.write_text("{{ strftime_now('%Y') }}" + AutoTokenizer.from_pretrained(tiny_model()).chat_template)
    train(tiny_model(), out, "--chat-template", template, "--steps", 1)
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"started": "1999-12-31T23:59:59"}))
    train(tiny_model(), out, "--chat-template", template)
    years = [AutoTokenizer.from_pretrained(tiny_model()).decode(sampled(out, step)[0][0][0])[:4] for step in (1, 2)]
    assert years == [str(datetime.fromisoformat(config["started"]).year), "1999"]
    template.write_text(template.read_text() + "!")
    with pytest.raises(UserError, match="text of --chat-template has changed"):
        train(tiny_model(), out, "--chat-template", template, "--steps", 3)


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]])
def test_any_checkpoint_exports(lora, tiny_model, tmp_path):
    train(tiny_model(), tmp_path / "short", "--steps", 1, *lora)
    train(tiny_model(), tmp_path / "long", "--save-every", 1, *lora)
    arguments = [tmp_path / "long" / "checkpoints" / "step-000001", tmp_path / "exported"]
    runs.call(checkpoint.main, arguments)
    assert_same_weights(tmp_path / "exported", tmp_path / "short" / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "exported").state_dict()
    base = runs.weights(tiny_model())
    name = "model.layers.0.mlp.up_proj.weight"
    assert loaded[name].equal(runs.weights(tmp_path / "short" / "model")[name])
    assert not loaded[name].equal(base[name])
    assert (tmp_path / "exported-adapter" / "adapter_config.json").exists() == bool(lora)
    with pytest.raises(UserError, match="already holds files"):
        runs.call(checkpoint.main, arguments)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_the_last_finished_step(name, finished, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_ACTION", name)
    monkeypatch.setenv("TOY_METRICS", str(tmp_path / "metrics.jsonl"))
    arguments = runs.flags(tiny_model(), tmp_path, "--steps", 3, env="Meddles")
    assert runs.call(runs.train_grpo.main, arguments) == 128 + getattr(signal, name)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert not (tmp_path / "model").exists()
    train(tiny_model(), tmp_path, "--steps", 3, env="Meddles")
    assert_same_weights(tmp_path / "model", finished / "model")


def test_an_env_that_goes_down_costs_no_finished_step(finished, tiny_model, tmp_path, monkeypatch):
    options = ["--steps", 3, "--eval-every", 3, "--step-retry-seconds", 0]
    monkeypatch.setenv("TOY_METRICS", str(tmp_path / "metrics.jsonl"))
    monkeypatch.setenv("TOY_DOWN_IN", "train")
    with pytest.raises(UserError, match="episodes failed"):
        train(tiny_model(), tmp_path, *options, env="GoesDown")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    monkeypatch.delenv("TOY_DOWN_IN")
    rows = train(tiny_model(), tmp_path, *options, env="GoesDown")
    assert [row["step"] for row in rows] == [0, 1, 2, 3] and "eval/reward" in rows[3]
    assert_same_weights(tmp_path / "model", finished / "model")


def test_extending_a_run_keeps_the_users_copies_and_takes_another_spelling_of_a_path(run, tiny_model):
    copies = [shutil.copytree(run / "model", run / name) for name in ("model.old", "model.partial")]
    before = list(map(contents, copies))
    assert len(train(f"{tiny_model()}/", run, "--steps", 4)) == 4
    assert list(map(contents, copies)) == before


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.001)


def stop_while_it_exists(path, process):
    """A write is brief, so one that has ended by the time of the stop is passed over."""
    while True:
        wait_for(path.exists, process)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if path.exists():
            return
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("kills", "extra"),
    [
        (2, PPO_WITH_KL),
        pytest.param(10, [], marks=pytest.mark.long),
        pytest.param(10, PPO_WITH_KL, marks=pytest.mark.long),
        pytest.param(10, ["--engine", "vllm"], marks=pytest.mark.long),
    ],
    ids=["short", "grpo", "ppo_with_kl", "grpo_on_vllm"],
)
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(kills, extra, tiny_model, tmp_path):
    whole, killed, rng = tmp_path / "whole", tmp_path / "killed", random.Random(0)
    options = ["--steps", 8 * kills, "--save-every", 2, "--keep-checkpoints", 1, "--eval-every", 4, *extra]
    runs.run(runs.flags(tiny_model(), whole, *options))
    step_seconds = metrics(whole)[-1]["time/step"]
    aside, mid_save = killed / "checkpoints" / "partial", 0
    for kill in range(kills):
        process = runs.start(runs.flags(tiny_model(), killed, *options))
        next(line for line in process.stdout if line.startswith("step"))
        if kill == 0:
            gc.collect()
            with pytest.raises(UserError, match="in use by a running process"):
                train(tiny_model(), killed, *options)
        time.sleep(rng.uniform(0, 3 * step_seconds))
        if kill % 2:
            wait_for(lambda: not aside.exists(), process)
            stop_while_it_exists(aside, process)
        process.kill()
        runs.finish(process, -signal.SIGKILL)
        mid_save += aside.exists()
    runs.run(runs.flags(tiny_model(), killed, *options))
    assert mid_save and [row["step"] for row in metrics(killed)] == list(range(8 * kills + 1))
    assert learned(metrics(killed)) == learned(metrics(whole))
    assert_same_weights(killed / "model", whole / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kept"),
    [("--keep-best --keep-checkpoints 1", [2, 4]), ("--keep-checkpoints -1 --save-every 1", [1, 2, 3, 4])],
)
def test_which_checkpoints_are_kept(flags, kept, tiny_model, tmp_path, monkeypatch):
    scores = iter([0.9, 0.2, 0.5, 0.5, 0.1])
    monkeypatch.setattr(rollout.Rollout, "evaluate", lambda *_: ([], {"eval/reward": next(scores)}))
    runs.train(tiny_model(), tmp_path, "--steps", 4, "--eval-every", 1, "--max-turns", 1, *flags.split())
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-{step:06d}" for step in kept]
    with pytest.raises(UserError, match="is a checkpoint. Make a model of it with `python checkpoint.py .*step-000004"):
        runs.train(tmp_path / "checkpoints" / "step-000004", tmp_path / "next")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "kept", "best"),
    [("--lr 1e-4", [1, 5], 1), ("--max-turn-tokens 2", [1, 4, 5], 4), ("--eval-tasks 2", [1, 4, 5], 4)],
)
def test_only_evaluations_of_the_same_thing_compete(change, kept, best, tiny_model, tmp_path, monkeypatch, capsys):
    scores = iter([0.0, 0.9, 0.8, 0.2, 0.3, 0.1])
    monkeypatch.setattr(rollout.Rollout, "evaluate", lambda *_: ([], {"eval/reward": next(scores)}))
    flags = "--eval-every 1 --max-turns 1 --keep-best --keep-checkpoints 1".split()
    runs.train(tiny_model(), tmp_path, *flags, "--steps", 2)
    runs.train(tiny_model(), tmp_path, *flags, "--steps", 4, *change.split(), "--allow-changes")
    capsys.readouterr()
    runs.train(tiny_model(), tmp_path, *flags, "--steps", 5, *change.split())
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-{step:06d}" for step in kept]
    assert f"the best evaluation is that of {tmp_path}/checkpoints/step-{best:06d}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_checkpoint_is_exported_with_the_template_that_it_was_trained_with(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    file = tmp_path / "template.jinja"
    for step, word in enumerate(["one", "two", "three"], 1):
        file.write_text(f"{word} {{{{ mood }}}} {CHATML}")
        template = ["--chat-template", file, "--chat-template-kwargs", json.dumps({"mood": step})]
        flags = ["--steps", step, "--max-turns", 1, "--keep-checkpoints", -1, "--allow-changes"]
        runs.train(tiny_model(), tmp_path / "run", *template, *flags)
    for step, word in enumerate(["one", "two", "three"], 1):
        runs.call(checkpoint.main, [tmp_path / "run" / "checkpoints" / f"step-{step:06d}", tmp_path / word])
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / word)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        assert prompt.startswith(f"{word} {step}<|im_start|>user")


@pytest.mark.parametrize(
    ("rewards", "best"),
    [
        ([[1, 1, 0, 0], [1, 1, None, None]], 1),
        ([[1, 1, None, None], [1, 1, 1, 0]], 2),
        ([[-1, -1, -9, -9], [-1, -1, None, None]], 1),
        ([[1, 0, 0, None], [1, 1, 0, None]], 2),
    ],
)
def test_an_evaluation_gains_nothing_by_its_failures(rewards, best, tiny_model, tmp_path, monkeypatch, capsys):
    scores = iter([rewards[0], *rewards])

    def evaluate(*_):
        turns = [[] if reward is None else [Turn.of([1], [2], reward=reward)] for reward in next(scores)]
        return [], summarise_evaluation([Episode(group, turns=own) for group, own in enumerate(turns)], 1, 1.0)

    monkeypatch.setattr(rollout.Rollout, "evaluate", evaluate)
    train(tiny_model(), tmp_path, "--keep-best", "--eval-every", 1)
    assert f"best evaluation is that of {tmp_path}/checkpoints/step-00000{best}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_whose_terminal_closes_saves(tiny_model, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, runs.ROOT / "train_grpo.py", *runs.flags(tiny_model(), tmp_path, "--steps", 9999)]
    process = subprocess.Popen(command, env=runs.environment(), preexec_fn=lambda: os.login_tty(theirs))
    os.close(theirs)
    try:
        with open(ours, "rb", buffering=0) as terminal:
            next(line for line in terminal if b"reward" in line)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert (tmp_path / "checkpoints" / f"step-{runs.metrics(tmp_path)[-1]['step']:06d}").is_dir()
