"""From the flags to tasks: checking each source's rows, holding some out, and drawing those of a step.

SFT shares all of this but the envs. It makes an episode of a row, where RL makes a `Task`.
"""

import bisect
import hashlib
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
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile

import numpy as np

from envs.base import Env, Row
from episode import copy_nested, loggable
from verbatim.data.files import SUFFIXES, Rows
from verbatim.data.rows import PROMPT_COLUMNS, checking_images, find, prompt_identity, row_images, tool_settings
from verbatim.data.split import DataRecord, SourceHashes
from verbatim.loading import BUILT_IN, accepted, file_of, in_start_folder, load, load_built_in
from verbatim.messages import as_messages, text_of
from verbatim.user_error import UserError

PROMPTS = "prompts"  # The name of the env for rows that need no reward.
# For each env, the whole names in verl's "data_source" column that pick it, in lower case.
_DATA_SOURCES = {
    "gsm8k": r"(openai/)?gsm8k",
    "math": r"math|math_dapo|lighteval/math|digitallearninggmbh/math-lighteval|huggingfaceh4/math-500|aime[-_]?\d*",
}
_PLAIN_SKYRL_ENVS = ("aime", "gsm8k_multi_turn")  # SkyRL's others run code or SQL, or call a server.
_ROWS_WORTH_REMEMBERING = 1000  # Fewer are checked in a moment.
_OWN_TASKS_FINGERPRINTED = 256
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


@dataclass(eq=False)
class Source:
    """The rows in use of a file, of a run's episode files, or of an env's own tasks."""

    name: str
    parts: Sequence[Sequence[Row]]
    numbers: np.ndarray  # [rows in use], counted through all parts

    def __len__(self) -> int:
        return len(self.numbers)

    def only(self, chosen: np.ndarray) -> "Source":
        return replace(self, numbers=self.numbers[chosen])

    def locate(self, position: int) -> tuple[Any, int]:
        """The part that has a row, and the row's index there."""
        starts = [0, *accumulate(map(len, self.parts))]
        number = int(self.numbers[position])
        part = bisect.bisect_right(starts, number) - 1
        return self.parts[part], number - starts[part]


class TaskSet:
    """One source or several. A batch draws from them by weight, and a sample takes `size` from each.

    `make(source, position, name)` gives a row's task, or None to leave it out. A lone source has no name.
    """

    def __init__(
        self, sources: list[Source], make: Callable[[Source, int, str], Any], weights: Sequence[float] | None = None
    ) -> None:
        self.sources = sources
        self._make = make
        self._weights = weights
        self._names = set_names([source.name for source in sources]) if len(sources) > 1 else [""]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __getitem__(self, position: int) -> Any:
        for source, name in zip(self.sources, self._names, strict=True):
            if position < len(source):
                return self._make(source, position, name)
            position -= len(source)
        raise IndexError("there are not that many tasks")

    def batch(self, seed: int, step: int, size: int, refill: int = 0) -> list[Any]:
        return self._made(mixed_positions(list(map(len, self.sources)), self._weights, seed, step, size, refill))

    def sample(self, size: int) -> list[Any]:
        numbered = enumerate(self.sources)
        return self._made([(index, at) for index, source in numbered for at in sample_positions(len(source), size)])

    def _made(self, places: list[tuple[int, int]]) -> list[Any]:
        made = (self._make(self.sources[index], position, self._names[index]) for index, position in places)
        return [one for one in made if one is not None]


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


# ---- Reading and checking the sources ----


@dataclass
class DataOptions:
    """How data files are read, beyond which they are."""

    weights: Sequence[float] | None = None  # one for each source to train on
    reward_weights: list[float] | None = None
    skip_bad_rows: bool = False
    allowed_envs: Sequence[str] = ()  # the files and modules that a row's "env_class" may name
    needs_reward: bool = True  # if not, a row that names no env needs only a prompt
    check_row: Callable[[Row], None] = lambda row: None  # it raises ValueError, as an env's `check` does
    check_takes_images: Callable[[], object] = lambda: None  # it gives the image processor, or raises UserError
    record: DataRecord = field(default_factory=DataRecord)
    check_settings: Any = None  # all that `check_row` depends on, as JSON. With None, no check is remembered.


@dataclass
class Usable:
    """What the check of a row finds, if the row can be used."""

    task_hash: int
    question: list[str] | None
    kind: str  # The rows of each kind are counted. For RL, it is the name of their env.


# It raises for a row that cannot be used, and gives None for one that is not wanted. Its last argument fills with the
# digests of the row's images as it reads them.
RowCheck = Callable[[Rows, Row, Collection[str]], Usable | None]


