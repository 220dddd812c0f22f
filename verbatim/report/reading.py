"""What the report shows of one run, read from the run's folder."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from episode import Episode
from verbatim.disk import files_by_step
from verbatim.report.outcomes import EVALUATED, RunScores, uses_in_step, without_ids
from verbatim.report.pictures import picture_hashes, read_picture
from verbatim.report.seeds import costs_by_step
from verbatim.report.tokens import TokenTexts, token_ids, token_spans
from verbatim.run.log import read_scores, score_lines
from verbatim.run.record import Record, in_words, is_checkpoint, read_metrics, record_of_checkpoint
from verbatim.user_error import UserError


def spread(files: list[Any], count: int) -> list[Any]:
    """At most `count` of the files, evenly spaced back from the last."""
    if count < 0 or count >= len(files):
        return files
    last = len(files) - 1
    gaps = max(1, count - 1)
    newest_first = [files[last - round(index * last / gaps)] for index in range(count)]
    return newest_first[::-1]


def _shown_episode(episode: Episode) -> dict[str, Any]:
    contexts = [vars(context) for context in episode.turn_contexts()]
    return {
        **vars(episode),
        "reward": episode.reward,
        "role_rewards": episode.role_rewards,
        "scored": episode.usable,
        "turns": token_spans(episode),
        "contexts": contexts,
    }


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
    shown: list[dict[str, Any]]  # the first episodes, as the page needs them
    logged: list[Episode]  # all of them, without their ids


def _read_file(file: Path, limit: int) -> _EpisodeFile:
    content = _EpisodeFile(shown=[], logged=[])
    for episode in _episodes_in(file):
        if limit < 0 or len(content.shown) < limit:
            content.shown.append(_shown_episode(episode))
        content.logged.append(without_ids(episode))
    return content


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


def read_run(run: Path, steps: int, episodes: int, tokenizer: str | None) -> dict[str, Any]:
    """All that the page could show of one run."""
    record = Record.read(run)
    flags = record.flags
    rows = read_metrics(run)
    row_of_step = {row["step"]: row for row in rows}
    scores = RunScores(flags.get("eval_pass_reward", 1.0), read_scores(run))
    shown = {}
    logged = 0
    for kind in ("step", "eval"):
        step_of_file = {file: step for step, file in files_by_step(run / "episodes", kind, ".jsonl").items()}
        logged += len(step_of_file)
        for file in spread(list(step_of_file), steps):
            content = _read_file(file, episodes)
            step = step_of_file[file]
            if file.stem not in scores.counts:  # An earlier release took this step, and kept no other scores.
                scores.add_logged(score_lines(step, "eval" if kind == "eval" else "train", content.logged))
            if kind == "eval":
                uses = [EVALUATED] * len(content.logged)
            else:
                uses = uses_in_step(content.logged, record.at(step).flags, row_of_step.get(step, {}))
                scores.counts[file.stem] = row_of_step.get(step, {}).get("episode/count", scores.counts[file.stem])
            for episode, use in zip(content.shown, uses, strict=False):
                episode["use"] = asdict(use)
            shown[file.stem] = content.shown

    all_shown = [episode for of_one_file in shown.values() for episode in of_one_file]
    hashes = set().union(*map(picture_hashes, all_shown))
    evaluations = sorted(scores.evaluations)
    return {
        "flags": flags,
        "setting": record.setting,
        "changes": [{"step": change["step"], "text": in_words(change)} for change in record.changes],
        "branched_from": record.branched_from,
        "rows": rows,
        "costs": costs_by_step(rows),
        "episodes": shown,
        "totals": {name: scores.counts[name] for name in shown},
        "logged": logged,
        "tasks": {name: list(map(asdict, scores.evaluations[name].scores())) for name in spread(evaluations, steps)},
        "extremes": scores.training.extremes(),
        "has_all_scores": scores.has_all,
        "tokens": _decode(all_shown, *((tokenizer, None) if tokenizer else _tokenizer_of(record))),
        "pictures": {name: read_picture(run, name) for name in hashes},
    }
