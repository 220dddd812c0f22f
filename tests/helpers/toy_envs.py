"""Envs whose rewards differ even for a model with random weights. Runs load this file through --env."""

import os
import signal
import threading
import time
import zlib
from pathlib import Path

from envs import Env, Limits, Step


class Noise(Env):
    def __init__(self, log=None):
        self.log, self.turns = log, 0

    @classmethod
    def tasks(cls, split):
        return [{"text": f"{split} {number}"} for number in range(5)]

    def reset(self, task):
        return [{"role": "user", "content": task["text"]}]

    def step(self, reply):
        if self.log:
            with open(self.log, "a") as file:
                file.write("step\n")
        self.turns += 1
        noise = zlib.crc32(reply.text.encode())
        return Step(noise % 1000 / 1000, done=self.turns > noise % 3, observation="Again.", metrics={"odd": noise % 2})


class Tied(Noise):
    def step(self, reply):
        return Step(0.2, done=True)


class PaysByTask(Noise):
    def reset(self, task):
        self.pay = int(task["text"][-1])
        return super().reset(task)

    def step(self, reply):
        return Step(self.pay, done=True)


class Uneven(Noise):
    """One task in three always has a long reply."""

    @classmethod
    def tasks(cls, split):
        return [{"text": f"{split} {number}", "number": number} for number in range(12)]

    def reset(self, task):
        self.limits = Limits(max_turns=1 + task["number"] % 2, max_turn_tokens=2 if task["number"] % 3 else None)
        return super().reset(task)


class ShortFirst(Uneven):
    """The two tasks that seed 0 draws first are short, so the first step leaves the others under way."""

    def reset(self, task):
        self.limits = Limits(max_turns=1, max_turn_tokens=2 if task["number"] in (9, 2) else None)
        return Noise.reset(self, task)


class WaitsForStep2(Uneven):
    def __init__(self, slow, metrics):
        super().__init__()
        self.slow, self.metrics = slow, Path(metrics)

    def reset(self, task):
        self.is_slow = task["number"] == self.slow
        return [{"role": "user", "content": task["text"]}]

    def step(self, reply):
        while self.is_slow and '"step": 2' not in self.metrics.read_text():
            time.sleep(0.01)
        return Step(len(reply.text) / 10, done=True)


class Ranked(Noise):
    def step(self, reply):
        return Step(done=True)

    @classmethod
    def score_group(cls, task, episodes, group):
        return [100 * group.is_evaluation + 10 * group.step + place for place in range(len(episodes))]


class HalfTied(Noise):
    def reset(self, task):
        self.tied = task["text"][-1] in "012"
        return super().reset(task)

    def step(self, reply):
        return Step(0.2, done=True) if self.tied else super().step(reply)


class LikesE(Noise):
    def step(self, reply):
        return Step(float("e" in reply.text), done=True)


class LikesEs(Noise):
    """It pays at each of its three turns."""

    def step(self, reply):
        return Step(float("e" in reply.text), observation="Again.")


class FailsAtOnce(Uneven):
    """For the tasks whose numbers are in `on`."""

    def __init__(self, on):
        super().__init__()
        self.on = on

    def reset(self, task):
        if task["number"] in self.on:
            raise ConnectionError("no sandbox")
        return super().reset(task)


class LogsLife(Uneven):
    """The file `alive` gets a line with the split when an episode opens, and another when it closes."""

    def __init__(self, alive):
        super().__init__()
        self.alive = alive

    @classmethod
    def tasks(cls, split):
        return [{**task, "split": split} for task in super().tasks(split)]

    def reset(self, task):
        self.split = task["split"]
        self.write(1)
        return super().reset(task)

    def close(self):
        self.write(-1)

    def write(self, change):
        with open(self.alive, "a") as file:
            file.write(f"{self.split} {change}\n")


class Walks(Noise):
    """Its notes name the state in which each reply was given."""

    place = 0

    def step(self, reply):
        state = (self.turns, self.place)
        step = super().step(reply)
        self.place += len(reply.text) % 2
        step.info = {"state": state}
        return step


class Raises(Noise):
    """For the tasks that end in one of `on`."""

    def __init__(self, on="01234"):
        super().__init__()
        self.on = on

    def reset(self, task):
        self.text = task["text"]
        return super().reset(task)

    def step(self, reply):
        if self.text[-1] in self.on:
            raise KeyError(f"broken on {self.text}")
        return super().step(reply)


class GoesDown(Noise):
    """In one split, once step 2 has been logged."""

    def reset(self, task):
        if task["text"].split()[0] == os.environ.get("TOY_DOWN_IN") and os.path.exists(os.environ["TOY_METRICS"]):
            with open(os.environ["TOY_METRICS"]) as file:
                if '"step": 2' in file.read():
                    raise ConnectionError("the sandbox is down")
        return super().reset(task)


class HangsOnce(Noise):
    hung = False

    def step(self, reply):
        if not HangsOnce.hung:
            HangsOnce.hung = True
            threading.Thread(target=time.sleep, args=[3600], daemon=False).start()
            time.sleep(3600)
        return super().step(reply)


class StaleWeights(Noise):
    """Lets the first sync through, and disables the rest."""

    def reset(self, task):
        from verbatim.sampling.engine import Engine

        if not hasattr(Engine, "real_load_weights"):
            Engine.real_load_weights = Engine.load_weights
            Engine.load_weights = lambda self, weights, version: version or self.real_load_weights(weights, version)
        return super().reset(task)


class Meddles(Noise):
    """On the last rank, once a step has been logged: a signal, or a crash in the trainer."""

    def step(self, reply):
        is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        if is_last_rank and "TOY_ACTION" in os.environ and os.path.getsize(os.environ["TOY_METRICS"]):
            action = os.environ.pop("TOY_ACTION", None)
            if action == "crash":
                from verbatim.training.policy import Policy

                Policy.score = lambda *args: 1 / 0
            elif action:
                os.kill(os.getpid(), getattr(signal, action))
        return super().step(reply)


class BreaksRollout(Noise):
    """On the last rank, once a step has been logged: an error in the rollout's own code."""

    def reset(self, task):
        is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        if is_last_rank and os.path.getsize(os.environ["TOY_METRICS"]):
            from chat_template import ChatTemplate

            ChatTemplate.parse = lambda *args: 1 / 0
        return super().reset(task)


def trl_reward(prompts, completions, answer, **kwargs):
    return [
        len(str(completion)) % 5 + 10 * (wanted == "18") for completion, wanted in zip(completions, answer, strict=True)
    ]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return {"score": len(solution_str) % 5 + bonus, "truth": float(ground_truth), "note": "not a number"}


class Ladder(Noise):
    """Three turns. The observations show the replies, and about one episode in three is a success."""

    def step(self, reply):
        self.turns += 1
        noise = zlib.crc32(reply.text.encode())
        done = self.turns == 3
        return Step(float(done and noise % 3 == 0), done, f"Rung {noise % 7}.", info={"at": (self.turns, noise % 7)})
