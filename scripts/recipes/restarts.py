"""Restarts that work backwards: a group starts just before the end of a past success, and later further back.

It takes train_grpo.py's flags, and its own. An episode is a success if it earns --eval-pass-reward.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from episode import Episode
from train_grpo import Run, parse, run_script


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("restarts").add_argument
    add("--restart-share", type=float, default=0.5, help="At most this share of a step's groups are restarts.")
    add("--turns-back", type=int, default=2, help="A start moves this far back once half of its group succeeds.")


def whole_reward(episode: Episode) -> float:
    """`episode.reward` leaves out what a restart's given turns have earned."""
    return episode.reward + sum(turn.reward for turn in episode.turns if turn.given)


def main() -> None:
    with Run(parse(add_flags=add_flags)) as run:
        args = run.args
        routes: dict[str, Episode] = run.state.setdefault("routes", {})  # The shortest success of each task, by its id.
        starts: dict[str, int] = run.state.setdefault("starts", {})  # How many of that route's turns are given.
        for step in run.steps:
            draws = random.Random(f"{args.seed}/{step}")  # Every rank draws the same, also after a resume.
            under_way = [id for id, start in starts.items() if start > 0]
            chosen = draws.sample(under_way, min(len(under_way), int(args.restart_share * args.prompts_per_step)))
            restarts = [run.restart(routes[id], starts[id]) for id in chosen]
            fresh = draws.choices(run.tasks, k=args.prompts_per_step - len(restarts))
            episodes = run.sample(fresh + restarts)

            successes = [episode for episode in episodes if whole_reward(episode) >= args.eval_pass_reward]
            for id in chosen:
                won = [episode for episode in successes if episode.restarted and episode.task_id == id]
                if len(won) >= args.group_size / 2:
                    starts[id] = max(0, starts[id] - args.turns_back)
            for success in successes:
                id = success.task_id
                if id not in routes or len(success.turns) < len(routes[id].turns):
                    routes[id] = success
                    last_turn = len(success.turns) - 1
                    starts[id] = min(starts.get(id, last_turn), last_turn)

            metrics = run.learn(episodes)
            run.sync()
            run.finish(metrics | {"restart/routes": len(routes)})


if __name__ == "__main__":
    run_script(main)
