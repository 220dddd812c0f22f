"""What would go wrong only on many GPUs, seen in the calls that a CPU run makes."""

import torch
from parts import model_config
from transformers import modeling_utils
from trees import placed, random_turns

from verbatim.training.policy import Policy


def test_loading_does_not_ask_the_allocator_for_the_unsharded_model(tiny_model, ranks, monkeypatch):
    asked = []
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", lambda model, names, _: asked.append(list(names)))
    Policy(model_config(tiny_model(), torch.float32), ranks)
    assert asked == [[]]


def test_hybrid_sharding_crosses_nodes_once_for_all_micro_batches(tiny_model, ranks, monkeypatch):
    policy = Policy(model_config(tiny_model(), torch.float32, micro_batch_tokens=24, hybrid_shard=True), ranks)
    passes, crossings = [], []
    policy.root.register_forward_pre_hook(lambda *_: passes.append(None))
    all_reduce = torch.distributed.all_reduce

    def noted(tensor, group=None, **options):
        if group is not ranks.host_group:
            crossings.append(len(passes))
        return all_reduce(tensor, group=group, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", noted)
    policy.score(*placed(random_turns(0)), lambda logprobs, *_: logprobs.sum())
    assert len(passes) > 2
    assert crossings == [len(passes)] * 3  # Two layers and the root, each after the last pass.
