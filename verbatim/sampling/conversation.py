"""An episode's conversation: its messages so far, and the prompt that the next reply is sampled from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from envs.base import Message, Reply, Row, Step
from episode import Context, Episode, Request, Turn, to_bytes
from verbatim.data.rows import prompt_identity
from verbatim.data.tasks import Task, content_hash
from verbatim.messages import joined_text
from verbatim.user_error import UserError
from verbatim.workers.calls import Opening, checked_messages

# Each running episode has a thread, and may hold a few files open. The usual limit on those is 1,024.
MAX_RUNNING_EPISODES = 256
# These hold where neither --max-turns nor the env sets a limit.
DEFAULT_TURNS = 4
DEFAULT_AGENT_CALLS = 50

Key = tuple[Any, ...]  # Seeds derive from it, so they do not depend on the rank or on timing.


@dataclass
class RolloutConfig:
    """How episodes are played. Each field but `top_p` is the flag of that name."""

    max_turns: int | None = None
    max_turn_tokens: int | None = None
    max_context_tokens: int = 4096
    temperature: float = 1.0
    top_p: float = 1.0
    stop: list[str] = field(default_factory=list)
    retokenize: bool = False
    single_message: bool = False
    env_timeout: float = 600.0
    env_processes: int = 0
    raw_prompts: bool = False
    agent_host: str = "127.0.0.1"

    def within(self, opening: Opening) -> "RolloutConfig":
        """These settings for one episode. Where both a flag and the env set a limit, the lower one holds."""
        lowest: dict[str, Any] = {}
        for name, own_limit in vars(opening.limits).items():
            lowest[name] = min(filter(None, [own_limit, getattr(self, name)]), default=None)
        if lowest["max_turns"] is None:
            lowest["max_turns"] = DEFAULT_AGENT_CALLS if opening.is_agent else DEFAULT_TURNS
        return replace(self, **lowest)

    def room_after(self, prompt_length: int) -> int:
        """The most tokens that a reply to such a prompt may have."""
        room = self.max_context_tokens - prompt_length
        return min(room, self.max_turn_tokens or room)


@dataclass
class Group:
    """`size` episodes of one task, yet to be played. Each one's key is the group's, and then its number."""

    task: Task
    key: Key
    size: int
    is_evaluation: bool = False
    # For a restart, an earlier episode's turns. All but the last are given, and sampling starts from the last's prompt.
    recorded: Sequence[Turn] = ()


class Conversation:
    """Fills in an episode's messages and turns. `template` is a `ChatTemplate`."""

    def __init__(
        self, episode: Episode, row: Row, key: Key, opening: Opening, template: Any, config: RolloutConfig
    ) -> None:
        self._key = key
        self._episode = episode
        self._template = template
        self._config = config
        self.prompt: list[int] = []
        self._is_appended = False  # Such a prompt is no rewrite, though it may leave out the last turn's stop token.
        episode.tools = opening.tools
        messages = opening.messages
        has_text_prompt = opening.is_text or (isinstance(row, dict) and isinstance(prompt_identity(row), str))
        self.is_raw = config.raw_prompts and has_text_prompt
        self._start_context(messages)
        # A reader of the log can tell the task's own worked examples from replies, but not those that the env added.
        has_examples = any(message["role"] == "assistant" for message in messages[: self._opening_length])
        self._has_env_examples = has_examples and messages != prompt_identity(row)

    @property
    def messages(self) -> list[Message]:
        """Those since the env last replaced the context."""
        return self._episode.messages[self._start :]

    @property
    def has_room(self) -> bool:
        return len(self.prompt) < self._config.max_context_tokens

    def request(self) -> Request:
        """What to ask of the engine for the next reply."""
        config = self._config
        max_tokens = config.room_after(len(self.prompt))
        seed = content_hash([*self._key, len(self._episode.turns)]) >> 1  # Engines take a signed 64-bit seed.
        images = getattr(self.prompt, "images", ())
        return Request(self.prompt, max_tokens, seed, config.temperature, config.top_p, images=images)

    def given_turn(self, recorded: Sequence[Turn]) -> Turn | None:
        """For a restart, the recorded turn that comes next, or None once it is time to sample."""
        number = len(self._episode.turns)
        if number >= len(recorded):
            return None
        turn = recorded[number]
        images = list(getattr(self.prompt, "images", ())) or None
        if to_bytes(self.prompt) != turn.ids.prompt() or images != turn.images:
            raise UserError(
                f"a restart failed, since the env answered otherwise than it did: turn {number} has another prompt "
                "now. To be restarted, an env must take all its randomness from the task's row."
            )
        if number == len(recorded) - 1:
            return None
        return replace(turn, reward=0.0, info={}, role="", trained=False, given=True, images=images)

    def add_reply(self, turn: Turn) -> Reply:
        """Record a turn that the engine has sampled. Returns it as the env gets it."""
        episode = self._episode
        number = len(episode.turns)
        episode.add_turn(turn)
        if self._is_appended:
            turn.rewritten = False
        prefill = episode.messages.pop() if self._has_prefill else None
        reply, message = self._template.parse(turn, episode.tools, self._config.stop, number, prefill)
        if episode.contexts or self._has_env_examples:
            episode.contexts.append(Context(self._start, reply=len(episode.messages)))
        episode.messages.append(message)
        return reply

    def add_observation(self, step: Step) -> None:
        """Record the env's answer to the last reply, and make the next prompt."""
        episode = self._episode
        if step.context is not None:
            context = self._checked(step.context)
            episode.contexts = episode.turn_contexts()
            if step.observation:
                episode.messages += self._checked(step.observation)  # It is logged, and not shown.
            self._start_context(context)
            return

        observed = self._checked(step.observation)
        if any(message["role"] == "assistant" for message in observed):
            episode.contexts = episode.turn_contexts()  # From here on, the roles no longer show which were sampled.
        if self._config.retokenize and not self.is_raw:
            self.prompt = self._template.prompt(self.messages + observed, episode.tools)
            self._has_prefill = observed[-1]["role"] == "assistant"
        else:
            self.prompt = self._appended(observed)
            self._is_appended = True
            self._has_prefill = False  # An assistant's message that is appended is a whole one.
        episode.messages += observed

    def _start_context(self, messages: list[Message]) -> None:
        self._start = len(self._episode.messages)  # The model sees the episode's messages from here on.
        self._episode.messages += messages
        self._has_prefill = messages[-1]["role"] == "assistant"  # The next reply then goes on from that message.
        self._opening_length = len(messages) - 1 if self._has_prefill else len(messages)
        self._is_appended = False
        if self.is_raw:
            self.prompt = self._template.raw_prompt(joined_text(messages))
        else:
            self.prompt = self._template.opening_prompt(messages, self._episode.tools)

    def _appended(self, observed: list[Message]) -> list[int]:
        """The last turn's very ids, and then the observation."""
        turn = self._episode.turns[-1]
        if self._config.single_message or self.is_raw:  # A raw prompt has no messages to put around a reply.
            return self._template.continued(turn, observed)
        *history, reply = self.messages
        return self._template.appended(turn, history, self._opening_length, observed, self._episode.tools, reply)

    def _checked(self, given: Any) -> list[Message]:
        return checked_messages(given, "step", self._episode.messages)
