"""An engine that says what it is told to, and a short way to play episodes on it."""

from contextlib import closing
from functools import partial

import torch
from tiny import make_tokenizer

from chat_template import ChatTemplate
from envs import Env, GroupInfo, Step
from rollout import Rules, play_group
from verbatim.check import Stamp
from verbatim.data.tasks import Task
from verbatim.ranks import Ranks
from verbatim.sampling.conversation import Group, RolloutConfig
from verbatim.sampling.engine import Engine, EngineConfig, Sample
from verbatim.sampling.sampler import Sampler
from verbatim.user_error import RolloutFailed


class StandIn(Engine):
    """An engine with no model."""

    def __init__(self, folder=None, stop_strings=()):
        super().__init__(EngineConfig(folder, torch.float32, 4096, [], list(stop_strings)), Ranks())

    def _unfinished_samples(self):
        return {}


def sample_of(request, ids, finish_reason):
    stamp = Stamp.of(request.prompt_ids, ids, request.temperature, request.image_hashes)
    return Sample(list(ids), [-1.0] * len(ids), finish_reason, stamp)


class ScriptedEngine(StandIn):
    """Each episode gets `replies` in order: ids as they are, or a text with the end-of-turn token after it."""

    def __init__(self, template, replies):
        super().__init__()
        self.template, self.replies, self.batches = template, replies, []
        self.turn_numbers = {}  # By the seed of each request. `play_groups` fills it in.

    def _advance(self, requests):
        samples = {}
        for id, request in requests.items():
            ids = self.replies[min(self.turn_numbers.get(request.seed, 0), len(self.replies) - 1)]
            if isinstance(ids, str):
                ids = self.template.tokenizer.encode(ids, add_special_tokens=False) + [
                    self.template.end_of_turn["user"]
                ]
            kept = ids[: request.max_tokens]
            samples[id] = sample_of(request, kept, "stop" if kept[-1] in self.template.stop_ids else "length")
        self.batches.append(requests)
        return samples


def make_sampler(engine, template, batched=False, max_running_episodes=256, **config):
    config = RolloutConfig(**config)
    rules = Rules(template, config, GroupInfo(env_processes=config.env_processes))
    sampler = Sampler(engine, partial(play_group, rules=rules), max_running_episodes, batched)
    sample, counts = sampler.sample, {}

    def numbering(request, key):
        counts[key] = counts.get(key, -1) + 1
        vars(engine).setdefault("turn_numbers", {})[request.seed] = counts[key]
        return sample(request, key)

    sampler.sample = numbering
    return sampler


def play_groups(tasks, size, engine, template, **config):
    """A group for each task, however many of the episodes fail."""
    with closing(make_sampler(engine, template, **config)) as sampler:
        try:
            return sampler.play([Group(task, (0, 1, number), size) for number, task in enumerate(tasks)])
        except RolloutFailed as error:
            return error.episodes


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
    return play_groups([Task("test", make_env, row) for row in rows], 1, engine, template, **config), engine


def play(env, replies=("ok",), template=None, row=None, **config):
    return play_all(lambda: env, [row or {}], replies, template, **config)[0][0]
