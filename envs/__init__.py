"""Environments deal in text and messages, never tokens. Nothing here imports torch."""

from pkgutil import resolve_name
from typing import Any

from envs.base import AgentEnv, Endpoint, Env, GroupInfo, Limits, Message, Reply, Step, ToolCall
from envs.tools import ToolEnv
from verbatim import old_names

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
    "load",
]


def __getattr__(name: str) -> Any:
    """`load` belongs to the package, which imports this one, so it is found when it is first asked for."""
    if name == "load":
        return resolve_name("verbatim.workers.loading:load")
    return old_names.look_up(__name__, name)
