#!/usr/bin/env bash
# Lint, types and tests. Arguments go to pytest: `-m fast` takes under two minutes, and `-m gpu` needs a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile torch again
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
OMP_NUM_THREADS=1 exec .venv/bin/pytest --numprocesses 2 --dist loadfile "$@"
