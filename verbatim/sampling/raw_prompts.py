"""Prompts that are plain strings: sending them as they are, and refusing those that a template has already rendered."""

from collections.abc import Callable
from typing import Any

from envs import Message
from envs.base import Row
from envs.columns import prompt_identity
from envs.messages import image_sources
from verbatim.user_error import UserError


def raw_text(row: Any, returned_by_reset: Any, messages: list[Message]) -> str | None:
    """For --raw-prompts: the text to send, or None if the task's prompt is messages, which need a template."""
    row_has_string = isinstance(row, dict) and isinstance(prompt_identity(row), str)
    if not (row_has_string or isinstance(returned_by_reset, str)):
        return None
    return joined_text(messages)


def joined_text(messages: list[Message]) -> str:
    if image_sources(messages):
        raise UserError("the prompt has an image, which --raw-prompts cannot show.")
    text = messages[0]["content"]
    for message in messages[1:]:  # A row may also have a system prompt, or a prefill.
        separator = "" if message["role"] == "assistant" else "\n\n"
        text += separator + message["content"]
    return text


def refuse_rendered(is_rendered: Callable[[str], bool], row: Row) -> None:
    prompt = prompt_identity(row)
    if isinstance(prompt, str) and is_rendered(prompt):
        raise ValueError(
            "its prompt ends in the chat template's own generation prompt, and would be wrapped a second time. "
            "Pass --raw-prompts to send it as it is"
        )
