#!/usr/bin/env bash
# GRPO on GSM8K with Qwen2.5-1.5B-Instruct. Extra flags override the ones here, and GPUS sets the number of ranks.
# With these settings SkyRL reports 0.796 after 140 steps on 4 H100s. This recipe has not been run at full size.
# By --plan, it fits four 80 GB H100s, and also one with GPUS=1.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
export PATH=$root/.venv/bin:$PATH # vLLM looks there for ninja

exec "$root/.venv/bin/torchrun" --standalone --nproc-per-node "${GPUS:-4}" "$root/train_grpo.py" \
  --model Qwen/Qwen2.5-1.5B-Instruct --env gsm8k --env-kwargs '{"scoring": "strict"}' \
  --prompts-per-step 1024 --mini-batch-prompts 256 --group-size 5 --max-turn-tokens 1024 \
  --max-running-episodes 2048 \
  --lr 1e-6 --kl-coef 0.001 --steps 140 --micro-batch-tokens 8192 \
  --eval-every 10 --eval-tasks -1 --eval-temperature 0 --out runs/gsm8k_grpo "$@"
