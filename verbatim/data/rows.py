"""Where verl, SkyRL, TRL, OpenRLHF, ShareGPT, Alpaca and plain data sets keep a row's prompt and answer.

A column that bears on what the model is shown is used, or refused by name. Names match in any letter case.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from envs.base import Message, Row, image_part, image_sources, is_image_part
from verbatim.messages import as_messages, text_of
from verbatim.user_error import UserError

PROMPT_COLUMNS = ("prompt", "question", "problem")
ANSWER_COLUMNS = (
    "reward_model.ground_truth",
    "reward_spec.ground_truth",
    "ground_truth",
    "answer",
    "solution",
    "final_answer",
    "expected_answer",
    "answers",
    "label",
)
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_PREFILL_COLUMNS = ("prefill", "assistant_prefill", "assistant_prefix", "response_prefix")
_TEMPLATE_COLUMNS = ("chat_template_kwargs", "apply_chat_template_kwargs", "enable_thinking", "reasoning_effort")
_TOOL_COLUMNS = ("tools", "functions", "tools_kwargs", "need_tools_kwargs", "interaction_kwargs", "agent_name")
_QUESTION_PARTS = ("instruction", "context", "passage", "body", "choices", "options")

# A list of messages becomes such text when it is saved in a CSV file.
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
_TOTAL_ROW = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_WAY_OUT = "If only the reward needs it, give the column another name"


def find(task: Row, columns: tuple[str, ...]) -> Any:
    """The value in the first of `columns` that has one, or None. A dot reaches into a nested object."""
    for column in columns:
        value: Any = task
        for key in column.split("."):
            value = _cell(value, key)
        if not _is_empty(value):
            return value
    return None


def _cell(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        return None
    if not _is_empty(row.get(name)):
        return row[name]
    for key, value in row.items():
        if plain_name(key) == name and not _is_empty(value):
            return value
    return None


def plain_name(key: Any) -> str:
    """The name of the column that a header stands for: system_prompt for "System Prompt"."""
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _is_set(value: Any) -> bool:
    """Whether a cell holds anything. In a CSV file, an empty list or a false is text."""
    if isinstance(value, str):
        return value.strip().lower() not in ("", "[]", "{}", "null", "none", "false")
    if isinstance(value, dict):
        return any(isinstance(item, dict | bool) or _is_set(item) for item in value.values())
    if isinstance(value, list):
        return any(map(_is_set, value))
    return value is not None and value is not False


def _missing(task: Row, usual: str, columns: tuple[str, ...]) -> ValueError:
    found = ", ".join(key for key in task if not _is_empty(task[key]))
    return ValueError(f'no "{usual}" column, or it is empty (found: {found}). Use one of: {", ".join(columns)}')


# ---- A row's answer, conversation and prompt ----


def answer_of(task: Row) -> Any:
    """The value of the row's answer column, or else the reply that ends its conversation."""
    answer = find(task, ANSWER_COLUMNS)
    if answer is None:
        answer = reference_reply(task)
    if answer is None:
        raise _missing(task, "answer", ANSWER_COLUMNS)
    return answer


def reference_reply(task: Row) -> str | None:
    """The text of the assistant's message that ends the row's conversation, unless it is marked as a prefill."""
    messages = conversation_of(task)
    if messages and _ends_in_reference(task, messages):
        return text_of(messages[-1]) or None
    return None


def conversation_of(row: Row) -> list[Message] | None:
    """The whole conversation of a messages, ShareGPT or Alpaca row, with its system column. Other rows give None."""
    messages = _conversation(row)
    return _with_system(row, messages) if messages else None


def _conversation(row: Row) -> list[Message] | None:
    for column in CONVERSATION_COLUMNS:
        value = _cell(row, column)
        if value is None:
            continue
        try:
            return as_messages(value)
        except ValueError as error:
            raise ValueError(f'the "{column}" column must hold a list of messages: {error}') from None
    if _cell(row, "instruction") is not None and find(row, PROMPT_COLUMNS) is None:
        return _alpaca_conversation(row)
    return None


