"""The processes of a job, and the few things they tell each other. Plain `python` is a job of one rank."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from verbatim.hardware import refuse_unusable_gpus, use_expandable_segments
from verbatim.user_error import UserError, catch_stop_signals, failing_together

T = TypeVar("T")

# Ranks wait on the host for each other's rollouts, which take as long as they take. A dead rank is noticed at once.
WAIT_LIMIT = timedelta(hours=24)
_ARRIVAL_LIMIT = timedelta(seconds=15)


@cache
def _host_group(world: Any, purpose: str, stride: int = 1) -> Any:
    """A group keeps its threads for good, so a program that makes many runs gets the same one for each."""
    return dist.new_group(list(range(0, world.size(), stride)), backend="gloo", timeout=WAIT_LIMIT)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A step's turns are so many objects that making them would set off several searches of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_engine_size(tensor_parallel: int, rank_count: int) -> None:
    if rank_count % tensor_parallel:
        raise UserError(
            f"--tensor-parallel {tensor_parallel} must divide the number of ranks, {rank_count}. "
            f"Start with: torchrun --nproc-per-node {tensor_parallel}"
        )


class Ranks:
    """Each run of `tensor_parallel` ranks shares one engine. The first of them, the leader, runs its envs."""

    def __init__(self, tensor_parallel: int = 1) -> None:
        # torchrun sets these. Without it, set them as for a job of one rank, since vLLM reads them too.
        os.environ.setdefault("RANK", "0")
        os.environ.setdefault("LOCAL_RANK", "0")
        os.environ.setdefault("WORLD_SIZE", "1")
        self.rank = int(os.environ["RANK"])
        self.count = int(os.environ["WORLD_SIZE"])
        self.per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.count))
        check_engine_size(tensor_parallel, self.count)
        self.device = self._pick_device()
        if self.per_node == self.count:  # one machine: listen on loopback only
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        if not dist.is_initialized():
            store = dist.HashStore() if self.count == 1 else None
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count)
        self.host_group = _host_group(dist.group.WORLD, "work")
        self._rescue_group = _host_group(dist.group.WORLD, "rescue")
        self.save_group = _host_group(dist.group.WORLD, "save")  # Only the thread that writes a checkpoint uses it.
        self.tensor_parallel = tensor_parallel
        self.engine_index = self.rank // tensor_parallel
        self.engine_count = self.count // tensor_parallel
        self.is_main = self.rank == 0
        self.is_leader = self.rank % tensor_parallel == 0
        self.leaders = _host_group(dist.group.WORLD, "leaders", tensor_parallel)
        if tensor_parallel > 1:
            self.engine_group, _ = dist.new_subgroups(tensor_parallel, backend="gloo", timeout=WAIT_LIMIT)
        self.signal = 0  # a signal that asked this rank to stop

    def _pick_device(self) -> torch.device:
        if not torch.cuda.is_available():
            refuse_unusable_gpus()
            return torch.device("cpu")
        if self.per_node > torch.cuda.device_count():
            raise UserError(f"{self.per_node} ranks on a node with {torch.cuda.device_count()} GPUs. Use one a GPU.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        use_expandable_segments()
        torch.cuda.set_device(device)
        return device

    def mesh(self, hybrid: bool = False) -> DeviceMesh:
        """Shard over all ranks, or (`hybrid`) within each node, replicating across nodes."""
        if hybrid:
            shape = (self.count // self.per_node, self.per_node)
            return init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))
        return init_device_mesh(self.device.type, (self.count,), mesh_dim_names=("shard",))

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            with without_garbage_collection():
                dist.all_gather_object(values, value, group=group or self.host_group)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on the CPU. A tensor that is already there is overwritten."""
        tensor = tensor.cpu()
        dist.all_reduce(tensor, group=self.host_group)
        return tensor

    def from_leader(self, value: T) -> T:
        """The leader's value, on every rank of its engine."""
        box = [value]
        if self.tensor_parallel > 1:
            dist.broadcast_object_list(box, group=self.engine_group, group_src=0)
        return box[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. All of them get its result."""
        result: Any = work() if self.is_main else None
        return self.gather(result)[0]

    def main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and then on the others, which find what it has downloaded in the cache."""
        with failing_together(self):
            results = [work()] if self.is_main else []
        return results[0] if results else work()

    def all_arrive(self) -> bool:
        """After an error: whether every rank gets here soon. The others may be stuck in a collective."""
        try:
            dist.barrier(self._rescue_group, async_op=True).wait(_ARRIVAL_LIMIT)
        except RuntimeError:
            return False
        return True

    def catch_signals(self) -> None:
        """Turn a request to stop into `self.signal`, so that the ranks can stop together, between collectives."""

        def note(number: int, frame: FrameType | None) -> None:
            is_second_ctrl_c = number == signal.SIGINT and self.signal == signal.SIGINT
            if is_second_ctrl_c and self.count == 1:
                raise KeyboardInterrupt
            self.signal = number

        catch_stop_signals(note)

    def agreed_signal(self) -> int:
        """The signal that any rank has had, or 0."""
        return max(self.gather(self.signal))
