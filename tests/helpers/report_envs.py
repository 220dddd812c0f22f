"""An env with tasks of each kind that the report tells apart. Runs load this file through --env."""

import itertools
import zlib

from envs import Env, Step

SYSTEM = "You answer questions. " * 12
HOSTILE = '</script><img src=x onerror="document.title=1"><!-- @SCRIPT@ &amp;'
_FLAKY_TRIES = itertools.count()


def stock(item: str) -> int:
    """Count an item."""


class Quiz(Env):
    """All tasks share a long system prompt. A training task fails 3 times in 4, and 2 of 5 held-out ones fail."""

    tools = (stock,)

    @classmethod
    def tasks(cls, split):
        failing = ["Flaky?"] if split == "train" else ["Broken?", "Down?"]
        openings = [
            [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
            for question in ("Always?", "Never?", HOSTILE, *failing)
        ]
        return [{"prompt": opening} for opening in openings]

    def reset(self, task):
        self.question = task["prompt"][-1]["content"]
        return task["prompt"]

    def step(self, reply):
        if self.question in ("Broken?", "Down?") or (self.question == "Flaky?" and next(_FLAKY_TRIES) % 4):
            raise ConnectionError("the sandbox is down")
        by_chance = zlib.crc32(reply.text.encode()) % 3
        return Step({"Never?": 0, HOSTILE: by_chance}.get(self.question, 1), done=True)


class Endless(Env):
    @classmethod
    def tasks(cls, split):
        return [{"text": "Go."}]

    def reset(self, task):
        return task["text"]

    def step(self, reply):
        return Step(observation="Again.")
