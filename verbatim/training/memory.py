"""What each phase of a step holds on a GPU, from the models' configs alone.

The formulas are for bf16 and flash attention. scripts/count_memory.py compares them with a count of the real trainer.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from verbatim.model_files import load_config
from verbatim.training.heads import LOGIT_TOKENS
from verbatim.training.prefix_tree import KEYS_PER_BUDGET_TOKEN, most_nodes
from verbatim.training.sharding import empty_model

GIB = 2**30
# Their layers are attention and a gated MLP, or experts, as the formulas assume.
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granite", "smollm3", "phi3")


class Shape:
    """A model's sizes. Weights are counted in numbers, and activations in bytes for each token."""

    def __init__(self, folder: Path) -> None:
        self.config = config = load_config(folder)
        model = empty_model(AutoModelForCausalLM, folder, torch.bfloat16)
        layers = model.base_model.layers
        self.weights = _count(model)
        self.layer_weights = max(map(_count, layers))
        self.root_weights = self.weights - _count(layers)  # the embeddings and the head
        self.largest_weight = max(weight.numel() for weight in model.parameters())
        self.layers = len(layers)
        linears = [module for module in layers.modules() if type(module) is nn.Linear]
        self.adapter_weights_per_rank = sum(one.in_features + one.out_features for one in linears)

        self.hidden = config.hidden_size
        self.heads = config.num_attention_heads
        self.key_heads = config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or self.hidden // self.heads
        self.embedding = config.vocab_size * self.hidden
        self.experts_per_token = getattr(config, "num_experts_per_tok", 0)
        width = getattr(config, "moe_intermediate_size", config.intermediate_size)
        self.mlp = width * max(1, self.experts_per_token)
        self.has_head_norms = hasattr(layers[0].self_attn, "q_norm")

    @cached_property
    def cache_bytes(self) -> int:
        """Of a token's keys and values in all layers."""
        return 4 * self.key_heads * self.head_size * self.layers

    def layer_bytes(self, sequence_parallel: int, is_frozen: bool) -> float:
        """What a layer keeps for the backward pass."""
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        norm = 4 if is_frozen else 6  # A norm keeps its input in fp32, and for its weight's gradient in bf16 too.
        attention = (norm + 2) * self.hidden + 4 * queries + self.has_head_norms * norm * (queries + keys)
        gathered_keys = 4 * max(keys, sequence_parallel * self.head_size) * _KEYS_PER_NODE
        exchanged = 2 * queries * (sequence_parallel > 1)
        mlp = (norm + 2) * self.hidden + 8 * self.mlp + 4 * self.hidden * self.experts_per_token
        return attention + gathered_keys + exchanged + mlp


_KEYS_PER_NODE = 0.8 * KEYS_PER_BUDGET_TOKEN  # Branches add up to a quarter to the nodes of a long path.


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@dataclass(frozen=True)
class MemorySettings:
    """The flags that decide how much memory a run takes, and not what it learns."""

    micro_batch_tokens: int
    activation_checkpointing: bool
    sequence_parallel: int
    offload_optimizer: bool
    offload: bool
    tensor_parallel: int
    gpu_memory_fraction: float = 0.0  # the engine's share


@dataclass
class Held:
    """A model that the trainer holds. `trained` is how many of its weights have a gradient."""

    shape: Shape
    frozen: int
    trained: int

    @classmethod
    def policy(cls, shape: Shape, lora_rank: int) -> "Held":
        if lora_rank:
            return cls(shape, frozen=shape.weights, trained=lora_rank * shape.adapter_weights_per_rank)
        return cls(shape, frozen=0, trained=shape.weights)

    def resting_bytes(self, settings: MemorySettings, shards: int) -> float:
        """Its frozen weights in bf16, and its trained ones in fp32 with AdamW's two moments."""
        return (2 * self.frozen + self.trained * (4 if settings.offload_optimizer else 12)) / shards

    def working_bytes(self, settings: MemorySettings, shards: int, context: int) -> float:
        """The most that its passes and its step add to that, in a later micro-batch, when gradients exist."""
        shape = self.shape
        nodes = most_nodes(settings.micro_batch_tokens, context) / settings.sequence_parallel
        layer = nodes * shape.layer_bytes(settings.sequence_parallel, is_frozen=bool(self.frozen))
        logits = 2 * shape.config.vocab_size * LOGIT_TOKENS
        gathered = 2 * shape.root_weights + 2 * shape.layer_weights * (1 if shards == 1 else 3)
        if not self.trained:
            return gathered + max(layer / 2, 3 * logits)

        kept = shape.layers * layer
        in_backward = nodes * 2 * shape.mlp * 2
        if settings.activation_checkpointing:
            kept = shape.layers * nodes * 2 * shape.hidden
            in_backward += layer
        at_head = 3 * logits + nodes * 12 * shape.hidden
        if self.frozen:
            return 4 * self.trained / shards + gathered + kept + max(at_head, in_backward)

        if shards == 1:
            gathered = 2 * shape.weights  # One rank keeps its bf16 copy from the forward pass to the backward one.
        head_gradient = 2 * shape.embedding
        # A unit's gradient is in bf16, and then in fp32 for the sum over the ranks.
        in_backward += head_gradient + 6 * shape.layer_weights
        at_end = (8 + 4 / shards) * shape.root_weights
        return 4 * self.trained / shards + max(gathered + kept + max(at_head + 2 * head_gradient, in_backward), at_end)
