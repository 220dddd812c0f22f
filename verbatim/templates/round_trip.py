"""Choosing the parser that reads a template's own calls back exactly."""

import json
from collections.abc import Callable, Iterator

from verbatim.templates.derived_parser import NEXT_ID, NEXT_NAME, Write, derive
from verbatim.templates.probe_messages import NAME, call, tool
from verbatim.templates.reply_parser import TOOL_FORMATS, Parsed, Tools

Parser = Callable[[str, Tools], Parsed]

DERIVED = "derived"  # It is the format's name when no parser of TOOL_FORMATS fits.

_ARGUMENTS = {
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
SAMPLE_CALLS = [call(NAME, _ARGUMENTS), call(NEXT_NAME, {"flag": False}, NEXT_ID)]


def choose_parser(write: Write, ordinary: str, is_parallel: bool) -> tuple[str, Parser] | None:
    """The format's name and its parser. `ordinary` is a render with replies that hold no call."""
    messages = [SAMPLE_CALLS[:1], SAMPLE_CALLS] if is_parallel else [SAMPLE_CALLS[:1]]
    texts = [write(calls) for calls in messages]
    expected = [[one["function"] for one in calls] for calls in messages]
    for name, parser in _candidates(write, ordinary, is_parallel):
        read = []
        for text in texts:
            _, calls = parser(text, SAMPLE_TOOLS)
            read.append([{"name": one.name, "arguments": one.arguments} for one in calls])
        # JSON tells 1 from True, which == does not.
        if json.dumps(read, sort_keys=True) == json.dumps(expected, sort_keys=True):
            return name, parser
    return None


def _candidates(write: Write, ordinary: str, is_parallel: bool) -> Iterator[tuple[str, Parser]]:
    yield from TOOL_FORMATS.items()
    for parser in derive(write, ordinary, is_parallel):
        yield DERIVED, parser
