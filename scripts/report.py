"""One self-contained HTML page of curves and episodes. It also works on a run that is still going.

python scripts/report.py runs/first runs/second --out report.html
"""

import json
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from charts import SECTIONS

from episode import Episode
from verbatim.model_files import fetch, load_tokenizer, quiet_libraries
from verbatim.run.folder import commit_to_resume, read_config, read_metrics, write_atomically
from verbatim.run.shared_flags import COUNT_OR_ALL, make_parser
from verbatim.step_files import files_by_step
from verbatim.user_error import UserError, run_script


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
            }
        )
        seen = turn.prompt_ids + turn.sampled_ids
    return spans


def spread(files: list[Path], count: int) -> list[Path]:
    """At most `count`, evenly spaced back from the last."""
    if count < 0 or count >= len(files):
        return files
    last = len(files) - 1
    gaps = max(1, count - 1)
    newest_first = [files[last - round(index * last / gaps)] for index in range(count)]
    return newest_first[::-1]


def _shown_episode(episode: Episode) -> dict[str, Any]:
    contexts = [vars(context) for context in episode.turn_contexts()]
    return {**vars(episode), "reward": episode.reward, "turns": token_spans(episode), "contexts": contexts}


def read_episodes(file: Path, limit: int) -> list[dict[str, Any]]:
    try:
        lines = file.read_text().splitlines()
        if limit >= 0:
            lines = lines[:limit]
        return [_shown_episode(Episode.from_json(line)) for line in lines]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{file} holds a line that is no episode ({error}). Mend or remove the file.") from None


def token_texts(ids: set[int], model: str, commit: str | None = None) -> dict[int, str]:
    try:
        tokenizer = load_tokenizer(fetch(model, weights=False, commit=commit))
    except UserError as error:
        raise UserError(f"the token view needs the run's tokenizer; name it with --tokenizer. {error}") from None
    # SentencePiece drops the space before a first token, so each token is decoded after another.
    lead_ids = tokenizer.encode("a", add_special_tokens=False)
    lead_text = tokenizer.decode(lead_ids)
    return {id: tokenizer.decode([*lead_ids, id]).removeprefix(lead_text) for id in ids}


def _token_ids(episodes: list[dict[str, Any]]) -> set[int]:
    ids: set[int] = set()
    for episode in episodes:
        for span in episode["turns"]:
            ids.update(span["prompt"], span["ids"])
    return ids


def read_run(run: Path, steps: int, episodes: int, tokenizer: str | None) -> dict[str, Any]:
    """What report.js is given about one run."""
    flags = read_config(run)["flags"]
    shown = {}
    ids: set[int] = set()
    logged = 0
    for kind in ("step", "eval"):
        files = list(files_by_step(run / "episodes", kind, ".jsonl").values())
        logged += len(files)
        for file in spread(files, steps):
            shown[file.stem] = read_episodes(file, episodes)
            ids |= _token_ids(shown[file.stem])

    if tokenizer:
        model = tokenizer
    elif (run / "model").exists():
        model = str(run / "model")
    else:
        model = flags["model"]  # The run has not saved a model yet.
    return {
        "flags": flags,
        "rows": read_metrics(run),
        "episodes": shown,
        "logged": logged,
        "tokens": token_texts(ids, model, commit_to_resume(str(run), "model", model)) if ids else {},
    }


def _script_json(data: Any) -> str:
    """JSON that is safe inside a script element."""
    # A browser's JSON has no Infinity, which a flag may be. This turns it into a string.
    data = json.loads(json.dumps(data), parse_constant=str)
    # With no "<" in it, the data cannot end its script element. The page then inserts all of it as text.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def page(runs: list[dict[str, Any]]) -> str:
    from plotly.offline import get_plotlyjs

    charts = []
    for section in SECTIONS.values():
        charts += [asdict(chart) for chart in section]
    parts = {
        "DATA": _script_json({"runs": runs, "charts": charts}),
        "PLOTLY": get_plotlyjs(),
        "SCRIPT": Path(__file__).with_name("report.js").read_text(),
    }
    template = Path(__file__).with_name("report.html").read_text()
    # One pass fills all three, so that "@SCRIPT@" in an episode stays text.
    return re.sub(r"@(DATA|PLOTLY|SCRIPT)@", lambda match: parts[match[1]], template)


def _run_names(folders: list[Path]) -> list[str]:
    """The folders' own names, or their paths where two names are the same."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        return [str(folder) for folder in folders]
    return names


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a folder that was given to --out")
    parser.add_argument("--out", type=Path, metavar="FILE", help="if not given, report.html in the first run's folder")
    parser.add_argument(
        "--steps", type=COUNT_OR_ALL, default=20, help="show the episodes of this many steps; -1 is all"
    )
    parser.add_argument(
        "--episodes", type=COUNT_OR_ALL, default=32, help="show this many episodes of each step; -1 is all"
    )
    parser.add_argument("--tokenizer", help="a Hub name or a folder; if not given, that of each run's model")
    args = parser.parse_args(argv)
    quiet_libraries()
    out = args.out or args.runs[0] / "report.html"
    if out.suffix != ".html":
        raise UserError(f"--out {out} must end in .html.")
    runs = []
    for folder, name in zip(args.runs, _run_names(args.runs), strict=True):
        run = read_run(folder, args.steps, args.episodes, args.tokenizer)
        runs.append({**run, "name": name})
    try:
        write_atomically(out, page(runs))
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}.") from None
    print(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    run_script(main)
