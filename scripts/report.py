"""One self-contained HTML page of curves and episodes. It also works on a run that is still going.

python scripts/report.py runs/first runs/second --out report.html

Runs that differ only in their seed are one setting, with a band on each curve. The final scores are printed too.
"""

import argparse
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from charts import SECTIONS, env_charts
from report_outcomes import EVALUATED, TaskTally, uses_in_step, without_ids
from report_pictures import picture_hashes, read_picture
from report_seeds import costs_by_step, final_table, settings_of
from report_size import fitted, script_json
from report_tokens import TokenTexts, token_ids

from episode import Episode
from verbatim.disk import files_by_step, write_atomically
from verbatim.model_files import quiet_libraries
from verbatim.run.branches import is_checkpoint
from verbatim.run.folder import _in_words, commit_to_resume, flags_at, read_config, read_metrics, setting_of
from verbatim.run.log import read_scores, score_lines
from verbatim.run.shared_flags import COUNT_OR_ALL, POSITIVE, make_parser
from verbatim.user_error import UserError, run_script

_USUAL_MAX_MB = 20
_MAX_ENV_CHARTS = 24  # An env may log hundreds of metrics. The page's menu has them all.
_PAGE_FOLDER = Path(__file__).with_name("report_page")
# They are joined into one script, in this order.
_SCRIPTS = ("common.js", "runs.js", "charts.js", "conversation.js", "tokens.js", "episodes.js", "tasks.js", "main.js")


def token_spans(episode: Episode) -> list[dict[str, Any]]:
    """For each turn, the prompt ids that the turn before does not account for, and then the sampled ids."""
    spans = []
    seen: list[int] = []
    for turn in episode.turns:
        kept = len(os.path.commonprefix([seen, turn.prompt_ids]))
        spans.append(
            {
                "kept": kept,
                "dropped": len(seen) - kept,
                "prompt": turn.prompt_ids[kept:],
                "ids": turn.sampled_ids,
                "logprobs": [round(logprob, 3) for logprob in turn.logprobs],
                "reward": turn.reward,
                "finish": turn.finish_reason,
                "rewritten": turn.rewritten,
                "role": turn.role,
                "trained": turn.trained,
            }
        )
        seen = turn.prompt_ids + turn.sampled_ids
    return spans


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


def read_episodes(file: Path, limit: int) -> list[dict[str, Any]]:
    episodes = islice(_episodes_in(file), limit if limit >= 0 else None)
    return [_shown_episode(episode) for episode in episodes]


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


def token_texts(ids: set[int], model: str, commit: str | None = None) -> dict[int, str]:
    texts = TokenTexts(model, commit)
    return {id: texts.decode(id) for id in ids}


def _tokenizer_name(run: Path, flags: dict[str, Any]) -> str:
    if (run / "model").exists():
        return str(run / "model")
    if is_checkpoint(flags["model"]):  # rollout.py scored a step of another run.
        trained = Path(flags["model"]).resolve().parents[1]
        return _tokenizer_name(trained, read_config(trained)["flags"])
    return flags["model"]  # The run has not saved a model yet.


def _decode(episodes: list[dict[str, Any]], run: Path, model: str) -> dict[int, str]:
    """Give the episodes' turns their pieces. Returns the text of each id."""
    ids = set().union(*map(token_ids, episodes))
    if not ids:
        return {}
    texts = TokenTexts(model, commit_to_resume(str(run), "model", model))
    for episode in episodes:
        texts.add_pieces(episode["turns"])
    return {id: texts.decode(id) for id in ids}


class _Scores:
    """A run's tasks, in training and in each evaluation. Steps and evaluations are named as their episode files are."""

    def __init__(self, pass_reward: float, lines: Iterable[dict[str, Any]]) -> None:
        self.training = TaskTally(pass_reward)
        self.evaluations: dict[str, TaskTally] = defaultdict(TaskTally)
        self.counts: Counter[str] = Counter()
        self.has_all = True
        self._add(lines)

    def add_logged(self, lines: Iterable[dict[str, Any]]) -> None:
        self.has_all = False
        self._add(lines)

    def _add(self, lines: Iterable[dict[str, Any]]) -> None:
        for line in lines:
            is_evaluation = line["split"] == "eval"
            name = f"{'eval' if is_evaluation else 'step'}-{line['step']:06d}"
            self.counts[name] += 1
            tally = self.evaluations[name] if is_evaluation else self.training
            tally.add(line)


