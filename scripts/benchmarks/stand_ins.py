"""An engine with no model and ranks with no network, under the real sampler. What is left to time is our own Python."""

import pickle
import time
from collections import defaultdict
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
STEP_SECONDS = 0.01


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


class BackgroundEngine(ScriptedEngine):
    """It is like vLLM on a GPU. A step gives each request one token, and takes its time in the background.

    A call queues one more step, and then waits for the one before. So the engine idles if the next call comes late.
    """

    works_ahead = True

    def __init__(self, reply: Callable[[Request], list[int]], ranks: Ranks) -> None:
        super().__init__(reply, ranks)
        self.step_count = 0
        self._ending: dict[int, Requests] = defaultdict(dict)  # by the step that samples their last token
        self._queued: list[tuple[float, Requests]] = []  # When each step will be done, and the requests that it ends.

    def _advance(self, requests: Requests) -> Samples:
        for request_id, request in requests.items():
            self._ending[self.step_count + request.max_tokens][request_id] = request
        if self._ending:
            self.step_count += 1
            start = max([time.perf_counter(), *(done_at for done_at, _ in self._queued)])
            self._queued.append((start + STEP_SECONDS, self._ending.pop(self.step_count, {})))
            if len(self._queued) == 1:
                return {}
        done_at, ended = self._queued.pop(0)
        time.sleep(max(0.0, done_at - time.perf_counter()))
        return super()._advance(ended)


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
