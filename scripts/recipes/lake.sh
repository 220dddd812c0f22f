#!/usr/bin/env bash
# GRPO on a frozen lake, with a tiny model that is made from nothing. It runs on a CPU, in a few minutes.
# Extra flags override these, such as --seed 1 --out runs/lake-1. All runs start from runs/lake-start.
# LOOP names another loop than train_grpo.py, such as LOOP=scripts/recipes/restarts.py.
# The KL to the random start keeps it from settling on walking into a wall.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
python=$root/.venv/bin/python env=$root/scripts/recipes/lake.py:Lake start=$root/runs/lake-start

"$python" "$root/scripts/tiny_model.py" "$env" "$start"
"$python" "$root/scripts/recipes/lake.py"
exec "$python" "${LOOP:-$root/train_grpo.py}" --model "$start/model" --env "$env" \
  --engine transformers --dtype float32 \
  --prompts-per-step 16 --group-size 8 --max-turns 20 --max-turn-tokens 2 --batched --log-episodes 8 \
  --lr 7e-4 --lr-warmup-steps 5 --kl-coef 0.03 --kl-estimator k2 \
  --max-sampled-tokens 60000 --steps 150 --eval-every 15 "$@"
