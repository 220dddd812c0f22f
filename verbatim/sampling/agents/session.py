"""Turning an agent's calls into requests for the engine, and their turns into its answers."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from envs import Message, Reply
from envs.messages import image_sources
from envs.tasks import content_hash
from episode import Request, Turn
from verbatim.compact_ids import to_bytes
from verbatim.console import say
from verbatim.sampling.agents.calls import Answer, Choice, ModelCall, Refusal
from verbatim.sampling.agents.line import Asked, Line
from verbatim.sampling.agents.record import Record
from verbatim.stamp import hash_ids
from verbatim.user_error import UserError

_said: set[str] = set()  # Each note is given once.


class Settings(Protocol):
    """What this package needs of a `RolloutConfig`."""

    max_turns: int
    max_turn_tokens: int
    max_context_tokens: int
    temperature: float
    top_p: float
    stop: list[str]
    agent_host: str


@dataclass
class _Sampling:
    """A call whose replies are with the engine."""

    call: ModelCall
    asked: Asked
    messages: list[Message]
    seeds: dict[int, int] = field(default_factory=dict)  # By the number of each request.
    turns: dict[int, Turn] = field(default_factory=dict)


class Session:
    """`key` is the job's, from which seeds derive. `template` is a `ChatTemplate`."""

    def __init__(self, key: tuple[Any, ...], line: Line, record: Record, template: Any, settings: Settings) -> None:
        self._key = key
        self._line = line
        self._record = record
        self._template = template
        self._settings = settings
        self._sampling: dict[int, _Sampling] = {}  # By the number of each request.
        self._draws: Counter[int] = Counter()  # How many replies each distinct request has had.
        self._answers: dict[str, tuple[int, int]] = {}  # By id: its turn, and how many instructions it had.
        self._turn_count = 0
        self._calls = 0
        self._parallel_calls = 0
        self._ignored_settings = 0
        self._surplus: list[tuple[Asked, Refusal]] = []  # Calls beyond --max-turns that have not been told so yet.
        self.limit: Refusal | None = None  # It is set while the newest call is one that a limit refused.
        self.full_contexts: list[Refusal] = []  # Each refusal of a call that was too long.

    def start_calls(self) -> dict[int, Request]:
        """The requests for the calls that have arrived. A call that cannot be sampled is refused here."""
        requests: dict[int, Request] = {}
        max_turns = self._settings.max_turns
        for call, asked in self._line.take():
            if self._calls >= max_turns:
                self.limit = Refusal(f"the episode has made all {max_turns} calls of --max-turns.", "max_turns")
                self._surplus.append((asked, self.limit))
                continue
            try:
                requests |= self._start(call, asked)
            except Refusal as refusal:
                self._line.answer(asked, refusal)
        # That refusal may end the agent. It waits for the calls within the limit, which would otherwise be lost.
        while self._surplus and not self._sampling:
            self._line.answer(*self._surplus.pop())
        return requests

    def finish_calls(self, turns: dict[int, Turn]) -> None:
        for number, turn in turns.items():
            sampling = self._sampling.pop(number)
            sampling.turns[number] = turn
            if len(sampling.turns) == len(sampling.seeds):
                self._answer(sampling)

    def metrics(self) -> dict[str, float]:
        return {
            "endpoint_calls": self._calls,
            "endpoint_parallel_calls": self._parallel_calls,
            "endpoint_retries": self._line.retries,
            "endpoint_ignored_settings": self._ignored_settings,
            "endpoint_changed_replies": self._record.changed_replies,
            "endpoint_branch_tokens": self._record.branch_tokens,
        }

    def _start(self, call: ModelCall, asked: Asked) -> dict[int, Request]:
        settings = self._settings
        messages = self._with_pictures([*call.instructions, *self._earlier_messages(call), *call.messages])
        prompt = self._prompt(call, messages)
        room = settings.max_context_tokens - len(prompt)
        if room < 1:
            self.limit = _context_is_full(settings.max_context_tokens, len(prompt))
            self.full_contexts.append(self.limit)
            raise self.limit
        self._count(call)
        self._record.count_branch(messages, to_bytes(prompt))

        max_tokens = min(call.max_tokens or settings.max_turn_tokens, settings.max_turn_tokens, room)
        # A seed comes from what is asked, and not from when, so the order of calls in parallel does not change it.
        images = getattr(prompt, "images", ())
        identity = content_hash([len(prompt), hash_ids(prompt), max_tokens, call.stop, call.samples, *images])
        sampling = _Sampling(call, asked, messages)
        requests = {}
        for _ in range(call.samples):
            number = self._draws.total()
            seed = content_hash([*self._key, identity, self._draws[identity]]) >> 1
            self._draws[identity] += 1
            sampling.seeds[number] = seed
            self._sampling[number] = sampling
            requests[number] = Request(
                list(prompt), max_tokens, seed, settings.temperature, settings.top_p, call.stop, images
            )
        return requests

    def _earlier_messages(self, call: ModelCall) -> list[Message]:
        if call.previous_answer is None:
            return []
        if call.previous_answer not in self._answers:
            raise Refusal("this episode has no such response.", "previous_response_not_found", "previous_response_id")
        turn_number, instruction_count = self._answers[call.previous_answer]
        return self._record.messages_through(turn_number)[instruction_count:]

    def _with_pictures(self, messages: list[Message]) -> list[Message]:
        if not image_sources(messages):
            return messages
        from envs.pictures import with_pictures

        try:
            return with_pictures(messages, self._record.all_messages())
        except UserError as error:
            raise Refusal(str(error), "invalid_image", param="messages") from None

    def _prompt(self, call: ModelCall, messages: list[Message]) -> list[int]:
        """A last message of the assistant's is a finished one here, as it is for OpenAI."""
        try:
            if call.tools:
                self._template.checked_tool_format()
            return self._template.encode(self._template.render(messages, call.tools), messages)
        except UserError as error:
            raise Refusal(str(error), param="messages") from None
        except (RecursionError, TypeError) as error:
            raise Refusal(f"the messages cannot be rendered: {error}", param="messages") from None

    def _count(self, call: ModelCall) -> None:
        self.limit = None
        self._calls += 1
        if self._sampling:
            self._parallel_calls += 1
        if call.ignored:
            self._ignored_settings += 1
            say_once(
                "ignored",
                f"note: the agent sets {', '.join(call.ignored)}. The endpoint ignores such settings, since the "
                "trainer must see what was sampled. endpoint_ignored_settings counts the calls that have any.",
            )

    def _answer(self, sampling: _Sampling) -> None:
        call = sampling.call
        turns = [sampling.turns[number] for number in sampling.seeds]
        seeds = list(sampling.seeds.values())
        choices = [self._choice(turn, call, seed) for turn, seed in zip(turns, seeds, strict=True)]
        answer = Answer(f"{seeds[0]:016x}", int(time.time()), len(turns[0].prompt_ids), choices)
        if not self._line.answer(sampling.asked, answer):
            return  # The agent has ended without it, so it had no part in the reward.
        self._answers[answer.id] = (self._turn_count, len(call.instructions))
        for turn, choice in zip(turns, choices, strict=True):
            self._record.add(turn, sampling.messages, call.tools, choice.message)
            self._turn_count += 1

    def _choice(self, turn: Turn, call: ModelCall, seed: int) -> Choice:
        template = self._template
        tools = call.tools if call.reads_calls else None
        stop = [*self._settings.stop, *call.stop]
        reply, _ = template.parse(turn, tools, stop)
        if any(one.error for one in reply.tool_calls):
            reply, _ = template.parse(turn, None, stop)  # The API has no form for a broken call but text.
        reasoning_tokens = len(template.codec.encode(reply.reasoning, continues=True)) if reply.reasoning else 0
        message = _as_message(reply, call.stop, seed)
        count = turn.sampled_count
        return Choice(message, turn.finish_reason == "length", count, min(reasoning_tokens, count))


def _as_message(reply: Reply, stop_strings: list[str], seed: int) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    # OpenAI's API leaves out the stop string that ended a reply. It is still trained.
    last_part = "reasoning_content" if reply.reasoning and not reply.content else "content"
    for stop in sorted(stop_strings, key=len, reverse=True):  # One may be the end of another.
        if reply.text.endswith(stop):
            message[last_part] = message[last_part].removesuffix(stop.strip()).rstrip()
            break
    for index, call in enumerate(reply.tool_calls):
        id = f"c{(seed + index) % 10**8:08d}"  # It does not depend on the order of calls, since prompts may show it.
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    return message


def _context_is_full(limit: int, length: int) -> Refusal:
    """Agent libraries know this error by its code, or by these words of its message."""
    message = f"This model's maximum context length is {limit} tokens. However, your messages have {length} tokens."
    return Refusal(message, "context_length_exceeded", param="messages")


def say_once(name: str, note: str) -> None:
    if name not in _said:
        _said.add(name)
        say(note)
