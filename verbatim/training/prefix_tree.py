"""Turns to micro-batches. Turns are merged into a token tree, so that a shared prefix is computed once.

Only compute is shared. Each sampled token stays its own (node, target) pair, where the node is the token before it.

`build_paths` makes the tree, `deal` cuts it into runs of paths for each rank, and `pack` makes a run into tensors.
"""

import bisect
import copy
import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from episode import Turn, TurnIds, count_common

# Attention gathers a copy of each branch's root path. Those keys weigh far less than new tokens, but not nothing.
KEYS_PER_BUDGET_TOKEN = 8
# A prefix of this many tokens is worth going over the budget for. A shorter one costs little to compute again.
_LONG_PREFIX = 512
# Attention gathers keys a part at a time, so only their indices set a limit. These take 256 MiB.
_MOST_KEYS = 2**25
_SORTED_AT_ONCE = 256  # contexts
_FIRST_IMAGE_KEY = 2**31

PlacedTurn = tuple[int, Turn]  # with the index of its first sampled token among all of the step's


@dataclass
class Path:
    """A path of the tree, from the root to a leaf. Its ids are written out only on the rank that packs it."""

    last: TurnIds  # those of its deepest turn
    shared: int  # how many ids it has in common with the path before it
    turns: list[PlacedTurn]  # those whose contexts lie on it

    @property
    def length(self) -> int:
        return self.last.context_length

    def ids_from(self, start: int) -> np.ndarray:
        return np.frombuffer(self.last.between(start, self.length), np.uint32)


@dataclass
class Branches:
    """A tree's shape: branch i has `query_lengths[i]` new nodes, and sees the `key_lengths[i]` of its root path."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_nodes: torch.Tensor  # [sum of key_lengths], the root paths, one after another


@dataclass
class MicroBatch:
    input_ids: torch.Tensor  # [1, nodes], or [rows, width] when there are no `branches`
    position_ids: torch.Tensor  # the same shape
    branches: Branches | None
    scored_nodes: torch.Tensor  # [scored], the nodes whose outputs are needed, as indices into the flattened input
    # These have an entry for each sampled token, and are sorted by `parents`.
    parents: torch.Tensor  # [tokens], its node, as an index into `scored_nodes`
    targets: torch.Tensor  # [tokens], its id
    tokens: torch.Tensor  # [tokens], its index among all of the step's
    images: list[tuple[Any, np.ndarray]] = field(default_factory=list)  # each picture with its nodes, in their order
    image_inputs: Any = None  # a `verbatim.vision.ImageInputs`, which gives them to the model
    slices: Any = None  # a `verbatim.training.sequence_parallel.Slices`, if the inputs are one rank's part of the tree

    def root_paths(self) -> list[np.ndarray]:
        """For each path or row, its nodes from the root on, as indices into the flattened input."""
        if self.branches:
            ends = np.cumsum(self.branches.key_lengths)
            return np.split(self.branches.key_nodes.cpu().numpy(), ends[:-1])
        return list(np.arange(self.input_ids.numel()).reshape(self.input_ids.shape))

    def to(self, device: torch.device) -> "MicroBatch":
        branches = self.branches and replace(self.branches, key_nodes=self.branches.key_nodes.to(device))
        return MicroBatch(
            input_ids=self.input_ids.to(device),
            position_ids=self.position_ids.to(device),
            branches=branches,
            scored_nodes=self.scored_nodes.to(device),
            parents=self.parents.to(device),
            targets=self.targets.to(device),
            tokens=self.tokens.to(device),
            images=self.images,
            slices=self.slices,
        )


class _SizedRun(NamedTuple):
    tokens: int  # how many a forward pass over it computes
    paths: list[Path]


@dataclass
class _Segment:
    """The part of a micro-batch's input that one path adds."""

    ids: np.ndarray  # [new nodes]
    positions: np.ndarray  # [new nodes]
    root_path: np.ndarray  # [shared + new nodes], the node at each position, as an index into the flattened input


