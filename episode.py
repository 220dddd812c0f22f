"""The records of a rollout. The trainer sees these ids and nothing else."""

import bisect
import copy
import json
import math
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import compress
from typing import Any, NamedTuple

from verbatim.redaction import without_secrets
from verbatim.user_error import UserError

ID_BYTES = 4
_MAX_DEPTH = 100
_MAX_INT_BITS = 10_000  # Python refuses to write an integer of over 4,300 digits.


class ImageSpan(NamedTuple):
    """An image in a prompt. `prompt_ids[start:end]` go from its first feature to its last."""

    picture: Any  # a `verbatim.pictures.Picture`, which is a hash; in an episode that was read from a file, only that
    start: int
    end: int


@dataclass
class Request:
    """What an episode asks of the engine."""

    prompt_ids: list[int]
    max_tokens: int
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    stop: Sequence[str] = ()  # strings that end this reply, besides those of --stop
    images: Sequence[ImageSpan] = ()

    @property
    def image_hashes(self) -> list[str]:
        return [span.picture for span in self.images]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TurnIds:
    """A prompt and then its reply: the first `kept` ids of the turn `before`, and then `added`, at four bytes each.

    So an episode's memory grows with its length alone, and not with the sum of its prompts.
    """

    before: "TurnIds | None"
    kept: int  # It is at most `prompt_length`, so the whole reply is in `added`.
    added: bytes
    prompt_length: int

    @property
    def length(self) -> int:
        return self.kept + len(self.added) // ID_BYTES

    @property
    def context_length(self) -> int:
        """How many ids the model reads. The last sampled one is a target only."""
        return max(self.prompt_length, self.length - 1)

    def prompt(self) -> bytes:
        return self.between(0, self.prompt_length)

    def sampled(self) -> bytes:
        return self.added[(self.prompt_length - self.kept) * ID_BYTES :]

    def between(self, start: int, end: int) -> bytes:
        """The ids from `start` up to `end`."""
        pieces = []
        holder: TurnIds | None = self
        while holder and start < end:
            kept = holder.kept
            if kept < end:
                first = start - kept if start > kept else 0
                pieces.append(holder.added[first * ID_BYTES : (end - kept) * ID_BYTES])
                end = kept
            holder = holder.before
        return b"".join(reversed(pieces))

    def following(self, before: "TurnIds | None") -> "TurnIds":
        """The same ids, held as what they add to `before`."""
        if self.before is before:
            return self
        prompt = self.prompt()
        kept = count_common(before.between(0, before.length), prompt) if before else 0
        return TurnIds(before, kept, prompt[kept * ID_BYTES :] + self.sampled(), self.prompt_length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TurnIds) and (self.prompt(), self.sampled()) == (other.prompt(), other.sampled())

    def __repr__(self) -> str:
        return f"<{self.prompt_length} ids of prompt, and the reply {to_list(self.sampled())}>"

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A step has 100,000 of these, and a frozen dataclass's own way to be pickled is several times as slow."""
        return TurnIds, (self.before, self.kept, self.added, self.prompt_length)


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


@dataclass
class Turn:
    """One call of the engine: the ids it was given and the ids it returned. Make one with `Turn.of`.

    `prompt_ids`, `sampled_ids` and `logprobs` each give a new list, so a change to that list changes no turn.
    """

    ids: TurnIds
    packed_logprobs: bytes = field(repr=False)  # as doubles
    finish_reason: str = "stop"  # "stop" (a stop token or string) or "length"
    weight_version: int = 0  # steps finished when its first id was sampled
    reward: float = 0.0
    rewritten: bool = False  # the prompt does not extend the turn before
    stamp: str | None = None  # the engine's digest of what it ran; None in a turn that a program built by hand
    token_versions: list[int] | None = None  # one for each sampled id, if a sync came in the middle of the reply
    images: list[ImageSpan] | None = None
    info: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the env's notes, from `Step.info`
    role: str = field(default="", kw_only=True)
    trained: bool = field(default=True, kw_only=True)
    given: bool = field(default=False, kw_only=True)  # A restart took it from an earlier episode.
    max_tokens: int | None = field(default=None, kw_only=True)  # the room that the reply had

    @classmethod
    def of(
        cls, prompt_ids: Sequence[int], sampled_ids: Sequence[int], logprobs: Sequence[float] = (), **others: Any
    ) -> "Turn":
        ids = TurnIds(None, 0, to_bytes(prompt_ids) + to_bytes(sampled_ids), len(prompt_ids))
        return cls(ids, array("d", logprobs).tobytes(), **others)

    @property
    def prompt_ids(self) -> list[int]:
        return to_list(self.ids.prompt())

    @property
    def sampled_ids(self) -> list[int]:
        return to_list(self.ids.sampled())

    @property
    def logprobs(self) -> list[float]:
        """The sampler's, one for each sampled id."""
        return array("d", self.packed_logprobs).tolist()

    @property
    def sampled_count(self) -> int:
        return self.ids.length - self.ids.prompt_length

    def prompt_end(self, count: int) -> list[int]:
        """The last `count` ids of the prompt."""
        length = self.ids.prompt_length
        return to_list(self.ids.between(max(0, length - count), length))