@dataclass
class CheckedSource:
    source: Source
    hashes: SourceHashes
    kinds: Counter[str]


def question_of(row: Row) -> list[str] | None:
    """What the user says in a row's prompt, or None if it has none in a known form."""
    prompt = prompt_identity(row)
    if isinstance(prompt, str):
        return [prompt.strip()]
    with suppress(ValueError, AttributeError):  # A user's own env may keep anything in that column.
        return [text_of(message).strip() for message in as_messages(prompt) if message["role"] == "user"] or None
    return None


def split_sources(
    train: list[CheckedSource], given: list[CheckedSource], holds_out: bool, record: DataRecord
) -> dict[str, list[Source]]:
    """The rows for "train" and for "eval". The latter are of `train` if it `holds_out`, and otherwise of `given`."""
    trainable, evaluated = record.split([one.hashes for one in train], [one.hashes for one in given], holds_out)
    with_masks = zip(train if holds_out else given, evaluated, strict=True)
    return {
        "train": [one.source.only(mask) for one, mask in zip(train, trainable, strict=True)],
        # A source that joined the run late may have only prompts that were trained on before.
        "eval": [one.source.only(mask) for one, mask in with_masks if mask.any()],
    }


def set_names(sources: Sequence[str]) -> list[str]:
    """A short name for each source, for its metrics: "test" for data/test.jsonl, or "a-test" if that is needed."""
    parts = [_without_suffix(PurePath(source)).parts for source in sources]
    for length in range(1, max(map(len, parts), default=1) + 1):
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


@dataclass
class _Findings:
    """The result of a source's check, in the form in which it is remembered."""

    hashes: list[np.ndarray]  # the arrays of `SourceHashes`
    kinds: dict[str, int]
    first_problem: str
    problem_count: int
    has_images: bool


def check_source(name: str, parts: Sequence[Rows], options: DataOptions, check: RowCheck) -> CheckedSource:
    record = options.record
    key = [[rows.fingerprint for rows in parts], name, options.check_settings, options.skip_bad_rows, record.split_by]
    memory = None
    if options.check_settings is not None and sum(map(len, parts)) >= _ROWS_WORTH_REMEMBERING:
        from datasets.config import HF_DATASETS_CACHE

        memory = Path(HF_DATASETS_CACHE, "verbatim-checks", f"rows-{content_hash(key):016x}.npz")
    found = _remembered(memory) if memory else None
    if found is None:
        found = _check_each_row(parts, options, check)
        if memory and not found.has_images:  # An image's file may change while its row does not.
            _remember(memory, found)

    hashes = SourceHashes(name, *found.hashes)
    if found.problem_count and not len(hashes.usable):
        raise UserError(f"no row of {name} is usable. {found.first_problem}")
    if found.problem_count:
        skipped = f"{found.problem_count:,} of {len(hashes.all_rows):,}"
        record.notes.append(f"skipped {skipped} rows as unusable. The first is {found.first_problem}")
    return CheckedSource(Source(name, parts, hashes.usable), hashes, Counter(found.kinds))


def _check_each_row(parts: Sequence[Rows], options: DataOptions, check: RowCheck) -> _Findings:
    row_hashes, numbers, task_hashes, question_hashes = arrays = [array(kind) for kind in "QqQQ"]
    found = _Findings([], Counter(), first_problem="", problem_count=0, has_images=False)
    for rows in parts:
        for index, row in enumerate(rows):
            row_hashes.append(content_hash(rows.as_hashed(row)))
            try:
                with checking_images(options.check_takes_images) as image_digests:
                    usable = check(rows, row, image_digests)
            except (ValueError, UserError) as error:
                found.problem_count += 1
                found.first_problem = found.first_problem or f"{rows.where(index)}: {str(error).rstrip('.')}."
                if not options.skip_bad_rows:
                    raise UserError(f"{found.first_problem} To leave such rows out, pass --skip-bad-rows.") from None
                usable = None
            images = list(image_digests) or row_images(row)
            found.has_images = found.has_images or bool(images)
            if usable:
                found.kinds[usable.kind] += 1
                numbers.append(len(row_hashes) - 1)
                task_hashes.append(usable.task_hash)
                question_hashes.append(content_hash([usable.question, images]) if usable.question else usable.task_hash)
    return replace(found, hashes=[np.array(one) for one in arrays])


