"""The parts that race whole trainers, each in a process of its own."""

import json
import multiprocessing
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from tiny_model import TINY_LLAMA, save_random_model

from benchmarks.table import show, show_speedup
from benchmarks.trainers import KV_CACHE_GIB, Measured, Workload, ours, serve, trl
from envs.base import Row
from verbatim.data.files import Rows
from verbatim.model_files import fetch
from verbatim.user_error import UserError

Side = tuple[Callable[..., None], Workload]  # A trainer, and what it is to do.

_STALENESS_STEPS = 10
_SLOW_ENVS = Workload(prompts=64, samples=1, turn_tokens=16, turns=4, waits=True)


def _race(args: Namespace, rows: list[Row], sides: list[Side]) -> list[Measured]:
    """Each side's medians, and its highest peaks of memory."""
    steps_by_side = _take_turns(args, rows, sides, args.repeats + 1)
    for (trainer, workload), steps in zip(sides, steps_by_side, strict=True):
        expected = workload.prompts * workload.samples * workload.turns * workload.turn_tokens
        for found in (step["tokens/sampled"] for step in steps):
            if found != expected:
                raise UserError(f"{trainer.__name__} sampled {found:g} tokens, not {expected}, so the race is unfair.")
    return [_summarise(steps[1:]) for steps in steps_by_side]


def _take_turns(args: Namespace, rows: list[Row], sides: list[Side], step_count: int) -> list[list[Measured]]:
    """Each side's measurements of each step. Only one process computes at a time."""
    args.model = str(fetch(args.model))
    context = multiprocessing.get_context("spawn")
    pipes = []
    processes = []
    steps_by_side: list[list[Measured]] = [[] for _ in sides]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "rows.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        try:
            for index, (trainer, workload) in enumerate(sides):
                our_end, their_end = context.Pipe()
                settings = (trainer, their_end, args, workload, str(data), f"{folder}/{index}")
                process = context.Process(target=serve, args=settings)
                process.start()
                processes.append(process)
                their_end.close()
                pipes.append(our_end)
            for _ in range(step_count):
                for pipe, steps in zip(pipes, steps_by_side, strict=True):
                    pipe.send("step")
                    steps.append(pipe.recv())
        except (EOFError, ConnectionError):
            raise UserError("a trainer ended early. Its error, if it had time for one, is above.") from None
        finally:
            for process in processes:
                process.kill()
                process.join()
    return steps_by_side


def _summarise(steps: list[Measured]) -> Measured:
    summary = {}
    for name in steps[-1]:
        values = [step[name] for step in steps]
        summary[name] = max(values) if name.startswith("memory/") else median(values)
    return summary


def _questions(args: Namespace, examples: int) -> list[Row]:
    rows = Rows(args.data)[:300]
    worked = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows[:examples])
    return [{"prompt": [{"role": "user", "content": worked + row["question"]}]} for row in rows[3:]]


def against_trl(args: Namespace) -> None:
    for name, examples in (("2 x 8 x 64 tokens", 0), ("with three examples", 3)):
        own, other = _race(args, _questions(args, examples), [(ours, Workload()), (trl, Workload())])
        for phase in ("step", "rollout", "update"):
            show_speedup(f"{name}, {phase}", "TRL", own[f"time/{phase}"], other[f"time/{phase}"])
        _show_memory(name, own, other)
        _share("weight sync", name, own["time/sync"], own, "step")
        _share("the loop's own Python", name, own["time/rollout"] - own["time/engine"], own, "rollout")


def engines(args: Namespace) -> None:
    sides: list[Side] = [(ours, Workload(engine="transformers")), (ours, Workload())]
    plain, vllm = (measured["time/rollout"] for measured in _race(args, _questions(args, 3), sides))
    detail = f"{plain:.3g} s against {vllm:.3g} s"
    show("the transformers engine, three examples, rollout", "vLLM", f"{plain / vllm:.2f}x the time", detail)