@dataclass
class Context:
    """Where a turn lies in its episode's messages. It saw `messages[start:reply]`, and wrote `messages[reply]`."""

    start: int
    reply: int
    tools: list[int] | None = None  # the places of the episode's tools that it saw; None is all of them


@dataclass
class Episode:
    """One attempt at a task."""

    group: int  # Episodes share a baseline if they have the same `step` and `group`.
    env: str = ""
    stop_reason: str = "max_turns"  # "done", "max_turns", "context", "timeout" or "error"
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    task: dict[str, Any] = field(default_factory=dict)  # the row, with long values cut
    task_id: str = ""  # a hash of the whole row, so it is the same in every step and run
    source: str = ""  # the name of its data set, where there are several
    # One for each turn, if `messages` holds several conversations, or the env wrote as the assistant in mid-episode.
    contexts: list[Context] = field(default_factory=list)
    absent_rewards: dict[str, float] = field(default_factory=dict, kw_only=True)  # of the roles that have no turn
    hint: str = field(default="", kw_only=True)  # what only its teacher sees
    step: int = field(default=0, kw_only=True)  # the step that sampled it
    id: str = field(default="", kw_only=True)  # where its run sampled it, as step/group/number
    has_own_context: bool = field(default=False, kw_only=True)  # Its env has lowered the limit on the context.
    restarted: bool = field(default=False, kw_only=True)  # Its first turns were given.
    gave_gradient: bool | None = field(default=None, kw_only=True)  # None where that was not recorded

    @property
    def reward(self) -> float:
        """That of all its trained turns."""
        return sum((turn.reward for turn in self.turns if turn.trained), 0.0)

    @reward.setter
    def reward(self, total: float) -> None:
        """Re-score the episode. The whole reward then lies on its last trained turn."""
        if len(self.trained_roles) > 1:
            raise UserError("an episode with several roles has a reward for each. Change a turn's reward instead.")
        trained = [turn for turn in self.turns if turn.trained]
        for turn in trained:
            turn.reward = 0.0
        trained[-1].reward = float(total)

    @property
    def role_rewards(self) -> dict[str, float]:
        """What each role earned, trained or not, and whether it moved or not."""
        rewards: dict[str, float] = {}
        for turn in self.turns:
            rewards[turn.role] = rewards.get(turn.role, 0.0) + turn.reward
        return rewards | self.absent_rewards

    @property
    def trained_roles(self) -> list[str]:
        return list(dict.fromkeys(turn.role for turn in self.turns if turn.trained))

    def by_role(self) -> list["Episode"]:
        """The episode as it is trained: for each role, one that has only that role's trained turns."""
        roles = self.trained_roles
        if len(roles) < 2 and all(turn.trained for turn in self.turns):
            return [self]
        parts = []
        for role in roles:
            is_own = [turn.trained and turn.role == role for turn in self.turns]
            part = copy.copy(self)
            part.turns = list(compress(self.turns, is_own))
            part.contexts = list(compress(self.turn_contexts(), is_own))
            parts.append(part)
        return parts

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.sampled_count for turn in self.turns if not turn.given)

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("timeout", "error")

    @property
    def usable(self) -> bool:
        """Whether its reward means anything: the env held up, and there was room for a reply to train."""
        return any(turn.trained for turn in self.turns) and not self.failed

    def copy(self) -> "Episode":
        """A copy that can be changed freely. It shares only the ids, which nothing can change."""
        copied = copy.copy(self)
        copied.turns = list(map(_shallow_copy, self.turns))
        notes = pickle.loads(pickle.dumps([turn.info for turn in self.turns]))  # It is faster than a deep copy.
        for turn, info in zip(copied.turns, notes, strict=True):
            turn.info = info
        for name in ("messages", "tools", "metrics", "absent_rewards", "task"):
            setattr(copied, name, copy_nested(getattr(self, name)))
        copied.contexts = list(map(_shallow_copy, self.contexts))
        return copied

    def add_turn(self, turn: Turn) -> None:
        """Append a turn. It then holds only the ids that it adds to the turn before."""
        if self.turns:
            before = self.turns[-1].ids
            turn.ids = turn.ids.following(before)
            turn.rewritten = turn.ids.kept < before.length
        self.turns.append(turn)

    def add_step(self, step: Any) -> None:
        """Add the `Step` that answers the newest turn: its role, rewards, notes and metrics."""
        turn = self.turns[-1]
        turn.role = step.role or turn.role
        turn.trained = step.trained and turn.trained
        if turn.role in self.absent_rewards:  # It had earned this before its first move.
            turn.reward += self.absent_rewards.pop(turn.role)
        self._add(step, [turn.role])

    def add_late_step(self, step: Any) -> None:
        """Add a `Step` that comes after the last turn. Unless it names a role, each trained role gets its reward."""
        self._add(step, [step.role] if step.role else self.trained_roles)

    def _add(self, step: Any, earning_roles: list[str]) -> None:
        for role in earning_roles:
            self._pay(role, step.reward)
        for role, reward in step.role_rewards.items():
            self._pay(role, reward)
        self.turns[-1].info |= step.info
        self.metrics |= step.metrics

    def _pay(self, role: str, reward: float) -> None:
        """The reward goes to the role's last trained turn, or else to its last turn."""
        own = (turn for turn in reversed(self.turns) if turn.role == role)
        last = next(own, None)
        if last is None:
            self.absent_rewards[role] = self.absent_rewards.get(role, 0.0) + reward
            return
        if not last.trained:
            last = next((turn for turn in own if turn.trained), last)
        last.reward += reward

    def turn_contexts(self) -> list[Context]:
        """`contexts`, also for an episode that is a single conversation."""
        if self.contexts or not self.turns:
            return list(self.contexts)
        places = [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]
        return [Context(0, place) for place in places[-len(self.turns) :]]  # Any before those are examples.

    def conversation(self, context: Context) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The messages that a turn saw followed by its reply, and the tools that it saw."""
        messages = self.messages[context.start : context.reply + 1]
        if context.tools is None:
            return messages, self.tools
        return messages, [self.tools[place] for place in context.tools]

    def transcript(self) -> str:
        """The conversation, for people to read."""
        lines = []
        starts = {context.start for context in self.contexts}
        speakers = {context.reply: turn.role for context, turn in zip(self.turn_contexts(), self.turns, strict=False)}
        for place, message in enumerate(loggable(self.messages)):
            if place and place in starts:
                lines.append("--- a new context: the model sees only what follows ---")
            parts = []
            for key, value in message.items():
                if value and key not in ("role", "content"):
                    parts.append(f"[{key}] {value}")
            if message["content"]:
                parts.append(_as_shown(message["content"]))
            indented = "\n".join(parts).replace("\n", "\n" + " " * 11)
            lines.append(f"{speakers.get(place) or message['role']:>9}: {indented}")
        return "\n".join(lines)

    def to_json(self) -> str:
        return "".join(self.json_pieces())

    def json_pieces(self) -> Iterator[str]:
        """Every turn has its whole prompt, so the line of a long episode has many megabytes."""
        record = {"group": self.group, "reward": self.reward, "role_rewards": self.role_rewards, **vars(self)}
        record["contexts"] = [vars(context) for context in self.contexts]
        opening = "{"
        for name, value in record.items():
            yield f"{opening}{json.dumps(name)}: "
            if name == "turns":
                yield from _json_of_turns(value)
            else:
                yield json.dumps(loggable(value))  # An env or a fork may have put anything there.
            opening = ", "
        yield "}"

    def __getstate__(self) -> dict[str, Any]:
        """Episodes are pickled to reach other ranks. Messages that would not arrive go as they would be logged."""
        state = dict(vars(self))
        for name in ("messages", "tools"):
            try:
                pickle.loads(pickle.dumps(state[name]))
            except Exception:
                state[name] = loggable(state[name])
        return state

    def __copy__(self) -> "Episode":
        """A shallow copy shares its turns, which it would not if it went the way of a pickle."""
        return _shallow_copy(self)

    @classmethod
    def from_json(cls, line: str) -> "Episode":
        record = json.loads(without_secrets(line))
        del record["reward"]  # it is written for readers, and computed here from the turns
        record.pop("role_rewards", None)  # likewise
        record["turns"] = _turns_from_json(record["turns"])
        record["contexts"] = [_with_all_keys(Context, context) for context in record.get("contexts", [])]
        return _with_all_keys(cls, record)


def _shallow_copy(record: Any) -> Any:
    copied = object.__new__(type(record))
    vars(copied).update(vars(record))
    return copied


def _json_of_turns(turns: Sequence[Turn]) -> Iterator[str]:
    """Pieces of a JSON list, with whole prompts. Each prompt reuses the text of the ids that it keeps."""
    yield "["
    text = ""  # The ids of the turn before, each with a comma and a space in front of it.
    before = None
    for turn in turns:
        ids = turn.ids.following(before)
        if before:
            yield ", "
            text = text.rsplit(", ", before.length - ids.kept)[0]
        text += _ids_as_text(ids.between(ids.kept, ids.prompt_length))
        sampled = _ids_as_text(ids.sampled())
        others = {name: value for name, value in vars(turn).items() if name not in ("ids", "packed_logprobs")}
        yield '{"prompt_ids": ['
        yield text[2:]
        yield f'], "sampled_ids": [{sampled[2:]}], '
        yield json.dumps({"logprobs": turn.logprobs, **loggable(others)}).removeprefix("{")
        text += sampled
        before = ids
    yield "]"


def _ids_as_text(ids: bytes) -> str:
    if not ids:
        return ""
    return ", " + json.dumps(to_list(ids))[1:-1]


def _turns_from_json(records: list[dict[str, Any]]) -> list[Turn]:
    turns: list[Turn] = []
    for record in records:
        bare = Turn.of(record.pop("prompt_ids"), record.pop("sampled_ids"), record.pop("logprobs", ()))
        ids = bare.ids.following(turns[-1].ids if turns else None)
        turn = _with_all_keys(Turn, record | {"ids": ids, "packed_logprobs": bare.packed_logprobs})
        turn.images = turn.images and [ImageSpan(*span) for span in turn.images]
        turns.append(turn)
    return turns


def _with_all_keys(record_class: Any, keys: dict[str, Any]) -> Any:
    """A record from its JSON. A key that is no field here, such as one that a fork has added, becomes an attribute."""
    arguments = {one.name for one in fields(record_class) if one.init}
    record = record_class(**{name: value for name, value in keys.items() if name in arguments})
    for name in keys.keys() - arguments:
        setattr(record, name, keys[name])
    return record


def _as_shown(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or f"[image {part.get('image')}]" for part in content)


def copy_nested(value: Any, convert: Callable[[Any], Any] = lambda leaf: leaf, parents: tuple[int, ...] = ()) -> Any:
    """A copy of the dicts and lists in `value`, with `convert` applied to the rest. A cycle is cut with "..."."""
    if not isinstance(value, (dict, list, tuple)):  # A union of types would be built anew at each call.
        return convert(value)
    if id(value) in parents or len(parents) >= _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, dict):
        return {convert(key): copy_nested(item, convert, parents) for key, item in list(value.items())}
    return [copy_nested(item, convert, parents) for item in value]


def loggable(value: Any) -> Any:
    """A copy that is strict JSON in valid Unicode, without secrets. What JSON cannot hold becomes text."""
    return copy_nested(value, _loggable_leaf)


def as_python(value: Any) -> Any:
    """A number of numpy or torch as Python's own. Anything else stays as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def _loggable_leaf(value: Any) -> Any:
    value = as_python(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and value.bit_length() <= _MAX_INT_BITS:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    try:
        text = value if isinstance(value, str) else str(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    # A lone surrogate becomes "?", which is what the model saw.
    return without_secrets(text).encode(errors="replace").decode()
