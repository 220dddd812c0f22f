"""Starting small runs, in this process or in others, and reading what they wrote."""

import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import ROOT

import train_grpo
from episode import Episode

TOYS = ROOT / "tests" / "helpers" / "toy_envs.py"
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"
needs_gsm8k = pytest.mark.skipif(not GSM8K.exists(), reason="needs the GSM8K files in ../shared/data/gsm8k")
SMALL = (
    "--dtype float32 --engine transformers --prompts-per-step 2 --group-size 4 --max-turns 3 --max-turn-tokens 6 "
    "--max-context-tokens 1024 --steps 2 --lr 1e-3 --eval-every 0 --log-episodes -1 --batched --cpu-kv-cache-gib 0.05"
).split()


def flags(model, out, *extra, env="Noise"):
    chosen = ["--env", f"{TOYS}:{env}"] if env else []
    return [*map(str, ["--model", model, "--out", out, *chosen, *SMALL, *extra])]


def call(main, arguments):
    """Call a script's `main` here, and take back the signal handlers and the lock that it sets."""
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
    }
    if "--out" in arguments and (Path(arguments[arguments.index("--out") + 1]) / ".lock").exists():
        gc.collect()
    try:
        return main([*map(str, arguments)])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(model, out, *extra, env="Noise"):
    assert call(train_grpo.main, flags(model, out, *extra, env=env)) == 0
    return metrics(out)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options):
    address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *address, *map(str, options)]


def environment(**variables):
    """For a new process, without the rank that this one has given itself."""
    inherited = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    return {**inherited, "OMP_NUM_THREADS": "1", **variables}


def start(arguments, ranks=1, script="train_grpo.py", launcher=None, **variables):
    launcher = launcher or (
        torchrun("--nproc-per-node", ranks, "--master-port", free_port()) if ranks > 1 else [sys.executable]
    )
    return subprocess.Popen(
        [*launcher, str(ROOT / script), *map(str, arguments)],
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """The output of a process, which must end with `status` (None: any failure)."""
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert process.returncode != 0 if status is None else process.returncode == status, output[-6000:]
    return output


_FIRST_VARIABLES = environment()  # The libraries read some as they load, so no test's own may reach them there.


@functools.cache
def _warm_python():
    command = [sys.executable, ROOT / "tests" / "helpers" / "warm_python.py"]
    return subprocess.Popen(command, env=_FIRST_VARIABLES, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(arguments, ranks=1, script="train_grpo.py", status=0, **variables):
    """The same as `finish(start(...))`, but sooner, since the libraries are loaded already and torchrun is left out."""
    if ranks > 1:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    with tempfile.NamedTemporaryFile("r") as file:
        job = {"command": [*map(str, [ROOT / script, *arguments])], "folder": os.getcwd(), "output": file.name}
        job["ranks"] = [environment(**variables, **place) for place in places]
        print(json.dumps(job), file=_warm_python().stdin, flush=True)
        found = int(_warm_python().stdout.readline())
        output = file.read()
    assert found != 0 if status is None else found == status, output[-6000:]
    return output


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def episodes(out, step, kind="step"):
    return list(map(Episode.from_json, (out / "episodes" / f"{kind}-{step:06d}.jsonl").read_text().splitlines()))


def sampled(out, step):
    return [[(turn.prompt_ids, turn.sampled_ids) for turn in episode.turns] for episode in episodes(out, step)]


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def first_moments(run, step=1):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(run / "checkpoints" / f"step-{step:06d}"))
    stored = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size) for name, entry in stored.items() if name.endswith("exp_avg")}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def assert_first_gradient(run, plain, step=1):
    """The run's first update, with --max-grad-norm 0, had the gradient that is on the model `plain`."""
    moments = first_moments(run, step)
    assert any(weight.grad.any() for weight in plain.parameters())
    for name, weight in plain.named_parameters():
        (moment,) = [value for key, value in moments.items() if f".{name}." in key]
        assert (10 * moment - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name


def train_on(rank_count, arguments):
    if rank_count == 1:
        assert call(train_grpo.main, arguments) == 0
    else:
        run(arguments, rank_count)
