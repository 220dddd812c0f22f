"""Handing the devices and the weights between trainer and engine, and the check that a sync has arrived."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from episode import Episode, Request
from verbatim.check import WeightFingerprints
from verbatim.model_files import load_config
from verbatim.sampling.engine import Adapter, Engine, Weights
from verbatim.training.policy import Policy, ShardedModel
from verbatim.training.teacher import Teacher
from verbatim.user_error import CheckFailed

# vLLM's loaders for these take all experts of a layer in one tensor, as transformers holds them. Others take only the
# stored parts, of which Qwen3-30B-A3B has 18,432.
_TAKE_FUSED_EXPERTS = ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "glm4_moe")
_TENSORS_IN_TRANSIT = 4  # During a sync, the device may hold this many fp32 copies of the largest weight.


class Handover:
    """The engine and the trainer take turns on the same devices.

    `models` are all that the trainer holds, the policy among them. `dtype` is the engine's.
    """

    def __init__(self, engine: Engine, policy: Policy, models: Sequence[ShardedModel], dtype: torch.dtype) -> None:
        self._engine = engine
        self._policy = policy
        self._models = models
        self._dtype = dtype
        self._is_first_sync = True

    def to_trainer(self) -> None:
        self._engine.sleep()
        for model in self._models:
            model.onload()

    def to_engine(self, version: int) -> None:
        """Give the engine the policy's weights. `version` is the number of steps that they have been trained for."""
        for model in self._models:
            if model is not self._policy:
                model.offload()
        self._policy.offload_optimizer()
        sizes = self._policy.sizes_of_full_weights()
        if self._policy.config.offload and not self._has_room_beside_policy(sizes):
            self._policy.offload()

        def sync(weights: Weights) -> None:
            checked_sync(self._engine, weights, version, sum(sizes))

        if self._is_first_sync:
            sync_after_trials(self._engine, self._weights, sync)
        else:
            sync(self._weights())
        if self._gives_adapter:
            self._sync_adapter()
        self._is_first_sync = False

    def teacher_kl(self, episodes: list[Episode]) -> dict[str, float]:
        """The policy's KL to its teacher on these episodes, if it has one. The engine is awake again after."""
        usable = [episode for episode in episodes if episode.usable]
        teacher = next((model for model in self._models if isinstance(model, Teacher)), None)
        if not (teacher and usable):
            return {}
        self.to_trainer()
        kl = teacher.kl_from(self._policy, usable)
        self.to_engine(self._engine.version)
        return {"eval/teacher_kl": kl}

    @property
    def _gives_adapter(self) -> bool:
        return bool(self._policy.lora) and self._engine.takes_adapter

    def _sync_adapter(self) -> None:
        assert self._policy.lora
        adapter = Adapter(self._policy.lora.config, self._policy.adapter_weights())
        if self._is_first_sync:
            trial = replace(adapter, weights=clearly_changed_adapter(adapter.weights))
            check_adapter_shows(self._engine, partial(self._engine.load_adapter, trial))
        self._engine.load_adapter(adapter)

    def _has_room_beside_policy(self, sizes: list[int]) -> bool:
        """Whether the engine's weights fit beside the policy's. If not, those are uploaded again to be sent."""
        engine_bytes = sum(sizes) * self._dtype.itemsize / self._engine.ranks.tensor_parallel
        engine_bytes += self._policy.stored_layout.carried_bytes
        return _free_bytes(self._policy.ranks.device) > engine_bytes + _TENSORS_IN_TRANSIT * 4 * max(sizes)

    def _weights(self) -> Weights:
        """The policy's weights, as the engine takes them. With --offload, they leave the device once they are sent."""
        policy = self._policy
        weights: Weights = policy.full_weights(self._dtype, not self._gives_adapter)
        if self._engine.checkpoint_names:
            split_experts = policy.model.config.model_type not in _TAKE_FUSED_EXPERTS
            weights = policy.stored_layout.as_stored(weights, split_experts=split_experts)
        yield from weights
        policy.offload()  # vLLM takes the memory of its cache only after this.


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


# ---- The check that a sync has arrived whole, however little the weights have changed ----
#
# At a usual learning rate, a step changes a log-prob by less than bf16's rounding does. So nothing here compares the
# engine's numbers with the trainer's. Each sync is compared with the engine's receipt, bit for bit. At start-up, the
# engine must also give another output when each part of its weights is changed.

_PROBE_IDS = [5, 6, 7, 8]
_PROBE_TEMPERATURE = 2.0  # The highest that vLLM takes. At a low one, a confident model's log-prob is always 0.
_HEAD = "the output head"
_EXPERTS = "the experts"
_LAYERS = "the layers"


