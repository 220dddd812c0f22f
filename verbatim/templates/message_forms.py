"""Putting messages into a form that a given template shows in full. docs/templates.md lists these folds."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from envs.base import Message, image_part, is_image_part
from verbatim.messages import standard_part
from verbatim.templates.call_probe import PLAIN_SPELLING, Spelling
from verbatim.templates.probe import Probe
from verbatim.templates.probe_messages import ASSISTANT, CALL_ID, REASONING_FIELDS, USER, call
from verbatim.templates.text_codec import CUT
from verbatim.user_error import UserError

PLAIN_TOOLS = """You can call these tools:
{schemas}
To call one, write <tool_call>{{"name": "tool name", "arguments": {{...}}}}</tool_call> and wait for its result."""

_IMAGE_MARK = f"image{secrets.token_hex(12)}"  # It is random, so no text holds it.
PART_TYPES = ("text", "image", "image_url", "input_image", "audio", "input_audio", "video", "file")


def as_text_message(message: Any) -> Message:
    """A copy whose content is a string, or parts if it has images, and whose calls have the usual shape."""
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    if not has_role or not any(key in message for key in ("content", "tool_calls", *REASONING_FIELDS)):
        raise UserError(f'a message must be a dict with "role" and "content", not {str(message)[:80]!r}.')
    copy = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    copy["content"] = _content_of(message)
    copy.pop("images", None)
    if thoughts := _thinking_parts(message):
        copy["reasoning_content"] = "".join(str(part.get("thinking", "")) for part in thoughts)
    if message.get("tool_calls"):
        copy["tool_calls"] = [_as_call(given) for given in message["tool_calls"]]
    return copy


def pop_reasoning(message: Message) -> str | None:
    """Removes every field that may hold reasoning, and returns the first that is not empty."""
    values = [message.pop(field, None) for field in REASONING_FIELDS]
    for value in values:
        if value:
            return value
    return None


def _content_of(message: Message) -> str | list[dict[str, Any]]:
    """The content, which may be missing, a string, or a list of parts as in OpenAI's API."""
    role = message["role"]
    content = message.get("content")
    if content is None:
        content = ""
    if isinstance(content, str) and not message.get("images"):
        return content
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [standard_part(part) for part in parts if part not in _thinking_parts(message)]
    parts = [{"type": "image", "image": image} for image in message.get("images") or ()] + parts
    for place, part in enumerate(parts):
        if is_image_part(part):
            parts[place] = image_part(part)
            continue
        kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
        if kind != "text":
            raise UserError(f"a {role} message has {kind} content. Only text and images are supported.")
        if not isinstance(part.get("text"), str):
            raise UserError(f"the content of a {role} message must be a string, not {part.get('text')!r:.80}.")
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "assistant":
        raise UserError("an assistant's message has an image, which no model here can sample.")
    return [part if part["type"] == "image" else {"type": "text", "text": part["text"]} for part in parts]


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value, and neither text nor a list of parts."""
    if not isinstance(content, list):
        return isinstance(content, dict | int | float)
    is_parts = content and all(isinstance(part, dict) and part.get("type") in PART_TYPES for part in content)
    return not is_parts


def _thinking_parts(message: Message) -> list[dict[str, Any]]:
    """The parts of a reply's content that hold reasoning, as Mistral's API gives it."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, list):
        return []
    return [part for part in content if isinstance(part, dict) and part.get("type") == "thinking"]


def _as_call(given: Any) -> dict[str, Any]:
    try:
        function = given.get("function", given)
        arguments = function.get("arguments")
        if isinstance(arguments, str):  # OpenAI's API gives them as JSON text, which may be empty.
            arguments = json.loads(arguments.strip() or "{}")
        if arguments is None:
            arguments = {}
        return call(function["name"], dict(arguments), given.get("id", CALL_ID))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f'a tool call needs a "name" and an object of "arguments": {str(given)[:120]}') from None


# ---- Folding what a template does not show into what it does ----


