"""A turn's ids at four bytes each, without those that an earlier turn already holds."""

import bisect
import copy
import gc
import json
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

ID_BYTES = 4


@dataclass(slots=True, eq=False, repr=False)
class CompactIds:
    """A prompt and then its reply: the first `kept` ids of `before`, and then `added`. It is never changed."""

    before: "CompactIds | None"
    kept: int  # At most `prompt_length`, so the whole reply is in `added`.
    added: bytes
    prompt_length: int
    length: int

    @classmethod
    def of(cls, prompt: bytes, sampled: bytes, before: "CompactIds | None" = None) -> "CompactIds":
        kept = count_common(before.between(0, before.length), prompt) if before else 0
        prompt_length = len(prompt) // ID_BYTES
        length = prompt_length + len(sampled) // ID_BYTES
        return cls(before, kept, prompt[kept * ID_BYTES :] + sampled, prompt_length, length)

    def prompt(self) -> bytes:
        return self.between(0, self.prompt_length)

    def sampled(self) -> bytes:
        return self.added[(self.prompt_length - self.kept) * ID_BYTES :]

    def between(self, start: int, end: int) -> bytes:
        """The ids from `start` up to `end`."""
        pieces = []
        holder: CompactIds | None = self
        while holder and start < end:
            kept = holder.kept
            if kept < end:
                first = start - kept if start > kept else 0
                pieces.append(holder.added[first * ID_BYTES : (end - kept) * ID_BYTES])
                end = kept
            holder = holder.before
        pieces.reverse()
        return b"".join(pieces)

    def following(self, before: "CompactIds | None") -> "CompactIds":
        """The same ids, held as what they add to `before`."""
        if self.before is before:
            return self
        return CompactIds.of(self.prompt(), self.sampled(), before)


