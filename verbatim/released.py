"""What only programs of earlier releases need. old_names.py leads them here, and nothing else of ours imports it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from verbatim import old_names


class TokenLoss:
    """The policy's loss, for programs that pass their own to `Policy.score`. Each of `columns` is [tokens]."""

    def __init__(self, objective: Any, device: torch.device, **columns: Tensor | None) -> None:
        self.objective = objective
        self.columns = {name: column.float().to(device) for name, column in columns.items() if column is not None}

    def __call__(self, logprobs: Tensor, entropy: Tensor, tokens: Tensor) -> Tensor:
        known = old_names.find("losses:Tokens")(
            logprobs=None,
            old_logprobs=self.columns.get("old"),
            advantages=self.columns["advantages"],
            episode_log_ratio=self.columns["episode_log_ratio"],
            sampler_logprobs=self.columns["sampler"],
            reference_logprobs=self.columns.get("reference"),
        )
        policy_loss = old_names.find("update:_policy_loss")
        return policy_loss(self.objective, known, self.columns["weights"], logprobs, entropy, tokens)


class Reader(Protocol):
    """What `score_group` needs of a `ChatTemplate`."""

    codec: Any

    def parse(self, turn: Any, tools: Any, stop_strings: Any, number: int, prefill: Any) -> Any: ...


class Settings(Protocol):
    """What an agent's episode needs of a `RolloutConfig`."""

    max_turns: int
    max_turn_tokens: int
    max_context_tokens: int
    temperature: float
    top_p: float
    stop: list[str]
    agent_host: str
