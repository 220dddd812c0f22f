"""An engine with no model and ranks with no network, under the real sampler. What is left to time is our own Python."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from episode import Episode, Request
from verbatim.check import Stamp
from verbatim.ranks import Ranks, without_garbage_collection
from verbatim.sampling.engine import Engine, EngineConfig, Requests, Sample, Samples

LOGPROB = float(np.float32(-0.7))


class ScriptedEngine(Engine):
    """It answers each request at once, with the ids that `reply` gives."""

    def __init__(self, reply: Callable[[Request], list[int]], ranks: Ranks) -> None:
        super().__init__(EngineConfig(Path(), torch.float32, 0, [], []), ranks)
        self.seconds = 0.0  # They were spent in `reply`. A stamp is our own work, and is not among them.
        self._reply = reply

    def _advance(self, requests: Requests) -> Samples:
        start = time.thread_time()
        replies = [self._reply(request) for request in requests.values()]
        self.seconds += time.thread_time() - start
        samples = {}
        for (request_id, request), ids in zip(requests.items(), replies, strict=True):
            stamp = Stamp.of(request.prompt_ids, ids, request.temperature)
            samples[request_id] = Sample(ids, [LOGPROB] * len(ids), "stop", stamp)
        return samples

    def _unfinished_samples(self) -> Samples:
        return {}


class FirstRank(Ranks):
    """Rank 0 of `count`. Nothing is sent, but episodes are pickled and unpickled as if they were."""

    rank = engine_index = signal = 0
    is_main = is_leader = True
    engine_count = tensor_parallel = 1  # The sampler is given only this rank's groups.
    device = torch.device("cpu")

    def __init__(self, count: int) -> None:
        self.count = count
        self.arriving: list[bytes] = []  # The other ranks' episodes.

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        holds_episodes = isinstance(value, list) and value and isinstance(value[0], Episode)
        if not (self.arriving and holds_episodes):
            return [value]
        with without_garbage_collection():
            pickles = [pickle.dumps(value), *self.arriving]
            self.arriving = []
            return [pickle.loads(one) for one in pickles]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.fill_(LOGPROB) if tensor.dim() else tensor  # All ranks agree with the sampler.
