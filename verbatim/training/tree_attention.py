"""Attention over a prefix tree: each branch's new queries attend to the keys of its root path."""

import bisect
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from verbatim.training.prefix_tree import KEYS_PER_BUDGET_TOKEN, Branches

NAME = "prefix_tree"
# Without flash attention, weights are kept for the backward pass only on short paths, where they take less memory
# than the other activations. A longer path is done in blocks of queries, whose weights are computed again.
SHORT_PATH = 1024
QUERY_BLOCK = 256
# Without flash attention, a call for each branch costs more than its arithmetic if there are many, and all are tiny.
_TINY_PATH = 128
_MANY_BRANCHES = 8
_FEW_QUERIES = 4
ROUNDING_MARGIN = 4  # A start-up probe allows this many times the difference that `rounding_otherwise` makes.
# Many branches on a long path have far more keys than nodes. Above both of these, their keys are gathered a part at
# a time, and again in the backward pass, so that memory does not grow as branches times depth.
_MAX_KEYS_PER_NODE = KEYS_PER_BUDGET_TOKEN
_MAX_KEYS = 32_768
# From torch 2.12, flash attention must be told that query heads may share a key head. Before that it always allowed it.
_GROUPED_HEADS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _GROUPED_HEADS["enable_gqa"] = True


_UNSERVED_ARGUMENTS = {
    "softcap": "attention soft-capping",  # Gemma 2
    "position_bias": "a position bias",
}


class NotServed(Exception):
    """The tree would not compute this model exactly. The message says what is in the way."""


class TreeLayout:
    """What all layers need of a micro-batch's branches, worked out once."""

    def __init__(
        self, branches: Branches, two_way: Sequence[tuple[torch.Tensor, torch.Tensor]] = (), slices: Any = None
    ) -> None:
        self.slices = slices  # As in `MicroBatch`.
        self.two_way = two_way  # For each image whose tokens all see each other: its nodes, and those that they see.
        device = branches.key_nodes.device
        self.branches = branches
        self.query_lengths = branches.query_lengths
        self.key_lengths = branches.key_lengths
        self.query_starts = _starts(self.query_lengths, device)  # [branches + 1]
        self.key_starts = _starts(self.key_lengths, device)  # [branches + 1]
        # Where the branches share nothing, the keys are already in place and need no gathering.
        shares_nothing = self.query_lengths == self.key_lengths
        self.key_nodes = None if shares_nothing else branches.key_nodes  # [keys]

    @cached_property
    def parts(self) -> list["TreeLayout"]:
        """Consecutive branches whose keys are few enough to gather at once. It is empty if all of them are."""
        max_keys = max(_MAX_KEYS, _MAX_KEYS_PER_NODE * sum(self.query_lengths))
        if sum(self.key_lengths) <= max_keys:
            return []
        key_starts = [0, *accumulate(self.key_lengths)]
        parts = []
        first = 0
        while first < len(self.key_lengths):
            end = bisect.bisect_right(key_starts, key_starts[first] + max_keys) - 1
            key_nodes = self.branches.key_nodes[key_starts[first] : key_starts[end]]
            part = TreeLayout(Branches(self.query_lengths[first:end], self.key_lengths[first:end], key_nodes))
            part.key_nodes = key_nodes  # A part's keys are among those of all nodes, so they are never in place.
            parts.append(part)
            first = end
        return parts

    @property
    def is_tiny(self) -> bool:
        return len(self.key_lengths) >= _MANY_BRANCHES and max(self.key_lengths) <= _TINY_PATH

    @cached_property
    def padded(self) -> list["_Padded"]:
        """The branches as the rows of two batches. Those with very few nodes have their own, to pad less."""
        is_short = self.query_starts.diff() <= _FEW_QUERIES
        return [self._as_rows(chosen.nonzero()) for chosen in (is_short, ~is_short) if chosen.any()]

    def _as_rows(self, branches: torch.Tensor) -> "_Padded":
        """`branches` is [rows, 1]. A short row repeats its last node."""
        query_lengths = self.query_starts.diff()[branches]  # [rows, 1]
        key_lengths = self.key_starts.diff()[branches]
        query_places = torch.arange(int(query_lengths.max()), device=branches.device)  # [queries]
        key_places = torch.arange(int(key_lengths.max()), device=branches.device)  # [keys]
        own_places = query_places.minimum(query_lengths - 1)  # [rows, queries]
        depths = key_lengths - query_lengths + own_places
        return _Padded(
            queries=self.query_starts[branches] + own_places,
            keys=self.branches.key_nodes[self.key_starts[branches] + key_places.minimum(key_lengths - 1)],
            distances=depths[:, None, :, None] - key_places,
            real=(query_places < query_lengths).flatten().nonzero()[:, 0],
        )


