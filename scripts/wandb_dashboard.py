"""Create a ready view of a wandb project. It needs `wandb login`, and a project that has had a run.

python scripts/wandb_dashboard.py ENTITY PROJECT
"""

import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from verbatim.report.charts import SECTIONS
from verbatim.run.shared_flags import make_parser
from verbatim.user_error import UserError, first_line, run_script


def build(entity: str, project: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    sections = []
    for name, charts in SECTIONS.items():
        plots = [
            panels.LinePlot(title=chart.title, x="step", y=chart.metrics, log_y=chart.log_scale) for chart in charts
        ]
        sections.append(workspaces.Section(name=name, panels=plots, is_open=True))
    tables = [panels.WeavePanelSummaryTable(table_name=f"episodes/{kind}") for kind in ("train", "eval")]
    sections.append(workspaces.Section(name="Samples", panels=tables, is_open=True))
    settings = workspaces.WorkspaceSettings(x_axis="step")
    return workspaces.Workspace(entity, project, name="verbatim-rl", sections=sections, settings=settings)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("entity", help="Your wandb user or team.")
    parser.add_argument("project", help="The name that was given to --wandb-project.")
    args = parser.parse_args(argv)
    workspace = build(args.entity, args.project)
    try:
        print(workspace.save().url)
    except Exception as error:
        raise UserError(f"wandb did not save the view: {first_line(error)}") from None


if __name__ == "__main__":
    run_script(main)
