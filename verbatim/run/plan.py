"""Whether a run fits its GPUs, and with which settings: for --plan, and for a real start."""

import argparse
import itertools
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from verbatim.console import say
from verbatim.hardware import compute_dtype, host_room
from verbatim.loading import in_start_folder
from verbatim.model_files import check_config_unquantized, fetch_config, load_config, read_json
from verbatim.ranks import Ranks, check_engine_size
from verbatim.run.limits import context_tokens
from verbatim.run.shared_flags import as_typed
from verbatim.run.startup import choose_engine
from verbatim.sampling.transformers_engine import BATCH_SHARE
from verbatim.sampling.vllm_start import RECURRENT_SEQUENCES, tensor_parallel_sizes
from verbatim.training.memory import FAMILIES, GIB, Held, MemorySettings, Shape
from verbatim.training.sequence_parallel import check_size, sizes_that_work
from verbatim.training.teacher import check_teachers_context
from verbatim.user_error import UserError

_GPUS_PER_NODE = 8  # what --plan assumes
_ENGINE_WORK = 2 * GIB  # an allowance for vLLM's activations and CUDA graphs, which are part of its share
_GRAPHS = 1 * GIB  # vLLM's CUDA graphs stay on the GPU while it sleeps.
_OWN_CONTEXT = 1 * GIB  # This much of what is in use at the start may be this process's own.
_HOST_PER_RANK = 4 * GIB  # an allowance for the libraries, the envs and a step's episodes
_EXPORT_FILE = 4 * GIB  # Rank 0 collects one file of the export at a time on the host.
_PREFILL_TOKENS = 8192  # A layer with a sliding window holds a chunk of a prefill beside that window.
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
    sequences: int = RECURRENT_SEQUENCES  # vLLM's max_num_seqs for a recurrent model

    @classmethod
    def from_flags(
        cls, args: argparse.Namespace, engine: str | None, gpus: int, dtype: torch.dtype, has_critic: bool = False
    ) -> "Job":
        """It refuses what a start would refuse of the models' configs, also for a model that it cannot count."""
        flags = vars(args)
        folder = _config_folder(args.model)
        context = context_tokens(args, folder)
        teacher = None
        if flags.get("teacher") or flags.get("teacher_hint"):
            teacher = _config_folder(args.teacher or args.model)
            check_teachers_context(args.teacher, teacher, context)
        for trainers_own in filter(None, [folder, teacher]):
            check_size(args.sequence_parallel, load_config(trainers_own), gpus)
        if engine == "vllm":
            _check_vllm_can_split(args.tensor_parallel, folder, gpus)

        shape = _shape(folder, dtype)
        job = cls([Held.policy(shape, args.lora_rank)], context, engine, hybrid_shard=args.hybrid_shard)
        if has_critic:
            job.held.append(Held(shape, frozen=0, trained=shape.weights))
        if flags.get("kl_coef") and not args.lora_rank:
            job.held.append(Held(shape, frozen=shape.weights, trained=0))
        if teacher:
            teachers_shape = _shape(teacher, dtype)
            job.held.append(Held(teachers_shape, frozen=teachers_shape.weights, trained=0))
        if engine:
            job.sequences = args.engine_kwargs.get("max_num_seqs") or RECURRENT_SEQUENCES
        if engine and args.reward_model and not args.reward_model_url:
            job.reward_model = _shape(_config_folder(args.reward_model), dtype)
        return job

    @property
    def shape(self) -> Shape:
        return self.held[0].shape


def _config_folder(name: str) -> Path:
    with in_start_folder():
        folder = fetch_config(name).absolute()
    if (folder / "config.json").exists():
        check_config_unquantized(name, read_json(folder / "config.json"))
    return folder


def _shape(folder: Path, dtype: torch.dtype) -> Shape:
    family = load_config(folder).model_type
    if family not in FAMILIES:
        raise _CannotCount(f"it has a model of the family {family}")
    return Shape(folder, dtype)


def _check_vllm_can_split(size: int, folder: Path, gpus: int) -> None:
    sizes = tensor_parallel_sizes(load_config(folder), gpus)
    if size not in sizes:
        raise UserError(
            f"vLLM cannot split the model's heads over --tensor-parallel {size} ranks. "
            f"These sizes work: {', '.join(map(str, sizes))}."
        )


