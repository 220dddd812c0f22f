"""Messages to ids, and sampled ids to a reply, under any Jinja chat template.

As a script, it shows what a template does to an episode, without loading weights:

    python chat_template.py HuggingFaceTB/SmolLM2-135M-Instruct --chat-template qwen3_without_thinking
"""

# The templates that comments name, such as gptoss, are files in the chat_templates folder of the trl package.

import argparse
import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from envs import Message, Reply, ToolCall
from envs.base import image_sources
from episode import Turn, to_list
from verbatim.model_files import end_token_ids, fetch, load_tokenizer, own_template, quiet_libraries
from verbatim.run import shared_flags
from verbatim.templates import probe_messages
from verbatim.templates.call_check import check_round_trip
from verbatim.templates.inspector import report
from verbatim.templates.message_forms import PREFILL_KEY, as_text_message, prefill_text
from verbatim.templates.probe_messages import ASSISTANT, THINK, USER, observation
from verbatim.templates.renderer import Renderer, text_after_reply
from verbatim.templates.reply_parser import Tools
from verbatim.templates.served import served_template
from verbatim.templates.targets import turns_at
from verbatim.user_error import UserError, run_script

_OPENING_TOKENS = 1_000_000  # how many tokens of such prompts are remembered
_PREFILL_TOKENS = 16  # how far from the end of a prompt to look for a reasoning marker


