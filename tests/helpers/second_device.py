"""A stand-in for a GPU, so that a CPU can check where tensors are.

`cpu:1` poses as the accelerator. torch drops that index, so each storage is tagged with its side here. An operation
that CUDA would refuse for mixing the sides raises `MixedDevices`. What torch's C++ code makes for itself has no side,
and goes with either.

It does not reach lines that ask for CUDA by name, such as flash attention's, nor other threads, nor NCCL. It does not
check a random generator's device.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from verbatim.ranks import Ranks

HOST = torch.device("cpu")
ACCELERATOR = torch.device("cpu", 1)

COPIES = {"copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class MixedDevices(BaseException):
    """Not an Exception, so that no fallback can take it for a model's own failure and carry on."""


@contextmanager
def second_device():
    """Within this, `Ranks` picks the accelerator. It yields the names of the operations that ran there."""
    check = _CheckOperations()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranks, "_pick_device", lambda self: ACCELERATOR)
        patch.setattr(_fully_shard, "_get_device_from_mesh", lambda mesh: ACCELERATOR)
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # transformers would read the weights in other threads.
        # Checkpointing compares devices too, but reads the first pass's where the index cannot be shown.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda tensor: {"shape": tensor.shape})
        with _PlaceTensors(), check:
            yield check.on_accelerator


def side_of(tensor):
    return getattr(_storage(tensor), "side", None)


def _storage(tensor):
    """None for a tensor that holds no data."""
    with torch._C.DisableTorchFunction():
        if isinstance(tensor, DTensor):
            tensor = tensor._local_tensor
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            return tensor.untyped_storage()
    return None


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _tag(values, side):
    for tensor in _tensors(values):
        storage = _storage(tensor)
        if storage is not None:
            storage.side = side
    return values


def _side_named(device):
    return ACCELERATOR if torch.device(device) == ACCELERATOR else HOST


class _PlaceTensors(TorchFunctionMode):
    """Gives a side to what Python code makes or moves, and shows it as the tensor's `device`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == torch.Tensor.device.__get__:
            return side_of(args[0]) or function(*args)
        if function is torch.Tensor.backward:
            return self._backward(args[0])
        if function is torch.Tensor.cpu:
            return _moved(args[0], args[0], HOST)
        result = function(*args, **kwargs)
        if function is torch.Tensor.to:
            target = _target_of_to(args[1:], kwargs)
            return _moved(args[0], result, target) if target else result
        if isinstance(function, torch._ops.OpOverload):
            return result
        if function in (torch.as_tensor, torch.asarray) and isinstance(args[0], torch.Tensor):
            device = kwargs.get("device")
            return _moved(args[0], result, _side_named(device)) if device else result
        if kwargs.get("device") is not None:
            return _tag(result, _side_named(kwargs["device"]))
        if function in _device_constructors() and "out" not in kwargs:
            return _tag(result, HOST)
        return result

    def _backward(self, loss):
        """`Tensor.backward` would run with this mode off, and with it our own backward passes and FSDP's hooks."""
        seed = torch.ones_like(loss)
        with self:
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )


def _target_of_to(args, kwargs):
    for value in [*args, kwargs.get("device")]:
        if isinstance(value, torch.Tensor):
            return side_of(value)
        if isinstance(value, str | torch.device):
            return _side_named(value)
    return None


def _moved(source, result, side):
    """As between real devices, a move makes a copy, and a tensor that is already there stays itself."""
    if side_of(source) == side and result.dtype == source.dtype and side == ACCELERATOR:
        return source
    if side_of(source) != side and _storage(result) is _storage(source):
        result = result.clone()
    return _tag(result, side)


class _CheckOperations(TorchDispatchMode):
    """Refuses an operation that mixes the sides, and gives the results of any other the side of its inputs."""

    def __init__(self):
        super().__init__()
        self.on_accelerator = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then calls this again with its local tensors.
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if name in COPIES:
                return operation(*args, **kwargs)
            sides = {side_of(tensor) for tensor in _must_share_a_side(name, args, kwargs)}
            if {HOST, ACCELERATOR} <= sides:
                inputs = [f"{list(tensor.shape)} on {side_of(tensor)}" for tensor in _tensors([args, kwargs])]
                raise MixedDevices(f"{operation} mixes devices: {', '.join(inputs[:8])}")
            result = operation(*args, **kwargs)
            if ACCELERATOR in sides or kwargs.get("device") == ACCELERATOR:
                self.on_accelerator.add(name)
                _tag(result, ACCELERATOR)
            elif HOST in sides:
                _tag(result, HOST)
        return result


def _must_share_a_side(name, args, kwargs):
    """CUDA lets an operation read a scalar from the host, and index with the host's tensors."""
    if name in INDEXING and side_of(args[0]) == ACCELERATOR:
        args = (args[0], *args[2:])
    tensors = _tensors([args, kwargs])
    if len(tensors) == 1 or name.startswith("_fused_"):  # Fused AdamW needs even its step on the device.
        return tensors
    written = _tensors(args[:1]) if name.endswith("_") else []
    return written + [tensor for tensor in tensors if tensor.dim() or side_of(tensor) != HOST]
