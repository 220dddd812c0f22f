"""What the check compares: stamps of the turns that an engine ran, and fingerprints of the weights that it got.

training/check.py compares the stamps and the log-probs before an update, and run/handover.py the fingerprints at each
sync. docs/check.md says what each part can and cannot find.
"""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

# ---- Stamps: the engine takes a digest of what it ran, and the trainer one of what it is about to compute ----


@dataclass(frozen=True)
class Stamp:
    """A digest of a turn. Its parts are kept apart, so that a mismatch can say which of them differs."""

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


# ---- Fingerprints of the weights that passed some point of a sync, exact to their last bit ----


class WeightFingerprints:
    """A checksum of each tensor. A buffer may be more precise on one side, so all are taken in the engine's `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.fingerprints: dict[str, torch.Tensor] = {}  # They stay on their device, so that nothing waits for each.
        self.count = 0  # Of all numbers in all tensors.
        self.unloaded: list[str] = []  # The engine's own weights that got no value.

    def note(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point():
            tensor = tensor.to(self._dtype)
        self.fingerprints[name] = _sum_of_bits(tensor)
        self.count += tensor.numel()

    def noting(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self.note(name, tensor)
            yield name, tensor

    def differing_from(self, other: "WeightFingerprints") -> list[str]:
        """`other` must have every name that this one has."""
        names = list(self.fingerprints)
        own = torch.stack([self.fingerprints[name] for name in names]).tolist()
        others = torch.stack([other.fingerprints[name] for name in names]).tolist()
        return [name for name, mine, theirs in zip(names, own, others, strict=True) if mine != theirs]


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes, summed as 64-bit words. That is exact, and as fast as memory can be read."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    if data.storage_offset() % 8:  # Words must start at a multiple of their size.
        data = data.clone()
    whole_words = len(data) // 8 * 8
    return data[:whole_words].view(torch.int64).sum() + data[whole_words:].sum()
