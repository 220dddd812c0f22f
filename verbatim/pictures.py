"""Reading an image, in any form that an env or a row gives it, into one that is named by the hash of its pixels."""

import base64
import hashlib
import io
import os
import re
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envs.base import Message, image_sources
from verbatim.user_error import UserError, first_line

try:
    from PIL import Image, ImageOps
except ModuleNotFoundError:
    raise UserError("images need an optional package. Run: pip install pillow") from None

MAX_PIXELS = 32_000_000
MAX_FILE_BYTES = 64 * 2**20
MAX_EPISODE_IMAGES = 64  # Distinct ones.

_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]  # Some other formats are read by running a program.
_ORIENTATION_TAG = 0x0112
_HASH = re.compile(r"[0-9a-f]{32}")

_by_hash: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()
_by_file: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()  # By a digest of the file.
_lock = threading.Lock()
_sizes_taken: set[tuple[Any, tuple[int, int]]] = set()  # Each is a processor, and a size that it has taken.


class Picture(str):
    """The hash of an upright RGB image, which is how it is logged. It also holds the image, as a file's bytes.

    Equal pictures are one object, so a group's episodes share it, also on their way to other ranks.
    """

    data: bytes

    def pixels(self) -> Image.Image:
        return Image.open(io.BytesIO(self.data), formats=_FORMATS).convert("RGB")

    @property
    def file_name(self) -> str:
        return f"{self}.png" if self.data.startswith(b"\x89PNG") else f"{self}.jpg"

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (str(self), self.data)


def interned(hash: str, data: bytes) -> Picture:
    with _lock:
        picture = _by_hash.get(hash)
        if picture is None:
            picture = _by_hash[hash] = Picture(hash)
            picture.data = data
        return picture


def with_pictures(messages: list[Message], earlier: list[Message]) -> list[Message]:
    """Copies of `messages` whose image parts hold pictures. `earlier` are the episode's others, for its limit."""
    if len(set(map(_identity, image_sources(messages)))) > MAX_EPISODE_IMAGES:
        raise too_many_images()
    loaded = []
    for message in messages:
        if isinstance(message["content"], list):
            message = {**message, "content": [_with_picture(part) for part in message["content"]]}
        loaded.append(message)
    # A context may show earlier images again, which only their hashes tell.
    if len(set(image_sources([*earlier, *loaded]))) > MAX_EPISODE_IMAGES:
        raise too_many_images()
    return loaded


def too_many_images() -> UserError:
    return UserError(f"an episode may have at most {MAX_EPISODE_IMAGES} images.")


def _identity(source: Any) -> Any:
    return source if isinstance(source, str | bytes) else id(source)


def _with_picture(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] != "image":
        return part
    return {"type": "image", "image": as_picture(part["image"])}


def as_picture(source: Any) -> Picture:
    """The picture in a PIL image, a path, a file's bytes, a data URL, or a dict of "bytes" and "path"."""
    if isinstance(source, Picture):
        return source
    with _naming(source):
        if isinstance(source, Image.Image):
            return _from_image(_within_limit(source), data=None)
        data = _file_bytes(source)
        digest = hashlib.sha256(data).hexdigest()
        picture = _by_file.get(digest) or _from_image(_opened(data), data)
        _by_file[digest] = picture
        return picture


def check_image(source: Any, processor: Any = None) -> str:
    """A digest of an image that can be read and that the model's `processor` takes, equal for equal files.

    It is quicker than `as_picture`, for rows at start-up. A processor refuses by size, so it tries each size once.
    """
    source = getattr(source, "stored_bytes", source)
    if isinstance(source, Image.Image | Picture):
        picture = as_picture(source)
        size, digest = _opened(picture.data).size, str(picture)
    else:
        size, digest = _check_file(source)
    if processor and (processor, size) not in _sizes_taken:
        processor.expansion(as_picture(source))
        _sizes_taken.add((processor, size))
    return digest


def _check_file(source: Any) -> tuple[tuple[int, int], str]:
    with _naming(source):
        data = _file_bytes(source)
        image = _opened(data)
        size = image.size
        if image.format == "PNG":
            image.verify()
        else:
            image.draft("RGB", (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
        return size, hashlib.sha256(data).hexdigest()


def lazily_opened(data: bytes) -> Any:
    """The bytes as a PIL image that is not yet decoded, as a data set's row gives it. Other bytes stay as they are."""
    try:
        image: Any = _opened(data)
    except (OSError, ValueError, Image.DecompressionBombError):
        return data
    image.stored_bytes = data
    return image


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        is_path = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
        name = f"the image {str(source)[:200]}" if is_path else "an image"
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"cannot read {name}: {cause.rstrip('.')}.") from None


def _file_bytes(source: Any) -> bytes:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url") or source.get("image")
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it must be a PIL image, a path, bytes or a data URL, not {source!r:.60}")
    text = os.fspath(source)
    if text.startswith("data:"):
        return base64.b64decode(text.partition(";base64,")[2])
    if re.match(r"(?!file:)\w+://", text):
        raise ValueError("a URL is never fetched. Download it, and give its path")
    with _path_of(text.removeprefix("file://"), getattr(source, "folder", "")).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
    return data


def _path_of(text: str, folder: str) -> Path:
    """The file that `text` names, from the data file's `folder`. A logged episode names one in images/ by its hash."""
    if _HASH.fullmatch(text):
        for images in (Path(folder, "..", "images"), Path(folder, "images")):
            for stored in images.glob(f"{text}.*"):
                return stored
    return Path(folder, text)


def _opened(data: bytes) -> Image.Image:
    """The image in a file's bytes, with only its header read."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return _within_limit(Image.open(io.BytesIO(data), formats=_FORMATS))
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None


def _within_limit(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    return image


def _from_image(image: Image.Image, data: bytes | None) -> Picture:
    """The image as a picture. Its file, `data`, is kept if it needs no conversion: a photo is far larger as a PNG."""
    is_upright = image.getexif().get(_ORIENTATION_TAG, 1) == 1
    is_plain = image.format in ("PNG", "JPEG") and image.mode == "RGB" and not image.has_transparency_data
    pixels = _as_rgb(image if is_upright else ImageOps.exif_transpose(image))
    hash = hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()[:32]
    if known := _by_hash.get(hash):
        return known
    if data is None or not (is_plain and is_upright):
        file = io.BytesIO()
        Image.frombytes("RGB", pixels.size, pixels.tobytes()).save(file, "PNG", compress_level=1)  # It drops metadata.
        data = file.getvalue()
    return interned(hash, data)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip it, to nearly all white.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:  # What is transparent becomes white, as on a page.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def with_stored_images(value: Any) -> Any:
    """Columns in which each image that `datasets` stores is a PIL image, as it would give them, but not yet decoded."""
    if isinstance(value, list):
        return [with_stored_images(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("bytes"), bytes):
        return lazily_opened(value["bytes"])
    if value.keys() == {"path"}:
        return value["path"]
    return {key: with_stored_images(item) for key, item in value.items()}
