"""Rows that have images: where verl, LLaMA-Factory and TRL keep them, and where they go among the messages."""

import os
from typing import Any

from envs.base import Message
from envs.messages import image_part, is_image_part

_MARK = "<image>"


class RowPath(str):
    """A path as a row gives it. It remembers the folder of its data file, which it is relative to."""

    folder = ""


def with_folder(value: Any, folder: str, is_image: bool = False) -> Any:
    """A row, or a part of one, in which the paths of images know `folder`."""
    if isinstance(value, list):
        return [with_folder(item, folder, is_image) for item in value]
    if isinstance(value, dict):
        is_image = is_image or is_image_part(value)
        return {key: with_folder(item, folder, is_image or _names_images(key)) for key, item in value.items()}
    if is_image and isinstance(value, str) and not os.path.isabs(value):
        path = RowPath(value)
        path.folder = folder
        return path
    return value


def with_stored_images(value: Any) -> Any:
    """Columns in which each image that `datasets` stores is a PIL image, as it would give them, but not yet decoded."""
    if isinstance(value, list):
        return [with_stored_images(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("bytes"), bytes):
        from envs.pictures import lazily_opened

        return lazily_opened(value["bytes"])
    if value.keys() == {"path"}:
        return value["path"]
    return {key: with_stored_images(item) for key, item in value.items()}


def _names_images(key: Any) -> bool:
    return str(key).strip().lower() in ("image", "images")


def placed(messages: list[Message], images: list[Any]) -> list[Message]:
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
