"""Multiply two numbers, with a hint after each wrong answer."""

import itertools
import random

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.answers import last_number
from verbatim.data.rows import find


class Multiply(Env):
    """A multiplication. A right answer earns 1 on the first try, 1/2 on the second, and so on until --max-turns."""

    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        return product_tasks(split, 2, 30)

    @classmethod
    def check(cls, task: Row) -> None:
        factors(task)

    def reset(self, task: Row) -> list[Message]:
        a, b = factors(task)
        self.product = a * b
        self.tries = 0
        return [{"role": "user", "content": f"What is {a} * {b}? End your reply with the number."}]

    def step(self, reply: Reply) -> Step:
        self.tries += 1
        answer = last_number(reply.content)
        if answer == self.product:
            return Step(reward=1 / self.tries, done=True, metrics={"solved": 1.0})
        if answer is None:
            return Step(observation="End your reply with a number.", metrics={"solved": 0.0})
        hint = "high" if answer > self.product else "low"
        return Step(observation=f"{answer} is too {hint}. Try again.", metrics={"solved": 0.0})


def product_tasks(split: str, low: int, high: int) -> list[Row]:
    pairs = list(itertools.combinations_with_replacement(range(low, high + 1), 2))
    shuffler = random.Random(0)
    shuffler.shuffle(pairs)
    tasks = []
    for pair in pairs:
        a, b = shuffler.sample(pair, 2)  # Either factor may come first.
        tasks.append({"a": a, "b": b})
    held_out = len(tasks) // 5
    return tasks[:held_out] if split == "eval" else tasks[held_out:]


def factors(task: Row) -> tuple[int, int]:
    try:
        return int(find(task, ("a",))), int(find(task, ("b",)))
    except (TypeError, ValueError):
        raise ValueError(f'needs whole numbers in columns "a" and "b" (found: {", ".join(task)})') from None
