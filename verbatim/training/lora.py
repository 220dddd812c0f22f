"""LoRA (Hu et al., 2021) from `peft`, on every linear layer of the language model but its head."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from verbatim.model_files import tower_names

ADAPTER = "default"


class Lora:
    def __init__(self, model: Any, rank: int, alpha: float, base_dtype: torch.dtype | None = None) -> None:
        """Add adapters to `model`, and freeze the rest of it in `base_dtype`. Buffers keep their precision."""
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        towers = tower_names(model)
        targets = set()
        for name, module in model.named_modules():
            is_linear = type(module) in (nn.Linear, Conv1D)  # GPT-2's linear layers are Conv1D
            if is_linear and module is not model.get_output_embeddings() and not name.startswith(towers):
                targets.add(_name_within_layer(name))
        self.config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=sorted(targets), task_type="CAUSAL_LM")
        if towers:  # Gemma 3's tower has layers of the same names.
            self.config.exclude_modules = "|".join(f"{re.escape(tower)}.*" for tower in towers)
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
        """A layer's weight plus its scaled B @ A."""
        layer = self.layers[name]
        scale = layer.scaling[ADAPTER]
        if layer.fan_in_fan_out:  # GPT-2 stores its weights as [inputs, outputs]
            return torch.addmm(weight, a.T, b.T, alpha=scale)
        return torch.addmm(weight, b, a, alpha=scale)


def _name_within_layer(name: str) -> str:
    """Such as "shared_expert.down_proj". Given only "down_proj", peft would also adapt Qwen3-Next's fused experts."""
    *_, parent, own = ["", *name.split(".")]
    if not parent or parent.isdigit():
        return own
    return f"{parent}.{own}"
