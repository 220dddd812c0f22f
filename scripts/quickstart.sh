#!/usr/bin/env bash
# Teach SmolLM2-135M-Instruct to use a calculator. Extra flags go to train_grpo.py, and override the ones here.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"

lr=2e-5
[[ " $* " =~ \ --lora-rank[\ =][1-9] ]] && lr=3e-4 # adapters need larger steps

exec "$root/.venv/bin/python" "$root/train_grpo.py" \
  --model HuggingFaceTB/SmolLM2-135M-Instruct --env calculator \
  --prompts-per-step 8 --group-size 8 --max-turns 3 --max-turn-tokens 32 \
  --lr "$lr" --steps 12 --eval-every 6 --eval-tasks 128 "$@"
