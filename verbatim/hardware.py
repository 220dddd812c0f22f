"""Defaults that depend on the machine, and what a run uses of it."""

import ctypes
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from verbatim.user_error import UserError

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# These are from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4

# For dense bf16, by NVIDIA's data sheets. The first name that matches counts.
_PEAK_TERAFLOPS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TERAFLOPS |= {"A100": 312, "L40S": 362, "L4": 121, "A10": 125, "RTX 4090": 165, "RTX 3090": 71}

# For cgroups of version 2 and 1: the files of the limit and the usage, and the part of that which is only a file cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _gpus_are_hidden() -> bool:
    # Slurm writes NoDevFiles for a job that was given no GPU.
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _has_nvidia_gpus() -> bool:
    """Ask the driver's own tool, which works where torch's CUDA is too new for the driver."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        return True  # It hangs on a GPU that has failed.
    # The two versions differ between an upgrade of the driver and the next boot.
    return "version mismatch" in listing or any(line.startswith("GPU") for line in listing.splitlines())


def refuse_unusable_gpus() -> None:
    """When a CUDA build of torch cannot use the GPUs, it only warns, and the run would crawl on the CPU."""
    if torch.version.cuda is None or torch.cuda.is_available():
        return
    if _gpus_are_hidden() or not _has_nvidia_gpus():
        return
    cause = "CUDA sees no device."
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip()
    raise UserError(
        f"this machine has NVIDIA GPUs, but torch, built for CUDA {torch.version.cuda}, cannot use them: {cause}\n"
        "Run scripts/setup.sh on this machine, which picks builds that fit its driver, or upgrade the driver. "
        'To use the CPU instead, set CUDA_VISIBLE_DEVICES="" and pass --engine transformers.'
    )


def compute_dtype(name: str) -> torch.dtype:
    """By default bf16, where the hardware has instructions for it. Emulated, it is slower than fp32."""
    if name != "auto":
        return getattr(torch, name)
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def use_expandable_segments() -> None:
    """Micro-batches differ in size, which fragments fixed segments. vLLM turns these off inside its own pools.

    A user's own setting, True or False, is left as it is.
    """
    given = _allocator_settings()
    if "expandable_segments" in given:
        return
    settings = f"{given},expandable_segments:True".lstrip(",")
    os.environ.update(dict.fromkeys(_ALLOCATOR_VARIABLES, settings))
    torch._C._accelerator_setAllocatorSettings(settings)  # torch may have read the variables already.


def has_expandable_segments() -> bool:
    return "expandable_segments:True" in _allocator_settings()


def _allocator_settings() -> str:
    return ",".join(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES))).replace(" ", "")


def peak_operations(dtype: torch.dtype) -> float | None:
    """How many operations a second this rank's GPU can do in that precision, if we know."""
    if not torch.cuda.is_available() or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name()
    return next((peak * 1e12 for card, peak in _PEAK_TERAFLOPS.items() if re.search(rf"\b{card}\b", name)), None)


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor when it is freed, and the next one faults its pages in again."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def host_room(root: Path = Path("/")) -> int:
    """The bytes of memory that this node's ranks can still take. A container or a Slurm job has less than its host."""
    room = psutil.virtual_memory().available
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        for level in [Path(group), *Path(group).parents]:  # Each group above this one may have a lower limit.
            folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
            with suppress(OSError, ValueError):  # This level is not mounted here, or its limit is "max".
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - int(counts.get(cache_key, 0))
                room = min(room, int((folder / limit_file).read_text()) - used)
    return room


def host_peak_gib() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    # Linux's ru_maxrss starts from that of the parent process, so read this process's own peak.
    status = Path("/proc/self/status").read_text()
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return peak_kib / 2**20


def peak_memory() -> dict[str, float]:
    """The most memory that this process has used since it started."""
    metrics = {"memory/host_gib": host_peak_gib()}
    if torch.cuda.is_available():
        metrics["memory/gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return metrics


@contextmanager
def measuring_gpu(metrics: dict[str, float], phase: str) -> Iterator[None]:
    """Record the most that the GPU holds during a phase, and under "memory/gpu_gib" the most of all phases.

    torch counts vLLM's pool even while it sleeps, and leaves out CUDA and NCCL. The driver's own count corrects both.
    """
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.reset_peak_memory_stats()
    yield
    free, total = torch.cuda.mem_get_info()
    unknown_to_torch = total - free - torch.cuda.memory_reserved()  # It is negative while vLLM sleeps.
    held = (torch.cuda.max_memory_allocated() + unknown_to_torch) / 2**30
    metrics[f"memory/gpu_{phase}_gib"] = held
    metrics["memory/gpu_gib"] = max(held, metrics.get("memory/gpu_gib", 0))
