#!/usr/bin/env bash
# Teach SmolVLM-256M-Instruct to count shapes, with a second look after a miss. It runs on a CPU.
# Without splitting, an image is 64 tokens and one pass of the tower. Extra flags override these.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"

exec "$root/.venv/bin/python" "$root/train_grpo.py" \
  --model HuggingFaceTB/SmolVLM-256M-Instruct --env count --processor-kwargs '{"do_image_splitting":false}' \
  --prompts-per-step 5 --group-size 8 --max-turns 2 --max-turn-tokens 8 --max-context-tokens 512 \
  --lr 2e-5 --steps 8 --eval-every 8 --eval-tasks 40 --eval-samples 4 "$@"
