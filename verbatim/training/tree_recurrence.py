"""Gated-delta and short-convolution layers on the prefix tree, for hybrids such as Qwen3.5, Qwen3-Next and LFM2.

Such a layer mixes tokens only inside two functions of its modeling file. transformers has no registry for them, as it
has for attention, so they are wrapped in place. A call that brings no tree goes straight to the original, which is
the kernel from `fla` or `causal_conv1d` if that is installed, and else plain torch.
"""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from verbatim.console import say
from verbatim.training.prefix_tree import Branches

CHUNK = 64  # The delta rule works through a sequence this many tokens at a time.
_STRETCH = 8 * CHUNK

_CONVOLUTION = "causal_conv1d_fn"
_DELTA_RULE = "torch_chunk_gated_delta_rule"
# Kimi Linear also has "linear_attention" layers, but they call another function, so it stays on rows.
_FUNCTION_OF_LAYER = {"conv": _CONVOLUTION, "linear_attention": _DELTA_RULE}


def served_layers(model: Any) -> set[str]:
    """The types of recurrent layer whose functions the model's modeling files have."""
    files = _modeling_files(model)
    served = set()
    for layer_type, function in _FUNCTION_OF_LAYER.items():
        if any(hasattr(file, function) for file in files):
            served.add(layer_type)
    return served


def install(model: Any) -> None:
    """Make the model's recurrent layers follow the tree in each forward pass that is given one."""
    for file in _modeling_files(model):
        for name, on_tree in ((_CONVOLUTION, _convolve), (_DELTA_RULE, _apply_delta_rule)):
            original = getattr(file, name, None)
            if original and not isinstance(original, _Switch):
                setattr(file, name, _Switch(original, on_tree))
    model.base_model.register_forward_pre_hook(_send_layout, with_kwargs=True)


def _modeling_files(model: Any) -> list[Any]:
    names = {type(module).__module__ for module in model.modules()}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]


def _send_layout(backbone: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Add the layout to a forward pass, as `seq_idx`: the only keyword that LFM2 hands down to its convolution."""
    if "tree" in kwargs:
        kwargs = {**kwargs, "seq_idx": _Layout(kwargs["tree"].branches)}
    return args, kwargs


class _Switch:
    """Stands in a modeling file in place of one of its functions."""

    def __init__(self, original: Callable[..., Any], on_tree: Callable[..., Any]) -> None:
        self.original = original
        self.on_tree = on_tree

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("seq_idx"), _Layout):
            return self.original(*args, **kwargs)
        layout = kwargs.pop("seq_idx")
        return self.on_tree(self.original, layout, *args, **kwargs)


@dataclass
class _Windows:
    """The convolution's input: one row, in which each branch's new nodes follow their last few ancestors."""

    nodes: torch.Tensor  # [places], the node at each place
    before_root: torch.Tensor  # [places], true where the root path has no such ancestor
    own_places: torch.Tensor  # [nodes], where each node's output is


@dataclass(eq=False)
class _Piece:
    """A stretch of a branch's root path. It starts at a chunk's edge, from the state in which `parent` ends."""

    branch: int
    start: int  # The depth of its first node.
    length: int
    parent: "_Piece | None"
    level: int  # How many pieces lie between it and the root.


@dataclass
class _Call:
    """Pieces that go through the delta rule together, as rows padded on the right."""

    pieces: list[_Piece]
    width: int


@dataclass
class _Schedule:
    """The delta rule's input: the rows of all calls, one after another."""

    calls: list[_Call]  # A piece's call comes after its parent's.
    nodes: torch.Tensor  # [places], the node at each place
    is_padding: torch.Tensor  # [places]
    own_places: torch.Tensor  # [nodes], where each node's output is


class _Layout:
    """Where the recurrent layers find their inputs. The first layer works it out, and the others use it again."""

    def __init__(self, branches: Branches) -> None:
        self.key_nodes = branches.key_nodes
        self.lengths = branches.key_lengths  # Of each branch's root path.
        self.path_starts = [0, *accumulate(self.lengths)]  # Where each root path is in `key_nodes`.
        # The depth of each branch's first new node.
        self.forks = [length - new for length, new in zip(self.lengths, branches.query_lengths, strict=True)]
        self._windows: dict[int, _Windows] = {}

    def windows(self, ancestors: int) -> _Windows:
        if ancestors not in self._windows:
            self._windows[ancestors] = self._make_windows(ancestors)
        return self._windows[ancestors]

    def _make_windows(self, ancestors: int) -> _Windows:
        keys = []
        before_root = []
        is_own = []
        for branch, fork in enumerate(self.forks):
            depths = np.arange(fork - ancestors, self.lengths[branch])
            keys.append(self.path_starts[branch] + depths.clip(min=0))
            before_root.append(depths < 0)
            is_own.append(depths >= fork)
        return _Windows(
            nodes=self.key_nodes[self._tensor(np.concatenate(keys))],
            before_root=self._tensor(np.concatenate(before_root)),
            own_places=self._tensor(np.flatnonzero(np.concatenate(is_own))),
        )

    @cached_property
    def schedule(self) -> _Schedule:
        calls = _group_into_calls(_cut_into_pieces(self.forks, self.lengths))
        keys = []
        is_padding = []
        is_own = []
        for call in calls:
            for piece in call.pieces:
                depths = piece.start + np.arange(call.width)
                last_depth = piece.start + piece.length - 1
                keys.append(self.path_starts[piece.branch] + depths.clip(max=last_depth))
                is_padding.append(depths > last_depth)
                is_own.append((depths >= self.forks[piece.branch]) & (depths <= last_depth))
        all_keys = np.concatenate(keys)  # [places], as indices into `key_nodes`
        own_places = np.flatnonzero(np.concatenate(is_own))
        in_node_order = all_keys[own_places].argsort()  # `key_nodes` has the branches' new nodes in order.
        return _Schedule(
            calls=calls,
            nodes=self.key_nodes[self._tensor(all_keys)],
            is_padding=self._tensor(np.concatenate(is_padding)),
            own_places=self._tensor(own_places[in_node_order]),
        )

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.key_nodes.device)


