"""The env loop on a scripted engine. Order is shown with events, never with clocks."""

import asyncio
import math
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scripted import Observes, ScriptedEngine, make_sampler, play, play_all
from tiny import make_tokenizer

import rollout
from chat_template import ChatTemplate
from envs import Env, Limits, Step
from episode import Episode, Request
from verbatim.data.tasks import Task
from verbatim.run.metrics import summarise, summarise_evaluation
from verbatim.sampling.conversation import Group
from verbatim.user_error import Interrupted

PATIENCE = 20  # seconds; reached only if a test is about to fail


class Does(Env):
    """Runs the task's "step" function, and notes each close."""

    closed = []

    def reset(self, task):
        self.task, self.turn = task, 0
        return [{"role": "user", "content": "Hi"}]

    def step(self, reply):
        self.turn += 1
        return self.task["step"](self.turn)

    def close(self):
        self.closed.append(self.task.get("name"))


@pytest.fixture(autouse=True)
def no_closes_yet():
    Does.closed.clear()


def test_rewards_are_kept_by_turn_and_the_episode_round_trips():
    episode = play(Does(), row={"step": lambda turn: Step(turn / 4, turn == 3, "More", {"turn": turn, "note": "text"})})
    assert [turn.reward for turn in episode.turns] == [0.25, 0.5, 0.75]
    assert (episode.reward, episode.stop_reason, episode.metrics) == (1.5, "done", {"turn": 3})
    assert [message["content"] for message in episode.messages] == ["Hi", "ok", "More", "ok", "More", "ok"]
    assert Episode.from_json(episode.to_json()) == episode


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_env_does_not_stall_the_others(is_async):
    others_done = threading.Barrier(2)

    def slow(turn):
        others_done.wait(PATIENCE)
        return Step(1.0, done=True)

    def quick(turn):
        if turn == 4:
            others_done.wait(PATIENCE)
        return Step(1.0, done=turn == 4)

    rows = [{"step": (lambda turn: asyncio.to_thread(slow, turn)) if is_async else slow}, {"step": quick}]
    assert [episode.reward for episode in play_all(Does, rows)[0]] == [1, 4]


def test_hundreds_of_sync_envs_can_wait_at_once():
    everyone = threading.Barrier(200)
    episodes, _ = play_all(Does, [{"step": lambda turn: Step(everyone.wait(PATIENCE), done=True)}] * 200)
    assert sorted(episode.reward for episode in episodes) == list(range(200))


def test_batched_adds_a_barrier_and_changes_nothing_else():
    rows = [{"step": lambda turn, last=last: Step(1.0, done=turn == last)} for last in (3, 1, 9, 2)]
    batched, engine = play_all(Does, rows, batched=True)
    assert [len(batch) for batch in engine.batches] == [4, 3, 2, 1]
    assert [episode.stop_reason for episode in batched] == ["done", "done", "max_turns", "done"]
    assert batched == play_all(Does, rows)[0]
    assert len({request.seed for batch in engine.batches for request in batch.values()}) == 10


def test_an_env_stays_on_one_thread():
    threads = set()
    play(Does(), row={"step": lambda turn: Step(metrics=threads.add(threading.get_ident()))})
    assert len(threads) == 1 and threading.get_ident() not in threads


@pytest.mark.parametrize("room", [0, 1])
def test_an_observation_that_leaves_no_room_ends_only_that_episode(room):
    second_prompt = len(play(Observes("Again")).turns[1].prompt_ids)
    episode = play(Observes("Again", "More"), max_context_tokens=second_prompt + room)
    assert (episode.stop_reason, episode.reward, episode.usable) == ("context", 1 + room, True)
    assert [len(turn.sampled_ids) for turn in episode.turns] == [3, 1][: 1 + room]


def test_a_prompt_over_the_limit_is_skipped_and_counted():
    episodes = [play(Observes(opening=text), max_context_tokens=50) for text in ("Hi", "x" * 50)]
    assert (episodes[1].turns, episodes[1].messages[0]["content"]) == ([], "x" * 50)
    assert [summarise(episodes)[name] for name in ("episode/skipped", "episode/failed", "reward/mean")] == [1, 0, 1]


def interrupts():
    raise KeyboardInterrupt


