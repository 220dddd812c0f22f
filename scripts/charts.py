"""The charts that the HTML report and the wandb dashboard both show."""

from dataclasses import dataclass


@dataclass
class Chart:
    title: str
    metrics: list[str]
    log_scale: bool = False


SECTIONS = {
    "Learning": [
        Chart("Reward", ["reward/mean"]),
        Chart("Evaluation reward", ["eval/reward"]),
        Chart("Entropy", ["policy/entropy"]),
        Chart("Supervised loss", ["train/loss", "eval/loss"]),
    ],
    "Health": [
        Chart("Log-prob gap, trainer to sampler", ["policy/logprob_gap"], log_scale=True),
        Chart("Gradient norm", ["policy/grad_norm", "critic/grad_norm"]),
        Chart("KL to the reference", ["policy/kl"]),
        Chart("Critic's explained variance", ["critic/explained_variance"]),
    ],
    "Episodes": [
        Chart("Sampled tokens per episode", ["episode/sampled_tokens"]),
        Chart("Turns per episode", ["episode/turns"]),
        Chart("Stop reasons", ["stop/done", "stop/max_turns", "stop/context", "stop/timeout", "stop/error"]),
    ],
    "Speed": [Chart("Seconds per phase", ["time/rollout", "time/update", "time/sync"])],
}