def _cut_into_pieces(forks: list[int], lengths: list[int]) -> list[_Piece]:
    """Start each branch at the last chunk's edge before its fork, and cut the branch that leads there at that edge.

    That repeats less than a chunk for each branch. In return, forks that lie close together share one cut, so a path
    has no more pieces than chunks, and those chunks are the same as in a plain pass.
    """
    starts = [fork - fork % CHUNK for fork in forks]
    edges = [{start, length} for start, length in zip(starts, lengths, strict=True)]
    sources = {}  # For each branch that starts below the root, the branch that has the node just before its start.
    for branch, start in enumerate(starts):
        if start == 0:
            continue
        source = branch - 1
        while forks[source] >= start:  # The branches are in depth-first order.
            source -= 1
        sources[branch] = source
        edges[source].add(start)

    pieces: dict[tuple[int, int], _Piece] = {}  # By branch, and by the depth at which they end.
    for branch, branch_start in enumerate(starts):
        parent = pieces[sources[branch], branch_start] if branch in sources else None
        for start, end in pairwise(sorted(edges[branch])):
            level = parent.level + 1 if parent else 0
            piece = _Piece(branch, start, end - start, parent, level)
            pieces[branch, end] = piece
            parent = piece
    return list(pieces.values())


def _group_into_calls(pieces: list[_Piece]) -> list[_Call]:
    """The calls, of pieces that are on one level and about equally long, so padding at most doubles their chunks."""
    groups = defaultdict(list)
    for piece in pieces:
        size_class = ((piece.length - 1) // CHUNK).bit_length()  # 1 chunk, 2 chunks, up to 4, up to 8 and so on.
        groups[piece.level, size_class].append(piece)
    calls = []
    for key in sorted(groups):
        width = max(piece.length for piece in groups[key])
        calls.append(_Call(groups[key], width))
    return calls


def _convolve(
    original: Callable[..., Any],
    layout: _Layout,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """The convolution on a tree. It takes and returns [1, channels, nodes]. `weight` is [channels, kernel size]."""
    windows = layout.windows(ancestors=weight.size(-1) - 1)
    inputs = hidden_states.mT.index_select(1, windows.nodes)  # [1, places, channels]
    inputs = inputs.masked_fill(windows.before_root[:, None], 0)
    outputs = original(inputs.mT, weight, *args, **kwargs)  # [1, channels, places]
    return outputs.mT.index_select(1, windows.own_places).mT


def _apply_delta_rule(
    original: Callable[..., Any],
    layout: _Layout,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """The delta rule on a tree, as [1, nodes, heads, head size]. Log-decay `g` and rate `beta` lack the last axis."""
    schedule = layout.schedule
    # One gather serves all calls. A gather for each would cost a full-size gradient for each.
    query, key, value, g, beta = (x.squeeze(0).index_select(0, schedule.nodes) for x in (query, key, value, g, beta))
    # Padding neither decays the state nor writes to it.
    g = g.masked_fill(schedule.is_padding[:, None], 0)
    beta = beta.masked_fill(schedule.is_padding[:, None], 0)
    sizes = [len(call.pieces) * call.width for call in schedule.calls]
    inputs_by_call = zip(*(x.split(sizes) for x in (query, key, value, g, beta)), strict=True)

    outputs = []
    final_states: dict[_Piece, torch.Tensor] = {}  # Each is [heads, key size, value size].
    for call, inputs in zip(schedule.calls, inputs_by_call, strict=True):
        query, key, value, g, beta = (x.unflatten(0, (-1, call.width)) for x in inputs)  # [pieces, width, ...]
        parent_states = [final_states[piece.parent] for piece in call.pieces if piece.parent]
        kwargs["initial_state"] = torch.stack(parent_states) if parent_states else None
        kwargs["output_final_state"] = True
        output, states = _in_linear_memory(original, query, key, value, g, beta, **kwargs)
        outputs.append(output.flatten(0, 1))
        final_states.update(zip(call.pieces, states.unbind(), strict=True))
    return torch.cat(outputs).index_select(0, schedule.own_places).unsqueeze(0), None


def _in_linear_memory(original: Callable[..., Any], *inputs: torch.Tensor, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    """The delta rule of [rows, width, ...]. In plain torch, each chunk's backward pass costs as much as the whole row.

    So a row is then computed a stretch at a time, of which only the inputs and the first state are kept.
    """

    def apply(state: Any, query: Any, key: Any, value: Any, g: Any, beta: Any) -> Any:
        return original(query, key, value, g=g, beta=beta, **kwargs | {"initial_state": state})

    state = kwargs["initial_state"]
    if inputs[0].is_cuda and _has_fast_kernels():
        return apply(state, *inputs)
    outputs = []
    for stretch in zip(*(x.split(_STRETCH, dim=1) for x in inputs), strict=True):
        output, state = checkpoint(apply, state, *stretch, use_reentrant=False)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


@cache
def _has_fast_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


def note_missing_kernels(model: Any) -> None:
    """For a GPU, where transformers would fall back on plain torch in silence."""
    if "linear_attention" in served_layers(model) and not _has_fast_kernels():
        say("note: the model's gated-delta layers run in plain torch, which is slow. Run: pip install fla-core")
