"""The small conversations that a template is probed with, and the means to compare their renders."""

import os
import re
from typing import Any

from envs.base import Message

# Words that no template writes itself, so finding one in a render shows where that part of a message went.
ASK = "verbatimask"  # what the user says first
SAY = "verbatimsay"  # the assistant's reply
SEE = "verbatimsee"  # an observation
THINK = "verbatimthink"  # reasoning
VALUE = "verbatimvalue"  # an argument of a tool call
NAME = "verbatimname"  # the name of a tool
CALL_ID = "c00000000"

# qwen3 reads the first, gptoss the third, and Command R7B the last.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")


def tool(name: str, types: dict[str, str]) -> dict[str, Any]:
    """A schema, from the type of each argument."""
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name: str, arguments: Any, id: str = CALL_ID) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def caller(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def observation(role: str, content: str = SEE) -> Message:
    message = {"role": role, "content": content}
    if role == "tool":
        return {**message, "name": NAME, "tool_call_id": CALL_ID}
    return message


USER = {"role": "user", "content": ASK}
ASSISTANT = {"role": "assistant", "content": SAY}
TOOLS = [tool(NAME, {"x": "string"})]
ARGUMENTS = TOOLS[0]["function"]["parameters"]
CALL = call(NAME, {"x": VALUE})
CALLER = caller(CALL)


# ---- Comparing renders piece by piece, so that a cut never falls inside a tag or a word ----

_TAG = r"<[^<>\n]+>|\[/?[A-Z_]{2,}\]|◁/?\w+▷"

# White space that is never given back. Two of \s* side by side would take quadratic time on a long run of spaces.
SPACE = r"\s*+"


def pieces(text: str) -> list[str]:
    """Tags, words and single characters."""
    return re.findall(rf"{_TAG}|\w+|.", text, re.DOTALL)


def tags(text: str) -> list[str]:
    return re.findall(_TAG, text)


def common_start(first: str, second: str) -> str:
    return "".join(os.path.commonprefix([pieces(first), pieces(second)]))


def common_end(first: str, second: str) -> str:
    shared = os.path.commonprefix([pieces(first)[::-1], pieces(second)[::-1]])
    return "".join(reversed(shared))


def before(text: str, marker: str) -> str:
    """The text before the first `marker`, or all of it if there is no marker."""
    return text.partition(marker)[0]


def after(text: str, marker: str) -> str:
    """The text after the last `marker`, or nothing if there is no marker."""
    _, found, rest = text.rpartition(marker)
    return rest if found else ""


def loose_pattern(text: str) -> str:
    """A regex for the text, with any white space between its pieces, and any number where it has one."""
    parts = []
    for piece in pieces(text):
        if piece.isdigit():
            parts.append(r"\d+")
        elif not piece.isspace():
            parts.append(re.escape(piece))
    return SPACE.join(parts)