async def exits():
    raise SystemExit(1)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda turn: 1 / 0, "ZeroDivisionError"),
        (lambda turn: exit(1), "SystemExit"),
        (lambda turn: exits(), "SystemExit"),
        (lambda turn: next(iter(())), "StopIteration"),
        (lambda turn: interrupts(), "KeyboardInterrupt"),
        (lambda turn: Step(1j), "reward 1j"),
        (lambda turn: Step(10**400), "too large"),
        (lambda turn: Step(metrics=[1]), "must be a dict"),
        (lambda turn: Step(done=np.ones(2)), "cannot be read"),
        (lambda turn: Step(observation=[{"role": "user", "content": "", "tool_calls": 7}]), "cannot be read"),
        (lambda turn: Step(observation=[{"role": "critic", "content": ""}, 7]), "a message must be a dict"),
        (lambda turn: None, "must return a Step, not None"),
        (lambda turn: Step(None), "reward None"),
        (lambda turn: Step(math.nan), "reward nan"),
        (lambda turn: Step(math.inf), "reward inf"),
        (lambda turn: Step("1"), "reward '1'"),
        (lambda turn: Step(observation=7), "a string or a list of messages"),
        (lambda turn: Step(observation="x" * 2_000_001), "The limit is 2,000,000"),
    ],
)
def test_a_failing_episode_is_counted_closed_and_never_scored(step, cause):
    rows = [{"name": "bad", "step": step}, {"name": "good", "step": lambda turn: Step(np.float32(1), done=True)}]
    (bad, good), _ = play_all(Does, rows)
    assert (bad.stop_reason, bad.usable, good.usable) == ("error", False, True)
    assert cause in bad.error and sorted(Does.closed) == ["bad", "good"]
    assert [summarise([bad, good])[name] for name in ("reward/mean", "episode/failed")] == [1, 1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hung_env_times_out_and_is_still_closed(is_async):
    release = threading.Event()
    step = (lambda turn: asyncio.sleep(3600)) if is_async else (lambda turn: release.wait())
    episode = play(Does(), row={"name": "hung", "step": step}, env_timeout=0.5)
    release.set()
    assert (episode.stop_reason, episode.usable, Does.closed) == ("timeout", False, ["hung"])


def test_an_abandoned_rollout_closes_its_envs():
    template = ChatTemplate(make_tokenizer())
    engine = ScriptedEngine(template, ["ok"])

    def signals(turn):
        engine.ranks.signal = 15
        threading.Event().wait(PATIENCE)

    with closing(make_sampler(engine, template)) as sampler, pytest.raises(Interrupted):
        sampler.play([Group(Task("test", Does, {"name": "a", "step": signals}), (), 1)])
    assert Does.closed == ["a"]


@pytest.mark.parametrize("error", [NameError, KeyboardInterrupt])
def test_an_error_in_our_own_code_is_not_an_envs_failure(error, monkeypatch):
    def broken(*arguments):
        raise error

    monkeypatch.setattr(ChatTemplate, "parse", broken)
    with pytest.raises(error):
        play(Does(), row={"name": "a"})
    assert Does.closed == ["a"]


def test_tools_that_cannot_be_read_are_an_envs_failure():
    def tool(argument: "Missing"):  # noqa: F821
        pass

    assert "NameError" in play(Observes(tools=[tool])).error
    assert "not JSON serializable" in play(Observes(tools=[{"name": "a", "parameters": {1}}])).error


def test_a_sampler_gives_whole_groups_and_takes_more_while_others_run():
    template, release = ChatTemplate(make_tokenizer()), threading.Event()
    quick = Task("test", Does, {"step": lambda turn: Step(1.0, done=True)})
    slow = Task("test", Does, {"step": lambda turn: Step(2.0 * release.wait(PATIENCE), done=True)})
    with closing(make_sampler(ScriptedEngine(template, ["ok"]), template)) as sampler:

        def next_group():
            return [episode.reward for episode in sampler.take(1, max_staleness=1)]

        sampler.start([Group(slow, (0,), 2), Group(quick, (1,), 1)])
        assert next_group() == [1]
        sampler.start([Group(quick, (2,), 3)])
        assert next_group() == [1, 1, 1]
        release.set()
        assert next_group() == [2, 2]
        assert sampler.in_flight == []


def test_an_episode_can_wait_for_several_requests_at_once(monkeypatch):
    async def fans_out(episode, task, key, env, sampler, rules):
        requests = [Request([key[-2], branch], 5, seed=0) for branch in range(3)]
        episode.turns += await asyncio.gather(*(sampler.sample(request, key) for request in requests))

    monkeypatch.setattr(rollout, "play", fans_out)
    episodes, engine = play_all(Does, [{}, {}], batched=True)
    assert [len(batch) for batch in engine.batches] == [6]
    assert [turn.prompt_ids for turn in episodes[1].turns] == [[1, 0], [1, 1], [1, 2]]


def test_a_rollout_can_be_played_inside_a_notebooks_event_loop():
    async def cell():
        return play(Observes("Again")).reward

    assert asyncio.run(cell()) == 2


def test_an_env_cannot_change_the_task_of_its_group():
    class Pops(Observes):
        def reset(self, task):
            return task["words"].pop()

    episodes, _ = play_all(Pops, [{"words": ["one"]}] * 3)
    assert [episode.messages[0]["content"] for episode in episodes] == ["one"] * 3


def test_evaluation_gives_a_standard_error_pass_at_k_and_results_by_env():
    base = play(Observes())
    rewards = {(0, "a"): [1, 0, 0, 0], (1, "a"): [1, 1, 1, 0], (2, "b"): [0.5, 0.5, 0.5, 0.5]}
    episodes = [
        replace(base, group=group, env=env, turns=[replace(base.turns[0], reward=reward)])
        for (group, env), own in rewards.items()
        for reward in own
    ]
    found = summarise_evaluation(episodes, samples=4, pass_reward=1)
    expected = {"reward": 0.5, "reward_stderr": 0.25 / math.sqrt(3), "pass@1": 1 / 3, "pass@2": 0.5, "pass@4": 2 / 3}
    expected |= {"env/a/pass@2": 0.75, "env/b/reward": 0.5, "env/b/pass@4": 0}
    assert {name: found[f"eval/{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("limits", "lengths", "stop_reason"),
    [
        (Limits(max_turns=2, max_turn_tokens=1), [1, 1], "max_turns"),
        (Limits(max_turns=9, max_turn_tokens=9), [2, 2, 2], "max_turns"),
        (Limits(max_context_tokens=5), [], "context"),
        ({"an env's own": "attribute"}, [2, 2, 2], "max_turns"),
        (Limits(max_turns=0), [], "error"),
    ],
)
def test_an_env_can_lower_its_limits_and_cannot_raise_them(limits, lengths, stop_reason):
    env = Observes(*["More"] * 9)
    env.limits = limits
    episode = play(env, max_turns=3, max_turn_tokens=2)
    assert ([len(turn.sampled_ids) for turn in episode.turns], episode.stop_reason) == (lengths, stop_reason)
