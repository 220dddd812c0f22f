"""What `python chat_template.py` prints."""

import os
import sys
from itertools import zip_longest
from typing import Any

from envs.base import Message
from episode import Turn
from verbatim.templates.text_codec import TextCodec

COLUMN = 58  # the width of each half of the table, in characters
GREEN = "\033[32m"
PLAIN = "\033[0m"
CONVERSATION: list[Message] = [
    {"role": "user", "content": "What is 6 * 7?"},
    {"role": "assistant", "reasoning_content": "Six sevens.", "content": "41"},
    {"role": "user", "content": "Too low."},
    {"role": "assistant", "reasoning_content": "One more.", "content": "42"},
]


def report(template: Any) -> str:
    """What a `ChatTemplate` does to an episode, as text."""
    lines = [f"{name:<13}{value}" for name, value in _facts(template).items()]
    lines += ["", "A two-turn episode. Tokens are separated by ·, and trained ones are in «».", ""]
    lines += _table(template)
    text = "\n".join(lines)
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        text = text.replace("«", f"{GREEN}«").replace("»", f"»{PLAIN}")
    return text


def _facts(template: Any) -> dict[str, str]:
    probe = template.probe
    stop_tokens = [f"{template.codec.decode([id])} ({id})" for id in template.stop_ids]
    system = "system" if probe.takes_system else "system (folded into user)"
    tool = "tool" if probe.takes_role("tool") else "tool (folded into user)"
    opener, closer = probe.reasoning_markers
    field = f'read from "{probe.reasoning_field}"' if probe.reasoning_field else "kept in the content"
    change = template.history_change()
    return {
        "template": template.name,
        "stop tokens": ", ".join(stop_tokens),
        "roles": f"{system}, user, assistant, {tool}",
        "tool format": template.tool_format
        or "none passes the round trip; an env with tools needs --tool-format plain",
        "reasoning": f"{opener} ... {closer}, {field}",
        "history": f"rewritten: it {change}" if change else "not rewritten",
    }


def _table(template: Any) -> list[str]:
    """The example episode twice, side by side: with its second prompt appended, and rendered afresh."""
    question, _, feedback, _ = CONVERSATION
    first, second = template.to_turns(CONVERSATION)
    _, answer = template.parse(first)
    appended = template.appended(first, history=[question], opening=1, observed=[feedback])
    retokenized = template.prompt([question, answer, feedback])
    left = _column(template.codec, first, Turn.of(appended, second.sampled_ids))
    right = _column(template.codec, first, Turn.of(retokenized, second.sampled_ids))

    lines = [f"{'appended (default)':<{COLUMN}} │ --retokenize", f"{'─' * COLUMN}─┼─{'─' * COLUMN}"]
    for left_cell, right_cell in zip_longest(left, right, fillvalue=""):
        lines.append(f"{left_cell:<{COLUMN}} │ {right_cell}".rstrip())
    return lines


def _column(codec: TextCodec, first: Turn, second: Turn) -> list[str]:
    lines = _lines(codec, first.prompt_ids) + _trained_lines(codec, first.sampled_ids)
    seen = first.prompt_ids + first.sampled_ids
    if second.prompt_ids[: len(seen)] == seen:
        lines += _lines(codec, second.prompt_ids[len(seen) :])
    else:
        lines += ["", "-- history rewritten; turn 2 is trained after this: --"]
        lines += _lines(codec, second.prompt_ids)
    return lines + _trained_lines(codec, second.sampled_ids)


def _trained_lines(codec: TextCodec, ids: list[int]) -> list[str]:
    return [f"«{line}»" for line in _lines(codec, ids)]


def _lines(codec: TextCodec, ids: list[int]) -> list[str]:
    """The tokens, wrapped at each newline and at the column's edge."""
    width = COLUMN - len("·«»")
    lines = [""]
    for id in ids:
        token = codec.decode([id]).replace("\n", "\\n")
        line = lines[-1]
        if not line:
            lines[-1] = token
        elif len(line) + len(token) > width or line.endswith("\\n"):
            lines.append(token)
        else:
            lines[-1] = f"{line}·{token}"
    return lines
