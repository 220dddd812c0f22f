"""For hints.sh: writing a number backwards, at which SmolLM2 nearly always fails. Its teacher is told the answer."""

import random
import re

from envs import Env, Message, Reply, Step
from envs.base import Row
from episode import Episode

_EVAL_TASKS = 128


class Reverse(Env):
    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        numbers = [str(number) for number in range(1000, 10_000) if len(set(str(number))) == 4]
        random.Random(0).shuffle(numbers)
        return [{"number": number} for number in (numbers[:_EVAL_TASKS] if split == "eval" else numbers[_EVAL_TASKS:])]

    @classmethod
    def hint(cls, task: Row, episodes: list[Episode]) -> list[str]:
        number = task["number"]
        return [f"{number} backwards is {number[::-1]}. Reply with: {number[::-1]}"] * len(episodes)

    def reset(self, task: Row) -> list[Message]:
        self._answer = task["number"][::-1]
        return [{"role": "user", "content": f"Write {task['number']} backwards."}]

    def step(self, reply: Reply) -> Step:
        return Step(float(re.findall(r"\d+", reply.content)[-1:] == [self._answer]), done=True)
