"""Our trainer or TRL's, in a process of its own that takes one step each time it is told to.

It answers with the measurements of that step.
"""

import json
import random
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, TrainerCallback

import train_grpo
from benchmarks.table import timed
from chat_template import ChatTemplate
from envs import Env, Limits, Message, Reply, Step
from envs.base import Row
from verbatim.data.files import Rows
from verbatim.data.tasks import batch_positions
from verbatim.hardware import host_peak_gib, keep_freed_memory
from verbatim.run.log import RunLog
from verbatim.sampling.engine import Engine
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.sampling.vllm_engine import VllmEngine
from verbatim.training.sharding import ModelConfig

Measured = dict[str, float]
KV_CACHE_GIB = 0.25


@dataclass
class Workload:
    prompts: int = 2
    samples: int = 8
    turn_tokens: int = 64
    turns: int = 1
    waits: bool = False  # one env step in ten takes 5 s, and the rest 0.1 s
    batched: bool = False
    long_tail: bool = False  # one reply in ten is ten times as long
    max_staleness: int = 0
    steps: int = 999
    engine: str = "vllm"
    tells_score: bool = False  # each observation differs, so none has been encoded before


def reward(text: str) -> float:
    """A reward that never ties, so that no trainer can skip a group."""
    return zlib.crc32(text.encode()) / 2**32 + random.random() / 1000


class BenchmarkEnv(Env):
    def __init__(self, waits: bool, usual_tokens: int | None = None, tells_score: bool = False) -> None:
        """With `usual_tokens`, nine replies in ten are held to that, and the tenth runs to --max-turn-tokens."""
        self.waits = waits
        self.usual_tokens = usual_tokens
        self.tells_score = tells_score
        self.turn = 0

    def reset(self, task: Row) -> list[Message]:
        self.prompt = task["prompt"]
        if random.Random(f"{self.prompt}").random() >= 0.1:
            self.limits = Limits(max_turn_tokens=self.usual_tokens)
        return self.prompt

    def step(self, reply: Reply) -> Step:
        self.turn += 1
        if not self.waits:
            score = reward(reply.text)
            return Step(score, observation=f"You got {score:.4f}. Go on." if self.tells_score else "Go on.")
        # By task and turn, so that both ways of running get the same waits. Only the rollout is timed: no reward.
        time.sleep(5 if random.Random(f"{self.prompt}{self.turn}").random() < 0.1 else 0.1)
        return Step(observation="Go on.")


class Meter:
    """Seconds spent in chosen functions, and peak memory, for each step."""

    def __init__(self, driver: Connection) -> None:
        self.driver = driver
        self.measured: Measured = defaultdict(float)

    def time(self, owner: Any, method: str, name: str, ends_phase: bool = False) -> None:
        original = getattr(owner, method)

        def metered(*args: Any, **kwargs: Any) -> Any:
            with timed(self.measured, name):
                result = original(*args, **kwargs)
            if ends_phase:
                self.measured[f"memory/{name}"] = take_peak_gib()
            return result

        setattr(owner, method, metered)

    def end_step(self, measured: Measured) -> None:
        self.driver.send({**self.measured, **measured, "memory/update": take_peak_gib()})
        self.measured.clear()
        self.driver.recv()


