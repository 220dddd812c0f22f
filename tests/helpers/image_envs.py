"""Envs that show images to a model with random weights. Runs load this file through --env."""

import zlib

from vision_models import noise, showing

from envs import Env, Step


class Looks(Env):
    """All tasks have the same text. Task 0 has no image, and the others get one at each turn."""

    @classmethod
    def tasks(cls, split):
        return [{"number": number} for number in range(3)]

    def reset(self, task):
        self.number = task["number"]
        self.turns = 0
        return [self.look("What is it?")]

    def look(self, text):
        return showing(noise(10 * self.number + self.turns), text) if self.number else showing(text)

    def step(self, reply):
        self.turns += 1
        reward = zlib.crc32(reply.text.encode()) % 1000 / 1000
        return Step(reward, done=self.turns == 2, observation=[self.look("And this?")])
