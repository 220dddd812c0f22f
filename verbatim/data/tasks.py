"""From the flags to tasks: checking each source's rows, holding some out, and drawing those of a step."""

import copy
import hashlib
import importlib.util
import inspect
import json
import math
import os
import re
import secrets
import sys
import sysconfig
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile

import numpy as np

from envs.base import Env, Row
from episode import copy_nested, loggable
from verbatim.data.files import SUFFIXES, Rows
from verbatim.data.rows import checking_images, find, prompt_identity, row_images, tool_settings
from verbatim.loading import BUILT_IN, accepted, load, load_built_in
from verbatim.messages import as_messages, text_of
from verbatim.user_error import UserError

PROMPTS = "prompts"  # The name of the env for rows that need no reward.
_MATH_WORD = re.compile(r"(deep|meta|open|numina)?math(s|ematics)?|aime")
_ROWS_WORTH_REMEMBERING = 1000  # Fewer are checked in a moment.
_RECORDED_CHARS = 1000  # An episode records this much of each text in its task,
_RECORDED_ITEMS = 50  # and this many items of each list or dict.


@dataclass
class Task:
    """One row of data, with the env that plays it."""

    env_name: str
    make_env: Callable[[], Env]
    row: Row
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # all of them, of which `make_env` has its own
    source: str = ""  # the name of its data set, where there are several

    @property
    def env_class(self) -> Any:
        return getattr(self.make_env, "func", self.make_env)

    @cached_property
    def id(self) -> str:
        whole = {name: value for name, value in _as_dict(self.row).items() if value is not None}
        return f"{content_hash(copy_nested(whole, _stable_text)):016x}"

    @cached_property
    def record(self) -> Row:
        """The row as an episode records it."""
        return _shortened(loggable(_as_dict(self.row)))


class TaskSet:
    """Tasks made of some of `rows`. `env` plays all. Without it, each row names its own, or gets `default_env`."""

    def __init__(
        self,
        rows: Sequence[Row],
        env: str | None,
        env_kwargs: dict[str, Any],
        indices: Any = None,
        default_env: str | None = None,
    ) -> None:
        self.rows = rows
        self.env = env
        self.env_kwargs = env_kwargs
        self.indices = np.arange(len(rows)) if indices is None else indices
        self.default_env = default_env

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Task:
        row = self.rows[int(self.indices[position])]
        name = self.env or env_of(row, self.default_env)
        env_class = load_env(name)
        make_env = partial(env_class, **accepted(env_class, self.env_kwargs))
        short_name = name.rpartition(":")[2]  # "Class", of "path/file.py:Class"
        return Task(short_name, make_env, row_for(env_class, self.rows, row), self.env_kwargs)

    def batch(self, seed: int, step: int, size: int, refill: int = 0) -> list[Task]:
        return [self[position] for position in batch_positions(len(self), seed, step, size, refill)]

    def sample(self, size: int) -> list[Task]:
        return [self[position] for position in sample_positions(len(self), size)]


class Mixture:
    """Several sets of tasks, used as one. A batch draws from them by weight, and a sample takes `size` from each."""

    def __init__(self, sets: dict[str, TaskSet], weights: Sequence[float] | None) -> None:
        self._names = list(sets)
        self._sets = list(sets.values())
        self._weights = weights

    def __len__(self) -> int:
        return sum(map(len, self._sets))

    def __getitem__(self, position: int) -> Task:
        for source, tasks in enumerate(self._sets):
            if position < len(tasks):
                return self._task(source, position)
            position -= len(tasks)
        raise IndexError("there are not that many tasks")

    def batch(self, seed: int, step: int, size: int, refill: int = 0) -> list[Task]:
        counts = [len(tasks) for tasks in self._sets]
        places = mixed_positions(counts, self._weights, seed, step, size, refill)
        return [self._task(source, position) for source, position in places]

    def sample(self, size: int) -> list[Task]:
        sampled = []
        for source, tasks in enumerate(self._sets):
            sampled += [self._task(source, position) for position in sample_positions(len(tasks), size)]
        return sampled

    def _task(self, source: int, position: int) -> Task:
        task = self._sets[source][position]
        task.source = self._names[source]
        return task


