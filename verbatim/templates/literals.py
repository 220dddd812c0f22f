"""Reading values as models write them in calls: JSON, Python's literals, and Gemma 4's dialect.

Each reader takes a text and a place in it. It returns the value and the place after it, or raises ValueError.
"""

import ast
import json
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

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
    """Of two values for one key, either may be the one that was meant."""
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f'"{key}" is given twice')
        value[key] = item
    return value


def _finite(written: str) -> float:
    """Python reads NaN, Infinity and 1e999. JSON has no such numbers, so no client or server could be sent them."""
    number = float(written)
    if not math.isfinite(number):
        raise ValueError(f"{written[:20]} is not a finite number")
    return number


# It is not strict, so that a string may hold a raw newline.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys, parse_float=_finite, parse_constant=_finite)


def read_json(text: str, place: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, skip_space(text, place))


@dataclass(frozen=True)
class Literals:
    """`raw_quote` stands around strings in which nothing is escaped, such as Gemma 4's <|"|>."""

    raw_quote: str = ""

    def read_arguments(self, text: str, place: int) -> tuple[dict[str, Any], int]:
        """Either {key: value, ...} or (key=value, ...)."""
        place = skip_space(text, place)
        if not text.startswith(("{", "("), place):
            raise ValueError("the arguments are missing")
        # lfm2_2_5 escapes nothing between the quotes of an argument, but writes JSON inside a list or an object.
        is_plain_quote = len(self.raw_quote) == 1
        return self._pairs(text, place, inner=Literals() if is_plain_quote else self)

    def read(self, text: str, place: int, inner: "Literals | None" = None) -> tuple[Any, int]:
        """`inner` reads what is nested in the value."""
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
