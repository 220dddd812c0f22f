"""Count what the real trainer holds in an update, a save and an export, on fake tensors, and compare that with --plan.

    python scripts/count_memory.py             # all rows
    python scripts/count_memory.py --rows 1 2

It needs no GPU and downloads nothing. It plays one rank, and counts the bytes of all live tensors after each
operation. CUDA's own memory, a kernel's work space and the allocator's fragments are not in that count.
"""

import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

import train_grpo
from episode import Turn
from update import make_optimizer
from verbatim import fp32_head
from verbatim.model_files import load_config, quiet_libraries
from verbatim.ranks import Ranks
from verbatim.run import export, plan, shards, shared_flags
from verbatim.training import heads, optimizer, policy, tree_attention, tree_recurrence
from verbatim.training.memory import GIB
from verbatim.training.prefix_tree import most_nodes
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import run_script

_DENSE_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings")
_DENSE = {
    "1.7B": (28, 2048, 6144, 16, True),
    "4B": (36, 2560, 9728, 32, True),
    "8B": (36, 4096, 12288, 32, False),
    "32B": (64, 5120, 25600, 64, False),
}
_QWEN3 = dict(head_dim=128, vocab_size=151936)
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_DENSE_SIZES, sizes, strict=True), model_type="qwen3", num_key_value_heads=8, **_QWEN3)
    for name, sizes in _DENSE.items()
}
SHAPES["30B-A3B"] = dict(
    model_type="qwen3_moe",
    num_hidden_layers=48,
    hidden_size=2048,
    num_attention_heads=32,
    num_key_value_heads=4,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    **_QWEN3,
)
SHAPES["Gemma 3 4B"] = dict(
    model_type="gemma3_text",
    num_hidden_layers=34,
    hidden_size=2560,
    intermediate_size=10240,
    sliding_window=1024,
)
SHAPES["Qwen3.5 4B"] = dict(
    model_type="qwen3_5_text",
    num_hidden_layers=32,
    hidden_size=2560,
    intermediate_size=9216,
    tie_word_embeddings=True,
)
# Each has a model, which is Qwen3 unless it is named, and the flags of a run. The first six are in docs/scaling.md.
ROWS = [
    ("1.7B", "--plan 1x80 --max-context-tokens 32768"),
    ("4B", "--plan 1x24 --max-context-tokens 4096 --lora-rank 32"),
    ("8B", "--plan 1x80 --max-context-tokens 32768 --lora-rank 32"),
    ("8B", "--plan 8x80 --max-context-tokens 131072"),
    ("30B-A3B", "--plan 8x80 --max-context-tokens 32768"),
    ("32B", "--plan 8x80 --max-context-tokens 16384"),
    ("Gemma 3 4B", "--plan 2x80 --max-context-tokens 8192"),
    ("Qwen3.5 4B", "--plan 2x80 --max-context-tokens 2048 --micro-batch-tokens 2048"),
    ("1.7B", "--plan 1x80 --max-context-tokens 1024 --dtype float32"),
]
_BRANCHES = 8
_TOLERANCE = 0.1


class _Counter(TorchDispatchMode):
    """Runs what is in floating point on fake tensors, and counts their storage. Ids and indices stay real."""

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes: dict[int, int] = {}  # By storage.
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then calls this again with its local tensors.
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        fakes = [tensor for tensor in inputs if isinstance(tensor, FakeTensor)]
        if torch._guards.active_fake_mode() or any(tensor.fake_mode is not self._fake_mode for tensor in fakes):
            return operation(*args, **kwargs)  # DTensor works out shapes with fake tensors of its own.
        if fakes and operation is torch.ops.aten._local_scalar_dense.default:
            return 1.0
        usual_dtype = torch.int64 if "arange" in str(operation) else torch.float32
        dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else usual_dtype)
        if not fakes and not dtype.is_floating_point:
            return operation(*args, **kwargs)
        with self._fake_mode:
            result = operation(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.device.type != "meta":
                self.note(leaf.untyped_storage())
        return result

    def note(self, storage: Any) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage))
        size = 0 if storage in self._on_host else storage.nbytes()
        self.live += size - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = size
        self.peak = max(self.peak, self.live)

    def on_host(self, moment: Any) -> Any:
        storage = moment._local_tensor.untyped_storage()
        self._on_host.add(storage)
        self.note(storage)
        return moment

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class _OneOfMany(Ranks):
    """Rank 0, whose collectives move nothing."""

    def __init__(self, count: int) -> None:
        import torch.distributed._tools.fake_collectives  # This teaches fake tensors the collectives.
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
        self.rank = 0
        self.is_main = False  # Rank 0's copies for the export would be counted, though they are on the host.
        self.count = self.per_node = count
        self.device = torch.device("cpu")

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        return [value] * self.count

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def _uncounted(function: Any) -> Any:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with _disable_current_modes():
            return function(*arguments, **keywords)

    return call


