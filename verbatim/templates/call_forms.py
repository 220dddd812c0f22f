"""The shape in which a template wants a message's calls, and how to spell them where it writes none itself."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envs import Message
from verbatim.templates.markup import after
from verbatim.templates.probe_messages import ASK, CALL_ID, CALLER, NAME, USER, VALUE, call, caller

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
            arguments = json.dumps(arguments, ensure_ascii=False)
        if self.names_in_ids and not str(id).startswith(f"functions.{name}:"):
            id = f"functions.{name}:{number}"
        elif self.short_ids and not _SHORT_ID.fullmatch(str(id)):
            id = f"d{number:08d}"
        return call(name, arguments, id)


def find_call_form(finished: Callable[[list[Message]], str]) -> CallForm:
    """`finished` renders a conversation with tools, and gives nothing if the template refuses it."""

    def written(message: Message, form: CallForm) -> str:
        return after(finished(form.applied([USER, message])), ASK)

    as_object = written(CALLER, CallForm())
    as_text = written(CALLER, CallForm(arguments_as_text=True))
    prints_python_dict = str({"x": VALUE}) in as_object
    needs_text = VALUE not in as_object or prints_python_dict
    form = CallForm(arguments_as_text=needs_text and json.dumps({"x": VALUE}) in as_text)

    sample = written(CALLER, form)
    with_long_id = written(caller(call(NAME, {"x": VALUE}, id="call_of_any_length")), form)
    return CallForm(
        arguments_as_text=form.arguments_as_text,
        names_in_ids=CALL_ID in sample and NAME not in sample,
        short_ids=VALUE in sample and not with_long_id,
    )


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
    "<|start_of_role|>available_tools": _json_objects("<|tool_call|>[", ", ", "]"),  # Granite 3.2 and 3.3
    "<|start_of_role|>tools": _json_objects("<|tool_call|>[", ", ", "]"),  # Granite 3.1
    "<|tool_call|>": _json_objects("<|tool_call|>[", ", ", "]"),
    "<tool_calls>": _json_objects("<tool_calls>\n", "\n", "\n</tool_calls>"),  # MiniMax M1
    "<TOOLCALL>": _json_objects("<TOOLCALL>[", ", ", "]</TOOLCALL>"),  # Llama Nemotron
    "<tool_call>": _json_objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
}


def find_spelling(prompt_with_tools: str) -> Spelling | None:
    for sign, spelling in _SPELLINGS.items():
        if sign in prompt_with_tools:
            return spelling
    return None
