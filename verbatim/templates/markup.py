"""Comparing renders piece by piece, so that a cut never falls inside a tag or a word."""

import os
import re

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
