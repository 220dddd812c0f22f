#!/usr/bin/env bash
# Qwen3 with a calculator tool, with its earlier thinking kept in the history or dropped from it:
#
#   scripts/recipes/qwen3_tools.sh kept && scripts/recipes/qwen3_tools.sh dropped
#   .venv/bin/python scripts/report.py runs/qwen3_kept runs/qwen3_dropped
#
# Extra flags override the ones here, and GPUS sets the number of ranks. This recipe has not been run at full size.
# By --plan, it fits one 80 GB H100.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
export PATH=$root/.venv/bin:$PATH # vLLM looks there for ninja
case ${1:-} in
kept) history=(--chat-template qwen3_with_thinking) ;;
dropped) history=(--chat-template qwen3_without_thinking --retokenize) ;;
*) echo "error: the first argument must be kept or dropped." >&2 && exit 2 ;;
esac

exec "$root/.venv/bin/torchrun" --standalone --nproc-per-node "${GPUS:-1}" "$root/train_grpo.py" \
  --model Qwen/Qwen3-0.6B --env calculator_tools "${history[@]}" \
  --prompts-per-step 64 --group-size 8 --max-turns 4 --max-turn-tokens 1024 --max-context-tokens 8192 \
  --max-running-episodes 2048 \
  --lr 1e-6 --steps 50 --eval-every 10 --out "runs/qwen3_$1" "${@:2}"
