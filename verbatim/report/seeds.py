"""Runs that differ only in their seed, as one setting: its name, its final scores, and what each step has cost."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

_FINAL_METRICS = ("eval/reward", "eval/exploitability", "eval/teacher_kl", "eval/loss", "reward/mean")

Run = dict[str, Any]  # as `read_run` in reading.py gives it


@dataclass
class Setting:
    name: str
    runs: list[int]  # their places in the report
    final: dict[str, str]  # its row of the table of final scores, by column


def settings_of(runs: list[Run]) -> list[Setting]:
    """A second run with the same seed is no new sample, so it starts a setting of its own."""
    places: dict[Any, list[int]] = {}
    repeats: Counter[Any] = Counter()
    for place, run in enumerate(runs):
        same = (run["setting"], run["flags"].get("seed"))
        places.setdefault((run["setting"], repeats[same]), []).append(place)
        repeats[same] += 1
    metrics = [metric for metric in _FINAL_METRICS if any(_last(run, metric) is not None for run in runs)]
    settings = []
    for own_places in places.values():
        own = [runs[place] for place in own_places]
        name = own[0]["flags"].get("setting") or _name([run["name"] for run in own])
        settings.append(Setting(name, own_places, _final_row(own, metrics)))
    return settings


def _name(names: list[str]) -> str:
    """Such as lake-{1,2,3}."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")
    return f"{start}{{{','.join(name.removeprefix(start) for name in names)}}}"


def _final_row(runs: list[Run], metrics: list[str]) -> dict[str, str]:
    steps = [_last(run, "step") or 0 for run in runs]
    tokens = [run["costs"].get(step, {}).get("tokens", 0) for run, step in zip(runs, steps, strict=True)]
    row = {"seeds": str(len(runs)), "steps": _range(steps), "sampled tokens": _range(tokens)}
    for metric in metrics:
        values = [value for run in runs if (value := _last(run, metric)) is not None]
        row[metric] = f"{fmean(values):.3f}" if values else "-"
        if len(values) > 1:
            row[metric] += f" ± {stdev(values) / math.sqrt(len(values)):.3f}"
        if 0 < len(values) < len(runs):
            row[metric] += f" (of {len(values)})"
        if values and metric.startswith("eval/") and any(_last(run, "eval/on_trained_rows") for run in runs):
            row[metric] += " (on trained rows)"
    return row


def _last(run: Run, metric: str) -> Any:
    return next((row[metric] for row in reversed(run["rows"]) if metric in row), None)


def _range(counts: list[float]) -> str:
    if min(counts) == max(counts):
        return f"{counts[0]:,}"
    return f"{min(counts):,} to {max(counts):,}"


def final_table(settings: list[Setting]) -> str:
    """As Markdown. A score is the mean over seeds of each run's last one, with its standard error."""
    columns = ["setting", *settings[0].final]
    rows = [columns, ["---"] * len(columns), *([setting.name, *setting.final.values()] for setting in settings)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def costs_by_step(rows: list[dict[str, Any]]) -> dict[int, dict[str, float]]:
    """The tokens that training had sampled by each step, and the seconds that this run had spent on it."""
    first = next((row for row in rows if "tokens/sampled" in row), {})
    tokens = first["tokens/sampled_total"] - first["tokens/sampled"] if "tokens/sampled_total" in first else 0
    seconds = 0.0
    costs = {}
    for row in rows:
        tokens = row.get("tokens/sampled_total", tokens + row.get("tokens/sampled", 0))
        seconds += row.get("time/step") or 0
        costs[row["step"]] = {"tokens": tokens, "seconds": round(seconds, 3)}
    return costs
