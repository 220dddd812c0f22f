"""LoRA (Hu et al., 2021) from `peft`, on every linear layer of the language model but its head."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from verbatim.model_files import tower_names
from verbatim.stored_weights import StoredLayout
from verbatim.user_error import UserError

ADAPTER = "default"
_MAMBA_TYPES = ("falcon_h1", "nemotron_h")  # peft refuses their `out_proj`, which a fused kernel reads directly.
# Two rows of the head are twins if they are closer than this share of the distance between usual rows. For
# <|im_end|> and its nearest row, that share is 0.016 in SmolLM2-135M, and 0.15 in SmolLM2-135M-Instruct.
_TWIN_DISTANCE = 0.05


class Lora:
    def __init__(self, model: Any, rank: int, alpha: float, base_dtype: torch.dtype | None = None) -> None:
        """Add adapters to `model`, and freeze the rest of it in `base_dtype`. Buffers keep their precision."""
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        self.config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=_targets(model), **_how_to_load(model))
        self.model = inject_adapter_in_model(self.config, model, ADAPTER)
        self.layers: dict[str, Any] = {}
        for name, module in model.named_modules():
            if isinstance(module, LoraLayer):
                self.layers[name] = module
        for weight in model.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(base_dtype or weight.dtype)

    def initial_weights(self, seed: int) -> Iterator[tuple[nn.Module, torch.Tensor]]:
        """peft's own start, drawn alike on every rank: A at random and B zero."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers.values():
            a = layer.lora_A[ADAPTER]
            b = layer.lora_B[ADAPTER]
            yield a, nn.init.kaiming_uniform_(torch.empty(a.weight.shape), a=math.sqrt(5), generator=generator)
            yield b, torch.zeros(b.weight.shape)

    @contextmanager
    def removed(self) -> Iterator[None]:
        """Give the model its own module names back, for loading weights or listing them."""
        for name, layer in self.layers.items():
            self.model.set_submodule(name, layer.base_layer)
        try:
            yield
        finally:
            for name, layer in self.layers.items():
                self.model.set_submodule(name, layer)

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Compute the base model. Disabling the adapters would flip `requires_grad` behind FSDP's back."""
        for layer in self.layers.values():
            layer.set_scale(ADAPTER, 0)
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.set_scale(ADAPTER, 1)

    def factors(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's A, which is [rank, inputs], and its B, which is [outputs, rank]."""
        layer = self.layers[name]
        return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight

    def merged(self, name: str, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """A layer's weight plus its scaled B @ A, in fp32."""
        layer = self.layers[name]
        weight = weight.to(torch.float32, copy=True)
        scale = layer.scaling[ADAPTER]
        if layer.fan_in_fan_out:  # GPT-2 stores its weights as [inputs, outputs]
            return weight.addmm_(a.T, b.T, alpha=scale)
        return weight.addmm_(b, a, alpha=scale)


def _targets(model: Any) -> list[str] | str:
    """The layers to adapt, as peft takes them: the ends of their names, or a pattern for the whole of them."""
    towers = tower_names(model)
    targets = set()
    for name, module in model.named_modules():
        is_linear = type(module) in (nn.Linear, Conv1D)  # GPT-2's linear layers are Conv1D
        if is_linear and module is not model.get_output_embeddings() and not name.startswith(towers):
            targets.add(_name_within_layer(name))
    if model.config.model_type in _MAMBA_TYPES:
        targets = {target for target in targets if not target.endswith("out_proj")}
    if not towers:
        return sorted(targets)
    # A tower may have layers of the same names. And on the text part alone, whose layers have shorter names, peft must
    # fail. If it found layers to adapt there, it would find no weights for them, and give the base model.
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return rf"{re.escape(decoder)}\.(.*\.)?({'|'.join(map(re.escape, sorted(targets)))})"


def _how_to_load(model: Any) -> dict[str, Any]:
    """The settings by which peft's Auto classes load the very class that was trained, as the adapter's base."""
    model_class = type(model)
    if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is model_class:
        return {"task_type": "CAUSAL_LM"}
    return {"auto_mapping": {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}}


def _name_within_layer(name: str) -> str:
    """Such as "shared_expert.down_proj". Given only "down_proj", peft would also adapt Qwen3-Next's fused experts."""
    *_, parent, own = ["", *name.split(".")]
    if not parent or parent.isdigit():
        return own
    return f"{parent}.{own}"


# ---- Tokens that LoRA cannot teach ----
#
# The tokens that pretraining never saw, such as a base model's chat tokens, have all but equal rows in the head. LoRA
# leaves the head frozen, so it cannot make one of them likelier than its twins.


def check_can_stop(folder: Path, template: Any) -> None:
    """Refuse a model that LoRA cannot teach to end a reply on any of the template's stop tokens."""
    twins = _count_twins(folder, template.stop_ids, template.stop_ids)
    if twins and all(twins.values()):
        raise _cannot_teach(template, twins)


def check_can_write(folder: Path, template: Any, ids: Collection[int]) -> None:
    """Refuse a model that LoRA cannot teach to write each of the added tokens among `ids`."""
    added_ids = sorted(template.tokenizer.added_tokens_decoder.keys() & ids)
    twins = {id: count for id, count in _count_twins(folder, added_ids, template.stop_ids).items() if count}
    if twins:
        raise _cannot_teach(template, twins)


def _count_twins(folder: Path, ids: list[int], stop_ids: list[int]) -> dict[int, int]:
    """For each of `ids`, how many other tokens have its row in the head. One stop token is as good as another."""
    head = StoredLayout(folder).read_head()  # [vocabulary, hidden size]
    ids = [id for id in ids if id < len(head)]
    if not ids:
        return {}
    rows = head[ids].float()
    distances = torch.cat([torch.cdist(rows, block.float()) for block in head.split(4096)], dim=1)  # [ids, vocabulary]
    are_twins = distances < _TWIN_DISTANCE * distances.median(dim=1, keepdim=True).values
    counts = {}
    for id, is_twin in zip(ids, are_twins, strict=True):
        as_good = stop_ids if id in stop_ids else [id]
        counts[id] = len(set(is_twin.nonzero().flatten().tolist()).difference(as_good))
    return counts


def _cannot_teach(template: Any, twins: dict[int, int]) -> UserError:
    tokens = " or ".join(template.tokenizer.convert_ids_to_tokens(list(twins)))
    return UserError(
        f"LoRA cannot teach this model to write {tokens}. The model was never trained on that: its output head gives "
        f"{max(twins.values())} other tokens the same chance, and LoRA leaves the head frozen. "
        "Train all weights with --lora-rank 0, or start from an instruct model."
    )
