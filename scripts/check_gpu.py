"""Check this machine's GPUs and libraries before a long job. It downloads nothing, and needs 16 GiB of each GPU.

    python scripts/check_gpu.py
    python scripts/check_gpu.py --device cpu    # the same checks at a tiny size

The checks are the tests in tests/test_gpu.py, on random models of real shapes. Each has a process of its own, so one
that fails does not stop the others.

    tree    log-probs and gradients on the prefix tree, with flash attention, against plain forward passes
    train   PPO under FSDP on all GPUs, a resume with --offload, and --plan against the measured peak
    vllm    sleep, wake, the sync and the export, also with a LoRA adapter, experts and tensor parallelism
    speed   that the update is compiled, and its time with and without the faster kernels and the tree
"""

import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from verbatim.run import shared_flags
from verbatim.user_error import UserError, run_script

_ROOT = Path(__file__).resolve().parent.parent
_CHECKS = ["tree", "train", "vllm", "speed"]


def main(argv: list[str] | None = None) -> int:
    parser = shared_flags.make_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="What to check.")
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, default=_CHECKS, help="Which checks to run.")
    args = parser.parse_args(argv)
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        raise UserError("torch sees no GPU. Run scripts/setup.sh on this machine, or pass --device cpu.")
    devices = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if args.device == "cuda" else "CPU"
    print(f"{devices}, torch {torch.__version__}", flush=True)

    failed = []
    for check in args.checks:
        print(f"{check}: running", flush=True)
        start = time.perf_counter()
        pytest = [sys.executable, "-m", "pytest", "--quiet", "--capture=no", "--tb=short", "-rs", "--disable-warnings"]
        passed = subprocess.run([*pytest, "tests/test_gpu.py", "-k", f"test_{check}"], cwd=_ROOT).returncode == 0
        print(f"{check}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - start:.0f} s", flush=True)
        if not passed:
            failed.append(check)
    if failed:
        raise UserError(f"these checks failed: {', '.join(failed)}. Their causes are above.")
    return 0


if __name__ == "__main__":
    run_script(main)
