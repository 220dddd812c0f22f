"""What was written against a release, or stored with it, keeps working.

tests/release holds what commit 8d6a730 made: the description that tests/surface.py prints, and a PPO run of two steps
with the model, env and flags that it had. step_3 is how that commit itself carried the run on.

tests/release_2 holds the same of commit 0e4f9e4. Its run, with LoRA and a critic, was stopped by a signal after two
steps of four. It has the first one's model and env.
"""

import argparse
import importlib
import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import report
import runs
import surface
import torch
from safetensors.torch import load_file
from tiny import ROOT

import checkpoint
import train_grpo
from episode import Episode
from verbatim.user_error import UserError

RELEASE = ROOT / "tests" / "release"
RELEASE_2 = ROOT / "tests" / "release_2"
SURFACES = {folder.name: json.loads((folder / "surface.json").read_text()) for folder in (RELEASE, RELEASE_2)}
FLAGS = (RELEASE / "flags.txt").read_text().split()
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def each_released(kind):
    return [
        pytest.param(surface, key, id=f"{name}-{key}")
        for name, surface in SURFACES.items()
        for key in surface.get(kind, ())
    ]


def takes_every_released_call(released, now):
    """Released arguments keep their place, name and default. An added one has a default."""
    for (name, kind, *default), found in zip(released, now, strict=False):
        if found[:2] != [name, kind] or (default and found[2:] != default):
            return False
    added = now[len(released) :]
    return len(now) >= len(released) and all(default or kind in VARIADIC for _, kind, *default in added)


@pytest.mark.parametrize(
    ("changed", "holds"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a, b=2: None, False),
        (lambda a, c=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a: None, False),
    ],
)
def test_the_comparison_of_arguments_finds_a_break(changed, holds):
    released = surface.describe_arguments(lambda a, b=1: None)
    assert takes_every_released_call(released, surface.describe_arguments(changed)) == holds


@pytest.mark.parametrize(("released", "module"), each_released("modules"))
def test_released_names_take_their_released_arguments(released, module):
    importlib.import_module(module)
    for name, arguments in released["modules"][module].items():
        value = surface.look_up(module, name)
        if arguments is not None:
            assert takes_every_released_call(arguments, surface.describe_arguments(value)), name


@pytest.mark.parametrize(("released", "module"), each_released("imports"))
def test_a_name_that_a_released_module_imported_is_still_that_object(released, module):
    for name, source in released["imports"][module]:
        original = getattr(__import__(source, fromlist=[name]), name)
        assert surface.look_up(module, name) is original, name


@pytest.mark.parametrize(("release", "script"), each_released("flags"))
def test_released_flags_keep_their_meaning(release, script):
    flags = surface.describe_flags(script)
    for flag, released in release["flags"][script].items():
        now = flags[flag]
        assert (now["dest"], now["default"]) == (released["dest"], released["default"])
        takes_more = released["nargs"] is None and now["nargs"] == "+"  # One value is still stored as it was.
        assert now["nargs"] == released["nargs"] or takes_more, flag
        assert released["required"] or not now["required"], flag
        assert set(released["choices"]) <= set(now["choices"]) or not now["choices"], flag
    assert [flag for flag in flags.keys() - release["flags"][script].keys() if flags[flag]["required"]] == []


@pytest.mark.parametrize("released", SURFACES.values(), ids=SURFACES)
def test_released_commands_and_files_are_there(released):
    commands = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    for command in released["commands"]:
        module, function = commands[command].split(":")
        assert callable(getattr(importlib.import_module(module), function))
    assert [file for file in released["files"] if not (ROOT / file).is_file()] == []


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The folder of a copy of the stored run. Its flags name paths that are relative to the working folder."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    return Path("run")


def test_a_released_run_resumes_as_the_release_itself_did(stored):
    before = runs.metrics(stored)
    assert runs.call(train_grpo.main, [*FLAGS, "--steps", 3]) == 0
    *kept, added = runs.metrics(stored)
    (expected,) = runs.metrics(Path("step_3"))
    learned = {name: value for name, value in expected.items() if not name.startswith(("time/", "memory/"))}
    assert kept == before
    assert {name: added[name] for name in learned} == pytest.approx(learned, rel=1e-3, abs=1e-5)
    runs.assert_same_weights(stored / "model", Path("step_3"), tolerance=1e-5)  # A step moves a weight by about 1e-3.


def test_a_released_checkpoint_exports(stored):
    runs.call(checkpoint.main, [stored / "checkpoints" / "step-000002", "exported"])
    runs.assert_same_weights(Path("exported"), stored / "model")


def test_a_released_run_is_reported_whole(stored):
    report.main([str(stored)])
    shown = report.read_run(stored, steps=-1, episodes=-1, tokenizer=None)
    assert [row["step"] for row in shown["rows"]] == [0, 1, 2]
    assert {name: len(episodes) for name, episodes in shown["episodes"].items()} == {
        "eval-000000": 2,
        "step-000001": 4,
        "step-000002": 4,
        "eval-000002": 2,
    }
    assert json.dumps(shown["rows"], separators=(",", ":")) in (stored / "report.html").read_text()


