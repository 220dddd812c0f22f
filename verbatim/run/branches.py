"""Starting from a saved run: taking its flags as defaults, and branching a new run from one of its checkpoints."""

import argparse
import json
import os
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from verbatim.disk import files_by_step, write_atomically
from verbatim.run.folder import (
    TEMPLATE_FILE,
    TRAINED_QUESTIONS_FILE,
    Flags,
    check_empty_or_a_run,
    earlier_template,
    flags_at,
    read_config,
    read_metrics,
    write_config,
)
from verbatim.run.shared_flags import Parser, trial_id
from verbatim.user_error import UserError

# These say what to do with one start, so no other start takes them over.
_OF_ONE_START = {"out", "allow_changes", "plan", "from_checkpoint"}
# A flag that is given drops the saved values of those that only made sense with its old value.
_BELONG_TO = {"env": ("env_kwargs", "reward_weights"), "data": ("data_weights",)}


def is_checkpoint(path: str | Path) -> bool:
    """Whether it lies where a run's checkpoints do, and is no model's own folder."""
    path = Path(path).resolve()
    is_in_a_run = path.parent.name == "checkpoints" and (path.parent.parent / "config.json").exists()
    return is_in_a_run and not (path / "config.json").exists()


def run_and_step_of(checkpoint: str | Path) -> tuple[Path, int]:
    if not is_checkpoint(checkpoint):
        raise UserError(f"{checkpoint} is not a checkpoint. Name one such as RUN/checkpoints/step-000010.")
    path = Path(checkpoint).resolve()
    steps = {folder: step for step, folder in files_by_step(path.parent, "step").items()}
    if path not in steps:
        raise UserError(f"{checkpoint} is not a checkpoint. The run has steps: {list(steps.values())}.")
    return path.parent.parent, steps[path]


def take_as_defaults(parser: Parser, given: argparse.Namespace, saved: Flags, but: Collection[str] = ()) -> None:
    """Make a saved run's flags the defaults of those that the parser has, and that the user has not given."""
    left_out = {*_OF_ONE_START, *but, *given.given}
    for name, dependents in _BELONG_TO.items():
        if name in given.given and getattr(given, name) != saved.get(name):
            left_out.update(dependents)
    parser.set_defaults(**{name: value for name, value in saved.items() if name in given and name not in left_out})


def flags_of_branch(checkpoint: str, out: str | None) -> Flags:
    """Those that the checkpoint was trained with, or the branch's own once it has begun."""
    if not out:
        raise UserError("--from-checkpoint starts a new run, so it needs --out.")
    if _has_begun(checkpoint, Path(out)):
        return read_config(Path(out))["flags"]
    run, step = run_and_step_of(checkpoint)
    config = read_config(run)
    if config["script"] != "train_grpo":
        raise UserError(f"{checkpoint} is from {config['script']}.py. Export it with checkpoint.py, for --model.")
    return flags_at(config, step)


def start_branch(checkpoint: str, out: Path) -> None:
    """Make `out` a run that has stopped at the checkpoint's step, unless it has begun. It is then simply resumed."""
    if _has_begun(checkpoint, out):
        return
    run, step = run_and_step_of(checkpoint)
    saved = read_config(run)
    config = saved | {
        "id": trial_id() or secrets.token_hex(4),
        "flags": flags_at(saved, step) | {"out": str(out)},
        "changes": [change for change in saved.get("changes", []) if change["step"] < step],
        "evaluation_breaks": [],
        "has_saved": True,
        "branched_from": {"checkpoint": os.path.realpath(checkpoint), "step": step},
    }
    try:
        # Until it has its config.json, the folder is no run, and a second try would say so.
        manifest = shutil.copytree(checkpoint, out / "checkpoints" / f"step-{step:06d}") / "manifest.json"
        manifest.write_text(json.dumps({"sampled_tokens": logged_tokens(run, step)} | json.loads(manifest.read_text())))
        if (run / TRAINED_QUESTIONS_FILE).exists():
            shutil.copy(run / TRAINED_QUESTIONS_FILE, out)
        write_atomically(out / TEMPLATE_FILE, earlier_template(saved, step) or (run / TEMPLATE_FILE).read_text())
        write_config(out, config)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot copy {checkpoint} to --out {out}: {error}. Remove that folder to try again.") from None


def _has_begun(checkpoint: str, out: Path) -> bool:
    if out.is_dir():
        check_empty_or_a_run(out)
    if not (out / "config.json").exists():
        return False
    origin: dict[str, Any] = read_config(out).get("branched_from", {})
    if origin.get("checkpoint") != os.path.realpath(checkpoint):
        raise UserError(f"--out {out} holds a run that is no branch of {checkpoint}. Choose a new folder.")
    return True


def logged_tokens(run: Path, step: int) -> int:
    """The tokens that training had sampled by a step, for a checkpoint from before they were noted in it."""
    return sum(row.get("tokens/sampled", 0) for row in read_metrics(run) if row["step"] <= step)
