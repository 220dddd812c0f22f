"""One HTML page of the curves and episodes of some runs. An installed package has it as verbatim-report.

python scripts/report.py runs/first runs/second --out report.html
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from verbatim.report.command import main
from verbatim.user_error import run_script

if __name__ == "__main__":
    run_script(main)
