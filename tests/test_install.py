"""The project and its commands, under each way of getting it.

Each new environment borrows this one's libraries, and holds only the project.
"""

import functools
import json
import os
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import runs
from tiny import ROOT

TOP_LEVEL = "advantages chat_template checkpoint episode losses rollout train_grpo train_sft update".split()
COMMANDS = "verbatim-train verbatim-sft verbatim-rollout verbatim-template verbatim-export verbatim-report".split()
PIP_OPTIONS = "--quiet --no-deps --no-build-isolation --no-index --disable-pip-version-check".split()
PIP_SOURCES = ["wheel", "git", *(pytest.param(source, marks=pytest.mark.long) for source in ("editable", "sdist"))]
PRINT_FILES = "import importlib.util, sys; print(*(importlib.util.find_spec(name).origin for name in sys.argv[1:]))"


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


def recorded_commit(run_folder):
    return json.loads((run_folder / "config.json").read_text())["git_commit"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", *PIP_SOURCES])
def test_the_nine_top_level_modules_are_found_from_another_folder(source, installs, tmp_path):
    installed = installs(source)
    files = installed.run(tmp_path, "python", "-c", PRINT_FILES, *TOP_LEVEL).split()
    assert files == [str(installed.code / f"{name}.py") for name in TOP_LEVEL]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", *PIP_SOURCES])
def test_python_starts_with_no_part_of_the_project(source, installs, tmp_path):
    modules = installs(source).run(tmp_path, "python", "-c", "import sys; print(*sys.modules)").split()
    assert {"verbatim", "envs", *TOP_LEVEL} & set(modules) == set()


@pytest.mark.slow
@pytest.mark.parametrize("source", PIP_SOURCES)
def test_an_install_adds_its_commands_and_no_stray_file(source, installs):
    venv = installs(source).venv
    assert {path.name for path in venv.glob("bin/verbatim-*")} == set(COMMANDS)
    assert {path.name for path in venv.iterdir()} <= {"bin", "include", "lib", "lib64", "pyvenv.cfg", ".gitignore"}


@pytest.mark.slow
@pytest.mark.parametrize("source", PIP_SOURCES)
def test_an_install_trains_and_reports_outside_the_checkout(source, installs, tiny_model, tmp_path):
    installed = installs(source)
    flags = runs.flags(tiny_model(), "run", "--env", "calculator", "--steps", 1, env=None)
    installed.run(tmp_path, "verbatim-train", *flags, "--chat-template", "qwen3_without_thinking")
    (row,) = runs.metrics(tmp_path / "run")
    assert row["episode/trained"] == 8
    commit = run(installed.clone, "git", "rev-parse", "HEAD") if source == "editable" else None
    assert recorded_commit(tmp_path / "run") == commit

    assert "| run | 1 | step 1 |" in installed.run(tmp_path, "verbatim-report", "run")
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert (ROOT / "verbatim" / "report" / "static" / "main.js").read_text(encoding="utf-8") in page


@pytest.mark.slow
def test_an_install_inspects_a_template_and_evaluates(installs, tiny_model, tmp_path):
    installed = installs("wheel")
    template = ["--chat-template", "qwen3_without_thinking"]
    assert "drops the reasoning" in installed.run(tmp_path, "verbatim-template", tiny_model(), *template)
    options = "--env multiply --engine transformers --eval-tasks 2 --max-turn-tokens 2".split()
    assert "eval/reward" in installed.run(tmp_path, "verbatim-rollout", "--model", tiny_model(), *options)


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
        "    return [engine.PAY + policy.BONUS] * len(completions)\n"
    )
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?"}])
    flags = runs.flags(tiny_model(), "run", "--env", "game/pay.py:pay", "--data", data, "--steps", 1, env=None)
    installed.run(tmp_path, "python", installed.clone / "train_grpo.py", *flags)
    assert runs.metrics(tmp_path / "run")[0]["reward/mean"] == 3.25
    assert recorded_commit(tmp_path / "run") == run(installed.clone, "git", "rev-parse", "HEAD")


@pytest.mark.slow
def test_a_worktree_that_shares_the_venv_has_its_own_code_and_commit(installs, tiny_model, tmp_path):
    installed = installs("clone")
    second = tmp_path / "second"
    run(installed.clone, "git", "worktree", "add", "--quiet", "--detach", second)
    with (second / "verbatim" / "__init__.py").open("a") as file:
        file.write('print("the second package")\n')
    commit_all(second)
    flags = runs.flags(tiny_model(), "run", "--env", "multiply", "--steps", 1, env=None)
    assert "the second package" in installed.run(tmp_path, "python", second / "train_grpo.py", *flags)
    assert recorded_commit(tmp_path / "run") == run(second, "git", "rev-parse", "HEAD")


def test_no_file_in_envs_or_scripts_hides_a_standard_module():
    names = {file.stem for folder in ("envs", "scripts") for file in ROOT.glob(f"{folder}/*.py")}
    assert "gsm8k" in names
    assert not names & sys.stdlib_module_names
