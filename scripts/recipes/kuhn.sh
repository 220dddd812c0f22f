#!/usr/bin/env bash
# Kuhn poker by self-play, with a tiny model that is made from nothing. It runs on a CPU, in a few minutes.
# Extra flags override these, such as --seed 1 --out runs/kuhn-1, or --env-kwargs '{"roles": false}'.
# Plain self-play circles around the equilibrium. The KL to the random start and the falling rate make it settle.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
"$root/scripts/setup.sh"
python=$root/.venv/bin/python env=$root/scripts/recipes/kuhn.py:Kuhn start=$root/runs/kuhn-start

"$python" "$root/scripts/tiny_model.py" "$env" "$start"
exec "$python" "$root/scripts/recipes/kuhn.py" --model "$start/model" --env "$env" --engine transformers --dtype float32 \
  --algo dr_grpo --loss-average token --kl-coef 0.35 --kl-estimator k2 \
  --prompts-per-step 6 --group-size 16 --max-turns 3 --max-turn-tokens 1 --batched --log-episodes 8 \
  --lr 2e-4 --lr-warmup-steps 5 --lr-schedule linear --steps 200 --eval-every 100 --save-every 100 "$@"
