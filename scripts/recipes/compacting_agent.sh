#!/usr/bin/env bash
# Train SmolLM2-135M-Instruct inside compacting_agent.py, which runs as a program of its own. It runs on a CPU.
# Extra flags override these.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"
cd "$root"

# Each pair of factors comes once, so no held-out product is trained on.
mkdir -p runs
for a in {13..99}; do
  for ((b = a; b <= 99; b++)); do echo "{\"a\": $a, \"b\": $b}"; done
done >runs/products.jsonl

exec "$root/.venv/bin/python" "$root/train_grpo.py" \
  --model HuggingFaceTB/SmolLM2-135M-Instruct --data runs/products.jsonl \
  --env command --env-kwargs '{"command":["python","scripts/recipes/compacting_agent.py"]}' \
  --prompts-per-step 4 --group-size 8 --max-turns 3 --max-turn-tokens 24 --max-running-episodes 32 --batched \
  --lr 2e-5 --steps 6 --eval-every 6 --eval-tasks 64 "$@"
