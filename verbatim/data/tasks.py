"""From the flags to tasks: checking each source's rows, holding some out, and drawing those of a step."""

import copy
import hashlib
import importlib.util
import inspect
import json
import math
import re
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np

from envs.base import Env, Row
from episode import copy_nested, loggable
from verbatim.data.files import SUFFIXES, Rows
from verbatim.data.rows import _checking_images, find, prompt_identity, row_images, tool_settings
from verbatim.user_error import UserError
from verbatim.workers.loading import BUILT_IN, _load_built_in, load

PROMPTS = "prompts"  # The name of the env for rows that need no reward.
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
    source = str(find(row, ("data_source",)) or "").lower()
    if "gsm8k" in source:
        return "gsm8k"
    if "math" in source or "aime" in source:
        return "math"
    raise ValueError('it names no env. Pass --env, or add an "env_class" column')


@cache
def _has_skyrl_gym() -> bool:
    return importlib.util.find_spec("skyrl_gym") is not None


def load_env(name: str) -> type[Env]:
    return _load_built_in(name, "prompts:Prompts") if name == PROMPTS else load(name)


def row_for(env_class: type[Env], rows: Sequence[Row], row: Row) -> Row:
    if isinstance(rows, Rows) and env_class.wants_null_cells:
        return rows.with_null_cells(row)
    return row


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that `function` takes."""
    if not kwargs:
        return {}
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(kwargs)
    return {key: value for key, value in kwargs.items() if key in parameters}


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
    own, which is renewed when it runs out.
    """
    shares = _shares(counts if weights is None else weights)
    drawn = _drawn_before((step - 1) * size, shares)
    positions = []
    for _ in range(size):
        source = _next_source(drawn, shares)
        epoch, offset = divmod(drawn[source], counts[source])
        order = shuffled(counts[source], seed, epoch, refill, source)
        positions.append((source, int(order[offset])))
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
        is_first_split = self._held_out is None
        if self._held_out is None:
            self._held_out = np.array([], np.uint64)
        for source, hashes in zip(sources, prompt_hashes, strict=True):
            joins_later = source in self._added and not np.isin(hashes, self._held_out).any()
            if is_first_split or joins_later:
                _, eval_indices = hold_out(hashes, source)
                self._held_out = np.union1d(self._held_out, hashes[eval_indices])
        return [np.isin(hashes, self._held_out) for hashes in prompt_hashes]

    def as_json(self) -> dict[str, Any]:
        record = self._saved | {"began_in_first_release": self.began_in_first_release}
        record["contents"] = self._saved.get("contents", {}) | self._contents
        if self._held_out is not None:
            record["held_out"] = " ".join(f"{prompt_hash:016x}" for prompt_hash in self._held_out.tolist())
        return record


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
    if data and not eval_data and "eval" in splits:
        sets["train"], sets["eval"] = reader.read_and_split(sources["train"])
        sources["eval"] = sources["train"]
    for split in splits:
        if split in sets:
            continue
        if sources[split]:
            sets[split] = [reader.read(source, split).tasks for source in sources[split]]
        elif env:
            sets[split] = [TaskSet(_own_tasks(env, split, env_kwargs), env, env_kwargs)]
            sources[split] = [env]
        else:
            raise UserError("there are no tasks. Pass --env, or --data with rows that name their env.")

    _check_kwargs(reader.env_names, env_kwargs)
    if options.reward_weights is not None:
        for name in reader.env_names:
            load_env(name).check_reward_weights(options.reward_weights)
    return {split: _combined(sets[split], sources[split], split, options.weights) for split in sets}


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


def check_rows(
    source: str,
    parts: Sequence[Rows],
    split: str,
    options: DataOptions,
    hash_task: Callable[[Rows, Row, Collection[str]], int | None],
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a source's usable rows, counted through all of its `parts`, and the hash of each one's task.

    `hash_task` raises for a row that cannot be used, and gives None for one that is not wanted. Its last argument
    fills with the digests of the row's images as it reads them.
    """
    row_hashes = array("Q")
    usable = array("q")
    task_hashes = array("Q")
    first_problem = None
    problem_count = 0
    for rows in parts:
        for index, row in enumerate(rows):
            row_hashes.append(content_hash(row))
            try:
                with _checking_images(options.check_takes_images) as image_digests:
                    task_hash = hash_task(rows, row, image_digests)
            except (ValueError, UserError) as error:
                problem_count += 1
                first_problem = first_problem or f"{rows.where(index)}: {str(error).rstrip('.')}."
                if not options.skip_bad_rows:
                    raise UserError(f"{first_problem} To leave such rows out, pass --skip-bad-rows.") from None
                continue
            if task_hash is not None:
                usable.append(len(row_hashes) - 1)
                task_hashes.append(task_hash)

    if first_problem and not usable:
        raise UserError(f"no row of {source} is usable. {first_problem}")
    if first_problem:
        skipped = f"{problem_count:,} of {len(row_hashes):,}"
        options.record.notes.append(f"skipped {skipped} rows as unusable. The first is {first_problem}")
    options.record.note_rows("--data" if split == "train" else "--eval-data", source, np.array(row_hashes, np.uint64))
    return np.array(usable, np.int64), np.array(task_hashes, np.uint64)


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
        self.env_names = {env} if env else set()

    def read_and_split(self, sources: list[str]) -> tuple[list[TaskSet], list[TaskSet]]:
        read = [self.read(source, "train") for source in sources]
        masks = self._options.record.held_out(sources, [source.prompt_hashes for source in read])
        train_sets = [source.only(~is_held_out) for source, is_held_out in zip(read, masks, strict=True)]
        eval_sets = [source.only(is_held_out) for source, is_held_out in zip(read, masks, strict=True)]
        return train_sets, eval_sets

    def read(self, source: str, split: str) -> _ReadSource:
        rows = Rows(source, split)
        usable, prompt_hashes = check_rows(source, [rows], split, self._options, self._hash_task)
        return _ReadSource(TaskSet(rows, self._env, self._env_kwargs, usable, self._default_env), prompt_hashes)

    def _hash_task(self, rows: Rows, row: Row, image_digests: Collection[str]) -> int:
        try:
            name = self._env or env_of(row, self._default_env)
            env_class = load_env(name)
            env_class.check(row_for(env_class, rows, row))
            self._options.check_row(row)
        except KeyError as error:
            raise ValueError(f"no column {error} (found: {', '.join(row)})") from None
        self.env_names.add(name)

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
        for taker in (env_class, env_class.tasks, env_class.score_group):
            unused.difference_update(accepted(taker, kwargs))
    if unused:
        raise UserError(f"--env-kwargs: {' and '.join(sorted(names))} takes no argument {', '.join(sorted(unused))}.")

    for name in names:
        env_class = load_env(name)
        try:
            inspect.signature(env_class).bind(**accepted(env_class, kwargs))
        except TypeError as error:
            raise UserError(f"env {name}: {error}. Pass it in --env-kwargs.") from None
