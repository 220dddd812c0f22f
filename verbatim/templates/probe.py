"""Learning a template's habits by rendering small conversations. This is what replaces per-model code."""

from collections.abc import Callable
from typing import Any

from envs.base import Message
from verbatim.templates.call_probe import CallForm, CallProbe, find_call_form
from verbatim.templates.probe_messages import (
    ASK,
    ASSISTANT,
    CALLER,
    NAME,
    SAY,
    SEE,
    THINK,
    TOOLS,
    USER,
    VALUE,
    after,
    before,
    observation,
)
from verbatim.templates.reasoning import PlainRenders, find_reasoning
from verbatim.templates.reply_parser import Tools
from verbatim.user_error import UserError


class Probe:
    """What a template shows, refuses and writes around messages, found by rendering small conversations.

    `render(messages, tools, add_generation_prompt)` returns text, or raises UserError. `source` is its Jinja.
    """

    def __init__(self, render: Callable[..., str], name: str, source: str = "") -> None:
        self.render = render
        self._roles: dict[str, bool] = {}
        self.call_form = CallForm()
        # Apertus looks for a tool's name at the top of its schema, and not under "function".
        self.needs_bare_tools = not self._shows_tool(TOOLS) and self._shows_tool(_bare(TOOLS))
        self.fewest_tools = self._find_fewest_tools()

        # The prompts of a first and of a second turn.
        self.first = render([USER], self.formed_tools(self.fewest_tools))
        self.second = render([USER, ASSISTANT, observation("user")], self.formed_tools(self.fewest_tools))
        if ASK not in self.first or SEE not in after(self.second, SAY):
            raise UserError(
                f"{name} does not show the text of its messages. Pass another --chat-template, such as chatml."
            )

        # gemma refuses a system message, and two user messages in a row.
        with_system = self.attempt([observation("system"), USER])
        with_developer = self.attempt([observation("developer"), USER])
        self.takes_system = SEE in with_system
        self.takes_developer = SEE in with_developer
        self.instruction_markup = with_system + with_developer
        self.takes_repeats = SEE in after(self.attempt([USER, observation("user")]), ASK)

        # Mistral Nemo puts the system text and the tools into the last user message.
        later_turn = [ASSISTANT, observation("user")]
        moves_system = VALUE in after(self.attempt([observation("system", VALUE), USER, *later_turn]), SAY)
        moves_tools = NAME in after(self.attempt([USER, *later_turn], TOOLS), SAY)
        self.moves_opening = moves_system or moves_tools

        # What the template writes between the generation prompt and a reply's content. gptoss names a channel there.
        self.opening = ""
        before_content = before(self.second, SAY)
        if before_content.startswith(self.first):
            self.opening = before_content.removeprefix(self.first)

        # What it writes after a reply that ends the conversation. llama3_1_v2 adds a generation prompt even then.
        self.closing = after(self._finished([USER, ASSISTANT]), SAY)
        self.always_prompts = self.closing == after(self.attempt([USER, ASSISTANT]), SAY)

        # What it writes between a reply and the next message, by the role of that message.
        self.between = {role: self._gap(role) for role in ("user", "tool") if self.takes_role(role)}

        # llama3 strips the white space around a message's content.
        spaced = {"role": "assistant", "content": f"{SAY} \t"}
        self.trims_content = spaced["content"] not in self._finished([USER, spaced])

        self.call_form = find_call_form(lambda messages: self._finished(messages, TOOLS))

        plain = PlainRenders(after(self.first, ASK), after(before_content, ASK), self.between["user"], source)
        self.reasoning = reasoning = find_reasoning(self._finished_reply, plain)
        self.reasoning_field = reasoning.field
        # The frame stands between a reply's start, its reasoning and its content. Markers have no white space.
        self.reasoning_frame = (reasoning.opener, reasoning.closer + reasoning.content_opener)
        # A channel's closer alone is how every prompt ends, so it does not show that reasoning is over.
        closer = self.reasoning_frame[1] if reasoning.is_channel else reasoning.closer
        self.reasoning_markers = (reasoning.opener.strip(), closer.strip())
        # qwen3_8 writes a block of its own, even before content that starts with one.
        inline = {"role": "assistant", "content": f"<think>{THINK}</think>{SAY}"}
        self.doubles_inline_reasoning = after(self._finished([USER, inline]), ASK).count("</think>") > 1

        self.calls = CallProbe(self.attempt, self.reasoning)
        self.takes_tools = self.calls.shows_tools
        self.takes_calls = self.calls.shows_calls
        self.takes_parallel_calls = self.calls.is_parallel
        counts_calls = self.calls.counts_calls and not self.call_form.names_in_ids  # Those numbers are in our ids.
        self.counts_turns = counts_calls or any(self._depends_on_history(role) for role in self.between)

    def attempt(self, messages: list[Message], *arguments: Any) -> str:
        """The render, or nothing if the template refuses. The arguments are the tools and add_generation_prompt."""
        tools, *rest = arguments or (None,)
        try:
            return self.render(self.call_form.applied(messages), self.formed_tools(tools or self.fewest_tools), *rest)
        except UserError:
            return ""

    def formed_tools(self, tools: Tools | None) -> Tools | None:
        """The schemas in the form that the template reads."""
        if tools and self.needs_bare_tools:
            return _bare(tools)
        return tools

    def takes_role(self, role: str) -> bool:
        """Whether such a message shows after a reply with no call, and the assistant gets its turn after that."""
        if role not in self._roles:
            messages = [USER, ASSISTANT, observation(role)]
            prompt = self.attempt(messages)
            is_shown = SEE in after(prompt, SAY)
            # deepseekv3 shows a tool's result, but writes no generation prompt after it.
            gives_turn = role == "user" or self.always_prompts or prompt != self._finished(messages)
            self._roles[role] = is_shown and gives_turn
        return self._roles[role]

    def shows_images(self, role: str) -> bool:
        """Whether an image changes the render of a user's message or a tool's result, and is not just printed."""
        if f"{role} image" not in self._roles:
            reply = CALLER if self.calls.shows_results and role == "tool" else ASSISTANT
            text = {"type": "text", "text": SEE}
            renders = []
            for parts in ([text], [{"type": "image"}, text]):
                renders.append(self.attempt([USER, reply, {**observation(role), "content": parts}]))
            prints_parts = f"'{SEE}'" in renders[1] or f'"text": "{SEE}"' in renders[1]
            self._roles[f"{role} image"] = SEE in renders[1] and renders[0] != renders[1] and not prints_parts
        return self._roles[f"{role} image"]

    def tool_format(self) -> str | None:
        """The format whose parser reads the template's own calls back, "plain" with no tool support, else None."""
        if not self.takes_tools:
            return "plain"
        if self.calls.parser is None:
            return None
        name, _ = self.calls.parser
        return name

    def _shows_tool(self, tools: Tools) -> bool:
        try:
            return NAME in self.render([USER], tools)
        except UserError:
            return False

    def _find_fewest_tools(self) -> Tools | None:
        """What stands for no tools. A template that is meant for tools may need a list, or even one with a tool."""
        choices: list[Tools | None] = [None, [], TOOLS]
        for tools in choices:
            try:
                self.render([USER], self.formed_tools(tools))
            except UserError:
                continue
            return tools
        return None  # The next render raises the template's error.

    def _finished(self, messages: list[Message], tools: Tools | None = None) -> str:
        """The render with no generation prompt, or nothing if the template refuses."""
        return self.attempt(messages, tools, False)

    def _finished_reply(self, reply: Message) -> str:
        return self._finished([USER, reply], TOOLS if "tool_calls" in reply else None)

    def _gap(self, role: str) -> str:
        text = self.attempt([USER, ASSISTANT, observation(role)])
        return before(after(text, SAY), SEE)

    def _depends_on_history(self, role: str) -> bool:
        """Whether what follows a reply depends on the turns before it, as in a custom template that numbers them."""
        earlier_turn = [{"role": "assistant", "content": VALUE}, observation(role)]
        last_turn = [ASSISTANT, observation(role)]
        long = self.attempt([USER, *earlier_turn, *earlier_turn, *last_turn])
        short = self.attempt([USER, *last_turn])
        return bool(long) and after(long, SAY) != after(short, SAY)


def _bare(tools: Tools) -> Tools:
    return [tool.get("function", tool) for tool in tools]
