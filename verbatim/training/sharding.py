"""Sharding a model with FSDP2, and reading each rank's part of the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import LoadStateDictConfig

from verbatim.model_files import tower_modules, weight_files
from verbatim.training.kernels import Compilable, can_compile
from verbatim.user_error import UserError


@dataclass
class ModelConfig:
    folder: Path
    dtype: torch.dtype  # to compute in
    micro_batch_tokens: int = 4096
    activation_checkpointing: bool = False
    hybrid_shard: bool = False
    offload: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    sequence_parallel: int = 1
    offload_optimizer: bool = False
    make_optimizer: Callable[[dict[str, Any]], Any] | None = None  # update.py's; a model without one takes no step
    adam_settings: dict[str, Any] = field(default_factory=dict)  # "betas" and "eps", if a flag has changed them
    fp32_head: bool = False


def shard(root: Any, mesh: DeviceMesh, config: ModelConfig) -> None:
    """Each layer is a unit. The embeddings and the head share the root's, so tied weights stay tied.

    A frozen tower stays whole on each rank. Ranks see different numbers of images, so gathering it would hang.
    """
    in_towers = {module for tower in tower_modules(root.model) for module in tower.modules()}
    tower_weights = {weight for module in in_towers for weight in module.parameters(recurse=False)}
    precision = MixedPrecisionPolicy(config.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layer_classes = root.model._no_split_modules or ()
    layers = [module for module in root.modules() if type(module).__name__ in layer_classes and module not in in_towers]
    for layer in reversed(layers):  # FSDP must shard a module before any module that holds it
        if can_compile(layer):
            layer.forward = Compilable(layer.forward)
        if config.activation_checkpointing:  # transformers' own switch needs train mode, which turns dropout on
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        # On one rank, resharding would only repeat the cast from fp32. Frozen weights, though, would be held twice.
        has_frozen = not all(weight.requires_grad for weight in layer.parameters())
        fully_shard(layer, mesh=mesh, mp_policy=precision, reshard_after_forward=mesh.size() > 1 or has_frozen)
    fully_shard(root, mesh=mesh, mp_policy=precision, reshard_after_forward=False, ignored_params=tower_weights)


def load_shards(model: Any, folder: Path, device: torch.device) -> None:
    """The second half of `from_pretrained`, which reads only this rank's slice of a sharded parameter."""
    rules = get_model_conversion_mapping(model)
    config = LoadStateDictConfig(
        pretrained_model_name_or_path=str(folder), device_map={"": device}, dtype=model.dtype, weight_mapping=rules
    )
    files = [str(file) for file in weight_files(folder)]
    with _converted_weights_whole(model, rules, device):
        # The expected keys only size a warm-up of the GPU's allocator, which would ask for the whole unsharded model.
        report, _ = model._load_pretrained_model(model, None, files, config, expected_keys=[])
        report = model._finalize_model_loading(model, config, report)
    if report.missing_keys:
        examples = ", ".join(sorted(report.missing_keys)[:5])
        raise UserError(f"{folder} lacks weights that the model needs: {examples}")


@contextmanager
def _converted_weights_whole(model: Any, rules: list[Any], device: torch.device) -> Iterator[None]:
    """Have the weights that are joined or split from stored tensors loaded whole, and shard them afterwards.

    transformers takes a rank's rows of each stored tensor first, and converts those. That puts rows in the wrong places
    for OLMo Hybrid's convolution, for one. It is right for experts, since it gives each rank whole ones.
    """
    converters = [rule.reverse_transform() for rule in rules if isinstance(rule, WeightConverter)]
    sharded = []
    for name, weight in list(model.named_parameters()):
        is_converted = any(converter.rename_source_key(name)[1] for converter in converters)
        if is_converted and ".experts." not in name and isinstance(weight, DTensor):
            module_name, _, attribute = name.rpartition(".")
            module = model.get_submodule(module_name)
            sharded.append((module, attribute, weight))
            setattr(module, attribute, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta")))
    yield
    for module, attribute, empty in sharded:
        whole = getattr(module, attribute).detach()
        setattr(module, attribute, empty)
        fill(module, attribute, whole, device)


def fill(module: nn.Module, name: str, full: torch.Tensor, device: torch.device) -> None:
    """Give a sharded parameter its first value, which every rank has whole."""
    empty = getattr(module, name)
    value = distribute_tensor(full.to(device), empty.device_mesh, empty.placements, src_data_rank=None)
    setattr(module, name, nn.Parameter(value))
