"""The text that a template puts between a sampled reply and the next one."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from envs import Message
from verbatim.templates.markup import after, before
from verbatim.templates.message_forms import as_text_message
from verbatim.templates.probe import Probe
from verbatim.templates.probe_messages import ASK, SAY, USER, call, caller
from verbatim.templates.renderer import SENTINEL, Renderer
from verbatim.templates.reply_parser import Tools
from verbatim.user_error import UserError

_LATER_REPLY = {"role": "assistant", "content": f"later{SENTINEL[::-1]}"}


def text_after_reply(
    template: Renderer,
    context: list[Message],
    calls: list[dict[str, Any]],
    observed: list[Message],
    tools: Tools | None,
) -> str:
    """`context` came before the reply, and `calls` are those of its message. A stand-in is rendered in its place."""
    probe = template.probe
    if calls and as_text_message(observed[0])["role"] == "tool":
        # gptoss names a result after its call, and ends a call with another token than an answer.
        stand_in = caller(*[call(one["function"]["name"], {"x": SENTINEL}, one["id"]) for one in calls])
        render = partial(template.render_as_given, tools=tools, add_generation_prompt=True)
        with suppress(UserError):  # A template that refuses this exchange gets it as text, as `render` gives it.
            text = _after_sentinel(probe, render, [*context, stand_in, *observed])
            return text.removeprefix(probe.calls.tail_of(template.guard(calls[-1])))
    stand_in = {"role": "assistant", "content": SENTINEL}
    return _after_sentinel(probe, lambda messages: template.render(messages, tools), [*context, stand_in, *observed])


def _after_sentinel(probe: Probe, render: Callable[[list[Message]], str], messages: list[Message]) -> str:
    ends_as_user = as_text_message(messages[-1])["role"] != "tool" or not probe.takes_calls
    if not (probe.moves_opening and ends_as_user):
        return after(render(messages), SENTINEL)
    # The first prompt has the system text already. One more turn draws the template's copy of it out of the way.
    longer = render([*messages, _LATER_REPLY, USER])
    text = before(after(longer, SENTINEL), _LATER_REPLY["content"])
    header_in_history = before(after(probe.second, ASK), SAY)
    return text.removesuffix(header_in_history) + after(probe.first, ASK)
