#!/usr/bin/env bash
# PPO on GSM8K with Qwen2.5-0.5B-Instruct. Extra flags override the ones here, and GPUS sets the number of ranks.
# With these settings verl reports 0.567. This recipe has not been run at full size. 435 steps are about 15 epochs.
# By --plan, it fits one 80 GB H100.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
export PATH=$root/.venv/bin:$PATH # vLLM looks there for ninja

exec "$root/.venv/bin/torchrun" --standalone --nproc-per-node "${GPUS:-1}" "$root/train_grpo.py" \
  --model Qwen/Qwen2.5-0.5B-Instruct --env gsm8k --env-kwargs '{"scoring": "strict"}' --algo ppo \
  --prompts-per-step 256 --mini-batch-prompts 64 --group-size 1 --max-turn-tokens 512 \
  --lr 1e-6 --critic-lr 1e-5 --steps 435 --micro-batch-tokens 8192 \
  --eval-every 10 --eval-tasks -1 --eval-temperature 0 --out runs/gsm8k_ppo "$@"
