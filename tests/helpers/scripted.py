"""An engine that says what it is told to, and a short way to play episodes on it."""

from types import SimpleNamespace

from tiny import make_tokenizer

from chat_template import ChatTemplate
from envs import Env, Step
from rollout import Job, RolloutConfig, collect
from verbatim.data.tasks import Task
from verbatim.sampling.engine import Engine


class ScriptedEngine(Engine):
    """Each episode gets `replies` in order: ids as they are, or a text with the end-of-turn token after it."""

    def __init__(self, template, replies):
        super().__init__(SimpleNamespace(from_leader=lambda value: value))
        self.template, self.replies, self.batches = template, replies, []

    def _advance(self, requests):
        samples = {}
        for id, request in requests.items():
            number = sum(id in batch for batch in self.batches)
            ids = self.replies[min(number, len(self.replies) - 1)]
            if isinstance(ids, str):
                ids = self.template.tokenizer.encode(ids, add_special_tokens=False) + [
                    self.template.end_of_turn["user"]
                ]
            kept = ids[: request.max_tokens]
            samples[id] = (kept, [-1.0] * len(kept), "stop" if kept[-1] in self.template.stop_ids else "length")
        self.batches.append(requests)
        return samples


class Observes(Env):
    """Pays 1 a turn, and ends when it runs out of observations."""

    def __init__(self, *observations, opening="Hi", tools=()):
        self.observations, self.opening, self.tools = list(observations), opening, tools

    def reset(self, task):
        return [{"role": "user", "content": self.opening}] if isinstance(self.opening, str) else self.opening

    def step(self, reply):
        return Step(1.0, observation=self.observations.pop(0)) if self.observations else Step(1.0, done=True)


def play_all(make_env, rows, replies=("ok",), template=None, **config):
    template = template or ChatTemplate(make_tokenizer())
    engine = ScriptedEngine(template, replies)
    jobs = [Job(Task("test", make_env, row), group, (0, 1, group, 0)) for group, row in enumerate(rows)]
    return collect(jobs, engine, template, RolloutConfig(**config)), engine


def play(env, replies=("ok",), template=None, row=None, **config):
    return play_all(lambda: env, [row or {}], replies, template, **config)[0][0]
