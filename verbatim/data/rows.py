"""What a row means, in the layouts of verl, SkyRL, TRL, OpenRLHF, ShareGPT, Alpaca and plain data sets.

Which column holds the prompt, and which the answer, is chosen once for a file. A column that bears on what the model
is shown is used, or refused by name. Names match in any letter case.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from envs.base import Message, Row, image_part, image_sources, is_image_part
from verbatim.messages import ROLES, as_messages, text_of
from verbatim.templates.probe_messages import REASONING_FIELDS
from verbatim.user_error import UserError

PROMPT_COLUMNS = ("prompt", "question", "problem")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_FORMS = (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS, "instruction")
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
OUTPUT_COLUMNS = ("output", "response", "completion")  # They hold a whole reply. Alpaca's is the first.
PREFILL_COLUMNS = ("prefill", "assistant_prefill", "assistant_prefix", "response_prefix")

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_TEMPLATE_COLUMNS = ("chat_template_kwargs", "apply_chat_template_kwargs", "enable_thinking", "reasoning_effort")
_TOOL_COLUMNS = ("tools", "functions", "tools_kwargs", "need_tools_kwargs", "interaction_kwargs", "agent_name")
_QUESTION_PARTS = ("instruction", "input", "history", "context", "passage", "body", "choices", "options")

# A list of messages becomes such text when it is saved in a CSV file.
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
_TOTAL_ROW = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_WAY_OUT = "If only the reward needs it, give the column another name"

# ---- A row's cells ----


class FileRow(Row):
    """A row that knows the `columns` of its file. Its keys have the file's spelling, and answer to lower case too."""

    def __init__(self, cells: Row, columns: Sequence[str] = ()) -> None:
        super().__init__(cells)
        self.columns = columns

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if key.lower() == name and name not in self.columns:
                return value
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, ...) is not ...

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


@lru_cache(maxsize=1024)
def plain_name(key: Any) -> str:
    """The name of the column that a header stands for: system_prompt for "System Prompt"."""
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def find(task: Row, columns: Sequence[str]) -> Any:
    """The value in the first of `columns` that has one, or None. A dot reaches into a nested object."""
    for column in columns:
        value: Any = task
        for name in column.split("."):
            value = _cell(value, name)
        if value is not None:
            return value
    return None


def _cell(row: Any, name: str) -> Any:
    """The value under this very name, or else under another spelling of it."""
    if not name or not isinstance(row, dict):
        return None
    cells = {key: value for key, value in row.items() if name in (key, plain_name(key)) and not _is_empty(value)}
    return cells.get(name, next(iter(cells.values()), None))


def _filled_cells(row: Any, used: Collection[str] = ()) -> Row:
    """The cells that are neither empty nor `used`, under their plain names."""
    if not isinstance(row, dict):
        return {}
    cells = {plain_name(key): value for key, value in row.items() if not _is_empty(value)}
    for name in used:
        cells.pop(plain_name(name), None)
    return cells


def _is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # pandas writes an empty cell in this way.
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


def chosen_column(row: Row, columns: Sequence[str]) -> str:
    """The first of `columns` that the row's file has, whether or not this row fills it, or "" if it has none."""
    names = {plain_name(name) for name in [*getattr(row, "columns", ()), *row]}
    for column in columns:
        name, dot, _ = column.partition(".")
        if name in names and not (dot and isinstance(find(row, [name]), str)):  # "reward_model" may be a model's name.
            return column
    return ""


def chosen_cell(row: Row, columns: Sequence[str], what: str) -> Any:
    """The row's value in the chosen column. It raises if there is none, and never goes on to a later column."""
    column = chosen_column(row, columns)
    value = find(row, [column])
    if value is not None:
        return value
    found = ", ".join(key for key in row if not _is_empty(row[key]))
    if column:
        raise ValueError(f'its "{column}" is empty (found: {found}). All rows of a file give their {what} there')
    raise ValueError(f'no "{what}" column (found: {found}). Use one of: {", ".join(columns)}')


# ---- A row's prompt and answer ----


@dataclass
class Reading:
    """What a row shows to the model, in RL and in SFT."""

    column: str  # where the prompt is from
    prompt: list[Message]  # If the last is the assistant's, it is a prefill that the reply goes on from.
    reply: list[Message] = field(default_factory=list)  # the assistant's message that ends a conversation, if any
    text: str | None = None  # the prompt, if the row gave it as a string


