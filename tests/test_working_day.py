"""Flags from files and sweeps, changing course, the best checkpoint, progress, and playing an env by hand."""

import io
import json
import os
import pty
import select
import subprocess
import sys
import time

import pytest
import runs
import yaml
from tiny import CHATML, ROOT

import checkpoint
import rollout
import train_grpo
from episode import Episode, Turn
from verbatim.run.changes import flags_at
from verbatim.run.spread import spread_of
from verbatim.user_error import UserError


def parse(*words):
    return train_grpo.parse("", ["--env", "calculator", *map(str, words)])


def test_a_file_holds_flags_as_they_are_typed(tmp_path):
    (tmp_path / "inner").write_text("--algo dapo --lr 3e-4")
    lines = [
        "# It's a comment.",
        f"@{tmp_path}/inner --steps 7 \\",
        """--env-kwargs '{"a": "b # c"}'  # More.""",
        "--stop x#y",
    ]
    (tmp_path / "flags").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    args = parse("--steps", 1, f"@{tmp_path}/flags", "--lr", 0.5, "--stop", "@end", "@@")
    assert (args.steps, args.lr, args.clip_high, args.env_kwargs) == (7, 0.5, 0.28, {"a": "b # c"})
    assert args.stop == ["x#y", "@end", "@@"]


@pytest.mark.parametrize(
    ("text", "expected"), [(None, "No such file"), ("--out 'a", "quotation"), ("@flags", "itself")]
)
def test_a_bad_file_of_flags_is_named(text, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if text:
        (tmp_path / "flags").write_text(text)
    with pytest.raises(SystemExit):
        parse("@flags")
    error = capsys.readouterr().err
    assert expected in error and "flags" in error


def sweep_words(values):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    return create_sweep_command_args({"args": {name: {"value": value} for name, value in values.items()}})["args"]


def test_every_kind_of_value_parses_as_wandb_writes_it():
    values = dict(max_turns=3, retokenize=False, batched=True, overlong_filter=False, lr=1e-5, mini_batch_prompts=None)
    values |= dict(data=["a.jsonl", "b.jsonl"], data_weights=[3, 1], env_kwargs={"on": True, "x": None}, group_size=4.0)
    values |= dict(reward_weights=[1, -1e-5])
    args = parse("--retokenize", "--algo", "dapo", "--mini-batch-prompts", 2, *sweep_words(values))
    assert {name: getattr(args, name) for name in values} == values
    assert parse("--retokenize=False", "--retokenize").retokenize and parse("--stop=[1]").stop == ["[1]"]


@pytest.mark.slow
def test_each_trial_of_the_shipped_sweep_gets_its_own_folder_and_logs_to_its_run(tiny_model, tmp_path, monkeypatch):
    import wandb

    sweep = yaml.safe_load((ROOT / "scripts" / "recipes" / "sweep.yaml").read_text())
    monkeypatch.chdir(tmp_path)
    for name, value in dict(
        SWEEP_ID="abc", PROJECT="demo", MODE="offline", CONFIG_DIR=".", CACHE_DIR=".", DATA_DIR="."
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    small = ["--model", tiny_model(), *runs.SMALL, *"--steps 1 --eval-every 1 --eval-tasks 1".split()]
    for trial in (0, 1):
        monkeypatch.setenv("WANDB_RUN_ID", f"trial{trial}")
        values = {
            name: one["values"][trial] if "values" in one else one["value"] for name, one in sweep["parameters"].items()
        }
        wandb.teardown()
        assert runs.call(train_grpo.main, [*sweep_words(values), *small]) == 0
        folder = tmp_path / "runs" / "sweep-abc" / f"trial{trial}"
        assert json.loads((folder / "config.json").read_text())["flags"]["retokenize"] == bool(trial)
        assert sweep["metric"]["name"] in runs.metrics(folder)[-1]
        assert list(folder.glob(f"wandb/offline-run-*/run-trial{trial}.wandb"))
    wandb.teardown()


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
    assert [flags_at(config, step)["max_turns"] for step in (2, 3)] == [3, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kept"),
    [("--keep-best --keep-checkpoints 1", [2, 4]), ("--keep-checkpoints -1 --save-every 1", [1, 2, 3, 4])],
)
def test_which_checkpoints_are_kept(flags, kept, tiny_model, tmp_path, monkeypatch):
    scores = iter([0.9, 0.2, 0.5, 0.5, 0.1])
    monkeypatch.setattr(rollout.Collector, "evaluate", lambda self: ([], {"eval/reward": next(scores)}))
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
    monkeypatch.setattr(rollout.Collector, "evaluate", lambda self: ([], {"eval/reward": next(scores)}))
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


@pytest.mark.slow
def test_what_a_resume_says_of_other_data_is_true(tiny_model, tmp_path, capsys):
    a, b = [runs.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(9)]) for name in "ab"]

    def resumed(step, *flags):
        runs.train(tiny_model(), tmp_path / "run", "--steps", step, "--max-turns", 1, "--allow-changes", *flags)
        return capsys.readouterr().out

    resumed(1, "--data", a, b)
    output = resumed(2, "--data", b, "--eval-every", 1)
    assert "has changed" not in output and "now held out may have been trained on" in output
    runs.write_jsonl(b, [{"text": f"b{n}"} for n in range(10)])
    output = resumed(3, "--data", b, a, "--eval-every", 1)
    assert "b.jsonl has changed" in output and "trained on" not in output


