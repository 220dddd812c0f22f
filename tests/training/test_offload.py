"""What --offload copies between a stand-in for a GPU and the host, and into which memory."""

import gc
from collections import Counter

import pytest
import second_device as devices
import torch
from parts import model_config
from second_device import ACCELERATOR, HOST, second_device, side_of
from trees import placed, random_turns

from verbatim.ranks import Ranks
from verbatim.run import handover
from verbatim.sampling.engine import EngineConfig
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.training import offload
from verbatim.training.policy import Policy


def test_pinned_memory_has_the_tensors_size_and_is_unpinned_with_its_last_view(monkeypatch):
    pinned = {}
    monkeypatch.setattr(offload._pin_memory_utils, "pin_memory", pinned.__setitem__)
    monkeypatch.setattr(offload._pin_memory_utils, "unpin_memory", pinned.pop)
    view = offload.pinned_empty(torch.Size([3, 700]), torch.bfloat16).fill_(2)[:1]
    gc.collect()
    assert pinned == {view.data_ptr(): 3 * 700 * 2}
    assert view.sum() == 1400
    del view
    assert pinned == {}


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_hosts_memory_is_pinned_once_and_holds_each_steps_values(lora_rank, tiny_model, monkeypatch):
    pinned = []
    make = offload._empty_on_host
    monkeypatch.setattr(offload, "_empty_on_host", lambda like: pinned.append(make(like)) or pinned[-1])
    with second_device():
        policy = Policy(model_config(tiny_model(), torch.float32, offload=True), Ranks(), lora_rank=lora_rank)
        for _ in range(2):
            policy.score(*placed(random_turns(0)[:2]), lambda logprobs, *_: logprobs.sum())
            policy.step(1e-2)
            expected = {name: local(tensor).cpu() for name, tensor in tensors_of(policy).items()}
            policy.offload()
            found = {name: local(tensor) for name, tensor in tensors_of(policy).items()}
            assert all(found[name].equal(expected[name]) for name in expected)
            assert {tensor.data_ptr() for tensor in found.values()} == {tensor.data_ptr() for tensor in pinned}
            policy.onload()


def tensors_of(policy):
    return dict(policy.root.named_parameters()) | policy.state()


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach()


@pytest.mark.slow
@pytest.mark.parametrize(("free_bytes", "uploads"), [(2**30, 1), (2**20, 2)], ids=["room", "no room"])
def test_a_step_uploads_the_weights_once_if_they_fit_beside_the_engines(free_bytes, uploads, tiny_model, monkeypatch):
    monkeypatch.setattr(handover, "_free_bytes", lambda device: free_bytes)
    uploaded = Counter()
    move = devices._moved

    def noted(source, result, side):
        if side_of(source) == HOST and side == ACCELERATOR:
            uploaded[source.shape] += 1
        return move(source, result, side)

    with second_device():
        ranks = Ranks()
        engine = TransformersEngine(EngineConfig(tiny_model(), torch.float32, 64, [0], []), ranks)
        policy = Policy(model_config(tiny_model(), torch.float32, offload=True, offload_optimizer=True), ranks)
        turns = handover.Handover(engine, policy, [policy], torch.float32)
        turns.to_engine(0)
        monkeypatch.setattr(engine, "sleep", lambda: None)  # So only the trainer's tensors move.
        monkeypatch.setattr(devices, "_moved", noted)
        turns.to_trainer()
        turns.to_engine(1)
        assert uploaded[policy.model.get_input_embeddings().weight.shape] == uploads
        assert set(map(side_of, policy.root.parameters())) == {HOST}
