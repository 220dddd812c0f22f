"""The transformers engine's prefix cache: the keys and values of a tree of tokens, with each token's held once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_ROOT = 0  # The node before every first token. It also stands for padding.
SPARE_TOKENS = 64


def holds_only_keys_and_values(cache: Any) -> bool:
    """Whether a model's cache can be cut at any token. A recurrent layer's state cannot."""
    return type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers
    )


def common_length(sequences: list[list[int]]) -> int:
    """The length of the start that they all share."""
    first = min(sequences)
    last = max(sequences)  # What these two share, all that sort between them share too.
    if last[: len(first)] == first:
        return len(first)
    return next(place for place, item in enumerate(first) if item != last[place])


class PrefixCache:
    """A node for each token that has been computed. A path is the nodes of a sequence, from its first token on."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # By the parent and the id.
        self._ids = [0]  # Of each node.
        self._states: list[torch.Tensor] = []  # Each layer's keys and then its values, as [nodes, heads, head size].

    def __len__(self) -> int:
        return len(self._children)

    @property
    def held_bytes(self) -> int:
        return len(self) * sum(states[_ROOT].nbytes for states in self._states)

    def extend_path(self, path: list[int], ids: Sequence[int]) -> None:
        """Lengthen a path along `ids` as far as the cache goes. The last id stays out, since its logits are needed."""
        node: int | None = path[-1] if path else _ROOT
        for id in ids[len(path) : -1]:
            node = self._children.get((node, id))  # type: ignore[arg-type]
            if node is None:
                return
            path.append(node)

    def ids_of(self, path: list[int]) -> list[int]:
        return [self._ids[node] for node in path]

    def read(self, paths: list[list[int]]) -> DynamicCache:
        """A cache for the model, with a row for each path, padded on the left."""
        cache = DynamicCache()
        cache.layer_class_to_replicate = _GrowingLayer
        width = max(map(len, paths))
        if not width:
            return cache
        nodes = np.full((len(paths), width), _ROOT)
        for row, path in zip(nodes, paths, strict=True):
            row[width - len(path) :] = path
        index = torch.from_numpy(nodes.flatten()).to(self._states[0].device)
        for layer, states in enumerate(zip(self._states[::2], self._states[1::2], strict=True)):
            keys, values = (one.index_select(0, index).unflatten(0, nodes.shape).transpose(1, 2) for one in states)
            cache.update(keys, values, layer)
        return cache

    def write(self, cache: Any, rows: dict[int, tuple[list[int], list[int]]]) -> None:
        """Keep the ends of some rows of a model's cache. Each has a path, which is lengthened, and the ids after it."""
        first_node = len(self._ids)
        new_rows = []
        new_columns = []  # They count from the right, where all rows end.
        for row, (path, ids) in rows.items():
            node = path[-1] if path else _ROOT
            for column, id in enumerate(ids, -len(ids)):
                node = self._children.setdefault((node, id), len(self._ids))
                path.append(node)
                if node == len(self._ids):
                    self._ids.append(id)
                    new_rows.append(row)
                    new_columns.append(column)
        if not new_rows:
            return

        sources = [states for layer in cache.layers for states in (layer.keys, layer.values)]
        if not self._states:
            self._states = [source.new_zeros(1, source.size(1), source.size(3)) for source in sources]
        row_index, column_index = torch.tensor([new_rows, new_columns], device=sources[0].device)
        for place, source in enumerate(sources):
            states = self._states[place]
            if len(states) < len(self._ids):
                states = self._states[place] = _with_room(states, 0, len(self._ids) * 3 // 2)
            states[first_node : len(self._ids)] = source[row_index, :, column_index]


class _GrowingLayer(DynamicLayer):
    """A layer's cache with room to spare. transformers' own copies all of its keys and values for each new token.

    It keeps what lies beyond a sliding window too, which the model's mask hides.
    """

    _key_room: torch.Tensor  # [rows, heads, tokens and spare ones, head size]
    _value_room: torch.Tensor

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        end = start + key_states.size(2)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._key_room = key_states[:, :, :0]
            self._value_room = value_states[:, :, :0]
        if end > self._key_room.size(2):
            self._key_room = _with_room(self._key_room, 2, end + SPARE_TOKENS)
            self._value_room = _with_room(self._value_room, 2, end + SPARE_TOKENS)
        self._key_room[:, :, start:end] = key_states
        self._value_room[:, :, start:end] = value_states
        return self._show(end)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Keep some of the rows. Only those that change their place are copied."""
        count = len(beam_idx)
        places = (beam_idx != torch.arange(count, device=beam_idx.device)).nonzero()[:, 0]
        for room in (self._key_room, self._value_room):
            room[places] = room[beam_idx[places]]
        self._key_room = self._key_room[:count]
        self._value_room = self._value_room[:count]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys = self._key_room[:, :, :length]
        self.values = self._value_room[:, :, :length]
        return self.keys, self.values


def _with_room(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    """A copy that is `length` long in `dim`. What is added has no values yet."""
    shape = list(tensor.shape)
    shape[dim] = length
    longer = tensor.new_empty(shape)
    longer.narrow(dim, 0, tensor.size(dim)).copy_(tensor)
    return longer
