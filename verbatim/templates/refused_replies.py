"""Putting replies that a template refuses into a form that it takes.

Without this, a bad reply would fail its episode, and so never be penalised. Ministral refuses an empty reply, and a
result after a malformed call. gptoss refuses content beside reasoning and a call.
"""

import re
from collections.abc import Callable, Iterator

from envs import Message
from verbatim.templates.message_forms import as_text_message, pop_reasoning, result_as_user
from verbatim.templates.probe import ASSISTANT, USER, Probe
from verbatim.templates.reply_text import written_text
from verbatim.templates.text_codec import CUT

# It takes messages, and says whether the template renders them.
Renders = Callable[[list[Message]], bool]


def with_replies_accepted(messages: list[Message], probe: Probe, renders: Renders) -> list[Message]:
    """Each reply, with the messages that answer it, takes the first form that the template accepts."""
    messages = [as_text_message(message) for message in messages]
    starts = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if not starts:
        return messages
    accepted = messages[: starts[0]]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        exchange = messages[start:end]
        later = [ASSISTANT, USER] if end < len(messages) else []
        forms = (form for form in _forms(exchange, probe) if renders([USER, *form, *later]))
        accepted += next(forms, exchange)
    return accepted


def _forms(exchange: list[Message], probe: Probe) -> Iterator[list[Message]]:
    """From the least changed to the most."""
    yield exchange

    reply, *answers = exchange
    calls = reply.get("tool_calls", [])
    if calls and reply["content"]:
        joined = {**reply, "content": ""}
        reasoning = pop_reasoning(joined)
        joined["reasoning_content"] = f"{reasoning or ''}\n\n{reply['content']}".lstrip()
        yield [joined, *answers]

    as_user = [result_as_user(answer) if answer["role"] == "tool" else answer for answer in answers]
    written_calls = "".join(probe.calls.write([call]) or str(call["function"]) for call in calls)
    text = written_text(reply, probe) + written_calls
    without_markup = re.sub(r"[<\[]", lambda match: match[0] + CUT, text)
    for content in (text, without_markup, f"{without_markup} ", f"{without_markup}..."):
        for following in (answers, as_user):
            yield [{"role": "assistant", "content": content}, *following]