def checked_sync(engine: Engine, weights: Weights, version: int, weight_count: int) -> None:
    """Load `weights`, which must hold `weight_count` numbers. If that goes wrong on any rank, all of them raise."""
    sent = WeightFingerprints(engine.config.dtype)
    sending = sent.noting(weights)
    engine.receipt = None
    engine.load_weights(sending, version)
    for _ in sending:  # Each tensor is gathered by all ranks together, whether or not this rank's engine took it.
        pass
    _raise_on_all(engine, _problem_of_sync(engine, sent, version, weight_count), f"the sync after step {version}")


def _problem_of_sync(engine: Engine, sent: WeightFingerprints, version: int, weight_count: int) -> str | None:
    received = engine.receipt
    if received is None or not received.fingerprints or engine.version != version:
        return "the engine took no new weights, so it has stale weights"
    missing = [name for name in sent.fingerprints if name not in received.fingerprints]
    missing += received.unloaded
    if missing:
        return f"it left out {_some_of(missing)}, so the engine has stale weights there"
    if sent.count != weight_count:
        return f"it was incomplete: the trainer has {weight_count:,} weights, and sent {sent.count:,}"
    differing = sent.differing_from(received)
    if differing:
        return f"the engine got other values than the trainer sent for {_some_of(differing)}, such as stale weights"
    cached_blocks = engine.count_cached_blocks()
    if cached_blocks:
        return f"the engine kept {cached_blocks} blocks of its prefix cache, which the old weights computed"
    return None


def sync_after_trials(engine: Engine, make_weights: Callable[[], Weights], load: Callable[[Weights], None]) -> None:
    """Start from weights that are all clearly changed, and put them right a part at a time. Each must show.

    A receipt cannot find a weight that arrives and is then not used. vLLM's CPU kernels, for one, read repacked copies.
    """
    changer = _Changer(load_config(engine.config.model).get_text_config().vocab_size)
    load(changer.changed(make_weights()))
    output = _probe(engine)
    for part in (_LAYERS, _EXPERTS, _HEAD):
        if part not in changer.parts_seen:
            continue
        changer.restored.add(part)
        engine.sleep()
        load(changer.changed(make_weights()))
        output_before = output
        output = _probe(engine)
        problem = None
        if output is not None and output == output_before:
            problem = f"new weights for {part} did not change the engine's output, so it would keep stale weights there"
        _raise_on_all(engine, problem, "the trial of the sync")


def clearly_changed_adapter(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {name: 0.1 * torch.randn(tensor.shape, generator=generator) for name, tensor in weights.items()}


def check_adapter_shows(engine: Engine, load_changed_adapter: Callable[[], None]) -> None:
    """An engine may take an adapter and then leave it out, as vLLM does with layers whose names it does not know."""
    before = _probe(engine)
    load_changed_adapter()
    after = _probe(engine)
    is_ignored = after is not None and after == before
    _raise_on_all(
        engine, "a new adapter did not change the engine's output" if is_ignored else None, "the trial of the sync"
    )


class _Changer:
    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self.parts_seen: set[str] = set()
        self.restored: set[str] = set()

    def changed(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            part = self._part_of(name, tensor)
            if part is not None:
                self.parts_seen.add(part)
            if part is None or part in self.restored:
                yield name, tensor
                continue
            changed = tensor * -0.5
            if part == _HEAD:
                # A tied head is also the embedding. With the probe's own rows kept, only the head can show a change.
                changed[_PROBE_IDS] = tensor[_PROBE_IDS]
            yield name, changed

    def _part_of(self, name: str, tensor: torch.Tensor) -> str | None:
        """Vectors stay as they are: a norm or a rate of decay with another sign could overflow."""
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return None
        if ".experts." in name:
            return _EXPERTS
        is_in_a_layer = any(word.isdigit() for word in name.split("."))
        if len(tensor) == self._vocabulary_size and not is_in_a_layer:
            return _HEAD
        return _LAYERS


def _probe(engine: Engine) -> tuple[int, float] | None:
    """One sampled id and its log-prob, on the leader. A log-prob of 0 would say nothing, so that gives None too."""
    if not engine.ranks.is_leader:
        engine.follow()
        return None
    turns = engine.step({0: Request(_PROBE_IDS, max_tokens=1, seed=0, temperature=_PROBE_TEMPERATURE)})
    while not turns:
        turns = engine.step({})
    engine.finish()
    (id,) = turns[0].sampled_ids
    (logprob,) = turns[0].logprobs
    return (id, logprob) if logprob else None


def _raise_on_all(engine: Engine, own_problem: str | None, what: str) -> None:
    for rank, problem in enumerate(engine.ranks.gather(own_problem)):
        if problem:
            where = f" on rank {rank}" if engine.ranks.count > 1 else ""
            raise CheckFailed(
                f"{what} failed{where}: {problem}. Nothing more was sampled. Such a fault need not put the gap over "
                "--max-logprob-gap, so no flag turns this check off."
            )


def _some_of(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{len(names)} tensors, such as {names[0]}"
