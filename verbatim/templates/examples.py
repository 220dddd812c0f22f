"""One row of supervised data, read as messages and the places of those to train. docs/sft.md lists the forms."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from envs import Message
from envs.base import Row
from envs.columns import (
    PROMPT_COLUMNS,
    check_prompt,
    conversation_of,
    find,
    prompt_identity,
    prompt_of,
    tool_settings,
    with_images,
)
from envs.messages import as_messages
from envs.tasks import content_hash
from envs.tools import tool_schema
from verbatim.templates.loss_masks import choices_of
from verbatim.templates.message_forms import as_text_message
from verbatim.templates.probe import REASONING_FIELDS

REPLY_COLUMNS = ("completion", "response", "solution", "answer")
_WHOLE_REPLY_COLUMNS = ("completion", "response", "output")  # The others may hold only an answer to check against.


@dataclass
class Example:
    messages: list[Message]
    tools: list[Row]
    places: list[int]  # where the messages to train are
    prefills: list[int] = field(default_factory=list)  # where the messages are that the next one goes on from
    text_prompt: str | None = None  # the prompt, if the row gave it as a string


def is_logged_episode(row: Row) -> bool:
    return "stop_reason" in row and "turns" in row


def read_examples(row: Row) -> list[Example]:
    """One for each conversation of a logged episode that has several, and else one. The last turn's comes last."""
    if not is_logged_episode(row) or not row.get("contexts"):
        return [read_example(row)]
    by_start: dict[int, list[Row]] = {}
    for context in row["contexts"]:
        by_start[context["start"]] = [*by_start.pop(context["start"], []), context]

    examples = []
    for start, contexts in by_start.items():
        tools = tools_of(row)
        if contexts[-1].get("tools") is not None:
            tools = [tools[place] for place in contexts[-1]["tools"]]
        logged = with_images({}, row["messages"][start : contexts[-1]["reply"] + 1])
        messages = [as_text_message(message) for message in logged]
        places = [context["reply"] - start for context in contexts]
        examples.append(Example(messages, tools, places, text_prompt=_logged_text_prompt(row, messages[: places[0]])))
    return examples


def read_example(row: Row) -> Example:
    """Raises ValueError or UserError for a row that cannot be trained as it asks."""
    if find(row, ("label",)) is False:
        raise ValueError('its "label" is false, which marks a reply to avoid. Remove such rows')
    prompt, rest = _prompt_and_rest(row)
    choices = choices_of(row, prompt + rest)
    messages = [as_text_message(message) for message in prompt + rest]
    prefills = [place for place in range(len(messages)) if _is_prefill(messages, place, len(prompt))]

    replies = [place for place in _assistant_places(messages) if place not in prefills]
    # The worked examples in a prompt are not trained, unless they are marked to be.
    by_default = [place for place in replies if place >= len(prompt)]
    if is_logged_episode(row):
        by_default = replies[-len(row["turns"]) :]  # Only these were sampled.
    places = [place for place in replies if choices[place] or (choices[place] is None and place in by_default)]
    if not places:
        raise ValueError("it has no assistant message to learn from, or each one is masked")
    _add_reasoning_column(row, messages[places[-1]])

    text_prompt = None
    if prompt and isinstance(find(row, PROMPT_COLUMNS), str):
        text_prompt = find(row, PROMPT_COLUMNS)
    elif is_logged_episode(row) and by_default:
        text_prompt = _logged_text_prompt(row, opening=messages[: by_default[0]])
    return Example(messages, tools_of(row), places, prefills, text_prompt)


def messages_of(row: Row) -> list[Message]:
    prompt, rest = _prompt_and_rest(row)
    return [as_text_message(message) for message in prompt + rest]


