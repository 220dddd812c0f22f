"""Pausing the replies that are under way for an update, and going on with them under the new weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from envs.tasks import content_hash
from episode import Request, Turn
from verbatim.model_files import load_tokenizer
from verbatim.sampling.engine_base import Engine, Requests
from verbatim.sampling.stop_strings import length_at_stop
from verbatim.stamp import Stamp


@dataclass
class _Reply:
    """A reply that has been paused at least once."""

    request: Request  # As the episode made it.
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # One for each sampled id.
    wrong_stamp: str | None = None  # That of a part which the engine ran in another context than it should have.

    def remainder(self) -> Request:
        """Its seed is new, since the old one would draw the same random numbers again."""
        if not self.sampled_ids:
            return self.request
        return replace(
            self.request,
            prompt_ids=[*self.request.prompt_ids, *self.sampled_ids],
            max_tokens=self.request.max_tokens - len(self.sampled_ids),
            seed=content_hash([self.request.seed, len(self.sampled_ids)]) >> 1,
        )

    def add(self, part: Turn) -> None:
        if part.stamp != self._stamp(self.remainder().prompt_ids, part.sampled_ids):
            self.wrong_stamp = self.wrong_stamp or part.stamp
        self.sampled_ids += part.sampled_ids
        self.logprobs += part.logprobs
        self.versions += [part.weight_version] * len(part.sampled_ids)

    def as_turn(self, length: int, finish_reason: str) -> Turn:
        """Each part's stamp has been compared, so the whole gets one. A wrong one is kept for the trainer to find."""
        sampled_ids = self.sampled_ids[:length]
        versions = self.versions[:length]
        turn = Turn(self.request.prompt_ids, sampled_ids, self.logprobs[:length], finish_reason, versions[0])
        turn.stamp = self.wrong_stamp or self._stamp(self.request.prompt_ids, sampled_ids)
        turn.images = list(self.request.images) or None
        if versions[-1] != versions[0]:
            turn.token_versions = versions
        return turn

    def _stamp(self, prompt_ids: list[int], sampled_ids: list[int]) -> str:
        return str(Stamp.of(prompt_ids, sampled_ids, self.request.temperature, self.request.image_hashes))


class PausingEngine:
    """It stands between a scheduler and an engine. To the scheduler, a paused request is simply still running."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.running: Requests = {}
        self._replies: dict[int, _Reply] = {}
        self._paused: list[int] = []

    def step(self, requests: Requests) -> dict[int, Turn]:
        self.running |= requests
        resumed = {request_id: self._replies[request_id].remainder() for request_id in self._paused}
        self._paused = []
        turns = self._engine.step(resumed | requests)
        for request_id, turn in turns.items():
            del self.running[request_id]
            if request_id in self._replies:
                turns[request_id] = self._joined(self._replies.pop(request_id), turn)
        return turns

    def count_unfinished_tokens(self) -> int:
        before_pauses = sum(len(reply.sampled_ids) for reply in self._replies.values())
        return before_pauses + self._engine.count_unfinished_tokens()

    def pause(self) -> None:
        """Take what the engine has sampled so far, and leave it free for an update or an evaluation."""
        try:
            for request_id, part in self._engine.unfinished_turns().items():
                self._replies.setdefault(request_id, _Reply(self.running[request_id])).add(part)
        finally:
            self._engine.finish()  # After an error too, since the engine's other ranks wait for it.
        for request_id, request in self.running.items():
            self._replies.setdefault(request_id, _Reply(request))
        self._paused = list(self.running)

    def _joined(self, reply: _Reply, last_part: Turn) -> Turn:
        reply.add(last_part)
        stop = self._length_at_stop_string(reply)
        if stop is None:
            return reply.as_turn(len(reply.sampled_ids), last_part.finish_reason)
        return reply.as_turn(stop, "stop")

    def _length_at_stop_string(self, reply: _Reply) -> int | None:
        """The engine sees one part at a time, so it samples on past a stop string that lies across a join."""
        config = getattr(self._engine, "config", None)
        stop_strings = [*config.stop_strings, *reply.request.stop] if config else []
        if not stop_strings:
            return None
        return length_at_stop(self._tokenizer, reply.sampled_ids, stop_strings)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._engine.config.model)
