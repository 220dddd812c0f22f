"""Writing a policy as a Hugging Face folder."""

import runs
import torch
from parts import model_config
from tiny import make_tokenizer

from chat_template import ChatTemplate
from checkpoint import export
from verbatim.training.policy import Policy


def test_ranks_meet_on_the_host_between_the_gathers_of_an_export(tiny_model, ranks, tmp_path, monkeypatch):
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    events = []
    weights = list(policy.full_weights())
    monkeypatch.setattr(policy, "full_weights", lambda: (events.append("gather") or item for item in weights))
    monkeypatch.setattr(ranks, "gather", lambda value: events.append("meet") or [value])
    export(tmp_path / "model", policy, ChatTemplate(make_tokenizer()), "base", tmp_path)
    assert events == ["gather", "meet"] * len(weights)
    runs.assert_same_weights(tmp_path / "model", tiny_model())
