"""An engine that works in the background is called again before our own work has run long."""

import time
from contextlib import closing

import pytest
from scripted import Observes, ScriptedEngine, make_sampler, play_groups
from tiny import make_tokenizer

from chat_template import ChatTemplate
from verbatim.data.tasks import Task
from verbatim.sampling import pacing
from verbatim.sampling.conversation import Group


@pytest.mark.parametrize("batched", [False, True])
def test_with_no_time_to_spare_one_prompt_is_made_between_two_steps(batched, monkeypatch):
    monkeypatch.setattr(pacing, "_SHARE_OF_STEP", 0)
    template = ChatTemplate(make_tokenizer())
    tasks = [Task("test", lambda: Observes("On.", "And on."), {})]
    expected = play_groups(tasks, 12, ScriptedEngine(template, ["ok"]), template)
    engine = ScriptedEngine(template, ["ok"])
    engine.works_ahead = True
    episodes = play_groups(tasks, 12, engine, template, batched=batched)
    assert [episode.turns for episode in episodes] == [episode.turns for episode in expected]
    assert {len(requests) for requests in engine.batches} == ({12} if batched else {1})


@pytest.mark.parametrize("cause", ["envs", "ours"])
def test_the_engines_wait_is_put_down_to_its_cause(cause, monkeypatch):
    """The clocks are made up: a sleeping env moves only the wall's, and our own work the thread's too."""
    clocks = {"perf_counter": 0.0, "thread_time": 0.0}
    for name in clocks:
        monkeypatch.setattr(time, name, lambda name=name: clocks[name])

    class Slow(Observes):
        def step(self, reply):
            clocks.update({name: now + 5 for name, now in clocks.items() if cause == "ours" or name == "perf_counter"})
            return super().step(reply)

    template = ChatTemplate(make_tokenizer())
    with closing(make_sampler(ScriptedEngine(template, ["ok"]), template)) as sampler:
        sampler.play([Group(Task("test", lambda: Slow("On."), {}), (0,), 1)])
    assert sampler.pacer.idle_seconds == {"envs": 0, "ours": 0} | {cause: 10}
