"""Finished messages to the turns in which a model would have sampled them. This is what SFT trains on."""

from functools import lru_cache

from envs.base import Message, image_sources
from episode import Turn
from verbatim.templates.call_check import check_instructions
from verbatim.templates.message_forms import (
    PREFILL_KEY,
    as_text_message,
    call_spelling,
    joined_to_prompt,
    pop_reasoning,
    prefill_text,
    without_prefill,
    written_text,
)
from verbatim.templates.probe_messages import CALL, SAY, THINK, TOOLS, USER, VALUE, after, observation
from verbatim.templates.renderer import SENTINEL, Renderer
from verbatim.templates.reply_parser import Tools, split_reasoning
from verbatim.templates.text_codec import encodable
from verbatim.user_error import UserError


def turns_at(template: Renderer, messages: list[Message], places: list[int], tools: Tools | None) -> list[Turn]:
    """A turn for the assistant's message at each of `places`, prompted as it would be in deployment."""
    for place in places:
        check_target_is_whole(template, as_text_message(messages[place]), tools)
    return _turns_at(template, messages, places, tools)


def check_target_is_whole(template: Renderer, message: Message, tools: Tools | None) -> None:
    """Raise UserError if the template would leave a part of a message of this shape out of its target."""
    reasoning, content = _reasoning_and_content(template, _with_reasoning_in_place(template, message))
    call_count = min(len(message.get("tool_calls", ())), 2)
    _check_shape(template, bool(reasoning), bool(content), call_count, bool(tools))


@lru_cache(maxsize=64)
def _check_shape(template: Renderer, reasons: bool, has_content: bool, call_count: int, has_tools: bool) -> None:
    """The check itself, on a stand-in whose parts can be found again. Rows of one shape share it."""
    message: Message = {"role": "assistant", "content": SAY if has_content else ""}
    if reasons:
        message["reasoning_content"] = THINK
    if call_count:
        message["tool_calls"] = [CALL] * call_count
    (turn,) = _turns_at(template, [USER, message], [1], TOOLS if has_tools else None)
    target = template.codec.decode(turn.sampled_ids)

    is_lost = {
        "reasoning": reasons and THINK not in target and not turns_thinking_off(template),
        "content": has_content and SAY not in target,
        "tool calls": target.count(VALUE) < call_count,
    }
    lost = " and ".join(part for part in is_lost if is_lost[part])
    if lost:
        way_out = "--tool-format plain or another --chat-template" if call_count else "another --chat-template"
        raise UserError(
            f"{template.name} ends a reply like this one without its {lost}, which would not be trained. "
            f"Pass {way_out}."
        )
    spelling = call_spelling(template.probe, template.tool_format == "plain")
    if call_count and has_tools and spelling:  # The template writes no calls, so their format is our guess.
        check_instructions(template, spelling.write([CALL]), system=[], can_be_named=False)


def _turns_at(template: Renderer, messages: list[Message], places: list[int], tools: Tools | None) -> list[Turn]:
    messages = [_with_reasoning_in_place(template, as_text_message(message)) for message in messages]
    turns = []
    for place in places:
        history = messages[:place]
        message = messages[place]
        if message.get(PREFILL_KEY):
            prefill = {"role": "assistant", "content": message[PREFILL_KEY]}
            prompt = template.render_prefill(history, prefill, tools)
            target = _target_after_prefill(template, history, prefill, message, tools)
        else:
            prompt = template.render(history, tools)
            target = _target(template, prompt, history, message, tools)
        if message.get("tool_calls"):
            target = _without_afterword(template, target)
        if not template.end_of_turn:  # A server stops at EOS, and would pass on a marker that is text.
            target = target.removesuffix(template.probe.closing)
        target_ids = template.codec.encode(target, continues=True)
        prompt_ids = template.encode(prompt, history)
        images = getattr(prompt_ids, "images", None)
        turns.append(Turn.of(prompt_ids, _ended(template, target_ids, message), images=images))
    return turns


def raw_turns_at(template: Renderer, messages: list[Message], places: list[int]) -> list[Turn]:
    """The turns at `places` under --raw-prompts, where the messages are one text, joined as in a rollout."""
    if image_sources(messages):
        raise UserError("it has an image, which --raw-prompts cannot show.")
    texts = [written_text(message, template.probe) for message in messages]
    has_replied = False
    for place in range(1, len(messages)):
        if "assistant" in (messages[place - 1]["role"], messages[place]["role"]):
            has_replied = True
        else:
            texts[place] = ("\n" if has_replied else "\n\n") + texts[place]

    end = template.tokenizer.eos_token_id
    if template.is_rendered(texts[0]) or end is None:
        end = template.end_of_turn.get("user", template.stop_ids[0])

    turns = []
    for place in places:
        prefill = messages[place].get(PREFILL_KEY, "")
        prompt = "".join(texts[:place]) + prefill
        target = without_prefill(texts[place], prefill)
        if target is None:
            raise _lost_prefill()
        if target.rstrip().endswith(tuple(template.codec.decode([id]) for id in template.stop_ids)):
            ids = template.codec.encode(encodable(target.rstrip()), continues=True)
        else:
            ids = [*template.codec.encode(encodable(target), continues=True), end]
        turns.append(Turn.of(template.raw_prompt(prompt), ids))
    return turns


def has_reasoning(template: Renderer, message: Message) -> bool:
    reasoning, _ = _reasoning_and_content(template, _with_reasoning_in_place(template, message))
    return bool(reasoning)


def turns_thinking_off(template: Renderer) -> bool:
    """Whether the prompt closes the reasoning block, as qwen3_5_nothink's does, which leaves no place for any."""
    _, closer = template.probe.reasoning_markers
    return template.probe.first.rstrip().endswith(closer)


