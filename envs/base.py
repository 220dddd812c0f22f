"""The interface between the rollout loop and an environment."""

import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from episode import Episode
from verbatim.redaction import ENDPOINT_KEY_PREFIX
from verbatim.user_error import UserError

Message = dict[str, Any]
Row = dict[str, Any]


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None  # why the call could not be read; name and arguments are then empty


@dataclass
class Reply:
    text: str  # all that was sampled, less the end-of-turn token
    content: str  # the text without reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class Step:
    reward: float = 0.0
    done: bool = False
    observation: str | list[Message] = ""  # a string is a user message
    metrics: dict[str, float] = field(default_factory=dict)
    context: list[Message] | None = None  # if given, the next prompt is rendered from these messages alone
    # The env's own notes on this turn, for estimators and for the episode files. They must survive pickling.
    info: dict[str, Any] = field(default_factory=dict, kw_only=True)
    role: str = field(default="", kw_only=True)  # who gave the reply that this step answers; `reward` is that role's
    trained: bool = field(default=True, kw_only=True)  # if false, that reply has no loss, and is in no average
    role_rewards: dict[str, float] = field(default_factory=dict, kw_only=True)  # each goes to that role's last turn


@dataclass(frozen=True)
class Limits:
    """An env's own limits. Where the run has that limit too, the lower holds. `max_turns` replaces the default."""

    max_turns: int | None = None
    max_turn_tokens: int | None = None
    max_context_tokens: int | None = None


@dataclass
class GroupInfo:
    """What `score_group` can know besides the episodes."""

    replies: list[list[Reply]] = field(default_factory=list)  # for each episode, one for each turn
    rendered_prompt: str = ""  # the first episode's first prompt, as the model saw it
    env_processes: int = 0  # from --env-processes
    step: int = 0  # how many steps are finished
    last_step: int = 0
    is_evaluation: bool = False
    reward_weights: list[float] | None = None  # from --reward-weights
    seed: int = 0  # it differs between groups, and is the same when a run is repeated


class Env:
    """One object per episode, built with --env-kwargs. Its methods, but for `tasks` and `check`, may be async."""

    tools: Sequence[Callable[..., Any] | dict[str, Any]] = ()  # functions or JSON schemas, read after `reset`
    # True gives each episode a worker process, and False a thread. None leaves that to --env-processes.
    own_process: bool | None = None
    limits: Limits = Limits()  # read after `reset`, so it may depend on the task
    # True gives a row of a data file every column of that file, with None where it has no value.
    wants_null_cells: bool = False

    @classmethod
    def tasks(cls, split: str) -> Sequence[Row]:
        """The "train" or "eval" tasks. It is also given the --env-kwargs that its signature names."""
        flag = "--data" if split == "train" else "--eval-data"
        raise UserError(f"{cls.__name__} has no {split} tasks of its own. Pass {flag}.")

    @classmethod
    def check(cls, task: Row) -> None:
        """Raise ValueError for a row of --data that this env cannot use. Runs on every row at start-up.

        It is also given the --env-kwargs that its signature names.
        """

    @classmethod
    def score_group(cls, task: Row, episodes: list[Episode]) -> Any:
        """A reward to add for each episode of a finished group. Failed episodes are left out. It may be async.

        In place of a number, an entry may be a Step, which adds metrics too, or an exception, which fails that episode.
        It is also given the --env-kwargs that its signature names, and a GroupInfo if it has an argument `group`.
        """
        return None

    @classmethod
    def hint(cls, task: Row, episodes: list[Episode]) -> Any:
        """For each episode of a finished group, a text that only its teacher sees, or None. Called as `score_group` is.

        An env that has this method is taught by the starting model, unless there is a --teacher.
        """
        return None

    @classmethod
    def check_reward_weights(cls, weights: list[float]) -> None:
        """Runs at start-up if --reward-weights is given."""
        raise UserError(f"--reward-weights is for a list of reward functions, and {cls.__name__} is not one.")

    def reset(self, task: Row) -> list[Message] | Awaitable[list[Message]]:
        """The opening messages."""
        raise NotImplementedError(f"{type(self).__name__} needs a reset(task) method")

    def step(self, reply: Reply) -> Step | Awaitable[Step]:
        raise NotImplementedError(f"{type(self).__name__} needs a step(reply) method")

    def cut_short(self, stop_reason: str) -> Any:
        """A last reward or Step, or None, when a limit has ended the episode: "max_turns" or "context"."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Always called, also after an error or a timeout, unless the env's worker process was killed."""
        return None


# ---- Agents: programs that have their own loop, and call the model through OpenAI's API ----


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent reaches the model. The key ends with the episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str

    def model_for(self, role: str, trained: bool = True) -> str:
        """The `model` to send with a call that is this role's."""
        name = f"{self.model}@{quote(role, safe='')}"
        return name if trained else f"{name}@untrained"


class AgentEnv(Env):
    """Write `run`. Each call that it makes to the endpoint is a turn of the episode."""

    def reset(self, task: Row) -> Any:
        """It runs before `run`, and need not be written. What it returns is not used."""
        return []

    def run(self, task: Row, endpoint: Endpoint) -> Any:
        """The reward, a dict of named parts as `ToolEnv.score` gives, or a dict of rewards by role. May be async."""
        raise NotImplementedError(f"{type(self).__name__} needs a run(task, endpoint) method")


def new_key() -> str:
    return ENDPOINT_KEY_PREFIX + secrets.token_hex(24)


def bypass_proxy(host: str) -> None:
    """Clients obey HTTP_PROXY even for loopback, which would send each prompt and its key to the proxy."""
    from urllib.request import getproxies_environment  # It is slow to import, and every run imports this file.

    proxies = getproxies_environment()
    if proxies.keys() & {"http", "all"} and proxies.get("no") != "*":
        hosts = ",".join(filter(None, [proxies.get("no"), host]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


# ---- Images in messages ----


def is_image_part(part: Any) -> bool:
    """transformers, OpenAI's two APIs and Qwen's data each write one differently."""
    if not isinstance(part, dict):
        return False
    return part.get("type") in ("image", "image_url", "input_image") or ("image" in part and "type" not in part)


def image_part(part: dict[str, Any]) -> dict[str, Any]:
    """In the one form that is used here. Its image is None if the part only marks a place."""
    sources = [part.get(key) for key in ("image", "image_url", "url", "path", "bytes")]
    source = next((source for source in sources if source is not None), None)
    if isinstance(source, dict) and "url" in source:
        source = source["url"]
    return {"type": "image", "image": source}


def image_sources(messages: list[Message]) -> list[Any]:
    """What each image of these messages is given as, in their order."""
    sources: list[Any] = []
    for message in messages:
        sources += message.get("images") or ()  # Ollama keeps them beside the content.
        content = message.get("content")
        if isinstance(content, list):
            sources += [image_part(part)["image"] for part in content if _is_image_in(message, part)]
    return sources


def _is_image_in(message: Message, part: Any) -> bool:
    """A tool may return a list of records, one of whose keys happens to be "image"."""
    return is_image_part(part) and ("type" in part or message.get("role") != "tool")
