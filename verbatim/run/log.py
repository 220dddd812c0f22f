"""Where a run's results go: the console, JSONL files, and wandb."""

import argparse
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from episode import Episode
from verbatim.atomic import append_whole, write_atomically
from verbatim.console import say
from verbatim.ranks import Ranks
from verbatim.run.folder import RunFolder, read_metrics
from verbatim.run.spread import spread_of
from verbatim.run.wandb_log import WandbLog, pictures_of
from verbatim.step_files import files_by_step

# The metrics in the console's line, each with its label and its format.
HEADLINE = {
    "reward/mean": ("reward", ".3f"),
    "train/loss": ("loss", ".3f"),
    "episode/turns": ("turns", ".1f"),
    "episode/sampled_tokens": ("tokens", ".0f"),
    "policy/teacher_kl": ("teacher kl", ".3f"),
    "policy/entropy": ("entropy", ".2f"),
    "policy/logprob_gap": ("gap", ".1e"),
    "staleness/mean": ("age", ".1f"),
    "policy/grad_norm": ("grad", ".2f"),
    "time/step": ("secs", ".1f"),
    "eval/reward": ("| eval reward", ".3f"),
    "eval/reward_stderr": ("+-", ".3f"),
    "eval/teacher_kl": ("teacher kl", ".3f"),
    "eval/loss": ("| eval loss", ".3f"),
}
_SCORE_OF_A_SET = re.compile(r"eval/data/(.+)/(?:reward|loss)")
# These join the line only when they are not 0.
TROUBLE = (
    "episode/failed",
    "episode/skipped",
    "episode/retried_steps",
    "eval/failed",
    "eval/skipped",
    "policy/skipped_updates",
    "critic/skipped_updates",
)


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    name = f"time/{phase}"
    metrics[name] = metrics.get(name, 0) + seconds


class RunLog:
    """Only rank 0 writes. Whatever was logged after `done`, the step that the run resumes from, is dropped.

    Making one is the first change to a run's folder, so do it after all that could refuse a resume.
    """

    def __init__(self, folder: RunFolder | None, args: argparse.Namespace, ranks: Ranks, done: int = 0) -> None:
        self.steps = getattr(args, "steps", 0)  # rollout.py has no steps
        self.episode_limit = getattr(args, "log_episodes", 0)  # a negative limit keeps all
        self.done = done
        self.path: Path | None = None  # None where nothing is written
        self.rows: dict[int, dict[str, Any]] = {}  # by step
        self.bar: Any = None
        self.wandb: WandbLog | None = None
        if folder and ranks.is_main:
            self.path = folder.path
            folder.record(done)
            self._drop_later_steps()
            if args.wandb_project:
                self.wandb = WandbLog(args.wandb_project, self.path, folder.config, say)
            if done:
                say(f"resuming {folder.typed_path} after step {done}")
            else:
                say(f"writing to {folder.typed_path}")
        last_row = self.rows.get(done, {})
        # Whether step `done` has had its evaluation. One that failed has logged no score.
        self.evaluated = ranks.on_main(lambda: "eval/reward" in last_row or "eval/loss" in last_row)

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.wandb:
            self.wandb.finish(failed=error_type is not None)

    def start_bar(self) -> None:
        """Call this as the first step begins, since the bar's rate counts from here."""
        if self.path:
            self.bar = tqdm(total=self.steps, initial=self.done, unit="step", disable=None, leave=False)

    def step(
        self,
        step: int,
        metrics: dict[str, float],
        episodes: Sequence[Episode] = (),
        eval_episodes: Sequence[Episode] = (),
    ) -> None:
        """A second call for a step adds to its row."""
        say(self._console_line(step, metrics))
        if not self.path:
            return
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        kept = self._write_episodes("step", step, episodes)
        kept_eval = self._write_episodes("eval", step, eval_episodes)
        row: dict[str, Any] = {"step": step}
        for name, value in metrics.items():
            row[name] = value if math.isfinite(value) else None  # JSON has no NaN
        self._write_row(step, row)
        if self.wandb:
            self.wandb.log(row, kept, kept_eval)

    def _console_line(self, step: int, metrics: dict[str, float]) -> str:
        parts = []
        if self.steps:
            width = len(str(self.steps))
            parts.append(f"step {step:>{width}}/{self.steps}")
        for name, (label, form) in HEADLINE.items():
            if name in metrics:
                parts.append(f"{label} {metrics[name]:{form}}")
        for name, value in metrics.items():
            of_one_set = _SCORE_OF_A_SET.fullmatch(name)
            if of_one_set:
                parts.append(f"{of_one_set[1]} {value:.3f}")
        for name in TROUBLE:
            if metrics.get(name):
                parts.append(f"({name} {metrics[name]:g})")
        return "  ".join(parts).lstrip("| ")

    def _drop_later_steps(self) -> None:
        assert self.path
        kept = {}
        dropped = []
        for row in read_metrics(self.path):
            if self.done and row["step"] <= self.done:  # a run that starts again also drops its step 0
                kept[row["step"]] = row
            else:
                dropped.append(row)
        if dropped:
            append_whole(self.path / "dropped-metrics.jsonl", _as_lines(dropped))
        self._replace_rows(kept)
        for kind in ("step", "eval"):
            for step, file in files_by_step(self.path / "episodes", kind, ".jsonl").items():
                if step > self.done:
                    file.unlink()

    def _write_row(self, step: int, row: dict[str, Any]) -> None:
        """The row reaches the disk before any checkpoint of its step."""
        assert self.path
        if step in self.rows:
            self._replace_rows(self.rows | {step: self.rows[step] | row})
        else:
            append_whole(self.path / "metrics.jsonl", _as_lines([row]))
            self.rows[step] = row

    def _replace_rows(self, rows: dict[int, dict[str, Any]]) -> None:
        assert self.path
        write_atomically(self.path / "metrics.jsonl", _as_lines(rows.values()))
        self.rows = rows

    def _write_episodes(self, kind: str, step: int, episodes: Sequence[Episode]) -> Sequence[Episode]:
        assert self.path
        kept = spread_of(episodes, self.episode_limit)
        if kept:
            self._write_images(kept)
            (self.path / "episodes").mkdir(exist_ok=True)
            write_atomically(self.path / "episodes" / f"{kind}-{step:06d}.jsonl", _episode_lines(kept))
        return kept

    def _write_images(self, episodes: Sequence[Episode]) -> None:
        """Each is stored once, under the hash that episode files name it by."""
        assert self.path
        for episode in episodes:
            for picture in pictures_of(episode):
                file = self.path / "images" / picture.file_name
                if not file.exists():
                    file.parent.mkdir(exist_ok=True)
                    partial_file = file.with_name(f".{file.name}.partial")
                    partial_file.write_bytes(picture.data)
                    partial_file.replace(file)


def _episode_lines(episodes: Sequence[Episode]) -> Iterator[str]:
    for episode in episodes:
        yield from episode.json_pieces()
        yield "\n"


def _as_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
