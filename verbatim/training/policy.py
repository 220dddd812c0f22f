"""The models under training: their outputs for sampled tokens, their optimizer step and their full weights.

Every rank calls each method with the same turns, computes its share, and gets the results of all.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from episode import Episode, Turn
from verbatim import model_files
from verbatim.console import say
from verbatim.fp32_head import use_fp32_head
from verbatim.ranks import Ranks
from verbatim.stored_weights import StoredLayout
from verbatim.training import sequence_parallel, tree_attention, tree_recurrence
from verbatim.training.check import TurnFault, find_faults
from verbatim.training.heads import LogprobHead, ValueHead
from verbatim.training.kernels import Kernels, choose
from verbatim.training.lora import Lora
from verbatim.training.offload import HOST, HostCopies
from verbatim.training.optimizer import ManagedOptimizer
from verbatim.training.prefix_tree import MicroBatch, PlacedTurn, build_paths, deal, pack
from verbatim.training.sharding import ModelConfig, fill, load_shards, shard
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError, first_line

# It takes a micro-batch's outputs, entropies and token indices, each [tokens of the micro-batch].
# It returns their part of a loss that is already normalised over all ranks.
Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_PROBED_NUMBERS = 4096  # of each weight's gradient. A copy of them all could fill the GPU.
_MOST_TRIAL_TOKENS = 8192  # A user may give a --micro-batch-tokens that no step fills, and that would not fit.


@dataclass
class Scores:
    """One entry for each sampled token of the step; zero for those that were not asked for."""

    outputs: torch.Tensor  # [tokens], log-probs or values
    computed_tokens: int
    loss: float
    faults: list[TurnFault] = field(default_factory=list)  # The turns that are not as their engine stamped them.


class ShardedModel:
    """fp32 master weights under FSDP2. It stays in eval mode: dropout would make it differ from the sampler."""

    kernels = Kernels()

    def __init__(self, root: Any, config: ModelConfig, ranks: Ranks) -> None:
        self.root = root.eval()  # The head, which holds the model.
        self.model = root.model
        self.config = config
        self.ranks = ranks
        self.updates = 0  # How many optimizer steps it has started since it was loaded.
        self.operations = 0.0  # In the matrix products of all its passes so far, over all ranks.
        self._host_copies = HostCopies()
        shard(root, ranks.mesh(config.hybrid_shard), config)
        weights = root.named_parameters(remove_duplicate=False)
        trainable = {name for name, weight in weights if weight.requires_grad}
        self._load()
        for name, weight in root.named_parameters():  # Loading forgets which weights are frozen.
            weight.requires_grad_(name in trainable)
        for tower in model_files.tower_modules(self.model):
            for weight in tower.parameters():
                weight.data = weight.data.to(config.dtype)
        if ranks.device.type == "cuda":
            tree_recurrence.note_missing_kernels(self.model)
        self._own_attention = own_attention(self.model)
        self._images: Any = None  # An ImageBatches, once there are images.
        self.tree_obstacle = self._choose_attention()
        if self.tree_obstacle:
            self._refuse_slices(f"the model has {self.tree_obstacle}")
        self.trained = {name: weight for name, weight in root.named_parameters() if weight.requires_grad}
        if ranks.device.type == "cuda" and config.dtype == torch.bfloat16 and not self.tree_obstacle:
            self.choose_kernels()
        self.managed_optimizer: ManagedOptimizer | None = None
        if self.trained and config.make_optimizer:
            self.optimizer = config.make_optimizer(dict(self.trained))

    @property
    def optimizer(self) -> Any:
        return self.managed_optimizer and self.managed_optimizer.made

    @optimizer.setter
    def optimizer(self, made: Any) -> None:
        self.managed_optimizer = ManagedOptimizer(
            made, self._trained_as_stored(), self.ranks, self.config.offload_optimizer, self.config.adam_settings
        )

    def _load(self) -> None:
        load_shards(self.model, self.config.folder, self.ranks.device)

    def score(self, turns: Sequence[PlacedTurn], token_count: int, loss: Loss | None = None) -> Scores:
        """Forward passes over `turns`. With a `loss`, backward passes too, which add to the gradient."""
        device = self.ranks.device
        all_outputs = torch.zeros(token_count, device=device)
        total_loss = torch.zeros((), dtype=torch.float64, device=device)
        computed_tokens = 0
        faults = []
        if any(turn.images for _, turn in turns):
            self.prepare_for_images()
        runs = self._own_runs(turns)
        for index, run in enumerate(runs):
            # With --hybrid-shard, gradients cross between nodes once, after the last micro-batch.
            self.root.set_requires_all_reduce(index == len(runs) - 1)
            batch, run_faults = self._checked(run)
            if run and self._counts_its_runs:  # An empty run is a filler, which only keeps this rank in step.
                computed_tokens += batch.input_ids.numel()
            faults += run_faults
            if self.config.sequence_parallel > 1:
                batch = sequence_parallel.own_slice(batch, self.config.sequence_parallel)
            batch = batch.to(device)
            if batch.images:
                batch = self._images.with_inputs(batch)
            with torch.set_grad_enabled(loss is not None), self.kernels.in_use():
                outputs, entropy = self.root(batch)
                if loss:
                    value = loss(outputs, entropy, batch.tokens)
                    # FSDP averages gradients over ranks; undo that, since the loss is normalised over all of them.
                    (value * self.ranks.count).backward()
                    total_loss += value.detach()
            all_outputs[batch.tokens] = outputs.detach()
        self._reshard()
        computed_tokens = int(self.ranks.sum(torch.tensor(computed_tokens)))
        self.operations += computed_tokens * self._operations_per_token(has_backward=loss is not None)
        return Scores(
            outputs=self.ranks.sum(all_outputs),
            computed_tokens=computed_tokens,
            loss=float(self.ranks.sum(total_loss)),
            faults=self._of_all_ranks(faults),
        )

    def _operations_per_token(self, has_backward: bool) -> float:
        """A weight costs 2 in the forward pass. Going back, it costs 2 for its input, and 2 more if it is trained."""
        config = self.model.config.get_text_config()
        towers = model_files.tower_names(self.model)
        is_only_looked_up = self.model.get_output_embeddings() is None or not self.model.all_tied_weights_keys
        operations = 0.0
        for name, weight in self.model.named_parameters():
            if name.startswith(towers) or (is_only_looked_up and weight is self.model.get_input_embeddings().weight):
                continue
            used = weight.numel()
            if ".experts." in name and weight.dim() == 3:  # They are stacked, and a token goes to a few.
                used *= getattr(config, "num_experts_per_tok", len(weight)) / len(weight)
            cost_back = 4 if weight.requires_grad else 2
            operations += used * (2 + cost_back if has_backward else 2)
        return operations

    def choose_kernels(self) -> None:
        """Compile the update and take a newer flash attention, as far as they match the plain path."""
        # The compiled code is tuned, for good, to the sizes of its first call. So this has those of a micro-batch.
        tokens = min(self.config.micro_batch_tokens // self.config.sequence_parallel, _MOST_TRIAL_TOKENS)
        batch = pack(_trial_paths(self.model.config.get_text_config(), tokens), True, self.ranks.device)

        @torch.set_grad_enabled(bool(self.trained))
        def trial() -> list[torch.Tensor]:
            outputs, entropy = self.root(batch)
            results = [outputs.detach(), entropy.detach()]
            if self.trained:
                outputs.sum().backward()
                gradients = [weight.grad.to_local() for weight in self.trained.values() if weight.grad is not None]
                results.append(torch.cat([gradient.flatten()[:_PROBED_NUMBERS] for gradient in gradients]))
                self.root.zero_grad()
            self._reshard()
            return results

        self.kernels = choose(self.model, trial, self.config.dtype, self.ranks)

    def prepare_for_images(self) -> None:
        """Compare a pass with an image against the model's own, once. If the tree differs, it trains on rows."""
        if self._images is not None:
            return
        from verbatim.training.images import ImageBatches

        self._refuse_slices("the tasks have images")
        self._images = ImageBatches(self.root, self.config, self.ranks.device)
        own_obstacle = self._images.find_obstacle(self._own_attention, tries_tree=self.tree_obstacle is None)
        self._reshard()
        for obstacle in filter(None, self.ranks.gather(own_obstacle)):
            self.tree_obstacle = obstacle
            self.kernels = Kernels()  # They were tried on the tree.
            self.model.set_attn_implementation(self._own_attention)
            say(f"note: the model has {obstacle}, so it trains one path a row: as exact, but slower.")
            break

    def find_faults(self, turns: Sequence[PlacedTurn]) -> list[TurnFault]:
        """What `score` would find wrong with `turns`, without its forward passes."""
        faults = []
        for run in self._own_runs(turns):
            _, run_faults = self._checked(run)
            faults += run_faults
        return self._of_all_ranks(faults)

    def _checked(self, run: list[Any]) -> tuple[MicroBatch, list[TurnFault]]:
        """The run as packed on the host, and what is wrong with its turns when they are read back from there."""
        batch = pack(run, self.tree_obstacle is None, HOST)
        if not self.trained:  # A reference or a teacher gets turns that the policy's own pass checks.
            return batch, []
        return batch, find_faults(run, batch, self._temperature())

    def _own_runs(self, turns: Sequence[PlacedTurn]) -> list[list[Any]]:
        as_tree = self.tree_obstacle is None
        sharing = self.config.sequence_parallel  # This many neighbours get the same runs.
        runs = deal(build_paths(turns), self.config.micro_batch_tokens, as_tree, self.ranks.count // sharing)
        return runs[self.ranks.rank // sharing]

    @property
    def _counts_its_runs(self) -> bool:
        return self.ranks.rank % self.config.sequence_parallel == 0

    def _refuse_slices(self, cause: str) -> None:
        if self.config.sequence_parallel > 1:
            raise UserError(f"{cause}, so its sequences cannot be split. Only --sequence-parallel 1 works.")

    def _temperature(self) -> float | None:
        return getattr(self.root, "temperature", None)  # A value head has none.

    def _of_all_ranks(self, faults: list[TurnFault]) -> list[TurnFault]:
        return [fault for own in self.ranks.gather(faults)[:: self.config.sequence_parallel] for fault in own]

    def step(self, lr: float, weight_decay: float = 0.0, max_grad_norm: float = 1.0) -> float:
        """Apply the gradient, unless it is not finite. Returns its norm before clipping, the same on all ranks."""
        assert self.managed_optimizer, "a frozen model takes no step"
        gradients = [weight.grad for weight in self.trained.values() if weight.grad is not None]
        norm = _whole(torch.nn.utils.get_total_norm(gradients))
        if math.isfinite(norm):
            if 0 < max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self.trained.values(), max_grad_norm, norm)
            self.updates += 1
            self.managed_optimizer.step(lr, weight_decay)
            if self.updates == 1:
                self.managed_optimizer.tensors()  # State that cannot be saved is refused now, and not hours later.
        for weight in self.trained.values():
            weight.grad = None
        return float(norm)

    def state(self) -> dict[str, torch.Tensor]:
        """All that training changes, by name. A checkpoint is loaded into these same tensors."""
        state = {name: weight.detach() for name, weight in self._trained_as_stored().items()}
        if self.managed_optimizer:
            state |= self.managed_optimizer.tensors()
        return state

    def _trained_as_stored(self) -> dict[str, Any]:
        config = self.model.config
        return {model_files.name_in_checkpoints(name, config): weight for name, weight in self.trained.items()}

    def offload(self) -> None:
        """With --offload, leave the GPU to the engine."""
        self.offload_optimizer()
        if self.config.offload:
            self.root._apply(self._on_host)

    def offload_optimizer(self) -> None:
        """The part of `offload` that a sync has no use for."""
        if self.config.offload and self.managed_optimizer:
            self.managed_optimizer.offload()

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):  # Buffers are small, and are replaced at each move.
            return tensor.to(HOST)
        return self._host_copies.moved(id(tensor), tensor, is_constant=not tensor.requires_grad)

    def onload(self) -> None:
        if self.config.offload:
            self.root.to(self.ranks.device)
            if self.managed_optimizer:
                self.managed_optimizer.onload()

    def _reshard(self) -> None:
        """A pass with no backward leaves some units gathered."""
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _choose_attention(self) -> str | None:
        """Switch to tree attention if it gives what a plain forward pass does. If not, return what is in the way."""
        self.model.set_attn_implementation(self._own_attention)
        own_obstacle = find_obstacle(self.root, self.config.dtype, self.ranks.device)
        self._reshard()
        for obstacle in self.ranks.gather(own_obstacle):  # All ranks must take the same path.
            if obstacle:
                self.model.set_attn_implementation(self._own_attention)
                return obstacle
        self.model.set_attn_implementation(tree_attention.NAME)
        return None