def _checked_engine(args: argparse.Namespace, rank_count: int, assumes_vllm: bool = False) -> str | None:
    """The engine that the flags mean, or None in supervised training. This needs no file of the model."""
    if "engine" not in args:
        return None
    check_engine_size(args.tensor_parallel, rank_count)
    engine = choose_engine(args.engine, args.tensor_parallel, args.engine_kwargs, assumes_vllm)
    lacks_bfloat16 = torch.cuda.is_available() and compute_dtype("auto") != torch.bfloat16
    if engine == "vllm" and args.dtype == "bfloat16" and lacks_bfloat16:
        raise UserError(
            "vLLM refuses bfloat16 on this machine's GPU, which has no instructions for it. Leave out --dtype."
        )
    return engine


@dataclass(frozen=True)
class Machine:
    """The GPUs that a job gets. Sizes are in bytes."""

    gpus: int
    per_node: int
    capacity: float  # of each GPU
    taken: float = 0  # of that, by other programs
    host_room: float = math.inf  # on each node

    @classmethod
    def of(cls, gpus: int, gib: float) -> "Machine":
        per_node = gpus if gpus <= _GPUS_PER_NODE else math.gcd(gpus, _GPUS_PER_NODE)
        return cls(gpus, per_node, gib * GIB)

    @property
    def usable(self) -> float:
        """CUDA, NCCL and the allocator's fragments take 2 GiB of a small card, and 4 of a large one."""
        return self.capacity - self.taken - (2 * GIB if self.capacity < 40 * GIB else 4 * GIB)


@dataclass
class Plan:
    """A job with its settings on a machine. Sizes are in bytes, on each GPU unless they name the host."""

    job: Job
    settings: MemorySettings
    machine: Machine

    @property
    def phases(self) -> dict[str, float]:
        job = self.job
        largest = job.shape.largest_weight
        graphs = _GRAPHS if job.engine == "vllm" else 0
        phases = {"update": graphs + self.update_bytes}
        if job.engine:
            phases["rollout"] = self._beside_engine + self._engine_share
            # The cache wakes after the sync, in which one weight at a time is gathered, cast and handed over.
            phases["sync"] = graphs + self._waiting + self._engine_weights + 4 * job.shape.width * largest
        # The engine is awake during a save, whose copies go straight to the host. It sleeps during the export.
        phases["save"] = self._waiting + self._engine_share if job.engine else self._resting
        phases["export"] = graphs + self.export_bytes
        return phases

    @property
    def update_bytes(self) -> float:
        """The trainer's own peak."""
        working = [held.working_bytes(self.settings, self._shards, self.job.context) for held in self.job.held]
        return self._resting + max(working)

    @property
    def export_bytes(self) -> float:
        """The trainer holds one whole weight in fp32. Gathering it from several ranks may take a second copy."""
        copies = 1 if self._shards == 1 else 2
        return self._resting + copies * 4 * self.job.shape.largest_weight

    @property
    def saved_bytes(self) -> float:
        """A rank's part of a checkpoint: the trained weights in fp32, and AdamW's two moments."""
        return 12 * sum(held.trained for held in self.job.held) / self.machine.gpus

    @property
    def host_bytes(self) -> float:
        """What a node's host needs. With room for its ranks' `saved_bytes` too, training goes on during a save."""
        job = self.job
        of_rank: float = _HOST_PER_RANK
        if self.settings.offload:
            of_rank += self._resting
        if self.settings.offload_optimizer:
            of_rank += 8 * sum(held.trained for held in job.held) / self._shards
        if job.reward_model:
            of_rank += job.reward_model.width * job.reward_model.weights
        export = min(_EXPORT_FILE, 4 * job.shape.weights) + 4 * job.shape.largest_weight
        return self.machine.per_node * of_rank + export

    @property
    def cached_episodes(self) -> float:
        """How many episodes of full length the cache of one engine holds."""
        cache = self._engine_share - self._engine_weights - _ENGINE_WORK
        return max(0, cache / self._episode_bytes)

    @property
    def shortfall(self) -> float:
        """How much more a GPU would need."""
        lacking = max(self.phases.values()) - self.machine.usable
        if self.job.engine:
            least_share = self._engine_weights + _ENGINE_WORK + self._least_cache
            lacking = max(lacking, least_share - self._engine_share)
        return max(0, lacking)

    @property
    def host_shortfall(self) -> float:
        return max(0, self.host_bytes - self.machine.host_room)

    @property
    def fits(self) -> bool:
        return not (self.shortfall or self.host_shortfall)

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
        share = math.floor(100 * (self.machine.usable - self._beside_engine) / self.machine.capacity) / 100
        share = min(max(share, 0.01), _MOST_ENGINE_SHARE)
        return replace(self, settings=replace(self.settings, gpu_memory_fraction=share))

    @property
    def _shards(self) -> int:
        return self.machine.per_node if self.job.hybrid_shard else self.machine.gpus

    @property
    def _resting(self) -> float:
        return sum(held.resting_bytes(self.settings, self._shards) for held in self.job.held)

    @property
    def _waiting(self) -> float:
        return 0 if self.settings.offload else self._resting

    @property
    def _beside_engine(self) -> float:
        scorer = self.job.reward_model
        if not scorer:
            return self._waiting
        activations = self.job.context * max(scorer.layer_bytes(1, is_frozen=True)) / 2
        return self._waiting + scorer.width * scorer.weights + activations

    @property
    def _engine_share(self) -> float:
        return self.settings.gpu_memory_fraction * self.machine.capacity

    @property
    def _engine_weights(self) -> float:
        shape = self.job.shape
        return shape.width * (shape.weights + shape.tower_weights) / self.settings.tensor_parallel

    @property
    def _episode_bytes(self) -> float:
        shape = self.job.shape
        context = self.job.context
        states = shape.recurrent_layers * shape.state_bytes
        if self.job.engine == "transformers":
            return (shape.cache_bytes(context, in_window=context) + states) / BATCH_SHARE
        window = getattr(shape.config, "sliding_window", None) or context
        cache = shape.cache_bytes(context, in_window=window + _PREFILL_TOKENS)
        return cache / min(self.settings.tensor_parallel, shape.key_heads) + states / self.settings.tensor_parallel

    @property
    def _least_cache(self) -> float:
        """vLLM does not start unless its cache holds one episode, and a block of recurrent state for each sequence."""
        if self.job.engine != "vllm":
            return self._episode_bytes
        shape = self.job.shape
        block = shape.state_bytes * shape.layer_types.count("full_attention") / self.settings.tensor_parallel
        return max(self._episode_bytes, self.job.sequences * block)


