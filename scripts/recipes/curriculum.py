"""A curriculum: tasks are drawn by their past success, most often where the policy wins half of the time.

It takes train_grpo.py's flags, and its own. An episode is a success if it earns --eval-pass-reward.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from train_grpo import Run, parse, run_script


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("curriculum").add_argument
    add("--floor", type=float, default=0.2, help="The weight that every task has, so that none is retired for good.")
    add("--forgetting", type=float, default=0.5, help="The share of a task's success rate that its newest group sets.")


def weight_of(rate: float, floor: float) -> float:
    """The rewards of a group vary most at a rate of one half. At 0 and at 1 it is tied, and teaches nothing."""
    return floor + 4 * rate * (1 - rate)


def main() -> None:
    args = parse(add_flags=add_flags)
    if not (args.floor > 0 and 0 < args.forgetting <= 1):
        sys.exit("error: --floor must be above 0, and --forgetting above 0 and at most 1.")
    with Run(args) as run:
        ids = [task.id for task in run.tasks]
        rates = run.state.setdefault("rates", {})  # The success rate of each task that has been played, by its id.
        for step in run.steps:
            weights = [weight_of(rates.get(id, 0.5), args.floor) for id in ids]
            draws = random.Random(f"{args.seed}/{step}")  # Every rank draws the same, also after a resume.
            positions = draws.choices(range(len(ids)), weights, k=args.prompts_per_step)
            episodes = run.sample([run.tasks[position] for position in positions])

            successes: dict[str, list[bool]] = {ids[position]: [] for position in positions}
            for episode in episodes:
                successes[episode.task_id].append(episode.reward >= args.eval_pass_reward)
            for id, outcomes in successes.items():
                newest = sum(outcomes) / max(1, len(outcomes))  # A task whose episodes all failed counts as unsolved.
                rates[id] = (1 - args.forgetting) * rates.get(id, newest) + args.forgetting * newest

            metrics = run.learn(episodes)
            run.sync()
            run.finish(metrics | {"curriculum/tasks_seen": len(rates)})


if __name__ == "__main__":
    run_script(main)
