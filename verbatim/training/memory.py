"""What each phase of a step holds on a GPU, from the models' configs alone.

The formulas are for bf16 with flash attention, and for fp32 without it. scripts/count_memory.py compares them with a
count of the real trainer.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from verbatim.model_files import auto_class, empty_model, load_config, tower_modules
from verbatim.training.heads import LOGIT_TOKENS
from verbatim.training.prefix_tree import KEYS_PER_BUDGET_TOKEN, most_nodes
from verbatim.training.tree_attention import QUERY_BLOCK, SHORT_PATH

GIB = 2**30
_GEMMA_3 = ("gemma3", "gemma3_text")
_QWEN_3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
# Their layers are attention or a gated delta rule, and then a gated MLP or experts, as the formulas assume.
_PLAIN = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granite", "smollm3", "phi3")
FAMILIES = _PLAIN + _GEMMA_3 + _QWEN_3_5

_KEYS_PER_NODE = 0.8 * KEYS_PER_BUDGET_TOKEN  # Branches add up to a quarter to the nodes of a long path.
_RECURRENT = "linear_attention"


class Shape:
    """A model's sizes. Weights are counted in numbers, and activations in bytes for each token."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.width = dtype.itemsize  # The bytes of a number that is computed with.
        self.config = config = load_config(folder).get_text_config()
        model = empty_model(auto_class(folder), folder, dtype)
        layers = model.get_decoder().layers
        self.tower_weights = sum(map(_count, tower_modules(model)))
        self.weights = _count(model) - self.tower_weights
        self.layer_weights = max(map(_count, layers))
        self.root_weights = self.weights - _count(layers)  # the embeddings and the head
        self.largest_weight = max(weight.numel() for weight in model.parameters())
        self.layer_types: list[str] = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
        linears = [module for module in layers.modules() if type(module) is nn.Linear]
        self.adapter_weights_per_rank = sum(one.in_features + one.out_features for one in linears)

        self.hidden = config.hidden_size
        self.heads = config.num_attention_heads
        self.key_heads = config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or self.hidden // self.heads
        self.embedding = config.vocab_size * self.hidden
        self.experts_per_token = getattr(config, "num_experts_per_tok", 0)
        mlp_size = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        self.mlp = mlp_size * max(1, self.experts_per_token) + getattr(config, "shared_expert_intermediate_size", 0)
        self.has_head_norms = any(name.endswith("q_norm") for name, _ in layers.named_modules())

    def cache_bytes(self, tokens: int, in_window: int) -> int:
        """Of an episode's keys and values in an engine. A layer with a sliding window holds only `in_window` tokens."""
        full = self.layer_types.count("full_attention")
        sliding = self.layer_types.count("sliding_attention")
        return 2 * self.width * self.key_heads * self.head_size * (full * tokens + sliding * min(tokens, in_window))

    @property
    def state_bytes(self) -> int:
        """Of an episode's state in one recurrent layer, which is in fp32."""
        if _RECURRENT not in self.layer_types:
            return 0
        config = self.config
        return 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim

    @property
    def recurrent_layers(self) -> int:
        return self.layer_types.count(_RECURRENT)

    def layer_bytes(self, sequence_parallel: int, is_frozen: bool) -> list[float]:
        """What each layer keeps for the backward pass."""
        width = self.width
        family = self.config.model_type
        norm = 4  # A norm keeps its input in fp32, and for its weight's gradient its output too.
        if not is_frozen:
            norm += 4 if family in _GEMMA_3 + _QWEN_3_5 else width
        norms_of_layer = 4 if family in _GEMMA_3 else 2
        mlp = 4 * width * self.mlp + 2 * width * self.hidden * self.experts_per_token
        of_any_layer = (norms_of_layer * norm + 2 * width) * self.hidden + mlp
        attention = self._attention_bytes(norm, sequence_parallel)
        return [of_any_layer + (self._delta_bytes() if kind == _RECURRENT else attention) for kind in self.layer_types]

    def _attention_bytes(self, norm: int, sequence_parallel: int) -> float:
        width = self.width
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        size = 2 * width * queries + 2 * width * max(keys, sequence_parallel * self.head_size) * _KEYS_PER_NODE
        if self.has_head_norms:
            size += norm * (queries + keys)
        if sequence_parallel > 1:
            size += width * queries  # The exchange between the ranks makes a copy.
        if self.config.model_type in _QWEN_3_5:
            size += 2 * width * queries  # Its output is gated.
        if width == 4:
            size += 4 * self.heads * SHORT_PATH  # Without flash attention, a short path keeps its weights.
        return size

    def _delta_bytes(self) -> float:
        config = self.config
        values = config.linear_num_value_heads * config.linear_value_head_dim
        convolved = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        of_the_rule = 2 * config.linear_num_value_heads * config.linear_key_head_dim + values
        gated_norm = (12 + 3 * self.width) * values
        return self.width * (2 * convolved + of_the_rule) + gated_norm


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
        """Its frozen weights as they are computed with, and its trained ones in fp32 with AdamW's two moments.

        Each rank holds the whole of a tower.
        """
        shape = self.shape
        sharded = shape.width * self.frozen + self.trained * (4 if settings.offload_optimizer else 12)
        return sharded / shards + shape.width * shape.tower_weights

    def working_bytes(self, settings: MemorySettings, shards: int, context: int) -> float:
        """The most that its passes and its step add to that, in a later micro-batch, when gradients exist."""
        shape = self.shape
        width = shape.width
        nodes = most_nodes(settings.micro_batch_tokens, context) / settings.sequence_parallel
        layers = [nodes * size for size in shape.layer_bytes(settings.sequence_parallel, is_frozen=bool(self.frozen))]
        logits = 4 * shape.config.vocab_size * LOGIT_TOKENS  # They are in fp32.
        gathered = width * (shape.root_weights + shape.layer_weights * (1 if shards == 1 else 3))
        if not self.trained:
            return gathered + max(max(layers) / 2, 2 * logits)

        kept = sum(layers)
        in_backward = nodes * 2 * shape.mlp * width
        if width == 4:  # Without flash attention, a block of queries has scores, weights and their gradients.
            in_backward += 3 * 4 * shape.heads * QUERY_BLOCK * context
        if settings.activation_checkpointing:
            kept = len(layers) * nodes * width * shape.hidden
            in_backward += max(layers)
        at_head = 2 * logits + nodes * 6 * width * shape.hidden
        if self.frozen:
            return 4 * self.trained / shards + gathered + kept + max(at_head, in_backward)

        if shards == 1:
            gathered = width * shape.weights  # One rank keeps its copy from the forward pass to the backward one.
        head_gradient = width * shape.embedding
        # A unit's gradient is as it was computed, and then in fp32 for the sum over the ranks.
        in_backward += head_gradient + (width + 4) * shape.layer_weights
        at_end = (2 * width + 4 + 4 / shards) * shape.root_weights
        return 4 * self.trained / shards + max(gathered + kept + max(at_head + 2 * head_gradient, in_backward), at_end)