def read_run(run: Path, steps: int, episodes: int, tokenizer: str | None) -> dict[str, Any]:
    """All that the page could show of one run."""
    config = read_config(run)
    flags = config["flags"]
    rows = read_metrics(run)
    row_of_step = {row["step"]: row for row in rows}
    scores = _Scores(flags.get("eval_pass_reward", 1.0), read_scores(run))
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
                uses = uses_in_step(content.logged, flags_at(config, step), row_of_step.get(step, {}))
                scores.counts[file.stem] = row_of_step.get(step, {}).get("episode/count", scores.counts[file.stem])
            for episode, use in zip(content.shown, uses, strict=False):
                episode["use"] = asdict(use)
            shown[file.stem] = content.shown

    all_shown = [episode for of_one_file in shown.values() for episode in of_one_file]
    hashes = set().union(*map(picture_hashes, all_shown))
    evaluations = sorted(scores.evaluations)
    return {
        "flags": flags,
        "setting": setting_of(config),
        "changes": [{"step": change["step"], "text": _in_words(change)} for change in config.get("changes", [])],
        "branched_from": config.get("branched_from"),
        "rows": rows,
        "costs": costs_by_step(rows),
        "episodes": shown,
        "totals": {name: scores.counts[name] for name in shown},
        "logged": logged,
        "tasks": {name: list(map(asdict, scores.evaluations[name].scores())) for name in spread(evaluations, steps)},
        "extremes": scores.training.extremes(),
        "has_all_scores": scores.has_all,
        "tokens": _decode(all_shown, run, tokenizer or _tokenizer_name(run, flags)),
        "pictures": {name: read_picture(run, name) for name in hashes},
    }


def _charts(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    logged: set[str] = set()
    for run in runs:
        logged.update(*run["rows"])
    charts = [chart for section in SECTIONS.values() for chart in section]
    charts += env_charts(logged)[:_MAX_ENV_CHARTS]
    return [asdict(chart) for chart in charts]


def _source(name: str) -> str:
    return (_PAGE_FOLDER / name).read_text(encoding="utf-8")


def page(runs: list[dict[str, Any]], max_mb: float = math.inf) -> str:
    from plotly.offline import get_plotlyjs

    template = _source("page.html")
    fixed = {"charts": _charts(runs), "settings": list(map(asdict, settings_of(runs)))}
    parts = {"STYLE": _source("style.css"), "PLOTLY": get_plotlyjs(), "SCRIPT": "\n".join(map(_source, _SCRIPTS))}
    fixed_size = sum(len(text.encode()) for text in [template, script_json(fixed), *parts.values()])
    parts["DATA"] = script_json(fixed | fitted(runs, room=max_mb * 1e6 - fixed_size))
    # One pass fills them all, so that "@SCRIPT@" in an episode stays text.
    text = re.sub(r"@(DATA|STYLE|PLOTLY|SCRIPT)@", lambda match: parts[match[1]], template)
    if len(text.encode()) > max_mb * 1e6:
        raise UserError(f"the page is over {max_mb:g} MB even with no episodes. Raise --max-mb, or lower --steps.")
    return text


def _run_names(folders: list[Path]) -> list[str]:
    """The folders' own names, or their paths where two names are the same."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        return [str(folder) for folder in folders]
    return names


# fmt: off
def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN",
        help="A folder that was given to --out.")
    add("--out", type=Path, metavar="FILE",
        help="The page to write. If not given, it is report.html in the first run's folder.")
    add("--steps", type=COUNT_OR_ALL, default=20,
        help="Show the episodes of this many steps. -1 shows all.")
    add("--episodes", type=COUNT_OR_ALL, default=32,
        help="Show this many episodes of each step. -1 shows all.")
    add("--tokenizer",
        help="A Hub name or a folder. If not given, it is the tokenizer of each run's model.")
    add("--max-mb", type=POSITIVE,
        help=f"Leave episodes out to keep the page under this size. If not given, it is {_USUAL_MAX_MB}, "
             "or there is no limit if --steps or --episodes is -1.")
    return parser.parse_args(argv)
# fmt: on


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    quiet_libraries()
    out = args.out or args.runs[0] / "report.html"
    if out.suffix != ".html":
        raise UserError(f"--out {out} must end in .html.")
    runs = []
    for folder, name in zip(args.runs, _run_names(args.runs), strict=True):
        run = read_run(folder, args.steps, args.episodes, args.tokenizer)
        runs.append({**run, "name": name})
    wants_all = -1 in (args.steps, args.episodes)
    usual_max_mb = math.inf if wants_all else _USUAL_MAX_MB
    text = page(runs, args.max_mb or usual_max_mb)
    try:
        write_atomically(out, text)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}.") from None
    print(final_table(settings_of(runs)))
    print(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    run_script(main)