def read_row(
    row: Row, instruction: str = "", used: Collection[str] = (), forms: Sequence[str] = PROMPT_FORMS
) -> Reading:
    """The row's prompt from the first of `forms` that its file has, with its system message, images and prefill."""
    chosen_cell(row, forms, "prompt")
    reading = _read_column(row, chosen_column(row, forms))
    if not reading.prompt:
        raise ValueError(f'the "{reading.column}" column has no message before the assistant\'s')
    if reading.text and _MESSAGES_AS_TEXT.match(reading.text):
        raise ValueError("the prompt is a list of messages written as text. Save the rows as JSONL or Parquet")
    if reading.text and instruction and reading.column != "prompt":
        reading.prompt[0]["content"] += f"\n{instruction}"

    others = _filled_cells(row, used)
    for column in _TEMPLATE_COLUMNS:
        if others.get(column) is False or _is_set(others.get(column)):
            raise ValueError(
                f'the "{column}" column cannot be applied, since all rows share one chat template. '
                f"Pass --chat-template-kwargs and remove the column. {_WAY_OUT}"
            )
    reading.prompt = _with_prefill(others, _with_system(others, with_images(others, reading.prompt)))
    return reading


def prompt_of(task: Row, instruction: str = "", used: Collection[str] = ()) -> list[Message]:
    """The opening messages. If the last is the assistant's, it is a prefill that the reply goes on from.

    A "prompt" or a conversation is complete as it is; a bare question gets `instruction` after it.
    `used` names the columns that the caller deals with itself, which are neither shown nor refused.
    """
    return read_row(task, instruction, used).prompt


def prompt_identity(row: Row) -> Any:
    """A value that rows with the same prompt share, or None if the row has no prompt in a known form."""
    prompt = find(row, PROMPT_COLUMNS)
    if prompt is not None:
        return prompt
    column = next((column for column in PROMPT_FORMS if find(row, [column]) is not None), "")
    try:
        return (column and _read_column(row, column).prompt) or None
    except ValueError:
        return None  # A user's own env may keep anything in a column named "messages".


def find_answer(task: Row, columns: Sequence[str] = ANSWER_COLUMNS) -> Any:
    """The value in the file's answer column, or None. In a file with none, it is the text of the row's own reply."""
    if column := chosen_column(task, columns):
        return find(task, [column])
    column = chosen_column(task, CONVERSATION_COLUMNS)
    if find(task, [column]) is not None:
        return "".join(map(text_of, _read_column(task, column).reply)) or None
    output = find(task, [chosen_column(task, OUTPUT_COLUMNS)])
    return str(output) if output is not None and chosen_column(task, PROMPT_FORMS) == "instruction" else None


def answer_of(task: Row, columns: Sequence[str] = ANSWER_COLUMNS) -> Any:
    """The same as `find_answer`, but a row without one is refused."""
    answer = find_answer(task, columns)
    return chosen_cell(task, columns, "answer") if answer is None else answer


def _read_column(row: Row, column: str) -> Reading:
    value = find(row, [column])
    if column == "instruction":
        return Reading(column, _alpaca_prompt(row))
    if column in PROMPT_COLUMNS and isinstance(value, str):
        return Reading(column, [{"role": "user", "content": value}], text=value)
    try:
        messages = as_messages(value)
    except ValueError as error:
        raise ValueError(f'the "{column}" column must hold a prompt that can be read: {error}') from None
    is_prefill = is_marked_prefill(messages[-1]) or _is_set(find(row, ["continue_final_message"]))  # transformers' mark
    if column in CONVERSATION_COLUMNS and messages[-1]["role"] == "assistant" and not is_prefill:
        return Reading(column, messages[:-1], reply=messages[-1:])
    return Reading(column, messages)


def _alpaca_prompt(row: Row) -> list[Message]:
    cells = _filled_cells(row)
    messages = []
    for pair in cells["history"] if _is_set(cells.get("history")) else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError('the "history" column must hold a list of [instruction, reply] pairs')
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    parts = [str(cells[name]) for name in ("instruction", "input", "context") if name in cells]  # Dolly says context.
    return [*messages, {"role": "user", "content": "\n\n".join(parts)}]


def is_marked_prefill(message: Message) -> bool:
    """Whether it has the mark of a prefill: "prefix" in DeepSeek's and Mistral's API, or "partial" in Moonshot's."""
    return bool(message.get("prefix") or message.get("partial"))


def _text_column(cells: Row, columns: Sequence[str]) -> tuple[str, str]:
    """The name and the text of the one of `columns` that is filled, or two empty strings."""
    names = [name for name in columns if name in cells]
    for name in names:
        if not isinstance(cells[name], str):
            raise ValueError(f'the "{name}" column must hold text, not {str(cells[name])[:40]!r}. {_WAY_OUT}')
        if cells[name] != cells[names[0]]:
            raise ValueError(f'the columns "{names[0]}" and "{name}" differ. Keep one of them')
    return (names[0], cells[names[0]]) if names else ("", "")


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
    column, prefill = _text_column(row, PREFILL_COLUMNS)
    if not prefill:
        return messages
    if messages[-1]["role"] != "assistant":
        return [*messages, {"role": "assistant", "content": prefill}]
    if text_of(messages[-1]) != prefill:
        raise ValueError(f'the "{column}" column differs from the assistant message that ends the prompt. Keep one')
    return messages


