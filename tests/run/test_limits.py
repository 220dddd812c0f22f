"""No limit that the user did not choose decides the reward."""

import json
import shutil

import pytest
import runs
from scripted import Observes, play
from tiny import ROOT

import train_grpo
from envs import Limits
from verbatim.run.limits import context_tokens
from verbatim.run.record import Record
from verbatim.sampling.conversation import RolloutConfig
from verbatim.user_error import UserError
from verbatim.workers.calls import Opening

NO_LIMITS = ["--max-turn-tokens=None", "--max-context-tokens=None"]


def with_positions(model, folder, positions):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": positions}))
    return folder


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", 4096),
        ("--max-turn-tokens 8192", 12288),
        ("--max-turn-tokens 30000", 32768),
        ("--max-context-tokens 99", 99),
    ],
)
def test_the_default_context_grows_by_the_typed_limit_within_the_models_own(flags, expected, tiny_model, tmp_path):
    args = train_grpo.parse(["--env", "calculator", *flags.split()])
    assert context_tokens(args, with_positions(tiny_model(), tmp_path / "model", 32768)) == expected


def test_typed_limits_that_conflict_are_refused():
    with pytest.raises(UserError, match="--max-turn-tokens 8192 is more than --max-context-tokens 4096"):
        train_grpo.parse("--env calculator --max-turn-tokens 8192 --max-context-tokens 4096".split())
    with pytest.raises(UserError, match="--length-penalty-fraction 0"):
        train_grpo.parse("--env calculator --algo dapo --advantage maxrl".split())


def test_a_stored_run_keeps_the_limits_that_it_had(tiny_model, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "releases" / "0fa586f" / "run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["flags"] |= {"max_turn_tokens": 256, "max_turns": 4, "max_context_tokens": None}  # the release's defaults
    (run / "config.json").write_text(json.dumps(config))
    args = train_grpo.parse(["--out", run, "--env", config["flags"]["env"]])
    assert (args.max_turn_tokens, args.max_turns) == (256, 4)
    assert context_tokens(args, with_positions(tiny_model(), tmp_path / "model", 32768), Record.read(run)) == 4096


@pytest.mark.parametrize(
    ("flag", "own", "is_agent", "expected"),
    [(None, None, False, 4), (None, None, True, 50), (None, 20, False, 20), (9, 20, False, 9), (9, 2, True, 2)],
)
def test_turns_go_by_the_flag_and_the_env_and_only_then_by_a_default(flag, own, is_agent, expected):
    opening = Opening([], [], Limits(max_turns=own), is_agent=is_agent)
    assert RolloutConfig(max_turns=flag).within(opening).max_turns == expected


def test_a_reply_may_have_what_the_context_leaves():
    (turn,) = play(Observes(), ["word " * 2000], max_context_tokens=700).turns
    assert turn.finish_reason == "length" and turn.ids.length == 700 and turn.max_tokens == turn.sampled_count > 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "cause"),
    [(40, "model's own context of 40 tokens"), (999, "default context of 40 tokens.*--max-turn-tokens")],
)
@pytest.mark.parametrize("eval_every", [0, 1])
def test_a_first_rollout_that_a_default_cuts_stops_the_run(
    positions, cause, eval_every, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("verbatim.run.limits.DEFAULT_CONTEXT_TOKENS", 40)
    model = with_positions(tiny_model(), tmp_path / "model", positions)
    with pytest.raises(UserError, match=f"replies were cut by the {cause}"):
        runs.train(model, tmp_path / "run", *NO_LIMITS, "--eval-every", eval_every)
    assert not Record.read(tmp_path / "run").has_trained


@pytest.mark.slow
def test_without_the_flag_the_penalty_goes_by_the_room_and_the_average_by_the_context(tiny_model, tmp_path, capsys):
    options = "--max-turn-tokens=None --max-context-tokens 40 --algo dr_grpo --length-penalty-fraction 0.5 --steps 1"
    with train_grpo.Run(train_grpo.parse(runs.flags(tiny_model(), tmp_path, *options.split(), env="Tied"))) as run:
        for _ in run.steps:
            episodes = run.sample()[:2]
            assert [episode.turns[0].ids.length for episode in episodes] == [40, 40]
            episodes[0].turns[0].max_tokens *= 2  # It has then used half of its room, and the other all of it.
            metrics = run.learn(episodes)
            run.sync()
            run.finish(metrics)
    assert (metrics["advantage/min"], metrics["advantage/max"], run.objective.max_episode_tokens) == (-0.5, 0.5, 40)
    assert f"cut {metrics['episode/cut_turns']:.0%}" in capsys.readouterr().out
