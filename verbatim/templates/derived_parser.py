"""A parser of tool calls for any family, derived from what its template writes around a name, keys and values.

A reply with calls is read as OPENING arguments (BETWEEN arguments)... CLOSING. The three texts come from sample
calls, and each may hold names. The arguments are JSON, literals as in Python, or bare values between tags.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from envs.base import ToolCall
from verbatim.templates.probe_messages import (
    CALL_ID,
    NAME,
    SPACE,
    VALUE,
    after,
    before,
    call,
    common_start,
    loose_pattern,
    tags,
    tool,
)
from verbatim.templates.reply_parser import (
    TOOL_FORMATS,
    Literals,
    Parsed,
    TaggedArguments,
    Tools,
    broken_call,
    checked_call,
    goes_on,
    parameters_of,
    read_json,
    skip_space,
    stray_calls,
)

# A function that gives what a model would write for a list of calls, less the token that ends its turn.
Write = Callable[[list[dict[str, Any]]], str]
# A function that takes a text, a place and the tool's schema, and gives the arguments and the place after them.
_ReadArguments = Callable[[str, int, dict[str, Any]], tuple[Any, int]]

NEXT_NAME = "verbatimnext"
NEXT_ID = "c00000001"
_FIRST_KEY = "verbatimkeya"  # The keys are in the order of the alphabet, since gemma4 sorts them.
_SECOND_KEY = "verbatimkeyb"
_LAST_VALUE = "verbatimlast"
_ARGUMENTS = {_FIRST_KEY: VALUE, _SECOND_KEY: _LAST_VALUE}

_NAME_PATTERN = r"[\w./-]{1,128}"
_PLACEHOLDERS = {
    NAME: _NAME_PATTERN,
    NEXT_NAME: _NAME_PATTERN,
    CALL_ID: r"[\w.:-]*",
    NEXT_ID: r"[\w.:-]*",
}

# The models of gpt-oss put the tool's name after the channel, though their template puts it before.
_GPT_OSS_HEADER = re.compile(
    r"(?:<\|channel\|>\w+)? ?to=functions\.([\w./-]++) ?"
    r"(?:<\|channel\|>\w++)? ?(?:<\|constrain\|>)?\w*+ ?<\|message\|>"
)


class _Joint:
    """What a template writes before, between or after the arguments of its calls."""

    def __init__(self, sample: str) -> None:
        self.sample = sample
        self._placeholders = []
        parts = []
        for part in re.split(f"({'|'.join(_PLACEHOLDERS)})", sample):
            if part in _PLACEHOLDERS:
                self._placeholders.append(part)
                parts.append(f"({_PLACEHOLDERS[part]})")
            elif part.strip():
                parts.append(loose_pattern(part))
        self.pattern = re.compile(SPACE.join(parts))

    def names(self, match: re.Match[str], placeholder: str) -> list[str]:
        found = zip(self._placeholders, match.groups(), strict=True)
        return [text for written, text in found if written == placeholder]


@dataclass
class DerivedParser:
    opening: _Joint
    between: _Joint | None  # None where a message holds only one call.
    closing: _Joint
    read_arguments: _ReadArguments
    sign: re.Pattern[str]  # A part of the opening that no other reply has. It shows that a call was meant.

    def __call__(self, text: str, tools: Tools) -> Parsed:
        if _GPT_OSS_HEADER.search(self.opening.sample):
            text = _GPT_OSS_HEADER.sub(lambda header: self.opening.sample.replace(NAME, header[1]), text)
        content = ""
        calls: list[ToolCall] = []
        while sign := self.sign.search(text):
            opening = self.opening.pattern.search(text)
            if opening and opening.start() <= sign.start():
                content += text[: opening.start()]
                end = self._read_calls(text, opening, tools, calls)
            else:
                content += text[: sign.start()]
                calls.append(broken_call("the tool call is cut short or its start is malformed"))
                end = self._end_of_broken(text, sign.end())
            text = text[end:]
        content += text
        return content, calls + self._missed_calls(content, tools)

    def _missed_calls(self, text: str, tools: Tools) -> list[ToolCall]:
        """An error for each call in text that was not read. In most formats, no call lacks the sign."""
        return []

    def _read_calls(self, text: str, opening: re.Match[str], tools: Tools, calls: list[ToolCall]) -> int:
        """Adds to `calls` those that follow an opening, and returns the place after them."""
        names = self.opening.names(opening, NAME)
        place = opening.end()
        while True:
            try:
                parameters = parameters_of(tools, names[0]) if names else {}
                arguments, end = self.read_arguments(text, place, parameters)
                joint, match = self._joint_at(text, skip_space(text, end))
            except (ValueError, RecursionError) as error:
                calls.append(broken_call(f"the tool call is cut short or malformed: {error}"))
                end = self._end_of_broken(text, place)
                calls += self._missed_calls(text[place:end], tools)
                return end
            names += joint.names(match, NAME)
            if len(set(names)) == 1:
                calls.append(checked_call(names[0], arguments))
            else:
                calls.append(broken_call(f"the tool call names several tools: {', '.join(names)}"))
            place = match.end()
            if joint is self.closing:
                return place
            names = joint.names(match, NEXT_NAME)

    def _joint_at(self, text: str, place: int) -> tuple[_Joint, re.Match[str]]:
        if self.between and (match := self.between.pattern.match(text, place)):
            return self.between, match
        match = self.closing.pattern.match(text, place)
        has_end_tag = bool(tags(self.closing.sample))
        if match and (has_end_tag or not goes_on(text[match.end() :])):
            return self.closing, match
        raise ValueError(f"it does not end after its arguments, but has {text[place : place + 20]!r}")

    def _end_of_broken(self, text: str, place: int) -> int:
        """The place after a broken call. Later calls are read only if a tag shows where it ends."""
        for tag in tags(self.closing.sample)[-1:]:
            if tag in text[place:]:
                return text.index(tag, place) + len(tag)
        return len(text)


class _PythonParser(DerivedParser):
    """A parser of calls like name(key=value), which a model may also write with no markup around them."""

    def _missed_calls(self, text: str, tools: Tools) -> list[ToolCall]:
        return stray_calls(text, tools)


def derive(write: Write, ordinary: str, is_parallel: bool) -> Iterator[DerivedParser]:
    """The parsers that fit a template's samples. `ordinary` is a render with replies that hold no call."""
    first = call(NAME, _ARGUMENTS)
    one = write([first])
    two = write([first, call(NEXT_NAME, _ARGUMENTS, NEXT_ID)]) if is_parallel else ""
    if not all(word in one for word in (NAME, _FIRST_KEY, _SECOND_KEY, VALUE, _LAST_VALUE)):
        return
    for read_arguments in _argument_readers(write, one):
        span = _find_arguments(one, read_arguments)
        if span is None:
            continue
        start, end = span
        opening = one[:start]
        sign = _sign_of(opening, ordinary)
        parts = two.split(one[start:end])
        between = _Joint(parts[1]) if len(parts) == 3 else None
        if sign:
            kind = _PythonParser if one[start:].lstrip().startswith("(") else DerivedParser
            yield kind(_Joint(opening), between, _Joint(one[end:]), read_arguments, re.compile(sign))