def result_as_user(message: Message) -> Message:
    if isinstance(message["content"], list):
        opening = {"type": "text", "text": "<tool_response>\n"}
        closing = {"type": "text", "text": "\n</tool_response>"}
        return {"role": "user", "content": [opening, *message["content"], closing]}
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def call_spelling(probe: Probe, plain_tools: bool) -> Spelling | None:
    """How calls are written into a message's content, or None if the template writes them itself."""
    if plain_tools:
        return PLAIN_SPELLING
    if probe.takes_calls:
        return None
    return probe.calls.spelling or PLAIN_SPELLING  # lfm2 shows schemas, but not calls.


def fold(
    messages: list[Message],
    tools: list[dict[str, Any]],
    probe: Probe,
    plain_tools: bool,
    guard: Callable[[Message], Message],
    template_name: str,
) -> list[Message]:
    """The messages in a form that the template shows in full.

    `plain_tools` writes schemas, calls and results as text. `guard` runs before any of our markup is added.
    served.jinja makes the same folds for an exported model, so a change here belongs there too.
    """
    messages = [guard(_with_marks(as_text_message(message))) for message in messages]
    for place, message in enumerate(messages):
        if message["role"] == "developer":
            is_shown = probe.takes_role("developer") if place else probe.takes_developer
            messages[place] = message if is_shown else {**message, "role": "system"}
    schemas_as_text = plain_tools and bool(tools)
    if schemas_as_text:
        messages = _with_schemas(messages, tools)

    folded: list[Message] = []
    previous_became_user = False
    follows_calls = False
    for message in messages:
        role = message["role"]
        if role == "assistant":
            message = _fold_assistant(message, probe, call_spelling(probe, plain_tools), template_name)
            follows_calls = "tool_calls" in message
        elif role == "tool":
            # gemma3 has no tool role, and gptoss takes a result only after a call.
            is_shown = probe.calls.shows_results if follows_calls else probe.takes_role("tool")
            hides_images = _IMAGE_MARK in message["content"] and not probe.shows_images("tool")
            if schemas_as_text or not is_shown or hides_images:
                message = result_as_user(message)
        elif role == "system":
            # gemma takes no system message, and cohere takes one only at the start.
            is_shown = probe.takes_role("system") if folded else probe.takes_system
            if not is_shown:
                message = {"role": "user", "content": message["content"]}
        elif role != "developer" and not probe.takes_role(role):
            raise UserError(f'{template_name} does not show the role "{role}". Use system, user, assistant or tool.')

        # A message that became a user's joins its neighbours. Two real ones are joined only where roles must
        # alternate, as in mistral.
        became_user = message["role"] != role
        repeats_user = bool(folded) and folded[-1]["role"] == "user" and message["role"] == "user"
        if repeats_user and (became_user or previous_became_user or not probe.takes_repeats):
            folded[-1]["content"] += f"\n\n{message['content']}"
        else:
            folded.append(message)
        previous_became_user = became_user
    return probe.call_form.applied([_with_image_parts(message) for message in folded])


def _with_marks(message: Message) -> Message:
    """The message with its content as one string, in which images are marks, so that it folds as any other."""
    if isinstance(message["content"], str):
        return message
    return {**message, "content": "".join(part.get("text", _IMAGE_MARK) for part in message["content"])}


def _with_image_parts(message: Message) -> Message:
    """The message with an empty image part for each mark. A template needs to know only where an image is."""
    if _IMAGE_MARK not in message["content"]:
        return message
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(message["content"].split(_IMAGE_MARK)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts}