def _alpaca_conversation(row: Row) -> list[Message]:
    messages = []
    history = _cell(row, "history")
    for pair in history if _is_set(history) else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError('the "history" column must hold a list of [instruction, reply] pairs')
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})

    parts = [_cell(row, name) for name in ("instruction", "input", "context")]  # Dolly says context and response.
    request = "\n\n".join(str(part) for part in parts if part is not None)
    messages.append({"role": "user", "content": request})
    reply = find(row, ("output", "response", "completion"))
    if reply is not None:
        messages.append({"role": "assistant", "content": str(reply)})
    return messages


def is_marked_prefill(message: Message) -> bool:
    """Whether it has the mark of a prefill: "prefix" in DeepSeek's and Mistral's API, or "partial" in Moonshot's."""
    return bool(message.get("prefix") or message.get("partial"))


def _ends_in_reference(row: Row, messages: list[Message]) -> bool:
    last = messages[-1]
    is_prefill = is_marked_prefill(last) or _is_set(_cell(row, "continue_final_message"))  # as transformers marks it
    return last["role"] == "assistant" and not is_prefill


def _opening_of_conversation(row: Row) -> list[Message] | None:
    messages = _conversation(row)
    if messages and _ends_in_reference(row, messages):
        return messages[:-1]
    return messages


def _prompt_cell(task: Row) -> tuple[str, Any]:
    """The column that holds the prompt, and its value. A name in lower case wins over other spellings."""
    for column in PROMPT_COLUMNS:
        if not _is_empty(task.get(column)):
            return column, task[column]
    for column in PROMPT_COLUMNS:
        if _cell(task, column) is not None:
            return column, _cell(task, column)
    return "", None


def prompt_identity(row: Row) -> Any:
    """A value that rows with the same prompt share, or None if the row has no prompt in a known form."""
    _column, prompt = _prompt_cell(row)
    if prompt is not None:
        return prompt
    try:
        return _opening_of_conversation(row) or None
    except ValueError:
        return None  # A user's own env may keep anything in a column named "messages".


def prompt_of(task: Row, instruction: str = "", used: Collection[str] = ()) -> list[Message]:
    """The opening messages. If the last is the assistant's, it is a prefill that the reply goes on from.

    A "prompt" or a conversation is complete as it is; a bare question gets `instruction` after it.
    `used` names the columns that the caller deals with itself, which are neither shown nor refused.
    """
    messages = _bare_prompt(task, instruction)
    others = _without(task, used)
    messages = with_images(others, messages)
    for column in _TEMPLATE_COLUMNS:
        value = _cell(others, column)
        if value is False or _is_set(value):
            raise ValueError(
                f'the "{column}" column cannot be applied, since all rows share one chat template. '
                f"Pass --chat-template-kwargs and remove the column. {_WAY_OUT}"
            )
    return _with_prefill(others, _with_system(others, messages))


def _without(task: Row, used: Collection[str]) -> Row:
    return {key: value for key, value in task.items() if key not in used}


def _bare_prompt(task: Row, instruction: str) -> list[Message]:
    column, prompt = _prompt_cell(task)
    if prompt is None:
        opening = _opening_of_conversation(task)
        if not opening:
            raise _missing(task, "prompt", (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS, "instruction"))
        return opening

    if isinstance(prompt, str):
        if _MESSAGES_AS_TEXT.match(prompt):
            raise ValueError("the prompt is a list of messages written as text. Save the rows as JSONL or Parquet")
        if instruction and column != "prompt":
            prompt = f"{prompt}\n{instruction}"
        return [{"role": "user", "content": prompt}]
    try:
        return as_messages(prompt)
    except ValueError as error:
        raise ValueError(f'the "{column}" column must hold a string or a list of messages: {error}') from None