class Policy(ShardedModel):
    """`frozen` makes a reference model: no optimizer, and no fp32 copy."""

    def __init__(
        self,
        config: ModelConfig,
        ranks: Ranks,
        temperature: float = 1.0,
        lora_rank: int = 0,
        lora_alpha: float = 32,
        seed: int = 0,
        frozen: bool = False,
    ) -> None:
        stored_dtype = config.dtype if frozen else torch.float32
        self.stored_layout = StoredLayout(config.folder)
        model = _empty_language_model(config.folder, stored_dtype, untied=self.stored_layout.has_own_head)
        if frozen:
            model.requires_grad_(False)
        if config.fp32_head:
            use_fp32_head(model)
        self.lora = Lora(model, lora_rank, lora_alpha, config.dtype) if lora_rank else None
        self.seed = seed
        super().__init__(LogprobHead(model, temperature), config, ranks)
        if self.tree_obstacle and not frozen:
            say(f"note: the model has {self.tree_obstacle}, so it trains one path a row: as exact, but slower.")

    def _load(self) -> None:
        with self._without_adapters():
            super()._load()
        if self.lora:
            for module, weight in self.lora.initial_weights(self.seed):
                fill(module, "weight", weight, self.ranks.device)

    def score_without_adapters(self, turns: Sequence[PlacedTurn], token_count: int) -> Scores:
        assert self.lora
        with self.lora.silenced():
            return self.score(turns, token_count)

    def full_weights(
        self, dtype: torch.dtype = torch.float32, merged: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors, gathered one at a time, with LoRA `merged` in. Every rank must run through all of them.

        They have the model's own names, and a frozen tower is left out.
        """
        for name, shard_of_weight in self._language_model_state().items():
            yield name, self._full_weight(name, shard_of_weight.to(self.ranks.device), dtype, merged)

    def _full_weight(self, name: str, tensor: torch.Tensor, dtype: torch.dtype, merged: bool) -> torch.Tensor:
        if not isinstance(tensor, DTensor):  # Buffers, such as DeepSeek's router bias, keep their precision.
            return tensor
        module = name.removesuffix(".weight")
        if merged and self.lora and module in self.lora.layers:
            return self.lora.merged(module, _whole(tensor), *self._lora_factors(module)).to(dtype)
        return _whole(tensor.to(dtype))  # Cast first, to gather fewer bytes.

    def sizes_of_full_weights(self) -> list[int]:
        """How many numbers each tensor of `full_weights` has."""
        return [tensor.numel() for tensor in self._language_model_state().values()]

    def adapter_weights(self) -> dict[str, torch.Tensor]:
        """Under the names that `PeftModel.from_pretrained` reads."""
        if not self.lora:
            return {}
        weights = {}
        for module in self.lora.layers:
            a, b = self._lora_factors(module)
            weights[f"base_model.model.{module}.lora_A.weight"] = a.cpu()
            weights[f"base_model.model.{module}.lora_B.weight"] = b.cpu()
        return weights

    @torch.no_grad()
    def load_adapter(self, weights: dict[str, torch.Tensor]) -> None:
        """Take what `adapter_weights` has given."""
        assert self.lora
        for module in self.lora.layers:
            for letter, factor in zip("AB", self.lora.factors(module), strict=True):
                whole = weights[f"base_model.model.{module}.lora_{letter}.weight"].to(self.ranks.device)
                assert isinstance(factor, DTensor)
                factor.copy_(distribute_tensor(whole, factor.device_mesh, factor.placements, src_data_rank=None))

    def logprobs(self, episodes: list[Episode]) -> torch.Tensor:
        """[tokens]: its log-prob of each trained token."""
        batch = TokenBatch(episodes)
        return self.score(batch.turns(batch.everything), batch.size).outputs

    def _language_model_state(self) -> dict[str, torch.Tensor]:
        """Without adapters, towers, and the second name of a tied weight."""
        with self._without_adapters():
            state = self.model.state_dict()
        towers = model_files.tower_names(self.model)
        tied = self.model.all_tied_weights_keys
        return {name: tensor for name, tensor in state.items() if name not in tied and not name.startswith(towers)}

    def _without_adapters(self) -> AbstractContextManager[None]:
        return self.lora.removed() if self.lora else nullcontext()

    def _lora_factors(self, module: str) -> list[torch.Tensor]:
        assert self.lora
        return [_whole(factor.detach().to(self.ranks.device)) for factor in self.lora.factors(module)]


class Critic(ShardedModel):
    """The model's backbone under a value head that starts at zero."""

    def __init__(self, config: ModelConfig, ranks: Ranks) -> None:
        backbone = _empty_language_model(config.folder, torch.float32).base_model
        super().__init__(ValueHead(backbone), config, ranks)
        for weight in self.root.value.parameters():
            torch.nn.init.zeros_(weight)

    def _load(self) -> None:
        super()._load()
        # Until the probe has run, the head must show what the backbone computes.
        for name, weight in list(self.root.value.named_parameters()):
            fill(self.root.value, name, torch.full(weight.shape, 1 / weight.numel()), self.ranks.device)


def check_trainable(folder: Path) -> None:
    """Refuse a model whose layers cannot be run apart from its head, as the trainer runs them."""
    model = _empty_language_model(folder, torch.float32)
    if model.base_model is model:
        raise UserError(
            f"{type(model).__name__} cannot be trained here. The trainer runs a model's layers apart from its head, "
            "and transformers does not say which those are for this class. docs/models.md lists families that train."
        )


def _empty_language_model(folder: Path, dtype: torch.dtype, untied: bool = False) -> Any:
    model = model_files.empty_model(model_files.auto_class(folder), folder, dtype, untied)
    towers = model_files.tower_names(model)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.startswith(towers))
    return model


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.size() == 1:
        return tensor.to_local()  # Gathering would make a needless copy.
    return tensor.full_tensor()