def tiny_model(args: Namespace) -> None:
    """With a model this small, the time outside the engine shows."""
    workload = Workload(prompts=16, turn_tokens=3, turns=10, batched=True, engine="transformers", tells_score=True)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder), TINY_LLAMA)
        (own,) = _race(Namespace(**vars(args) | {"model": str(model)}), _counting(999), [(ours, workload)])
    name = "a tiny model, 16 x 8 x 10 turns of 3 tokens"
    _share("the loop's own Python", name, own["time/rollout"] - own["time/engine"], own, "rollout")
    _share("template work", name, own["time/template"], own, "rollout")


def _show_memory(name: str, own: Measured, other: Measured) -> None:
    # On a CPU only our side has vLLM's cache, so it is left out. On a GPU both sides have one.
    cache = 0 if torch.cuda.is_available() else KV_CACHE_GIB
    own_peaks = []
    other_peaks = []
    details = []
    for phase in ("rollout", "update"):
        own_peaks.append(own[f"memory/{phase}"] - cache)
        other_peaks.append(other[f"memory/{phase}"])
        details.append(f"{phase} {own_peaks[-1]:.1f} against {other_peaks[-1]:.1f} GiB")
    show(f"{name}, peak memory", "TRL", f"{max(own_peaks) / max(other_peaks):.0%}", "; ".join(details))


def _share(what: str, name: str, seconds: float, measured: Measured, phase: str) -> None:
    fraction = seconds / measured[f"time/{phase}"]
    show(f"{name}, {what}", f"our {phase}", f"{fraction:.1%}", f"{seconds:.2g} s")


def _counting(count: int) -> list[Row]:
    return [{"prompt": [{"role": "user", "content": f"Count up from {number}."}]} for number in range(count)]


def slow_envs(args: Namespace) -> None:
    free, batched = _race(args, _counting(999), [(ours, _SLOW_ENVS), (ours, replace(_SLOW_ENVS, batched=True))])
    show_speedup("64 x 4 turns, slow envs, rollout", "`--batched`", free["time/rollout"], batched["time/rollout"])


def partial_rollouts(args: Namespace) -> None:
    """Whole runs, so that each side trains every task that it starts, and pays for its start and its end."""
    workloads = {
        "16 replies of 16 tokens, one in ten of 160": Workload(prompts=16, samples=1, turn_tokens=16, long_tail=True),
        "64 x 4 turns, slow envs": _SLOW_ENVS,
    }
    for name, workload in workloads.items():
        rates = []
        details = []
        # The sides do not take turns here, since one's envs would do their waiting during the other's step.
        for max_staleness in (4, 0):
            side = (ours, replace(workload, max_staleness=max_staleness, steps=_STALENESS_STEPS))
            (steps,) = _take_turns(args, _counting(999), [side], _STALENESS_STEPS)
            total = {key: sum(step.get(key, 0) for step in steps) for key in steps[-1]}
            rates.append(total["tokens/sampled"] / total["time/step"])
            phases = ", ".join(f"{key} {total[f'time/{key}']:.0f} s" for key in ("engine", "engine_idle", "update"))
            details.append(f"{rates[-1]:.3g} tokens/s ({phases})")
        show(f"{name}, `--max-staleness 4`", "0", f"{rates[0] / rates[1]:.2f}x", " against ".join(details))


def growth(args: Namespace) -> None:
    base = Workload(prompts=1, samples=2, turn_tokens=3, turns=20)
    larger = {
        "10 times the episodes": replace(base, prompts=10),
        "10 times the turns": replace(base, turns=200),
    }
    for name, workload in larger.items():
        small, large = _race(args, _counting(99), [(ours, base), (ours, workload)])
        step = large["time/step"] / small["time/step"]
        rollout = large["time/rollout"] / small["time/rollout"]
        update = large["time/update"] / small["time/update"]
        memory = f"peak memory {large['memory/update']:.1f} against {small['memory/update']:.1f} GiB"
        detail = f"rollout {rollout:.1f}x, update {update:.1f}x; {memory}"
        show(f"{name}, step", "2 x 20 turns", f"{step:.1f}x the time", detail)
    # These are from the last race, the one with more turns.
    _share("template work", "20 turns", small["time/template"], small, "rollout")
    _share("template work", "200 turns", large["time/template"], large, "rollout")
