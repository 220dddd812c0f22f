"""Where a run's results go: the console, JSONL files, and wandb."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from tqdm import tqdm

from envs.base import image_sources
from episode import Episode, loggable
from verbatim.console import say
from verbatim.disk import append_whole, files_by_step, write_atomically
from verbatim.messages import text_of
from verbatim.ranks import Ranks
from verbatim.redaction import hidden, without_secrets
from verbatim.run.folder import RunFolder
from verbatim.run.metrics import grouped
from verbatim.run.record import Record, has_evaluation, read_metrics
from verbatim.run.shared_flags import json_object
from verbatim.user_error import UserError, first_line

# The metrics in the console's line, each with its label and its format.
HEADLINE = {
    "reward/mean": ("reward", ".3f"),
    "train/loss": ("loss", ".3f"),
    "episode/turns": ("turns", ".1f"),
    "episode/sampled_tokens": ("tokens", ".0f"),
    "episode/cut_turns": ("cut", ".0%"),
    "policy/teacher_kl": ("teacher kl", ".3f"),
    "policy/entropy": ("entropy", ".2f"),
    "policy/logprob_gap": ("gap", ".1e"),
    "staleness/mean": ("age", ".1f"),
    "policy/grad_norm": ("grad", ".2f"),
    "time/step": ("secs", ".1f"),
    "eval/reward": ("| eval reward", ".3f"),
    "eval/reward_stderr": ("+-", ".3f"),
    "eval/exploitability": ("exploitability", ".3f"),
    "eval/teacher_kl": ("teacher kl", ".3f"),
    "eval/loss": ("| eval loss", ".3f"),
}
_SCORE_OF_A_SET = re.compile(r"eval/data/(.+)/(?:reward|loss)")
# These join the line only when they are not 0.
TROUBLE = (
    "episode/failed",
    "episode/skipped",
    "episode/retried_steps",
    "episode/unhinted",
    "eval/failed",
    "eval/skipped",
    "policy/skipped_updates",
    "critic/skipped_updates",
)


class RunLog:
    """A run's log, which only rank 0 writes. What was logged after `done`, the step that it resumes from, is dropped.

    Making one is the first change to a run's folder, so do it after all that could refuse a resume.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        ranks: Ranks,
        steps: int,
        episode_limit: int,
        wandb_project: str | None = None,
        done: int = 0,
    ) -> None:
        self.steps = steps
        self.episode_limit = episode_limit  # a negative limit keeps all
        self.done = done
        self.path: Path | None = None  # None where nothing is written
        self.rows: dict[int, dict[str, Any]] = {}  # by step
        self.bar: Any = None
        self.wandb: WandbLog | None = None
        if folder and ranks.is_main:
            self.path = folder.path
            folder.commit(done)
            self._drop_later_steps()
            if wandb_project:
                self.wandb = WandbLog(wandb_project, folder.record)
            if done:
                say(f"resuming {folder.typed_path} after step {done}")
            else:
                say(f"writing to {folder.typed_path}")
        # Whether step `done` has had its evaluation.
        self.evaluated = ranks.on_main(lambda: has_evaluation(self.rows.get(done, {})))

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.wandb:
            self.wandb.finish(failed=error_type is not None)

    def start_bar(self) -> None:
        """Show the progress bar. Call this as the first step begins, since the bar's rate counts from here."""
        if self.path:
            self.bar = tqdm(total=self.steps, initial=self.done, unit="step", disable=None, leave=False)

    def step(
        self,
        step: int,
        metrics: dict[str, float],
        episodes: Sequence[Episode] = (),
        eval_episodes: Sequence[Episode] = (),
    ) -> None:
        """Log a step's metrics and episodes. A second call for a step adds to its row."""
        say(self._console_line(step, metrics))
        if not self.path:
            return
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        scores = [*score_lines(step, "train", episodes), *score_lines(step, "eval", eval_episodes)]
        if scores:
            append_whole(self.path / SCORES_FILE, _as_lines(scores))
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
        if metrics.get("stop/max_turns"):
            parts.append(f"(out of turns {metrics['stop/max_turns']:.0%})")
        if metrics.get("eval/cut_turns"):
            parts.append(f"(eval cut {metrics['eval/cut_turns']:.0%})")
        if metrics.get("eval/on_trained_rows"):
            parts.append("(on trained rows)")
        if metrics.get("eval/unscored"):
            parts.append(f"over all tasks {metrics['eval/reward_all']:.3f}")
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
        self._drop_later_scores()
        for kind in ("step", "eval"):
            for step, file in files_by_step(self.path / "episodes", kind, ".jsonl").items():
                if step > self.done:
                    file.unlink()

    def _drop_later_scores(self) -> None:
        """Keep the whole lines up to step `done`, without an evaluation of that step which will be made again."""
        assert self.path
        if not (self.path / SCORES_FILE).exists():
            return
        is_evaluated = has_evaluation(self.rows.get(self.done, {}))
        kept_bytes = 0
        for score, size in _sized_scores(self.path):
            is_made_again = score["step"] == self.done and score["split"] == "eval" and not is_evaluated
            if score["step"] > self.done or is_made_again:
                break
            kept_bytes += size
        os.truncate(self.path / SCORES_FILE, kept_bytes)

    def _write_row(self, step: int, row: dict[str, Any]) -> None:
        """Write a step's row, and flush it, so that it reaches the disk before any checkpoint of its step."""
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
        """Store each of the episodes' pictures once, under the hash that episode files name it by."""
        assert self.path
        for episode in episodes:
            for picture in pictures_of(episode):
                file = self.path / "images" / picture.file_name
                if not file.exists():
                    file.parent.mkdir(exist_ok=True)
                    partial_file = file.with_name(f".{file.name}.partial")
                    partial_file.write_bytes(picture.data)
                    partial_file.replace(file)