def take_peak_gib() -> float:
    """The most that was in use since the last call: on the GPU, or else resident on the host."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak / 2**30
    gib = host_peak_gib()
    Path("/proc/self/clear_refs").write_text("5")
    return gib


def ours(meter: Meter, args: Any, workload: Workload, data: str, out: str) -> None:
    # With no stop ids, every reply is as long as the limit.
    engine_class: Any = VllmEngine if workload.engine == "vllm" else TransformersEngine
    start = engine_class.__init__
    engine_class.__init__ = lambda engine, config, ranks: start(engine, replace(config, stop_ids=[]), ranks)
    RunLog.step = lambda log, step, metrics, *rest: meter.end_step(metrics)  # type: ignore[method-assign]
    meter.time(train_grpo, "roll_out", "rollout", ends_phase=True)
    meter.time(Engine, "step", "engine")
    for method in ("prompt", "appended", "parse"):
        meter.time(ChatTemplate, method, "template")
    train_grpo.main(_our_flags(args, workload, data, out))


def _our_flags(args: Any, workload: Workload, data: str, out: str) -> list[str]:
    env_kwargs: dict[str, Any] = {"waits": workload.waits, "tells_score": workload.tells_score}
    max_turn_tokens = workload.turn_tokens
    if workload.long_tail:
        env_kwargs["usual_tokens"] = workload.turn_tokens
        max_turn_tokens *= 10
    values = {
        "--model": args.model,
        "--dtype": args.dtype,
        "--engine": workload.engine,
        "--data": data,
        "--out": out,
        "--steps": workload.steps,
        "--env": f"{__file__}:BenchmarkEnv",
        "--env-kwargs": json.dumps(env_kwargs),
        "--prompts-per-step": workload.prompts,
        "--group-size": workload.samples,
        "--max-turns": workload.turns,
        "--max-turn-tokens": max_turn_tokens,
        "--max-staleness": workload.max_staleness,
        "--eval-every": 0,
        "--save-every": 0,
        "--advantage": "grpo" if workload.samples > 1 else "reinforce_pp",
        "--cpu-kv-cache-gib": KV_CACHE_GIB if workload.turns == 1 else 1,
    }
    flags = [f"{flag}={value}" for flag, value in values.items()]
    return [*flags, "--batched"] if workload.batched else flags


def _rows_in_our_order(data: str, workload: Workload, step_count: int) -> list[Row]:
    rows = Rows(data)
    ordered = []
    for step in range(1, step_count + 1):
        ordered += [rows[position] for position in batch_positions(len(rows), 0, step, workload.prompts)]
    return ordered


def _rows_per_micro_batch(model: str, workload: Workload, rows: list[Row]) -> int:
    """The most that fit our token budget. TRL needs a number that divides the step's episodes."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    longest_prompt = max(len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) for row in rows)
    most = ModelConfig.micro_batch_tokens // (longest_prompt + workload.turn_tokens)
    episodes = workload.prompts * workload.samples
    return max(count for count in range(1, most + 1) if episodes % count == 0)


def _trl_options(dtype: str, workload: Workload, micro_batch: int, out: str, on_gpu: bool) -> dict[str, Any]:
    least_length = "min_tokens" if on_gpu else "min_new_tokens"  # vLLM's name for it, or transformers'.
    options = {
        "output_dir": out,
        "report_to": [],
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not on_gpu,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "beta": 0.0,
        "shuffle_dataset": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.prompts * workload.samples // micro_batch,
        "num_generations": workload.samples,
        "max_completion_length": workload.turn_tokens,
        "generation_kwargs": {least_length: workload.turn_tokens},
    }
    if on_gpu:
        options |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.3}
    return options


def trl(meter: Meter, args: Any, workload: Workload, data: str, out: str) -> None:
    """Our precision, optimizer, allocator settings and token budget, and nothing computed twice to save memory."""
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    keep_freed_memory()
    on_gpu = torch.cuda.is_available()
    rows = _rows_in_our_order(data, workload, step_count=args.repeats + 2)
    micro_batch = _rows_per_micro_batch(args.model, workload, rows)
    options = _trl_options(args.dtype, workload, micro_batch, out, on_gpu)

    def rewards(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        meter.measured["tokens/sampled"] += sum(map(len, completion_ids))
        return [reward(str(completion)) for completion in completions]

    class Stepper(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self.start
            meter.end_step({"time/step": seconds, "time/update": seconds - meter.measured["time/rollout"]})

    meter.time(GRPOTrainer, "_generate_and_score_completions", "rollout", ends_phase=True)
    config = GRPOConfig(**options | args.trl_config)
    dataset = datasets.Dataset.from_list(rows)
    GRPOTrainer(args.model, rewards, config, dataset, callbacks=[Stepper()]).train()


def serve(trainer: Callable[..., None], driver: Connection, *settings: Any) -> None:
    sys.stdout = sys.stderr  # Only the table goes to stdout.
    driver.recv()
    trainer(Meter(driver), *settings)
