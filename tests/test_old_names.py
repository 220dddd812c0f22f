"""The module names of the release and the installed commands, under each way of getting the project.

Each new environment borrows this one's libraries, and holds only the project.
"""

import functools
import json
import os
import pickle
import shutil
import site
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import runs
from test_layout import FILES
from tiny import ROOT

from verbatim import old_names
from verbatim.data import answers
from verbatim.sampling.collector import Collector
from verbatim.user_error import UserError

TOP_LEVEL = set("advantages chat_template checkpoint episode losses rollout train_grpo train_sft update".split())
FIRST, SECOND = (json.loads((ROOT / "tests" / name / "surface.json").read_text()) for name in ("release", "release_2"))
RELEASED = [*FIRST["top_level"], "envs.numbers", "envs.data", "verbatim.stamp", "verbatim.sampling.agents.server"]
PIP_OPTIONS = "--quiet --no-deps --no-build-isolation --no-index --disable-pip-version-check".split()
LONG = pytest.mark.long

# Each name is imported in a fork of a process that has imported nothing of the project, so torch loads only once.
FIRST_IMPORTS = """
import importlib, json, os, sys
import torch, transformers.modeling_utils, torch.distributed.fsdp

assert "verbatim" not in sys.modules
for old, new in json.loads(sys.argv[1]).items():
    if os.fork() == 0:
        module = importlib.import_module(old)
        assert module is importlib.import_module(new) and module.__spec__.name == new, old
        print(module.__file__.removesuffix(".py").removesuffix("/__init__"), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, old
"""
PRINT_COMMIT = "from verbatim.run.folder import _git_commit; print(_git_commit())"


def run(folder, *command, **variables):
    """What a command prints. It sees neither this checkout nor the git settings of whoever runs the tests."""
    inherited = {name: value for name, value in runs.environment().items() if not name.startswith("GIT_")}
    environment = inherited | {"PYTHONPATH": "", "GIT_CONFIG_GLOBAL": os.devnull} | variables
    return subprocess.check_output(list(map(str, command)), cwd=folder, env=environment, text=True).strip()


def commit_all(folder):
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "add", ".")
    run(folder, "git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--quiet", "-m", "All")


