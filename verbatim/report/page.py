"""The report's page: the files in static/, joined with as much of the runs as fits."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from verbatim.report.charts import SECTIONS, env_charts
from verbatim.report.pictures import picture_hashes
from verbatim.report.seeds import settings_of
from verbatim.report.tokens import token_ids
from verbatim.run.folder import has_evaluation
from verbatim.user_error import UserError

_MAX_ENV_CHARTS = 24  # An env may log hundreds of metrics. The page's menu has them all.
_PAGE_FOLDER = Path(__file__).with_name("static")
# They are joined into one script, in this order.
_SCRIPTS = ("common.js", "runs.js", "charts.js", "conversation.js", "tokens.js", "episodes.js", "tasks.js", "main.js")
_NOT_SHOWN = ("prompt", "ids")  # Of an episode or a turn. The page draws a turn from its pieces.


def page(runs: list[dict[str, Any]], max_mb: float) -> str:
    """One HTML file's text, which needs no network. `runs` are as `read_run` gives them, each with a name."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UserError("the report needs plotly: pip install plotly") from None

    template = _source("page.html")
    fixed = {"charts": _charts(runs), "settings": list(map(asdict, settings_of(runs)))}
    parts = {"STYLE": _source("style.css"), "PLOTLY": get_plotlyjs(), "SCRIPT": "\n".join(map(_source, _SCRIPTS))}
    fixed_size = sum(len(text.encode()) for text in [template, _script_json(fixed), *parts.values()])
    parts["DATA"] = _script_json(fixed | _fitted(runs, room=max_mb * 1e6 - fixed_size))
    # One pass fills them all, so that "@SCRIPT@" in an episode stays text.
    text = re.sub(r"@(DATA|STYLE|PLOTLY|SCRIPT)@", lambda match: parts[match[1]], template)
    if len(text.encode()) > max_mb * 1e6:
        raise UserError(f"the page is over {max_mb:g} MB even with no episodes. Raise --max-mb, or lower --steps.")
    return text


def _charts(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    logged: set[str] = set()
    for run in runs:
        logged.update(*run["rows"])
    charts = [chart for section in SECTIONS.values() for chart in section]
    charts += env_charts(logged)[:_MAX_ENV_CHARTS]
    return [asdict(chart) for chart in charts]


def _source(name: str) -> str:
    return (_PAGE_FOLDER / name).read_text(encoding="utf-8")


def _script_json(data: Any) -> str:
    """JSON that is safe inside a script element. It is ASCII, so its length is its size in bytes."""
    # A browser's JSON has no Infinity, which a flag may be. This turns it into a string.
    data = json.loads(json.dumps(data), parse_constant=str)
    # With no "<" in it, the data cannot end its script element. The page then inserts all of it as text.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _size(data: Any) -> int:
    return len(_script_json(data))


# ---- Choosing as much of the runs as fits ----


def _fitted(runs: list[dict[str, Any]], room: float) -> dict[str, Any]:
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