def to_bytes(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


def to_list(ids: bytes) -> list[int]:
    return array("I", ids).tolist()


def count_common(a: bytes, b: bytes) -> int:
    """How many ids both start with."""
    if len(a) > len(b):
        return count_common(b, a)
    if b.startswith(a):
        return len(a) // ID_BYTES
    view = memoryview(a)

    def differs_up_to(index: int) -> bool:
        return not b.startswith(view[: (index + 1) * ID_BYTES])

    return bisect.bisect_left(range(len(a) // ID_BYTES), True, key=differs_up_to)


# ---- How a `Turn` holds its three lists compactly until a program asks for one ----
#
# A list that has been asked for, or assigned, is an ordinary attribute from then on, and it alone counts.

_LISTS = ("prompt_ids", "sampled_ids", "logprobs")
_COMPACT_FORMS = ("_ids", "_logprobs")
# What a list raises if it holds something other than ids or numbers. Such a turn stays as it is.
NOT_COMPACTABLE = (TypeError, OverflowError)


class _WithAttributes:
    pass


_attributes = vars(_WithAttributes)["__dict__"].__get__  # What `vars` gives, but without making the lists.


class CompactTurn(_WithAttributes):
    """The base of `Turn`. Code that runs over a whole step uses these methods, so that no list is made."""

    _ids: Any = None  # CompactIds, once they have been worked out
    _logprobs = b""  # as doubles

    def compact_ids(self, before: CompactIds | None = None) -> CompactIds:
        """The ids as they are now. It is the same object for as long as they are unchanged."""
        own = _attributes(self)
        ids: CompactIds = self._ids
        if "prompt_ids" not in own and "sampled_ids" not in own:
            return ids
        prompt = to_bytes(own["prompt_ids"]) if "prompt_ids" in own else ids.prompt()
        sampled = to_bytes(own["sampled_ids"]) if "sampled_ids" in own else ids.sampled()
        if ids is None or sampled != ids.sampled() or prompt != ids.prompt():
            self._ids = ids = CompactIds.of(prompt, sampled, before)
        return ids

    def compact_logprobs(self) -> bytes:
        own = _attributes(self)
        if "logprobs" in own:
            return array("d", own["logprobs"]).tobytes()
        return self._logprobs

    @property
    def sampled_count(self) -> int:
        own = _attributes(self)
        if "sampled_ids" in own:
            return len(own["sampled_ids"])
        return self._ids.length - self._ids.prompt_length

    def lazy_copy(self) -> Any:
        """A turn with lists of its own. Those that this one holds compactly are made only if they are asked for."""
        copied = object.__new__(type(self))
        own = _attributes(copied)
        own.update(_attributes(self))
        for name in own.keys() & _LISTS:
            own[name] = list(own[name])
        if "info" in own:
            own["info"] = copy.deepcopy(own["info"])
        return copied

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The turn's attributes, for `vars(turn)`: every field, and no compact form."""
        own: dict[str, Any] = _attributes(self)
        if self._ids is not None:
            fields = {name: getattr(self, name) for name in _LISTS} | _other_attributes(self)
            own.clear()
            own.update(fields)
        return own

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class _MadeOnDemand:
    """One of a turn's lists, made from its compact form. Python comes here only if the turn lacks the attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, turn: CompactTurn | None, owner: type) -> list[Any]:
        if turn is None or turn._ids is None:
            raise AttributeError(self._name)  # So `dataclass` does not take this for a default.
        values: list[Any]
        if self._name == "prompt_ids":
            values = to_list(turn._ids.prompt())
        elif self._name == "sampled_ids":
            values = to_list(turn._ids.sampled())
        else:
            values = array("d", turn._logprobs).tolist()
        return _attributes(turn).setdefault(self._name, values)


for _name in _LISTS:
    setattr(CompactTurn, _name, _MadeOnDemand(_name))


def compact(turns: Sequence[CompactTurn], start: int = 0) -> None:
    """Let go of the lists of an episode's turns, from `start` on.

    A list that something else still refers to stays, since a change that is made through it must not be lost.
    """
    for index in range(start, len(turns)):
        turn = turns[index]
        own = _attributes(turn)
        if own.keys().isdisjoint(_LISTS):
            continue
        try:
            turn.compact_ids(before=turns[index - 1]._ids if index else None)
            turn._logprobs = turn.compact_logprobs()
        except NOT_COMPACTABLE:
            continue
        for name in own.keys() & _LISTS:
            if sys.getrefcount(own[name]) <= 2:  # One is the turn's, and one is this call's.
                del own[name]


# ---- Writing turns to a pickle or to JSON, without making their lists ----

# A turn in a pickle: its ids' `kept`, `added` and `prompt_length`, its log-probs, and its other attributes.
# It is a plain tuple, since a step has 100,000 of them and records take several times as long to load.
_Row = tuple[int, bytes, int, bytes, dict[str, Any]]


def to_rows(turns: Sequence[CompactTurn]) -> list[_Row]:
    rows = []
    ids = None
    for turn in turns:
        ids = turn.compact_ids(ids).following(ids)  # as what they add to those of the turn before
        rows.append((ids.kept, ids.added, ids.prompt_length, turn.compact_logprobs(), _other_attributes(turn)))
    return rows


def from_rows(rows: list[_Row], turn_class: type) -> list[Any]:
    turns = []
    ids = None
    for kept, added, prompt_length, logprobs, others in rows:
        ids = CompactIds(ids, kept, added, prompt_length, kept + len(added) // ID_BYTES)
        turn: Any = object.__new__(turn_class)
        _attributes(turn).update(others, _ids=ids, _logprobs=logprobs)
        turns.append(turn)
    return turns


def json_of_turns(turns: Sequence[CompactTurn], as_json: Callable[[Any], Any] = lambda value: value) -> Iterator[str]:
    """Pieces of a JSON list, with whole prompts. Each prompt reuses the text of the ids that it keeps."""
    yield "["
    text = ""  # The ids of the turn before, each with a comma and a space in front of it.
    before = None
    for index, turn in enumerate(turns):
        if index:
            yield ", "
        try:
            ids = turn.compact_ids(before).following(before)
            logprobs = array("d", turn.compact_logprobs()).tolist()
        except NOT_COMPACTABLE:
            yield json.dumps(as_json(vars(turn)), default=str)
            continue
        if before and ids.kept < before.length:
            text = text.rsplit(", ", before.length - ids.kept)[0]
        text += _as_text(ids.between(ids.kept, ids.prompt_length))
        sampled = _as_text(ids.sampled())
        yield '{"prompt_ids": ['
        yield text[2:]
        yield f'], "sampled_ids": [{sampled[2:]}], '
        yield json.dumps({"logprobs": logprobs, **as_json(_other_attributes(turn))}, default=str).removeprefix("{")
        text += sampled
        before = ids
    yield "]"


def _as_text(ids: bytes) -> str:
    if not ids:
        return ""
    return ", " + json.dumps(to_list(ids))[1:-1]


def _other_attributes(turn: CompactTurn) -> dict[str, Any]:
    others = dict(_attributes(turn))
    for name in _LISTS + _COMPACT_FORMS:
        others.pop(name, None)
    return others


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause Python's garbage collector, for code that makes objects for each turn of a step.

    So many would set off several searches of the whole heap, which take longer than the work itself.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
