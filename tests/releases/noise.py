"""The env of the stored run. Its rewards differ even for a model with random weights."""

import zlib

from envs import Env, Step


class Noise(Env):
    @classmethod
    def tasks(cls, split):
        return [{"text": f"{split} {number}"} for number in range(3)]

    def reset(self, task):
        return [{"role": "user", "content": task["text"]}]

    def step(self, reply):
        noise = zlib.crc32(reply.text.encode())
        return Step(noise % 1000 / 1000, done=noise % 3 == 0, observation="Again.")
