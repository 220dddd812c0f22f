"""Envs with roles and with hints. Runs load this file through --env."""

import zlib

from toy_envs import Noise

from envs import Step


def noise(text):
    return zlib.crc32(text.encode())


class Duel(Noise):
    """Two players take turns, with an untrained referee between them. It is zero-sum, and ends after any move."""

    ORDER = ("first", "referee", "second", "first", "second")

    def reset(self, task):
        self.text = task["text"]
        return self.context()

    def context(self):
        return [{"role": "user", "content": f"{self.text}: {self.ORDER[self.turns]} at {self.turns}"}]

    def step(self, reply):
        role = self.ORDER[self.turns]
        self.turns += 1
        won = noise(reply.text) % 1000 / 1000
        if self.turns == len(self.ORDER) or noise(reply.text) % 5 == 0:
            return Step(role=role, trained=role != "referee", done=True, role_rewards={"first": won, "second": -won})
        return Step(role=role, trained=role != "referee", context=self.context())


class Coached(Noise):
    """Every attempt fails. A group's first episode gets no hint, and its second one that is too long."""

    def step(self, reply):
        self.turns += 1
        return Step(done=self.turns == 2, observation="Again.")

    @classmethod
    def hint(cls, task, episodes):
        return [None, "word " * 2000] + [f"Hint {number} for {task['text']}" for number in range(2, len(episodes))]
