"""Environments deal in text and messages, never tokens. Nothing here imports torch."""

from envs.agent import AgentEnv, Endpoint
from envs.base import Env, GroupInfo, Limits, Message, Reply, Step, ToolCall
from envs.loading import load
from envs.tools import ToolEnv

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
