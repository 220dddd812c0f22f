"""The check that each sampled token is trained in the context that it was sampled in, by the weights that sampled it.

Its parts are the stamps of turns, the gap between log-probs, and the sync of weights. docs/check.md says what each can
and cannot find.
"""

import math
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from episode import Episode, Request, Turn
from verbatim.console import say
from verbatim.model_files import load_config
from verbatim.training.prefix_tree import MicroBatch, Path
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import CheckFailed

# ---- Stamps: the engine takes a digest of what it ran, and the trainer one of what it is about to compute ----


@dataclass(frozen=True)
class Stamp:
    """A digest of a turn. Its parts are kept apart, so that a mismatch can say which of them differs."""

    prompt_length: int
    prompt_hash: int
    sampled_hash: int
    temperature: float
    images_hash: int = 0  # Two images of one size have the same ids.

    @classmethod
    def of(
        cls, prompt_ids: Sequence[int], sampled_ids: Sequence[int], temperature: float, images: Sequence[str] = ()
    ) -> "Stamp":
        """`images` are the hashes of those in the prompt."""
        return cls(len(prompt_ids), hash_ids(prompt_ids), hash_ids(sampled_ids), temperature, hash_images(images))

    @classmethod
    def parse(cls, text: str) -> "Stamp":
        prompt_length, prompt_hash, sampled_hash, temperature, *images = text.split(":")
        images_hash = int(images[0], 16) if images else 0
        return cls(int(prompt_length), int(prompt_hash, 16), int(sampled_hash, 16), float(temperature), images_hash)

    def __str__(self) -> str:
        text = f"{self.prompt_length}:{self.prompt_hash:08x}:{self.sampled_hash:08x}:{float(self.temperature)!r}"
        return f"{text}:{self.images_hash:08x}" if self.images_hash else text


def hash_images(images: Sequence[str]) -> int:
    return zlib.crc32("".join(images).encode())


def hash_ids(ids: Sequence[int] | np.ndarray, before: int = 0) -> int:
    """`before` is the hash of the ids that come before these. A CRC is enough, since no one forges a fault."""
    if isinstance(ids, list):
        return zlib.crc32(array("I", ids), before)  # It reads a list faster than numpy does.
    return zlib.crc32(np.asarray(ids, "<u4").tobytes(), before)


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
        for first_token, turn in sorted(path.turns, key=lambda placed: placed[1].compact_ids().prompt_length):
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
        if not math.isfinite(episode.reward):
            raise CheckFailed(f"an episode of group {episode.group} has the reward {episode.reward}. Leave it out.")
    if ranks.count == 1:
        return
    summary = [(episode.group, [(turn.stamp, float(turn.reward)) for turn in episode.turns]) for episode in episodes]
    if len(set(ranks.gather(zlib.crc32(repr(summary).encode())))) > 1:
        raise CheckFailed(
            "the ranks were given different episodes or rewards to learn from. Every rank has all of a step's "
            "episodes, so filter and score them alike on each: seed any random choice by the step."
        )


def check_versions(episodes: list[Episode], version: int, max_staleness: int = 0) -> None:
    """Stop the run if a turn was sampled by weights that are too old. One that was built by hand has no version."""
    for index, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns, 1):
            if turn.stamp is not None and not 0 <= version - turn.weight_version <= max_staleness:
                raise CheckFailed(
                    f"stale weights in turn {number} of episode {index} (of group {episode.group}): it was sampled "
                    f"with those of step {turn.weight_version}, and the trainer has those of step {version}. "
                    "The weights were not updated."
                )


def check_logprob_gap(batch: TokenBatch, scored: Tensor, scores: Any, limit: float) -> dict[str, float]:
    """Under the weights that sampled, the trainer must see what the sampler saw.

    `scored` is [episodes], and `scores` is what `Policy.score` gave for them.
    """
    check_contexts(batch, scores.faults)
    is_scored = scored[batch.episode]  # [tokens]
    all_gaps = (scores.outputs - batch.sampler_logprobs).abs()  # [tokens]
    metrics = {"policy/entropy": float(scores.entropy[is_scored].mean())}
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
    return metrics | {"policy/logprob_gap": float(gaps.mean()), "policy/logprob_gap_max": float(gaps.max())}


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


# ---- Fingerprints of the weights that passed some point of a sync, exact to their last bit ----


_Weights = Iterable[tuple[str, torch.Tensor]]


