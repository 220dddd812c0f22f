"""The parts that time the stock script itself: its steps on the lake, and a save."""

import os
import subprocess
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

import torch

from benchmarks.table import show
from checkpoint import Checkpoints
from update import make_optimizer
from verbatim.model_files import fetch
from verbatim.ranks import Ranks
from verbatim.run.record import Record, read_metrics
from verbatim.training.policy import Policy
from verbatim.training.sharding import ModelConfig

_LAKE_STEPS = 16


def lake(args: Namespace) -> None:
    """The recipe's first steps, on one core."""
    recipe = Path(__file__).parents[1] / "recipes" / "lake.sh"
    with tempfile.TemporaryDirectory() as out:
        command = [str(recipe), "--out", out, "--steps", str(_LAKE_STEPS), "--eval-every", "0", "--save-every", "0"]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True)
        rows = read_metrics(Path(out))[1:]
    step, rollout, update = (median(row[f"time/{phase}"] for row in rows) for phase in ("step", "rollout", "update"))
    show("a step on the lake", "", f"{step:.2f} s", f"rollout {rollout:.2f} s, update {update:.2f} s")


def save(args: Namespace) -> None:
    """How long a save holds up training, and how long it takes in all."""
    ranks = Ranks()
    policy = Policy(ModelConfig(fetch(args.model), torch.float32, make_optimizer=make_optimizer), ranks)
    assert policy.managed_optimizer
    policy.managed_optimizer.prepare(None)
    gigabytes = sum(tensor.nbytes for tensor in policy.state().values()) / 1e9
    stalls = []
    totals = []
    with tempfile.TemporaryDirectory() as out:
        Record(Path(out), None, "train_grpo", "benchmark", "", "", {}, [], [], context_tokens=0).write()
        checkpoints = Checkpoints(Path(out), ranks)
        for step in range(1, args.repeats + 1):
            start = time.perf_counter()
            checkpoints.save(step, {"policy": policy})
            stalls.append(time.perf_counter() - start)
            checkpoints.wait()
            totals.append(time.perf_counter() - start)
    stall, total = median(stalls), median(totals)
    show(
        f"a save of {gigabytes:.1f} GB, the stall", "the whole", f"{stall / total:.0%}", f"{stall:.2f} s of {total:.2f}"
    )
