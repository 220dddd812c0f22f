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
        Chart("Exploitability", ["eval/exploitability"]),
        Chart("Tied groups", ["reward/tied_groups_solved", "reward/tied_groups_unsolved"]),
        Chart("Entropy", ["policy/entropy"]),
        Chart("Supervised loss", ["train/loss", "eval/loss"]),
    ],
    "Health": [
        Chart("Log-prob gap, trainer to sampler", ["policy/logprob_gap"], log_scale=True),
        Chart("KL from sampler to trainer", ["policy/logprob_gap_kl"], log_scale=True),
        Chart("Range of the advantages", ["advantage/min", "advantage/max"]),
        Chart("Gradient norm", ["policy/grad_norm", "critic/grad_norm"]),
        Chart("KL to the reference", ["policy/kl"]),
        Chart("Critic's explained variance", ["critic/explained_variance"]),
    ],
    "Episodes": [
        Chart("Sampled tokens per episode", ["episode/sampled_tokens"]),
        Chart("Lengths by outcome", ["episode/sampled_tokens_solved", "episode/sampled_tokens_unsolved"]),
        Chart("Longest reply", ["episode/longest_reply"]),
        Chart("Share of replies that were cut", ["episode/cut_turns"]),
        Chart("Turns per episode", ["episode/turns"]),
        Chart("Stop reasons", ["stop/done", "stop/max_turns", "stop/context", "stop/timeout", "stop/error"]),
    ],
    "Speed": [
        Chart("Seconds per phase", ["time/rollout", "time/update", "time/sync"]),
        Chart("Tokens a second for each device", ["speed/sampled_per_device", "speed/computed_per_device"]),
        Chart("The update's share of the peak", ["speed/share_of_peak"]),
    ],
}


def env_charts(logged: set[str]) -> list[Chart]:
    """One for each role and each of the envs' own metrics among the `logged` names, in training and in evaluation."""
    names = {name.removeprefix("eval/") for name in logged if name.startswith(("env/", "eval/env/"))}
    has_one_env = len([name for name in names if name.endswith("/reward")]) == 1
    roles = {name.removeprefix("eval/") for name in logged if name.startswith(("role/", "eval/role/"))}
    charts = [Chart(name, [name, f"eval/{name}"]) for name in sorted(roles)]
    for name in sorted(names):
        parent, key = name.rsplit("/", 1)
        is_count = key == "count" and parent in names
        is_derived = key in ("reward_stderr", "pass_tasks") or key.startswith("pass@")
        repeats_reward = key == "reward" and has_one_env
        if not (is_count or is_derived or repeats_reward):
            charts.append(Chart(name, [name, f"eval/{name}"]))
    return charts
