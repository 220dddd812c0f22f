"""Envs that misbehave as their task says. Worker processes import this file, so it imports nothing heavy."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from envs import Env, Step, ToolEnv

HELLO = [{"role": "user", "content": "Hi"}]


def backtrack(folder):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(folder, "pids.part").write_text(f"{os.getpid()} {child.pid}")
    Path(folder, "pids.part").rename(Path(folder, "pids"))
    re.match("(a+)+$", "a" * 64 + "b")


class Pooled(Env):
    own_process = True

    def __init__(self, folder=None):
        self.folder = folder

    def reset(self, task):
        self.task = task
        self.turns = 0
        return HELLO

    def step(self, reply):
        self.turns += 1
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # It raises on any thread but the main one.
        print("a print is no answer")
        time.sleep(self.task.get("sleep", 0))
        match self.task.get("do"):
            case "backtrack":
                backtrack(self.folder)
            case "raise":
                return 1 / 0
            case "crash":
                os._exit(7)
        metrics = {"pid": os.getpid(), "torch": "torch" in sys.modules, "lock": threading.Lock()}
        return Step(self.turns, self.turns == self.task.get("turns", 1), "More", metrics)


class HangsInStepTwo(Pooled):
    @classmethod
    def tasks(cls, split):
        return [{}]

    def step(self, reply):
        log = Path(self.folder, "run", "metrics.jsonl")
        if log.exists() and log.read_text():
            backtrack(self.folder)
        return super().step(reply)


class OneTask(Env):
    async def reset(self, task):
        self.row = task
        self.task = asyncio.current_task()
        self.group = await asyncio.TaskGroup().__aenter__()
        return HELLO

    async def step(self, reply):
        await asyncio.sleep(self.row.get("sleep", 0))
        return Step(float(asyncio.current_task() is self.task), done=True)

    async def close(self):
        await self.group.__aexit__(None, None, None)
        Path(self.row["file"]).write_text(str(asyncio.current_task() is self.task))


def on_main_thread() -> bool:
    """Whether signal.alarm would work here."""
    return threading.current_thread() is threading.main_thread()


class Tools(ToolEnv):
    tools = [on_main_thread]

    def __init__(self, pay):
        self.pay = pay

    def reset(self, task):
        return HELLO

    def score(self, reply):
        return self.pay


class Exits(Env):
    def reset(self, task):
        self.is_async = task["is_async"]
        return HELLO

    def step(self, reply):
        return Step(1.0, done=True)

    def close(self):
        return self.exit_later() if self.is_async else sys.exit(0)

    async def exit_later(self):
        sys.exit(0)