# ---- Finding out whether a model computes on the prefix tree just what it does in a plain forward pass ----

_BRANCHES = 3
_REPLY_TOKENS = 4
_TRIAL_REPLY_TOKENS = 128
_PROMPT_TOKENS = tree_recurrence.CHUNK + 4  # A recurrent layer must carry its state from one chunk to the next.


def own_attention(model: Any) -> str:
    """The attention for plain rows. The default one leaves out soft-capping, which Gemma 2 has."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return "eager"
    return config._attn_implementation


@torch.no_grad()
def find_obstacle(root: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    """What keeps the model off the tree, if anything. `root` is a head, with the model set to its own attention."""
    model = root.model
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    recurrent = layer_types - sequence_parallel.ATTENTION_LAYERS
    # A layer with chunks of its own, such as Llama 4's, would pass any probe that is shorter than those.
    unserved = recurrent - tree_recurrence.served_layers(model)
    if recurrent and not unserved:
        tree_recurrence.install(model)
    paths, first_ids = _probe_paths(config)
    expected = _first_pass(root, pack(paths[-1:], False, device))  # [reply tokens], of the last branch
    if unserved:
        return f"{' and '.join(sorted(unserved))} layers"

    tolerance = 1e-3
    if dtype != torch.float32:
        with tree_attention.rounding_otherwise(model):
            rounded_otherwise, _ = root(pack(paths[-1:], False, device))
        tolerance = max(0.5, tree_attention.ROUNDING_MARGIN * float((rounded_otherwise - expected).abs().mean()))
    tree = pack(paths, True, device)

    def poison(module: Any, inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
        """The middle branch is fed NaN, so that a leak into the last one shows even through bf16's noise."""
        return embeddings.masked_fill((tree.input_ids == first_ids[1]).unsqueeze(-1), math.nan)

    model.set_attn_implementation(tree_attention.NAME)
    with tree_attention.noting_obstacles() as obstacles, model.get_input_embeddings().register_forward_hook(poison):
        outputs, _ = root(tree)
    if obstacles:
        return obstacles[0]

    found = outputs[tree.tokens >= (_BRANCHES - 1) * _REPLY_TOKENS]
    if (found - expected).abs().mean() < tolerance:  # NaN fails this.
        return None
    return "layers that mix tokens outside attention"