def _text_column(row: Row, columns: tuple[str, ...]) -> tuple[str, str]:
    """The name and the text of the one of `columns` that is filled, or two empty strings."""
    name = ""
    text = ""
    for key, value in row.items():
        if plain_name(key) not in columns or _is_empty(value):
            continue
        if not isinstance(value, str):
            raise ValueError(f'the "{key}" column must hold text, not {str(value)[:40]!r}. {_WAY_OUT}')
        if text and value != text:
            raise ValueError(f'the columns "{name}" and "{key}" differ. Keep one of them')
        name = key
        text = value
    return name, text


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    column, system = _text_column(row, _SYSTEM_COLUMNS)
    if not system.strip():
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if text_of(messages[0]).strip() != system.strip():
        raise ValueError(f'the "{column}" column differs from the system message in the prompt. Keep one of them')
    return messages


def _with_prefill(row: Row, messages: list[Message]) -> list[Message]:
    column, prefill = _text_column(row, _PREFILL_COLUMNS)
    if not prefill:
        return messages
    if messages[-1]["role"] != "assistant":
        return [*messages, {"role": "assistant", "content": prefill}]
    if text_of(messages[-1]) != prefill:
        raise ValueError(f'the "{column}" column differs from the assistant message that ends the prompt. Keep one')
    return messages


def tool_settings(row: Row) -> list[str]:
    """The names of the columns that ask for tools or for an interaction. verl keeps most in extra_info."""
    names = []
    for prefix, cells in (("", row), ("extra_info.", _cell(row, "extra_info"))):
        if not isinstance(cells, dict):
            continue
        for key, value in cells.items():
            name = plain_name(key)
            if name not in _TOOL_COLUMNS or not _is_set(value):
                continue
            is_plain_agent = name == "agent_name" and value == "single_turn_agent"
            is_metadata = bool(prefix) and name in ("tools", "functions")  # No trainer shows these to the model.
            if not is_plain_agent and not is_metadata:
                names.append(prefix + key)
    return names


def check_prompt(task: Row, used: Collection[str] = ()) -> None:
    """Raise ValueError for a row that an env with no tools, which shows only `prompt_of`, would play wrongly."""
    messages = prompt_of(task, used=used)
    others = _without(task, used)
    settings = tool_settings(others)
    if settings:
        raise ValueError(
            f"it asks for tools or an interaction ({', '.join(settings)}), and this env has none. "
            f"Pass an --env that has them, or remove the columns to play without. {_WAY_OUT}"
        )

    column, prompt = _prompt_cell(task)
    if isinstance(prompt, str) and _TOTAL_ROW.fullmatch(prompt.strip()):
        raise ValueError(f"the prompt is only {prompt!r}, as in a spreadsheet's row of totals. Delete the row")
    if column in ("question", "problem"):
        _refuse_unshown_parts(others, column, shown="\n".join(map(text_of, messages)))


def _refuse_unshown_parts(row: Row, column: str, shown: str) -> None:
    """Refuse a part of the question that would not be shown, such as SQuAD's passage or MMLU's choices.

    How to lay them out is the user's choice.
    """
    for name in _QUESTION_PARTS:
        value = _cell(row, name)
        parts = value if isinstance(value, list) else [value]
        if _is_set(value) and not all(str(part).strip() in shown for part in parts):
            raise ValueError(
                f'the "{name}" column would not be shown with the "{column}". '
                f'Write all that the model should see in a "prompt" column. {_WAY_OUT}'
            )


# ---- A row's images, and where they go among its messages ----

_MARK = "<image>"
_IMAGE_COLUMNS = ("image", "images")
_MEDIA_COLUMN = re.compile(r"(image|img|video|audio)s?(_(url|path|file|bytes|base64|data|\d+)s?)?|multi_modal_data")
_MEDIA_FILE = re.compile(r"^(data:|https?:|\S{200})|\.(png|jpe?g|gif|webp|bmp|tiff?|svg)$", re.IGNORECASE)

# A function that may refuse the images that a row would show. It is set only while rows are checked at start-up.
_image_check: ContextVar[Callable[[list[Any], str], None] | None] = ContextVar("image_check", default=None)


def row_images(row: Row) -> list[Any]:
    """The images in the row's "image" or "images" column."""
    images: list[Any] = []
    for name in _image_columns(row):
        images += row[name] if isinstance(row[name], list) else [row[name]]
    return images


