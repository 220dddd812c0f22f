"""Tasks: which env each belongs to, and which ones a step gets."""

import hashlib
import importlib.util
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from envs.base import Env, Row
from envs.columns import find, tool_settings
from envs.data import Rows
from envs.loading import BUILT_IN, load
from envs.mixing import mixed_positions, shuffled
from envs.prompts import Prompts
from episode import copy_nested, loggable

PROMPTS = "prompts"  # The name of the env for rows that need no reward.
_RECORDED_CHARS = 1000  # An episode records this much of each text in its task,
_RECORDED_ITEMS = 50  # and this many items of each list or dict.


@dataclass
class Task:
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
    """Some of `rows`. `env` is the env for all of them. Without it, each row names its own, or gets `default_env`."""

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


def batch_positions(count: int, seed: int, step: int, size: int, refill: int = 0) -> list[int]:
    """The step's part of a shuffle that is renewed each epoch."""
    return [position for _, position in mixed_positions([count], None, seed, step, size, refill)]


def sample_positions(count: int, size: int) -> list[int]:
    """The same `size` positions in every run, or all of them for -1."""
    order = shuffled(count, seed=0, epoch=0, refill=0)
    if size >= 0:
        order = order[:size]
    return sorted(order.tolist())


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
    return Prompts if name == PROMPTS else load(name)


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


def content_hash(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=_as_text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _as_text(value: Any) -> str:
    """The text of a PIL image has only its size and its address."""
    if _is_pil_image(value):
        data = getattr(value, "stored_bytes", None) or value.tobytes()
        return f"{value.size} {hashlib.sha256(data).hexdigest()}"
    return str(value)


def _is_pil_image(value: Any) -> bool:
    return hasattr(value, "getpixel") and hasattr(value, "tobytes")


def _as_dict(row: Any) -> Row:
    """An env's own `tasks` may give anything."""
    return row if isinstance(row, dict) else {"task": row}


def _stable_text(leaf: Any) -> str:
    """Keys of several types could not be sorted, and an object's text may hold its address, which differs each run."""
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
