"""Chat messages, in the one form that templates expect, and as plain text."""

import json
from typing import Any

from envs.base import Message, image_sources, is_image_part
from verbatim.user_error import UserError


def text_of(message: Message) -> str:
    """The words of a message, whose content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def with_images_as_text(messages: list[Message]) -> list[Message]:
    """The messages with "[image]" in place of each image, for a reader of text alone, such as a judge."""
    as_text = []
    for message in messages:
        if isinstance(message.get("content"), list) and image_sources([message]):
            words = ["[image]" if is_image_part(part) else part.get("text", "") for part in message["content"]]
            message = {**message, "content": "".join(words)}
        as_text.append({key: value for key, value in message.items() if key != "images"})
    return as_text


def joined_text(messages: list[Message]) -> str:
    """The messages as one text, for --raw-prompts."""
    if image_sources(messages):
        raise UserError("the prompt has an image, which --raw-prompts cannot show.")
    text = messages[0]["content"]
    for message in messages[1:]:  # A row may also have a system prompt, or a prefill.
        separator = "" if message["role"] == "assistant" else "\n\n"
        text += separator + message["content"]
    return text


# ---- Messages as ShareGPT and older chat APIs write them, in the form that chat templates expect ----

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")  # The last is Llama's name for a tool.
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "function": "tool",  # OpenAI's API before it had tool_calls
    "observation": "tool",  # LLaMA-Factory
    "function_response": "tool",
    "tool_response": "tool",  # ms-swift
}
_SHAREGPT_ASSISTANTS = ("chatgpt", "bing", "bard", "bot", "model")
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the call, as JSON.
_KNOWN_ROLES = (*ROLES, *_OTHER_NAMES, *_CALL_ROLES)


def as_messages(value: Any) -> list[Message]:
    """Standard messages, with their other keys kept. `value` is a list of messages, or that list as JSON text."""
    if isinstance(value, str):
        value = _from_json(value, "the list of messages")
    if not isinstance(value, list) or not value:
        raise ValueError(f'expected a list of messages with "role" and "content", found {str(value)[:40]!r}')

    messages = []
    call_count = 0
    unanswered: list[str] = []  # Older forms have no ids, which Mistral's templates need, so they are made here.
    for item in value:
        message = _with_role_and_content(item)
        calls = _take_older_calls(message)
        message["role"] = _OTHER_NAMES.get(message["role"], message["role"])
        if message["role"] != "tool":
            unanswered = []
        elif unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        for call in calls:
            call_count += 1
            call_id = f"call{call_count:05}"
            unanswered.append(call_id)
            standard = {"id": call_id, "type": "function", "function": _function_of(call)}
            message["tool_calls"] = [*(message.get("tool_calls") or []), standard]
        messages.append(message)
    return messages


def _from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is text that is not valid JSON: {text[:40]!r}") from None


def _with_role_and_content(item: Any) -> Message:
    """A copy of one message, with the standard names in place of ShareGPT's "from" and "value"."""
    if not isinstance(item, dict):
        raise ValueError(f'a message needs "role" and "content", found {str(item)[:40]!r}')
    message = dict(item)
    for key in item:
        if key.lower() in ("role", "content", "from", "value") and key.lower() not in message:
            message[key.lower()] = message.pop(key)

    if "role" not in message and "from" in message and "value" in message:
        message["role"] = _sharegpt_role(message.pop("from"))
        message["content"] = message.pop("value")
    role = str(message.get("role")).strip().lower()
    has_body = "content" in message or role == "assistant"  # The assistant's may hold only calls, or only reasoning.
    if not isinstance(message.get("role"), str) or not has_body:
        raise ValueError(f'a message needs "role" and "content", or "from" and "value" (found: {", ".join(item)})')
    if role in _KNOWN_ROLES:
        message["role"] = role
    if isinstance(message.get("content"), list):
        message["content"] = [standard_part(part) for part in message["content"]]
    return message


def standard_part(part: Any) -> Any:
    """A part of a message's content, with its text under "text" if it was under "value"."""
    is_text = isinstance(part, dict) and part.get("type") == "text"
    if not is_text or part.get("text") is not None or "value" not in part:
        return part
    others = {key: item for key, item in part.items() if key != "value"}
    return others | {"text": part["value"]}


def _sharegpt_role(speaker: Any) -> str:
    role = str(speaker).strip().lower()
    if role in _SHAREGPT_ASSISTANTS:
        return "assistant"
    if role not in _KNOWN_ROLES:
        raise ValueError(f'a message is "from" {speaker!r}. Use system, human, gpt, function_call or observation')
    return role


def _take_older_calls(message: Message) -> list[Any]:
    """Remove from `message` the calls that it makes in an older form, and return them."""
    if message["role"] in _CALL_ROLES:
        calls = message.get("content")
        message.update(role="assistant", content="")
    elif message.get("function_call"):
        calls = message.pop("function_call")
        message["content"] = message.get("content") or ""
    else:
        return []
    if isinstance(calls, str):
        calls = _from_json(calls, "a function_call")
    return calls if isinstance(calls, list) else [calls]


def _function_of(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError(f'a function_call needs "name" and "arguments", found {str(call)[:40]!r}')
    arguments = call.get("arguments") or call.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = _from_json(arguments, 'the "arguments" of a function_call')
    return {"name": call["name"], "arguments": arguments}
