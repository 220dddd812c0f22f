"""Going on from a saved run: which of its flags a start takes over, and which changes it may make."""

import argparse
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from episode import copy_nested
from verbatim.console import say
from verbatim.redaction import HIDDEN, hidden
from verbatim.run.record import (
    CONFIG_FILE,
    TEMPLATE_FILE,
    TEMPLATE_TEXT,
    Flags,
    Record,
    read_metrics,
    record_of_checkpoint,
)
from verbatim.run.shared_flags import Kind, as_typed, is_finite
from verbatim.user_error import UserError

# A flag that is given anew drops the saved values of those that only made sense with its old value.
_BELONG_TO = {"env": ("env_kwargs", "reward_weights"), "data": ("data_weights",)}


def saved_run(out: str | None, from_checkpoint: str | None, trainer: str) -> Record | None:
    """The run that --out holds, or for a branch that has not begun, its parent's record as of the checkpoint."""
    if from_checkpoint and not out:
        raise UserError("--from-checkpoint starts a new run, so it needs --out.")
    if out and (Path(out) / CONFIG_FILE).exists():
        record = Record.read(Path(out).absolute())
        origin = record.branched_from and record.branched_from["checkpoint"]
        if from_checkpoint and origin != os.path.realpath(from_checkpoint):
            raise UserError(f"--out {out} holds a run that is no branch of {from_checkpoint}. Choose a new folder.")
        if origin and not from_checkpoint and not record.has_saved:  # It still has its parent's flags.
            raise UserError(f"--out {out} holds a branch that never began. Run its command again, with its changes.")
        if record.trainer == trainer and trainer != "rollout":
            return record
        if record.has_trained or read_metrics(record.folder):
            raise UserError(f"--out {out} holds the results of {record.trainer}.py. Choose another folder.")
    elif from_checkpoint:
        record, _ = record_of_checkpoint(from_checkpoint)
        if record.trainer != trainer:
            raise UserError(
                f"{from_checkpoint} is from {record.trainer}.py. Export it with checkpoint.py, for --model."
            )
        record.flags.pop("setting", None)  # A branch is no further seed of its parent.
        return record
    return None


def flags_to_inherit(typed: argparse.Namespace, saved: Record, is_whole: bool) -> Flags:
    """The saved flags that were not typed again.

    A command that `is_whole` takes none that the user gave before and that decide what is learned. If it did, an
    ablation that leaves a flag out would quietly be the old run.
    """
    if is_whole and not saved.has_trained:
        return {}
    left_out = typed.given | typed.cleared
    for name, dependents in _BELONG_TO.items():
        if name in left_out and differ(saved.flags.get(name), getattr(typed, name)):
            left_out |= set(dependents)
    given_before = saved.given_flags(typed.defaults)
    flags = {}
    for name, value in saved.flags.items():
        kind = typed.kinds.get(name, Kind.ONE_START)  # The flag of another script counts as such.
        was_planned = Kind.MEMORY in kind and name not in (saved.given or ())
        is_dropped = is_whole and Kind.LEARNS in kind and name in given_before
        # The first release took inf and nan, which can no longer be given.
        is_usable = is_finite(value) or Kind.LEARNS not in kind
        if is_usable and not (name in left_out or Kind.ONE_START in kind or was_planned or is_dropped):
            flags[name] = value
    return flags


def inherit(args: argparse.Namespace, saved: Record, flags: Flags) -> None:
    """Set these flags of the saved run in `args`, and say which they are."""
    flags = {name: _as_parsed(args, name, value) for name, value in flags.items()}
    shown = [as_typed(name, value) for name, value in flags.items() if value != getattr(args, name)]
    args.inherited = flags.keys() & saved.given_flags(args.defaults)
    args.given |= args.inherited
    vars(args).update(flags)
    for name, value in vars(args).items():
        if HIDDEN in json.dumps(value, default=str):
            raise UserError(f"--{name.replace('_', '-')} had a secret, which is not stored. Give that flag again.")
    if shown:
        say(f"note: as in {os.path.relpath(saved.folder)}: {' '.join(shown)}")


def _as_parsed(args: argparse.Namespace, name: str, stored: Any) -> Any:
    """A stored value as the parser gives it. A loop's own flag may be of a type that JSON lacks, such as a path."""
    current = getattr(args, name)
    if stored == json.loads(json.dumps(current, default=str)):
        return current
    return copy_nested(stored, args.types[name]) if name in args.types and _is_text(stored) else stored