class _Padded(NamedTuple):
    queries: torch.Tensor  # [rows, queries], their places among the branches' queries
    keys: torch.Tensor  # [rows, keys], their nodes
    distances: torch.Tensor  # [rows, 1, queries, keys], how far each key lies before each query
    real: torch.Tensor  # the flat places of the queries that are no padding


def _starts(lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


@torch.compiler.disable  # Its loops follow the tree, and flash attention is one kernel already.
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
    """The attention function for transformers: from [1, heads, nodes, head size] to [1, nodes, heads, head size]."""
    if tree is None or attention_mask is not None:
        raise NotServed("its own attention masks")
    for name, feature in _UNSERVED_ARGUMENTS.items():
        if kwargs.get(name) is not None:
            raise NotServed(feature)
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    sinks = kwargs.get("s_aux")  # [heads], in gpt-oss

    query = query.squeeze(0).transpose(0, 1)  # [nodes, heads, head size]
    key = key.squeeze(0).transpose(0, 1)  # [nodes, key heads, head size]
    value = value.squeeze(0).transpose(0, 1)
    attend = partial(_attend_tree, tree, scaling, window)
    output = tree.slices.attend(attend, query, key, value, sinks) if tree.slices else attend(query, key, value, sinks)
    return output.unsqueeze(0), None


def _attend_tree(
    tree: TreeLayout,
    scaling: float | None,
    window: int | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    attend = partial(_attend_branches, scaling=scaling, window=window, sinks=sinks)
    if tree.parts:
        outputs = []
        queries = query.split([sum(part.query_lengths) for part in tree.parts])
        for part_query, part in zip(queries, tree.parts, strict=True):
            outputs.append(checkpoint(attend, part_query, key, value, part, use_reentrant=False))
        output = torch.cat(outputs)
    else:
        output = attend(query, key, value, tree)

    if tree.two_way:
        attend_image = partial(_attend_image, scaling=scaling or query.size(-1) ** -0.5, window=window, sinks=sinks)
        images = [checkpoint(attend_image, query, key, value, *nodes, use_reentrant=False) for nodes in tree.two_way]
        output = output.index_copy(0, torch.cat([nodes for nodes, _ in tree.two_way]), torch.cat(images))
    return output


def _attend_image(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, nodes: torch.Tensor, seen: torch.Tensor, **options: Any
) -> torch.Tensor:
    return _attend_block(query[nodes], key[seen], value[seen], is_causal=False, **options)


def _attend_branches(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tree: TreeLayout,
    scaling: float | None,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The output of some branches. `query` has their nodes, and `key` and `value` have all nodes."""
    if tree.is_tiny and sinks is None and not _has_flash_kernel(query, value):
        outputs = torch.cat([_attend_padded(query, key, value, rows, scaling, window) for rows in tree.padded])
        places = torch.cat([rows.queries.flatten()[rows.real] for rows in tree.padded])
        return outputs.index_select(0, places.argsort())

    if tree.key_nodes is not None:
        # One gather serves all branches. A slice for each would cost a full-size gradient for each.
        key = key.index_select(0, tree.key_nodes)  # [keys, key heads, head size]
        value = value.index_select(0, tree.key_nodes)

    if _has_flash_kernel(query, value):
        output = _attend_with_flash(query, key, value, tree, scaling, window, sinks)
    else:
        queries = query.split(tree.query_lengths)
        keys = key.split(tree.key_lengths)
        values = value.split(tree.key_lengths)
        branches = zip(queries, keys, values, strict=True)
        output = torch.cat([_attend(*branch, scaling, window, sinks) for branch in branches])
    return output


@contextmanager
def noting_obstacles() -> Iterator[list[str]]:
    """Collect the causes of NotServed in place of raising it, which would leave FSDP in the middle of a pass."""
    obstacles: list[str] = []

    def attend(
        module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **kwargs: Any
    ) -> Any:
        try:
            return tree_attention(module, query, key, value, *rest, **kwargs)
        except NotServed as error:
            obstacles.append(str(error))
            rows, heads, nodes, _ = query.shape
            return query.new_zeros(rows, nodes, heads, value.size(-1)), None

    AttentionInterface.register(NAME, attend)
    try:
        yield obstacles
    finally:
        AttentionInterface.register(NAME, tree_attention)


def rounding_otherwise(model: Any) -> Any:
    """A context in which every other number of the embeddings moves by its last bit, to show what rounding can do."""

    def nudge(module: Any, inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
        nudged = embeddings.clone()
        nudged[..., ::2] *= 1 + torch.finfo(embeddings.dtype).eps
        return nudged

    return model.get_input_embeddings().register_forward_hook(nudge)


def _configured_window(module: Any) -> int | None:
    """The layer's window in its config. PhiMoE, for one, puts it only in the mask, which is not built for a tree."""
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def _has_flash_kernel(query: torch.Tensor, value: torch.Tensor) -> bool:
    if not query.is_cuda or query.dtype != torch.bfloat16:
        return False
    head_size = query.size(-1)
    size_fits = head_size == value.size(-1) and head_size % 8 == 0 and head_size <= 256
    return size_fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _attend_with_flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tree: TreeLayout,
    scaling: float | None,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """All branches in one call. The kernel aligns its causal mask and its window to the lower right, as they need."""
    keys_behind = window - 1 if window else -1  # -1 sets no limit.
    lengths = (tree.query_starts, tree.key_starts, max(tree.query_lengths), max(tree.key_lengths))
    options: dict[str, Any] = {"scale": scaling, "window_size": (keys_behind, 0), **_GROUPED_HEADS}
    if sinks is not None:
        return FlashWithSinks.apply(query, key, value, sinks, varlen_attn, lengths, options)
    output: Any = varlen_attn(query, key, value, *lengths, **options)
    return output


def _attend_padded(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    padded: _Padded,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    """Many branches in one call, each as a row of a batch."""

    def as_rows(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """[rows, heads, places, head size]"""
        return tensor.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)

    is_seen = padded.distances >= 0
    if window:
        is_seen &= padded.distances < window
    rows = (as_rows(query, padded.queries), as_rows(key, padded.keys), as_rows(value, padded.keys))
    output = torch.nn.functional.scaled_dot_product_attention(*rows, is_seen, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, padded.real)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    window: int | None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """One branch, as [nodes, heads, head size]. Its keys are in order of depth, and end with its queries' own."""
    attend = partial(_attend_block, scaling=scaling or query.size(-1) ** -0.5, window=window, sinks=sinks)
    if len(key) <= SHORT_PATH:
        return attend(query, key, value)
    outputs = []
    depth = len(key) - len(query)  # Of the block's first query.
    for block in query.split(QUERY_BLOCK):
        start = max(0, depth + 1 - window) if window else 0
        end = depth + len(block)
        outputs.append(checkpoint(attend, block, key[start:end], value[start:end], use_reentrant=False))
        depth = end
    return torch.cat(outputs)


def _attend_block(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float,
    window: int | None,
    sinks: torch.Tensor | None,
    is_causal: bool = True,
) -> torch.Tensor:
    """A block of queries' output, by plain products, since on a CPU torch's fused kernel gains nothing from bf16."""
    queries, heads, head_size = query.shape
    keys, key_heads, _ = key.shape
    hidden = query.new_full((queries, keys), -torch.inf)
    mask = hidden.triu(keys - queries + 1 if is_causal else keys)  # It is aligned to the lower right.
    if window:
        mask += hidden.tril(keys - queries - window)

    # The heads that share a key head are stacked, as more rows of one product.
    mask = mask.repeat(heads // key_heads, 1)  # [rows, keys]
    query = query.transpose(0, 1).reshape(key_heads, -1, head_size)  # [key heads, rows, head size]
    key = key.permute(1, 2, 0)  # [key heads, head size, keys]
    top: torch.Tensor | float = 0.0
    if query.dtype == torch.bfloat16:
        # Scores can be in the hundreds, too coarse in bf16. With each row's maximum taken off inside the product,
        # which sums in fp32, those that matter are rounded near zero.
        top = torch.baddbmm(mask, query.detach(), key.detach(), alpha=scaling).amax(-1, keepdim=True)
        mask = mask - top
    scores = torch.baddbmm(mask, query, key, alpha=scaling)  # [key heads, rows, keys]
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        # A sink takes its share of the softmax, and has no value.
        sink_scores = sinks[:, None].expand(heads, queries).reshape(key_heads, -1, 1) - top  # [key heads, rows, 1]
        weights = torch.cat([scores, sink_scores.to(scores.dtype)], -1).softmax(-1)[..., :-1]
    output = weights @ value.transpose(0, 1)  # [key heads, rows, head size]
    return output.view(heads, queries, -1).transpose(0, 1)


AttentionInterface.register(NAME, tree_attention)


# ---- Attention sinks, as gpt-oss has them, with torch's flash kernel, which does not know of them ----
#
# A sink is one more score in each softmax, with no value. So it only scales the output down, by the share of the
# weight that it takes.


class FlashWithSinks(torch.autograd.Function):
    """Flash attention with sinks. Autograd alone is wrong, as `varlen_attn` drops its log-sum-exp's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,  # [nodes, heads, head size]
        key: torch.Tensor,  # [keys, key heads, head size]
        value: torch.Tensor,
        sinks: torch.Tensor,  # [heads]
        flash: Callable[..., Any],  # `varlen_attn`
        lengths: tuple[Any, ...],  # Its arguments that say where each branch's queries and keys are.
        options: dict[str, Any],  # Its keyword arguments.
    ) -> torch.Tensor:
        output, log_total = flash(query, key, value, *lengths, return_aux=AuxRequest(lse=True), **options)
        log_total_with_sink = torch.logaddexp(log_total, sinks.float()[:, None])  # [heads, nodes]
        kept_share = (log_total - log_total_with_sink).exp()
        output = (output * kept_share.T[:, :, None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, log_total_with_sink)
        ctx.lengths = lengths
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, log_total_with_sink = ctx.saved_tensors
        output_grad = grads[0].contiguous()  # [nodes, heads, head size]
        window = ctx.options["window_size"]
        is_causal = window == (-1, 0)  # As `varlen_attn` decides it.
        rng_state = torch.zeros(2, dtype=torch.uint64, device=query.device)  # Only dropout would read it.
        # The kernel rebuilds the weights from the total that it is given, so with the sink in that total it is exact.
        query_grad, key_grad, value_grad = torch.ops.torch_attn._varlen_attn_backward(
            output_grad,
            query,
            key,
            value,
            output,
            log_total_with_sink,
            *ctx.lengths,
            is_causal,
            rng_state,
            ctx.options["scale"],
            list(window),
        )
        sink_share = (sinks.float()[:, None] - log_total_with_sink).exp()  # [heads, nodes]
        grad_along_output = (output_grad.float() * output).sum(-1).T  # [heads, nodes]
        sinks_grad = -(sink_share * grad_along_output).sum(-1)
        return query_grad, key_grad, value_grad, sinks_grad.to(sinks.dtype), None, None, None
