"""Whether a run fits its GPUs, and with which settings: for --plan, and for a real start."""

import argparse
import itertools
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from verbatim.console import say
from verbatim.hardware import compute_dtype
from verbatim.loading import in_start_folder
from verbatim.model_files import fetch_config, load_config
from verbatim.ranks import Ranks
from verbatim.run.limits import context_tokens
from verbatim.run.shared_flags import as_typed
from verbatim.training.memory import FAMILIES, GIB, Held, MemorySettings, Shape
from verbatim.training.sequence_parallel import check_size, sizes_that_work
from verbatim.user_error import UserError

_GPUS_PER_NODE = 8  # what --plan assumes
_ENGINE_WORK = 2 * GIB  # an allowance for vLLM's activations and CUDA graphs, which are part of its share
_MOST_ENGINE_SHARE = 0.85
_ENOUGH_EPISODES = 4  # A cache that holds this many of full length is not worth a slower setting.
_OTHER_MACHINES = [(1, 24), (1, 48), (1, 80), (2, 80), (4, 80), (8, 80), (8, 141), (16, 80), (32, 80), (64, 80)]


class _CannotCount(Exception):
    """The formulas do not hold for this run. The message says why."""


@dataclass
class Job:
    """What a run asks of its GPUs, whatever its settings."""

    held: list[Held]  # The policy comes first.
    context: int
    engine: str | None  # There is none in supervised training.
    reward_model: Shape | None = None
    hybrid_shard: bool = False

    @classmethod
    def from_flags(cls, args: argparse.Namespace, has_critic: bool) -> "Job":
        if args.dtype == "float32":
            raise _CannotCount("it computes in float32, without flash attention")
        folder = _config_folder(args.model)
        shape = _shape(folder)
        held = [Held.policy(shape, args.lora_rank)]
        if has_critic:
            held.append(Held(shape, frozen=0, trained=shape.weights))
        if getattr(args, "kl_coef", 0) and not args.lora_rank:
            held.append(Held(shape, frozen=shape.weights, trained=0))
        if getattr(args, "teacher", None) or getattr(args, "teacher_hint", None):
            teacher = _shape(_config_folder(args.teacher or args.model))
            held.append(Held(teacher, frozen=teacher.weights, trained=0))
        job = cls(held, context_tokens(args, folder), None, hybrid_shard=args.hybrid_shard)
        if "engine" in args:
            job.engine = "transformers" if args.engine == "transformers" else "vllm"
        if job.engine and args.reward_model and not args.reward_model_url:
            job.reward_model = _shape(_config_folder(args.reward_model))
        return job


def _config_folder(name: str) -> Path:
    with in_start_folder():
        return fetch_config(name).absolute()


def _shape(folder: Path) -> Shape:
    family = load_config(folder).model_type
    if family not in FAMILIES:
        raise _CannotCount(f"it has a model of the family {family}")
    return Shape(folder)


@dataclass
class Plan:
    """A job with its settings on some GPUs. Sizes are in bytes, on each GPU."""

    job: Job
    settings: MemorySettings
    gpus: int
    per_node: int
    capacity: float

    @property
    def usable(self) -> float:
        """CUDA, NCCL and the allocator's fragments take the rest: 2 GiB of a small card, and 4 of a large one."""
        return self.capacity - (2 * GIB if self.capacity < 40 * GIB else 4 * GIB)

    @property
    def phases(self) -> dict[str, float]:
        job = self.job
        working = max(held.working_bytes(self.settings, self._shards, job.context) for held in job.held)
        phases = {"update": self._resting + working}
        if job.engine:
            phases["rollout"] = self._beside_engine + self._engine_share
            # The cache wakes after the sync, in which one weight at a time is gathered, cast and handed over.
            phases["sync"] = self._waiting + self._engine_weights + 8 * job.held[0].shape.largest_weight
        return phases

    @property
    def cached_episodes(self) -> float:
        """How many episodes of full length the cache of one engine holds."""
        cache = self._engine_share - self._engine_weights - _ENGINE_WORK
        return max(0, cache / self._episode_bytes)

    @property
    def shortfall(self) -> float:
        """How much more a GPU would need. vLLM does not start unless its cache holds one episode."""
        lacking = max(self.phases.values()) - self.usable
        if self.job.engine:
            for_one_episode = self._engine_weights + _ENGINE_WORK + self._episode_bytes
            lacking = max(lacking, for_one_episode - self._engine_share)
        return max(0, lacking)

    @property
    def cost(self) -> float:
        """A rank for settings, by how much they slow a step. It comes from reasoning, and not from timings."""
        settings = self.settings
        cost = 4096 / settings.micro_batch_tokens
        cost += 3 * settings.activation_checkpointing + 4 * settings.offload_optimizer + 3 * settings.offload
        cost += 2 * math.log2(settings.sequence_parallel) + 2 * math.log2(settings.tensor_parallel)
        if self.job.engine:
            cost += 8 * max(0, 1 - self.cached_episodes / _ENOUGH_EPISODES)
        return cost

    def with_largest_engine(self) -> "Plan":
        share = math.floor(100 * (self.usable - self._beside_engine) / self.capacity) / 100
        share = min(max(share, 0.01), _MOST_ENGINE_SHARE)
        return replace(self, settings=replace(self.settings, gpu_memory_fraction=share))

    @property
    def _shards(self) -> int:
        return self.per_node if self.job.hybrid_shard else self.gpus

    @property
    def _resting(self) -> float:
        return sum(held.resting_bytes(self.settings, self._shards) for held in self.job.held)

    @property
    def _waiting(self) -> float:
        return 0 if self.settings.offload else self._resting

    @property
    def _beside_engine(self) -> float:
        scorer = self.job.reward_model
        scoring = 2 * scorer.weights + self.job.context * scorer.layer_bytes(1, is_frozen=True) / 2 if scorer else 0
        return self._waiting + scoring

    @property
    def _engine_share(self) -> float:
        return self.settings.gpu_memory_fraction * self.capacity

    @property
    def _engine_weights(self) -> float:
        return 2 * self.job.held[0].shape.weights / self.settings.tensor_parallel

    @property
    def _episode_bytes(self) -> float:
        shape = self.job.held[0].shape
        return self.job.context * shape.cache_bytes / min(self.settings.tensor_parallel, shape.key_heads)


