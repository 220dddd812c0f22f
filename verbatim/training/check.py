"""The check before an update: each sampled token is trained in the context, and by the weights, that sampled it."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from episode import Episode, Turn
from verbatim.check import Stamp, hash_ids, hash_images
from verbatim.console import say
from verbatim.training.prefix_tree import MicroBatch, Path
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import CheckFailed

# ---- Contexts: each turn is read back from its micro-batch, and compared with its stamp ----


@dataclass
class TurnFault:
    """A turn that differs from its stamp."""

    first_token: int  # The index of the turn's first sampled token among all of the step's.
    problem: str


def find_faults(run: list[Path], batch: MicroBatch, temperature: float | None) -> list[TurnFault]:
    """`batch` is `run` as packed, on the CPU. A critic has no temperature. A turn without a stamp is passed over."""
    reader = _Reader(batch)
    faults = []
    for index, path in enumerate(run):
        reader.start_path(index)
        for first_token, turn in sorted(path.turns, key=lambda placed: placed[1].ids.prompt_length):
            if turn.stamp is None:
                continue
            problem = reader.compare(first_token, turn, temperature)
            if problem:
                faults.append(TurnFault(first_token, problem))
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


# ---- The checks that come before an update ----

# Rounding can send one token to another expert, and so move its log-prob by any amount. A turn is therefore only
# taken to be wrong when several of its tokens are far off.
_TOKEN_GAP_CAP = 3.0  # No token counts for more than this many nats.
_TURN_SLACK = 8.0  # A turn may be off by this many nats in all,
_TURN_LIMIT_FACTOR = 4.0  # plus this many times the step's limit for each token.


def check_contexts(batch: TokenBatch, faults: list[TurnFault]) -> None:
    """Stop the run if any turn differs from its stamp."""
    if not faults:
        return
    first = min(faults, key=lambda fault: fault.first_token)
    raise CheckFailed(
        f"wrong context in {batch.describe_turn(first.first_token)}: {first.problem}. {len(faults)} of the turns "
        "checked differ from the engine's stamps, and the weights were not updated. Look for code that changes a "
        "request, a turn or the temperature after the rollout has made it."
    )


def check_episodes(episodes: list[Episode], ranks: Any) -> None:
    """Stop the run if a program's own loop has left episodes that cannot be trained, or others on each rank."""
    for episode in episodes:
        if not isinstance(episode, Episode) or not episode.usable:
            raise CheckFailed(f"only episodes that have turns and did not fail can be trained, not {episode!r:.80}.")
        # A loop may have left numbers of numpy or torch in these.
        episode.step, episode.group = int(episode.step), int(episode.group)
        for turn in episode.turns:
            turn.reward = float(turn.reward)
            if not all(hasattr(span.picture, "pixels") for span in turn.images or ()):
                raise CheckFailed("an episode from a file has only the hashes of its images. Keep it in run.state.")
        if not math.isfinite(episode.reward):
            raise CheckFailed(f"an episode of group {episode.group} has the reward {episode.reward}. Leave it out.")
    if ranks.count == 1:
        return
    summary = [
        (episode.step, episode.group, [(turn.stamp, turn.reward, turn.trained, turn.role) for turn in episode.turns])
        for episode in episodes
    ]
    if len(set(ranks.gather(zlib.crc32(repr(summary).encode())))) > 1:
        raise CheckFailed(
            "the ranks were given different episodes or rewards to learn from. Every rank has all of a step's "
            "episodes, so filter and score them alike on each: seed any random choice by the step."
        )


def check_versions(episodes: list[Episode], version: int, max_staleness: int = 0) -> None:
    """Stop the run if a turn was sampled by weights that are too old. One that was built by hand has no version."""
    for index, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns, 1):
            if turn.trained and turn.stamp is not None and not 0 <= version - turn.weight_version <= max_staleness:
                raise CheckFailed(
                    f"stale weights in turn {number} of episode {index} (of group {episode.group}): it was sampled "
                    f"with those of step {turn.weight_version}, and the trainer has those of step {version}. "
                    "The weights were not updated. To train on older episodes, pass max_staleness to run.learn."
                )


def check_logprob_gap(batch: TokenBatch, scored: Tensor, scores: Any, limit: float) -> dict[str, float]:
    """Under the weights that sampled, the trainer must see what the sampler saw.

    `scored` is [episodes], and `scores` is what `Policy.score` gave for them.
    """
    check_contexts(batch, scores.faults)
    is_scored = scored[batch.episode]  # [tokens]
    all_gaps = (scores.outputs - batch.sampler_logprobs).abs()  # [tokens]
    metrics: dict[str, float] = {}
    if batch.ages is not None:
        # Only tokens of the newest weights must match. For the others, the gap is how far the policy has moved.
        is_old = batch.ages > 0  # [tokens]
        metrics |= _describe_ages(batch.ages, all_gaps[is_scored & is_old])
        is_scored = is_scored & ~is_old
    if not is_scored.any():
        say("note: every scored token of this step is from older weights, so the log-prob gap was not measured.")
        return metrics

    gaps = all_gaps[is_scored]
    if not gaps.mean() <= limit:  # NaN fails this too.
        raise CheckFailed(
            f"the trainer's log-probs differ from the sampler's by {gaps.mean():.3g} on average, over "
            f"--max-logprob-gap {limit:g}. The weights were not updated. Likely causes:\n"
            "  - the engine has stale weights, or kept its prefix cache after a sync\n"
            "  - a change to the code altered the sampling, or the log-probs after they were recorded\n"
            "  - vLLM and transformers compute this model differently; --engine transformers tells\n"
            "  - bf16 rounding, made larger by a low temperature or expert routing; --dtype float32 tells. "
            "If it is only that, raise the limit."
        )
    _check_each_turn(batch, all_gaps.masked_fill(~is_scored, 0), limit)
    log_ratio = (scores.outputs - batch.sampler_logprobs)[is_scored]
    return metrics | {
        "policy/logprob_gap": float(gaps.mean()),
        "policy/logprob_gap_max": float(gaps.max()),
        "policy/logprob_gap_kl": float(log_ratio.expm1().sub_(log_ratio).mean()),  # KL(sampler, trainer), by k3
    }


def _describe_ages(ages: Tensor, old_tokens_gaps: Tensor) -> dict[str, float]:
    metrics = {
        "staleness/mean": float(ages.double().mean()),
        "staleness/max": float(ages.max()),
        "staleness/old_tokens": float((ages > 0).double().mean()),
    }
    if len(old_tokens_gaps):
        metrics["staleness/drift"] = float(old_tokens_gaps.mean())
    return metrics


def _check_each_turn(batch: TokenBatch, gaps: Tensor, limit: float) -> None:
    """One wrong turn among hundreds hardly moves the step's mean. `gaps` is [tokens]."""
    lengths = batch.turn.bincount()  # [turns]
    totals = torch.zeros(len(lengths)).index_add(0, batch.turn, gaps.clamp(max=_TOKEN_GAP_CAP))  # [turns]
    excess = totals - (_TURN_SLACK + _TURN_LIMIT_FACTOR * limit * lengths)
    if excess.max() <= 0:
        return
    tokens = (batch.turn == excess.argmax()).nonzero()[:, 0]
    raise CheckFailed(
        f"wrong log-probs in {batch.describe_turn(int(tokens[0]))}: the trainer's differ from the sampler's by "
        f"{gaps[tokens].mean():.3g} on average over its {len(tokens)} tokens, which is too much for rounding. Its "
        "ids or its prompt are probably not those that were sampled. The weights were not updated. If --dtype "
        "float32 shows no such turn, raise --max-logprob-gap."
    )