def with_images(row: Row, messages: list[Message]) -> list[Message]:
    """The messages with the images of the row's columns in them. Other media are refused."""
    _refuse_other_media(row, messages)
    if images := row_images(row):
        messages = with_images_at_marks(messages, images)
    sources = image_sources(messages)
    if any(source is None for source in sources):
        raise ValueError('a message has a place for an image, and the row has no "images" column')
    check = _image_check.get()
    if sources and check:
        columns = _image_columns(row)
        check(sources, f'the "{columns[0]}" column' if columns else "a message")
    return messages


@contextmanager
def checking_images(check_takes_images: Callable[[], object]) -> Iterator[dict[str, None]]:
    """Check the images of a row that is read in this block. Yields a dict whose keys become their digests."""
    digests: dict[str, None] = {}

    def check(sources: list[Any], place: str) -> None:
        try:
            check_takes_images()
        except UserError as error:
            raise UserError(f"{place} holds an image, but {error}") from None
        from verbatim import pictures

        if len(sources) > pictures.MAX_EPISODE_IMAGES:
            raise pictures.too_many_images()
        digests.update(dict.fromkeys(map(pictures.check_image, sources)))

    token = _image_check.set(check)
    try:
        yield digests
    finally:
        _image_check.reset(token)


def _media_names(row: Row) -> list[str]:
    names = []
    for key, value in row.items():
        name = plain_name(key)
        if not _MEDIA_COLUMN.fullmatch(name) or not _is_set(value):
            continue
        is_container = name == "image" and isinstance(value, str) and not _MEDIA_FILE.search(value)  # "python:3.12"
        if not is_container:
            names.append(key)
    return names


def _image_columns(row: Row) -> list[str]:
    return [name for name in _media_names(row) if plain_name(name) in _IMAGE_COLUMNS]


def _refuse_other_media(row: Row, messages: list[Message]) -> None:
    reason = 'but only text, and the images of an "image" or "images" column, can be shown to a model'
    for name in _media_names(row):
        if plain_name(name) not in _IMAGE_COLUMNS:
            raise ValueError(f'the "{name}" column holds media, {reason}. Leave such rows out. {_WAY_OUT}')
    for message in messages:
        kinds = [name for name in _media_names(message) if name != "images"]
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if isinstance(part, dict) and not isinstance(part.get("text"), str) and not is_image_part(part):
                kinds.append(part.get("type") or ", ".join(part))
        if kinds:
            raise ValueError(f'a message has a part "{kinds[0]}", {reason}. Leave such rows out')


def with_images_at_marks(messages: list[Message], images: list[Any]) -> list[Message]:
    """The messages with `images` at their <image> marks or empty image parts, or else before the user's first text."""
    contents = [_with_empty_parts(message.get("content")) for message in messages]
    places = [part for parts in contents for part in parts if is_image_part(part) and part["image"] is None]
    if not places:
        first_user = next((place for place, message in enumerate(messages) if message["role"] == "user"), None)
        if first_user is None:
            raise ValueError("it has images, and no user's message to show them in")
        places = [{"type": "image", "image": None} for _ in images]
        contents[first_user] = [*places, *contents[first_user]]
    if len(places) != len(images):
        raise ValueError(f"it has {len(images)} images, and {len(places)} places that are marked for one")
    for part, image in zip(places, images, strict=True):
        part["image"] = image

    with_images = []
    for message, parts in zip(messages, contents, strict=True):
        with_images.append({**message, "content": parts} if any(map(is_image_part, parts)) else message)
    return with_images


def _with_empty_parts(content: Any) -> list[Any]:
    """The content as parts, with an empty image part for each mark."""
    given = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    parts: list[Any] = []
    for part in given:
        if is_image_part(part):
            parts.append(image_part(part))
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            for index, text in enumerate(part["text"].split(_MARK)):
                if index:
                    parts.append({"type": "image", "image": None})
                if text:
                    parts.append({"type": "text", "text": text})
        else:
            parts.append(part)
    return parts