@contextmanager
def _as_on_a_gpu(counter: _Counter, config: ModelConfig) -> Iterator[None]:
    """Take the GPU's branches, and leave out what needs real numbers: the weights, and the start-up probe."""
    resize = torch.UntypedStorage.resize_

    def noted_resize(storage: Any, size: int) -> None:
        resize(storage, size)  # This is how FSDP frees and gathers a weight.
        counter.note(storage)

    def allocate(model: Any, folder: Path, device: torch.device) -> None:
        made: dict[Any, Any] = {}  # Tied weights stay tied.
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in made:
                    made[weight] = torch.nn.Parameter(torch.empty_like(weight, device=device))
                setattr(module, name, made[weight])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))

    def find_no_obstacle(root: Any, *_: Any) -> None:
        tree_recurrence.install(root.model)

    softmax_block = 512 * 4 * load_config(config.folder).vocab_size
    with (
        # peft moves weights in a way that fake tensors do not allow. They are all on the meta device until then.
        mock.patch.object(policy, "_empty_language_model", _uncounted(policy._empty_language_model)),
        mock.patch.object(fp32_head, "_multiplies_into_fp32", lambda _: True),
        mock.patch.object(policy, "Lora", _uncounted(policy.Lora)),
        mock.patch.object(torch.UntypedStorage, "resize_", noted_resize),
        mock.patch.object(policy, "load_shards", allocate),
        mock.patch.object(policy, "find_obstacle", find_no_obstacle),
        mock.patch.object(optimizer, "on_host", counter.on_host),
        mock.patch.object(tree_attention, "_has_flash_kernel", lambda *_: config.dtype == torch.bfloat16),
        mock.patch.object(heads, "CPU_BLOCK_BYTES", softmax_block),
    ):
        yield


def fullest_turns(micro_batch_tokens: int, context: int, micro_batches: int) -> list[tuple[int, Turn]]:
    """Trees that each fill a micro-batch: a path of full length, and branches that leave it near its end."""
    nodes = most_nodes(micro_batch_tokens, context)
    branch = min((nodes - context) // (_BRANCHES - 1), context - 1)
    turns = []
    for tree in range(micro_batches):
        trunk = [tree] * (context - branch)
        turns.append(Turn.of([tree], [*trunk[1:], *[100] * branch]))
        turns += [Turn.of(trunk, [101 + number] * branch) for number in range(_BRANCHES - 1) if branch]
    starts = [0]
    for turn in turns:
        starts.append(starts[-1] + turn.sampled_count)
    return list(zip(starts, turns, strict=False))


def count(folder: Path, planned: plan.Plan, args: Any) -> dict[str, int]:
    """The most bytes on the device in an update of two micro-batches and in the export, and a save's on the host."""
    settings = asdict(planned.settings)
    del settings["tensor_parallel"], settings["gpu_memory_fraction"]
    dtype = torch.float32 if planned.job.shape.width == 4 else torch.bfloat16
    config = ModelConfig(folder, dtype, make_optimizer=make_optimizer, fp32_head=dtype != torch.float32, **settings)
    gpus = planned.machine.gpus
    turns = fullest_turns(config.micro_batch_tokens, planned.job.context, 2 * gpus // config.sequence_parallel)
    ranks = _OneOfMany(gpus)
    mesh = ranks.mesh()
    counter = _Counter()
    try:
        with _as_on_a_gpu(counter, config), mock.patch.object(ranks, "mesh", lambda _: mesh), counter:
            trainer = policy.Policy(config, ranks, lora_rank=args.lora_rank)
            trainer.score(turns, sum(turn.sampled_count for _, turn in turns), lambda logprobs, *_: logprobs.sum())
            trainer.step(lr=1e-6)
            counts = {"update": counter.peak}

            counter.peak = resting = counter.live
            alone: Any = SimpleNamespace(rank=0, gather=lambda own: [own])  # No other rank has the same shards.
            shards.copied_to_host(shards.own_shards(trainer.state(), alone))
            counts["save"] = counter.peak - resting  # All that it makes is counted as the host's.

            counter.peak = counter.live
            deque(export.gathered_weights(trainer, "float32"), maxlen=0)
            counts["export"] = counter.peak
    finally:
        dist.destroy_process_group()
    return counts


def save_config(folder: Path, name: str, layers: int | None = None) -> Path:
    shape = SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})
    AutoConfig.for_model(**shape, max_position_embeddings=131072).save_pretrained(folder)
    return folder


def _agrees(name: str, flags: str, layers: int | None) -> bool:
    """Whether the row fits, and its plan is within a tenth of its count. The export's plan is only an upper limit."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_config(Path(scratch), name, layers)
        args = train_grpo.parse(["--model", str(folder), *flags.split()])
        planned = plan.plan_of(args)
        counted = count(folder, planned, args)
    expected = {"update": planned.update_bytes, "save": planned.saved_bytes, "export": planned.export_bytes}
    print(f"{name}, {flags}\n  {planned.settings}\n  The cache holds {planned.cached_episodes:.1f} episodes.")
    for phase, size in expected.items():
        print(f"  {phase}: planned {size / GIB:.1f} GiB, counted {counted[phase] / GIB:.1f}", flush=True)
    is_close = all(abs(expected[phase] - counted[phase]) <= _TOLERANCE * counted[phase] for phase in ("update", "save"))
    return planned.fits and is_close and counted["export"] <= 1.01 * expected["export"]


def main(argv: list[str] | None = None) -> int:
    parser = shared_flags.make_parser(__doc__)
    numbers = range(1, len(ROWS) + 1)
    parser.add_argument("--rows", type=int, nargs="+", choices=numbers, default=list(numbers), help="Which to count.")
    parser.add_argument(
        "--layers", type=shared_flags.COUNT, help="Cut each model to this many layers, which is quicker."
    )
    args = parser.parse_args(argv)
    quiet_libraries()
    rows = [ROWS[number - 1] for number in args.rows]
    results = [_agrees(name, flags, args.layers) for name, flags in rows]
    return 0 if all(results) else 1


if __name__ == "__main__":
    run_script(main)
