"""What the report shows of one run, read from the run's folder."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from episode import Episode
from verbatim.disk import files_by_step
from verbatim.report.pictures import picture_hashes, read_picture
from verbatim.report.tasks import Line, RunTasks, rewards_of
from verbatim.report.tokens import TokenTexts, token_ids, token_spans
from verbatim.run.log import read_scores, score_lines
from verbatim.run.record import Record, in_words, is_checkpoint, read_metrics, record_of_checkpoint
from verbatim.user_error import UserError

_SPLITS = {"step": "train", "eval": "eval"}  # by the word that an episode file's name starts with


class Run(TypedDict):
    """All that the page could show of a run. A step or an evaluation is named as its file is, such as eval-000020."""

    name: str
    trainer: str
    flags: dict[str, Any]
    setting: str
    changes: list[dict[str, Any]]
    evaluation_breaks: list[int]
    branched_from: dict[str, Any] | None
    rows: list[dict[str, Any]]  # of metrics.jsonl
    costs: dict[int, dict[str, float]]  # by step
    episodes: dict[str, list[dict[str, Any]]]
    counts: dict[str, dict[str, int]]  # how many episodes each step sampled, logged whole, and offers to the page
    earned: dict[str, list[Any]]  # what all of a step's episodes earned; see `_earned`
    episode_files: int
    tasks: dict[str, list[dict[str, Any]]]  # of each evaluation, and of each kind of training task
    task_counts: dict[str, int]
    labels: dict[str, str]  # by a task's key
    pass_reward: float
    has_all_scores: bool
    tokens: dict[int, str]
    pictures: dict[str, dict[str, str]]


def spread(items: list[Any], count: int) -> list[Any]:
    """At most `count` of the items, evenly spaced back from the last."""
    if count < 0 or count >= len(items):
        return items
    last = len(items) - 1
    gaps = max(1, count - 1)
    newest_first = [items[last - round(index * last / gaps)] for index in range(count)]
    return newest_first[::-1]


def _episodes_in(file: Path) -> Iterator[Episode]:
    """A file's episodes, one at a time, since every turn of a line holds its whole prompt."""
    try:
        with file.open() as lines:
            for line in lines:
                yield Episode.from_json(line)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{file} holds a line that is no episode ({error}). Mend or remove the file.") from None


@dataclass
class _EpisodeFile:
    step: int
    split: str
    shown: list[dict[str, Any]] = field(default_factory=list)  # the first episodes, as the page needs them
    lines: list[Line] = field(default_factory=list)  # the scores of all of them


def _read_file(file: Path, step: int, split: str, limit: int) -> _EpisodeFile:
    content = _EpisodeFile(step, split)
    for episode in _episodes_in(file):
        (line,) = score_lines(step, split, [episode])
        content.lines.append(line)
        if limit < 0 or len(content.shown) < limit:
            contexts = [vars(context) for context in episode.turn_contexts()]
            rewards = {"rewards": rewards_of(line), "role_rewards": episode.role_rewards}
            content.shown.append(vars(episode) | rewards | {"turns": token_spans(episode), "contexts": contexts})
    return content


def _earned(lines: list[Line], shown: list[dict[str, Any]]) -> list[Any]:
    """Entries of a group, its roles' rewards, and how many episodes had those. Groups not shown count as one, None."""
    groups = {episode["group"] for episode in shown}
    counts: Counter[Any] = Counter()
    for line in lines:
        group = line["group"] if line["group"] in groups else None
        counts[group, tuple(rewards_of(line).values())] += 1
    return [[group, rewards, count] for (group, rewards), count in counts.items()]


def _costs_by_step(rows: list[dict[str, Any]]) -> dict[int, dict[str, float]]:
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


def _tokenizer_of(record: Record) -> tuple[str, str | None]:
    """The model that has the run's tokenizer, and its commit on the Hub."""
    model = record.flags["model"]
    if (record.folder / "model").exists():
        return str(record.folder / "model"), None
    if is_checkpoint(model):  # rollout.py scored a step of another run.
        return _tokenizer_of(record_of_checkpoint(model)[0])
    return model, record.revision("model").commit  # The run has not saved a model yet.


def _decode(episodes: list[dict[str, Any]], model: str, commit: str | None) -> dict[int, str]:
    """Give the episodes' turns their pieces. Returns the text of each id."""
    ids = set().union(*map(token_ids, episodes))
    if not ids:
        return {}
    texts = TokenTexts(model, commit)
    for episode in episodes:
        texts.add_pieces(episode["turns"])
    return {id: texts.decode(id) for id in ids}


def read_run(run: Path, steps: int, episodes: int, tokenizer: str | None) -> Run:
    """The run, with at most `episodes` episodes from each of `steps` steps and as many evaluations."""
    record = Record.read(run)
    rows = read_metrics(run)
    files = {}
    file_count = 0
    for kind, split in _SPLITS.items():
        by_step = files_by_step(run / "episodes", kind, ".jsonl")
        file_count += len(by_step)
        for step in spread(list(by_step), steps):
            files[by_step[step].stem] = _read_file(by_step[step], step, split, episodes)

    pass_reward = record.flags.get("eval_pass_reward", 1.0)
    tasks = RunTasks(record.id, pass_reward)
    name_of = {(file.step, file.split): name for name, file in files.items()}
    lines_of = defaultdict(list)
    for line in read_scores(run):
        tasks.add(line)
        if name := name_of.get((line["step"], line["split"])):
            lines_of[name].append(line)

    row_of_step = {row["step"]: row for row in rows}
    counts = {}
    for name, file in files.items():
        sampled = len(lines_of.get(name, file.lines))
        if name in lines_of:
            for line in file.lines:
                tasks.learn_label(line)
        else:  # The step is not in scores.jsonl, so its logged episodes are all that is known of it.
            for line in file.lines:
                tasks.add(line)
            if file.split == "train":
                sampled = row_of_step.get(file.step, {}).get("episode/count", sampled)
        counts[name] = {"sampled": sampled, "logged": len(file.lines), "offered": len(file.shown)}

    task_counts, task_lists = tasks.training_lists()
    for step in spread(sorted(tasks.evaluations), steps):
        task_lists[f"eval-{step:06d}"] = [task.shown() for task in tasks.evaluations[step].values()]
    shown = [episode for file in files.values() for episode in file.shown]
    model, commit = (tokenizer, None) if tokenizer else _tokenizer_of(record)
    return Run(
        name=run.resolve().name,
        trainer=record.trainer,
        flags=record.flags,
        setting=record.setting,
        changes=[{"step": change["step"], "text": in_words(change)} for change in record.changes],
        evaluation_breaks=record.evaluation_breaks,
        branched_from=record.branched_from,
        rows=rows,
        costs=_costs_by_step(rows),
        episodes={name: file.shown for name, file in files.items()},
        counts=counts,
        earned={name: _earned(lines, files[name].shown) for name, lines in lines_of.items()},
        episode_files=file_count,
        tasks=task_lists,
        task_counts=task_counts,
        labels=tasks.labels(),
        pass_reward=pass_reward,
        has_all_scores=lines_of.keys() == files.keys(),
        tokens=_decode(shown, model, commit),
        pictures={name: read_picture(run, name) for name in set().union(*map(picture_hashes, shown))},
    )
