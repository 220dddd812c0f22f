"""The held-out split, and what a run remembers of its data. A trained question is never scored as held out.

A row has two hashes. That of its prompt covers all its messages. That of its question covers only what the user says,
in whatever form the row holds it.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from verbatim.user_error import UserError

MAX_HELD_OUT = 1000
_FEW_QUESTIONS = 10

Masks = list[np.ndarray]  # For each source, whether each of its usable rows is chosen.


@dataclass(eq=False)
class SourceHashes:
    name: str
    all_rows: np.ndarray  # [rows], of each row's whole content
    usable: np.ndarray  # [usable rows], their numbers
    prompts: np.ndarray  # [usable rows]
    questions: np.ndarray  # [usable rows]

    @property
    def keys(self) -> np.ndarray:
        """What tells its tasks apart: the question, unless a few questions come with many system messages."""
        count = len(np.unique(self.questions))
        is_by_prompt = count < _FEW_QUESTIONS and len(np.unique(self.prompts)) > count
        return self.prompts if is_by_prompt else self.questions

    def among(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(self.prompts, hashes) | np.isin(self.questions, hashes)

    def contents(self, row_count: int | None = None) -> dict[str, Any]:
        """What a run records of it, or of its first rows."""
        rows = self.all_rows[:row_count]
        return {"rows": len(rows), "sha256": hashlib.sha256(rows.astype("<u8").tobytes()).hexdigest()}


def hold_out(hashes: np.ndarray, source: str) -> np.ndarray:
    """A tenth of the distinct hashes."""
    distinct = np.unique(hashes)
    if len(distinct) < 2:
        raise UserError(
            f"{source} has only one distinct prompt, so none can be held out. "
            "Pass --eval-data, or train with --eval-every 0."
        )
    return distinct[: min(MAX_HELD_OUT, max(1, len(distinct) // 10))]


class DataRecord:
    """What a run remembers of its data, under "data" in its config.json, and the notes to print about it.

    `saved` is None for a new run, and `sources` has the files that it had under each flag. `trained` are the hashes
    that the run has trained on so far, and `inherited` those that its starting model was trained on.
    """

    def __init__(
        self,
        saved: dict[str, Any] | None = None,
        sources: Mapping[str, Sequence[str]] | None = None,
        trained: Any = (),
        inherited: Any = (),
    ) -> None:
        self._saved = saved or {"split_by": "question"}
        self._sources = {flag: [os.path.realpath(name) for name in names] for flag, names in (sources or {}).items()}
        self._own = np.array(trained, np.uint64)
        self._inherited = np.array(inherited, np.uint64)
        self._held_out = _from_words(self._saved.get("held_out", ""))  # These prompts are evaluated,
        self._kept_out = _from_words(self._saved.get("held_out_questions", ""))  # and nothing here is trained.
        self._found: dict[str, Any] = {}
        self._contents: dict[str, list[dict[str, Any]]] = {}  # By flag, an entry for each of its sources.
        self.split_by: str = self._saved["split_by"]  # A stored run keeps the rule that it began with.
        self.repeats_evaluation = False  # If set, the evaluation must be the saved run's own.
        self._scores_trained_rows = False
        self.own_tasks: dict[str, str] = {}  # By split, a fingerprint of an env's own tasks.
        self.changed_sources: list[str] = []
        self.env_files: list[Path] = []  # Those that hold the envs of the rows.
        self.notes: list[str] = []

    @property
    def trained(self) -> np.ndarray:
        """The hashes that the run's weights have been trained on, or may be."""
        return np.union1d(self._own, self._inherited)

    def add_inherited(self, hashes: np.ndarray) -> None:
        self._inherited = np.union1d(self._inherited, hashes)

    def add_own(self, questions: np.ndarray) -> None:
        """Note the questions of an env's own training tasks. If they are few, something else tells its tasks apart."""
        if self.split_by == "question" and len(np.unique(questions)) >= _FEW_QUESTIONS:
            self._own = np.union1d(self._own, questions)

    def split(self, train: list[SourceHashes], given: list[SourceHashes], holds_out: bool) -> tuple[Masks, Masks]:
        """The rows to train on, and those to evaluate on: of `train` if it `holds_out`, and otherwise of `given`."""
        self._note_contents("--data", train)
        self._note_contents("--eval-data", given)
        if self._saved.get("trained_on_all"):  # The run did not record which questions those were.
            self._own = np.unique(np.concatenate([self._own, *(source.keys for source in self._known(train))]))
            self._found["trained_on_all"] = False
        evaluated = self._held_out_of(train) if holds_out else []
        if self.split_by == "question":
            self._keep_out_of_training(train, given)
        trainable = [~self._is_held_out(source) for source in train]
        for source, may_train in zip(train, trainable, strict=True):
            self._own = np.union1d(self._own, source.keys[may_train])
        return trainable, evaluated or [self.unseen_rows(source) for source in given]

    def unseen_rows(self, source: SourceHashes) -> np.ndarray:
        """The rows of an evaluation set that were not trained on. If the run trains on all of it, that is labelled."""
        wanted = self._rows_of_saved_run(source) if self.repeats_evaluation else np.ones(len(source.usable), bool)
        if source.among(self._own).all():
            self._scores_trained_rows = True
            self.notes.append(f"{source.name} is trained on too, so its score is on trained rows, and not held out.")
            return wanted
        (unseen,) = self._without([source], [wanted], [source.among(self.trained)])
        return unseen

    def labels(self) -> dict[str, float]:
        """What each evaluation logs beside its scores."""
        return {"eval/on_trained_rows": 1} if self._scores_trained_rows else {}

    def as_json(self) -> dict[str, Any]:
        record = self._saved | self._found | {"contents": self._saved.get("contents", {}) | self._contents}
        record["own_tasks"] = self._saved.get("own_tasks", {}) | self.own_tasks
        if len(self._held_out):
            record["held_out"] = _as_words(self._held_out)
        return record | {"held_out_questions": _as_words(self._kept_out)}

    def _is_held_out(self, source: SourceHashes) -> np.ndarray:
        """What was once held out stays so, even if it is no longer evaluated."""
        return np.isin(source.prompts, self._held_out) | source.among(self._kept_out)

    def _known(self, sources: list[SourceHashes]) -> list[SourceHashes]:
        return [source for source in sources if os.path.realpath(source.name) in self._sources.get("--data", ())]

    def _held_out_of(self, sources: list[SourceHashes]) -> Masks:
        if self.repeats_evaluation:
            self._check_held_out_are_there(sources)
        is_first_split = not len(self._held_out)
        known = self._known(sources)
        for source in sources:
            if self._sources and source not in known:  # It has joined the run, and holds out only what is new to it.
                is_new = ~source.among(np.concatenate([self._own, *(other.keys for other in known)]))
                if not np.isin(source.prompts, self._held_out).any() and len(np.unique(source.keys[is_new])) > 1:
                    self._hold_out_some(source, is_new)
            elif is_first_split:
                self._hold_out_some(source, np.ones(len(source.usable), bool))

        chosen = [self._is_held_out(source) for source in sources]
        if self.split_by == "question":
            if is_first_split:  # A question lies on one side in every source.
                linked = [source.prompts[mask] for source, mask in zip(sources, chosen, strict=True)]
                self._held_out = np.unique(np.concatenate(linked))
            chosen = [np.isin(source.prompts, self._held_out) for source in sources]  # Rows that come later stay out.
        self._found["held_out_found"] = self._count_held_out(sources)

        seen = []
        for source in sources:
            # A row that is held out by its prompt alone shares its question with trained ones, as it is meant to.
            by_question = np.isin(source.questions, self._kept_out) | is_first_split
            own_keys = np.where(by_question, source.questions, source.prompts)
            seen.append(
                np.isin(own_keys, self._own) | np.isin(source.prompts, self._own) | source.among(self._inherited)
            )
        return self._without(sources, chosen, seen)

    def _hold_out_some(self, source: SourceHashes, is_candidate: np.ndarray) -> None:
        keys = source.keys if self.split_by == "question" else source.prompts
        chosen = hold_out(keys[is_candidate], source.name)
        self._held_out = np.union1d(self._held_out, source.prompts[np.isin(keys, chosen)])
        if keys is source.questions:
            self._kept_out = np.union1d(self._kept_out, chosen)

    def _keep_out_of_training(self, train: list[SourceHashes], given: list[SourceHashes]) -> None:
        """The rows of --eval-data are not trained, unless they have been, or are all that a source of --data has."""
        if not given:
            return
        evaluated = np.concatenate([hashes for source in given for hashes in (source.prompts, source.questions)])
        for source in train:
            is_evaluated = np.isin(source.keys, evaluated)
            to_leave = is_evaluated & ~np.isin(source.keys, self._own)
            if to_leave.any() and not is_evaluated.all():
                self._kept_out = np.union1d(self._kept_out, source.keys[to_leave])
                self.notes.append(f"{to_leave.sum():,} rows of {source.name} are in --eval-data, and are not trained.")

    def _without(self, sources: list[SourceHashes], chosen: Masks, seen: Masks) -> Masks:
        left = [is_chosen & ~is_seen for is_chosen, is_seen in zip(chosen, seen, strict=True)]
        names = " and ".join(source.name for source in sources)
        if not any(mask.any() for mask in left):
            raise UserError(
                f"{names} has no held-out question that these weights have not been trained on. Pass --eval-data "
                "with unseen ones. To score trained rows, give --data and --eval-data the same file."
            )
        if count := sum(int(mask.sum()) for mask in chosen) - sum(int(mask.sum()) for mask in left):
            self.notes.append(f"{count:,} rows of {names} are not evaluated, since the weights were trained on them.")
        return left

    def _count_held_out(self, sources: list[SourceHashes]) -> int:
        return int(np.isin(self._held_out, np.concatenate([source.prompts for source in sources])).sum())

    def _check_held_out_are_there(self, sources: list[SourceHashes]) -> None:
        if len(self._own) and not len(self._held_out):
            raise UserError("the run held out none of its --data. Pass --eval-data with tasks that it has not seen.")
        lost = self._saved.get("held_out_found", len(self._held_out)) - self._count_held_out(sources)
        if lost > 0:
            raise UserError(f"{lost:,} of the run's held-out prompts are gone from --data. Pass --eval-data.")

    def _rows_of_saved_run(self, source: SourceHashes) -> np.ndarray:
        saved = self._saved_contents("--eval-data", source) or source.contents()
        if source.contents(saved["rows"]) != saved:
            raise UserError(f"{source.name} no longer has the rows that the run evaluated. Pass --eval-data.")
        return source.usable < saved["rows"]

    def _saved_contents(self, flag: str, source: SourceHashes) -> dict[str, Any] | None:
        entries = zip(self._sources.get(flag, ()), self._saved.get("contents", {}).get(flag, ()), strict=False)
        return dict(entries).get(os.path.realpath(source.name))

    def _note_contents(self, flag: str, sources: list[SourceHashes]) -> None:
        for source in sources:
            now = source.contents()
            self._contents.setdefault(flag, []).append(now)
            before = self._saved_contents(flag, source)
            if before and before != now:
                self.changed_sources.append(source.name)
                note = f"{source.name} has changed since the run last started. "
                note += f"It has {now['rows']:,} rows, and had {before['rows']:,}."
                self.notes.append(f"{note} The same prompts stay held out." if len(self._held_out) else note)


def _as_words(hashes: np.ndarray) -> str:
    return " ".join(f"{one:016x}" for one in hashes.tolist())


def _from_words(text: str) -> np.ndarray:
    return np.array([int(word, 16) for word in text.split()], np.uint64)
