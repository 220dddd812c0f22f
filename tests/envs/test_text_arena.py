"""--env textarena, on the real package."""

import random
import threading
from functools import partial

import pytest
import runs
from scripted import play_all

import envs
import rollout

pytestmark = pytest.mark.slow
pytest.importorskip("textarena")


def play(game, rows, replies, **options):
    return play_all(partial(envs.load("textarena"), game=game, **options), rows, replies, max_turns=30)[0]


def test_a_deal_depends_on_its_task_alone_and_a_card_on_its_player():
    stop = threading.Event()
    threading.Thread(target=lambda: [random.random() for _ in iter(partial(stop.wait, 1e-4), True)]).start()
    try:
        episodes = play("KuhnPoker-v0", [{"seed": seed} for seed in (1, 1, 1, 1, 2, 3)], ["<think>mine</think>[check]"])
    finally:
        stop.set()
    transcripts = [episode.transcript() for episode in episodes]
    assert len(set(transcripts[:4])) == 1 < len(set(transcripts))
    first = episodes[0]
    assert first.stop_reason == "done" and sorted(first.role_rewards.values()) == [-1, 1]
    for turn, context in zip(first.turns, first.contexts, strict=True):
        (shown,) = first.messages[context.start : context.reply]
        assert f"You are Player {turn.role[-1]}" in shown["content"] and "mine" not in shown["content"]
    cards = [
        {line for line in first.messages[c.start]["content"].splitlines() if "Your card" in line}
        for c in first.contexts
    ]
    assert cards[0].isdisjoint(cards[1])


def test_evaluation_is_against_an_opponent_that_makes_legal_moves():
    tasks = envs.load("textarena").tasks("eval")[:2]
    for seat, episode in enumerate(play("TicTacToe-v0", tasks, ["[4]", "[0]", "no move"])):
        assert episode.role_rewards == {f"player_{seat}": -1} and episode.metrics == {"invalid_move": 1}
        assert "placed their symbol" in episode.transcript()


def test_an_opponent_may_be_a_function(tmp_path):
    (tmp_path / "rival.py").write_text("def move(observation):\n    return '[8]'\n")
    (episode,) = play("TicTacToe-v0", [{"seed": 0, "seat": 0}], ["[0]", "[1]"], opponent=f"{tmp_path}/rival.py:move")
    assert (len(episode.turns), episode.reward) == (2, 1)


def test_a_game_for_one_has_no_roles_and_an_unknown_game_is_named():
    (alone,) = play("GuessTheNumber-v0", [{"seed": 0}], [f"[{number}]" for number in range(1, 21)])
    assert alone.stop_reason == "done" and list(alone.role_rewards) == [""]
    (unknown,) = play("Nothing-v0", [{"seed": 0}], ["[1]"])
    assert 'cannot start "Nothing-v0"' in unknown.error


def test_a_person_can_play(monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda prompt="": "no move")
    runs.call(
        rollout.main, ["--env", "textarena", "--env-kwargs", '{"game": "TicTacToe-v0"}', "--play", "--eval-tasks", 1]
    )
    assert "earned -1" in capsys.readouterr().out
