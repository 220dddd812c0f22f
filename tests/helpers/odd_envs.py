"""Envs that do odd things, none of which may cost a run anything."""

import collections
import math
import multiprocessing
import os
import tempfile
import threading
import time

from toy_envs import Noise

from envs import Env, Step, ToolEnv, Unavailable


class Wanders(Noise):
    """It moves in tasks(), and in each step into a folder that it then removes."""

    @classmethod
    def tasks(cls, split):
        os.chdir(tempfile.gettempdir())
        return super().tasks(split)

    def step(self, reply):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
        return super().step(reply)


class Huge(Noise):
    def reset(self, task):
        self.is_huge = task["text"].endswith("0")
        return super().reset(task)

    def step(self, reply):
        return Step(1e308 if self.is_huge else len(reply.text), done=True, metrics={"size": 1.5e308})


class Unprintable:
    def __str__(self):
        raise RuntimeError


class OddFields(Noise):
    tools = [collections.defaultdict(lambda: None, name="f", description="\ud800", limit=math.inf)]

    def reset(self, task):
        self.notes = ["before"]
        message = {"role": "user", "content": "Hi \ud800", "notes": self.notes, "lock": threading.Lock()}
        message |= {"call": lambda: 1, (1, 2): math.nan, "odd": Unprintable(), "long": 10**5000}
        message["itself"] = message
        return [message]

    def step(self, reply):
        self.notes[0] = "after"
        return super().step(reply)


class Terminates(Noise):
    def step(self, reply):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        child.terminate()
        child.join()
        return Step(done=True, metrics={"status": child.exitcode})


def fetch(what: str) -> str:
    if what == "down":
        raise Unavailable("the server is down")
    return {"more": "Here."}[what]


class Stalls(ToolEnv):
    tools = [fetch]

    def reset(self, task):
        return "Go."

    def score(self, reply):
        return {"right": 1 if reply.content == "Yes." else -1}


class Fined(Env):
    def reset(self, task):
        return "Go."

    def step(self, reply):
        return Step(1, observation="Go on, and on, and on.")

    def cut_short(self, stop_reason):
        return -len(stop_reason)
