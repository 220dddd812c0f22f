"""Metrics, and the warning about tied groups."""

import pytest
from runs import train

from episode import Episode, Turn
from verbatim.run.metrics import summarise


def test_a_metric_says_how_many_episodes_reported_it():
    played = [Episode(0, "quiz", turns=[Turn([1], [2], reward=reward)]) for reward in (1, 0, 0, 0)]
    played[0].metrics["success"] = 1
    metrics = summarise(played)
    assert [metrics[f"env/quiz/{name}"] for name in ("success", "success/count", "reward", "reward/count")] == [
        1,
        1,
        0.25,
        4,
    ]


@pytest.mark.parametrize(("env", "steps", "warnings"), [("Tied", 2, 0), ("Tied", 4, 1), ("Noise", 3, 0)])
def test_three_tied_steps_in_a_row_get_a_warning(env, steps, warnings, tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path, "--steps", steps, env=env)
    assert capsys.readouterr().out.count("every group was tied") == warnings