# ---- The env that plays a row ----


def env_of(row: Row, default: str | None = None) -> str:
    """The env that a SkyRL row names, or that fits a verl row's data source."""
    name = str(find(row, ("env_class",)) or "")
    if name:
        is_ours = name in BUILT_IN or ":" in name
        if not is_ours and _has_skyrl_gym():
            return "skyrl_gym"
        return name
    settings = tool_settings(row)
    if settings:
        raise ValueError(f"it asks for tools or an interaction, in {', '.join(settings)}. Pass an --env that has them")
    if default:
        return default
    source = str(find(row, ("data_source",)) or "")
    if "gsm8k" in source.lower():
        return "gsm8k"
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", source)  # "MetaMathQA" has three.
    if any(_MATH_WORD.fullmatch(word.lower()) for word in words):
        return "math"
    raise ValueError('it names no env. Pass --env, or add an "env_class" column')


@cache
def _has_skyrl_gym() -> bool:
    return importlib.util.find_spec("skyrl_gym") is not None


def load_env(name: str) -> type[Env]:
    return load_built_in(name, "prompts:Prompts") if name == PROMPTS else load(name)


def row_for(env_class: type[Env], rows: Sequence[Row], row: Row) -> Row:
    if isinstance(rows, Rows) and env_class.wants_null_cells:
        return rows.with_null_cells(row)
    return row


# ---- A row's hash, and its record in an episode ----


def content_hash(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=_as_text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _as_text(value: Any) -> str:
    """A value as text for its hash. A PIL image gives a digest, since its own text has only a size and an address."""
    if _is_pil_image(value):
        data = getattr(value, "stored_bytes", None) or value.tobytes()
        return f"{value.size} {hashlib.sha256(data).hexdigest()}"
    return str(value)


def _is_pil_image(value: Any) -> bool:
    return hasattr(value, "getpixel") and hasattr(value, "tobytes")


def _as_dict(row: Any) -> Row:
    """The row as a dict. An env's own `tasks` may give anything."""
    return row if isinstance(row, dict) else {"task": row}


def _stable_text(leaf: Any) -> str:
    """A key or a value as text that is the same in every run: keys must sort, and an address must not show."""
    if isinstance(leaf, str):
        return repr(leaf)
    if _is_pil_image(leaf):
        return _as_text(leaf)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(loggable(leaf)))


def _shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > _RECORDED_CHARS:
        return f"{value[:_RECORDED_CHARS]}... [{len(value):,} characters]"
    if isinstance(value, list):
        kept = [_shortened(item) for item in value[:_RECORDED_ITEMS]]
        if len(value) > _RECORDED_ITEMS:
            kept.append(f"... [{len(value):,} items]")
        return kept
    if isinstance(value, dict):
        kept_items = {key: _shortened(item) for key, item in list(value.items())[:_RECORDED_ITEMS]}
        if len(value) > _RECORDED_ITEMS:
            kept_items["..."] = f"[{len(value):,} items]"
        return kept_items
    return value


# ---- Which rows a step gets. There is no state, so resuming needs none ----


def mixed_positions(
    counts: Sequence[int], weights: Sequence[float] | None, seed: int, step: int, size: int, refill: int = 0
) -> list[tuple[int, int]]:
    """A (source, position) for each of the step's `size` rows. `counts` are the sizes of the sources.

    The sources take turns in proportion to their weights, or else to their sizes. Each goes through a shuffle of its
    own, which is renewed when it runs out. A `refill` passes over the step's earlier draws while there are others.
    """
    shares = _shares(counts if weights is None else weights)
    earlier: list[set[int]] = [set() for _ in counts]  # for each source, the positions that this step has drawn
    for draw in range(refill + 1):
        drawn = _drawn_before((step - 1) * size, shares)
        positions = []
        for _ in range(size):
            source = _next_source(drawn, shares)
            epoch, offset = divmod(drawn[source], counts[source])
            order = shuffled(counts[source], seed, epoch, draw, source)
            while draw and order[offset] in earlier[source] and len(earlier[source]) < len(order):
                offset = (offset + 1) % len(order)
            positions.append((source, int(order[offset])))
            earlier[source].add(int(order[offset]))
            drawn[source] += 1
    return positions


