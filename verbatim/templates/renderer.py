"""Messages to text under a Jinja chat template, and the template's special tokens. `ChatTemplate` extends this."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from envs.base import Message, image_sources
from verbatim.templates.derived_parser import DERIVED, Parser
from verbatim.templates.message_forms import (
    as_text_message,
    fold,
    joined_to_prompt,
    prefill_text,
    with_replies_accepted,
)
from verbatim.templates.probe import Probe
from verbatim.templates.probe_messages import ASK, ASSISTANT, SAY, USER, after, before, call, caller, observation, tags
from verbatim.templates.reply_parser import TOOL_FORMATS, Tools
from verbatim.templates.text_codec import CUT, TextCodec, encodable, make_guard
from verbatim.user_error import UserError, first_line

_BUILT_IN_FOLDER = Path(__file__).parents[2] / "chat_templates"  # It is beside verbatim/, in a clone and in a wheel.

# A stand-in for a reply in a render, to show where the reply goes. It is random, so no message holds it.
SENTINEL = f"reply{CUT[::-1]}"

# Models write these and prompts mention them, so they are control tokens only if the tokenizer marks them special.
REPLY_MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}

# For each name, a line of Jinja to put first, and the file.
BUILT_IN = {
    "chatml": ("", "chatml.jinja"),
    "qwen3_with_thinking": ("{%- set keep_thinking = true %}\n", "qwen3.jinja"),
    "qwen3_without_thinking": ("{%- set keep_thinking = false %}\n", "qwen3.jinja"),
}

_CHOICES = f"Pass --chat-template with a file, or one of: {', '.join(BUILT_IN)}."

# The probe needs something to render when a base model has no template. This has no markup, so only EOS ends a reply.
_NO_MARKUP = "{% for message in messages %}{{ message.content }}{% endfor %}"


def read_template(name: str | None, tokenizer: Any) -> str:
    named = _named_templates(tokenizer)
    if name is None:
        if not tokenizer.chat_template:
            raise UserError(f"the model has no chat template. {_CHOICES} For plain text, pass --raw-prompts.")
        return named["tool_use"] if set(named) == {"tool_use"} else tokenizer.get_chat_template()
    if name in named:
        return named[name]
    if name in BUILT_IN:
        setting, file = BUILT_IN[name]
        return setting + (_BUILT_IN_FOLDER / file).read_text()
    if not Path(name).is_file():
        raise UserError(f'chat template "{name}" is neither a file nor a built-in name. {_CHOICES}')
    try:
        return Path(name).read_text(encoding="utf-8-sig")  # drops a BOM, and reads CRLF as LF
    except UnicodeDecodeError:
        raise UserError(f"chat template {name} is not UTF-8 text. Save it as UTF-8.") from None


def _named_templates(tokenizer: Any) -> dict[str, str]:
    templates = getattr(tokenizer, "chat_template", None)  # A shipped template or a file needs no tokenizer.
    return templates if isinstance(templates, dict) else {}


class Renderer:
    """A chat template, with what probing it has shown.

    `name` is a file or a built-in name, and None is the model's own template. `kwargs` are variables for it.
    `end_ids` are the model's own stop tokens. `now` is the date that the template may print.
    With `raw_prompts`, a model may have no template. `source` is then empty, and messages cannot be rendered.
    """

    def __init__(
        self,
        tokenizer: Any,
        name: str | None = None,
        kwargs: dict[str, Any] | None = None,
        tool_format: str = "auto",
        end_ids: Sequence[int] = (),
        now: datetime | None = None,
        raw_prompts: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.raw_prompts = raw_prompts
        if raw_prompts and name is None and not tokenizer.chat_template:
            self.source = ""
        else:
            self.source = read_template(name, tokenizer)
        # A tokenizer may have a second template, which transformers uses when there are tools.
        self.tool_source = self.source
        if name is None:
            self.tool_source = _named_templates(tokenizer).get("tool_use", self.source)
        self.is_models_own = self.source in (tokenizer.chat_template, *_named_templates(tokenizer).values())
        self._lacks_template = raw_prompts and not self.source
        self.name = f"chat template {name}" if name else "the model's chat template"
        self.kwargs = kwargs or {}
        self.now = now or datetime.now()
        self.wants_parts = False
        self.wants_parts = self._shows_only_parts()
        # The model's folder, and --processor-kwargs. Its processor is loaded when the first image comes.
        self.model_folder: Path | None = None
        self.processor_kwargs: dict[str, Any] = {}
        self.has_met_images = False
        self.probe = Probe(self._render, self.name, self.source + self.tool_source)
        # The source of zephyr names eos_token, and only a render spells it out.
        self.codec = TextCodec(tokenizer, markup=self.source + self.probe.second)

        self.asked_tool_format = tool_format
        self.own_tool_format = self.probe.tool_format()
        self.tool_format = self.own_tool_format if tool_format == "auto" else tool_format
        if self.own_tool_format == "plain" and self.tool_format != "plain":
            raise UserError(f"{self.name} shows no tools, so --tool-format can only be plain.")

        self.control_tokens = self._find_control_tokens()
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = self._find_stop_ids(end_ids)
        self.end_text = self._find_end_text()
        self.stop_strings = [] if self.end_of_turn else tags(self.end_text)  # No token ends a turn, so these must.
        self.guard = make_guard(self.control_tokens.values())
        self.reply_guard = make_guard(self._turn_tokens(except_in="".join(self.probe.reasoning_markers)))
        # Where reasoning is a message of its own, its markers would start and end messages inside a reply's content.
        self._content_guard = make_guard(self._turn_tokens()) if self.probe.reasoning.is_channel else self.reply_guard
        self._generation_prompt = GenerationPrompt(self.probe, self.control_tokens.values())

    def render(self, messages: list[Message], tools: Tools | None = None, add_generation_prompt: bool = True) -> str:
        """The messages as text for `codec.encode`, guarded so that what they hold cannot become a control token."""
        try:
            return self.render_as_given(messages, tools, add_generation_prompt)
        except UserError:
            accepted = with_replies_accepted(messages, self.probe, lambda sample: self._renders(sample, tools))
        return self.render_as_given(accepted, tools, add_generation_prompt)

    def render_as_given(self, messages: list[Message], tools: Tools | None, add_generation_prompt: bool) -> str:
        """Like `render`, but a reply that the template refuses is an error, and gets no other form."""
        if self._lacks_template:
            raise UserError(f"the model has no chat template, so a prompt must be a string, with no tools. {_CHOICES}")
        guard: Callable[[Message], Message] = self._guard_message
        if any(isinstance(message, dict) and image_sources([message]) for message in messages):
            guard = self._guard_with_images()
        plain_tools = self.tool_format == "plain"
        schemas = self.guard(tools or [])
        folded = fold(messages, schemas, self.probe, plain_tools, guard, self.name)
        if plain_tools or not schemas:
            if self.probe.fewest_tools:
                raise UserError(f"{self.name} renders only with tools. Give the env some, or pass another template.")
            schemas = self.probe.fewest_tools  # There are none, or `fold` has written them into the system message.
        return self._render(folded, self.probe.formed_tools(schemas), add_generation_prompt)

    def encode(self, text: str, messages: list[Message], continues: bool = False) -> list[int]:
        """The ids of a render, in which the images of `messages` are shown. If there are any, it has `images`."""
        if not image_sources(messages):
            return self.codec.encode(text, continues=continues)
        from verbatim.templates.images import encode_with_images

        return encode_with_images(self.codec, self.image_processor(), text, messages, continues)

    def image_processor(self) -> Any:
        """The model's image processor. Raises UserError if the model or the template takes no images."""
        if self.model_folder is None:
            raise UserError("a message has image content. Only text can be shown without a model's processor.")
        from verbatim.vision import load_processor

        processor = load_processor(self.model_folder, self.processor_kwargs)
        if not self.probe.shows_images("user"):
            raise UserError(f"{self.name} shows no images. Pass a --chat-template that was made for this model.")
        self.has_met_images = True
        return processor

    def render_prefill(self, history: list[Message], prefill: Message, tools: Tools | None) -> str:
        """Like `render`, but it ends inside the assistant's message `prefill`."""
        text = prefill_text(prefill, self.probe)
        opener, closer = self.probe.reasoning_markers
        if text and opener not in text and closer not in text:
            # The template says what stands before content, as it does for transformers' continue_final_message.
            stand_in = {"role": "assistant", "content": text + SENTINEL}
            whole = self.render([*history, stand_in], tools, add_generation_prompt=False)
            return whole.partition(SENTINEL)[0]

        # In a finished message, deepseek_r1_distill would drop the reasoning, and qwen3 would close it.
        prompt = self.render(history, tools)
        return prompt + self.reply_guard(joined_to_prompt(prompt, text, opener))

    def raw_prompt(self, text: str) -> list[int]:
        """The ids of the text as it is, for --raw-prompts. A control token that it spells counts as one."""
        return self.codec.encode_document(encodable(text))

    def is_rendered(self, text: str) -> bool:
        """Whether the text ends in this template's generation prompt, and so has been rendered already."""
        return self._generation_prompt.ends(text)

    def checked_tool_format(self) -> str:
        if self.tool_format is None:
            raise UserError(
                f"the env has tools, but {self.name} writes no calls that can be read back exactly. Pass "
                "--tool-format plain to describe them in text, or name a format that the model knows."
            )
        return self.tool_format

    def call_parser(self) -> Parser:
        if self.checked_tool_format() == DERIVED and self.probe.calls.parser:
            _, parser = self.probe.calls.parser
            return parser
        return TOOL_FORMATS[self.checked_tool_format()]

    def _renders(self, messages: list[Message], tools: Tools | None) -> bool:
        try:
            self.render_as_given(messages, tools, add_generation_prompt=messages[-1]["role"] != "assistant")
        except UserError:
            return False
        return True

    def _render(self, messages: list[Message], tools: Tools | None = None, add_generation_prompt: bool = True) -> str:
        source = self.tool_source if tools else self.source
        if self.wants_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_NO_MARKUP if self._lacks_template else source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                strftime_now=self.now.strftime,
                **self.kwargs,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self.name}, line {error.lineno}: {error.message} Fix its Jinja.") from None
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[-6:])
            raise UserError(
                f'{self.name} raised "{first_line(error)}" on messages from {roles}. '
                "Check --chat-template-kwargs, or pass another --chat-template."
            ) from None

    def _shows_only_parts(self) -> bool:
        """Whether content must be a list of parts. smolvlm's template shows nothing of a string."""
        conversation = [USER, ASSISTANT, observation("user")]

        def shows_all(messages: list[Message]) -> bool:
            with suppress(UserError):
                text = self._render(messages)
                return all(message["content"] in text for message in conversation)
            return False

        return not shows_all(conversation) and shows_all([_with_parts(message) for message in conversation])

    def _guard_with_images(self) -> Callable[[Message], Message]:
        """A guard that also covers image tokens, which a reply could otherwise spell like other markup of its own."""
        processor = self.image_processor()
        guard_image_tokens = make_guard([processor.placeholder, processor.feature_token])
        return lambda message: guard_image_tokens(self._guard_message(message))

    def _guard_message(self, message: Message) -> Message:
        if message["role"] == "assistant":
            return self._content_guard(message)
        return self.guard(message)

    def _turn_tokens(self, except_in: str = "") -> list[str]:
        """The control tokens that start or end turns. A reply may hold other markup, such as a malformed call."""
        gaps = "".join(self.probe.between.values()) + self.probe.calls.gap
        turn_markup = self.probe.second + self.probe.instruction_markup + gaps + self.codec.decode(self.stop_ids)
        return [token for token in self.control_tokens.values() if token in turn_markup and token not in except_in]

    def _find_control_tokens(self) -> dict[int, str]:
        """The special tokens, and other added ones that the template writes, such as Qwen3's <tool_response>."""
        control_tokens = {}
        sources = self.source + self.tool_source
        for id, token in self.tokenizer.added_tokens_decoder.items():
            text = token.content
            is_template_markup = text.strip() and text in sources and text not in REPLY_MARKUP
            if token.special or is_template_markup:
                control_tokens[id] = text
        return control_tokens

    def _control_ids(self, text: str) -> list[int]:
        return [id for id in self.codec.encode(text, continues=True) if id in self.control_tokens]

    def _find_end_of_turn(self) -> dict[str, int]:
        """The token that ends a reply, by the role that comes next. None is found where the markers are plain text.

        It compares the control tokens after a conversation's last reply with those between a reply and a message.
        """
        after_last = self._control_ids(self.probe.closing)
        if self.probe.always_prompts and self.tokenizer.eos_token_id not in after_last:
            # In llama3_1_v2 the rest is a generation prompt that was not asked for. So it is in Command R7B, whose
            # turn ends only with the second token, its EOS.
            after_last = after_last[:1]
        _, closer = self.probe.reasoning_markers
        reasoning_closer = self._control_ids(closer)

        end_of_turn = {}
        for role, text in self.probe.between.items():
            between = self._control_ids(text)
            in_both = os.path.commonprefix([after_last, between])
            if in_both:
                # Most templates have one such token. cohere2 has two, and only the second ends the turn. Command R
                # goes on after its EOS, with an instruction.
                is_eos = self.tokenizer.eos_token_id in in_both
                end_of_turn[role] = self.tokenizer.eos_token_id if is_eos else in_both[-1]
            elif between and between[0] not in reasoning_closer:
                # olmo3_instruct ends its last reply differently, and glm4moe ends one by opening the next message.
                end_of_turn[role] = between[0]
            elif after_last:
                # In gptoss the <|end|> between messages also closes the reasoning, so sampling must not stop there.
                end_of_turn[role] = after_last[0]

        calls = self.probe.calls
        if calls.stop and self._control_ids(calls.stop):
            end_of_turn["tool"] = self._control_ids(calls.stop)[0]
        return end_of_turn

    def _find_end_text(self) -> str:
        """What follows a reply's content and is no stop token: cohere2's <|END_RESPONSE|>, or a marker that is text."""
        closing = self.probe.closing
        stop_tokens = [self.codec.decode([id]) for id in self.codec.encode(closing) if id in self.stop_ids]
        if stop_tokens:
            return before(closing, stop_tokens[0]).strip()
        return "".join(tags(closing)[:1]) or closing.strip()

    def _find_stop_ids(self, end_ids: Sequence[int]) -> list[int]:
        """The template's stop tokens and the model's, less one that closes reasoning, after which a reply goes on."""
        of_model = {*end_ids, self.tokenizer.eos_token_id} - {None}
        of_template = set(self.end_of_turn.values())
        if of_template:
            of_model -= set(self._control_ids(self.probe.reasoning.closer))
        return sorted(of_model | of_template)