def tools_of(row: Row) -> list[Row]:
    tools = find(row, ("tools",)) or find(row, ("functions",)) or []
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = json.loads(tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('"tools" must be a list of JSON schemas')
    return [tool_schema(tool) for tool in tools]


def task_hash(row: Row, image_digests: Sequence[str] = ()) -> int:
    """It keeps one task on one side of the split, and holds out the same rows as RL does on the same file.

    Stored runs find their split by it, so it reads "messages" as they are written, whatever their masks say.
    """
    if image_digests and not is_logged_episode(row):
        return content_hash([prompt_identity(row), list(image_digests)])
    if any(row.get(column) for column in PROMPT_COLUMNS) or not _has_standard_messages(row):
        return content_hash(prompt_identity(row))
    messages = [as_text_message(message) for message in row["messages"]]
    places = _assistant_places(messages)
    if is_logged_episode(row) and row.get("contexts"):
        return content_hash(row.get("task_id") or messages[: row["contexts"][0]["reply"]])
    if is_logged_episode(row):
        places = places[-len(row["turns"]) :]
    for place in places:
        # An assistant's greeting, before any user has spoken, does not end the task's text.
        if any(message["role"] == "user" for message in messages[:place]):
            return content_hash(messages[:place])
    return content_hash(messages)


def _logged_text_prompt(row: Row, opening: list[Message]) -> str | None:
    """The log has only messages, and its task tells whether they came from a string."""
    if not opening or not isinstance(opening[-1]["content"], str):
        return None
    task_prompt = prompt_identity(row.get("task") or {})
    if isinstance(task_prompt, str) or (task_prompt is None and len(opening) == 1):
        return opening[-1]["content"]
    return None


def _has_standard_messages(row: Row) -> bool:
    messages = row.get("messages")
    if not isinstance(messages, list):
        return False
    body = ("content", "tool_calls", *REASONING_FIELDS)
    return all("role" in message and any(key in message for key in body) for message in messages)


def _prompt_and_rest(row: Row) -> tuple[list[Message], list[Message]]:
    """A row that is one whole conversation has an empty prompt."""
    row = _with_content(row)
    reply = find(row, (*REPLY_COLUMNS, "output"))
    has_prompt_and_reply = reply is not None and find(row, PROMPT_COLUMNS) is not None
    if not has_prompt_and_reply or find(row, ("messages",)) is not None:
        conversation = conversation_of(row)
        if conversation is None:
            raise ValueError(
                'needs a list of "messages" or "conversations", a "prompt" and a "completion", '
                f'or an "instruction" and an "output" (found: {", ".join(row)})'
            )
        if reply is None or not _awaits_reply(row, conversation):
            prompt_of(row | {"prompt": conversation})  # It refuses settings that cannot be applied.
            return [], with_images(row, conversation)
        row = row | {"prompt": conversation}

    check_prompt(row, used=[*tool_settings(row), "extra_info"])  # Tools are only shown here, and never run.
    return prompt_of(row), _reply_messages(reply)


def _with_content(row: Row) -> Row:
    """A message may have only reasoning. This gives it an empty content, and refuses one that has nothing."""
    if not isinstance(row.get("messages"), list):
        return row
    messages = []
    for message in row["messages"]:
        names = {key.lower() for key in message} if isinstance(message, dict) else set()
        if "role" in names and not names & {"content", "tool_calls", "function_call"}:
            message = as_text_message(message)
        messages.append(message)
    return row | {"messages": messages}


def _awaits_reply(row: Row, conversation: list[Message]) -> bool:
    """Whether the conversation is only the prompt, and the reply is in a column of its own."""
    last = conversation[-1]
    if last["role"] == "assistant":
        return _is_marked_prefill(last)
    return not _assistant_places(conversation) or find(row, _WHOLE_REPLY_COLUMNS) is not None


def _reply_messages(reply: Any) -> list[Message]:
    if isinstance(reply, dict):
        reply = [reply]
    if isinstance(reply, list):
        return as_messages(_with_content({"messages": reply})["messages"])
    return [{"role": "assistant", "content": str(reply)}]


def _assistant_places(messages: list[Message]) -> list[int]:
    """A first message has no prompt to be trained after."""
    return [place for place in range(1, len(messages)) if messages[place]["role"] == "assistant"]


def _is_marked_prefill(message: Message) -> bool:
    return bool(message.get("prefix") or message.get("partial"))  # DeepSeek's API says prefix, and Moonshot's partial.


def _is_prefill(messages: list[Message], place: int, prompt_length: int) -> bool:
    message_and_next = messages[place : place + 2]
    if any(message["role"] != "assistant" for message in message_and_next):
        return False
    return place == prompt_length - 1 or _is_marked_prefill(messages[place])


def _add_reasoning_column(row: Row, reply: Message) -> None:
    reasoning = find(row, REASONING_FIELDS)
    if not isinstance(reasoning, str) or any(reply.get(name) for name in REASONING_FIELDS):
        return
    is_in_reply = reasoning.strip() in reply["content"] or "</think>" in reply["content"]
    if not is_in_reply:
        reply["reasoning_content"] = reasoning
