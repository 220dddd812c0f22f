"""A loop that chooses what is sampled: several samples, replays, restarts, its own state, and the recipes."""

import json
import shutil
import signal
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from PIL import Image
from tiny import ROOT
from transformers import AutoModelForCausalLM

from episode import Episode, ImageSpan, Turn
from train_grpo import Run, parse
from verbatim.pictures import as_picture
from verbatim.run import state
from verbatim.user_error import UserError


def scores(out, step):
    lines = map(json.loads, (out / "scores.jsonl").read_text().splitlines())
    return [line for line in lines if line["step"] == step and line["split"] == "train"]


def end_step(run, episodes, metrics=None, **options):
    learned = run.learn(episodes, **options)
    run.sync()
    run.finish(learned | (metrics or {}))


MIXED_LOOP = """
import train_grpo

with train_grpo.Run(train_grpo.parse()) as run:
    for step in run.steps:
        episodes = run.sample()
        if step == 1:
            run.state["old"] = episodes
            episodes = []
        else:
            old = run.state["old"]
            episodes += run.sample(run.tasks[-1:], group_size=3)
            episodes += run.sample([run.restart(max(old, key=lambda one: len(one.turns)), turn=1)])
            replay = old[0].copy()
            replay.step, replay.group = episodes[0].step, episodes[0].group
            episodes += [replay, *old[4:]]  # These four keep their own step, and so their own baseline.
        metrics = run.learn(episodes, max_staleness=1)
        run.sync()
        run.finish(metrics)
"""


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_samples_replays_and_restarts_have_the_gradient_of_plain_passes(rank_count, tiny_model, tmp_path, monkeypatch):
    out = tmp_path / "run"
    flags = runs.flags(tiny_model(), out, "--max-grad-norm", 0)
    if rank_count == 1:
        monkeypatch.setattr(sys, "argv", ["loop.py", *flags])
        exec(MIXED_LOOP, {})
    else:
        (tmp_path / "loop.py").write_text(MIXED_LOOP)
        runs.run(flags, 2, script=tmp_path / "loop.py", PYTHONPATH=str(ROOT))
    old, new = runs.episodes(out, 1), runs.episodes(out, 2)
    groups = [[old[0], *new[:4]], new[4:8], new[8:11], new[11:], old[4:]]
    assert [episode.group for episode in new] == [0] * 4 + [1] * 4 + [2] * 3 + [3] * 4

    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    terms = []
    for group in groups:
        rewards = torch.tensor([episode.reward for episode in group])
        for episode, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            for turn in filter(lambda turn: turn.trained, episode.turns):
                logits = plain(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0]
                logprobs = logits[len(turn.prompt_ids) - 1 : -1].log_softmax(-1)
                terms.append(-advantage * logprobs[range(turn.sampled_count), turn.sampled_ids])
    torch.cat(terms).mean().backward()
    runs.assert_first_gradient(out, plain, step=2)

    origin = max(old, key=lambda one: len(one.turns))
    for restart in new[11:]:
        first, second = restart.turns[:2]
        assert restart.restarted and first.given and not first.trained and first.ids == origin.turns[0].ids
        assert second.trained and second.prompt_ids == origin.turns[1].prompt_ids
    row = runs.metrics(out)[-1]
    drawn = [turn for episode in new for turn in episode.turns if not turn.given]
    assert row["tokens/sampled"] == sum(turn.sampled_count for turn in drawn)
    assert row["policy/entropy"] == pytest.approx(-np.mean([value for turn in drawn for value in turn.logprobs]))
    assert row["reward/mean"] == pytest.approx(np.mean([episode.reward for episode in new[:11]]))
    assert row["restart/reward"] == pytest.approx(np.mean([episode.reward for episode in new[11:]]))
    assert (row["episode/count"], row["staleness/max"]) == (15, 1)
    assert [line["gave_gradient"] for line in scores(out, 1)] == [False] * 8
    assert all(line["gave_gradient"] for line in scores(out, 2))
    assert [line["restarted"] for line in scores(out, 2)] == [False] * 11 + [True] * 4