def _argument_readers(write: Write, sample: str) -> Iterator[_ReadArguments]:
    yield lambda text, place, parameters: read_json(text, place)

    after_key = before(after(sample, _FIRST_KEY), VALUE)
    keeps_backslash = f"{VALUE}\\z" in write([call(NAME, {_FIRST_KEY: f"{VALUE}\\z"})])
    quote = re.sub(r"""^['"]?\s*[:=]\s*""", "", after_key)
    literals = Literals(raw_quote=quote if keeps_backslash else "")
    yield lambda text, place, parameters: literals.read_arguments(text, place)

    between = before(after(sample, VALUE), _SECOND_KEY)
    after_value = common_start(between, after(sample, _LAST_VALUE))
    if not after_value.strip() or not after_key.strip():
        return
    others = []
    for value, spelled in ((71, "71"), (7.5, "7.5"), (True, "[Tt]rue"), (None, "null|None"), ([], r"\[]"), ({}, "{}")):
        written = after(write([call(NAME, {_FIRST_KEY: value})]), _FIRST_KEY)
        ends_value = loose_pattern(after_value)
        if match := re.match(rf"(.*?)(?:{spelled})\s*{ends_value}", written, re.DOTALL):
            others.append(match[1])
    after_other_keys = tuple(sorted(set(others) - {after_key}))
    yield TaggedArguments(between.removeprefix(after_value), after_key, after_value, after_other_keys).read


def _find_arguments(sample: str, read_arguments: _ReadArguments) -> tuple[int, int] | None:
    """Where in the sample the reader finds the arguments that were written."""
    for start in range(sample.index(_FIRST_KEY), -1, -1):
        try:
            arguments, end = read_arguments(sample, start, {})
        except ValueError:
            continue
        if arguments == _ARGUMENTS:
            return start, end
    return None


def _sign_of(opening: str, ordinary: str) -> str:
    """The opening's first tag of its own, or else its text up to the tool's name."""
    for tag in tags(opening):
        if tag not in ordinary and not any(placeholder in tag for placeholder in _PLACEHOLDERS):
            return re.escape(tag)
    return loose_pattern(before(before(opening, NAME), CALL_ID))


# ---- Choosing the parser that reads a template's own calls back exactly ----

Parser = Callable[[str, Tools], Parsed]

DERIVED = "derived"  # The format's name when no parser of TOOL_FORMATS fits.

_SAMPLE_ARGUMENTS = {
    "lines": "one,\n  twö",
    "digits": "7",
    "count": 7,
    "share": -0.5,
    "flag": True,
    "nested": {"items": [1, "a", False], "inner": {"key": "b"}},
}
_TYPES = {
    "lines": "string",
    "digits": "string",
    "count": "integer",
    "share": "number",
    "flag": "boolean",
    "nested": "object",
}
SAMPLE_TOOLS = [tool(NAME, _TYPES), tool(NEXT_NAME, {"flag": "boolean"})]
SAMPLE_CALLS = [call(NAME, _SAMPLE_ARGUMENTS), call(NEXT_NAME, {"flag": False}, NEXT_ID)]


def choose_parser(write: Write, ordinary: str, is_parallel: bool) -> tuple[str, Parser] | None:
    """The format's name and its parser. `ordinary` is a render with replies that hold no call."""
    messages = [SAMPLE_CALLS[:1], SAMPLE_CALLS] if is_parallel else [SAMPLE_CALLS[:1]]
    texts = [write(calls) for calls in messages]
    expected = [[one["function"] for one in calls] for calls in messages]
    derived: Iterable[tuple[str, Any]] = ((DERIVED, parser) for parser in derive(write, ordinary, is_parallel))
    for name, parser in chain(TOOL_FORMATS.items(), derived):
        read = []
        for text in texts:
            _, calls = parser(text, SAMPLE_TOOLS)
            read.append([{"name": one.name, "arguments": one.arguments} for one in calls])
        # JSON tells 1 from True, which == does not.
        if json.dumps(read, sort_keys=True) == json.dumps(expected, sort_keys=True):
            return name, parser
    return None
