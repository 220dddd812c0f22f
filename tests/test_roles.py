"""One policy in several roles: who is paid, who is compared with whom, and the gradient against plain passes."""

import json
import pickle
from statistics import fmean
from types import SimpleNamespace

import pytest
import runs
import torch
from scripted import play
from tiny import ROOT, make_tokenizer, plain_logprobs
from transformers import AutoModelForCausalLM

import advantages
import train_grpo
import train_sft
from chat_template import ChatTemplate
from envs import AgentEnv, Env, Step
from episode import Episode, Turn
from update import Objective
from verbatim.data.supervised import load_conversations
from verbatim.run.metrics import is_tied, summarise
from verbatim.user_error import UserError
from verbatim.workers.calls import add_late_reward

DUEL = ["--env", f"{ROOT}/tests/helpers/role_envs.py:Duel", "--max-turns", 5]


class Plays(Env):
    def __init__(self, *steps):
        self.steps = list(steps)

    def reset(self, task):
        return "Go."

    def step(self, reply):
        step = self.steps.pop(0)
        step.done, step.observation = not self.steps, "Next."
        return step


def played(*steps, group=0):
    episode = play(Plays(*steps), [f"reply {number}" for number in range(9)], max_turns=9)
    episode.group = group
    return episode


def game(won, group=0):
    """The first player moves twice, and the game ends on the second's move."""
    moves = [Step(role="a"), Step(role="b"), Step(role="a"), Step(role="b", role_rewards={"a": won, "b": -won})]
    return played(*moves, group=group)


def test_a_reward_reaches_the_last_turn_of_the_role_that_earned_it():
    episode = game(2)
    for read in (episode, pickle.loads(pickle.dumps(episode)), Episode.from_json(episode.to_json())):
        assert [(turn.role, turn.reward) for turn in read.turns] == [("a", 0), ("b", 0), ("a", 2), ("b", -2)]
    assert "        b: reply 1" in episode.transcript()


def test_a_zero_sum_group_is_tied_only_if_each_role_is():
    assert not is_tied([game(1), game(-1)]) and is_tied([game(1), game(1)])
    metrics = summarise([game(1), game(3)])
    assert (metrics["role/a/reward"], metrics["role/b/reward"], metrics["reward/tied_groups"]) == (2, -2, 0)


def test_a_role_that_never_moved_is_logged_and_one_that_moves_later_keeps_what_it_earned():
    absent = played(Step(role="a", role_rewards={"a": -1, "b": 1}))
    assert summarise([absent])["role/b/reward"] == 1 and [part.reward for part in absent.by_role()] == [-1]
    assert Episode.from_json(absent.to_json()).role_rewards == {"a": -1, "b": 1}
    later = played(Step(role="a", role_rewards={"b": -1}), Step(3, role="b"))
    assert [turn.reward for turn in later.turns] == [0, 2]


def test_an_untrained_turn_is_in_no_average_and_takes_no_late_reward():
    episode = played(Step(1, role="helper"), Step(5, role="user", trained=False))
    add_late_reward(episode, 2, "score_group")
    metrics = summarise([episode])
    assert (metrics["reward/mean"], metrics["episode/turns"], metrics["role/user/reward"]) == (3, 1, 5)
    assert metrics["episode/sampled_tokens"] == metrics["tokens/sampled"] / 2
    assert played(Step(), Step(1, trained=False)).reward == 1  # With no roles, the reward is still the policy's.
    assert summarise([played(Step(trained=False))])["episode/skipped"] == 1


def test_one_reward_cannot_be_set_for_several_roles():
    with pytest.raises(UserError, match="a reward for each"):
        game(1).reward = 0


@pytest.mark.parametrize("bad", [dict(role=1), dict(role_rewards=[1]), dict(role_rewards={"a": float("nan")})], ids=str)
def test_a_bad_role_or_reward_fails_the_episode(bad):
    assert played(Step(**bad)).stop_reason == "error"


