"""Environments deal in text and messages, never tokens. Nothing here imports torch."""

from envs.base import AgentEnv, Endpoint, Env, GroupInfo, Limits, Message, Reply, Step, ToolCall
from envs.tools import ToolEnv, Unavailable

__all__ = [
    "AgentEnv",
    "Endpoint",
    "Env",
    "GroupInfo",
    "Limits",
    "Message",
    "Reply",
    "Step",
    "ToolCall",
    "ToolEnv",
    "Unavailable",
    "load",
]


def load(name: str) -> type[Env]:
    """The class for a name that --env takes."""
    from verbatim import loading  # It imports envs.base, and so this file, first.

    return loading.load(name)
