"""Thumbnails of the pictures in a run's messages."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from verbatim.user_error import UserError

_HASH = re.compile(r"[0-9a-fA-F]{32}")
_THUMBNAIL_SIZE = (320, 320)


def picture_hashes(episode: dict[str, Any]) -> set[str]:
    """The hashes of an episode's pictures. A name that is no hash is left out, so that it never becomes a path."""
    hashes = set()
    for message in episode["messages"]:
        content = message.get("content")
        if not isinstance(content, list):
            continue
        for part in content:
            if isinstance(part, dict) and part.get("type") == "image":
                name = part.get("image")
                if isinstance(name, str) and _HASH.fullmatch(name):
                    hashes.add(name)
    return hashes


def read_picture(run: Path, name: str) -> dict[str, str]:
    """A picture for the page: either `src`, a data URL, or `problem`, a sentence to show in its place."""
    for suffix in ("png", "jpg"):
        file = run / "images" / f"{name}.{suffix}"
        if file.is_file():
            return _thumbnail(file)
    return {"problem": f"A picture is missing: the run has no images/{name}.png or .jpg."}


def _thumbnail(file: Path) -> dict[str, str]:
    try:
        from PIL import Image
    except ImportError:
        raise UserError("this run's episodes have pictures, which need Pillow: pip install pillow") from None

    try:
        with Image.open(file, formats=["PNG", "JPEG"]) as original:
            original.thumbnail(_THUMBNAIL_SIZE)
            picture = original.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return {"problem": f"A picture cannot be read: images/{file.name}."}
    on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")

    urls = []
    for form in ("png", "jpeg"):  # A drawing is smaller as the first, and a photograph as the second.
        encoded = io.BytesIO()
        on_white.save(encoded, form)
        urls.append(f"data:image/{form};base64,{base64.b64encode(encoded.getvalue()).decode()}")
    return {"src": min(urls, key=len)}
