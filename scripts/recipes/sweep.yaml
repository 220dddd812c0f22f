# A wandb sweep over the quickstart. From the repository's root, with .venv activated:
#
#   wandb sweep --project NAME scripts/recipes/sweep.yaml
#   wandb agent ENTITY/NAME/SWEEP_ID
#
# A parameter is any flag of train_grpo.py. Each trial writes to runs/sweep-SWEEP_ID/RUN_ID.
program: train_grpo.py
method: grid
metric:
  name: eval/reward
  goal: maximize
parameters:
  env: { value: calculator }
  steps: { value: 6 }
  eval_tasks: { value: 128 }
  max_turns: { value: 3 }
  max_turn_tokens: { value: 32 }
  lr: { values: [1.0e-5, 2.0e-5] }
  retokenize: { values: [false, true] }
