"""A digest of a turn. The engine takes one of what it ran, and the trainer one of what it is about to compute."""

import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stamp:
    """Its parts are kept apart, so that a mismatch can say which of them differs."""

    prompt_length: int
    prompt_hash: int
    sampled_hash: int
    temperature: float
    images_hash: int = 0  # Two images of one size have the same ids.

    @classmethod
    def of(
        cls, prompt_ids: Sequence[int], sampled_ids: Sequence[int], temperature: float, images: Sequence[str] = ()
    ) -> "Stamp":
        """`images` are the hashes of those in the prompt."""
        return cls(len(prompt_ids), hash_ids(prompt_ids), hash_ids(sampled_ids), temperature, hash_images(images))

    @classmethod
    def parse(cls, text: str) -> "Stamp":
        prompt_length, prompt_hash, sampled_hash, temperature, *images = text.split(":")
        images_hash = int(images[0], 16) if images else 0
        return cls(int(prompt_length), int(prompt_hash, 16), int(sampled_hash, 16), float(temperature), images_hash)

    def __str__(self) -> str:
        text = f"{self.prompt_length}:{self.prompt_hash:08x}:{self.sampled_hash:08x}:{float(self.temperature)!r}"
        return f"{text}:{self.images_hash:08x}" if self.images_hash else text


def hash_images(images: Sequence[str]) -> int:
    return zlib.crc32("".join(images).encode())


def hash_ids(ids: Sequence[int] | np.ndarray, before: int = 0) -> int:
    """`before` is the hash of the ids that come before these. A CRC is enough, since no one forges a fault."""
    if isinstance(ids, list):
        return zlib.crc32(array("I", ids), before)  # It reads a list faster than numpy does.
    return zlib.crc32(np.asarray(ids, "<u4").tobytes(), before)