def test_the_log_has_the_envs_rewards_and_numbers_of_any_library(tiny_model, tmp_path):
    with Run(parse(runs.flags(tiny_model(), tmp_path, "--steps", 1, "--max-sampled-tokens", 10))) as run:
        for _ in run.steps:
            episodes = run.sample()
            own = [episode.reward for episode in episodes]
            for episode in episodes:
                for turn in episode.turns:
                    turn.reward = torch.tensor(turn.reward) if episode.group else np.float32(0)
            end_step(run, episodes[:-1], {"mine/kept": np.sum([True, True]), "mine/loss": torch.tensor(0.5)})
    (row,) = runs.metrics(tmp_path)
    assert (row["mine/kept"], row["mine/loss"], row["reward/mean"]) == (2, 0.5, pytest.approx(np.mean(own)))
    assert [line["reward"] for line in scores(tmp_path, 1)] == own == [one.reward for one in runs.episodes(tmp_path, 1)]
    # The loop has tied the first group, and left out the last episode.
    assert [line["gave_gradient"] for line in scores(tmp_path, 1)] == [False] * 4 + [True] * 3 + [False]


def test_what_cannot_be_sampled_or_trained_is_refused_or_fails_alone(tiny_model, tmp_path, capsys):
    with Run(parse(runs.flags(tiny_model(), tmp_path, env="Ladder"))) as run:
        assert [task.row["text"] for task in run.tasks[np.int64(-2) :]] == ["train 3", "train 4"]
        for step in run.steps:
            if step == 2:
                with pytest.raises(UserError, match="stale weights.*max_staleness"):
                    run.learn(run.state["old"])
                break
            assert run.sample([]) == []
            first, *_ = run.state["old"] = run.sample(run.tasks[:1])
            with pytest.raises(UserError, match="items of run.tasks"):
                run.sample([run.tasks[0].row])
            with pytest.raises(UserError, match="3 turns of an episode that has 3"):
                run.restart(first, 3)
            with pytest.raises(UserError, match="none has the id"):
                run.restart(replace(first, task_id="other"), 1)
            assert run.restart(first, 0).row == run.restart(first, 2).row == {"text": "train 0"}

            altered = first.copy()  # It is as if the env had shown something else after the second turn.
            altered.turns[2].ids = Turn.of([*first.turns[2].prompt_ids, 5], [6]).ids
            assert run.sample([run.restart(altered, 2)]) == []
            assert "the env answered otherwise than it did: turn 2" in capsys.readouterr().out
            end_step(run, [])
    assert runs.metrics(tmp_path)[0]["episode/failed"] == 4 and "episode/retried_steps" not in runs.metrics(tmp_path)[0]


def test_a_restart_of_a_game_trains_only_the_moves_after_it(tiny_model, tmp_path):
    kuhn = ["--env", f"{ROOT / 'scripts' / 'recipes' / 'kuhn.py'}:Kuhn", "--steps", 1, "--max-turn-tokens", 1]
    with Run(parse(runs.flags(tiny_model(), tmp_path, *kuhn))) as run:
        for _ in run.steps:
            hand = run.sample(run.tasks[:1], group_size=1)[0]  # A random model never bets, so both players pass.
            restarts = run.sample([run.restart(hand, 1)])
            end_step(run, restarts)
    assert len(restarts) == 4
    for restart in restarts:
        assert [(turn.role, turn.trained) for turn in restart.turns] == [("first", False), ("second", True)]
        assert restart.role_rewards == hand.role_rewards == {"first": -1, "second": 1} and restart.reward == 1
    assert runs.metrics(tmp_path)[0]["tokens/sampled"] == 2 + 4


def test_broken_tasks_that_a_loop_picks_are_no_outage(tiny_model, tmp_path):
    with Run(parse(runs.flags(tiny_model(), tmp_path, "--steps", 1))) as run:
        broken = replace(run.tasks[0], row={})
        for _ in run.steps:
            with pytest.raises(UserError, match="8 of 8 episodes failed"):
                run.sample([broken, broken])
            episodes = run.sample([broken, broken, run.tasks[0]])
            end_step(run, episodes)
    assert len(episodes) == 4 and runs.metrics(tmp_path)[0]["episode/failed"] == 16


def test_partial_rollouts_refuse_a_choice_of_tasks(tiny_model, tmp_path):
    with Run(parse(runs.flags(tiny_model(), tmp_path, "--max-staleness", 1, "--steps", 1))) as run:
        for _ in run.steps:
            for call in (lambda: run.sample(run.tasks[:1]), lambda: run.sample(group_size=2), lambda: run.learn([])):
                with pytest.raises(UserError, match="--max-staleness"):
                    call()
            episodes = run.sample() + run.sample()
            end_step(run, episodes)
    assert Counter(episode.group for episode in episodes) == dict.fromkeys(range(4), 4)


