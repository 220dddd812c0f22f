"""Flags: from files and sweeps, in --help, and never inf or nan."""

import json
import math
import pickle
import re
import shutil

import pytest
import runs
import yaml
from tiny import ROOT

import checkpoint
import rollout
import train_grpo
import train_sft
from verbatim.run import shared_flags
from verbatim.user_error import UserError


def parse(*words):
    return train_grpo.parse(["--env", "calculator", *map(str, words)])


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


@pytest.mark.slow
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


def test_a_file_of_flags_may_be_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "flags").write_text("--steps 7")
    assert parse("@~/flags").steps == 7


def test_help_names_what_a_script_needs_and_shows_only_real_defaults(capsys):
    with pytest.raises(SystemExit):
        checkpoint.main(["--help"])
    shown = capsys.readouterr().out
    assert shown.splitlines()[0].endswith(" checkpoint folder [flags]") and "None" not in shown


def float_flags(main, monkeypatch):
    parsers = []

    def record(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shared_flags.Parser, "parse_args", record)
        main([])
    actions = parsers[0]._actions
    return [action.option_strings[0] for action in actions if getattr(action.type, "__name__", "") == "float"]


@pytest.mark.parametrize("script", [train_grpo, train_sft, rollout], ids=lambda script: script.__name__)
@pytest.mark.parametrize("value", ["inf", "-inf", "nan", "1e999"])
def test_no_numeric_flag_takes_a_non_finite_value(script, value, monkeypatch, capsys):
    flags = float_flags(script.main, monkeypatch)
    assert len(flags) >= 5
    for flag in flags:
        if flag == "--max-logprob-gap" and float(value) == math.inf:
            continue  # It lifts the limit.
        with pytest.raises(SystemExit, match="2"):
            script.main(["--data", "absent.jsonl", f"{flag}={value}"])
        assert f"argument {flag}:" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--env-kwargs", "--engine-kwargs", "--chat-template-kwargs"])
@pytest.mark.parametrize("value", ["NaN", "[1, -Infinity]", '{"deeper": 1e999}'])
def test_nor_does_a_json_flag(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_grpo.parse(["--env", "calculator", flag, f'{{"limit": {value}}}'])
    assert f"argument {flag}: numbers must be finite" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_stored_with_infinity_reports_exports_and_resumes(tiny_model, tmp_path):
    import report

    run = tmp_path / "run"
    runs.train(tiny_model(), run, "--steps", 1)
    config = json.loads((run / "config.json").read_text())
    config["flags"] |= {"max_grad_norm": math.inf, "chat_template_kwargs": {"limit": math.inf, "other": 1}}
    (run / "config.json").write_text(json.dumps(config))
    report.main([str(run)])
    runs.call(checkpoint.main, [run / "checkpoints" / "step-000001", tmp_path / "exported"])
    runs.assert_same_weights(tmp_path / "exported", run / "model")

    copy = shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(UserError, match="--chat-template-kwargs was"):
        runs.train(tiny_model(), copy, "--chat-template-kwargs", '{"limit": 9, "other": 2}')
    rows = runs.train(tiny_model(), run, "--max-grad-norm", 0, "--chat-template-kwargs", '{"limit": 9, "other": 1}')
    assert [row["step"] for row in rows] == [1, 2]


def test_help_starts_with_a_first_runs_flags_and_shows_each_flag_once(capsys):
    with pytest.raises(SystemExit):
        train_grpo.main(["--help"])
    groups = {}
    for title, body in re.findall(r"^(\w[\w ]*):\n((?:  .*\n|\n)*)", capsys.readouterr().out, re.MULTILINE):
        groups[title] = re.findall(r"^  (--[\w-]+)", body, re.MULTILINE)
    first = next(iter(groups.values()))
    assert len(first) == 12 and first[:3] == ["--model", "--env", "--data"]
    assert {"--offload", "--tensor-parallel"} <= set(groups["memory"]) and "--eval-every" in groups["evaluation"]
    shown = sum(groups.values(), [])
    assert len(shown) == len(set(shown)) == len(vars(train_grpo.parse(["--env", "calculator"])))


def test_the_flags_can_be_sent_to_another_process():
    args = train_grpo.parse(["--env", "calculator", "--steps", 3])
    sent = pickle.loads(pickle.dumps(args))
    assert (sent, sent.given) == (args, {"env", "steps"})
