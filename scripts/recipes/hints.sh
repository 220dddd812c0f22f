#!/usr/bin/env bash
# Teach SmolLM2-135M-Instruct a task at which nearly every group fails, from itself with a hint. It runs on a CPU.
# Extra flags override these. With --teacher-coef 0 it learns from the reward alone.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"

exec "$root/.venv/bin/python" "$root/train_grpo.py" \
  --model HuggingFaceTB/SmolLM2-135M-Instruct --env "$root/scripts/recipes/reverse.py:Reverse" \
  --prompts-per-step 8 --group-size 4 --max-turn-tokens 12 --lr 3e-5 --steps 20 --eval-every 20 "$@"