def _with_schemas(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """The messages with the tools described at the end of the system message, which is added if there is none."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    content = PLAIN_TOOLS.format(schemas=schemas)
    if messages[0]["role"] == "system":
        content = f"{messages[0]['content']}\n\n{content}"
        messages = messages[1:]
    return [{"role": "system", "content": content}, *messages]


def _fold_assistant(message: Message, probe: Probe, spelling: Spelling | None, template_name: str) -> Message:
    """Puts reasoning and calls in the fields that the template reads, or else in the content."""
    reasoning = pop_reasoning(message)
    if reasoning and probe.reasoning_field:
        message[probe.reasoning_field] = reasoning
    elif reasoning:
        opener, closer = probe.reasoning_frame
        message["content"] = f"{opener}{reasoning}{closer}{message['content']}"

    if spelling and "tool_calls" in message:
        lines = [message["content"]] if message["content"] else []
        message["content"] = "\n".join([*lines, spelling.write(message.pop("tool_calls"))])
    if len(message.get("tool_calls", ())) > 1 and not probe.takes_parallel_calls:  # gptoss would drop the others.
        raise UserError(f"{template_name} shows only one tool call in a message. Give each its own message.")
    return message


# ---- An assistant's message as the one text that a model writes: its reasoning, if any, and then its content ----

# A reply that went on from a prefill keeps the prefill's text under this key, so that SFT does not train it.
PREFILL_KEY = "prefill"


def written_text(message: Message, probe: Probe) -> str:
    """The message as one text. Reasoning from a field gets the template's markers, and in the content is unchanged."""
    message = as_text_message(message)
    reasoning = pop_reasoning(message)
    if not reasoning:
        return message["content"]
    before, after = probe.reasoning_frame
    return before + reasoning + after + message["content"].lstrip()


def prefill_text(message: Message, probe: Probe) -> str:
    """What the model has written already when it goes on from `message`."""
    text = _unfinished_text(message, probe)
    if probe.trims_content:
        return text.strip()
    return text


def joined_message(prefill: Message, rest: Message, probe: Probe) -> Message:
    """The one message that `prefill` begins and `rest` ends."""
    start = _unfinished_text(prefill, probe)
    message = {**rest, "content": start + written_text(rest, probe), PREFILL_KEY: start}
    pop_reasoning(message)
    return message


def _unfinished_text(message: Message, probe: Probe) -> str:
    message = as_text_message(message)
    if message.get("tool_calls"):
        raise UserError("the prompt ends with a tool call, which no reply can go on from. Add the call's result.")
    text = written_text(message, probe)
    if not message["content"]:
        _, after = probe.reasoning_frame
        text = text.removesuffix(after)  # There is only reasoning so far, and the model goes on with that.
    return text


def joined_to_prompt(prompt: str, text: str, opener: str) -> str:
    """What must follow `prompt` for the reply to be `text`. deepseek_r1_distill's prompt has the opener already."""
    if not prompt.rstrip().endswith(opener) or not text.lstrip().startswith(opener):
        return text
    space_in_prompt = prompt.removeprefix(prompt.rstrip())
    return text.lstrip().removeprefix(opener).removeprefix(space_in_prompt)


def without_prefill(text: str, prefill: str) -> str | None:
    """The rest of `text`, or None if it does not start with `prefill`. Parsing may have changed white space."""
    if text.startswith(prefill):
        return text.removeprefix(prefill)
    words = [re.escape(word) for word in prefill.split()]
    match = re.match(r"\s*" + r"\s*".join(words), text)
    if not match:
        return None
    rest = text[match.end() :]
    if prefill[-1].isspace():
        return rest.lstrip()
    return rest


# ---- Putting replies that a template refuses into a form that it takes ----
#
# Without this, a bad reply would fail its episode, and so never be penalised. Ministral refuses an empty reply, and a
# result after a malformed call. gptoss refuses content beside reasoning and a call.

# A function that takes messages, and says whether the template renders them.
Renders = Callable[[list[Message]], bool]


def with_replies_accepted(messages: list[Message], probe: Probe, renders: Renders) -> list[Message]:
    """The messages, with each reply and those that answer it in the first form that the template accepts."""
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
    """The forms that a reply and its answers can take, from the least changed to the most."""
    yield exchange

    reply, *answers = exchange
    calls = reply.get("tool_calls", [])
    if calls and reply["content"]:
        joined = {**reply, "content": ""}
        reasoning = pop_reasoning(joined)
        joined["reasoning_content"] = f"{reasoning or ''}\n\n{reply['content']}".lstrip()
        yield [joined, *answers]

    as_user = [result_as_user(answer) if answer["role"] == "tool" else answer for answer in answers]
    written_calls = "".join(probe.calls.write([one]) or str(one["function"]) for one in calls)
    text = written_text(reply, probe) + written_calls
    without_markup = re.sub(r"[<\[]", lambda match: match[0] + CUT, text)
    for content in (text, without_markup, f"{without_markup} ", f"{without_markup}..."):
        for following in (answers, as_user):
            yield [{"role": "assistant", "content": content}, *following]
