"""The held-out split, and what a run remembers of its data so that it keeps that split.

record = DataRecord(saved)                   what config.json holds under "data", or None for a new run
record.note_rows("--data", source, hashes)   for each source, with a hash of each whole row
masks = record.held_out(sources, hashes)     for each source, with a hash of each row's prompt
record.as_json(), record.notes               to save, and to print
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from verbatim.user_error import UserError

MAX_HELD_OUT = 1000


def hold_out(hashes: np.ndarray, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Indices to train and to evaluate on. Going by content keeps a repeated prompt on one side."""
    distinct = np.unique(hashes)
    if len(distinct) < 2:
        raise UserError(
            f"{source} has only one distinct prompt, so none can be held out. "
            "Pass --eval-data, or train with --eval-every 0."
        )
    count = min(MAX_HELD_OUT, max(1, len(distinct) // 10))
    held_out = hashes < distinct[count]  # `distinct` is sorted, so these rows have its first `count` prompts.
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


class DataRecord:
    """`saved` is empty for a run that the first release began, which recorded nothing.

    `added` are the sources that a resumed run did not have before.
    """

    def __init__(self, saved: dict[str, Any] | None = None, added: Sequence[str] = ()) -> None:
        self._added = added
        self._saved = saved or {}
        # Such a run must go on telling prompts apart as that release did.
        self.began_in_first_release = saved is not None and saved.get("began_in_first_release", True)
        self.notes: list[str] = []
        self._contents: dict[str, list[dict[str, Any]]] = {}  # By flag, an entry for each of its sources.
        self._held_out: np.ndarray | None = None  # The hashes of the prompts.
        if "held_out" in self._saved:
            self._held_out = np.array([int(word, 16) for word in self._saved["held_out"].split()], np.uint64)

    def note_rows(self, flag: str, source: str, row_hashes: np.ndarray) -> None:
        entries = self._contents.setdefault(flag, [])
        saved_entries = self._saved.get("contents", {}).get(flag, [])
        entry = {"rows": len(row_hashes), "sha256": hashlib.sha256(row_hashes.astype("<u8").tobytes()).hexdigest()}
        if len(entries) < len(saved_entries) and saved_entries[len(entries)] != entry and source not in self._added:
            rows_before = saved_entries[len(entries)]["rows"]
            note = f"{source} has changed since the run last started."
            note += f" It has {len(row_hashes):,} rows, and had {rows_before:,}."
            if self._held_out is not None:
                note += " The same prompts stay held out."
            self.notes.append(note)
        entries.append(entry)

    def held_out(self, sources: Sequence[str], prompt_hashes: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each source, whether each row is held out. A prompt that one source holds out is trained in none."""
        if self._held_out is None:
            chosen = []
            for source, hashes in zip(sources, prompt_hashes, strict=True):
                _, eval_indices = hold_out(hashes, source)
                chosen.append(hashes[eval_indices])
            self._held_out = np.unique(np.concatenate(chosen))
        for source, hashes in zip(sources, prompt_hashes, strict=True):
            if source in self._added and not np.isin(hashes, self._held_out).any():
                _, eval_indices = hold_out(hashes, source)
                self._held_out = np.union1d(self._held_out, hashes[eval_indices])
        return [np.isin(hashes, self._held_out) for hashes in prompt_hashes]

    def as_json(self) -> dict[str, Any]:
        record = self._saved | {"began_in_first_release": self.began_in_first_release}
        record["contents"] = self._saved.get("contents", {}) | self._contents
        if self._held_out is not None:
            record["held_out"] = " ".join(f"{prompt_hash:016x}" for prompt_hash in self._held_out.tolist())
        return record
