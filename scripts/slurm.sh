#!/usr/bin/env bash
# Train on a Slurm cluster, across time limits and pre-emption. Run scripts/setup.sh on a GPU node first. From the
# repo's root, with an --out that all nodes share:
#
#   sbatch --nodes 4 scripts/slurm.sh --model Qwen/Qwen3-8B --env gsm8k --hybrid-shard --out /shared/runs/first
#
# By --plan, that fits nodes of eight 80 GB H100s.
#
#SBATCH --job-name=verbatim-rl
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail
[[ " $* " =~ \ --out[\ =] ]] || { echo "error: pass --out, so that a requeued job finds its run." >&2 && exit 2; }
export PATH=$PWD/.venv/bin:$PATH # vLLM looks there for ninja
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# torchrun passes a signal on to its ranks, and kills them after --shutdown-timeout: the time to finish a step and save.
srun --kill-on-bad-exit=0 --wait=600 .venv/bin/torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${GPUS:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "${hosts%%$'\n'*}:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
  --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 540 train_grpo.py "$@" &
training=$!

requeue() {
  kill -USR1 "$training" # srun passes it on to each node
  wait "$training" || true
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap requeue USR1
trap 'wait "$training"' TERM # Slurm has told the ranks too, and itself requeues a job that it pre-empts
wait "$training"
