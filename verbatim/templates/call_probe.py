"""Learning how a template writes tool calls, and what it puts after them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from envs.base import Message
from verbatim.templates.derived_parser import NEXT_ID, SAMPLE_TOOLS, Parser, choose_parser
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
    after,
    before,
    call,
    caller,
    common_end,
    common_start,
    observation,
    tags,
)
from verbatim.templates.reasoning import Reasoning

# ---- The shape in which a template wants a message's calls, and how to spell them where it writes none itself ----

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallForm:
    arguments_as_text: bool = False  # Apertus joins them to other strings, so they must be JSON text.
    names_in_ids: bool = False  # Kimi K2 writes only a call's id, which must be functions.NAME:NUMBER.
    short_ids: bool = False  # Mistral takes only ids of nine letters and digits.

    def new_ids(self, names: list[str], turn: int, text: str) -> list[str]:
        """An id for each call of a sampled reply. `names` are those of its tools, and `text` holds the calls."""
        if not self.names_in_ids:
            return [f"c{turn % 10**4:04d}{index % 10**4:04d}" for index in range(len(names))]
        ids = []
        for index, name in enumerate(names):
            # A result is matched to its call by the id alone, so it must get the one that the model wrote.
            written = re.search(rf"functions\.{re.escape(name)}:\d+", text)
            if written:
                ids.append(written[0])
                text = text[written.end() :]
            else:
                ids.append(f"functions.{name}:{turn + index}")
        return ids

    def applied(self, messages: list[Message]) -> list[Message]:
        """The messages with their calls in this form. A result keeps the id of its call."""
        if self == CallForm():
            return messages
        formed = []
        unanswered: list[tuple[str, str]] = []  # Each call's id as it was given, and as it is written.
        count = 0
        for message in messages:
            if message.get("tool_calls"):
                given = message["tool_calls"]
                written = [self._formed(one, count + index) for index, one in enumerate(given)]
                count += len(given)
                unanswered = [(old["id"], new["id"]) for old, new in zip(given, written, strict=True)]
                message = {**message, "tool_calls": written}
            elif message["role"] == "tool" and unanswered:
                matching = [ids for ids in unanswered if ids[0] == message.get("tool_call_id")]
                ids = (matching or unanswered)[0]
                unanswered.remove(ids)
                message = {**message, "tool_call_id": ids[1]}
            formed.append(message)
        return formed

    def _formed(self, given: dict[str, Any], number: int) -> dict[str, Any]:
        name = given["function"]["name"]
        arguments = given["function"]["arguments"]
        id = given["id"]
        if self.arguments_as_text:
            arguments = _json(arguments)
        if self.names_in_ids and not str(id).startswith(f"functions.{name}:"):
            id = f"functions.{name}:{number}"
        elif self.short_ids and not _SHORT_ID.fullmatch(str(id)):
            id = f"d{number:08d}"
        return call(name, arguments, id)


def find_call_form(finished: Callable[[list[Message]], str]) -> CallForm:
    """The form of calls that a template takes. `finished` renders with tools, and gives "" if that is refused."""

    def written(message: Message, form: CallForm) -> str:
        return after(finished(form.applied([USER, message])), ASK)

    as_object = written(CALLER, CallForm())
    as_text = written(CALLER, CallForm(arguments_as_text=True))
    prints_python_dict = str({"x": VALUE}) in as_object
    needs_text = VALUE not in as_object or prints_python_dict
    form = CallForm(arguments_as_text=needs_text and json.dumps({"x": VALUE}) in as_text)

    sample = written(CALLER, form)
    with_long_id = written(caller(call(NAME, {"x": VALUE}, id="call_of_any_length")), form)
    names_in_ids = CALL_ID in sample and NAME not in sample
    short_ids = VALUE in sample and not with_long_id
    return replace(form, names_in_ids=names_in_ids, short_ids=short_ids)


@dataclass(frozen=True)
class Spelling:
    """Calls as text in a message's content. served.jinja writes them in the same way."""

    opening: str
    before_name: str
    after_name: str  # NUMBER in it stands for the call's place in the message.
    after_arguments: str
    separator: str
    closing: str
    keywords: bool = False  # The arguments are key=value, and not JSON.

    def write(self, calls: list[dict[str, Any]]) -> str:
        written = []
        for number, one in enumerate(calls):
            name = _json(one["function"]["name"])[1:-1]
            after_name = self.after_name.replace("NUMBER", str(number))
            arguments = self._arguments(one["function"]["arguments"])
            written.append(self.before_name + name + after_name + arguments + self.after_arguments)
        return self.opening + self.separator.join(written) + self.closing

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if not self.keywords:
            return _json(arguments)
        pairs = []
        for key, value in arguments.items():
            is_python_word = value is None or isinstance(value, bool)
            pairs.append(f"{key}={value if is_python_word else _json(value)}")
        return ", ".join(pairs)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_objects(opening: str, separator: str, closing: str) -> Spelling:
    return Spelling(opening, '{"name": "', '", "arguments": ', "}", separator, closing)