def choose(job: Job, given: dict[str, Any], machine: Machine) -> Plan:
    """The cheapest plan that fits, or else the closest, among those that obey the settings which are `given`."""
    slices = set.intersection(*(set(sizes_that_work(held.shape.config, machine.per_node)) for held in job.held))
    options: dict[str, list[Any]] = {
        "micro_batch_tokens": [8192, 4096, 2048, 1024],
        "activation_checkpointing": [False, True],
        "sequence_parallel": [1] if job.shape.tower_weights else sorted(slices),  # It would be refused for an image.
        "offload_optimizer": [False, True],
        "offload": [False, True] if job.engine else [False],
        "tensor_parallel": tensor_parallel_sizes(job.shape.config, machine.per_node) if job.engine == "vllm" else [1],
    }
    options = {name: values for name, values in options.items() if name not in given}
    plans = []
    for values in itertools.product(*options.values()):
        plan = Plan(job, MemorySettings(**given, **dict(zip(options, values, strict=True))), machine)
        plans.append(plan if "gpu_memory_fraction" in given else plan.with_largest_engine())
    return min(plans, key=lambda plan: (plan.shortfall + plan.host_shortfall, plan.cost))


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The memory settings that the user has given, or set in a program."""
    own = {name: value for name, value in vars(args).items() if name in MemorySettings.__annotations__}
    return {name: value for name, value in own.items() if name in args.given or value != args.defaults[name]}


def _as_flags(plan: Plan) -> str:
    settings = asdict(plan.settings)
    if not plan.job.engine:
        del settings["tensor_parallel"], settings["gpu_memory_fraction"]
    return " ".join(as_typed(name, value) for name, value in settings.items() if value is not False)


def _what_lacks(plan: Plan) -> str:
    lacks = {"each GPU": plan.shortfall, "the host": plan.host_shortfall}
    return ", and ".join(f"{place} lacks {size / GIB:.1f} GiB" for place, size in lacks.items() if size)


# ---- --plan ----


def plan_of(args: argparse.Namespace, has_critic: bool = False) -> Plan:
    """The plan for the GPUs that --plan names."""
    machine = _as_found_here(Machine.of(*args.plan))
    dtype = torch.bfloat16 if args.dtype == "auto" and not torch.cuda.is_available() else compute_dtype(args.dtype)
    engine = _checked_engine(args, machine.gpus, assumes_vllm=not torch.cuda.is_available())
    return choose(Job.from_flags(args, engine, machine.gpus, dtype, has_critic), given_settings(args), machine)


def _as_found_here(named: Machine) -> Machine:
    """If this machine has such GPUs, their real size and their host count. A card that is sold as 16 GB may have 15."""
    if not torch.cuda.is_available() or torch.cuda.device_count() < named.per_node:
        return named
    capacity = torch.cuda.mem_get_info()[1]
    if not math.isclose(capacity, named.capacity, rel_tol=0.1):
        return named
    return replace(named, capacity=capacity, host_room=host_room())


def print_plan(args: argparse.Namespace, has_critic: bool = False) -> int:
    """What --plan does. The exit status is 0 if the run fits, 1 if it does not, and 2 if it cannot be counted."""
    try:
        plan = plan_of(args, has_critic)
    except _CannotCount as reason:
        say(f"The plan cannot count this run, since {reason}. A real start would take the flags as they are.")
        return 2
    job = plan.job
    gpus, gib = args.plan
    usable = plan.machine.usable / GIB
    say(f"{args.model} at {job.context:,} tokens on {gpus}x{gib:g}. Of each GPU, {usable:.1f} GiB are usable.")
    say(_precision_of(job, args.dtype))
    for phase, size in plan.phases.items():
        say(f"  {phase:8}{size / GIB:6.1f} GiB")
    say(f"Settings: {_as_flags(plan)}")
    if job.engine:
        say(f"Each engine's cache holds {math.floor(plan.cached_episodes):,} full-length episodes.")
    say(
        f"Each host needs {plan.host_bytes / GIB:.1f} GiB, and {plan.machine.per_node * plan.saved_bytes / GIB:.1f} "
        f"more for training to go on during a save. This one has {host_room() / GIB:.1f} free."
    )
    if plan.fits:
        say("It fits.")
        return 0
    say(f"It does not fit: {_what_lacks(plan)}.")
    ways = _ways_to_fit(plan, given_settings(args))
    say(f"It would fit {', or '.join(ways)}." if ways else "It would not fit on 64x80 either.")
    return 1


def _precision_of(job: Job, flag: str) -> str:
    counted = f"It is counted in {'float32' if job.shape.width == 4 else 'bfloat16'}"
    if flag != "auto":
        return f"{counted}."
    if torch.cuda.is_available():
        return f"{counted}, in which this machine's GPU would run it."
    return f"{counted}. For a GPU that lacks that precision, such as a T4 or a V100, add --dtype float32."


def _ways_to_fit(plan: Plan, given: dict[str, Any]) -> list[str]:
    job = plan.job
    machine = plan.machine
    ways = []
    if (freely := choose(job, {}, machine)).fits:
        ways.append(f"with {_as_flags(freely)}")
    for context in (job.context // 2**power for power in range(1, 8)):
        if choose(replace(job, context=context), given, machine).fits:
            ways.append(f"with --max-context-tokens {context}")
            break
    with_lora = replace(job, held=[Held.policy(job.shape, lora_rank=16), *job.held[1:]])
    if not job.held[0].frozen and choose(with_lora, given, machine).fits:
        ways.append("with --lora-rank 16")
    for count, size in _OTHER_MACHINES:
        if choose(job, {}, Machine.of(count, size)).fits:
            return [*ways, f"on {count}x{size}"]
    return ways


# ---- A real start ----


def settle_memory_flags(args: argparse.Namespace, ranks: Ranks, has_critic: bool = False) -> None:
    """Refuse what cannot start, and on GPUs set the memory flags that the user left open. Every rank must call this.

    It comes before the download of any weights.
    """
    engine = _checked_engine(args, ranks.count)
    if ranks.device.type != "cuda":
        return
    torch.cuda.empty_cache()  # An earlier run of this program may have left some memory with torch.
    cards = ranks.gather(torch.cuda.mem_get_info())  # Each has its free bytes and its total.
    taken = max(0, max(total - free for free, total in cards) - _OWN_CONTEXT)
    capacity = min(total for _, total in cards)
    machine = Machine(ranks.count, ranks.per_node, capacity, taken, min(ranks.gather(host_room())))

    def settle() -> dict[str, Any]:
        try:
            job = Job.from_flags(args, engine, ranks.count, compute_dtype(args.dtype), has_critic)
        except _CannotCount as reason:
            say(f"note: the memory plan cannot count this run, since {reason}. The flags stay as they are.")
            return {}
        plan = choose(job, given_settings(args), machine)
        if taken:
            say(f"note: {taken / GIB:.1f} GiB of a GPU are in use already, so the plan goes by the rest.")
        say(f"memory: {_as_flags(plan)}, for an update of {plan.phases['update'] / GIB:.1f} GiB")
        if not plan.fits:
            say(f"warning: by the plan, {_what_lacks(plan)}. --plan says what would fit.")
        return {name: value for name, value in asdict(plan.settings).items() if name in args}

    vars(args).update(ranks.on_main(settle))
