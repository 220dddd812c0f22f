"""Rewards for a whole group."""

import asyncio
import math
from functools import partial

import pytest
from runs import episodes, train
from scripted import Observes, ScriptedEngine, play_groups
from tiny import make_tokenizer

from chat_template import ChatTemplate
from envs import Step
from envs.reward_function import reward_function_env
from verbatim.data.tasks import Task


def play_group(score_group, failing=None, **config):
    """A group of three. Each earns 1 by itself, but the one that is made as number `failing` fails."""
    numbers = iter(range(3))

    class Scored(Observes):
        def reset(self, task):
            return 1 / 0 if next(numbers) == failing else "Hi"

    Scored.score_group = classmethod(score_group)
    template = ChatTemplate(make_tokenizer())
    task = Task("test", partial(Scored), {}, {"bonus": 10, "other": 0})
    return play_groups([task], 3, ScriptedEngine(template, ["ok"]), template, max_running_episodes=1, **config)


def test_a_group_is_scored_once_without_its_failed_episodes():
    seen = []

    async def score_group(cls, task, episodes, bonus, group):
        seen.append(
            [(episode.reward, replies[0].text) for episode, replies in zip(episodes, group.replies, strict=True)]
        )
        episodes[0].turns[0].reward = 99
        episodes[0].messages.clear()
        return [bonus, Step(-1, metrics={"rank": 2})]

    first, failed, last = play_group(score_group, failing=1)
    assert seen == [[(1, "ok"), (1, "ok")]]
    assert (first.reward, failed.usable, last.reward, last.metrics) == (11, False, 0, {"rank": 2})
    assert first.messages == last.messages


@pytest.mark.parametrize(
    ("score_group", "usable", "cause"),
    [
        (lambda cls, task, episodes: 1 / 0, [False] * 3, "ZeroDivisionError"),
        (lambda cls, task, episodes: [1, 2], [False] * 3, "a reward for each of 3 episodes"),
        (lambda cls, task, episodes: asyncio.sleep(3600), [False] * 3, "--env-timeout"),
        (lambda cls, task, episodes: [math.nan, 1, 1], [False, True, True], "score_group() gave the reward nan"),
        (lambda cls, task, episodes: [KeyError("odd"), 1, 1], [False, True, True], "odd"),
    ],
)
def test_episodes_whose_group_reward_failed_are_never_scored(score_group, usable, cause):
    played = play_group(score_group, env_timeout=1)
    assert [episode.usable for episode in played] == usable and cause in played[0].error


def test_groups_are_scored_in_training_and_in_evaluation(tiny_model, tmp_path):
    train(tiny_model(), tmp_path, "--eval-every", 2, "--eval-samples", 2, "--eval-tasks", 1, env="Ranked")
    assert [episode.reward for episode in episodes(tmp_path, 2)] == [10, 11, 12, 13] * 2
    assert [episode.reward for episode in episodes(tmp_path, 2, "eval")] == [120, 121]


def test_a_task_that_a_program_builds_keeps_its_options():
    def scaled(completions, scale=1, **columns):
        return [float(scale)] * len(completions)

    env_class, template = reward_function_env(scaled), ChatTemplate(make_tokenizer())
    tasks = [Task("test", partial(env_class, scale=scale), {"prompt": "Hi"}) for scale in (2, 3)]
    assert [e.reward for e in play_groups(tasks, 1, ScriptedEngine(template, ["ok"]), template)] == [2, 3]