PLAIN_SPELLING = _json_objects("<tool_call>", "</tool_call>\n<tool_call>", "</tool_call>")
_GRANITE = _json_objects("<|tool_call|>[", ", ", "]")
_LFM2 = Spelling("<|tool_call_start|>[", "", "(", ")", ", ", "]<|tool_call_end|>", keywords=True)
_KIMI_K2 = Spelling(
    opening="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    after_name=":NUMBER<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    separator="",
    closing="<|tool_calls_section_end|>",
)

# Some templates show tools but never write a call, so there is nothing to derive a parser from. What their models
# write is told by a sign in the prompt.
_SPELLINGS = {
    "<|tool_list_start|>": _LFM2,
    "List of tools: [": _LFM2,
    "tool_declare<|im_middle|>": _KIMI_K2,
    "<|start_of_role|>available_tools": _GRANITE,  # Granite 3.2 and 3.3
    "<|start_of_role|>tools": _GRANITE,  # Granite 3.1
    "<|tool_call|>": _GRANITE,
    "<tool_calls>": _json_objects("<tool_calls>\n", "\n", "\n</tool_calls>"),  # MiniMax M1
    "<TOOLCALL>": _json_objects("<TOOLCALL>[", ", ", "]</TOOLCALL>"),  # Llama Nemotron
    "<tool_call>": _json_objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
}


def find_spelling(prompt_with_tools: str) -> Spelling | None:
    for sign, spelling in _SPELLINGS.items():
        if sign in prompt_with_tools:
            return spelling
    return None


# ---- The probe ----

_RESULT = observation("tool")


class CallProbe:
    """How a template shows tools, calls and their results.

    `attempt(messages, tools, add_generation_prompt)` returns the render, or nothing if the template refuses.
    """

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

        self.shows_results = self.shows_calls and SEE in after(answered, VALUE)

        # `_tail` goes from a call's last value to that ending, and `gap` from there to the call's result.
        self._tail = after_value.removesuffix(self.ending).rstrip()
        self.gap = before(after(answered, VALUE), SEE).removeprefix(self._tail) if self.shows_results else ""

        # Nemotron Nano writes a last message's content and its calls as two turns, but not an earlier message's.
        with_content = self._finished([USER, {**CALLER, "content": SAY}])
        before_call = before(after(with_content, SAY), VALUE)
        self.splits_last_message = bool(tags(closing)) and VALUE in after(with_content, SAY) and closing in before_call

        # Command R7B numbers the results over the whole conversation.
        earlier = [caller({**CALL, "id": NEXT_ID}), {**_RESULT, "tool_call_id": NEXT_ID}]
        answered_later = self._prompt([USER, *earlier, CALLER, _RESULT])
        self.counts_calls = self.shows_results and after(answered_later, VALUE) != after(answered, VALUE)

    @cached_property
    def parser(self) -> tuple[str, Parser] | None:
        """The name of the format and its parser, or None if no parser passes the round trip."""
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

    def _prompt(self, messages: list[Message]) -> str:
        return self._attempt(messages, TOOLS, True)

    def _finished(self, messages: list[Message], tools: list[dict[str, Any]] = TOOLS) -> str:
        return self._attempt(messages, tools, False)
