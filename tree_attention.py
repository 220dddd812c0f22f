"""Attention over a prefix tree: each branch's new queries attend to the keys of its root path."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from prefix_tree import Branches

NAME = "prefix_tree"
SHORT_PATH = 1024  # up to here, a branch's attention weights take less memory than its other activations


class NotServed(Exception):
    """The tree would not compute this model exactly. The message says what is in the way."""


class TreeLayout:
    """What all layers need of a micro-batch's branches, worked out once."""

    def __init__(self, branches: Branches) -> None:
        self.query_lengths, self.key_lengths = branches.query_lengths, branches.key_lengths
        self.key_nodes = None if self.query_lengths == self.key_lengths else branches.key_nodes
        self.query_starts, self.key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=branches.key_nodes.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    tree: TreeLayout | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, nodes, head size] and returns [1, nodes, heads, head size], as transformers expects."""
    if tree is None or attention_mask is not None:
        raise NotServed("its own attention masks")
    for name, feature in (
        ("softcap", "attention soft-capping"),
        ("s_aux", "attention sinks"),
        ("position_bias", "a position bias"),
    ):
        if kwargs.get(name) is not None:
            raise NotServed(feature)
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if tree.key_nodes is not None:
        # One gather for all branches. A slice for each would cost a full-size gradient for each.
        key, value = key.index_select(0, tree.key_nodes), value.index_select(0, tree.key_nodes)
    if _has_flash_kernel(query, value):
        # Flash attention aligns its causal mask and its window to the lower right, which is what a branch needs.
        output: Any = varlen_attn(
            query,
            key,
            value,
            tree.query_starts,
            tree.key_starts,
            max(tree.query_lengths),
            max(tree.key_lengths),
            scale=scaling,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=query.size(1) != key.size(1),
        )
    else:
        parts = zip(
            query.split(tree.query_lengths), key.split(tree.key_lengths), value.split(tree.key_lengths), strict=True
        )
        output = torch.cat([_attend(*branch, scaling, window) for branch in parts])
    return output.unsqueeze(0), None


def _configured_window(module: Any) -> int | None:
    """Some models put their window only in the mask, which transformers does not build for this function."""
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None)
    slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _has_flash_kernel(query: torch.Tensor, value: torch.Tensor) -> bool:
    size = query.size(-1)
    fits = query.dtype == torch.bfloat16 and size == value.size(-1) and size % 8 == 0 and size <= 256
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None, window: int | None
) -> torch.Tensor:
    """One branch, as [nodes, heads, head size]. Its keys are in order of depth, and end with its queries' own."""
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    (heads, queries, size), (key_heads, keys, _) = query.shape, key.shape
    scaling, on_cpu = scaling or size**-0.5, not query.is_cuda
    # A CPU's fused kernel gains nothing from bf16. Plain products do, but keep their weights for the backward pass.
    if on_cpu and keys <= SHORT_PATH:
        bias = query.new_zeros(queries, keys).masked_fill_(~_visible(queries, keys, window, query.device), -torch.inf)
        stacked = query.reshape(key_heads, -1, size)  # the heads that share a key head
        weights = torch.baddbmm(bias.repeat(heads // key_heads, 1), stacked, key.mT, alpha=scaling).softmax(-1)
        return (weights @ value).view(heads, queries, -1).transpose(0, 1)
    is_causal = queries == keys and not (window and window < keys)  # that flag aligns to the upper left
    mask = None if is_causal else _visible(queries, keys, window, query.device)
    inputs = (tensor.unsqueeze(0).to(torch.float32 if on_cpu else query.dtype) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        *inputs, attn_mask=mask, is_causal=is_causal, scale=scaling, enable_gqa=heads != key_heads
    )
    return output.squeeze(0).transpose(0, 1).to(query.dtype)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask


AttentionInterface.register(NAME, tree_attention)
