"""A rank's part of a checkpoint: copied off the devices, then written and hashed, with no word to the other ranks.

The files are those of torch's distributed checkpoint for safetensors, so its reader loads them on any number of ranks.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from verbatim.hardware import host_room
from verbatim.ranks import Ranks

FILE_BYTES = 2**28
_WRITING_THREADS = 2  # One file is hashed while the next is written.
_SHARE_OF_ROOM = 0.75  # The rest is left for the steps that go on meanwhile.


@dataclass
class Shard:
    name: str
    tensor: torch.Tensor
    offsets: list[int]  # where it starts in the whole tensor


def own_shards(state: dict[str, Any], ranks: Ranks) -> list[Shard]:
    """Those that this rank writes. Of the ranks that hold the same one, each takes a share."""
    shards = []
    for name, tensor in state.items():
        if not hasattr(tensor, "to_local"):
            shards.append(Shard(name, tensor, [0] * tensor.dim()))
        elif tensor.to_local().numel():
            (chunk,) = tensor.__create_chunk_list__()
            shards.append(Shard(name, tensor.to_local(), list(chunk.offsets)))
    held = ranks.gather({(shard.name, *shard.offsets) for shard in shards})
    numbers = {key: number for number, key in enumerate(sorted(set().union(*held)))}

    def writer_of(shard: Shard) -> int:
        key = (shard.name, *shard.offsets)
        holders = [rank for rank, keys in enumerate(held) if key in keys]
        return holders[numbers[key] % len(holders)]

    return [shard for shard in shards if writer_of(shard) == ranks.rank]


def hosts_have_room(shards: list[Shard], ranks: Ranks) -> bool:
    """Whether each node can hold a copy of the shards of all its ranks."""
    sizes = ranks.gather(sum(shard.tensor.nbytes for shard in shards))
    first = ranks.rank - ranks.rank % ranks.per_node
    return all(ranks.gather(sum(sizes[first : first + ranks.per_node]) <= _SHARE_OF_ROOM * host_room()))


def copied_to_host(shards: list[Shard]) -> list[Shard]:
    """Real copies, also of what is on the host already, since the next update changes that in place."""
    return [Shard(shard.name, shard.tensor.to("cpu", copy=True), shard.offsets) for shard in shards]


def write_shards(shards: list[Shard], folder: Path, rank: int) -> tuple[dict[str, str], bool]:
    """The hash of each file that it writes, and whether all the numbers are finite."""
    files: dict[Path, list[Shard]] = {}
    written_bytes = 0
    for shard in shards:
        number = 1 + written_bytes // FILE_BYTES
        files.setdefault(folder / f"shard-{rank + 1:05d}-{number:05d}.safetensors", []).append(shard)
        written_bytes += shard.tensor.nbytes
    with ThreadPoolExecutor(_WRITING_THREADS) as threads:
        results = list(threads.map(_write_file, files, files.values()))
    hashes = {file.name: digest for file, (digest, _) in zip(files, results, strict=True)}
    return hashes, all(is_finite for _, is_finite in results)


def _write_file(file: Path, shards: list[Shard]) -> tuple[str, bool]:
    tensors = {shard.name: shard.tensor.cpu().contiguous() for shard in shards}
    places = {shard.name: {"saved_offsets": shard.offsets} for shard in shards}
    save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0", "format": "pt"})
    # A NaN or an infinity shows in the extremes, and finding those takes no temporaries.
    extremes = [extreme for tensor in tensors.values() if tensor.numel() for extreme in tensor.aminmax()]
    with file.open("rb") as written:
        os.fsync(written.fileno())  # Only this node can flush it.
    return hash_of(file), all(extreme.isfinite() for extreme in extremes)


def hash_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
