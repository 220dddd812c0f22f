"""Runs that their records call one setting, pooled as seeds, and the table of their final scores."""

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from verbatim.report.reading import Run
from verbatim.run.record import has_evaluation

_FINAL_METRICS = ("eval/reward", "eval/exploitability", "eval/teacher_kl", "eval/loss", "reward/mean")
_MAX_DIGITS = 12  # Beyond these lies the noise of a sum.

Row = dict[str, Any]  # of metrics.jsonl


@dataclass
class Setting:
    name: str
    runs: list[int]  # their places in the report, in the order of their seeds


def settings_of(runs: list[Run]) -> list[Setting]:
    """A second run with the same seed is no new sample, so it starts a setting of its own."""
    seeds = [run["flags"].get("seed", 0) for run in runs]
    places = defaultdict(list)
    repeats: Counter[Any] = Counter()
    for place in sorted(range(len(runs)), key=lambda place: (seeds[place], runs[place]["name"])):
        setting = runs[place]["setting"]
        places[setting, repeats[setting, seeds[place]]].append(place)
        repeats[setting, seeds[place]] += 1
    settings = []
    for own_places in sorted(places.values(), key=min):
        own = [runs[place] for place in own_places]
        settings.append(Setting(own[0]["flags"].get("setting") or _joined_names(own), own_places))
    return settings


def _joined_names(runs: list[Run]) -> str:
    """Such as lake-{1,2,3}."""
    names = [run["name"] for run in runs]
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")
    return f"{start}{{{','.join(name.removeprefix(start) for name in names)}}}"


# ---- The table of final scores ----


@dataclass
class FinalRow:
    setting: int  # its place among the settings
    is_final: bool
    cells: list[str]


@dataclass
class FinalScores:
    columns: list[str]
    rows: list[FinalRow]
    notes: list[str]

    def as_markdown(self) -> str:
        table = [self.columns, ["---"] * len(self.columns), *(row.cells for row in self.rows)]
        lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |" for cells in table]
        return "\n".join([*lines, "", *self.notes])


@dataclass(frozen=True)
class _Point:
    """Where a run's last score was measured. Only seeds at an equal point are pooled."""

    text: str
    is_final: bool = False
    is_budget: bool = False


def final_scores(runs: list[Run]) -> FinalScores:
    """A row for the seeds of a setting that were last scored at one point. Rows that are not final come last."""
    logged = {name for run in runs for name in _scored_row(run)}
    roles = sorted(name for name in logged if name.startswith("eval/role/"))
    roles = roles or sorted(name for name in logged if name.startswith("role/"))
    metrics = [*(metric for metric in _FINAL_METRICS if metric in logged), *roles]
    rows = []
    for index, setting in enumerate(settings_of(runs)):
        by_point = defaultdict(list)
        for place in setting.runs:
            by_point[_point_of(runs[place])].append(runs[place])
        for point, seeds in by_point.items():
            name = setting.name if len(by_point) == 1 else _name_of_some(seeds)
            rows.append(FinalRow(index, point.is_final, [name, *_cells(seeds, point, metrics)]))
    rows.sort(key=lambda row: not row.is_final)

    notes = []
    if any("±" in cell for row in rows for cell in row.cells):
        notes.append("A score is the mean over the seeds of its row, and ± is one standard error over those seeds.")
    if roles:
        notes.append("eval/reward and reward/mean are sums over the trained roles.")
    return FinalScores(["setting", "seeds", "scored at", "sampled tokens", *metrics], rows, notes)


def _name_of_some(seeds: list[Run]) -> str:
    given = seeds[0]["flags"].get("setting")
    return f"{given}: {_joined_names(seeds)}" if given else _joined_names(seeds)


def _tried_evaluation(row: Row) -> bool:
    return any(name.startswith("eval/") for name in row)


def _scored_row(run: Run) -> Row:
    """The row of the run's last evaluation, even if that failed, or else its last row. All its scores come from it."""
    rows = [row for row in run["rows"] if _tried_evaluation(row)] or run["rows"]
    return rows[-1] if rows else {}


def _sampled_tokens(run: Run) -> float:
    row = _scored_row(run)
    return run["costs"][row["step"]]["tokens"] if row else 0


def _point_of(run: Run) -> _Point:
    row = _scored_row(run)
    if not row:
        return _Point("no step yet")
    if run["trainer"] == "rollout":
        return _Point("the weights that rollout.py loaded", is_final=True)
    step = row["step"]
    if _tried_evaluation(row) and not has_evaluation(row):
        return _Point(f"step {step} (its evaluation failed)")
    if step == 0:
        return _Point("step 0 (before training)")
    if any(step <= last_old for last_old in run["evaluation_breaks"]):
        return _Point(f"step {step} (before {run['name']} changed its evaluation)")

    budget = run["flags"].get("max_sampled_tokens") or math.inf
    tokens = _sampled_tokens(run)
    if tokens - row.get("tokens/sampled", 0) < budget <= tokens:
        return _Point(f"a budget of {budget:,} tokens", is_final=True, is_budget=True)
    if step >= run["flags"].get("steps", 0) or tokens >= budget:
        return _Point(f"step {step}", is_final=True)
    return _Point(f"step {step} (not final)")


def _cells(seeds: list[Run], point: _Point, metrics: list[str]) -> list[str]:
    rows = [_scored_row(run) for run in seeds]
    where = point.text
    if point.is_budget:
        where += f" (step {_range([row['step'] for row in rows])})"
    tokens = _range([_sampled_tokens(run) for run in seeds])
    return [str(len(seeds)), where, tokens, *(_score(rows, metric) for metric in metrics)]


def _range(counts: list[float]) -> str:
    if min(counts) == max(counts):
        return f"{counts[0]:,}"
    return f"{min(counts):,} to {max(counts):,}"


def _score(rows: list[Row], metric: str) -> str:
    """The mean over the rows, with its standard error and with what it leaves out."""
    values = [row[metric] for row in rows if row.get(metric) is not None]
    if not values:
        return "-"
    text = _number(fmean(values))
    if len(values) > 1:
        text += f" ± {_number(stdev(values) / math.sqrt(len(values)))}"
    if len(values) < len(rows):
        text += f" ({len(values)} of {len(rows)} seeds)"
    if unscored := _unscored(rows, metric):
        text += f" ({unscored} not scored)"
    if metric.startswith("eval/") and any(row.get("eval/on_trained_rows") for row in rows):
        text += " (on trained rows)"
    return text


def _unscored(rows: list[Row], metric: str) -> str:
    """The share of episodes that a mean reward leaves out, or their number where the share was not logged."""
    prefix = {"eval/reward": "eval", "reward/mean": "episode"}.get(metric)
    if not prefix:
        return ""
    count = sum(row.get(f"{prefix}/failed", 0) + row.get(f"{prefix}/skipped", 0) for row in rows)
    if prefix == "episode":
        share = count and count / sum(row.get("episode/count", 0) for row in rows)
    else:
        share = fmean(row.get("eval/unscored", 0) for row in rows)
    if share:
        return f"{100 * share:.3g}%"
    return str(count) if count else ""


def _number(value: float) -> str:
    """Three decimals, or more where those would hide a small score or pass for a whole number."""
    value = round(value, _MAX_DIGITS) + 0.0  # Adding 0 turns -0 into 0.
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    decimals = 3
    while round(value, decimals).is_integer() and not value.is_integer():
        decimals += 1
    return f"{value:.{decimals}f}"
