"""The research bench: the lake, Kuhn poker, and the tiny model that plays them."""

import importlib.util
import subprocess

import pytest
import runs
from scripted import play
from tiny import ROOT


def recipe(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "scripts" / "recipes" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


lake = recipe("lake")
kuhn = recipe("kuhn")
MAP = {"map": ".....\n.....\n.....\n...SH\n....G"}


@pytest.mark.parametrize(
    ("moves", "rewards"), [(["down", "down", "right"], [0, 0, 1]), (["right"], [0]), (["up", "fly"], [0, 0])]
)
def test_the_lake_pays_only_at_the_goal(moves, rewards):
    episode = play(lake.Lake(), moves, row=MAP)
    assert episode.stop_reason == "done" and [turn.reward for turn in episode.turns] == rewards
    assert episode.turns[0].info == {"state": (3, 3)} and episode.messages[0]["content"].endswith("rightHole")


def test_no_held_out_map_is_trained_on_and_a_blind_route_does_badly():
    def layouts(split):
        return {task["map"].replace("S", ".") for task in lake.Lake.tasks(split)}

    assert layouts("eval").isdisjoint(layouts("train"))
    maps = [task["map"].split() for task in lake.Lake.tasks("eval")]
    along_the_edge = sum("H" not in rows[0] + "".join(row[-1] for row in rows) for rows in maps) / len(maps)
    assert along_the_edge <= lake.best_blind_score() < 0.3


def strategy(**chances):
    """For each card, the chance of a bet at the start, after a pass, after a bet, and after a pass and a bet."""
    return {
        (card, history): chance
        for card in chances
        for history, chance in zip(kuhn._UNFINISHED, chances[card], strict=True)
    }


def test_exploitability_has_its_known_values():
    assert kuhn.exploitability(strategy(jack=[0.5] * 4, queen=[0.5] * 4, king=[0.5] * 4)) == pytest.approx(11 / 24)
    for alpha in (0, 0.2):  # Kuhn, 1950, found this family of equilibria.
        best = strategy(jack=[alpha, 1 / 3, 0, 0], queen=[0, 0, 1 / 3, alpha + 1 / 3], king=[3 * alpha, 1, 1, 1])
        assert kuhn.exploitability(best) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("moves", "chips"), [("pass pass", -1), ("bet pass", 1), ("bet bet", -2), ("pass bet pass", -1)]
)
def test_a_hand_pays_each_player_and_hides_the_others_card(moves, chips):
    episode = play(kuhn.Kuhn(), moves.split(), row={"cards": ["jack", "king"]})
    assert episode.role_rewards == {"first": chips, "second": -chips}
    for turn, context in zip(episode.turns, episode.contexts, strict=True):
        assert ("jack" if turn.role == "second" else "king") not in str(episode.conversation(context))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "score", "low", "high"), [("lake", "reward", 0.3, 1), ("kuhn", "exploitability", 0, 0.15)]
)
def test_a_recipe_reaches_its_score(name, score, low, high, tmp_path):
    subprocess.run([ROOT / "scripts" / "recipes" / f"{name}.sh", "--seed", "1", "--out", tmp_path], check=True)
    assert low <= runs.metrics(tmp_path)[-1][f"eval/{score}"] <= high