def build_paths(turns: Sequence[PlacedTurn]) -> list[Path]:
    """The paths in depth-first order, which is that of their sorted contexts. A last sampled id needs no node."""
    pictures = sorted({span.picture for _, turn in turns for span in turn.images or ()})
    context_of = partial(_context, {picture: _FIRST_IMAGE_KEY + number for number, picture in enumerate(pictures)})
    # All contexts together can have gigabytes. So a few are sorted at a time, and the merge holds one of each few.
    chains = _chains(turns)
    starts = range(0, len(chains), _SORTED_AT_ONCE)
    parts = [sorted(chains[start : start + _SORTED_AT_ONCE], key=context_of) for start in starts]
    with_contexts = [zip(map(context_of, part), part, strict=True) for part in parts]

    paths: list[Path] = []
    before = b""
    for context, chain in heapq.merge(*with_contexts, key=itemgetter(0)):
        _, last = chain[-1]
        shared = count_common(before, context)
        if paths and shared == paths[-1].length:
            paths[-1].last = last.ids
            paths[-1].turns += chain
        else:
            paths.append(Path(last.ids, shared, chain))
        before = context
    return paths


def _chains(turns: Sequence[PlacedTurn]) -> list[list[PlacedTurn]]:
    """Runs of turns that each extend the one before. They lie on one path, so only the last of each is sorted."""
    chains: list[list[PlacedTurn]] = []
    before = None
    for placed in turns:
        _, turn = placed
        if before is None or not _extends(turn, before):
            chains.append([])
        chains[-1].append(placed)
        before = turn
    return chains


def _extends(turn: Turn, before: Turn) -> bool:
    length = before.ids.context_length
    keeps_ids = turn.ids.before is before.ids and turn.ids.kept >= length
    return keeps_ids and [span for span in turn.images or () if span.start < length] == list(before.images or ())


def _context(image_keys: dict[Any, int], chain: list[PlacedTurn]) -> bytes:
    """The ids to sort a chain by. Each image has one of its own, beyond any vocabulary, so that two of a size part."""
    _, turn = chain[-1]
    ids = np.frombuffer(turn.ids.between(0, turn.ids.context_length), np.uint32)
    keys = ids.astype(">u4")  # With the highest byte first, bytes sort as numbers do.
    for picture, start, end in turn.images or ():
        keys[start:end] = image_keys[picture]
    return keys.tobytes()


def cut(paths: list[Path], budget: int, as_tree: bool) -> list[_SizedRun]:
    """Runs of paths, with the tokens that each computes. On the tree, a larger budget never computes more in all."""
    cut_within, most = _cutter(paths, budget, as_tree)
    return cut_within(most)


def deal(paths: list[Path], budget: int, as_tree: bool, rank_count: int) -> list[list[list[Path]]]:
    """Each rank's runs: equally many, and about equally large. An empty run is a filler."""
    cut_within, most = _cutter(paths, budget, as_tree)
    sized_runs = cut_within(most)
    if rank_count > 1:
        # Ranks wait for each other at every layer, so even out the runs, as far as that needs no further round.
        places = math.ceil(len(sized_runs) / rank_count) * rank_count
        smallest = bisect.bisect_left(range(most), True, key=lambda size: len(cut_within(size)) <= places)
        sized_runs = cut_within(smallest)
    runs = [run.paths for run in sorted(sized_runs, key=lambda run: -run.tokens)]
    while len(runs) % rank_count:
        runs.append([])
    return [runs[rank::rank_count] for rank in range(rank_count)]