def make_clone(folder):
    """A git repository of this checkout's source, as it is now."""
    for name in ("verbatim", "envs", "chat_templates", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for pattern in ("*.py", "requirements*.txt", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        for file in ROOT.glob(pattern):
            shutil.copy(file, folder)
    commit_all(folder)
    return folder


def run_setup(clone, programs):
    """Run scripts/setup.sh with a pip that does nothing, and a venv that is made without one."""
    programs.mkdir()
    (programs / "pip.py").touch()
    (programs / "uname").write_text("#!/bin/sh\necho Darwin\n")
    (programs / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@" --without-pip\n')
    for name in ("uname", "python3"):
        (programs / name).chmod(0o755)
    run(clone, "scripts/setup.sh", PATH=f"{programs}:{os.environ['PATH']}", PYTHON="python3", PYTHONPATH=str(programs))


@dataclass
class Install:
    clone: Path
    venv: Path
    code: Path  # where the project's modules should be imported from

    def run(self, folder, command, *arguments):
        return run(folder, self.venv / "bin" / command, *arguments)


def install(source, folder):
    clone = make_clone(folder / "clone")
    if source == "clone":
        run_setup(clone, folder / "programs")
        venv = clone / ".venv"
    else:
        venv = folder / "venv"
        run(folder, sys.executable, "-m", "venv", "--without-pip", venv)
    site_packages = next(venv.glob("lib/*/site-packages"))
    (site_packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    python = venv / "bin" / "python"
    pip_install = [python, "-m", "pip", "install", *PIP_OPTIONS]

    if source == "clone":
        return Install(clone, venv, clone)
    if source == "editable":
        run(folder, *pip_install, "--editable", clone)
        return Install(clone, venv, clone)
    if source == "git":
        run(folder, *pip_install, f"git+{clone.as_uri()}")
    else:
        project = clone
        if source == "sdist":
            run(clone, python, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')")
            (project,) = clone.glob("dist/*.tar.gz")
        run(folder, python, "-m", "pip", "wheel", *PIP_OPTIONS, "--no-cache-dir", project)
        run(folder, *pip_install, *folder.glob("*.whl"))
    shutil.rmtree(clone)
    commit_all(folder)  # An installed copy may lie inside the repository of some other project.
    return Install(clone, venv, site_packages)


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """A function from a way of installing to an environment, which is made once."""
    return functools.cache(lambda source: install(source, tmp_path_factory.mktemp(source)))


PIP_SOURCES = ["wheel", *(pytest.param(source, marks=LONG) for source in ("git", "editable", "sdist"))]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", *PIP_SOURCES])
def test_each_released_name_is_its_new_module_as_a_first_import(source, installs, tmp_path):
    installed = installs(source)
    (tmp_path / "reward_model").mkdir()  # A plain folder, such as a saved model, must not hide the module.
    # A fork's own top-level engine.py, say, rightly takes that name.
    names = [name for name in RELEASED if name in TOP_LEVEL or not (ROOT / f"{name}.py").exists()]
    new_names = {name: old_names._NEW_NAMES.get(name, name) for name in names}
    files = installed.run(tmp_path, "python", "-c", FIRST_IMPORTS, json.dumps(new_names)).splitlines()
    assert files == [f"{installed.code}/{name.replace('.', '/')}" for name in new_names.values()]


EVERY_NAME = """
import functools, importlib, json, sys

count = 0
for file in sys.argv[1:]:
    surface = json.load(open(file))
    for module in [*surface["top_level"], *surface.get("imports", ())]:
        for name in [*surface["modules"][module], *dict(surface.get("imports", {}).get(module, ()))]:
            functools.reduce(getattr, name.split("."), importlib.import_module(module))
            count += 1
print(count)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", *PIP_SOURCES])
def test_every_name_of_both_releases_is_found(source, installs, tmp_path):
    surfaces = [ROOT / "tests" / name / "surface.json" for name in ("release", "release_2")]
    assert int(installs(source).run(tmp_path, "python", "-c", EVERY_NAME, *surfaces)) > 2000


def test_a_star_import_brings_the_names_that_have_moved():
    names = {}
    exec("from rollout import *", names)
    assert names["Collector"] is Collector and "play" in names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", *PIP_SOURCES])
def test_python_starts_with_the_finder_and_no_other_part_of_the_project(source, installs, tmp_path):
    installed = installs(source)
    command = [installed.venv / "bin" / "python", "-X", "importtime", "-c", "pass"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    ours = {name for name in imported if name.partition(".")[0] in {"verbatim", "envs", *TOP_LEVEL}}
    assert ours == {"verbatim", "verbatim.old_names"}
    assert not imported & {"typing", "numpy", "torch"}
    assert list(installed.venv.glob("*.pth")) == []


@pytest.mark.slow
@pytest.mark.parametrize("source", PIP_SOURCES)
def test_the_installed_commands_run_from_another_folder(source, installs, tiny_model, tmp_path):
    installed = installs(source)
    assert {path.name for path in installed.venv.iterdir()} <= {
        "bin",
        "include",
        "lib",
        "lib64",
        "pyvenv.cfg",
        ".gitignore",
    }
    template = ["--chat-template", "qwen3_without_thinking"]
    assert "drops the reasoning" in installed.run(tmp_path, "verbatim-template", tiny_model(), *template)
    flags = runs.flags(tiny_model(), "run", "--env", "calculator", *template, env=None)
    installed.run(tmp_path, "verbatim-train", *flags)
    recorded = json.loads((tmp_path / "run" / "config.json").read_text())["git_commit"]
    assert recorded == (run(installed.clone, "git", "rev-parse", "HEAD") if source == "editable" else None)
    options = "--env multiply --engine transformers --eval-tasks 2 --max-turn-tokens 2".split()
    assert "eval/reward" in installed.run(tmp_path, "verbatim-rollout", "--model", "run/model", *options)


@pytest.mark.slow
def test_a_run_in_a_clone_records_its_commit_and_an_env_imports_its_own_engine(installs, tiny_model, tmp_path):
    installed = installs("clone")
    (tmp_path / "game").mkdir()
    (tmp_path / "game" / "engine.py").write_text("PAY = 3.0")
    (tmp_path / "game" / "policy.py").write_text("BONUS = 0.25")
    (tmp_path / "game" / "pay.py").write_text(
        "import engine\n"
        "def pay(completions):\n"
        "    import policy  # This runs once the trainer has loaded all of its own modules.\n"
        "    return [engine.PAY + policy.BONUS]\n"
    )
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?"}])
    flags = runs.flags(tiny_model(), "run", "--env", "game/pay.py:pay", "--data", data, "--steps", 1, env=None)
    installed.run(tmp_path, "python", installed.clone / "train_grpo.py", *flags)
    assert runs.metrics(tmp_path / "run")[0]["reward/mean"] == 3.25
    recorded = json.loads((tmp_path / "run" / "config.json").read_text())["git_commit"]
    assert recorded == run(installed.clone, "git", "rev-parse", "HEAD")


@pytest.mark.slow
def test_a_worktree_that_shares_the_venv_has_its_own_code_and_commit(installs, tmp_path):
    installed = installs("clone")
    second = tmp_path / "second"
    run(installed.clone, "git", "worktree", "add", "--quiet", "--detach", second)
    (second / "mine.py").write_text(f"import user_error; print(user_error.__file__)\n{PRINT_COMMIT}")
    commit_all(second)
    printed = installed.run(tmp_path, "python", second / "mine.py").splitlines()
    assert printed == [str(second / "verbatim" / "user_error.py"), run(second, "git", "rev-parse", "HEAD")]


@pytest.mark.slow
def test_a_file_in_envs_runs_as_a_script(installs, tmp_path):
    """Python then puts envs/ first on its path, where a numbers.py would break the import of `decimal`."""
    installed = installs("clone")
    script = installed.clone / "envs" / "math_answer.py"
    command = [installed.venv / "bin" / "python", script]
    assert subprocess.check_output(command, cwd=tmp_path, input='["2", "It is 2.", 60]\n', text=True) == "true\n"


def test_no_file_in_envs_or_scripts_hides_a_standard_module():
    names = {file.stem for folder in ("envs", "scripts") for file in ROOT.glob(f"{folder}/*.py")}
    assert "gsm8k" in names
    assert not names & sys.stdlib_module_names


def test_last_number_imports_from_its_released_place():
    from envs.numbers import last_number

    assert last_number is answers.last_number


def test_a_pickle_of_the_release_loads():
    """The release wrote these bytes. A pickle names the module of each class and function in it."""
    stored = b"(lp0\ncuser_error\nUserError\np1\n(Vno\np2\ntp3\nRp4\nacenvs.numbers\nlast_number\np5\na."
    error, function = pickle.loads(stored)
    assert type(error) is UserError and str(error) == "no"
    assert function is answers.last_number


def test_the_nine_top_level_modules_are_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert set(packaged) >= TOP_LEVEL
    assert [name for name in packaged if not (ROOT / f"{name}.py").is_file()] == []
    assert {*RELEASED, *SECOND["imports"]} - FILES.keys() == old_names._NEW_NAMES.keys()