def _remember(file: Path, found: _Findings) -> None:
    """Keep a check's result, with a digest of each source file that may have had a part in it."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    code = {}
    for name, module in list(sys.modules.items()):
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if os.path.isfile(path) and (name.startswith(("verbatim", "envs")) or not path.startswith(libraries)):
            code[path] = zlib.crc32(Path(path).read_bytes())
    aside = file.with_name(f"{secrets.token_hex(8)}.npz")  # Every rank writes the same.
    with suppress(OSError):  # The rows are then only checked again.
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(aside, json.dumps([code, vars(found) | {"hashes": []}]), *found.hashes)
        aside.replace(file)


def _remembered(file: Path) -> _Findings | None:
    """An earlier start's result, if none of the code that it ran has changed."""
    with suppress(OSError, BadZipFile), np.load(file) as stored:
        text, *hashes = stored.values()
        code, fields = json.loads(text.item())
        if all(zlib.crc32(Path(path).read_bytes()) == digest for path, digest in code.items()):
            return _Findings(**fields | {"hashes": hashes})
    return None


# ---- The tasks of RL, and the env that plays each ----


def load_tasks(
    splits: Sequence[str],
    env: str | None,
    env_kwargs: dict[str, Any],
    data: str | Sequence[str] | None,
    eval_data: str | Sequence[str] | None,
    options: DataOptions | None = None,
) -> dict[str, TaskSet]:
    """The tasks for each of `splits` ("train", "eval"), from the data flags or else from the env."""
    options = options or DataOptions()
    reader = TaskReader(env, env_kwargs, options)
    if env:
        _check_kwargs({env}, env_kwargs)  # A slip shows before a large file is read.

    holds_out = bool(data) and not eval_data and "eval" in splits
    # Scoring reads --data only for its split, or to learn that --eval-data names the same rows.
    reads_data = holds_out or "train" in splits or data == eval_data
    train = [reader.read(name, "train") for name in as_list(data) if reads_data]
    given = [reader.read(name, "eval") for name in as_list(eval_data) if "eval" in splits]
    # An env's own tasks count as trained before anything is chosen for evaluation.
    own_train = []
    if env and not data and "train" in splits:
        own_train = [_own_source(env, "train", env_kwargs, options.record)]
    sources = split_sources(train, given, holds_out, options.record)
    for split in splits:
        if env and not sources[split]:
            sources[split] = own_train if split == "train" else [_own_source(env, split, env_kwargs, options.record)]
        if not sources[split]:
            raise UserError("there are no tasks. Pass --env, or --data with rows that name their env.")
        for source in sources[split]:
            if len(source) == 0:
                raise UserError(f"{source.name} has no {split} tasks.")

    env_names = {env} if env else {name for one in train + given for name in one.kinds}
    options.record.env_files = [file for name in sorted(env_names) if (file := file_of(name))]
    _check_kwargs(env_names, env_kwargs)
    if options.reward_weights is not None:
        for name in env_names:
            _load_env(name).check_reward_weights(options.reward_weights)
    weights = {"train": options.weights}
    return {split: TaskSet(sources[split], reader.make, weights.get(split)) for split in splits}


class TaskReader:
    """Has each row checked by its env, and makes its task. `env` plays all rows. Without it, each names its own."""

    def __init__(self, env: str | None, env_kwargs: dict[str, Any], options: DataOptions) -> None:
        self._env = env
        self._env_kwargs = env_kwargs
        self._options = options
        self._check_options: dict[str, dict[str, Any]] = {}  # By env, the --env-kwargs that its `check` takes.

    def read(self, name: str, split: str) -> CheckedSource:
        options = self._options
        if options.check_settings is not None:
            env_settings = [self._env, self._env_kwargs, options.allowed_envs, options.needs_reward]
            options = replace(options, check_settings=[options.check_settings, env_settings, os.getcwd()])
        return check_source(name, [Rows(name, split)], options, self._check)

    def make(self, source: Source, position: int, source_name: str) -> Task:
        rows, index = source.locate(position)
        row = rows[index]
        name = self._env or env_of(row, self._options.needs_reward)
        env_class = _load_env(name)
        make_env = partial(env_class, **accepted(env_class, self._env_kwargs))
        short_name = name.rpartition(":")[2]  # "Class", of "path/file.py:Class"
        return Task(short_name, make_env, _row_for(env_class, rows, row), self._env_kwargs, source_name)

    def _check(self, rows: Rows, row: Row, image_digests: Collection[str]) -> Usable:
        name = self._env or env_of(row, self._options.needs_reward)
        if name not in self._check_options:
            if not self._env:
                _check_is_allowed(name, self._options.allowed_envs)
            self._check_options[name] = accepted(partial(_load_env(name).check, row), self._env_kwargs)
        try:
            env_class = _load_env(name)
            env_class.check(_row_for(env_class, rows, row), **self._check_options[name])
            self._options.check_row(row)
        except KeyError as error:
            raise ValueError(f"no column {error} (found: {', '.join(row)})") from None

        row = rows.as_hashed(row)
        images = list(image_digests)
        if self._options.record.split_by == "column":
            identity = next((row[column] for column in PROMPT_COLUMNS if row.get(column)), row)
        else:
            identity = prompt_identity(row) or row
            # The same question about two images is two tasks, even if the env shows them in a way of its own.
            images = images or row_images(row)
        return Usable(content_hash([identity, images] if images else identity), question_of(row), name)


