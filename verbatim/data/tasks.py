"""From the flags to tasks: checking each source's rows, holding some out, and drawing those of a step."""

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
from verbatim.data.split import DataRecord, SourceHashes
from verbatim.loading import BUILT_IN, accepted, file_of, load, load_built_in
from verbatim.messages import as_messages, text_of
from verbatim.user_error import UserError

PROMPTS = "prompts"  # The name of the env for rows that need no reward.
_MATH_WORD = re.compile(r"(deep|meta|open|numina)?math(s|ematics)?|aime")
_ROWS_WORTH_REMEMBERING = 1000  # Fewer are checked in a moment.
_MOST_OWN_TASKS_COMPARED = 100_000  # An env may make up any number of tasks as they are asked for.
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

    def only(self, chosen: np.ndarray) -> "TaskSet":
        return TaskSet(self.rows, self.env, self.env_kwargs, self.indices[chosen], self.default_env)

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


# ---- Reading the sources ----


def question_of(row: Row) -> list[str] | None:
    """What the user says in a row's prompt, or None if it has none in a known form."""
    prompt = prompt_identity(row)
    if isinstance(prompt, str):
        return [prompt.strip()]
    with suppress(ValueError, AttributeError):  # A user's own env may keep anything in that column.
        return [text_of(message).strip() for message in as_messages(prompt) if message["role"] == "user"] or None
    return None


@dataclass
class DataOptions:
    """How data files are read, beyond which they are."""

    weights: Sequence[float] | None = None  # one for each source to train on
    reward_weights: list[float] | None = None
    skip_bad_rows: bool = False
    needs_reward: bool = True  # if not, a row that names no env needs only a prompt
    check_row: Callable[[Row], None] = lambda row: None  # it raises ValueError, as an env's `check` does
    check_takes_images: Callable[[], object] = lambda: None  # it raises UserError for a model of text alone
    question_of: Callable[[Row], list[str] | None] = question_of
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

    holds_out = bool(data) and not eval_data and "eval" in splits
    # Scoring reads --data only for its split, or to learn that --eval-data names the same rows.
    reads_data = holds_out or "train" in splits or data == eval_data
    train = [reader.read(source, "train") for source in as_list(data) if reads_data]
    given = [reader.read(source, "eval") for source in as_list(eval_data) if "eval" in splits]
    masks = options.record.split([one.hashes for one in train], [one.hashes for one in given], holds_out)
    sets = {}
    for split, read, chosen in zip(("train", "eval"), (train, train if holds_out else given), masks, strict=True):
        sets[split] = [(one.hashes.name, one.tasks.only(mask)) for one, mask in zip(read, chosen, strict=True)]
    # A source that joined the run late may have only prompts that were trained on before.
    sets["eval"] = [(source, tasks) for source, tasks in sets["eval"] if len(tasks)]
    for split in splits:
        if not sets[split] and not env:
            raise UserError("there are no tasks. Pass --env, or --data with rows that name their env.")
        if env and not sets[split]:
            sets[split] = [(env, _own_task_set(env, split, env_kwargs, options.record))]

    options.record.env_files = [file for name in sorted(reader.env_names) if (file := file_of(name))]
    _check_kwargs(reader.env_names, env_kwargs)
    if options.reward_weights is not None:
        for name in reader.env_names:
            load_env(name).check_reward_weights(options.reward_weights)
    return {split: _combined(sets[split], split, options.weights) for split in splits}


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


def _combined(named: list[tuple[str, TaskSet]], split: str, weights: Sequence[float] | None) -> Any:
    for source, tasks in named:
        if len(tasks) == 0:
            raise UserError(f"{source} has no {split} tasks.")
    sources, sets = zip(*named, strict=True)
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
    options: DataOptions,
    hash_task: Callable[[Rows, Row, Collection[str]], int | None],
    tally: Counter[str],
) -> SourceHashes:
    """A source's usable rows, numbered through all of its `parts`, with their hashes.

    `hash_task` raises for a row that cannot be used, and gives None for one that is not wanted. Its last argument
    fills with the digests of the row's images as it reads them. It may count things in `tally`.
    """
    record = options.record
    key = [[rows.fingerprint for rows in parts], source, options.check_settings, options.skip_bad_rows, record.split_by]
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
    return SourceHashes(source, checked.row_hashes, checked.usable, checked.task_hashes, checked.question_hashes)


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
                question = options.question_of(row)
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
    hashes: SourceHashes


class _Reader:
    """Reads sources into tasks, and has each row checked by its env."""

    def __init__(self, env: str | None, env_kwargs: dict[str, Any], options: DataOptions) -> None:
        self._env = env
        self._env_kwargs = env_kwargs
        self._options = options
        self._default_env = None if options.needs_reward else PROMPTS
        self._check_options: dict[str, dict[str, Any]] = {}  # By env, the --env-kwargs that its `check` takes.
        self.env_names = {env} if env else set()

    def read(self, source: str, split: str) -> _ReadSource:
        rows = Rows(source, split)
        options = self._options
        if options.check_settings is not None:
            env_settings = [self._env, self._env_kwargs, self._default_env]
            options = replace(options, check_settings=[options.check_settings, env_settings, os.getcwd()])
        rows_by_env: Counter[str] = Counter()
        hash_task = partial(self._hash_task, rows_by_env)
        hashes = check_rows(source, [rows], options, hash_task, rows_by_env)
        self.env_names.update(rows_by_env)
        return _ReadSource(TaskSet(rows, self._env, self._env_kwargs, hashes.usable, self._default_env), hashes)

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
        if self._options.record.split_by == "column":
            identity = _prompt_column(row) or row
        else:
            identity = prompt_identity(row) or row
            # The same question about two images is two tasks, even if the env shows them in a way of its own.
            images = images or row_images(row)
        return content_hash([identity, images] if images else identity)


def _prompt_column(row: Row) -> Any:
    for column in ("prompt", "question", "problem"):
        if row.get(column) not in (None, ""):
            return row[column]
    return None


def _own_task_set(env: str, split: str, env_kwargs: dict[str, Any], record: DataRecord) -> TaskSet:
    """An env's own tasks. Those to evaluate on leave out what the starting model was trained on."""
    tasks = TaskSet(_own_tasks(env, split, env_kwargs), env, env_kwargs)
    if split == "train" or not len(record.trained) or not 0 < len(tasks) <= _MOST_OWN_TASKS_COMPARED:
        return tasks
    rows = [_as_dict(tasks.rows[index]) for index in range(len(tasks))]
    hashes = np.array([content_hash([question_of(row), row_images(row)]) for row in rows], np.uint64)
    return tasks.only(record.unseen_rows(SourceHashes(env, hashes, tasks.indices, hashes, hashes)))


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
