"""A reply's text to its reasoning, content and tool calls, in the formats that --tool-format can name.

vLLM's parsers are internal, and absent on macOS. Here a malformed call must come back as an error beside the good
ones, for the env to answer, so each format is a function from text to (content, calls). derived_parser.py makes
such a function for any other format.
"""

import re
from collections.abc import Callable
from typing import Any

from envs import ToolCall
from verbatim.templates.literals import read_json
from verbatim.templates.tagged_arguments import TaggedArguments, Tools, parameters_of

Parsed = tuple[str, list[ToolCall]]  # the content, and the calls

CUT_SHORT = "the tool call was cut short"

_MAX_DEPTH = 32  # Templates write nested values by recursion, which deeper ones would exhaust.
_ENVELOPE_KEYS = {"name", "id", "type"}

# Llama has no tag around a call, so this is what tells one from an answer in JSON.
_LLAMA_CALL_START = re.compile(
    r"""
    \s*\{\s*
    ("type":\s*"function",\s*)?
    "name":\s*"[^"]*"
    (
        ,\s*"(parameters|arguments)"
        | ,?\s*"?\w*$  # The call was cut short after its name.
    )
    """,
    re.VERBOSE,
)
_MISTRAL_HEAD = re.compile(r"([^\[{]*)(?:\[CALL_ID][^\[]*)?\[ARGS]")


def split_reasoning(text: str, opener: str, closer: str) -> tuple[str, str]:
    """(reasoning, the rest). Either marker may be missing: the prompt may open a block, and a limit may cut one."""
    before, closed, after = text.partition(closer)
    lead, opened, reasoning = before.partition(opener)
    if opened:
        return reasoning.strip(), lead + after
    if closed:
        return before.strip(), after
    return "", text


def broken_call(problem: str) -> ToolCall:
    return ToolCall("", {}, error=problem)


def checked_call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not name.strip():
        return broken_call('the tool call has no "name"')
    if not isinstance(arguments, dict):
        return broken_call("the tool call's arguments must be a JSON object")
    if _is_too_deep(arguments):
        return broken_call(f"the tool call's arguments are nested more than {_MAX_DEPTH} deep")
    return ToolCall(name.strip(), arguments)


def goes_on(rest: str) -> bool:
    """Whether the text after a JSON value is more of it, as when a brace has closed the arguments too early."""
    return rest.lstrip().startswith((",", "}", "]", '"'))


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth >= _MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _json_call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        return broken_call("a tool call must be a JSON object")
    key = "arguments" if "arguments" in value else "parameters"  # Llama calls them parameters.
    strays = [stray for stray in value if stray not in (*_ENVELOPE_KEYS, key)]
    if strays:
        return broken_call(f'the tool call has "{strays[0]}" outside its "arguments"')
    return checked_call(value.get("name"), value.get(key, {}))


def _read_json(text: str, to_calls: Callable[[Any], list[ToolCall]]) -> tuple[list[ToolCall], str]:
    """The calls in the JSON value that starts `text`, and the text after it."""
    try:
        value, end = read_json(text, 0)
    except (ValueError, RecursionError) as error:
        return [broken_call(f"the tool call is cut short or is not valid JSON: {error}")], text
    if goes_on(text[end:]):
        return [broken_call("the tool call is not valid JSON: it goes on after its last brace")], text[end:]
    return to_calls(value), text[end:]


def _read_json_call(text: str) -> tuple[ToolCall, str]:
    """The one call that starts `text`, and the text after it."""
    calls, rest = _read_json(text, lambda value: [_json_call(value)])
    return calls[0], rest


def _tagged(text: str, read: Callable[[str], tuple[ToolCall, str]]) -> Parsed:
    """Calls between <tool_call> tags. `read` takes what it can after an opening tag, and returns the rest."""
    content, opened, rest = text.partition("<tool_call>")
    calls = []
    while opened:
        call, rest = read(rest)
        unread, closed, rest = rest.partition("</tool_call>")
        if not closed and not call.error:
            call = broken_call(CUT_SHORT)
        elif unread.strip() and not call.error:
            call = broken_call(f"the tool call has {unread.strip()[:40]!r} after its arguments")
        calls.append(call)
        between, opened, rest = rest.partition("<tool_call>")
        content += between
    return content, calls


def _keyed(text: str, tools: Tools, name_pattern: str, syntax: TaggedArguments, closer: str = "") -> Parsed:
    """Formats that write a name, then each argument between tags, and then `closer`."""

    def read(body: str) -> tuple[ToolCall, str]:
        match = re.match(name_pattern, body)
        if not match:
            return checked_call("", {}), body
        try:
            arguments, end = syntax.read(body, match.end(), parameters_of(tools, match[1].strip()))
        except ValueError as error:
            return broken_call(f"the tool call is cut short or malformed: {error}"), body
        return checked_call(match[1], arguments), body[end:].lstrip().removeprefix(closer)

    return _tagged(text, read)


def hermes(text: str, tools: Tools) -> Parsed:
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""
    return _tagged(text, _read_json_call)


def qwen3_coder(text: str, tools: Tools) -> Parsed:
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""
    syntax = TaggedArguments(before_key="<parameter=", after_key=">\n", after_value="\n</parameter>")
    return _keyed(text, tools, r"\s*<function=([^>\n]+)>", syntax, closer="</function>")


def glm(text: str, tools: Tools) -> Parsed:
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"""
    syntax = TaggedArguments(before_key="<arg_key>", after_key="</arg_key><arg_value>", after_value="</arg_value>")
    return _keyed(text, tools, r"\s*([\w./-]+)", syntax)


def llama3(text: str, tools: Tools) -> Parsed:
    """{"name": ..., "parameters": {...}} as the whole reply, several joined by semicolons."""
    calls: list[ToolCall] = []
    rest = text.strip().removeprefix("<|python_tag|>")
    if not _LLAMA_CALL_START.match(rest):
        return text, []
    while _LLAMA_CALL_START.match(rest):
        call, rest = _read_json_call(rest)
        calls.append(call)
        if call.error:
            return "", calls
        rest = rest.lstrip("; \n")
    return rest, calls


def mistral(text: str, tools: Tools) -> Parsed:
    """[TOOL_CALLS]NAME[ARGS]{...} for each call, or the older [TOOL_CALLS][{"name": ..., "arguments": {...}}]"""
    content, opened, rest = text.partition("[TOOL_CALLS]")
    calls = []
    while opened:  # The text is not split at each marker, since a string in the arguments may spell one.
        found, rest = _mistral_calls(rest)
        calls += found
        _, opened, rest = rest.partition("[TOOL_CALLS]")
    return content, calls


def _mistral_calls(text: str) -> tuple[list[ToolCall], str]:
    """The calls after one [TOOL_CALLS], and the text after them."""
    head = _MISTRAL_HEAD.match(text)
    if head:
        return _read_json(text[head.end() :], lambda value: [checked_call(head[1], value)])
    return _read_json(text, _listed_calls)


def _listed_calls(value: Any) -> list[ToolCall]:
    if isinstance(value, list):
        return [_json_call(item) for item in value]
    return [_json_call(value)]


# "plain" is for templates with no tool support: message_forms.py then writes schemas, calls and results as text.
TOOL_FORMATS = {
    "hermes": hermes,
    "qwen3_coder": qwen3_coder,
    "glm": glm,
    "llama3": llama3,
    "mistral": mistral,
    "plain": hermes,
}