@pytest.mark.parametrize("name", sorted(advantages.ESTIMATORS.keys() - {"maxrl", "none"}))
def test_each_estimator_sees_a_role_as_it_would_see_an_episode_of_its_own(name, monkeypatch):
    def advantages_of(episodes):
        found = []
        monkeypatch.setattr("update.update_policy", lambda policy, batch, _, values, *rest: found.append(values) or {})
        monkeypatch.setattr(
            "update.update_critic", lambda critic, batch, _, values, returns, *rest: found.append(returns) or {}
        )
        critic = SimpleNamespace(score=lambda turns, size: SimpleNamespace(outputs=torch.linspace(0, 1, size)))
        gamma = [] if name in advantages.IGNORE_GAMMA else ["--gamma", "0.9"]
        args = train_grpo.parse(["--env", "any", "--advantage", name, *gamma])
        train_grpo.learn(args, 1, episodes, Objective(), None, critic if name == "gae" else None, None)
        return found

    games = [game(1), game(-2), game(0.5, group=1), played(Step(4, role="a"), Step(role="c", trained=False), group=1)]
    apart = []
    for episode in games:
        for number, role in enumerate("ab"):
            turns = [
                Turn.of(t.prompt_ids, t.sampled_ids, t.logprobs, reward=t.reward)
                for t in episode.turns
                if t.role == role
            ]
            apart += [Episode(2 * episode.group + number, turns=turns)] if turns else []
    torch.testing.assert_close(advantages_of(games), advantages_of(apart), atol=0, rtol=0)


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_gradient_with_roles_equals_plain_passes(rank_count, tiny_model, tmp_path):
    options = [*DUEL, "--steps", 1, "--max-grad-norm", 0, "--advantage", "dr_grpo"]
    runs.train_on(rank_count, runs.flags(tiny_model(), tmp_path, *options, env=None))
    episodes = runs.episodes(tmp_path, 1)
    assert len({len(episode.turns) for episode in episodes}) > 2

    def earned(episode, role):
        return sum(turn.reward for turn in episode.turns if turn.role == role)

    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    terms = []
    for episode in episodes:
        for turn in episode.turns:
            peers = [one for one in episodes if one.group == episode.group and turn.role in [t.role for t in one.turns]]
            advantage = earned(episode, turn.role) - fmean(earned(one, turn.role) for one in peers)
            terms += [-advantage * plain_logprobs(plain, turn)] if turn.role != "referee" else []
    torch.cat(terms).mean().backward()
    runs.assert_first_gradient(tmp_path, plain)


@pytest.mark.slow
def test_roles_train_with_a_critic_and_partial_rollouts(tiny_model, tmp_path):
    rows = runs.train(tiny_model(), tmp_path, *DUEL, "--algo", "ppo", "--max-staleness", 1, "--steps", 3, env=None)
    assert all(row["critic/grad_norm"] > 0 and row["role/first/reward"] > 0 for row in rows)


@pytest.mark.slow
def test_an_agent_names_the_role_of_each_call_and_pays_each_role():
    from agent_calls import play_agents
    from toy_agents import client_for, user

    class Debate(AgentEnv):
        def run(self, task, endpoint):
            models = [
                endpoint.model_for("pro @1"),
                endpoint.model_for("judge", trained=False),
                endpoint.model_for("con"),
            ]
            for model in models:
                client_for(endpoint).chat.completions.create(model=model, messages=[user("Speak.")])
            return {"pro @1": 1, "con": -1, "absent": 2}

    (episode,) = play_agents(Debate)
    assert [(t.role, t.trained, t.reward) for t in episode.turns] == [
        ("pro @1", True, 1),
        ("judge", False, 0),
        ("con", True, -1),
    ]
    assert episode.absent_rewards == {"absent": 2}


def test_sft_on_a_log_takes_only_the_trained_roles_that_earned_enough(tmp_path):
    episode = played(
        Step(role="a"), Step(9, role="user", trained=False), Step(role="b", role_rewards={"a": 1, "b": -1})
    )
    file = runs.write_jsonl(tmp_path / "log.jsonl", [json.loads(episode.to_json())])
    template = ChatTemplate(make_tokenizer())
    for min_reward, expected in [(None, "02"), (1, "0")]:
        args = train_sft.parse(
            ["--data", str(file), "--eval-every", "0", *(["--min-reward", "1"] if min_reward else [])]
        )
        (learned,) = load_conversations(args, template, 999)[0]
        assert [template.codec.decode(turn.sampled_ids[:-1]) for turn in learned.turns] == [
            f"reply {n}" for n in expected
        ]