def most_nodes(micro_batch_tokens: int, context: int) -> int:
    """The most nodes of a micro-batch, if the longest path has `context`.

    That path is computed whole in any case. Its branches need room beside it, or each would compute it again.
    """
    room_for_branches = max(min(micro_batch_tokens, context) // 2, context // 4)
    return max(micro_batch_tokens, context + room_for_branches)


def pack(run: list[Path], as_tree: bool, device: torch.device) -> MicroBatch:
    """One run as a tree in a single row, or else as a row for each path, padded on the right."""
    if not run:
        run = [Path(Turn.of([0, 0], []).ids, 0, [])]  # a filler
    segments = _tree_segments(run) if as_tree else _padded_segments(run)

    # Each list starts with an empty array, so that a filler's can be concatenated too.
    nodes = [np.zeros(0, np.int64)]
    targets = [np.zeros(0, np.int64)]
    tokens = [np.zeros(0, np.int64)]
    images = {}  # by their first node
    for path, segment in zip(run, segments, strict=True):
        for first_token, turn in path.turns:
            for picture, start, end in turn.images or ():
                images[int(segment.root_path[start])] = (picture, segment.root_path[start:end])
            ids = turn.ids
            offsets = np.arange(ids.length - ids.prompt_length)
            last_prompt_position = ids.prompt_length - 1  # its node predicts the first sampled id
            nodes.append(segment.root_path[last_prompt_position + offsets])
            targets.append(np.frombuffer(ids.sampled(), np.uint32))
            tokens.append(first_token + offsets)
    scored_nodes, parents = np.unique(np.concatenate(nodes), return_inverse=True)
    order = np.argsort(parents, kind="stable")
    if len(scored_nodes) == 0:
        scored_nodes = np.zeros(1, np.int64)  # A filler scores nothing, but the head needs a gradient on every rank.

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(device)

    if as_tree:
        rows = 1
        branches = Branches(
            query_lengths=[len(segment.ids) for segment in segments],
            key_lengths=[len(segment.root_path) for segment in segments],
            key_nodes=tensor(np.concatenate([segment.root_path for segment in segments])),
        )
    else:
        rows = len(run)
        branches = None
    return MicroBatch(
        input_ids=tensor(np.concatenate([segment.ids for segment in segments])).view(rows, -1),
        position_ids=tensor(np.concatenate([segment.positions for segment in segments])).view(rows, -1),
        branches=branches,
        scored_nodes=tensor(scored_nodes),
        parents=tensor(parents[order]),
        targets=tensor(np.concatenate(targets)[order]),
        tokens=tensor(np.concatenate(tokens)[order]),
        images=[images[node] for node in sorted(images)],
    )


def _tree_segments(run: list[Path]) -> list[_Segment]:
    """A segment for each path, with only the ids that it does not share with the path before it."""
    segments: list[_Segment] = []
    root_path = np.zeros(0, np.int64)
    node_count = 0
    for path in run:
        shared = path.shared if segments else 0  # the first path's neighbour is in another run
        new_ids = path.ids_from(shared)
        offsets = np.arange(len(new_ids))
        root_path = np.concatenate([root_path[:shared], node_count + offsets])
        segments.append(_Segment(new_ids, shared + offsets, root_path))
        node_count += len(new_ids)
    return segments


def _padded_segments(run: list[Path]) -> list[_Segment]:
    """A segment for each path, which is a whole row."""
    width = max(path.length for path in run)
    positions = np.arange(width)
    segments = []
    for row, path in enumerate(run):
        ids = np.pad(path.ids_from(0), (0, width - path.length))
        segments.append(_Segment(ids, positions, row * width + positions))
    return segments


# ---- Cutting the tree into runs. Each cut computes again what the paths on its two sides share ----


def _cutter(paths: list[Path], budget: int, as_tree: bool) -> tuple[Callable[[int], list[_SizedRun]], int]:
    """A function from the most tokens of a run to the runs, and the most that `budget` allows."""
    lengths = [path.length for path in paths]
    if not as_tree:
        return partial(_cut_rows, paths), budget
    line = _longest_first(lengths, [path.shared for path in paths])
    return partial(_cut_tree, paths, line, budget), most_nodes(budget, max(lengths, default=0))


def _cut_rows(paths: list[Path], most: int) -> list[_SizedRun]:
    """Rows of like length go together, since each is padded to the longest."""
    longest_first = sorted(paths, key=lambda path: -path.length)
    runs = []
    start = 0
    while start < len(paths):
        width = longest_first[start].length
        rows = longest_first[start : start + max(1, most // width)]
        runs.append(_SizedRun(width * len(rows), rows))
        start += len(rows)
    return runs


class _Line(NamedTuple):
    """The paths in the order in which they are cut."""

    indices: list[int]  # their places in the depth-first order
    shared: list[int]  # how many ids each has in common with the one before it in this line
    lengths: list[int]


class _Subtree(NamedTuple):
    indices: list[int]  # of its paths, with the longest first
    shared: int  # with the subtree before it


def _longest_first(lengths: list[int], shared: list[int]) -> _Line:
    """A depth-first order that takes the longer way at each fork.

    A long path is then followed by its deepest branches, and those that are left over need only a short part of it.
    """
    shared_in_line = [0] * len(lengths)
    stack: list[_Subtree] = []

    def join_forks_from(depth: int) -> None:
        while len(stack) > 1 and stack[-1].shared >= depth:
            right = stack.pop()
            left = stack.pop()
            first, second = sorted((left.indices, right.indices), key=lambda indices: -lengths[indices[0]])
            shared_in_line[second[0]] = right.shared
            first += second
            stack.append(_Subtree(first, left.shared))

    for index, depth in enumerate(shared):
        join_forks_from(depth)
        stack.append(_Subtree([index], depth))
    join_forks_from(0)
    indices = stack[0].indices if stack else []
    return _Line(indices, [shared_in_line[index] for index in indices], [lengths[index] for index in indices])


def _cut_tree(paths: list[Path], line: _Line, budget: int, most: int) -> list[_SizedRun]:
    shared = np.array([path.shared for path in paths])
    runs = []
    for start, end in _cheapest_stretches(line, min(budget, most), most):
        indices = sorted(line.indices[start:end])
        run = [paths[indices[0]]]
        for before, index in pairwise(indices):
            path = paths[index]
            if index > before + 1:  # Its neighbour has gone to another run.
                path = copy.copy(path)
                path.shared = int(shared[before + 1 : index + 1].min())
            run.append(path)
        runs.append(_SizedRun(sum(line.lengths[start:end]) - sum(line.shared[start + 1 : end]), run))
    return runs


def _cheapest_stretches(line: _Line, budget: int, most: int) -> list[tuple[int, int]]:
    """The division of the line that computes the fewest tokens again, and of those the one with the fewest runs.

    A stretch has up to `budget` nodes, or up to `most` if all of its paths share a long prefix.
    """
    keys = [0, *accumulate(line.lengths)]
    saved = [0, *accumulate(line.shared)]
    last_short_prefix = 0

    def fits(start: int, end: int) -> bool:
        own_keys = keys[end] - keys[start]
        nodes = own_keys - (saved[end] - saved[start + 1])
        limit = most if start >= last_short_prefix else budget
        return end == start + 1 or (nodes <= limit and own_keys <= _MOST_KEYS)

    cost = (0, 0)  # the tokens computed again and the runs, of the best division of the paths so far
    starts: deque[tuple[tuple[int, int], int]] = deque()  # where its last run could start, cheapest first
    best_start = []  # of the run that ends with each path
    for place, shared in enumerate(line.shared):
        if shared < _LONG_PREFIX:
            last_short_prefix = place
        cost_from_here = (cost[0] + shared, cost[1] + 1)
        while starts and starts[-1][0] >= cost_from_here:
            starts.pop()
        starts.append((cost_from_here, place))
        while not fits(starts[0][1], place + 1):
            starts.popleft()
        cost, start = starts[0]
        best_start.append(start)

    stretches = []
    end = len(best_start)
    while end:
        stretches.append((best_start[end - 1], end))
        end = best_start[end - 1]
    return stretches[::-1]
