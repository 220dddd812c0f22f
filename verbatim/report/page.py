"""The report's page: the files in static/, joined with as much of the runs as fits."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from verbatim.report.charts import SECTIONS, env_charts
from verbatim.report.pictures import picture_hashes
from verbatim.report.reading import Run, spread
from verbatim.report.seeds import final_scores, settings_of
from verbatim.report.tokens import token_ids
from verbatim.run.record import has_evaluation
from verbatim.user_error import UserError

_MAX_ENV_CHARTS = 24  # An env may log hundreds of metrics. The page's menu has them all.
_PAGE_FOLDER = Path(__file__).with_name("static")
# They are joined into one script, in this order.
_SCRIPTS = ("common", "runs", "curves", "charts", "conversation", "tokens", "episodes", "tasks", "main")
_NOT_SHOWN = ("prompt", "ids")  # Of an episode or a turn. The page draws a turn from its pieces.


def page(runs: list[Run], max_mb: float) -> str:
    """One HTML file's text, which needs no network."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UserError("the report needs plotly: pip install plotly") from None

    template = _source("page.html")
    settings = [asdict(setting) for setting in settings_of(runs)]
    fixed = {"charts": _charts(runs), "settings": settings, "final": asdict(final_scores(runs))}
    script = "\n".join(_source(f"{name}.js") for name in _SCRIPTS)
    parts = {"STYLE": _source("style.css"), "PLOTLY": get_plotlyjs(), "SCRIPT": script}
    fixed_size = sum(len(text.encode()) for text in [template, _script_json(fixed), *parts.values()])
    parts["DATA"] = _script_json(fixed | _fitted(runs, room=max_mb * 1e6 - fixed_size))
    # One pass fills them all, so that "@SCRIPT@" in an episode stays text.
    text = re.sub(r"@(DATA|STYLE|PLOTLY|SCRIPT)@", lambda match: parts[match[1]], template)
    if len(text.encode()) > max_mb * 1e6:
        raise UserError(f"the page is over {max_mb:g} MB even with no episodes. Raise --max-mb, or name fewer runs.")
    return text


def _charts(runs: list[Run]) -> list[dict[str, Any]]:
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


def _fitted(runs: list[Run], room: float) -> dict[str, Any]:
    """The page's `runs` and `pictures`, in at most `room` bytes unless they are too large even with no episodes.

    Curves may take half of the room, tasks half of what is then left, and episodes the rest.
    """
    longest = max(len(run["rows"]) for run in runs)
    stride = 1
    shown_runs = _with_curves_only(runs, stride)
    while _size(shown_runs) > room / 2 and stride < longest:
        stride *= 2
        shown_runs = _with_curves_only(runs, stride)
    pictures: dict[str, dict[str, str]] = {}
    data = {"runs": shown_runs, "pictures": pictures, "stride": stride}
    _add_tasks(runs, shown_runs, (room - _size(data)) / 2)
    _add_episodes(runs, shown_runs, pictures, room - _size(data))
    return data


def _packed(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The records with each set of keys written once. A row starts with the place of its keys."""
    places: dict[tuple[str, ...], int] = {}
    rows = [[places.setdefault(tuple(record), len(places)), *record.values()] for record in records]
    return {"keys": list(places), "rows": rows}


def _with_curves_only(runs: list[Run], stride: int) -> list[dict[str, Any]]:
    steps = _kept_steps(runs, stride)
    shown_runs = []
    for run in runs:
        rows = [row for row in run["rows"] if row["step"] in steps]
        shown: dict[str, Any] = {key: value for key, value in run.items() if key != "pictures"}
        shown["rows"] = _packed(rows)
        shown["costs"] = {row["step"]: run["costs"][row["step"]] for row in rows}
        shown["episodes"] = {name: [] for name in run["episodes"]}
        shown |= {"tokens": {}, "earned": {}, "labels": {}, "tasks": {}, "tasks_left_out": len(run["tasks"])}
        shown_runs.append(shown)
    return shown_runs


def _kept_steps(runs: list[Run], stride: int) -> set[int]:
    """One step in `stride`, each run's ends, and up to as many steps with an evaluation or a value that is not finite.

    All runs keep the same steps, so that seeds can still be pooled at each.
    """
    rows = [row for run in runs for row in run["rows"]]
    regular = sorted({row["step"] for row in rows})[::stride]
    notable = sorted({row["step"] for row in rows if has_evaluation(row) or None in row.values()})
    ends = [row["step"] for run in runs for row in run["rows"][:2] + run["rows"][-1:]]
    return {*regular, *spread(notable, len(regular)), *ends}


def _add_tasks(runs: list[Run], shown_runs: list[dict[str, Any]], room: float) -> None:
    """Each run's last evaluation comes first, then its first, then its training tasks, and then the others."""
    by_rank = {}
    for run_index, run in enumerate(runs):
        evaluations = [name for name in run["tasks"] if name.startswith("eval-")]
        for rank, name in enumerate(dict.fromkeys([*evaluations[-1:], *evaluations[:1], *run["tasks"]])):
            by_rank[rank, run_index] = name

    for (_, run_index), name in sorted(by_rank.items()):
        run, shown = runs[run_index], shown_runs[run_index]
        tasks = run["tasks"][name]
        new_labels = {task["key"]: run["labels"][task["key"]] for task in tasks if task["key"] not in shown["labels"]}
        new_tasks = {name: _packed(tasks)}
        cost = _size([new_tasks, new_labels])
        if cost <= room:
            room -= cost
            shown["tasks"] |= new_tasks
            shown["labels"] |= new_labels
            shown["tasks_left_out"] -= 1


def _add_episodes(
    runs: list[Run], shown_runs: list[dict[str, Any]], pictures: dict[str, dict[str, str]], room: float
) -> None:
    all_pictures = _all_pictures(runs)
    for run_index, name, episode in _in_turn(runs):
        run, shown = runs[run_index], shown_runs[run_index]
        new_tokens = {id: run["tokens"][id] for id in token_ids(episode) if id not in shown["tokens"]}
        new_pictures = {key: all_pictures[key] for key in picture_hashes(episode) if key not in pictures}
        new_earned = {} if name in shown["earned"] else {name: run["earned"].get(name)}
        slim = _slim(episode) | {"turns": [_slim(span) for span in episode["turns"]]}
        cost = _size([slim, new_tokens, new_pictures, new_earned])
        if cost <= room:
            room -= cost
            shown["episodes"][name].append(slim)
            shown["tokens"] |= new_tokens
            shown["earned"] |= new_earned
            pictures |= new_pictures


def _slim(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in _NOT_SHOWN}


def _all_pictures(runs: list[Run]) -> dict[str, dict[str, str]]:
    """Runs may share a picture, and one of them may have lost its file."""
    pictures: dict[str, dict[str, str]] = {}
    for run in runs:
        for key, picture in run["pictures"].items():
            if key not in pictures or "src" in picture:
                pictures[key] = picture
    return pictures


def _in_turn(runs: list[Run]) -> list[tuple[int, str, dict[str, Any]]]:
    """The first episode of every step of every run, then the second, and so on. Later steps come first."""
    by_rank = {}
    for run_index, run in enumerate(runs):
        for name, episodes in run["episodes"].items():
            step = int(name.split("-")[1])
            for place, episode in enumerate(episodes):
                by_rank[place, -step, run_index, name] = (run_index, name, episode)
    return [by_rank[rank] for rank in sorted(by_rank)]
