"""The env of the stored run: two players take turns, with an untrained referee between them."""

import zlib

from envs import Env, Step

ROLES = ("first", "referee", "second")
LONG_GAME = "Game 10"  # It starts in the first step, and is still in flight after the second.


class Duel(Env):
    def reset(self, task):
        self.prompt = task["prompt"]
        self.last_move = 12 if self.prompt == LONG_GAME else 3
        self.moves = 0
        return self.context()

    def role(self):
        return ROLES[self.moves % len(ROLES)]

    def context(self):
        return [{"role": "user", "content": f"{self.prompt}: {self.role()}"}]

    def step(self, reply):
        role = self.role()
        self.moves += 1
        if self.moves < self.last_move:
            return Step(role=role, trained=role != "referee", context=self.context())
        won = zlib.crc32(reply.text.encode()) % 1000 / 1000
        return Step(role=role, done=True, role_rewards={"first": won, "second": -won})
