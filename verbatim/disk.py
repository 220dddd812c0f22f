"""Files of a run on the disk: named by step, and written so that a kill or a full disk leaves no half of one."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, text: str | bytes | Iterable[str]) -> None:
    """Write a file under another name, and then rename it. A long text may come in pieces."""
    pieces = [text] if isinstance(text, str | bytes) else text
    aside = path.with_name(f"{path.name}.partial")
    try:
        with aside.open("wb") as file:
            file.writelines(piece if isinstance(piece, bytes) else piece.encode() for piece in pieces)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        aside.unlink(missing_ok=True)
        raise
    aside.replace(path)


def append_whole(path: Path, text: str) -> None:
    """Add `text` and flush it to disk. If only a part of it fits, that part is taken back."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def make_empty_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def replace_folder(new: Path, target: Path) -> None:
    """Flush the folder `new` to disk, and only then give it the name `target`."""
    for path in [*new.iterdir(), new]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    # A rename cannot replace a folder that holds files, so the old one is moved away first.
    old = target.with_name(f".{target.name}.replaced")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    new.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def files_by_step(folder: Path, kind: str, suffix: str = "") -> dict[int, Path]:
    """The files by step, in order. Only those count that are named exactly as ours are, such as step-000002.jsonl."""
    found = {}
    for path in folder.glob(f"{kind}-*{suffix}"):
        digits = path.name.removeprefix(f"{kind}-").removesuffix(suffix)
        if digits.isdecimal() and digits == f"{int(digits):06d}":
            found[int(digits)] = path
    return dict(sorted(found.items()))
