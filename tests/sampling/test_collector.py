"""What the collector says about how well its engines are used."""

import pytest
import runs

import train_grpo
from episode import Episode, Turn
from verbatim.sampling.collector import Collector, announce

pytestmark = pytest.mark.slow


@pytest.fixture
def collector(tiny_model, tmp_path, ranks):
    return Collector(train_grpo.parse("", runs.flags(tiny_model(), tmp_path)), ranks, ["train"])


@pytest.mark.parametrize(("cached", "warns"), [(2000, False), (32, True)])
def test_long_prompts_that_are_prefilled_again_get_a_warning(cached, warns, collector, capsys):
    episode = Episode(0, turns=[Turn([5] * 2000, [6]), Turn([5] * 2000 + [6] * 1000, [6])])
    collector.engine.prompt_tokens, collector.engine.cached_tokens = 5000, cached
    assert collector.cache_use([episode]) == {"tokens/cached_share": cached / 5000}
    assert ("prefilled again" in capsys.readouterr().out) == warns


def test_engines_that_will_idle_are_counted_at_start_up(collector, capsys, monkeypatch):
    monkeypatch.setattr(collector.ranks, "engine_count", 8)
    announce(collector)
    assert "6 of 8 engines will idle" in capsys.readouterr().out