class WeightFingerprints:
    """A checksum of each tensor. A buffer may be more precise on one side, so all are taken in the engine's `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.fingerprints: dict[str, torch.Tensor] = {}  # They stay on their device, so that nothing waits for each.
        self.count = 0  # Of all numbers in all tensors.
        self.unloaded: list[str] = []  # The engine's own weights that got no value.

    def note(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point():
            tensor = tensor.to(self._dtype)
        self.fingerprints[name] = _sum_of_bits(tensor)
        self.count += tensor.numel()

    def noting(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self.note(name, tensor)
            yield name, tensor

    def differing_from(self, other: "WeightFingerprints") -> list[str]:
        """`other` must have every name that this one has."""
        names = list(self.fingerprints)
        own = torch.stack([self.fingerprints[name] for name in names]).tolist()
        others = torch.stack([other.fingerprints[name] for name in names]).tolist()
        return [name for name, mine, theirs in zip(names, own, others, strict=True) if mine != theirs]


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes, summed as 64-bit words. That is exact, and as fast as memory can be read."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    if data.storage_offset() % 8:  # Words must start at a multiple of their size.
        data = data.clone()
    whole_words = len(data) // 8 * 8
    return data[:whole_words].view(torch.int64).sum() + data[whole_words:].sum()


# ---- The check that a sync has arrived whole, however little the weights have changed ----
#
# At a usual learning rate, a step changes a log-prob by less than bf16's rounding does. So nothing here compares the
# engine's numbers with the trainer's. Each sync is compared with the engine's receipt, bit for bit. At start-up, the
# engine must also give another output when each part of its weights is changed.

_PROBE_IDS = [5, 6, 7, 8]
_PROBE_TEMPERATURE = 2.0  # The highest that vLLM takes. At a low one, a confident model's log-prob is always 0.
_HEAD = "the output head"
_EXPERTS = "the experts"
_LAYERS = "the layers"


def checked_sync(engine: Any, weights: _Weights, version: int, weight_count: int) -> None:
    """Load `weights`, which must hold `weight_count` numbers. If that goes wrong on any rank, all of them raise."""
    if not engine.gives_receipts:
        engine.load_weights(weights, version)
        return
    sent = WeightFingerprints(engine.config.dtype)
    sending = sent.noting(weights)
    engine.receipt = None
    engine.load_weights(sending, version)
    for _ in sending:  # Each tensor is gathered by all ranks together, whether or not this rank's engine took it.
        pass
    _raise_on_all(engine, _problem_of_sync(engine, sent, version, weight_count), f"the sync after step {version}")


def _problem_of_sync(engine: Any, sent: WeightFingerprints, version: int, weight_count: int) -> str | None:
    received = engine.receipt
    if received is None or not received.fingerprints or engine.version != version:
        return "the engine took no new weights, so it has stale weights"
    missing = [name for name in sent.fingerprints if name not in received.fingerprints]
    missing += received.unloaded
    if missing:
        return f"it left out {_some_of(missing)}, so the engine has stale weights there"
    if sent.count != weight_count:
        return f"it was incomplete: the trainer has {weight_count:,} weights, and sent {sent.count:,}"
    differing = sent.differing_from(received)
    if differing:
        return f"the engine got other values than the trainer sent for {_some_of(differing)}, such as stale weights"
    cached_blocks = engine.count_cached_blocks()
    if cached_blocks:
        return f"the engine kept {cached_blocks} blocks of its prefix cache, which the old weights computed"
    return None


def sync_after_trials(engine: Any, make_weights: Callable[[], _Weights], load: Callable[[_Weights], None]) -> None:
    """Start from weights that are all clearly changed, and put them right a part at a time. Each must show.

    A receipt cannot find a weight that arrives and is then not used. vLLM's CPU kernels, for one, read repacked copies.
    """
    if not engine.gives_receipts:
        load(make_weights())
        return
    changer = _Changer(load_config(engine.config.model).get_text_config().vocab_size)
    load(changer.changed(make_weights()))
    output = _probe(engine)
    for part in (_LAYERS, _EXPERTS, _HEAD):
        if part not in changer.parts_seen:
            continue
        changer.restored.add(part)
        engine.sleep()
        load(changer.changed(make_weights()))
        output_before = output
        output = _probe(engine)
        problem = None
        if output is not None and output == output_before:
            problem = f"new weights for {part} did not change the engine's output, so it would keep stale weights there"
        _raise_on_all(engine, problem, "the trial of the sync")


def clearly_changed_adapter(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {name: 0.1 * torch.randn(tensor.shape, generator=generator) for name, tensor in weights.items()}


def check_adapter_shows(engine: Any, load_changed_adapter: Callable[[], None]) -> None:
    """An engine may take an adapter and then leave it out, as vLLM does with layers whose names it does not know."""
    before = _probe(engine)
    load_changed_adapter()
    after = _probe(engine)
    is_ignored = after is not None and after == before
    _raise_on_all(
        engine, "a new adapter did not change the engine's output" if is_ignored else None, "the trial of the sync"
    )


class _Changer:
    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self.parts_seen: set[str] = set()
        self.restored: set[str] = set()

    def changed(self, weights: _Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            part = self._part_of(name, tensor)
            if part is not None:
                self.parts_seen.add(part)
            if part is None or part in self.restored:
                yield name, tensor
                continue
            changed = tensor * -0.5
            if part == _HEAD:
                # A tied head is also the embedding. With the probe's own rows kept, only the head can show a change.
                changed[_PROBE_IDS] = tensor[_PROBE_IDS]
            yield name, changed

    def _part_of(self, name: str, tensor: torch.Tensor) -> str | None:
        """Vectors stay as they are: a norm or a rate of decay with another sign could overflow."""
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return None
        if ".experts." in name:
            return _EXPERTS
        is_in_a_layer = any(word.isdigit() for word in name.split("."))
        if len(tensor) == self._vocabulary_size and not is_in_a_layer:
            return _HEAD
        return _LAYERS


def _probe(engine: Any) -> tuple[int, float] | None:
    """One sampled id and its log-prob, on the leader. A log-prob of 0 would say nothing, so that gives None too."""
    if not engine.ranks.is_leader:
        engine.follow()
        return None
    turns = engine.step({0: Request(_PROBE_IDS, max_tokens=1, seed=0, temperature=_PROBE_TEMPERATURE)})
    while not turns:
        turns = engine.step({})
    engine.finish()
    (id,) = turns[0].sampled_ids
    (logprob,) = turns[0].logprobs
    return (id, logprob) if logprob else None


def _raise_on_all(engine: Any, own_problem: str | None, what: str) -> None:
    for rank, problem in enumerate(engine.ranks.gather(own_problem)):
        if problem:
            where = f" on rank {rank}" if engine.ranks.count > 1 else ""
            raise CheckFailed(
                f"{what} failed{where}: {problem}. Nothing more was sampled. Such a fault need not put the gap over "
                "--max-logprob-gap, so no flag turns this check off."
            )


def _some_of(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{len(names)} tensors, such as {names[0]}"
