"""Sorting a step's turns by their ids, at a cost that grows with what each adds and not with its whole prompt."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from episode import ImageSpan
from verbatim.compact_ids import ID_BYTES, CompactIds, count_common, to_bytes
from verbatim.garbage import without_garbage_collection

_FIRST_IMAGE_KEY = 2**31


class TurnOrder(NamedTuple):
    """A turn's context is all of its ids but the last, which is a target only."""

    indices: list[int]  # The turns in order of their contexts, which is the depth-first order of their tree.
    shared: list[int]  # For each of those, how many ids its context has in common with the one before.


class _Node:
    """A place in the tree where a context ends, or where two part."""

    __slots__ = ("children", "depth", "ids", "parent", "turns")

    def __init__(self, parent: int, depth: int, ids: CompactIds) -> None:
        self.parent = parent  # Nodes name each other by their numbers, so that they form no cycle to collect.
        self.depth = depth
        self.ids = ids  # Any that pass through it.
        self.children: dict[int, int] = {}  # By their first id.
        self.turns: tuple[int, ...] = ()


def context_length(ids: CompactIds) -> int:
    return ids.length - 1 if ids.length > ids.prompt_length else ids.length


def keyed_by_images(turn_ids: Sequence[CompactIds], turn_images: Sequence[list[ImageSpan] | None]) -> list[CompactIds]:
    """Ids to sort by, in which each image has one of its own, beyond any vocabulary. Two of one size then part."""
    pictures = sorted({span.picture for spans in turn_images for span in spans or ()})
    keys = {picture: to_bytes([_FIRST_IMAGE_KEY + number]) for number, picture in enumerate(pictures)}
    keyed: list[CompactIds] = []
    for ids, spans in zip(turn_ids, turn_images, strict=True):
        prompt = bytearray(ids.prompt())
        for picture, start, end in spans or ():
            prompt[start * ID_BYTES : end * ID_BYTES] = keys[picture] * (end - start)
        before = keyed[-1] if keyed and ids.before else None
        keyed.append(CompactIds.of(bytes(prompt), ids.sampled(), before))
    return keyed


@without_garbage_collection()
def sort_turns(turn_ids: Sequence[CompactIds]) -> TurnOrder:
    nodes = [_Node(0, 0, CompactIds.of(b"", b""))]
    ends: dict[CompactIds | None, int] = {}  # The node at which each context ends.
    for index, ids in enumerate(turn_ids):
        # It is known to follow the turn before it for `kept` ids, so the search starts from there.
        start = ends.get(ids.before, 0)
        while nodes[start].depth > ids.kept:
            start = nodes[start].parent
        end = _insert(nodes, start, ids)
        nodes[end].turns += (index,)
        ends[ids] = end
    return _walk(nodes)


def _insert(nodes: list[_Node], number: int, ids: CompactIds) -> int:
    """Go down from node `number` along the context, adding what is missing. Returns the node at its end."""
    length = context_length(ids)
    while nodes[number].depth < length:
        node = nodes[number]
        first_id = _id_at(ids, node.depth)
        if first_id not in node.children:
            node.children[first_id] = len(nodes)
            nodes.append(_Node(number, length, ids))
            return len(nodes) - 1
        child = nodes[node.children[first_id]]
        end = min(child.depth, length)
        depth = node.depth + count_common(child.ids.between(node.depth, end), ids.between(node.depth, end))
        if depth < child.depth:
            fork = _Node(number, depth, ids)
            fork.children[_id_at(child.ids, depth)] = node.children[first_id]
            node.children[first_id] = child.parent = len(nodes)
            nodes.append(fork)
        number = node.children[first_id]
    return number


def _id_at(ids: CompactIds, position: int) -> int:
    while position < ids.kept and ids.before:
        ids = ids.before
    start = (position - ids.kept) * ID_BYTES
    return int.from_bytes(ids.added[start : start + ID_BYTES], sys.byteorder)


def _walk(nodes: list[_Node]) -> TurnOrder:
    order = TurnOrder([], [])
    shared = 0  # The least depth that the walk has been at since the last turn.
    pending = [0]
    while pending:
        node = nodes[pending.pop()]
        shared = min(shared, nodes[node.parent].depth)
        for index in node.turns:
            order.indices.append(index)
            order.shared.append(shared)
            shared = node.depth
        for first_id in sorted(node.children, reverse=True):
            pending.append(node.children[first_id])
    return order