def _is_text(stored: Any) -> bool:
    return all(isinstance(item, str) for item in (stored if isinstance(stored, list) else [stored]))


def flag_changes(
    saved: Record,
    args: argparse.Namespace,
    script: str,
    why_fixed: Callable[[str, Record], str | None],
    may_change: bool,
) -> list[dict[str, Any]]:
    """How this start differs from the saved run in what it learns. It raises if that is not allowed."""
    old = args.defaults | saved.flags  # A flag that is newer than the run counts as its default.
    new = stored_flags(args)
    names = [
        name for name in new if Kind.LEARNS in args.kinds.get(name, Kind.LEARNS) and differ(old.get(name), new[name])
    ]
    changes = [{"flag": name, "old": old.get(name), "new": new[name]} for name in names]
    if saved.code is not None and saved.script != script:  # An earlier release did not record the loop.
        changes.append({"flag": "script", "old": saved.script, "new": script})
    reasons = {name: reason for name in names if (reason := why_fixed(name, saved))}
    if not reasons and (may_change or not changes):
        return changes

    refused = [change for change in changes if change["flag"] in reasons or not may_change]
    labels = {change["flag"]: f"--{change['flag'].replace('_', '-')}" for change in refused} | {"script": "the script"}
    listed = "; ".join(f"{labels[change['flag']]} was {change['old']}, now {change['new']}" for change in refused)
    way_out = "Restore them, choose another folder, or pass --allow-changes."
    if reasons:
        reason = next(iter(reasons.values()))
        way_out = f"Restore them, or choose another folder. Even --allow-changes cannot help, since {reason}."
    raise UserError(f"--out {args.out} holds a run with other flags: {listed}. {way_out}")


def other_changes(saved: Record, now: Record, changed_sources: list[str], may_change: bool) -> list[dict[str, Any]]:
    """How the template, the data and the code differ from the saved run's. Only the template needs leave."""
    changes: list[dict[str, Any]] = []
    if saved.template is not None and saved.template.splitlines() != (now.template or "").splitlines():
        if not may_change:
            raise UserError(
                "the text of --chat-template has changed since the run began. "
                f"Its own is {saved.folder / TEMPLATE_FILE}. Restore it, or pass --allow-changes."
            )
        changes.append({"flag": TEMPLATE_TEXT, "old": saved.template, "new": now.template})
    if changed_sources:
        changes.append({"flag": "rows", "old": saved.data.get("contents"), "new": changed_sources})
    if saved.code and now.code and saved.code != now.code:
        files = sorted(name for name in saved.code | now.code if saved.code.get(name) != now.code.get(name))
        old, new = ({name: code.get(name) for name in files} for code in (saved.code, now.code))
        changes.append({"flag": "code", "old": old, "new": new})
    return changes


def evaluation_differs(saved: Record, now: Record, measuring: Collection[str], changes: list[dict[str, Any]]) -> bool:
    """Whether an evaluation now measures something else. `measuring` are the flags that decide that."""
    changed = {change["flag"]: change["new"] for change in changes}
    has_other_env = any(file.startswith(("env:", "envs/")) for file in changed.get("code", ()))
    if saved.evaluation and now.evaluation:
        has_other_tasks = saved.evaluation != now.evaluation
    else:
        has_other_tasks = "rows" in changed or "data" in changed
    has_other_flags = any(differ(saved.flags.get(name, now.flags[name]), now.flags[name]) for name in measuring)
    # Distillation is judged by its KL, and all else by the reward.
    has_other_score = (saved.flags.get("advantage") == "none") != (now.flags.get("advantage") == "none")
    return has_other_env or has_other_tasks or has_other_flags or has_other_score or TEMPLATE_TEXT in changed


def stored_flags(args: argparse.Namespace) -> Flags:
    """The flags as config.json holds them: without secrets, and with a list for a tuple."""
    return hidden(json.loads(json.dumps(vars(args), default=str)))


def differ(old: Any, new: Any) -> bool:
    """Whether two values of a flag differ. Two spellings of one path count as the same value."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return any(differ(old[key], new[key]) for key in old)
    if not isinstance(old, dict) and not is_finite(old):
        return False  # No such value can be given any longer, so any may replace it.
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(differ, old, new))
    if _is_path(old) and _is_path(new):
        return not os.path.samefile(old, new)
    return old != new


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.exists(value)
