"""One self-contained HTML page of curves and episodes. It also works on a run that is still going.

python scripts/report.py runs/first runs/second --out report.html

Runs that differ only in their seed are one setting, with a band on each curve. The final scores are printed too.
"""

import argparse
import math
from pathlib import Path

from verbatim.disk import write_atomically
from verbatim.model_files import quiet_libraries
from verbatim.report.page import page
from verbatim.report.reading import read_run
from verbatim.report.seeds import final_scores
from verbatim.run.shared_flags import COUNT_OR_ALL, POSITIVE, make_parser
from verbatim.user_error import UserError, run_script

_USUAL_MAX_MB = 20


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
        help=f"Leave details out to keep the page under this size. If not given, it is {_USUAL_MAX_MB}, "
             "or there is no limit if --steps or --episodes is -1.")
    return parser.parse_args(argv)
# fmt: on


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    quiet_libraries()
    out = args.out or args.runs[0] / "report.html"
    if out.suffix != ".html":
        raise UserError(f"--out {out} must end in .html.")
    runs = [read_run(folder, args.steps, args.episodes, args.tokenizer) for folder in args.runs]
    if len({run["name"] for run in runs}) < len(runs):
        for run, folder in zip(runs, args.runs, strict=True):
            run["name"] = str(folder)
    wants_all = -1 in (args.steps, args.episodes)
    usual_max_mb = math.inf if wants_all else _USUAL_MAX_MB
    text = page(runs, args.max_mb or usual_max_mb)
    try:
        write_atomically(out, text)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}.") from None
    print(final_scores(runs).as_markdown())
    print(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")


def cli() -> None:
    run_script(main)
