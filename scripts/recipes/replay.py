"""Replay: a group in which every attempt failed is joined by a past success at its task, and so has a gradient.

It takes train_grpo.py's flags, and its own. An episode is a success if it earns --eval-pass-reward.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from episode import Episode
from train_grpo import Run, parse, run_script


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("replay").add_argument
    add("--max-age", type=int, default=20, help="A success is replayed for this many updates after it was sampled.")


def age_of(episode: Episode, step: int) -> int:
    """How many updates its oldest token is behind the weights that this step trains."""
    return step - 1 - episode.turns[0].weight_version


def main() -> None:
    with Run(parse(add_flags=add_flags)) as run:
        args = run.args
        successes = run.state.setdefault("successes", {})  # The newest of each task, by its id.
        for step in run.steps:
            for id in [id for id, success in successes.items() if age_of(success, step) > args.max_age]:
                del successes[id]
            episodes = run.sample()

            groups: dict[int, list[Episode]] = {}
            for episode in episodes:
                groups.setdefault(episode.group, []).append(episode)
            replays = []
            for group in groups.values():
                best = max(group, key=lambda episode: episode.reward)
                if best.reward >= args.eval_pass_reward:
                    successes[best.task_id] = best
                elif best.task_id in successes:
                    replay = successes[best.task_id].copy()
                    replay.step, replay.group = best.step, best.group  # It now shares that group's baseline.
                    replays.append(replay)

            metrics = run.learn(episodes + replays, max_staleness=max(args.max_age, args.max_staleness))
            run.sync()
            run.finish(metrics | {"replay/replayed": len(replays), "replay/stored": len(successes)})


if __name__ == "__main__":
    run_script(main)
