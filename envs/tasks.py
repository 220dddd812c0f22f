"""From the flags to tasks: reading each source, checking its rows, and holding some out."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envs.base import Row
from envs.columns import _checking_images, prompt_identity, row_images
from envs.data import Rows
from envs.loading import load
from envs.mixing import as_list, set_names
from envs.split import MAX_HELD_OUT, DataRecord, hold_out  # noqa: F401
from envs.task_sets import (  # noqa: F401
    PROMPTS,
    Mixture,
    Task,
    TaskSet,
    accepted,
    batch_positions,
    content_hash,
    env_of,
    load_env,
    row_for,
    sample_positions,
)
from verbatim.user_error import UserError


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


def _combined(sets: list[TaskSet], sources: list[str], split: str, weights: Sequence[float] | None) -> Any:
    for tasks, source in zip(sets, sources, strict=True):
        if len(tasks) == 0:
            raise UserError(f"{source} has no {split} tasks.")
    if len(sets) == 1:
        return sets[0]
    return Mixture(dict(zip(set_names(sources), sets, strict=True)), weights if split == "train" else None)


@dataclass
class _ReadSource:
    tasks: TaskSet
    prompt_hashes: np.ndarray  # [tasks]

    def only(self, chosen: np.ndarray) -> TaskSet:
        tasks = copy.copy(self.tasks)
        tasks.indices = tasks.indices[chosen]
        return tasks


class _Reader:
    """It has each row of a source checked by its env."""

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
        record = self._options.record
        identify = _prompt_in_first_release if record.began_in_first_release else prompt_identity
        rows = Rows(source, split)
        row_hashes = np.empty(len(rows), np.uint64)
        prompt_hashes = np.empty(len(rows), np.uint64)
        is_usable = np.ones(len(rows), bool)
        first_problem = None
        for index, row in enumerate(rows):
            row_hashes[index] = content_hash(row)
            with _checking_images(self._options.check_takes_images) as image_digests:
                problem = self._problem_of(rows, row)
            if problem is None:
                identity = identify(row) or row
                # The same question about two images is two tasks, even if the env shows them in a way of its own.
                images = list(image_digests) or ([] if record.began_in_first_release else row_images(row))
                prompt_hashes[index] = content_hash([identity, images] if images else identity)
                continue
            is_usable[index] = False
            first_problem = first_problem or f"{rows.where(index)}: {problem}."
            if not self._options.skip_bad_rows:
                raise UserError(f"{first_problem} To leave such rows out, pass --skip-bad-rows.")

        if first_problem and not is_usable.any():
            raise UserError(f"no row of {source} is usable. {first_problem}")
        if first_problem:
            skipped = np.count_nonzero(~is_usable)
            record.notes.append(f"skipped {skipped:,} of {len(rows):,} rows as unusable. The first is {first_problem}")
        record.note_rows("--data" if split == "train" else "--eval-data", source, row_hashes)
        tasks = TaskSet(rows, self._env, self._env_kwargs, np.flatnonzero(is_usable), self._default_env)
        return _ReadSource(tasks, prompt_hashes[is_usable])

    def _problem_of(self, rows: Rows, row: Row) -> str | None:
        try:
            name = self._env or env_of(row, self._default_env)
            env_class = load_env(name)
            env_class.check(row_for(env_class, rows, row))
            self._options.check_row(row)
        except KeyError as error:
            return f"no column {error} (found: {', '.join(row)})"
        except (ValueError, UserError) as error:
            return str(error).rstrip(".")
        self.env_names.add(name)
        return None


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
    """Where rows name several envs, each gets the arguments that it takes. None may go unused."""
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
