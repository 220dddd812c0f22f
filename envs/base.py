"""The interface between the rollout loop and an environment."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from episode import Episode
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


@dataclass(frozen=True)
class Limits:
    """An env's own limits. Each holds only where it is lower than its flag."""

    max_turns: int | None = None
    max_turn_tokens: int | None = None
    max_context_tokens: int | None = None


@dataclass
class GroupInfo:
    """What `score_group` can know besides the episodes."""

    replies: list[list[Reply]] = field(default_factory=list)  # for each episode, one for each turn
    rendered_prompt: str = ""  # the first episode's first prompt, as the model saw it
    env: Any = None  # one of the envs that played the group, now closed; for envs in worker processes, a stand-in
    env_processes: int = 0  # from --env-processes
    step: int = 0  # how many steps are finished
    last_step: int = 0
    is_evaluation: bool = False
    reward_weights: list[float] | None = None  # from --reward-weights
    seed: int = 0  # it differs between groups, and is the same when a run is repeated


class Env:
    """One object per episode, built with --env-kwargs. `reset`, `step` and `close` may each be async."""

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
        """Raise ValueError for a row of --data that this env cannot use. Runs on every row at start-up."""

    @classmethod
    def score_group(cls, task: Row, episodes: list[Episode]) -> Any:
        """A reward to add for each episode of a finished group. Failed episodes are left out. It may be async.

        In place of a number, an entry may be a Step, which adds metrics too, or an exception, which fails that episode.
        It is also given the --env-kwargs that its signature names, and a GroupInfo if it has an argument `group`.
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

    def close(self) -> Awaitable[None] | None:
        """Always called, also after an error or a timeout, unless the env's worker process was killed."""
        return None
