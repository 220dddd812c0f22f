"""A reply's text to its reasoning, content and tool calls, in the formats that --tool-format can name.

vLLM's parsers are internal, and absent on macOS. Here a malformed call must come back as an error beside the good
ones, for the env to answer, so each format is a function from text to (content, calls). derived_parser.py makes
such a function for any other format.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from envs.base import ToolCall
from envs.tools import referred
from verbatim.templates.probe_messages import SPACE, loose_pattern

# ---- Values as models write them in calls: JSON, Python's literals, and Gemma 4's dialect ----
#
# Each reader takes a text and a place in it. It returns the value and the place after it, or raises ValueError.

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^\s:=,'\"(){}\[\]<>][^\n:=,(){}\[\]<>]*")
_STRING = re.compile(r"""("{3}|'{3}|"|')(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def skip_space(text: str, place: int) -> int:
    match = _SPACE.match(text, place)
    assert match
    return match.end()


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs as a dict. A repeated key is refused, since either value may be the one that was meant."""
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f'"{key}" is given twice')
        value[key] = item
    return value


def _finite(written: str) -> float:
    """The number, if finite. Python reads NaN, Infinity and 1e999, but JSON could not carry them to a client."""
    number = float(written)
    if not math.isfinite(number):
        raise ValueError(f"{written[:20]} is not a finite number")
    return number


# The decoder is not strict, so that a string may hold a raw newline.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys, parse_float=_finite, parse_constant=_finite)


def read_json(text: str, place: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, skip_space(text, place))


@dataclass(frozen=True)
class Literals:
    """A reader of literals. `raw_quote` stands around strings in which nothing is escaped, as Gemma 4's <|"|> does."""

    raw_quote: str = ""

    def read_arguments(self, text: str, place: int) -> tuple[dict[str, Any], int]:
        """The arguments in {key: value, ...} or (key=value, ...), and the place after them."""
        place = skip_space(text, place)
        if not text.startswith(("{", "("), place):
            raise ValueError("the arguments are missing")
        # lfm2_2_5 escapes nothing between the quotes of an argument, but writes JSON inside a list or an object.
        is_plain_quote = len(self.raw_quote) == 1
        return self._pairs(text, place, inner=Literals() if is_plain_quote else self)

    def read(self, text: str, place: int, inner: "Literals | None" = None) -> tuple[Any, int]:
        """The value at `place`, and the place after it. `inner` reads what is nested in the value."""
        inner = inner or self
        place = skip_space(text, place)
        if self.raw_quote and text.startswith(self.raw_quote, place):
            return self._raw_string(text, place)
        if text.startswith("{", place):
            return inner._pairs(text, place, inner)
        if text.startswith(("[", "("), place):
            return inner._items(text, place)
        if match := _STRING.match(text, place):
            return _unescaped(match[0]), match.end()
        match = _WORD.match(text, place)
        if not match:
            raise ValueError(f"expected a value at {text[place : place + 20]!r}")
        if match[0].lower() in _WORDS:
            return _WORDS[match[0].lower()], match.end()
        return _DECODER.decode(match[0]), match.end()

    def _raw_string(self, text: str, place: int) -> tuple[str, int]:
        quote = re.escape(self.raw_quote)
        # An apostrophe inside the string is told from the closing quote by what follows it.
        ends_argument = r"(?=\s*+(?:,\s*\w+\s*=|,?\s*\)\s*(?:[,\]<\n]|$)))" if len(self.raw_quote) == 1 else ""
        match = re.compile(f"{quote}(.*?){quote}{ends_argument}", re.DOTALL).match(text, place)
        if not match:
            raise ValueError("a string is not closed")
        is_ambiguous = len(self.raw_quote) == 1 and re.search(rf"\w={quote}", match[1])
        if is_ambiguous:
            raise ValueError("a string is not closed before the next argument")
        return match[1], match.end()

    def _pairs(self, text: str, place: int, inner: "Literals") -> tuple[dict[str, Any], int]:
        closer = _CLOSERS[text[place]]
        sign = ":" if closer == "}" else "="
        pairs = []
        place = skip_space(text, place + 1)
        while not text.startswith(closer, place):
            key, place = inner._key(text, place)
            place = skip_space(text, place)
            if not text.startswith(sign, place):
                raise ValueError(f'expected "{sign}" after "{key}"')
            value, place = self.read(text, place + 1, inner)
            pairs.append((key, value))
            place = _next_item(text, place, closer)
        return unique_keys(pairs), place + 1

    def _key(self, text: str, place: int) -> tuple[str, int]:
        if match := _BARE_KEY.match(text, place):
            return match[0].rstrip(), match.end()
        key, place = self.read(text, place)
        if not isinstance(key, str):
            raise ValueError("a key must be a string")
        return key, place

    def _items(self, text: str, place: int) -> tuple[list[Any], int]:
        closer = _CLOSERS[text[place]]
        items = []
        place = skip_space(text, place + 1)
        while not text.startswith(closer, place):
            item, place = self.read(text, place)
            items.append(item)
            place = _next_item(text, place, closer)
        return items, place + 1


def _next_item(text: str, place: int, closer: str) -> int:
    place = skip_space(text, place)
    if text.startswith(",", place):
        return skip_space(text, place + 1)
    if not text.startswith(closer, place):
        raise ValueError(f'expected "," or "{closer}"')
    return place


def _unescaped(quoted: str) -> str:
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        pass  # It is in Python's quotes, or has one of Python's escapes.
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of "\d", and keeps it as it is.
            return ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r"))
    except SyntaxError:
        raise ValueError(f"cannot read the string {quoted[:20]}") from None


# ---- Arguments that stand between tags ----

Tools = list[dict[str, Any]]

_STRING_TYPES = {"string", "str", "text"}
_NULL_TYPES = {"null", "none", "nonetype"}
_MAX_SCHEMA_DEPTH = 16  # A schema may refer to itself.


@dataclass(frozen=True)
class TaggedArguments:
    """A reader of arguments that are each `before_key`, a key, `after_key`, a value and `after_value`."""

    before_key: str
    after_key: str
    after_value: str
    # What takes the place of `after_key` before other values than strings. DeepSeek writes string="false" there.
    after_other_keys: tuple[str, ...] = ()

    def read(self, text: str, place: int, parameters: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """The arguments from `place` on, and the place after them. `parameters` is the tool's schema."""
        after_key = "|".join(loose_pattern(ending) for ending in (self.after_key, *self.after_other_keys))
        start = re.compile(rf"{loose_pattern(self.before_key)}{SPACE}([^<>\n\"]{{1,128}}?){SPACE}({after_key})")
        closer = self.after_value.strip()
        space_before = self.after_key.removeprefix(self.after_key.rstrip())
        space_after = self.after_value.removesuffix(self.after_value.lstrip())

        pairs = []
        while match := start.match(text, skip_space(text, place)):
            key = match[1]
            end = text.find(closer, match.end())
            if end < 0:
                raise ValueError(f'the value of "{key}" was cut short')
            value = text[match.end() : end]
            if start.search(value):
                raise ValueError(f'the value of "{key}" lacks its {closer}')
            value = value.removeprefix(space_before).removesuffix(space_after)
            types = allowed_types(_schema_of(key, parameters), parameters)
            if self.after_other_keys and (not types or types & _STRING_TYPES):
                is_marked_string = re.fullmatch(loose_pattern(self.after_key), match[2])
                if is_marked_string:
                    types = {"string"}
                elif types != {"string"}:
                    types = set()
            pairs.append((key, _typed(value, types)))
            place = end + len(closer)
        return unique_keys(pairs), place


def parameters_of(tools: Tools, name: str) -> dict[str, Any]:
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            return function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {}
    return {}


def _schema_of(key: str, parameters: dict[str, Any]) -> Any:
    properties = parameters.get("properties", parameters)  # Some data sets list the arguments directly.
    return (properties or {}).get(key, parameters.get("additionalProperties"))


def allowed_types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    """The names of the types that a schema allows, in lower case, or none if the schema does not say."""
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    types = _named_types(schema.get("type") or [])
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    types |= {type(value).__name__.lower() for value in values}
    if schema.get("nullable") and types:
        types.add("null")

    options = [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema, key)]
    if "$ref" in schema:
        options.append(referred(str(schema["$ref"]), root))
    for option in options:
        types |= allowed_types(option, root, depth + 1)
    return types


def _listed(schema: dict[str, Any], key: str) -> Sequence[Any]:
    """The list under `key`, or nothing if it is malformed. The schema may be an agent's, and must not end the run."""
    value = schema.get(key)
    return value if isinstance(value, list | tuple) else ()


def _named_types(written: str | list[Any]) -> set[str]:
    """The type names in "string", ["string", "null"], "STRING", "str, optional" or "Optional[str]"."""
    text = " ".join(map(str, written)) if isinstance(written, list) else str(written)
    text = re.sub(r"(optional|union)\[", r"\1 ", text.lower())
    text = re.sub(r"\[.*?\]", "", text)  # The str of list[str] is not the argument's type.
    names = {"null" if word == "optional" else word for word in re.findall(r"\w+", text)}
    return {"string" if name in _STRING_TYPES else name for name in names}


def _typed(text: str, types: set[str]) -> Any:
    """The text itself if a string is allowed or the text is no literal, and otherwise its value."""
    if types & _STRING_TYPES:
        is_null = types & _NULL_TYPES and text in ("null", "None")
        return None if is_null else text
    try:
        value, end = Literals().read(text, 0)
    except (ValueError, RecursionError):
        return text
    return text if text[end:].strip() else value


# ---- The formats ----

Parsed = tuple[str, list[ToolCall]]  # the content, and the calls

CUT_SHORT = "the tool call was cut short"
_NOT_IN_FORMAT = "the tool call is not in the format that the prompt asks for"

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
    """The reasoning and the rest. A marker may be missing: the prompt may open a block, and a limit may cut one."""
    before, closed, after = text.partition(closer)
    lead, opened, reasoning = before.partition(opener)
    if opened:
        return reasoning.strip(), lead + after
    if closed:
        return before.strip(), after
    return "", text


def broken_call(problem: str) -> ToolCall:
    return ToolCall("", {}, error=problem)


def stray_calls(content: str, tools: Tools) -> list[ToolCall]:
    """An error for each Python-style call to one of the tools that a parser has left in the content.

    Such a call starts a line or follows a bracket or a tag. One that a sentence goes on from is only a mention.
    """
    names = "|".join(re.escape(str(tool.get("function", tool).get("name"))) for tool in tools)
    start = rf"(?:^|[\[>;]|\),)[ \t,]*+(?:{names})\(\s*+(?=\w+\s*=|\))"
    is_mention = r"[^()\n]*+\) +\w"
    found = re.findall(f"{start}(?!{is_mention})", content, re.MULTILINE) if tools else []
    return [broken_call(_NOT_IN_FORMAT) for _ in found]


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
    """The content and calls, in a format that writes a name, then each argument between tags, and then `closer`."""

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
        is_tagged = "<|python_tag|>" in text
        return text, [broken_call(_NOT_IN_FORMAT)] if is_tagged else stray_calls(text, tools)
    while _LLAMA_CALL_START.match(rest):
        call, rest = _read_json_call(rest)
        calls.append(call)
        if call.error:
            return "", calls
        rest = rest.lstrip("; \n")
    return rest, calls + stray_calls(rest, tools)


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
