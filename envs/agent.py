"""An env for a program that has its own loop, and calls the model through OpenAI's API."""

import os
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

from envs.base import Env, Row

_KEY_PREFIX = "sk-verbatim-"


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent reaches the model. The key ends with the episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


class AgentEnv(Env):
    """Write `run`. Each call that it makes to the endpoint is a turn of the episode."""

    def reset(self, task: Row) -> Any:
        """It runs before `run`, and need not be written. What it returns is not used."""
        return []

    def run(self, task: Row, endpoint: Endpoint) -> Any:
        """The reward, or a dict of named parts as `ToolEnv.score` gives. May be async."""
        raise NotImplementedError(f"{type(self).__name__} needs a run(task, endpoint) method")


def _new_key() -> str:
    return _KEY_PREFIX + secrets.token_hex(24)


def _without_keys(text: str) -> str:
    """For text that may be printed or stored. An agent's error, for one, may quote its key."""
    return re.sub(rf"{_KEY_PREFIX}[0-9a-f]+", "[key]", text)


def _bypass_proxy(host: str) -> None:
    """Clients obey HTTP_PROXY even for loopback, which would send each prompt and its key to the proxy."""
    from urllib.request import getproxies_environment  # It is slow to import, and every run imports this file.

    proxies = getproxies_environment()
    if proxies.keys() & {"http", "all"} and proxies.get("no") != "*":
        hosts = ",".join(filter(None, [proxies.get("no"), host]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
