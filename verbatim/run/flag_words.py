"""Other ways to give flags: from a file, and as a wandb sweep writes them. Both become words for argparse."""

import argparse
import ast
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

Actions = dict[str, argparse.Action]  # By each of their flags.

# Quoted text and an escaped character are kept. A comment starts only where a word could, as in a shell.
_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?P<dropped>\\\n|(?<!\S)#[^\n]*)|\\.""", re.DOTALL)
_TRUTH = {"true": True, "false": False}


def with_files_read(words: list[str], actions: Actions, reading: tuple[Path, ...] = ()) -> list[str]:
    """Each @FILE is replaced by the words in that file. It raises ValueError if that cannot be read."""
    result: list[str] = []
    for word in words:
        if not word.startswith("@") or _is_value(word, result, actions):
            result.append(word)
            continue
        file = Path(os.path.expanduser(word[1:]))  # A shell leaves a ~ that follows an @ as it is.
        if file.resolve() in reading:
            raise ValueError(f"{word} includes itself")
        result += with_files_read(_words_in(file), actions, (*reading, file.resolve()))
    return result


def _is_value(word: str, earlier: list[str], actions: Actions) -> bool:
    """A stop string, for one, may start with @."""
    last_flag = next((other for other in reversed(earlier) if other.startswith("--")), "")
    action = actions.get(last_flag.replace("_", "-"))
    if action is None or action.nargs == 0:
        return False
    if earlier[-1] == last_flag:
        return True
    return action.dest == "stop" and not os.path.isfile(os.path.expanduser(word[1:]))


def _words_in(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        return shlex.split(_SHELL_PIECE.sub(lambda piece: "" if piece["dropped"] else piece[0], text))
    except OSError as error:
        raise ValueError(f"cannot read the flags in {file}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read the flags in {file}: {error}") from None


def in_usual_spelling(words: list[str], actions: Actions) -> tuple[list[str], dict[str, Any]]:
    """wandb writes --max_turns=3, --retokenize=False and Python's lists. Returns the usual words for those.

    No word turns off a switch or empties a flag, so the values to set for that are returned too, by name.
    """
    result: list[str] = []
    cleared: dict[str, Any] = {}
    for word in words:
        name, has_value, value = word.partition("=")
        flag = name if name in actions else name.replace("_", "-")
        action = actions.get(flag)
        if action is None:
            result.append(word)
            continue
        cleared.pop(action.dest, None)
        if not has_value:
            result.append(flag)
        elif action.nargs == 0 and value.lower() in _TRUTH:
            if _TRUTH[value.lower()]:
                result.append(flag)
            else:
                cleared[action.dest] = flag.startswith("--no-")
        elif value == "None" and action.default is None and (action.type or trial_id()):
            cleared[action.dest] = None
        else:
            result += _with_value(flag, action, value)
    return result, cleared


def _with_value(flag: str, action: argparse.Action, value: str) -> list[str]:
    may_be_list = action.nargs == "+" and (action.dest != "stop" or trial_id())  # "[1]" is a fine stop string.
    if may_be_list and value.startswith("["):
        with suppress(ValueError, SyntaxError):
            items = ast.literal_eval(value)
            return [flag, *map(str, items)] if items else []
    is_whole = getattr(action.type, "__name__", "") == "int"
    if is_whole and re.fullmatch(r"-?\d+\.0", value):  # A sweep's q_uniform gives floats.
        value = value.removesuffix(".0")
    return [f"{flag}={value}"]


def trial_id() -> str | None:
    """The id of the wandb run, if `wandb agent` has started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def place_trial(args: argparse.Namespace) -> None:
    """In a sweep, each trial gets a folder of its own inside --out, and logs to the sweep's project."""
    trial = trial_id()
    if trial and "out" in args and "wandb_project" in args:
        args.out = str(Path(args.out or f"runs/sweep-{os.environ['WANDB_SWEEP_ID']}", trial))
        args.wandb_project = args.wandb_project or os.environ.get("WANDB_PROJECT") or "uncategorized"
