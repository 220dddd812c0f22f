"""A scripted engine for agents, and short ways to play one on it."""

import time
from functools import partial

from scripted import StandIn, play_groups, sample_of
from tiny import make_tokenizer
from toy_agents import client_for, user

from chat_template import ChatTemplate
from envs import AgentEnv
from verbatim.data.tasks import Task

TEMPLATE = ChatTemplate(make_tokenizer(), "qwen3_with_thinking")
CALL = '<think>\nHmm.\n</think>\n\n<tool_call>\n{"name": "stock", "arguments": {"item": "pears"}}\n</tool_call>'


class Answering(StandIn):
    """It answers each prompt's text with `reply(text)`, after `seconds`, and keeps the requests that it got."""

    def __init__(self, reply=lambda prompt: "ok", seconds=0.0, template=TEMPLATE):
        super().__init__()
        self.reply, self.seconds, self.template = reply, seconds, template
        self.requests, self.due, self.most_at_once = [], {}, 0

    def _advance(self, requests):
        self.requests += requests.values()
        self.due |= dict.fromkeys(requests, time.monotonic() + self.seconds)
        self.most_at_once = max(self.most_at_once, len(self.running))
        time.sleep(0.001)
        samples = {}
        for id, request in self.running.items():
            if self.due[id] <= time.monotonic():
                text = self.reply(self.template.codec.decode(request.prompt_ids))
                ids = [*self.template.codec.encode(text), self.template.end_of_turn["user"]]
                kept = ids[: request.max_tokens]
                samples[id] = sample_of(request, kept, "stop" if kept == ids else "length")
        return samples


class Runs(AgentEnv):
    def __init__(self, agent, **options):
        self.agent, self.options = agent, options

    def run(self, task, endpoint):
        return self.agent(client_for(endpoint, **self.options))


def play_agents(make_env, engine=None, rows=({"text": "Hi"},), size=1, **config):
    engine = engine or Answering()
    return play_groups([Task("test", make_env, row) for row in rows], size, engine, engine.template, **config)


def run(agent, engine=None, options=None, may_fail=False, **config):
    """The agent's assertions fail its episode, and so the test."""
    (episode,) = play_agents(partial(Runs, agent, **options or {}), engine, **config)
    assert may_fail or not episode.error, episode.error
    return episode


def chat(client, text="Hi", **options):
    return client.chat.completions.create(model="any", **{"messages": [user(text)]} | options)