def _with_parts(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


# ---- Telling whether a text has been rendered already ----

# A marker need not be a token of its own: Llama 2 spells [/INST] with ordinary ones.
_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{2,}\]")


class GenerationPrompt:
    """The marker with which a template gives the assistant its turn. A text that ends in it is rendered already."""

    def __init__(self, probe: Probe, control_tokens: Iterable[str]) -> None:
        self._reasoning_markers = probe.reasoning_markers
        after_user = after(probe.first, ASK)
        end_of_user = after(probe.attempt([USER], None, False), ASK)
        tokens = list(control_tokens)

        # Plain text, such as "Answer:", may end any question, so a template that has only that gets no marker.
        self._marker = None
        # mistral adds nothing to the [/INST] that ends the user's message, which the second try finds.
        for ending in (after_user.removeprefix(end_of_user), after_user):
            marker = self._without_reasoning_markers(ending).lstrip()
            if _MARKUP.search(marker) or any(token in marker for token in tokens):
                self._marker = marker
                break

    def ends(self, text: str) -> bool:
        return self._marker is not None and self._without_reasoning_markers(text).endswith(self._marker)

    def _without_reasoning_markers(self, text: str) -> str:
        """The text may have been rendered with thinking on or off, whatever the setting is here."""
        opener, closer = self._reasoning_markers
        return text.rstrip().removesuffix(closer).rstrip().removesuffix(opener).rstrip()


# ---- The text that a template puts between a sampled reply and the next one ----

_LATER_REPLY = {"role": "assistant", "content": f"later{SENTINEL[::-1]}"}


def text_after_reply(
    template: Renderer,
    context: list[Message],
    calls: list[dict[str, Any]],
    observed: list[Message],
    tools: Tools | None,
) -> str:
    """What the template writes from the end of a reply's text to the end of the next generation prompt.

    `context` came before the reply, and `calls` are those of its message. A stand-in is rendered in its place.
    """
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
