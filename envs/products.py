"""Multiplication tasks, split so that no evaluation pair is trained on, in either order."""

import random

from envs.base import Row


def product_tasks(split: str, low: int, high: int) -> list[Row]:
    pairs = [(a, b) for a in range(low, high + 1) for b in range(a, high + 1)]
    shuffler = random.Random(0)
    shuffler.shuffle(pairs)
    tasks = [dict(zip("ab", shuffler.sample(pair, 2), strict=True)) for pair in pairs]
    held_out = len(tasks) // 5
    return tasks[:held_out] if split == "eval" else tasks[held_out:]


def factors(task: Row) -> tuple[int, int]:
    try:
        return int(task["a"]), int(task["b"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'needs whole numbers in columns "a" and "b" (found: {", ".join(task)})') from None