def _with_reasoning_in_place(template: Renderer, message: Message) -> Message:
    """The message with a <think> block, as most data has it, moved to a field if the template needs that (gptoss)."""
    opener, _ = template.probe.reasoning_markers
    needs_field = opener != "<think>" or template.probe.doubles_inline_reasoning
    if message["role"] != "assistant":
        return message
    content = message["content"].lstrip()
    has_block = content.startswith("<think>") and "</think>" in content
    if not needs_field or not has_block or message.get(PREFILL_KEY):
        return message
    reasoning, content = split_reasoning(content, "<think>", "</think>")
    return {"reasoning_content": reasoning, **message, "content": content.lstrip()}


def _reasoning_and_content(template: Renderer, message: Message) -> tuple[str, str]:
    inline_reasoning, content = template.probe.reasoning.split(message["content"])
    reasoning = pop_reasoning(dict(message)) or inline_reasoning
    return reasoning, content.lstrip()


def _target(template: Renderer, prompt: str, history: list[Message], message: Message, tools: Tools | None) -> str:
    opener, closer = template.probe.reasoning_markers
    reasoning, content = _reasoning_and_content(template, message)
    if message.get("tool_calls"):
        template.render_as_given([USER, message], tools, add_generation_prompt=False)  # It raises if they do not show.
    is_closed = prompt.rstrip().endswith(closer)
    if is_closed and reasoning:
        return _from_content_on(template, history, message, content, tools)

    whole = _finished(template, history, message, tools)
    target = whole.removeprefix(prompt)
    has_block = closer in message["content"] and not is_closed
    keeps_reasoning = template.reply_guard(reasoning).strip() in target and (closer in target or not has_block)
    # Nemotron Nano writes a last message after its generation prompt's opener, whatever the message holds.
    is_open = prompt.rstrip().endswith(opener)
    closes_block = closer in target and not target.lstrip().startswith(opener)
    if whole.startswith(prompt) and keeps_reasoning and (closes_block or not is_open):
        return target

    # The template drops a finished message's reasoning, or its generation prompt ends in text that such a message
    # lacks. deepseek_r1_distill does both.
    marks = template.probe.reasoning
    is_only_calls = message.get("tool_calls") and not content
    content_opener = "" if is_only_calls else marks.content_opener
    block = ""
    if has_block and message["content"].endswith(content) and reasoning in message["content"]:
        block = joined_to_prompt(prompt, message["content"].removesuffix(content), opener)
    elif is_open:
        block = reasoning + marks.closer.strip() + content_opener
    elif reasoning:
        block = marks.opener + reasoning + marks.closer + content_opener
    return template.reply_guard(block) + _from_content_on(template, history, message, content, tools)


def _from_content_on(
    template: Renderer, history: list[Message], message: Message, content: str, tools: Tools | None
) -> str:
    """What the template writes for `message` from the start of `content`: that, any calls, and the ending."""
    stand_in = {**message, "content": SENTINEL + content}
    pop_reasoning(stand_in)
    whole = _finished(template, history, stand_in, tools)
    if not message.get("tool_calls"):
        return after(whole, SENTINEL)
    # Command R7B shows no content beside calls, and gemma4 shows it after them.
    alone = template.probe.calls.reply_in(template.render([USER, stand_in], tools, add_generation_prompt=False))
    if alone.lstrip().startswith(SENTINEL):
        return after(whole, SENTINEL)
    stand_in["content"] = content
    return template.probe.calls.reply_in(template.render([USER, stand_in], tools, add_generation_prompt=False))


def _finished(template: Renderer, history: list[Message], message: Message, tools: Tools | None) -> str:
    """A render in which `message` is one whole turn. What follows its stop token is cut off later."""
    messages = [*history, message]
    if message.get("tool_calls") and template.probe.calls.splits_last_message:
        messages.append(observation("tool"))
    return template.render(messages, tools, add_generation_prompt=False)


def _without_afterword(template: Renderer, target: str) -> str:
    """The target without the instruction that ends each render of Command R+, with no stop token after a call."""
    calls = template.probe.calls
    text_stops_before_it = set(template.codec.encode(calls.ending_of_text)) & set(template.stop_ids)
    if text_stops_before_it and calls.ending.strip() and not calls.stop:
        return target.removesuffix(calls.ending)
    return target


def _target_after_prefill(
    template: Renderer, history: list[Message], prefill: Message, message: Message, tools: Tools | None
) -> str:
    opener, _ = template.probe.reasoning_markers
    prefilled = template.reply_guard(prefill_text(prefill, template.probe))
    ending = _from_content_on(template, history, message, "", tools)
    written = written_text(message, template.probe)
    # A reply that closed a block which nothing had opened made the prefill a part of its reasoning.
    for text in (written, written.removeprefix(opener), message["content"]):
        target = without_prefill(template.reply_guard(text) + ending, prefilled)
        if target is not None:
            return target
    raise _lost_prefill()


def _lost_prefill() -> UserError:
    return UserError(f'a reply does not start with its "{PREFILL_KEY}" under this template. Remove the row.')


def _ended(template: Renderer, ids: list[int], message: Message) -> list[int]:
    """The ids up to their first stop token, where sampling would end. One is added if there is none."""
    for index, id in enumerate(ids):
        if id in template.stop_ids:
            return ids[: index + 1]
    # glm4moe ends a reply by opening the next message: <|observation|> after a call, and otherwise <|user|>.
    if message.get("tool_calls") and "tool" in template.end_of_turn:
        return [*ids, template.end_of_turn["tool"]]
    if "user" in template.end_of_turn:
        return [*ids, template.end_of_turn["user"]]
    return [*ids, template.stop_ids[0]]
