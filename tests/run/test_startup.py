"""What a run says about how well its engines are used."""

import pytest
import runs

import rollout
import train_grpo
from chat_template import ChatTemplate
from episode import Episode, Turn
from verbatim.run.inputs import Inputs
from verbatim.run.metrics import CacheWatch


@pytest.mark.parametrize(("cached", "warns"), [(2000, False), (32, True)])
def test_long_prompts_that_are_prefilled_again_get_a_warning(cached, warns, capsys):
    episode = Episode(0, turns=[Turn.of([5] * 2000, [6]), Turn.of([5] * 2000 + [6] * 1000, [6])])
    assert CacheWatch().metrics([episode], 5000, cached) == {"tokens/cached_share": cached / 5000}
    assert ("prefilled again" in capsys.readouterr().out) == warns


def test_engines_that_will_idle_are_counted_at_start_up(tiny_model, tmp_path, ranks, capsys, monkeypatch):
    monkeypatch.setattr(ranks, "engine_count", 8)
    args = train_grpo.parse(runs.flags(tiny_model(), tmp_path))
    train_grpo._checked_rollout(args, Inputs(args, ranks, ChatTemplate, None, args.model))
    assert "6 of 8 engines will idle" in capsys.readouterr().out


@pytest.mark.parametrize(("is_main", "order"), [(True, ["read", "meet"]), (False, ["meet", "read"])])
def test_the_other_ranks_read_the_data_only_after_rank_0(is_main, order, tiny_model, tmp_path, ranks, monkeypatch):
    args = train_grpo.parse(runs.flags(tiny_model(), tmp_path))
    inputs = Inputs(args, ranks, ChatTemplate, None, args.model)
    events = []
    load = rollout.load_tasks
    monkeypatch.setattr(rollout, "load_tasks", lambda *given: events.append("read") or load(*given))
    monkeypatch.setattr(ranks, "gather", lambda value: events.append("meet") or [value])
    monkeypatch.setattr(ranks, "is_main", is_main)
    train_grpo._checked_rollout(args, inputs)
    assert events[:2] == order