def test_a_released_episode_keeps_every_key(stored):
    for line in (stored / "episodes" / "step-000002.jsonl").read_text().splitlines():
        released, again = json.loads(line), json.loads(Episode.from_json(line).to_json())
        for released_turn, turn in zip(released.pop("turns"), again["turns"], strict=True):
            assert released_turn.items() <= turn.items()
        assert released.items() <= again.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("entropy_coef", ["--entropy-coef", 0.5], "--entropy-coef was 0.0, now 0.5"),
        ("max_grad_norm", ["--max-grad-norm", 0], "--max-grad-norm was 1.0, now 0.0"),
        ("retokenize", ["--retokenize"], "--retokenize was False, now True"),
    ],
)
def test_a_flag_that_a_saved_run_lacks_counts_as_its_old_behaviour(name, given, expected, stored):
    config = json.loads((stored / "config.json").read_text())
    del config["flags"][name]
    (stored / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=expected):
        runs.call(train_grpo.main, [*FLAGS, *given, "--steps", 3])
    assert runs.call(train_grpo.main, [*FLAGS, "--steps", 3]) == 0


def test_a_preset_cannot_switch_on_a_flag_that_a_saved_run_lacks(stored, monkeypatch):
    config = json.loads((stored / "config.json").read_text())
    del config["flags"]["entropy_coef"]
    (stored / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(surface.look_up("algorithm_flags", "PRESETS")["ppo"], "entropy_coef", 0.5)
    with pytest.raises(UserError, match="--entropy-coef was 0.0, now 0.5"):
        runs.call(train_grpo.main, [*FLAGS, "--steps", 3])


def test_the_flags_that_the_release_saved_can_be_passed_to_train(stored):
    flags = json.loads((stored / "config.json").read_text())["flags"] | {"steps": 3}
    assert runs.call(lambda _: train_grpo.train(argparse.Namespace(**flags)), []) == 0
    assert runs.metrics(stored)[-1]["step"] == 3


@pytest.fixture
def stopped(stored):
    """The second release's run, beside the model and the env that its flags name."""
    shutil.rmtree(stored)
    shutil.copy(RELEASE_2 / "flags.txt", ".")
    return shutil.copytree(RELEASE_2 / "run", stored)


@pytest.fixture(scope="module")
def second_release(tmp_path_factory):
    """Its source, from the history. Bits differ between CPUs, so they are compared with a run on this one."""
    archive = subprocess.run(["git", "archive", "0e4f9e4"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the project's history")
    folder = tmp_path_factory.mktemp("second_release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def learned(run):
    return [{name: row[name] for name in row if not name.startswith(("time/", "memory/"))} for row in runs.metrics(run)]


def assert_same_bits(run, released):
    """Run both with --correction none. The transformers engine rounds otherwise now, which then moves only the gap."""
    for row, released_row in zip(learned(run), learned(released), strict=True):
        for gap in ("policy/logprob_gap", "policy/logprob_gap_max"):
            assert row.get(gap, 0) == pytest.approx(released_row.pop(gap, 0), rel=0.5, abs=1e-5)
        assert released_row.items() <= row.items()
    (checkpoint_name,) = [path.name for path in sorted(released.glob("checkpoints/step-*"))[-1:]]
    states = [load_file(*folder.glob(f"checkpoints/{checkpoint_name}/*.safetensors")) for folder in (run, released)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    runs.assert_same_weights(run / "model", released / "model")


def test_the_second_releases_stopped_run_resumes_as_that_release_did(stopped):
    assert runs.call(train_grpo.main, ["@flags.txt"]) == 0
    for row, expected in zip(learned(stopped), learned(RELEASE_2 / "finished"), strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    adapters = [
        load_file(folder / "adapter_model.safetensors") for folder in (stopped / "adapter", RELEASE_2 / "finished")
    ]
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)  # A step moves a weight by about 1e-3.


@pytest.mark.slow
def test_it_resumes_to_the_very_bits_of_that_release(stopped, second_release):
    shutil.copytree(stopped, "released")
    flags = ["@flags.txt", "--correction", "none", "--allow-changes"]
    old = runs.start([*flags, "--out", "released"], script=second_release / "train_grpo.py")
    runs.finish(runs.start(flags))
    runs.finish(old)
    assert_same_bits(stopped, Path("released"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--retokenize --chat-template qwen3_without_thinking --max-refills 1",
        pytest.param("--algo gspo --mini-batch-prompts 1 --kl-coef 0.1 --kl-in reward", marks=pytest.mark.long),
        pytest.param("--algo ppo --dtype bfloat16 --weight-decay 0.1", marks=pytest.mark.long),
        pytest.param("--engine vllm", marks=pytest.mark.long),
    ],
)
def test_a_new_run_has_the_bits_of_the_second_release(options, second_release, tiny_model, tmp_path):
    for name, source in (("new", ROOT), ("released", second_release)):
        flags = runs.flags(tiny_model(), tmp_path / name, "--eval-every", 2, "--correction", "none", *options.split())
        runs.finish(runs.start(flags, script=source / "train_grpo.py"))
    assert_same_bits(tmp_path / "new", tmp_path / "released")