def choose(job: Job, given: dict[str, Any], gpus: int, per_node: int, capacity: float) -> Plan:
    """The cheapest plan that fits, or else the closest, among those that obey the settings which are `given`."""
    configs = [held.shape.config for held in job.held]
    sizes = sorted(set.intersection(*(set(sizes_that_work(config, per_node)) for config in configs)))
    options: dict[str, list[Any]] = {
        "micro_batch_tokens": [8192, 4096, 2048, 1024],
        "activation_checkpointing": [False, True],
        "sequence_parallel": sizes,
        "offload_optimizer": [False, True],
        "offload": [False, True] if job.engine else [False],
        "tensor_parallel": sizes if job.engine == "vllm" else [1],
    }
    options = {name: values for name, values in options.items() if name not in given}
    plans = []
    for values in itertools.product(*options.values()):
        plan = Plan(job, MemorySettings(**given, **dict(zip(options, values, strict=True))), gpus, per_node, capacity)
        plans.append(plan if "gpu_memory_fraction" in given else plan.with_largest_engine())
    return min(plans, key=lambda plan: (plan.shortfall, plan.cost))


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The memory settings that the user has given, or set in a program."""
    own = {name: value for name, value in vars(args).items() if name in MemorySettings.__annotations__}
    return {name: value for name, value in own.items() if name in args.given or value != args.defaults[name]}


def _as_flags(plan: Plan) -> str:
    settings = asdict(plan.settings)
    if not plan.job.engine:
        del settings["tensor_parallel"], settings["gpu_memory_fraction"]
    return " ".join(as_typed(name, value) for name, value in settings.items() if value is not False)


def print_plan(args: argparse.Namespace, has_critic: bool = False) -> int:
    """What --plan does. Returns the exit status."""
    gpus, gib = args.plan
    try:
        job = Job.from_flags(args, has_critic)
    except _CannotCount as reason:
        say(f"The plan cannot count this run, since {reason}. A real start would take the flags as they are.")
        return 0
    for held in job.held:
        check_size(args.sequence_parallel, held.shape.config, gpus)
    given = given_settings(args)
    if gpus % given.get("tensor_parallel", 1):
        raise UserError(f"--tensor-parallel {args.tensor_parallel} must divide the number of GPUs, {gpus}.")

    def on(count: int, size: float, settings: dict[str, Any]) -> Plan:
        per_node = count if count <= _GPUS_PER_NODE else math.gcd(count, _GPUS_PER_NODE)
        return choose(job, settings, count, per_node, size * GIB)

    plan = on(gpus, gib, given)
    say(f"{args.model} at {job.context:,} tokens on {gpus}x{gib:g}. Of each GPU, {plan.usable / GIB:g} GiB are usable.")
    for phase, size in plan.phases.items():
        say(f"  {phase:8}{size / GIB:6.1f} GiB")
    say(f"Settings: {_as_flags(plan)}")
    if job.engine:
        say(f"Each engine's cache holds {math.floor(plan.cached_episodes):,} full-length episodes.")
    if not plan.shortfall:
        say("It fits.")
        return 0

    say(f"It does not fit: each GPU lacks {plan.shortfall / GIB:.1f} GiB.")
    ways = []
    if not (freely := on(gpus, gib, {})).shortfall:
        ways.append(f"with {_as_flags(freely)}")
    for context in (job.context // 2**power for power in range(1, 8)):
        if not choose(replace(job, context=context), given, gpus, plan.per_node, plan.capacity).shortfall:
            ways.append(f"with --max-context-tokens {context}")
            break
    with_lora = replace(job, held=[Held.policy(job.held[0].shape, lora_rank=16), *job.held[1:]])
    if not args.lora_rank and not choose(with_lora, given, gpus, plan.per_node, plan.capacity).shortfall:
        ways.append("with --lora-rank 16")
    ways += [f"on {count}x{size}" for count, size in _OTHER_MACHINES if not on(count, size, {}).shortfall][:1]
    say(f"It would fit {', or '.join(ways)}." if ways else "It would not fit on 64x80 either.")
    return 1


def settle_memory_flags(args: argparse.Namespace, ranks: Ranks, has_critic: bool = False) -> None:
    """On GPUs, set the memory flags that the user left open. Every rank must call this."""
    if ranks.device.type != "cuda":
        return
    capacity = min(ranks.gather(torch.cuda.mem_get_info()[1]))

    def settle() -> dict[str, Any]:
        try:
            if compute_dtype(args.dtype) != torch.bfloat16:
                raise _CannotCount("it does not compute in bfloat16")
            plan = choose(Job.from_flags(args, has_critic), given_settings(args), ranks.count, ranks.per_node, capacity)
        except _CannotCount as reason:
            say(f"note: the memory plan cannot count this run, since {reason}. The flags stay as they are.")
            return {}
        say(f"memory: {_as_flags(plan)}, for an update of {plan.phases['update'] / GIB:.1f} GiB")
        if plan.shortfall:
            say(f"warning: by the plan, each GPU lacks {plan.shortfall / GIB:.1f} GiB. --plan says what would fit.")
        return {name: value for name, value in asdict(plan.settings).items() if name in args}

    vars(args).update(ranks.on_main(settle))
