"""Metrics, and the warning about tied groups."""

import pytest
import runs
from runs import train

from episode import Episode, Turn
from verbatim.run.metrics import summarise, summarise_evaluation


def test_a_metric_says_how_many_episodes_reported_it():
    played = [Episode(0, "quiz", turns=[Turn.of([1], [2], reward=reward)]) for reward in (1, 0, 0, 0)]
    played[0].metrics["success"] = 1
    metrics = summarise(played)
    assert [metrics[f"env/quiz/{name}"] for name in ("success", "success/count", "reward", "reward/count")] == [
        1,
        1,
        0.25,
        4,
    ]


@pytest.mark.parametrize(("env", "steps", "warnings"), [("Tied", 2, 0), ("Tied", 4, 1), ("Noise", 3, 0)])
@pytest.mark.slow
def test_three_tied_steps_in_a_row_get_a_warning(env, steps, warnings, tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path, "--steps", steps, env=env)
    assert capsys.readouterr().out.count("every group was tied") == warnings


def test_an_evaluation_is_also_scored_over_the_tasks_that_did_not_run():
    episodes = [Episode(n, turns=[Turn.of([1], [2], reward=float(n < 4))] * (n < 8)) for n in range(10)]
    metrics = summarise_evaluation(episodes, 1, 1.0)
    assert [metrics[f"eval/{name}"] for name in ("reward", "reward_all", "unscored")] == pytest.approx([0.5, 0.4, 0.2])


@pytest.mark.parametrize(("algo", "warnings"), [("grpo", 1), ("reinforce_pp", 0)])
def test_tied_groups_get_no_warning_where_they_still_teach(algo, warnings, tiny_model, tmp_path, capsys):
    rows = runs.train(tiny_model(), tmp_path, "--algo", algo, "--steps", 3, "--prompts-per-step", 5, env="PaysByTask")
    assert capsys.readouterr().out.count("every group was tied") == warnings
    assert all(row["reward/tied_groups"] == 1 and (row["policy/grad_norm"] == 0) == warnings for row in rows)


def attempts(*groups):
    """Episodes of one reply each. A reward of None is a failure, and a reply has as many tokens as its place."""
    return [
        Episode(
            group, stop_reason="error" if reward is None else "done", turns=[Turn.of([1], [2] * n, reward=reward or 0)]
        )
        for group, rewards in enumerate(groups)
        for n, reward in enumerate(rewards, 1)
    ]


def test_ties_and_lengths_are_split_by_outcome():
    metrics = summarise(attempts([1, 1], [0, 0], [0.5, 0.5], [0, 0, 1]))
    assert [metrics[f"reward/tied_groups{which}"] for which in ("", "_solved", "_unsolved")] == [0.75, 0.25, 0.5]
    assert [metrics[f"episode/sampled_tokens_{which}"] for which in ("solved", "unsolved")] == [2, 1.5]
    assert metrics["episode/longest_reply"] == 3


def test_pass_at_k_goes_over_the_same_tasks_for_every_k():
    metrics = summarise_evaluation(attempts([1, 1, None, None], [0, 0, 0, 1], [0, 0, 0, 0]), 4, 1.0)
    assert [metrics[f"eval/pass{which}"] for which in ("@1", "@2", "@4", "_tasks")] == [0.125, 0.25, 0.5, 2]


@pytest.mark.parametrize(("flags", "per_weight"), [([], 6), (["--kl-coef", 0.1], 8)])
def test_speed_is_counted_for_each_device_and_against_the_peak(flags, per_weight, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("verbatim.run.training.peak_operations", lambda dtype: 1e9)
    row = train(tiny_model(), tmp_path, *flags)[-1]
    stored = runs.weights(tiny_model())
    multiplied = sum(weight.numel() for name, weight in stored.items() if name != "lm_head.weight")  # one vocabulary
    assert row["speed/sampled_per_device"] == row["tokens/sampled"] / row["time/rollout"]
    assert row["speed/share_of_peak"] == pytest.approx(per_weight * multiplied * row["speed/computed_per_device"] / 1e9)
    assert 0 <= row["policy/logprob_gap_kl"] <= row["policy/logprob_gap_max"] ** 2