def test_a_file_of_flags_may_be_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "flags").write_text("--steps 7")
    assert parse("@~/flags").steps == 7


def test_help_names_what_a_script_needs_and_shows_only_real_defaults(capsys):
    with pytest.raises(SystemExit):
        checkpoint.main(["--help"])
    shown = capsys.readouterr().out
    assert shown.splitlines()[0].endswith(" checkpoint folder [flags]") and "None" not in shown


def test_logged_episodes_are_the_worst_the_best_a_failure_and_a_spread_over_tasks():
    episodes = [Episode(index // 4, turns=[Turn([1], [2], reward=0.5)]) for index in range(400)]
    episodes[133].turns[0].reward, episodes[271].turns[0].reward, episodes[399].stop_reason = 0, 1, "error"
    assert [episode.group for episode in spread_of(episodes, 8)] == [33, 67, 99, 0, 20, 40, 60, 80]
    assert len({id(episode) for episode in spread_of(episodes, 399)}) == 399
    assert spread_of(episodes, -1) == episodes and spread_of(episodes, 0) == []


def test_a_log_file_gets_plain_lines_of_progress(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("verbatim.sampling.progress._LINE_SECONDS", 0)
    runs.train(tiny_model(), tmp_path, "--steps", 1, "--max-running-episodes", 3)
    output = capsys.readouterr()
    lines = [line for line in output.out.splitlines() if line.startswith("rollout: ")]
    assert lines[0].startswith("rollout: 0 done, 3 running, 5 queued, ") and "\r" not in output.out + output.err
    assert lines[-1].startswith("rollout: 8 done, 0 running, 0 queued, ") and not lines[-1].endswith(" 0 tokens/s")


ENV_WITH_BREAKPOINT = """
import time
from envs import Env, Step

class Stops(Env):
    @classmethod
    def tasks(cls, split):
        return [{}]

    def reset(self, task):
        return "Hi"

    def step(self, reply):
        time.sleep(0.8)
        secret = 6 * 7
        breakpoint()
        return Step(1.0, done=True)
"""


@pytest.mark.slow
def test_a_terminal_shows_progress_and_a_breakpoint_outlasts_the_timeout(tiny_model, tmp_path):
    import termios

    (tmp_path / "stops.py").write_text(ENV_WITH_BREAKPOINT)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    flags = f"--env {tmp_path}/stops.py:Stops --engine transformers --max-turn-tokens 2 --env-timeout 3".split()
    command = [sys.executable, ROOT / "rollout.py", "--model", tiny_model(), *flags]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=runs.environment())

    def read_until(text):
        seen = ""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    try:
        assert "\rrollout: 0 done, 1 running, 0 queued" in read_until("(Pdb) ")
        time.sleep(4)
        os.write(ours, b"secret\n")
        assert "rollout:" not in read_until("42")
        os.write(ours, b"continue\n")
        assert "reward 1 (done)" in read_until("eval/reward")
        assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("env", "typed", "expected"),
    [
        ("multiply", "1\\\n2\n", ["user: What is", "[reward 0]\nuser: ", "low"]),
        (
            "calculator_tools",
            '<tool_call>{"name": "calculate", "arguments": {"expression": "6*7"}}</tool_call>\n42\n',
            [
                "You can call these tools",
                "<tool_response>\n42\n",
                "[done: total reward 0, tool_calls 1, tool_errors 0]",
            ],
        ),
        ("count", "9\n", ["user: [image]How many", "user: [image]No."]),
    ],
)
def test_an_env_is_played_by_hand_with_no_model(env, typed, expected, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    runs.call(rollout.main, ["--env", env, "--play", "--model", "no/such-model"])
    output = capsys.readouterr().out
    assert [text for text in expected if text not in output] == [], output


def test_a_reward_function_scores_a_typed_reply(tmp_path, monkeypatch, capsys):
    (tmp_path / "size.py").write_text("def size(completions, **columns): return [len(text) for text in completions]")
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Say it."}])
    monkeypatch.setattr("sys.stdin", io.StringIO("abc\n"))
    runs.call(rollout.main, ["--env", f"{tmp_path}/size.py:size", "--data", data, "--play"])
    assert "[done: total reward 3" in capsys.readouterr().out
