"""Choose as much of the runs as fits in the report, and write it as JSON."""

import json
import math
from typing import Any

from report_pictures import picture_hashes
from report_tokens import token_ids

from verbatim.run.folder import has_evaluation

_NOT_SHOWN = ("prompt", "ids")  # Of an episode or a turn. The page draws a turn from its pieces.


def script_json(data: Any) -> str:
    """JSON that is safe inside a script element. It is ASCII, so its length is its size in bytes."""
    # A browser's JSON has no Infinity, which a flag may be. This turns it into a string.
    data = json.loads(json.dumps(data), parse_constant=str)
    # With no "<" in it, the data cannot end its script element. The page then inserts all of it as text.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _size(data: Any) -> int:
    return len(script_json(data))


def fitted(runs: list[dict[str, Any]], room: float) -> dict[str, Any]:
    """The page's `runs` and `pictures`, in at most `room` bytes unless they are too large even with no episodes."""
    curves_size = sum(_size(run["rows"]) for run in runs)
    stride = max(1, math.ceil(curves_size / max(room / 2, 1)))  # Curves may take half of the room.
    shown_runs = [_without_episodes(run, stride) for run in runs]
    pictures: dict[str, dict[str, str]] = {}
    data = {"runs": shown_runs, "pictures": pictures}
    room -= _size(data)

    all_pictures = _all_pictures(runs)
    for run_index, name, episode in _in_turn(runs):
        shown = shown_runs[run_index]
        texts = runs[run_index]["tokens"]
        new_tokens = {id: texts[id] for id in token_ids(episode) if id not in shown["tokens"]}
        new_pictures = {key: all_pictures[key] for key in picture_hashes(episode) if key not in pictures}
        slim = _slim(episode) | {"turns": [_slim(span) for span in episode["turns"]]}
        cost = _size([slim, new_tokens, new_pictures])
        if cost <= room:
            room -= cost
            shown["episodes"][name].append(slim)
            shown["left_out"][name] -= 1
            shown["tokens"].update(new_tokens)
            pictures.update(new_pictures)
    return data


def _slim(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in _NOT_SHOWN}


def _without_episodes(run: dict[str, Any], stride: int) -> dict[str, Any]:
    shown = {key: value for key, value in run.items() if key != "pictures"}
    shown["rows"] = _thinned(run["rows"], stride)
    shown["costs"] = {row["step"]: run["costs"][row["step"]] for row in shown["rows"]}
    shown["stride"] = stride
    shown["tokens"] = {}
    shown["episodes"] = {name: [] for name in run["episodes"]}
    shown["left_out"] = {name: len(episodes) for name, episodes in run["episodes"].items()}
    return shown


def _thinned(rows: list[dict[str, Any]], stride: int) -> list[dict[str, Any]]:
    """One row in `stride`, and also the first two, the last, each evaluation and each value that is not finite."""
    kept = []
    for index, row in enumerate(rows):
        is_at_an_end = index in (0, 1, len(rows) - 1)
        if index % stride == 0 or is_at_an_end or has_evaluation(row) or None in row.values():
            kept.append(row)
    return kept


def _all_pictures(runs: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """Runs may share a picture, and one of them may have lost its file."""
    pictures: dict[str, dict[str, str]] = {}
    for run in runs:
        for key, picture in run["pictures"].items():
            if key not in pictures or "src" in picture:
                pictures[key] = picture
    return pictures


def _in_turn(runs: list[dict[str, Any]]) -> list[tuple[int, str, dict[str, Any]]]:
    """The first episode of every step of every run, then the second, and so on. Later steps come first."""
    by_rank = {}
    for run_index, run in enumerate(runs):
        for name, episodes in run["episodes"].items():
            step = int(name.split("-")[1])
            for place, episode in enumerate(episodes):
                by_rank[place, -step, run_index, name] = (run_index, name, episode)
    return [by_rank[rank] for rank in sorted(by_rank)]
