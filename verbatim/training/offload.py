"""Copies of a GPU's tensors on the host, in pinned memory, to and from which a GPU copies at full speed."""

import mmap
import weakref
from collections.abc import Hashable

import torch
from torch.cuda import _pin_memory_utils
from torch.distributed.tensor import DTensor

HOST = torch.device("cpu")


class HostCopies:
    """The host's memory for tensors that leave the device at every step. It is kept, since pinning is slow."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, torch.Tensor] = {}

    def moved(self, key: Hashable, tensor: torch.Tensor, is_constant: bool = False) -> torch.Tensor:
        """The tensor on the host, in the memory that `key` had last time. A constant one is copied only once."""
        if tensor.device == HOST:
            return tensor
        local = _local(tensor)
        copy = self._copies.get(key)
        if copy is None or copy.shape != local.shape or copy.dtype != local.dtype:
            copy = self._copies[key] = _empty_on_host(local).copy_(local)
        elif not is_constant:
            copy.copy_(local)
        if isinstance(tensor, DTensor):
            return DTensor(copy, tensor._spec, requires_grad=False)
        return copy


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in pinned memory of its own."""
    return HostCopies().moved(None, tensor)


def pinned_empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """A pinned tensor in pages of its own. `pin_memory` would round its size up to a power of two."""
    tensor = torch.frombuffer(mmap.mmap(-1, shape.numel() * dtype.itemsize), dtype=dtype).view(shape)
    _pin_memory_utils.pin_memory(tensor.data_ptr(), tensor.nbytes)
    unpin = weakref.finalize(tensor.untyped_storage(), _pin_memory_utils.unpin_memory, tensor.data_ptr())
    unpin.atexit = False  # CUDA may be gone by then.
    return tensor


def _empty_on_host(like: torch.Tensor) -> torch.Tensor:
    if like.is_cuda and like.numel():
        return pinned_empty(like.shape, like.dtype)
    return torch.empty(like.shape, dtype=like.dtype, device=HOST)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
