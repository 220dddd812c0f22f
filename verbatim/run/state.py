"""`run.state`, a loop's own memory: a copy of it as a step ends, and that copy as JSON.

A resumed loop must find just what it left. So what JSON would change, such as a tuple or a key that is a number, is
written as an object with one key that starts with "$".
"""

import base64
import json
from collections.abc import Callable
from typing import Any

from episode import Context, Episode, ImageSpan, Turn, TurnIds, as_python, loggable
from verbatim.user_error import UserError

_PLAIN = (type(None), bool, int, float, str)


def snapshot(value: Any, where: str = "run.state") -> Any:
    """A copy that no later change reaches.

    So that a resume changes nothing, `value` itself becomes what would come back: numbers of numpy and torch become
    Python's, and what JSON lacks in an env's notes becomes text.
    """
    value = as_python(value)
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Episode):
        for turn in value.turns:
            turn.info = _storable(turn.info)
        return value.copy()
    if type(value) is tuple:
        return tuple(snapshot(item, where) for item in value)
    if type(value) is list:
        value[:] = map(as_python, value)
        return [snapshot(item, where) for item in value]
    if type(value) is dict:
        value.update({key: as_python(item) for key, item in value.items()})
        return {snapshot(key, where): snapshot(item, f"{where}[{key!r}]") for key, item in value.items()}
    raise UserError(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot give back as it is. Keep only plain dicts, "
        "lists, tuples, numbers, strings, None and episodes there."
    )


def _storable(note: Any) -> Any:
    if isinstance(note, dict):
        return {_storable(key): _storable(item) for key, item in note.items()}
    if isinstance(note, list):
        return list(map(_storable, note))
    if isinstance(note, tuple):
        return tuple(map(_storable, note))
    return float(note) if isinstance(note, float) else loggable(note)


def to_json(state: dict[Any, Any]) -> str:
    pictures: dict[str, str] = {}  # Each is written once, by its hash.
    return json.dumps({"pictures": pictures, "state": _encoded(state, pictures, lambda leaf: leaf)})


def from_json(text: str) -> dict[Any, Any]:
    stored = json.loads(text)
    return _decoded(stored["state"], stored["pictures"])


def _encoded(value: Any, pictures: dict[str, str], as_leaf: Callable[[Any], Any]) -> Any:
    def inner(item: Any) -> Any:
        return _encoded(item, pictures, as_leaf)

    if isinstance(value, Episode):
        # An env may have put anything there, secrets too, so its leaves are stored as an episode file has them.
        fields = vars(value) | {"contexts": [vars(context) for context in value.contexts], "turns": []}
        before = None
        for turn in value.turns:
            before = ids = turn.ids.following(before)
            packed = {"ids": [ids.kept, ids.added.hex(), ids.prompt_length]}
            fields["turns"].append(vars(turn) | packed | {"packed_logprobs": turn.packed_logprobs.hex()})
        return {"$episode": _encoded(fields, pictures, _storable)}
    if isinstance(value, str) and hasattr(value, "pixels"):
        pictures[value] = base64.b64encode(vars(value)["data"]).decode()
        return {"$picture": value}
    if isinstance(value, tuple):
        return {"$tuple": list(map(inner, value))}
    if isinstance(value, list):
        return list(map(inner, value))
    if not isinstance(value, dict):
        return as_leaf(value)
    if all(type(key) is str and not key.startswith("$") for key in value):
        return {key: inner(item) for key, item in value.items()}
    return {"$dict": [[inner(key), inner(item)] for key, item in value.items()]}


def _decoded(value: Any, pictures: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, pictures) for item in value]
    if not isinstance(value, dict):
        return value
    match {key: _decoded(item, pictures) for key, item in value.items()}:
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": pairs}:
            return dict(pairs)
        case {"$picture": hash}:
            from verbatim.pictures import interned

            return interned(hash, base64.b64decode(pictures[hash]))
        case {"$episode": fields}:
            return _episode_of(fields)
        case plain:
            return plain


def _episode_of(fields: dict[str, Any]) -> Episode:
    episode = Episode(0)
    vars(episode).update(fields, turns=[], contexts=[Context(**context) for context in fields["contexts"]])
    before = None
    for stored in fields["turns"]:
        kept, added, prompt_length = stored.pop("ids")
        before = TurnIds(before, kept, bytes.fromhex(added), prompt_length)
        turn = Turn(before, bytes.fromhex(stored.pop("packed_logprobs")))
        vars(turn).update(stored, images=stored["images"] and [ImageSpan(*span) for span in stored["images"]])
        episode.turns.append(turn)
    return episode