# ---- Refusing a row of which the model would miss a part ----


def check_prompt(task: Row, used: Collection[str] = ()) -> None:
    """Raise ValueError for a row that an env with no tools, which shows only `prompt_of`, would play wrongly."""
    reading = read_row(task, used=used)
    if settings := tool_settings(_filled_cells(task, used)):
        raise ValueError(
            f"it asks for tools or an interaction ({', '.join(settings)}), and this env has none. "
            f"Pass an --env that has them, or remove the columns to play without. {_WAY_OUT}"
        )
    check_reading(task, reading, used)


def check_reading(row: Row, reading: Reading, used: Collection[str] = ()) -> None:
    """Refuse a prompt that lacks a part of the question, such as MMLU's choices. Their layout is the user's choice."""
    for message in reading.prompt:
        check_message(message)
    if reading.text and _TOTAL_ROW.fullmatch(reading.text.strip()):
        raise ValueError(f"the prompt is only {reading.text!r}, as in a spreadsheet's row of totals. Delete the row")
    others = _filled_cells(row, [*used, reading.column])
    shown = "\n".join(map(text_of, reading.prompt))
    for name in (*PROMPT_COLUMNS, *_QUESTION_PARTS):
        if _is_set(others.get(name)) and not _is_in(others[name], " ".join(shown.split())):
            raise ValueError(
                f'the "{name}" column would not be shown with the "{reading.column}". '
                f'Write all that the model should see in a "prompt" column. {_WAY_OUT}'
            )


def _is_in(value: Any, text: str) -> bool:
    """Whether `text`, whose white space is single spaces, has all that a cell holds."""
    if isinstance(value, dict):
        value = text_of(value) if "role" in value else list(value.values())
    if isinstance(value, list):
        return all(_is_in(item, text) for item in value)
    return value is None or " ".join(str(value).replace(_MARK, "").split()) in text


def check_message(message: Message) -> None:
    """Refuse a row's message that a template would show as something else, or as nothing."""
    role = message["role"]
    if role not in ROLES:
        raise ValueError(f"a message has the role {role!r:.40}. Use one of: {', '.join(ROLES)}")
    content = message.get("content")
    if image_sources([message]) or any(message.get(key) for key in ("tool_calls", *REASONING_FIELDS)):
        return
    is_text = isinstance(content, str | list) or (role == "tool" and not _is_empty(content))  # A result may be JSON.
    if not is_text or (role == "user" and not text_of(message).strip()):
        raise ValueError(f"a message of the {role} has no text: its content is {content!r:.40}")


def tool_settings(row: Row) -> list[str]:
    """The names of the columns that ask for tools or for an interaction. verl keeps most in extra_info."""
    names = []
    for prefix, cells in (("", _filled_cells(row)), ("extra_info.", _filled_cells(find(row, ["extra_info"])))):
        for name in [name for name in cells if name in _TOOL_COLUMNS]:
            is_plain_agent = name == "agent_name" and cells[name] == "single_turn_agent"
            is_metadata = bool(prefix) and name in ("tools", "functions")  # No trainer shows these to the model.
            if _is_set(cells[name]) and not is_plain_agent and not is_metadata:
                names.append(prefix + name)
    return names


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
        messages = _with_images_at_marks(messages, images)
    sources = image_sources(messages)
    if any(source is None for source in sources):
        raise ValueError('a message has a place for an image, and the row has no "images" column')
    check = _image_check.get()
    if sources and check:
        columns = _image_columns(row)
        check(sources, f'the "{columns[0]}" column' if columns else "a message")
    return messages


@contextmanager
def checking_images(load_processor: Callable[[], Any]) -> Iterator[dict[str, None]]:
    """Check the images of a row that is read in this block. Yields a dict whose keys become their digests."""
    digests: dict[str, None] = {}

    def check(sources: list[Any], place: str) -> None:
        try:
            processor = load_processor()
        except UserError as error:
            raise UserError(f"{place} holds an image, but {error}") from None
        from verbatim import pictures

        if len(sources) > pictures.MAX_EPISODE_IMAGES:
            raise pictures.too_many_images()
        digests.update({pictures.check_image(source, processor): None for source in sources})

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


def _with_images_at_marks(messages: list[Message], images: list[Any]) -> list[Message]:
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
