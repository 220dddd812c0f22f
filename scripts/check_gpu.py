"""Check this machine's GPUs and libraries before a long job. It downloads nothing, and takes a few minutes.

    python scripts/check_gpu.py
    python scripts/check_gpu.py --device cpu    # the same checks at a tiny size

It runs random models of real shapes. Each check has processes of its own, so one that fails does not stop the others.

    tree    log-probs and gradients on the prefix tree, with flash attention, against plain forward passes
    train   PPO under FSDP on all GPUs, and then a resume with --offload, which must take the same step;
            then --plan against the measured peak, with --offload-optimizer, LoRA and --sequence-parallel
    vllm    sleep, wake and the sync of weights, and of a LoRA adapter, if vLLM is installed
    speed   the update on one GPU: tokens a second, share of the matrix-product peak, tree against rows, memory,
            and its time with and without torch.compile and a newer flash attention
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags
from verbatim.user_error import UserError, run_script

_CHECKS = {"tree": False, "train": True, "vllm": True, "speed": False}  # Whether it runs on all GPUs, or on one.
_CHECKS_FILE = Path(__file__).parent / "support" / "gpu_checks.py"
_SECOND_PARTS = {"train": "memory", "vllm": "adapter"}  # Each needs processes of its own.
_TIMEOUT_SECONDS = 900  # A check that takes this long has hung.


def _describe_machine(device: str) -> int:
    """Print the devices and libraries. Returns the number of ranks to use."""
    import torch
    import transformers

    libraries = f"torch {torch.__version__}, transformers {transformers.__version__}"
    if device == "cpu":
        print(f"CPU, at a tiny size; {libraries}", flush=True)
        return 1
    if not torch.cuda.is_available():
        raise UserError("torch sees no GPU. Run scripts/setup.sh on this machine, or pass --device cpu.")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; {libraries}", flush=True)
    return torch.cuda.device_count()


def _passes(check: str, rank_count: int) -> bool:
    launcher = [sys.executable]
    if rank_count > 1:
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        launcher += ["--nproc-per-node", str(rank_count)]
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([*launcher, str(_CHECKS_FILE), check, folder])
        try:
            return process.wait(_TIMEOUT_SECONDS) == 0
        except subprocess.TimeoutExpired:
            print(f"  it has not finished in {_TIMEOUT_SECONDS} s.", flush=True)
            return False
        finally:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # torchrun passes this on to its ranks.
    try:
        process.wait(60)
    except subprocess.TimeoutExpired:
        process.kill()


def main(argv: list[str] | None = None) -> int:
    parser = shared_flags.make_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="What to check.")
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, default=list(_CHECKS), help="Which checks to run.")
    args = parser.parse_args(argv)
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    quiet_libraries()
    rank_count = _describe_machine(args.device)

    failed = []
    for check in args.checks:
        if check == "vllm" and importlib.util.find_spec("vllm") is None:
            print("vllm: skipped, since vLLM is not installed", flush=True)
            continue
        print(f"{check}: running", flush=True)
        start = time.perf_counter()
        passed = _passes(check, rank_count if _CHECKS[check] else 1)
        if check in _SECOND_PARTS:
            passed &= _passes(_SECOND_PARTS[check], rank_count)
        print(f"{check}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - start:.0f} s", flush=True)
        if not passed:
            failed.append(check)
    if failed:
        raise UserError(f"these checks failed: {', '.join(failed)}. Their causes are above.")
    return 0


if __name__ == "__main__":
    run_script(main)
