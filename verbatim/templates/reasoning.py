"""How a template marks reasoning, and splitting a reply by that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from envs.base import Message
from verbatim.templates.probe_messages import (
    ASK,
    ASSISTANT,
    CALLER,
    NAME,
    REASONING_FIELDS,
    SAY,
    THINK,
    after,
    before,
    common_start,
    pieces,
    tags,
)
from verbatim.templates.reply_parser import split_reasoning

_THINK_FRAME = ("<think>\n", "\n</think>\n\n")

# Ministral and Apertus take reasoning as a part of the content, and in no field.
_CONTENT_WITH_REASONING: list[Any] = [
    [{"type": "thinking", "thinking": THINK}, {"type": "text", "text": SAY}],
    {"blocks": [{"type": "thoughts", "text": THINK}, {"type": "response", "text": SAY}]},
]
_THOUGHTS_ALONE = {"blocks": [{"type": "thoughts", "text": THINK}]}

# A template may name its markers only to strip them, or to tell the model of them.
_NAMED_FRAMES = [
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
]


@dataclass(frozen=True)
class Reasoning:
    """How a template marks reasoning: `opener`, the reasoning, `closer`, `content_opener` and then the content."""

    field: str | None = None  # the key of a message that the template reads it from
    opener: str = _THINK_FRAME[0]
    closer: str = _THINK_FRAME[1]
    content_opener: str = ""
    is_channel: bool = False  # As in gptoss, it is a message of its own, and its closer may end other parts too.
    holds_calls: bool = False  # Apertus calls a tool without closing the block.

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning, and the rest of a reply."""
        opener = self.opener.strip()
        closer = self.closer.strip()
        if not self.is_channel:
            reasoning, rest = split_reasoning(text, opener, closer)
            if rest != text and self.content_opener:
                rest = rest.lstrip().removeprefix(self.content_opener)
            return reasoning, rest
        block = re.compile(rf"{re.escape(opener)}(.*?)(?:{re.escape(closer)}|\Z)", re.DOTALL)
        return "\n".join(found.strip() for found in block.findall(text)), block.sub("", text)

    def without_channels(self, content: str) -> str:
        """The text of the messages that are for the user, without what stands between them."""
        if not self.is_channel:
            return content
        # A word in which the two openers differ names the channel, and gptoss has more than two.
        header = ""
        for piece in pieces(self.content_opener.strip()):
            names_channel = piece.isalnum() and piece not in pieces(self.opener)
            header += r"\w+" if names_channel else re.escape(piece)
        messages = [re.sub(rf"^\s*{header}", "", part) for part in content.split(self.closer.strip())]
        return "\n".join(message for message in messages if message.strip())


@dataclass
class PlainRenders:
    """What a template writes where there is no reasoning."""

    generation_prompt: str  # all that follows the user's text in a prompt
    header: str  # from the user's text to the content of a reply
    ending: str  # from that content to the user's next text
    source: str


def find_reasoning(finished: Callable[[Message], str], plain: PlainRenders) -> Reasoning:
    """A template's markers of reasoning. `finished` renders a reply to the probe's user, or "" if it is refused."""
    for message in (ASSISTANT, CALLER):  # gemma4 and Command R7B show reasoning only before a call.
        for field in REASONING_FIELDS:
            text = finished({**message, field: THINK})
            if THINK in text:
                with_call = finished({**CALLER, field: THINK})
                return replace(_marked_as_in(text, with_call, plain), field=field)

    for content in _CONTENT_WITH_REASONING:
        text = finished({"role": "assistant", "content": content})
        prints_the_parts = f"'{THINK}'" in text or f'"{THINK}"' in text
        if SAY in after(text, THINK) and not prints_the_parts:
            found = _marked_as_in(text, "", plain)
            then_call = after(finished({**CALLER, "content": _THOUGHTS_ALONE}), THINK)
            return replace(found, holds_calls=NAME in then_call and found.closer.strip() not in then_call)

    for opener, closer in _NAMED_FRAMES:
        if closer.strip() in plain.source:
            return Reasoning(None, opener, closer)
    return Reasoning()


def _marked_as_in(text: str, with_call: str, plain: PlainRenders) -> Reasoning:
    """The markers in a render of a reply with reasoning. `with_call` is that of a call with reasoning."""
    head, _, tail = after(text, ASK).partition(THINK)
    opener = _opener_in(head, plain)
    content_opener = ""
    if plain.header.startswith(plain.generation_prompt):
        content_opener = plain.header.removeprefix(plain.generation_prompt)

    if SAY in tail:
        closer = before(tail, SAY)
        in_both = common_start(closer, after(with_call, THINK))
        if tags(content_opener) and closer.endswith(content_opener) and closer != content_opener:
            closer = closer.removesuffix(content_opener)
        elif tags(in_both) and tags(closer.removeprefix(in_both)):
            content_opener = closer.removeprefix(in_both)
            closer = in_both
        else:
            content_opener = ""
    else:
        closer = "".join(tail.partition(tag)[0] + tag for tag in tags(tail)[:1])
        if closer.strip() in content_opener:
            content_opener = after(content_opener, closer.strip()) if closer.strip() else ""

    if not closer.strip() or "</think>" in closer:
        return Reasoning(content_opener=content_opener if tags(content_opener) else "")
    is_only_the_header = plain.header.rstrip().endswith(opener.strip())
    if is_only_the_header:
        opener = _THINK_FRAME[0]
    is_channel = any(tag in plain.ending for tag in tags(closer))
    return Reasoning(None, opener, closer, content_opener, is_channel)


def _opener_in(head: str, plain: PlainRenders) -> str:
    """What the model writes to open its reasoning, or else the last marker before it, which the prompt wrote."""
    written = head.removeprefix(plain.generation_prompt)
    if head.startswith(plain.generation_prompt) and written.strip():
        return written
    for tag in tags(head)[-1:]:
        return tag + after(head, tag)
    return _THINK_FRAME[0]