class ChatTemplate(Renderer):
    """Builds each turn's prompt and reads its reply. `Renderer` has the arguments, `render` and the stop tokens."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._openings: LRUCache[str, list[int]] = LRUCache(_OPENING_TOKENS, getsizeof=len)

    @classmethod
    def from_flags(cls, args: argparse.Namespace, folder: Path) -> "ChatTemplate":
        tokenizer = load_tokenizer(folder)
        tokenizer.chat_template = own_template(folder, tokenizer)
        template = cls(
            tokenizer,
            name=args.chat_template,
            kwargs=args.chat_template_kwargs,
            tool_format=args.tool_format,
            end_ids=end_token_ids(folder),
            raw_prompts=args.raw_prompts,
        )
        template.model_folder = folder.absolute()
        template.processor_kwargs = args.processor_kwargs
        if template.processor_kwargs:
            template.image_processor()  # It refuses names that it does not know.
        return template

    def prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        """The whole history, rendered and encoded: the first prompt, and each one under --retokenize.

        A last message of the assistant's is a prefill. It is left open, so that the reply goes on from it.
        """
        if tools:
            self.checked_tool_format()  # The replies will need a parser.
        if messages and as_text_message(messages[-1])["role"] == "assistant":
            return self.encode(self.render_prefill(messages[:-1], messages[-1], tools), messages)
        return self.encode(self.render(messages, tools), messages)

    def opening_prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        """The same as `prompt`, for a context that an env has set. A group's episodes often share those."""
        try:
            key = json.dumps([messages, tools, str(self.now)])
        except (TypeError, ValueError):  # An env may put anything in a message's other fields.
            return self.prompt(messages, tools)
        prompt = self._openings.get(key) or self.prompt(messages, tools)
        if len(prompt) <= _OPENING_TOKENS and not hasattr(prompt, "images"):  # Those would outweigh their tokens.
            self._openings[key] = prompt
        return copy.copy(prompt)

    def appended(
        self,
        turn: Turn,
        history: list[Message],
        opening: int,
        observed: list[Message],
        tools: Tools | None = None,
        reply: Message | None = None,
    ) -> list[int]:
        """The turn's ids, then what the template puts between a reply and the next generation prompt.

        `history` is what came before the reply, and `opening` is how much of it the env started with. Rendering
        only those keeps the cost of a turn from growing with the episode. `reply` is the message that `parse` gave.
        """
        needs_history = self.probe.counts_turns or image_sources(observed)  # Qwen-VL may number its images.
        context = history if needs_history else history[:opening]
        if reply is None and tools:
            number = sum(message["role"] == "assistant" for message in history[opening:])
            _, reply = self.parse(turn, tools, number=number)
        calls = reply.get("tool_calls", []) if reply else []
        text = self._without_written_end_text(turn, text_after_reply(self, context, calls, observed, tools))
        added = self.encode(text, observed, continues=True)
        already_written = self._count_already_written(added, turn.sampled_ids[-1])
        prompt = to_list(turn.ids.between(0, turn.ids.length))
        prompt += added[already_written:]
        return _with_images(prompt, turn, added)

    def continued(self, turn: Turn, observed: list[Message]) -> list[int]:
        """The next prompt under --single-message, where the observation's text goes on in the assistant's message."""
        if image_sources(observed):
            raise UserError("an observation has an image, which --single-message and --raw-prompts cannot show.")
        text = "\n".join(as_text_message(message)["content"] for message in observed)
        added = self.codec.encode(self.guard(text), continues=True)
        return _with_images(turn.prompt_ids + (self._without_stop(turn.sampled_ids) + added), turn, added)

    def parse(
        self,
        turn: Turn,
        tools: Tools | None = None,
        stop_strings: Sequence[str] = (),
        number: int = 0,
        prefill: Message | None = None,
    ) -> tuple[Reply, Message]:
        """What the env gets, and what goes into the history. `number` keeps call ids unique within an episode.

        `prefill` is the message that the reply went on from. The two are read as one, which replaces it in the history.
        """
        text_ids = self._without_stop(turn.sampled_ids)
        text = _cut_after_stop_string(self.codec.decode(text_ids), [*stop_strings, *self.stop_strings])
        prefilled = prefill_text(prefill, self.probe) if prefill else ""
        if prefilled:
            text = self._lost_space(turn, text) + text
        whole = self._unframed((prefilled or self._reasoning_prefill(turn)) + text)
        reasoning, after_reasoning = self._split_reasoning(whole, tools)
        stop_text = self.codec.decode(turn.sampled_ids[len(text_ids) :])
        content, calls = self._split_calls(after_reasoning, tools, stop_text)
        call_ids = self.probe.call_form.new_ids([call.name for call in calls], number, after_reasoning)
        for call, id in zip(calls, call_ids, strict=True):
            call.id = id
        reply = Reply(text, content.strip(), reasoning, calls)

        # Whatever the template has no field for stays in the content, as it was sampled.
        message: Message = {"role": "assistant", "content": whole}
        has_reasoning = after_reasoning != whole
        if has_reasoning and self.probe.reasoning_field:
            message["content"] = self.probe.reasoning.without_channels(after_reasoning).lstrip()
            message[self.probe.reasoning_field] = reasoning
        if calls and self._can_render(calls):
            if has_reasoning and not self.probe.reasoning_field:
                content, _ = self._split_calls(whole, tools, stop_text)
            message["content"] = content.strip()
            message["tool_calls"] = [_as_message_call(call) for call in calls]
        if prefilled:
            message[PREFILL_KEY] = prefilled
        return reply, message

    def to_turns(self, messages: list[Message], tools: Tools | None = None, last: int | None = None) -> list[Turn]:
        """A turn for each assistant message (or the `last` few), prompted as it would be in deployment."""
        roles = [as_text_message(message)["role"] for message in messages]
        places = [place for place in range(1, len(roles)) if roles[place] == "assistant"]
        if last:
            places = places[-last:]
        return turns_at(self, messages, places, tools)

    def check_round_trip(self, opening: list[Message], tools: Tools, retokenize: bool = False) -> None:
        """Raise UserError unless a call to one of `tools`, after `opening`, is read back and followed by its result."""
        if tools and not self._lacks_template:
            check_round_trip(self, opening, tools, retokenize)

    def served(self) -> str | dict[str, str]:
        """The Jinja that gives these prompts through transformers' own `apply_chat_template`. An export saves it."""
        return served_template(self)

    def history_change(self) -> str | None:
        """How a prompt rendered afresh differs from one that was appended to, if it does."""
        if self._lacks_template:
            return None
        opener, closer = self.probe.reasoning_markers
        sampled_ids = self.codec.encode(f"{opener}{THINK}{closer}{ASSISTANT['content']}")
        _, message = self.parse(Turn.of([], sampled_ids))
        if THINK not in self.render([USER, message, observation("user")], self.probe.fewest_tools):
            return "drops the reasoning of earlier turns"
        if self.probe.moves_opening:
            return "moves the system text or the tools to the last user message"
        first_prompt = self.probe.first
        if not self.probe.second.startswith(first_prompt):
            kept = os.path.commonprefix([first_prompt, self.probe.second])
            changed = first_prompt.removeprefix(kept)
            return f"changes {changed[:40]!r} in earlier turns"
        return None

    def _lost_space(self, turn: Turn, text: str) -> str:
        """The space that SentencePiece dropped before `text`, if any. After a prefill, it parts two words."""
        if not self.codec.adds_space:
            return ""
        last = turn.prompt_end(1)
        in_context = self.codec.decode(last + turn.sampled_ids).removeprefix(self.codec.decode(last))
        return " " if in_context.startswith(f" {text}") else ""

    def _without_written_end_text(self, turn: Turn, ending: str) -> str:
        """The template's `ending` less its `end_text`, if the model has written that itself."""
        if not self.end_text or not ending.lstrip().startswith(self.end_text):
            return ending
        _, found, rest = self.codec.decode(self._without_stop(turn.sampled_ids)).rpartition(self.end_text)
        if not found or rest.strip():
            return ending
        return ending.lstrip().removeprefix(self.end_text).removeprefix(rest)

    def _count_already_written(self, ending: list[int], last_sampled: int) -> int:
        """How many ids at the start of the template's `ending` the model has written itself.

        The stop token need not come first: laguna has a newline before it, and cohere2 another control token.
        """
        for index, id in enumerate(ending):
            is_control = id in self.control_tokens
            ends_reply = id in self.stop_ids or (index == 0 and is_control)
            if id == last_sampled and ends_reply:
                return index + 1
            if not is_control and self.codec.decode([id]).strip():
                break  # This is text of the next message.
        return 0

    def _without_stop(self, ids: list[int]) -> list[int]:
        if ids and ids[-1] in self.stop_ids:
            return ids[:-1]
        return ids

    def _reasoning_prefill(self, turn: Turn) -> str:
        """The end of a prompt that opens the reasoning block for the model, as deepseek_r1_distill's does."""
        opener, _ = self.probe.reasoning_markers
        tail = self.codec.decode(turn.prompt_end(_PREFILL_TOKENS))
        if not tail.rstrip().endswith(opener):
            return ""
        return tail[tail.rindex(opener) :]

    def _unframed(self, text: str) -> str:
        """The text without the markup that the template writes around content, which would otherwise be doubled."""
        # gptoss writes <|channel|>final<|message|> before the content. glm5_2 writes </think> there, which must
        # stay until the reasoning has been split off.
        _, closer = self.probe.reasoning_markers
        if closer not in self.probe.opening:
            text = text.removeprefix(self.probe.opening)
        if self.end_text and text.rstrip().endswith(self.end_text):
            text = text.rstrip().removesuffix(self.end_text)
        return text

    def _split_reasoning(self, text: str, tools: Tools | None) -> tuple[str, str]:
        """The reasoning, and the rest of the reply."""
        if tools and self._has_marker_in_call(text, tools):
            return "", text
        reasoning, rest = self.probe.reasoning.split(text)
        if self.probe.reasoning.holds_calls and not rest:
            thoughts, calls = self._split_calls(reasoning, tools)
            if calls:
                thoughts = os.path.commonprefix([thoughts, reasoning])
                return thoughts.strip(), reasoning.removeprefix(thoughts)
        return reasoning, rest

    def _has_marker_in_call(self, text: str, tools: Tools) -> bool:
        """Whether the first reasoning marker is in a call's arguments, which splitting there would change."""
        places = [text.index(marker) for marker in self.probe.reasoning_markers if marker in text]
        if not places:
            return False
        _, begun = self.call_parser()(text[: min(places)], tools)
        if not begun or not begun[-1].error:
            return False
        _, calls = self.call_parser()(text, tools)
        return any(not call.error for call in calls[len(begun) - 1 :])

    def _split_calls(self, text: str, tools: Tools | None, stop_text: str = "") -> tuple[str, list[ToolCall]]:
        """The content and the calls. `stop_text` is the token that ended the reply, which may also close a call."""
        if not tools:
            return self.probe.reasoning.without_channels(text), []
        content, calls = self.call_parser()(text, tools)
        if stop_text and calls and calls[-1].error:
            closed_content, closed_calls = self.call_parser()(text + stop_text, tools)
            if not closed_calls[-1].error:
                content = closed_content.removesuffix(stop_text)
                calls = closed_calls
        return self.probe.reasoning.without_channels(content), calls

    def _can_render(self, calls: list[ToolCall]) -> bool:
        """Whether the template, given these as a message's "tool_calls", would write them as the model did."""
        if self.tool_format == "plain" or self.tool_format != self.own_tool_format or not self.probe.takes_calls:
            return False
        if any(call.error for call in calls):
            return False
        return len(calls) == 1 or self.probe.takes_parallel_calls  # llama3_1 refuses more than one.


def _with_images(prompt: list[int], turn: Turn, added: list[int]) -> list[int]:
    if not turn.images and not hasattr(added, "images"):
        return prompt
    from verbatim.templates.images import with_images_of

    return with_images_of(prompt, turn, added)


def _cut_after_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """The text up to the end of its first stop string. That may end inside a token, so the ids stay whole."""
    ends = [text.index(stop) + len(stop) for stop in stop_strings if stop in text]
    return text[: min(ends, default=len(text))]


def _as_message_call(call: ToolCall) -> dict[str, Any]:
    arguments = copy.deepcopy(call.arguments)  # The env gets the call too, and may change it.
    return probe_messages.call(call.name, arguments, call.id)


def main(argv: list[str] | None = None) -> None:
    parser = shared_flags.make_parser(__doc__)
    parser.add_argument("model", help="A Hub name or a folder. Only its tokenizer is read.")
    shared_flags.add_template_flags(parser)
    args = parser.parse_args(argv)
    quiet_libraries()
    folder = fetch(args.model, weights=False)
    print(report(ChatTemplate.from_flags(args, folder)))


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
