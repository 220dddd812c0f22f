"""The records of a rollout. The trainer sees these ids and nothing else."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Request:
    """What an episode asks of the engine."""

    prompt_ids: list[int]
    max_tokens: int
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass
class Turn:
    """One call of the engine: the ids it was given and the ids it returned."""

    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one per sampled id
    finish_reason: str = "stop"  # "stop" (a stop token or string) or "length"
    weight_version: int = 0  # steps finished when it was sampled
    reward: float = 0.0
    rewritten: bool = False  # the prompt does not extend the turn before


@dataclass
class Episode:
    group: int  # episodes of one task share it
    env: str = ""
    stop_reason: str = "max_turns"  # "done", "max_turns", "context", "timeout" or "error"
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def reward(self) -> float:
        return sum((turn.reward for turn in self.turns), 0.0)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("timeout", "error")

    @property
    def usable(self) -> bool:
        """Whether its reward means anything: the env held up, and the prompt left room for a reply."""
        return bool(self.turns) and not self.failed

    def transcript(self) -> str:
        """The conversation, for people to read."""
        lines = []
        for message in self.messages:
            extras = [f"[{key}] {value}" for key, value in message.items() if key not in ("role", "content") and value]
            text = "\n".join(filter(None, [*extras, message["content"]]))
            lines.append(f"{message['role']:>9}: " + text.replace("\n", "\n" + " " * 11))
        return "\n".join(lines)

    def to_json(self) -> str:
        turns = [vars(turn) for turn in self.turns]
        return json.dumps({"group": self.group, "reward": self.reward, **vars(self), "turns": turns}, default=str)

    @classmethod
    def from_json(cls, line: str) -> "Episode":
        record = json.loads(line)
        del record["reward"]
        return cls(**{**record, "turns": [Turn(**turn) for turn in record["turns"]]})
