"""Sequence parallelism on the tree, as in Ulysses (Jacobs et al., 2023).

N ranks hold a micro-batch's nodes in N slices. Only attention mixes nodes, so around it alone they exchange their
slices of the nodes for slices of the heads. Each rank scores the tokens whose nodes it holds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verbatim.training.prefix_tree import MicroBatch
from verbatim.user_error import UserError

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def sizes_that_work(config: Any, rank_count: int) -> list[int]:
    """The values of --sequence-parallel that a model's config allows on this many ranks."""
    config = config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        return [1]  # A recurrent layer would need the state of the slice before.
    common = math.gcd(getattr(config, "num_attention_heads", 1), rank_count)
    return [size for size in range(1, common + 1) if common % size == 0]


def check_size(size: int, config: Any, rank_count: int) -> None:
    sizes = sizes_that_work(config, rank_count)
    if size not in sizes:
        raise UserError(
            f"--sequence-parallel {size} must divide the {rank_count} ranks and the model's attention heads, and the "
            f"model must have no recurrent layers. These sizes work: {', '.join(map(str, sizes))}."
        )


@cache
def _own_group(world: Any, size: int) -> Any:
    return dist.new_subgroups(size)[0]


def own_slice(batch: MicroBatch, size: int) -> MicroBatch:
    """This rank's part of a tree that it shares with its neighbours. `branches` still describes the whole."""
    group = _own_group(dist.group.WORLD, size)
    node_count = batch.input_ids.size(1)
    width = math.ceil(node_count / size)
    start = dist.get_rank(group) * width
    end = start + width

    # Each slice is padded by at least one node at the deepest position, since some rotary embeddings scale by that.
    def padded(row: Tensor, filler: int) -> Tensor:
        own = row[:, start:end]
        return torch.nn.functional.pad(own, (0, width + 1 - own.size(1)), value=filler)

    nodes = torch.arange(node_count)
    token_nodes = batch.scored_nodes[batch.parents]  # [tokens]
    is_own = (start <= token_nodes) & (token_nodes < end)
    scored_nodes, parents = (token_nodes[is_own] - start).unique(return_inverse=True)
    return replace(
        batch,
        input_ids=padded(batch.input_ids, 0),
        position_ids=padded(batch.position_ids, int(batch.position_ids.max())),
        scored_nodes=scored_nodes if len(scored_nodes) else nodes[:1],  # The head needs a gradient on every rank.
        parents=parents,
        targets=batch.targets[is_own],
        tokens=batch.tokens[is_own],
        slices=Slices(group, places=nodes + nodes // width),
    )


@dataclass
class Slices:
    group: Any
    places: Tensor  # [nodes], where each node is when the padded slices are joined

    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`attention` of all nodes, for this rank's. The tensors are [its nodes, heads, head size]."""
        size = self.group.size()
        self.places = self.places.to(query.device)
        copies = size // math.gcd(size, key.size(1))  # Ranks whose query heads share a key head each need it.
        if copies > 1:
            key = key.repeat_interleave(copies, dim=1)
            value = value.repeat_interleave(copies, dim=1)
        if sinks is not None:
            sinks = sinks.chunk(size)[self.group.rank()]
        output = attention(*map(self._own_heads, (query, key, value)), sinks)  # [nodes, own heads, head size]

        joined = output.new_zeros(size * len(query), *output.shape[1:]).index_put_((self.places,), output)
        received = _Exchange.apply(joined.unflatten(0, (size, -1)), self.group)  # [ranks, its nodes, heads each, ...]
        return received.transpose(0, 1).flatten(1, 2)

    def _own_heads(self, tensor: Tensor) -> Tensor:
        """From [its nodes, heads, head size] to [nodes, its heads, head size]."""
        by_rank = tensor.unflatten(1, (self.group.size(), -1)).transpose(0, 1)
        return _Exchange.apply(by_rank, self.group).flatten(0, 1).index_select(0, self.places)


class _Exchange(torch.autograd.Function):
    """Row i goes to rank i, and the result's row i comes from it. The gradient goes back in the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group = group
        rows = rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grads[0], ctx.group), None