def batch_positions(count: int, seed: int, step: int, size: int, refill: int = 0) -> list[int]:
    """The step's part of a shuffle that is renewed each epoch."""
    return [position for _, position in mixed_positions([count], None, seed, step, size, refill)]


def sample_positions(count: int, size: int) -> list[int]:
    """The same `size` positions in every run, or all of them for -1."""
    order = shuffled(count, seed=0, epoch=0, refill=0)
    if size >= 0:
        order = order[:size]
    return sorted(order.tolist())


@lru_cache(maxsize=64)
def shuffled(count: int, seed: int, epoch: int, refill: int, source: int = 0) -> np.ndarray:
    key = (seed, epoch, refill, source) if source else (seed, epoch, refill)  # A lone source keeps its released order.
    return np.random.default_rng(key).permutation(count)


def _shares(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def _next_source(drawn: list[int], shares: list[Fraction]) -> int:
    """The source that is due first. Row k of a source is due at the time (k + 1/2) / share."""
    return min(range(len(shares)), key=lambda source: (drawn[source] + Fraction(1, 2)) / shares[source])


def _drawn_before(total: int, shares: list[Fraction]) -> list[int]:
    """How many of the first `total` rows came from each source. It jumps to just before there, and then walks."""
    time = max(0, total - len(shares))
    drawn = [math.floor(time * share + Fraction(1, 2)) for share in shares]
    while sum(drawn) < total:
        drawn[_next_source(drawn, shares)] += 1
    return drawn


# ---- The held-out split, and what a run remembers of its data so that it keeps that split ----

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
    """What a run remembers of its data, under "data" in its config.json, and the notes to print about it.

    `saved` is None for a new run, and empty for one that the first release began, which recorded nothing.
    `added` are the sources that a resumed run did not have before. `trained` are the hashes of the questions
    that it has had to train on. A question is what the user says, in whatever form the row holds it.
    """

    def __init__(self, saved: dict[str, Any] | None = None, added: Sequence[str] = (), trained: Any = ()) -> None:
        self._added = added
        self.trained = np.array(trained, np.uint64)
        self._saved = saved or {}
        # Such a run must go on telling prompts apart as that release did.
        self.began_in_first_release = saved is not None and saved.get("began_in_first_release", True)
        self.notes: list[str] = []
        self._contents: dict[str, list[dict[str, Any]]] = {}  # By flag, an entry for each of its sources.
        self._held_out: np.ndarray | None = None  # The hashes of the prompts.
        if "held_out" in self._saved:
            self._held_out = _from_words(self._saved["held_out"])
        # An earlier release's run keeps its split, in which a question in two forms may lie on both sides.
        self._links_questions = saved is None or "held_out_questions" in saved
        self._held_out_questions = _from_words(self._saved.get("held_out_questions", ""))
        self.questions: dict[str, np.ndarray] = {}  # For each source that has been read, a hash for each usable row.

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
        is_first_split = self._held_out is None
        if self._held_out is None:
            self._held_out = np.array([], np.uint64)
        named = list(zip(sources, prompt_hashes, strict=True))
        for source, hashes in named:
            if source not in self._added:
                if is_first_split:
                    self._hold_out_some(source, hashes, np.ones(len(hashes), bool))
            elif not self.is_held_out(source, hashes).any():
                known = [self.questions.get(other, own) for other, own in named if other not in self._added]
                is_new = ~np.isin(self.questions.get(source, hashes), np.concatenate([self.trained, *known]))
                if len(np.unique(hashes[is_new])) > 1:
                    self._hold_out_some(source, hashes, is_new)
        return [self.is_held_out(source, hashes) for source, hashes in named]

    def is_held_out(self, source: str, prompt_hashes: np.ndarray) -> np.ndarray:
        """Whether each of a source's rows has a prompt or a question that the run has held out."""
        has_prompt = np.isin(prompt_hashes, () if self._held_out is None else self._held_out)
        return has_prompt | np.isin(self.questions.get(source, prompt_hashes), self._held_out_questions)

    def trainable(self, source: str, prompt_hashes: np.ndarray, is_split: bool) -> np.ndarray:
        """Whether each row may be trained on. What was once held out stays so, even if it is no longer evaluated."""
        may_train = np.ones(len(prompt_hashes), bool)
        if is_split or self._links_questions:
            may_train = ~self.is_held_out(source, prompt_hashes)
        self.trained = np.union1d(self.trained, self.questions.get(source, prompt_hashes)[may_train])
        return may_train

    def note_overlap(self, eval_source: str) -> None:
        overlap = np.count_nonzero(np.isin(self.questions[eval_source], self.trained))
        if overlap:
            self.notes.append(f"{overlap:,} rows of --eval-data {eval_source} have a question that is also trained on.")

    def _hold_out_some(self, source: str, hashes: np.ndarray, is_candidate: np.ndarray) -> None:
        assert self._held_out is not None
        _, chosen = hold_out(hashes[is_candidate], source)
        self._held_out = np.union1d(self._held_out, hashes[is_candidate][chosen])
        questions = self.questions.get(source, hashes)
        chosen_questions = questions[is_candidate][chosen]
        # Tasks may differ only in their system message. Their few questions would then take most rows with them.
        if self._links_questions and np.isin(questions, chosen_questions).mean() <= 0.5:
            self._held_out_questions = np.union1d(self._held_out_questions, chosen_questions)

    def as_json(self) -> dict[str, Any]:
        record = self._saved | {"began_in_first_release": self.began_in_first_release}
        record["contents"] = self._saved.get("contents", {}) | self._contents
        if self._held_out is not None:
            record["held_out"] = _as_words(self._held_out)
        if self._links_questions:
            record["held_out_questions"] = _as_words(self._held_out_questions)
        return record


def _as_words(hashes: np.ndarray) -> str:
    return " ".join(f"{one:016x}" for one in hashes.tolist())


def _from_words(text: str) -> np.ndarray:
    return np.array([int(word, 16) for word in text.split()], np.uint64)


def _question_of(row: Row) -> list[str] | None:
    """What the user says in a row's prompt, or None if it has none in a known form."""
    prompt = prompt_identity(row)
    if isinstance(prompt, str):
        return [prompt.strip()]
    with suppress(ValueError, AttributeError):  # A user's own env may keep anything in that column.
        return [text_of(message).strip() for message in as_messages(prompt) if message["role"] == "user"] or None
    return None


# ---- Reading the sources ----


@dataclass
class DataOptions:
    """How data files are read, beyond which they are."""

    weights: Sequence[float] | None = None  # one for each source to train on
    reward_weights: list[float] | None = None
    skip_bad_rows: bool = False
    needs_reward: bool = True  # if not, a row that names no env needs only a prompt
    check_row: Callable[[Row], None] = lambda row: None  # it raises ValueError, as an env's `check` does
    check_takes_images: Callable[[], object] = lambda: None  # it raises UserError for a model of text alone
    record: DataRecord = field(default_factory=DataRecord)
    check_settings: Any = None  # all that `check_row` depends on, as JSON. With None, no check is remembered.


def load_tasks(
    splits: Sequence[str],
    env: str | None,
    env_kwargs: dict[str, Any],
    data: str | Sequence[str] | None,
    eval_data: str | Sequence[str] | None,
    options: DataOptions | None = None,
) -> dict[str, Any]:
    """For each of `splits` ("train", "eval"), a TaskSet or a Mixture, from the data flags or else from the env."""
    options = options or DataOptions()
    reader = _Reader(env, env_kwargs, options)
    if env:
        _check_kwargs({env}, env_kwargs)  # A slip shows before a large file is read.

    sources = {"train": as_list(data), "eval": as_list(eval_data)}
    sets: dict[str, list[TaskSet]] = {}
    holds_out = bool(data) and not eval_data and "eval" in splits
    if holds_out or (data and "train" in splits):
        sets["train"], held_out = reader.read_and_split(sources["train"], holds_out)
    if holds_out:
        # A source that joined the run late may have only prompts that were trained on before.
        sources["eval"] = [source for source in sources["train"] if len(held_out[source])] or sources["train"]
        sets["eval"] = [held_out[source] for source in sources["eval"]]
    for split in splits:
        if split in sets:
            continue
        if sources[split]:
            sets[split] = [reader.read(source, split).tasks for source in sources[split]]
            for source in sources[split]:
                options.record.note_overlap(source)
        elif env:
            sets[split] = [TaskSet(_own_tasks(env, split, env_kwargs), env, env_kwargs)]
            sources[split] = [env]
        else:
            raise UserError("there are no tasks. Pass --env, or --data with rows that name their env.")

    _check_kwargs(reader.env_names, env_kwargs)
    if options.reward_weights is not None:
        for name in reader.env_names:
            load_env(name).check_reward_weights(options.reward_weights)
    return {split: _combined(sets[split], sources[split], split, options.weights) for split in splits}


def set_names(sources: Sequence[str]) -> list[str]:
    """A short name for each source, for its metrics: "test" for data/test.jsonl, or "a-test" if that is needed."""
    parts = [_without_suffix(PurePath(source)).parts for source in sources]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["-".join(own[-length:]).lstrip("/-") for own in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{own[-1]}-{number}" for number, own in enumerate(parts, 1)]


def _without_suffix(source: PurePath) -> PurePath:
    is_file = source.suffix.lower() in (*SUFFIXES, ".parquet")  # A name on the Hub may have a point in it too.
    return source.with_suffix("") if is_file else source


def as_list(sources: str | Sequence[str] | None) -> list[str]:
    """The sources of --data or --eval-data, which hold a string for one source and a list for several."""
    if isinstance(sources, str | PurePath):
        return [sources]
    return list(sources or ())


def _combined(sets: list[TaskSet], sources: list[str], split: str, weights: Sequence[float] | None) -> Any:
    for tasks, source in zip(sets, sources, strict=True):
        if len(tasks) == 0:
            raise UserError(f"{source} has no {split} tasks.")
    if len(sets) == 1:
        return sets[0]
    return Mixture(dict(zip(set_names(sources), sets, strict=True)), weights if split == "train" else None)


@dataclass
class _CheckedRows:
    """What the check of a source has found."""

    row_hashes: np.ndarray  # [rows]
    usable: np.ndarray  # [usable rows], their numbers
    task_hashes: np.ndarray  # [usable rows]
    question_hashes: np.ndarray  # [usable rows]
    problem_count: int
    first_problem: str
    has_images: bool


def check_rows(
    source: str,
    parts: Sequence[Rows],
    split: str,
    options: DataOptions,
    hash_task: Callable[[Rows, Row, Collection[str]], int | None],
    tally: Counter[str],
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a source's usable rows, counted through all of its `parts`, and the hash of each one's task.

    `hash_task` raises for a row that cannot be used, and gives None for one that is not wanted. Its last argument
    fills with the digests of the row's images as it reads them. It may count things in `tally`.
    """
    record = options.record
    key = [[rows.fingerprint for rows in parts], source, options.check_settings, options.skip_bad_rows]
    memory = None
    if options.check_settings is not None and sum(map(len, parts)) >= _ROWS_WORTH_REMEMBERING:
        from datasets.config import HF_DATASETS_CACHE

        memory = Path(HF_DATASETS_CACHE, "verbatim-checks", f"{content_hash(key):016x}.npz")
    checked = _remembered(memory, tally) if memory else None
    if checked is None:
        checked = _check_each_row(parts, options, hash_task)
        if memory and not checked.has_images:  # An image's file may change while its row does not.
            _remember(memory, checked, tally)

    if checked.problem_count and not len(checked.usable):
        raise UserError(f"no row of {source} is usable. {checked.first_problem}")
    if checked.problem_count:
        skipped = f"{checked.problem_count:,} of {len(checked.row_hashes):,}"
        record.notes.append(f"skipped {skipped} rows as unusable. The first is {checked.first_problem}")
    record.note_rows("--data" if split == "train" else "--eval-data", source, checked.row_hashes)
    record.questions[source] = checked.question_hashes
    return checked.usable, checked.task_hashes


def _check_each_row(parts: Sequence[Rows], options: DataOptions, hash_task: Callable[..., int | None]) -> _CheckedRows:
    row_hashes, usable, task_hashes, question_hashes = (array("Q") for _ in range(4))
    first_problem = ""
    problem_count = 0
    has_images = False
    for rows in parts:
        for index, row in enumerate(rows):
            row_hashes.append(content_hash(row))
            try:
                with checking_images(options.check_takes_images) as image_digests:
                    task_hash = hash_task(rows, row, image_digests)
            except (ValueError, UserError) as error:
                problem_count += 1
                first_problem = first_problem or f"{rows.where(index)}: {str(error).rstrip('.')}."
                if not options.skip_bad_rows:
                    raise UserError(f"{first_problem} To leave such rows out, pass --skip-bad-rows.") from None
                task_hash = None
            images = list(image_digests) or row_images(row)
            has_images = has_images or bool(images)
            if task_hash is not None:
                question = _question_of(row)
                usable.append(len(row_hashes) - 1)
                task_hashes.append(task_hash)
                question_hashes.append(content_hash([question, images]) if question else task_hash)
    arrays = np.array(row_hashes), np.array(usable, np.int64), np.array(task_hashes), np.array(question_hashes)
    return _CheckedRows(*arrays, problem_count, first_problem, has_images)


def _remember(file: Path, checked: _CheckedRows, tally: Counter[str]) -> None:
    """Keep a check's result, with a digest of each source file that may have had a part in it."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    code = {}
    for name, module in list(sys.modules.items()):
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if os.path.isfile(path) and (name.startswith(("verbatim", "envs")) or not path.startswith(libraries)):
            code[path] = _digest_of(path)
    aside = file.with_name(f"{secrets.token_hex(8)}.npz")  # Every rank writes the same.
    with suppress(OSError):  # The rows are then only checked again.
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(aside, code=json.dumps(code), tally=json.dumps(tally), **vars(checked))
        aside.replace(file)


def _remembered(file: Path, tally: Counter[str]) -> _CheckedRows | None:
    """An earlier start's result, if none of the code that it ran has changed."""
    with suppress(OSError, BadZipFile), np.load(file) as stored:
        values = {name: value if value.ndim else value.item() for name, value in stored.items()}
        if all(_digest_of(path) == digest for path, digest in json.loads(values.pop("code")).items()):
            tally.update(json.loads(values.pop("tally")))
            return _CheckedRows(**values)
    return None


def _digest_of(path: str) -> int:
    return zlib.crc32(Path(path).read_bytes())


@dataclass
class _ReadSource:
    tasks: TaskSet
    prompt_hashes: np.ndarray  # [tasks]

    def only(self, chosen: np.ndarray) -> TaskSet:
        tasks = copy.copy(self.tasks)
        tasks.indices = tasks.indices[chosen]
        return tasks


class _Reader:
    """Reads sources into tasks, and has each row checked by its env."""

    def __init__(self, env: str | None, env_kwargs: dict[str, Any], options: DataOptions) -> None:
        self._env = env
        self._env_kwargs = env_kwargs
        self._options = options
        self._default_env = None if options.needs_reward else PROMPTS
        self._check_options: dict[str, dict[str, Any]] = {}  # By env, the --env-kwargs that its `check` takes.
        self.env_names = {env} if env else set()

    def read_and_split(self, sources: list[str], holds_out: bool) -> tuple[list[TaskSet], dict[str, TaskSet]]:
        """The tasks to train on, and if it `holds_out`, those to evaluate on by their source."""
        record = self._options.record
        read = [self.read(source, "train") for source in sources]
        eval_sets = {}
        if holds_out:
            masks = record.held_out(sources, [one.prompt_hashes for one in read])
            eval_sets = {source: one.only(mask) for source, one, mask in zip(sources, read, masks, strict=True)}
        named = zip(sources, read, strict=True)
        return [one.only(record.trainable(source, one.prompt_hashes, holds_out)) for source, one in named], eval_sets

    def read(self, source: str, split: str) -> _ReadSource:
        rows = Rows(source, split)
        options = self._options
        if options.check_settings is not None:
            env_settings = [self._env, self._env_kwargs, self._default_env, options.record.began_in_first_release]
            options = replace(options, check_settings=[options.check_settings, env_settings, os.getcwd()])
        rows_by_env: Counter[str] = Counter()
        hash_task = partial(self._hash_task, rows_by_env)
        usable, prompt_hashes = check_rows(source, [rows], split, options, hash_task, rows_by_env)
        self.env_names.update(rows_by_env)
        return _ReadSource(TaskSet(rows, self._env, self._env_kwargs, usable, self._default_env), prompt_hashes)

    def _hash_task(self, rows_by_env: Counter[str], rows: Rows, row: Row, image_digests: Collection[str]) -> int:
        try:
            name = self._env or env_of(row, self._default_env)
            env_class = load_env(name)
            if name not in self._check_options:
                self._check_options[name] = accepted(partial(env_class.check, row), self._env_kwargs)
            env_class.check(row_for(env_class, rows, row), **self._check_options[name])
            self._options.check_row(row)
        except KeyError as error:
            raise ValueError(f"no column {error} (found: {', '.join(row)})") from None
        rows_by_env[name] += 1

        images = list(image_digests)
        if self._options.record.began_in_first_release:
            identity = _prompt_in_first_release(row) or row
        else:
            identity = prompt_identity(row) or row
            # The same question about two images is two tasks, even if the env shows them in a way of its own.
            images = images or row_images(row)
        return content_hash([identity, images] if images else identity)


def _prompt_in_first_release(row: Row) -> Any:
    for column in ("prompt", "question", "problem"):
        if row.get(column) not in (None, ""):
            return row[column]
    return None


def _own_tasks(env: str, split: str, env_kwargs: dict[str, Any]) -> Sequence[Row]:
    tasks = load(env).tasks
    if inspect.signature(tasks).parameters.keys() & {"self", "cls"}:
        raise UserError(f"env {env}: put @classmethod above tasks().")
    own: Any = tasks(split, **accepted(tasks, env_kwargs))
    if hasattr(own, "keys"):  # a dict or a DataFrame, where an index would pick a column
        raise UserError(f"env {env}: tasks() must return a list of dicts, not a {type(own).__name__}.")
    if hasattr(own, "__getitem__"):
        return own
    return list(own or ())  # a generator, or None


def _check_kwargs(names: set[str], kwargs: dict[str, Any]) -> None:
    """Refuse --env-kwargs that no env takes, or that lack what one needs. Each env gets those that it takes."""
    unused = set(kwargs)
    for name in names:
        env_class = load_env(name)
        for taker in (env_class, env_class.tasks, env_class.score_group, partial(env_class.check, {})):
            unused.difference_update(accepted(taker, kwargs))
    if unused:
        raise UserError(f"--env-kwargs: {' and '.join(sorted(names))} takes no argument {', '.join(sorted(unused))}.")

    for name in names:
        env_class = load_env(name)
        try:
            inspect.signature(env_class).bind(**accepted(env_class, kwargs))
        except TypeError as error:
            raise UserError(f"env {name}: {error}. Pass it in --env-kwargs.") from None
