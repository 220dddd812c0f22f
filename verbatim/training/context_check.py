"""The exact check of context: each turn is read back from its micro-batch, and compared with its engine's stamp."""

from dataclasses import dataclass

import numpy as np

from episode import Turn
from verbatim.stamp import Stamp, hash_ids, hash_images
from verbatim.training.prefix_tree import MicroBatch, Path


@dataclass
class Fault:
    first_token: int  # The index of the turn's first sampled token among all of the step's.
    problem: str


def find_faults(run: list[Path], batch: MicroBatch, temperature: float | None) -> list[Fault]:
    """`batch` is `run` as packed, on the CPU. A critic has no temperature. A turn without a stamp is passed over."""
    reader = _Reader(batch)
    faults = []
    for index, path in enumerate(run):
        reader.start_path(index)
        for first_token, turn in sorted(path.turns, key=lambda placed: placed[1].compact_ids().prompt_length):
            if turn.stamp is None:
                continue
            problem = reader.compare(first_token, turn, temperature)
            if problem:
                faults.append(Fault(first_token, problem))
    return faults


class _Reader:
    """It looks only at the tensors that the model gets, and not at the lists that they were made from."""

    def __init__(self, batch: MicroBatch) -> None:
        self._ids = batch.input_ids.flatten().numpy()  # [nodes]
        self._positions = batch.position_ids.flatten().numpy()  # [nodes]
        order = batch.tokens.argsort()
        self._tokens = batch.tokens[order].numpy()  # [tokens], ascending
        self._targets = batch.targets[order].numpy()  # [tokens]
        self._nodes = batch.scored_nodes[batch.parents[order]].numpy()  # [tokens], whose outputs predict them
        self._root_paths = batch.root_paths()
        self._images = batch.images

    def start_path(self, index: int) -> None:
        self._path = self._root_paths[index]  # [depth], the nodes that attention will see
        self._path_ids = self._ids[self._path]
        self._has_own_positions = np.array_equal(self._positions[self._path], np.arange(len(self._path)))
        # Turns come in order of depth, so each prompt's hash goes on from the last one's.
        self._hashed_length = 0
        self._hash = 0

    def compare(self, first_token: int, turn: Turn, temperature: float | None) -> str | None:
        """How the turn differs from what the engine ran, if it does."""
        assert turn.stamp is not None
        stamp = Stamp.parse(turn.stamp)
        count = turn.sampled_count
        start, end = np.searchsorted(self._tokens, [first_token, first_token + count])
        targets = self._targets[start:end]
        if hash_ids(targets) != stamp.sampled_hash:
            return "its sampled ids are not those that the engine returned"

        nodes = self._nodes[start:end]
        prompt_length = int(self._positions[nodes[0]]) + 1
        last_depth = prompt_length + count - 1
        lies_on_path = np.array_equal(nodes, self._path[prompt_length - 1 : last_depth])
        is_fed_own_ids = np.array_equal(self._path_ids[prompt_length:last_depth], targets[:-1])
        if not (self._has_own_positions and lies_on_path and is_fed_own_ids):
            return "it was packed wrongly, so its tokens have another context or other positions than they had"

        if prompt_length != stamp.prompt_length:
            return f"its prompt has {prompt_length} ids, but the engine ran one of {stamp.prompt_length}"
        if self._hash_of_prompt(prompt_length) != stamp.prompt_hash:
            return "its prompt is not the one that the engine ran"
        if hash_images(self._images_within(prompt_length)) != stamp.images_hash:
            return "its images are not those that the engine ran"
        if temperature is not None and temperature != stamp.temperature:
            return f"the trainer's temperature is {temperature:g}, but the engine sampled at {stamp.temperature:g}"
        return None

    def _images_within(self, length: int) -> list[str]:
        """The images whose features go to the path's first `length` nodes."""
        seen = []
        for picture, nodes in self._images:
            depth = self._positions[nodes[0]]
            if depth < length and np.array_equal(self._path[depth : depth + len(nodes)], nodes):
                seen.append(picture)
        return seen

    def _hash_of_prompt(self, length: int) -> int:
        self._hash = hash_ids(self._path_ids[self._hashed_length : length], self._hash)
        self._hashed_length = length
        return self._hash
