"""Learning how a template writes tool calls, and what it puts after them.

The templates that comments name, such as gptoss, are files in the chat_templates folder of the trl package.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from envs import Message
from verbatim.templates.call_forms import find_spelling
from verbatim.templates.markup import after, before, common_end, common_start, tags
from verbatim.templates.probe_messages import (
    ASK,
    ASSISTANT,
    CALL,
    CALL_ID,
    CALLER,
    NAME,
    SAY,
    SEE,
    TOOLS,
    USER,
    VALUE,
    caller,
    observation,
)
from verbatim.templates.reasoning import Reasoning
from verbatim.templates.round_trip import SAMPLE_TOOLS, Parser, choose_parser

_RESULT = observation("tool")


class CallProbe:
    """`attempt(messages, tools, add_generation_prompt)` returns the render, or nothing if the template refuses."""

    def __init__(self, attempt: Callable[..., str], reasoning: Reasoning) -> None:
        self._attempt = attempt
        self._reasoning = reasoning
        prompt = self._prompt([USER])
        self._generation_prompt = after(prompt, ASK)
        self._ordinary = after(self._prompt([USER, ASSISTANT, observation("user")]), ASK)
        finished = self._finished([USER, CALLER])
        two_calls = self._finished([USER, caller(CALL, CALL)])

        # smollm2 shows no tools, lfm2 shows tools but not calls, and llama3_1 shows only one call in a message.
        self.shows_tools = NAME in prompt
        self.shows_calls = VALUE in finished
        self.is_parallel = two_calls.count(VALUE) > finished.count(VALUE)
        self.spelling = find_spelling(prompt) if self.shows_tools and not self.shows_calls else None

        answered = self._prompt([USER, CALLER, _RESULT])

        # `ending` follows a message's last call. It is that of any reply, or else a tag of its own, which is `stop`.
        after_value = after(finished, VALUE)
        closing = after(self._finished([USER, ASSISTANT]), SAY)
        self.ending = common_end(after_value, closing)
        self.ending_of_text = closing.removesuffix(self.ending)  # Only a reply with no call has this before it.
        self.stop = ""
        before_result = before(after(answered, VALUE).removeprefix(after_value), SEE)
        next_message_stops = not closing.strip() and tags(before_result)  # glm4moe ends on <|observation|>.
        if not self.ending.strip() and not next_message_stops:
            # gptoss ends a call with <|call|>, and gemma4 with <|tool_response>.
            for tag in tags(after_value)[-1:]:
                if after_value.rstrip().endswith(tag) and after(two_calls, ASK).count(tag) <= 1:
                    self.stop = tag
                    self.ending = tag + after(after_value, tag)

        gives_turn = bool(self.stop) or self._gives_turn(answered)
        self.shows_results = self.shows_calls and SEE in after(answered, VALUE) and gives_turn

        # `_tail` goes from a call's last value to that ending, and `gap` from there to the call's result.
        self._tail = after_value.removesuffix(self.ending).rstrip()
        self.gap = before(after(answered, VALUE), SEE).removeprefix(self._tail) if self.shows_results else ""

        # Nemotron Nano writes a last message's content and its calls as two turns, but not an earlier message's.
        with_content = self._finished([USER, {**CALLER, "content": SAY}])
        before_call = before(after(with_content, SAY), VALUE)
        self.splits_last_message = bool(tags(closing)) and VALUE in after(with_content, SAY) and closing in before_call

        # Command R7B numbers the results over the whole conversation.
        earlier = [caller({**CALL, "id": "c00000001"}), {**_RESULT, "tool_call_id": "c00000001"}]
        answered_later = self._prompt([USER, *earlier, CALLER, _RESULT])
        self.counts_calls = self.shows_results and after(answered_later, VALUE) != after(answered, VALUE)

    @cached_property
    def parser(self) -> tuple[str, Parser] | None:
        """The name of the format, and what reads it. It is None if no parser passes the round trip."""
        if not self.shows_calls and not self.spelling:
            return None
        ordinary = self._ordinary + self._reasoning.opener + self._reasoning.closer
        return choose_parser(self.write, ordinary, is_parallel=self.is_parallel or bool(self.spelling))

    def write(self, calls: list[dict[str, Any]]) -> str:
        """The calls as a model would write them, after any reasoning and before the token that ends its turn."""
        if self.spelling:
            return self.spelling.write(calls)
        messages = [USER, caller(*calls)]
        # Command R+ cannot list the sample's schemas, since their object does not say what it holds.
        render = self._finished(messages, SAMPLE_TOOLS) or self._finished(messages)
        return self.reply_in(render).removesuffix(self.ending)

    def reply_in(self, render: str) -> str:
        """What the model would write, in a render of the probe's user and a reply that has no reasoning."""
        text = after(render, ASK)
        if text.startswith(self._generation_prompt):
            text = text.removeprefix(self._generation_prompt)
        else:
            headers = [common_start(text, other) for other in (self._generation_prompt, self._ordinary)]
            text = text.removeprefix(max(headers, key=len))

        # qwen3 and Command R7B write a block of reasoning even when it is empty.
        block, closed, rest = text.partition(self._reasoning.closer.strip())
        is_empty = block.strip() in ("", self._reasoning.opener.strip())
        if closed and is_empty:
            text = rest.lstrip()
        if self._reasoning.is_channel:  # inkling writes a message for the content even when that is empty.
            text = text.removeprefix(self._reasoning.content_opener + self._reasoning.closer)
        return text

    def tail_of(self, last_call: dict[str, Any]) -> str:
        """What the model itself writes after the last value of a message's last call."""
        return self._tail.replace(NAME, last_call["function"]["name"]).replace(CALL_ID, str(last_call["id"]))

    def _gives_turn(self, answered: str) -> bool:
        """Whether the prompt after a result leads into a reply. deepseekv3 goes on with no header."""
        if answered != self._finished([USER, CALLER, _RESULT]):
            return True
        replied = self._finished([USER, CALLER, _RESULT, ASSISTANT])
        header = before(after(replied, SEE), SAY).removeprefix(after(answered, SEE).rstrip())
        for marker in (self._reasoning.opener, self._reasoning.closer, self._reasoning.content_opener):
            header = header.replace(marker.strip(), "")
        return SAY in replied and not header.strip()

    def _prompt(self, messages: list[Message]) -> str:
        return self._attempt(messages, TOOLS, True)

    def _finished(self, messages: list[Message], tools: list[dict[str, Any]] = TOOLS) -> str:
        return self._attempt(messages, tools, False)
