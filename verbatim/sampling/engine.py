"""What every engine does: ids go in, and ids with their log-probs come out. It runs in the trainer's own process."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from episode import Request, Turn
from verbatim.check import Stamp, WeightFingerprints
from verbatim.ranks import Ranks

Weights = Iterable[tuple[str, torch.Tensor]]
Requests = dict[int, Request]  # By an id of the caller's choice.
Samples = dict[int, tuple[list[int], list[float], str]]  # The sampled ids, their log-probs and the finish reason.


@dataclass
class EngineConfig:
    model: Path
    dtype: torch.dtype
    max_context_tokens: int
    stop_ids: list[int]
    stop_strings: list[str]
    seed: int = 0
    gpu_memory_fraction: float = 0.5
    cpu_kv_cache_gib: float = 1.0
    kwargs: dict[str, Any] = field(default_factory=dict)  # The user's own, for vLLM.
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    lora_rank: int = 0

    @property
    def rounds_adapter_away(self) -> bool:
        """Merged into bf16 weights, most of an early LoRA update is lost. In fp32 nothing is."""
        return self.lora_rank > 0 and self.dtype != torch.float32


@dataclass
class Adapter:
    """A LoRA adapter, for an engine that holds it beside the base weights."""

    config: Any  # peft's LoraConfig
    weights: dict[str, torch.Tensor]  # as `Policy.adapter_weights` gives them


class Engine:
    """The base of all engines. Requests may join while others run.

    Subclasses supply the methods that start with an underscore.
    """

    # Whether it takes weights under the names that files store them by, or else as transformers holds them.
    checkpoint_names = False
    # An engine that says so has a `config`, and its `_load` leaves a `receipt`. Only then are its syncs checked.
    gives_receipts = False
    takes_adapter = False  # If so, it gets the base weights and then `load_adapter`, in place of merged weights.
    config: EngineConfig

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.version = 0
        self.prompt_tokens = 0  # Of all finished requests, if the engine has a prefix cache.
        self.cached_tokens = 0  # How many of those came from that cache.
        self.running: Requests = {}
        self.receipt: WeightFingerprints | None = None  # What the last sync brought.
        self._stamps: dict[int, Stamp] = {}  # `_advance` puts here what it really ran, for each request that finishes.

    def step(self, requests: Requests) -> dict[int, Turn]:
        """Add `requests`, advance all by a token or so, and return those that finished, by id."""
        self.ranks.from_leader(requests)
        return self._run(requests)

    def unfinished_turns(self) -> dict[int, Turn]:
        """What the running requests have sampled so far, for those that have sampled anything."""
        return self._as_turns(self._unfinished_samples())

    def count_unfinished_tokens(self) -> int:
        """How many tokens the running requests have sampled so far, if it can tell."""
        return 0

    def finish(self) -> None:
        """End a rollout. The next starts from an empty cache, so its numerics do not depend on this one."""
        self.ranks.from_leader(None)
        self._reset()

    def follow(self) -> None:
        """On a tensor-parallel rank that is not the leader: repeat each of its steps until it finishes."""
        while (requests := self.ranks.from_leader(None)) is not None:
            self._run(requests)
        self._reset()

    def load_weights(self, weights: Weights, version: int) -> None:
        """Wake up, take new weights tensor by tensor, and forget what the old ones computed."""
        self._load(weights)
        self._reset()
        self.version = version

    def load_adapter(self, adapter: Adapter) -> None:
        """Sample with this adapter from now on. Call it after `load_weights`, which leaves the cache empty."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Give the GPU's memory to the trainer, until `load_weights`."""

    def count_cached_blocks(self) -> int:
        """How many blocks its prefix cache holds."""
        return 0

    def close(self) -> None:
        """Call last: vLLM takes the process groups with it."""

    def _run(self, requests: Requests) -> dict[int, Turn]:
        self.running |= requests
        turns = self._as_turns(self._advance(requests))
        for request_id in turns:
            del self.running[request_id]
        return turns

    def _as_turns(self, samples: Samples) -> dict[int, Turn]:
        turns = {}
        for request_id, (sampled_ids, logprobs, finish_reason) in samples.items():
            request = self.running[request_id]
            turn = Turn(request.prompt_ids, sampled_ids, logprobs, finish_reason, self.version)
            turn.images = list(request.images) or None
            stamp = self._stamps.pop(request_id, None)
            if stamp is None:  # An engine of the user's own is taken at its word.
                stamp = Stamp.of(request.prompt_ids, sampled_ids, request.temperature, request.image_hashes)
            turn.stamp = str(stamp)
            turns[request_id] = turn
        return turns

    def _unfinished_samples(self) -> Samples:
        """An engine that cannot tell gives none, and its paused replies then start again."""
        return {}

    def _advance(self, requests: Requests) -> Samples:
        raise NotImplementedError

    def _load(self, weights: Weights) -> None:
        raise NotImplementedError

    def _reset(self) -> None:
        self.running.clear()


# ---- Finding a stop string in sampled ids ----

_SLACK_TOKENS = 8  # A token has at least a byte, but the first ones of a window may decode differently.


def has_just_stopped(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> bool:
    """For a reply that is looked at after each token. Only its end is decoded."""
    window = max(len(stop.encode(errors="replace")) for stop in stop_strings) + _SLACK_TOKENS
    return _has_stop(tokenizer, ids[-window:], stop_strings)


def length_at_stop(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> int | None:
    """How many ids it takes to finish the first stop string, or None if there is none."""
    if not _has_stop(tokenizer, ids, stop_strings):
        return None
    lengths = range(len(ids) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: _has_stop(tokenizer, ids[:length], stop_strings))


def _has_stop(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> bool:
    text = tokenizer.decode(list(ids))
    return any(stop in text for stop in stop_strings)
