"""A process that has imported the libraries, and forks to run scripts. That spares each of them several seconds.

It reads a job from each line of its input, and prints the first status of its ranks that is not 0, or else 0.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import sys
import time

import datasets  # noqa: F401
import peft  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

LIMIT_SECONDS = 600


def be_rank(job, variables):
    output = os.open(job["output"], os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = job["command"]
    sys.path[:1] = [os.path.dirname(sys.argv[0]), *filter(None, variables.get("PYTHONPATH", "").split(":"))]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def first_failure(running):
    failure = 0
    deadline = time.monotonic() + LIMIT_SECONDS
    while running:
        process, status = os.waitpid(-1, os.WNOHANG)
        running.discard(process)
        if process and status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            deadline = time.monotonic() + 30  # torchrun gives the others as long.
        for process in running if time.monotonic() > deadline else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.02)
    return failure


gc.freeze()
for line in sys.stdin:
    job = json.loads(line)
    print(first_failure({os.fork() or be_rank(job, variables) for variables in job["ranks"]}), flush=True)