def env_of(row: Row, needs_reward: bool = True) -> str:
    """The env that a SkyRL row names, or that a verl row's data source stands for."""
    name = str(find(row, ["env_class"]) or "")
    if name in BUILT_IN or name == PROMPTS or ":" in name:
        return name
    if name in _PLAIN_SKYRL_ENVS:
        return "skyrl_gym"
    if name:
        raise ValueError(
            f'its "env_class", {name!r:.60}, is no built-in env. Pass --env, or --env skyrl_gym for SkyRL\'s'
        )
    if settings := tool_settings(row):
        raise ValueError(f"it asks for tools or an interaction, in {', '.join(settings)}. Pass an --env that has them")
    if not needs_reward:
        return PROMPTS
    data_source = str(find(row, ["data_source"]) or "")
    for name, known in _DATA_SOURCES.items():
        if re.fullmatch(known, data_source.strip().lower()):
            return name
    if data_source:
        raise ValueError(f'no reward is known for its "data_source", {data_source!r:.60}. Pass --env')
    raise ValueError('it names no env. Pass --env, or add an "env_class" column')


@in_start_folder()
def _check_is_allowed(name: str, allowed: Sequence[str]) -> None:
    """Refuse a row's env unless it is built in, or the command line names its file. Loading a file runs it."""
    source, colon, _ = name.rpartition(":")
    if colon and os.path.realpath(source) not in [os.path.realpath(one) for one in allowed]:
        raise ValueError(f'its "env_class" would run {source!r:.200}. If you trust that code, name it in --allow-envs')


def _load_env(name: str) -> type[Env]:
    return load_built_in(name, "prompts:Prompts") if name == PROMPTS else load(name)


def _row_for(env_class: type[Env], rows: Sequence[Row], row: Row) -> Row:
    return rows.with_null_cells(row) if isinstance(rows, Rows) and env_class.wants_null_cells else row


def _own_source(env: str, split: str, env_kwargs: dict[str, Any], record: DataRecord) -> Source:
    """An env's own tasks. Those to evaluate on leave out the questions that the weights are trained on."""
    tasks = load(env).tasks
    if inspect.signature(tasks).parameters.keys() & {"self", "cls"}:
        raise UserError(f"env {env}: put @classmethod above tasks().")
    own: Any = tasks(split, **accepted(tasks, env_kwargs))
    if hasattr(own, "keys"):  # a dict or a DataFrame, where an index would pick a column
        raise UserError(f"env {env}: tasks() must return a list of dicts, not a {type(own).__name__}.")
    if not hasattr(own, "__getitem__"):
        own = list(own or ())  # a generator, or None

    source = Source(env, [own], np.arange(len(own)))
    spread = [_as_dict(own[index]) for index in range(0, len(own), max(1, len(own) // _OWN_TASKS_FINGERPRINTED))]
    record.own_tasks[split] = f"{content_hash([len(own), copy_nested(spread, _stable_text)]):016x}"
    if not 0 < len(own) <= _MOST_OWN_TASKS_COMPARED or question_of(spread[0]) is None:
        return source
    rows = [_as_dict(own[index]) for index in range(len(own))]
    hashes = np.array([content_hash([question_of(row), row_images(row)]) for row in rows], np.uint64)
    if split == "train":
        record.add_own(hashes)
        return source
    return source.only(record.unseen_rows(SourceHashes(env, hashes, source.numbers, hashes, hashes)))


def _check_kwargs(names: set[str], kwargs: dict[str, Any]) -> None:
    """Refuse --env-kwargs that no env takes, or that lack what one needs. Each env gets those that it takes."""
    unused = set(kwargs)
    for name in names:
        env_class = _load_env(name)
        for taker in (env_class, env_class.tasks, env_class.score_group, partial(env_class.check, {})):
            unused.difference_update(accepted(taker, kwargs))
    if unused:
        raise UserError(f"--env-kwargs: {' and '.join(sorted(names))} takes no argument {', '.join(sorted(unused))}.")

    for name in names:
        env_class = _load_env(name)
        try:
            inspect.signature(env_class).bind(**accepted(env_class, kwargs))
        except TypeError as error:
            raise UserError(f"env {name}: {error}. Pass it in --env-kwargs.") from None