def _first_pass(root: Any, batch: MicroBatch) -> torch.Tensor:
    """The outputs for one plain row. If a model is not built as the heads expect, this is where that shows."""
    try:
        return root(batch)[0]
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{type(root.model).__name__} cannot be trained here. The trainer runs a model's layers apart from its "
            f"head, and that failed: {first_line(error)}. docs/models.md lists families that train."
        ) from error


def _probe_paths(config: Any) -> tuple[list[Any], list[int]]:
    """The tree of three replies to one prompt, and their first ids, in which they differ."""
    ids = _common_ids(config)
    first_ids = ids[4:7]
    return _paths_of(ids, [[first_id, *ids[7:]] for first_id in first_ids]), first_ids


def _trial_paths(config: Any, tokens: int) -> list[Any]:
    """A tree of about this many tokens, in replies that are short enough for any model's positions."""
    ids = _common_ids(config)
    count = max(_BRANCHES, (tokens - _PROMPT_TOKENS) // _TRIAL_REPLY_TOKENS)
    draw = random.Random(0)
    return _paths_of(ids, [draw.choices(ids, k=_TRIAL_REPLY_TOKENS) for _ in range(count)])


def _common_ids(config: Any) -> list[int]:
    return [config.vocab_size // 100 + offset for offset in range(10)]  # Rare ones would blow up bf16's rounding.


def _paths_of(ids: list[int], replies: list[list[int]]) -> list[Any]:
    """The tree of these replies, which are of one length, to a prompt that is drawn from `ids`."""
    prompt = random.Random(0).choices(ids[:4], k=_PROMPT_TOKENS)
    return build_paths([(index * len(reply), Turn.of(prompt, reply)) for index, reply in enumerate(replies)])
