"""A step's episodes as flat tensors, with one entry for each sampled token."""

import bisect
import random
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch

from episode import Episode
from verbatim.training.prefix_tree import PlacedTurn


class TokenBatch:
    """Every rank builds the same one. Sets of episodes are boolean tensors over `episodes`.

    Each trained role of an episode counts as an episode here, so an episode's tokens always lie together.
    """

    def __init__(self, episodes: list[Episode]) -> None:
        parts = [episode.by_role() for episode in episodes]
        self.whole = torch.repeat_interleave(torch.tensor(list(map(len, parts))))  # [episodes], the one it is a part of
        episodes = list(chain.from_iterable(parts))
        turns = []
        sampled_counts = []
        episode_lengths = []
        self._placed_turns: list[list[PlacedTurn]] = []  # for each episode
        first_token = 0
        for episode in episodes:
            placed = []
            episode_start = first_token
            for turn in episode.turns:
                turns.append(turn)
                placed.append((first_token, turn))
                sampled_counts.append(turn.sampled_count)
                first_token += sampled_counts[-1]
            self._placed_turns.append(placed)
            episode_lengths.append(first_token - episode_start)
        logprobs = np.frombuffer(b"".join(turn.packed_logprobs for turn in turns), np.float64)  # [tokens]
        turn_lengths = torch.tensor(sampled_counts)  # [turns]

        self.episodes = episodes
        self.lengths = torch.tensor(episode_lengths)  # [episodes]
        groups = [(episode.step, episode.group) for episode in episodes]
        self.group = _numbered(groups)  # [episodes]
        peers = [(*group, *episode.trained_roles) for group, episode in zip(groups, episodes, strict=True)]
        self.role_group = _numbered(peers)  # [episodes], one for each role of each group
        self.gave_gradient = torch.zeros(len(episodes), dtype=torch.bool)  # [episodes], which the update fills in
        self.everything = torch.ones(len(episodes), dtype=torch.bool)  # [episodes]
        self.turn_ends = turn_lengths.cumsum(0)  # [turns], one past each turn's last token

        self.size = int(self.lengths.sum())  # the number of tokens
        self.episode = torch.repeat_interleave(self.lengths)  # [tokens], the index of each token's episode
        self.turn = torch.repeat_interleave(turn_lengths)  # [tokens], the index of its turn among all turns
        self.sampler_logprobs = torch.from_numpy(logprobs.astype(np.float32))  # [tokens]
        self.ages: torch.Tensor | None = None  # [tokens], how many updates ago each was sampled; None if all are new
        self.rewards = self.on_last_tokens(turn.reward for turn in turns)  # [tokens]

    def set_ages(self, version: int) -> None:
        """For partial rollouts and replays. `version` is that of the trainer's weights."""
        versions = np.full(self.size, version)  # [tokens]
        for first_token, turn in self.turns(self.everything):
            if turn.stamp is not None:  # Otherwise it was built by hand, and so has no version to go by.
                versions[first_token : first_token + turn.sampled_count] = turn.token_versions or turn.weight_version
        self.ages = version - torch.from_numpy(versions)

    def on_last_tokens(self, turn_values: Iterable[float]) -> torch.Tensor:
        """[tokens]: each turn's value on its last token, and 0 elsewhere."""
        values = torch.zeros(self.size, dtype=torch.float64)
        values[self.turn_ends - 1] = torch.tensor(list(turn_values), dtype=torch.float64)
        return values

    def turns(self, chosen: torch.Tensor) -> list[PlacedTurn]:
        """The turns of a set of episodes."""
        turns = []
        for index in chosen.nonzero()[:, 0].tolist():
            turns += self._placed_turns[index]
        return turns

    def describe_turn(self, token: int) -> str:
        """For an error: the turn that a token belongs to. Turns count from 1, and episodes and groups from 0."""
        index = int(self.episode[token])
        episode = self.episodes[index]
        first_tokens = [first_token for first_token, _ in self._placed_turns[index]]
        number = bisect.bisect_right(first_tokens, token)
        return f"turn {number} of episode {index} (of group {episode.group})"

    def mini_batches(self, groups_each: int | None, epochs: int, seed: str) -> list[torch.Tensor]:
        """The episodes of each optimizer step. Groups stay whole, since they share a prompt."""
        shuffler = random.Random(seed)
        groups = self.group.unique().tolist()
        mini_batches = []
        for _ in range(epochs):
            shuffled = torch.tensor(shuffler.sample(groups, len(groups)))
            for chosen_groups in shuffled.split(groups_each or len(groups)):
                mini_batches.append(torch.isin(self.group, chosen_groups))
        return mini_batches


def _numbered(keys: list[Any]) -> torch.Tensor:
    """Each key's place among the distinct ones, in their order."""
    numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
    return torch.tensor([numbers[key] for key in keys])
