"""What every engine does: ids go in, and ids with their log-probs come out. It runs in the trainer's own process."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from episode import Request, Turn
from verbatim.check import Stamp, WeightFingerprints
from verbatim.model_files import load_tokenizer
from verbatim.ranks import Ranks

Weights = Iterable[tuple[str, torch.Tensor]]
Requests = dict[int, Request]  # By an id of the caller's choice.

_SLACK_TOKENS = 8  # A token has at least a byte, but the first ones of a window may decode differently.


class Sample(NamedTuple):
    """What an engine has sampled for a request."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "stop", "length" or "paused"
    stamp: Stamp  # of what it really ran


Samples = dict[int, Sample]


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
    fp32_head: bool = False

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
    works_ahead = False  # If so, it computes a step that it has queued while `step` is not being called.
    takes_adapter = False  # If so, it gets the base weights and then `load_adapter`, in place of merged weights.

    def __init__(self, config: EngineConfig, ranks: Ranks) -> None:
        self.config = config
        self.ranks = ranks
        self.version = 0
        self.prompt_tokens = 0  # Of all finished requests, if the engine has a prefix cache.
        self.cached_tokens = 0  # How many of those came from that cache.
        self.running: Requests = {}
        self.receipt: WeightFingerprints | None = None  # What the last sync brought.

    def step(self, requests: Requests) -> dict[int, Turn]:
        """Add `requests`, advance all by a token or so, and return those that finished, by id."""
        self.ranks.from_leader(requests)
        return self._run(requests)

    def unfinished_turns(self) -> dict[int, Turn]:
        """What the running requests have sampled so far, for those that have sampled anything."""
        return self._as_turns(self._unfinished_samples())

    def count_unfinished_tokens(self) -> int:
        """How many tokens the running requests have sampled so far."""
        return sum(len(sample.ids) for sample in self._unfinished_samples().values())

    def take_cache_counts(self) -> tuple[int, int]:
        """All engines' prompt tokens since the last call, and how many came from a cache. Every rank calls it."""
        counts = self.ranks.gather((self.prompt_tokens, self.cached_tokens))[:: self.ranks.tensor_parallel]
        self.prompt_tokens = self.cached_tokens = 0
        return sum(prompt for prompt, _ in counts), sum(cached for _, cached in counts)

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

    def length_at_stop(self, request: Request, ids: Sequence[int]) -> int | None:
        """How many of a reply's ids it takes to finish its first stop string, or None if it has none."""
        if not self._has_stop(request, ids):
            return None
        return bisect.bisect_left(range(len(ids) + 1), True, key=lambda length: self._has_stop(request, ids[:length]))

    def has_just_stopped(self, request: Request, ids: Sequence[int]) -> bool:
        """Whether a reply that is looked at after each token has met a stop string. Only its end is decoded."""
        lengths = [len(stop.encode(errors="replace")) for stop in (*self.config.stop_strings, *request.stop)]
        return self._has_stop(request, ids[-max(lengths, default=0) - _SLACK_TOKENS :])

    def _has_stop(self, request: Request, ids: Sequence[int]) -> bool:
        stop_strings = [*self.config.stop_strings, *request.stop]
        text = self._tokenizer.decode(list(ids)) if stop_strings else ""
        return any(stop in text for stop in stop_strings)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.config.model)

    def _as_turns(self, samples: Samples) -> dict[int, Turn]:
        turns = {}
        for request_id, sample in samples.items():
            turns[request_id] = as_turn(self.running[request_id], sample, self.version)
        return turns

    def _unfinished_samples(self) -> Samples:
        raise NotImplementedError

    def _advance(self, requests: Requests) -> Samples:
        raise NotImplementedError

    def _load(self, weights: Weights) -> None:
        raise NotImplementedError

    def _reset(self) -> None:
        self.running.clear()


def as_turn(request: Request, sample: Sample, version: int) -> Turn:
    turn = Turn.of(request.prompt_ids, sample.ids, sample.logprobs, finish_reason=sample.finish_reason)
    turn.weight_version = version
    turn.max_tokens = request.max_tokens
    turn.stamp = str(sample.stamp)
    turn.images = list(request.images) or None
    return turn