def pictures_of(episode: Episode) -> list[Any]:
    """The pictures that an episode holds whole. One that was read from a file has only their hashes."""
    return [source for source in image_sources(episode.messages) if hasattr(source, "file_name")]


def _episode_lines(episodes: Sequence[Episode]) -> Iterator[str]:
    for episode in episodes:
        yield from episode.json_pieces()
        yield "\n"


def _as_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


_EXTREMES = 3


def spread_of(episodes: Sequence[Episode], limit: int) -> Sequence[Episode]:
    """At most `limit` episodes: the worst, the best, one that failed, and then one each from evenly spaced tasks.

    The tasks do not depend on the rewards, so each evaluation logs the same ones. A negative limit keeps all.
    """
    if limit < 0 or len(episodes) <= limit:
        return episodes
    usable = sorted((episode for episode in episodes if episode.usable), key=lambda episode: episode.reward)
    failed = [episode for episode in episodes if episode.failed]
    extremes = usable[:1] + usable[-1:] + failed[:1]

    groups = list(grouped(episodes).values())
    count = min(len(groups), max(1, limit - _EXTREMES))
    spaced = [groups[index * len(groups) // count] for index in range(count)]
    # Each group's first episode comes before any group's second.
    in_turn = chain((group[0] for group in spaced), *zip_longest(*groups))
    chosen = {id(episode): episode for episode in chain(extremes, in_turn) if episode is not None}
    return list(chosen.values())[:limit]


# ---- The score of every episode, however few are logged whole ----

SCORES_FILE = "scores.jsonl"
_MAX_LABEL = 200
_QUESTION_START = 150  # characters
_QUESTION_END = 250


def score_lines(step: int, split: str, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """A line for each episode. Its reward is None if it failed or was skipped. A group's first line shows its task."""
    lines = []
    labelled = set()
    for episode in episodes:
        line: dict[str, Any] = {"step": step, "split": split, "env": episode.env, "task_id": episode.task_id}
        line["group"] = episode.group
        line["reward"] = loggable(episode.reward) if episode.usable else None
        line["stop_reason"] = episode.stop_reason
        line["sampled_tokens"] = episode.sampled_tokens
        if split == "train":
            line["restarted"] = episode.restarted
            line["gave_gradient"] = episode.gave_gradient
        if any(episode.role_rewards):
            line["role_rewards"] = loggable(episode.role_rewards)
            if untrained := {turn.role for turn in episode.turns} - set(episode.trained_roles):
                line["untrained_roles"] = loggable(sorted(untrained))
        if episode.task and episode.group not in labelled:
            labelled.add(episode.group)
            text = json.dumps(loggable(episode.task), ensure_ascii=False)
            line["task"] = text if len(text) <= _MAX_LABEL else text[:_MAX_LABEL] + "…"
            line["question"] = _question_in(episode)
        lines.append(line)
    return lines


def _question_in(episode: Episode) -> str:
    """The user's last message before the first reply. A long one keeps both ends, since a preamble may fill one."""
    contexts = episode.turn_contexts()
    opening = episode.messages[: contexts[0].reply] if contexts else episode.messages
    asked = [message for message in opening if message["role"] == "user"]
    text = loggable(text_of(asked[-1])) if asked else ""
    if len(text) <= _QUESTION_START + _QUESTION_END:
        return text
    return f"{text[:_QUESTION_START]} … {text[-_QUESTION_END:]}"


def read_scores(run: Path) -> Iterator[dict[str, Any]]:
    """The lines of scores.jsonl, which runs of earlier releases lack."""
    if (run / SCORES_FILE).exists():
        yield from (score for score, _ in _sized_scores(run))


def _sized_scores(run: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its bytes. A last line without its newline is being written or was cut, and is left out."""
    with (run / SCORES_FILE).open("rb") as lines:
        try:
            yield from ((json.loads(line), len(line)) for line in lines if line.endswith(b"\n"))
        except ValueError as error:
            raise UserError(f"{lines.name} has a line that is not JSON ({error}). Mend or remove that line.") from None


# ---- Weights & Biases. It is a copy of what the run folder holds, so no failure of it stops a run ----

TABLE_EPISODES = 8
TIMEOUT_SECONDS = 30


@contextmanager
def _command_line_without_secrets() -> Iterator[None]:
    """wandb records `sys.argv` as it starts."""

    def hidden_json(found: re.Match[str]) -> str:
        with suppress(argparse.ArgumentTypeError):
            return json.dumps(hidden(json_object(found[0])))
        return found[0]

    typed = sys.argv
    sys.argv = [without_secrets(re.sub(r"(?s)\{.*\}", hidden_json, word)) for word in typed]
    try:
        yield
    finally:
        sys.argv = typed


class WandbLog:
    def __init__(self, project: str, record: Record) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self.wandb = wandb
        self.warned = False
        self.run: Any = None
        timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", TIMEOUT_SECONDS))
        for mode in (None, "offline"):  # first as the user has set wandb up, and then without its server
            try:
                with _command_line_without_secrets():
                    self._start(project, record, mode, timeout)
                break
            except Exception as error:
                how = " offline" if mode else ""
                say(f"warning: wandb did not start{how}: {first_line(error)}")
                self._attempt(wandb.teardown)  # its service still holds the run's id

    def _start(self, project: str, record: Record, mode: Any, timeout: float) -> None:
        self.run = self.wandb.init(
            project=project,
            id=record.id,
            name=record.folder.resolve().name,
            group=os.environ.get("WANDB_RUN_GROUP") or record.setting,
            dir=record.folder,
            config={**record.flags, "script": record.script, "git_commit": record.git_commit},
            resume="allow",
            mode=mode,
            settings=self.wandb.Settings(console="off", init_timeout=timeout, finish_timeout=TIMEOUT_SECONDS),
        )
        # Plot against our own step, because wandb's may not go back, and a resumed run does.
        self.run.define_metric("*", step_metric="step")
        if self.run.url:
            say(f"wandb: {self.run.url}")
        else:
            say(f"wandb: offline; upload with: wandb sync {Path(self.run.dir).parent}")

    def log(self, row: dict[str, Any], episodes: Sequence[Episode], eval_episodes: Sequence[Episode]) -> None:
        def send() -> None:
            tables = {}
            if episodes:
                tables["episodes/train"] = self._table(row["step"], episodes)
            if eval_episodes:
                tables["episodes/eval"] = self._table(row["step"], eval_episodes)
            self.run.log(row | tables)

        if self.run:
            self._attempt(send)

    def finish(self, failed: bool) -> None:
        if self.run:
            self._attempt(lambda: self.run.finish(exit_code=int(failed)))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self.warned:
                say(f"warning: wandb failed, and the run goes on: {first_line(error)}")
            self.warned = True

    def _table(self, step: int, episodes: Sequence[Episode]) -> Any:
        episodes = spread_of(episodes, TABLE_EPISODES)
        cells = [_table_row(step, episode) for episode in episodes]
        columns = list(cells[0])
        rows = [list(row.values()) for row in cells]
        pictures = [pictures_of(episode) for episode in episodes]
        if any(pictures):
            columns.append("images")
            for row, own in zip(rows, pictures, strict=True):
                row.append([self.wandb.Image(picture.pixels(), caption=str(picture)) for picture in own] or None)
        return self.wandb.Table(columns=columns, data=rows)


def _table_row(step: int, episode: Episode) -> dict[str, Any]:
    def as_text(value: Any) -> str:
        return json.dumps(loggable(value), ensure_ascii=False)

    return {
        "step": step,
        "env": episode.env,
        "group": episode.group,
        "task": as_text(episode.task),
        "reward": episode.reward if episode.usable else None,
        "turn_rewards": as_text([turn.reward for turn in episode.turns]),
        "metrics": as_text(episode.metrics),
        "stop_reason": episode.stop_reason,
        "finish_reasons": as_text([turn.finish_reason for turn in episode.turns]),
        "error": loggable(episode.error or ""),
        "conversation": episode.transcript(),
    }