def test_a_loops_own_flags_are_recorded_inherited_and_compared(tiny_model, tmp_path):
    def add_flags(parser):
        parser.add_argument("--table", type=Path)
        parser.add_argument("--floor", type=float, default=0.1)

    def loop(flags):
        with Run(parse(flags, add_flags)) as run:
            for _ in run.steps:
                end_step(run, [])
        return run.args

    loop(runs.flags(tiny_model(), tmp_path, "--steps", 1, "--table", "a.json", "--floor", 0.3))
    args = loop(["--out", tmp_path, "--steps", 2])
    assert (args.table, args.floor) == (Path("a.json"), 0.3)
    with pytest.raises(UserError, match="--floor was 0.3, now 0.5"):
        loop(["--out", tmp_path, "--steps", 3, "--floor", 0.5])


def test_a_checkpoint_has_the_state_of_its_own_step_and_a_signal_is_no_success(tiny_model, tmp_path):
    def loop(trouble):
        with Run(parse(runs.flags(tiny_model(), tmp_path, "--steps", 5, "--save-every", 0))) as run:
            found = list(run.state.setdefault("steps", []))
            for step in run.steps:
                run.state["steps"].append(step)
                trouble(run, step)
                end_step(run, run.sample())
        return found

    def fail_after_learning(run, step):
        run.learn([])
        raise KeyError

    with pytest.raises(SystemExit) as stop:
        loop(lambda run, step: step == 3 and signal.raise_signal(signal.SIGTERM))
    assert stop.value.code == 128 + signal.SIGTERM
    with pytest.raises(KeyError):
        loop(fail_after_learning)
    assert loop(lambda run, step: None) == [1, 2]


def test_state_comes_back_from_json_as_it_was():
    picture = as_picture(Image.new("RGB", (4, 4), "red"))
    episode = Episode(3, messages=[{"role": "user", "content": [{"type": "image", "image": picture}]}], step=2)
    episode.add_turn(
        Turn.of([1, 2], [3], [-0.1], info={"at": (0, 1), "odd": [{1}, np.inf]}, images=[ImageSpan(picture, 0, 1)])
    )
    episode.add_turn(Turn.of([1, 2, 3, 4], [5, 6], [-0.2, -1 / 3], token_versions=[0, 1]))
    own = {"by number": {1: (2, [3.5, None])}, "$tuple": np.float32(0.25), (1, 2): [episode, np.int64(7)]}
    read = state.from_json(state.to_json(state.snapshot(own)))
    assert read == own and type(own["$tuple"]) is float and type(own[1, 2][1]) is int
    assert read[1, 2][0].turns[0].images[0].picture.data == picture.data
    with pytest.raises(UserError, match=r"run.state\['seen'\] holds a Counter"):
        state.snapshot({"seen": Counter()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sign"),
    [("curriculum", "curriculum/tasks_seen"), ("replay", "replay/replayed"), ("restarts", "restart/count")],
)
def test_a_recipe_that_is_killed_ends_on_the_bits_of_one_that_never_stopped(recipe, sign, tiny_model, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    script = ROOT / "scripts" / "recipes" / f"{recipe}.py"
    options = ["--steps", 8, "--save-every", 2, "--group-size", 3, "--prompts-per-step", 4, "--max-turn-tokens", 3]

    def flags(out):
        return runs.flags(tiny_model(), out, *options, env="Ladder")

    runs.run(flags(whole), script=script)
    process = runs.start(flags(killed), script=script)
    next(line for line in process.stdout if line.startswith("step 5"))
    process.kill()
    runs.finish(process, -signal.SIGKILL)
    assert "resuming" in runs.run(flags(killed), script=script)
    runs.assert_same_weights(killed / "model", whole / "model")
    assert (killed / "scores.jsonl").read_text() == (whole / "scores.jsonl").read_text()
    assert any(row.get(sign) for row in runs.metrics(killed)[4:])
    with pytest.raises(UserError, match=f"the script was {recipe}, now train_grpo"):
        runs.train(tiny_model(), shutil.copytree(whole, tmp_path / "stock"), *options, env="Ladder")
