"""The host's memory and time for one step of long episodes, as one rank of several. It needs no model and no GPU.

This rank plays its share of the episodes on a scripted engine, and the rest arrive as pickles. The update is the
real one without its forward and backward passes. Each workload runs in a process of its own.
"""

import json
import multiprocessing
import pickle
import random
import string
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tiny_model import make_tokenizer

import train_grpo
from benchmarks.stand_ins import LOGPROB, STEP_SECONDS, BackgroundEngine, FirstRank, ScriptedEngine
from benchmarks.table import show, timed
from chat_template import ChatTemplate
from envs import Env, GroupInfo, Message, Reply, Step
from episode import ID_BYTES, Episode, Request, to_bytes
from rollout import Rules, play_group
from update import Objective
from verbatim.check import Stamp, hash_ids
from verbatim.data.tasks import Task
from verbatim.hardware import host_peak_gib, keep_freed_memory
from verbatim.run.log import RunLog
from verbatim.run.metrics import summarise
from verbatim.sampling.conversation import MAX_RUNNING_EPISODES, Group, RolloutConfig
from verbatim.sampling.sampler import Sampler
from verbatim.training.check import check_versions
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import MicroBatch
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError

_TEMPLATE_TOKENS = 12  # About what ChatML puts around a reply and an observation.


@dataclass
class Workload:
    turns: int
    reply_tokens: int
    context_tokens: int  # About how long an episode is at its end.
    group_size: int = 8
    episodes_factor: int = 1  # It has this many times --episodes.
    retokenize: bool = False


WORKLOADS = {
    "30_turns": Workload(30, 256, 32_000),
    "120_turns": Workload(120, 64, 32_000),
    "retokenize": Workload(30, 256, 32_000, retokenize=True),
    "single_turn": Workload(1, 1024, 1280, group_size=5, episodes_factor=5),
}


@dataclass
class Result:
    episodes: int
    sampled_tokens: int
    longest_context: int
    rollout_seconds: float  # Of this rank's share, without the time that the engine took.
    outside_seconds: float  # The sum of `phases`.
    phases: dict[str, float]
    peak_gib: float
    start_gib: float  # The peak before the step, which is mostly that of the libraries.


class _Talks(Env):
    def __init__(self, words: list[str], length: int) -> None:
        self._words = words
        self._length = length

    def reset(self, task: dict[str, Any]) -> list[Message]:
        return [{"role": "user", "content": self._text(random.Random(task["number"]))}]

    def step(self, reply: Reply) -> Step:
        draws = random.Random(reply.text)
        return Step(draws.random(), observation=self._text(draws))

    def _text(self, draws: random.Random) -> str:
        start = draws.randrange(len(self._words) - self._length)
        return "".join(self._words[start : start + self._length])


class _NoModel(torch.nn.Module):
    temperature = 1.0

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = torch.full(batch.tokens.shape, LOGPROB, requires_grad=True)
        return logprobs, torch.zeros_like(logprobs)

    def set_requires_all_reduce(self, required: bool) -> None:
        pass


class _PolicyWithoutModel(Policy):
    def __init__(self, ranks: FirstRank) -> None:
        self.root = _NoModel()
        self.config = ModelConfig(Path(), torch.float32)
        self.ranks = ranks
        self.tree_obstacle = None
        self.operations = 0.0
        self.trained = {"nothing": torch.nn.Parameter()}

    def _operations_per_token(self, has_backward: bool) -> float:
        return 0.0

    def step(self, lr: float, weight_decay: float = 0.0, max_grad_norm: float = 1.0) -> float:
        return 0.0


def _make_words_and_tokenizer() -> tuple[list[str], Any]:
    """Words, and a tokenizer in which each is one token. With its space it has five characters, about as in English."""
    draws = random.Random(0)
    words = [" " + "".join(draws.choices(string.ascii_lowercase, k=4)) for _ in range(20_000)]
    return words, make_tokenizer([*words, "user", "assistant"], most_ids=100_002)


def _random_reply(word_ids: np.ndarray, end_id: int, request: Request) -> list[int]:
    return [*np.random.default_rng(request.seed).choice(word_ids, request.max_tokens - 1).tolist(), end_id]


def _as_of_rank(episode: Episode, rank: int, group: int) -> Episode:
    """A copy with another first id, so that it shares nothing with the original. Playing one would take longer."""
    turns = []
    ids = None
    for turn in episode.turns:
        added = turn.ids.added if ids else to_bytes([rank]) + turn.ids.added[ID_BYTES:]
        ids = replace(turn.ids, before=ids, added=added)
        stamp = replace(Stamp.parse(str(turn.stamp)), prompt_hash=hash_ids(np.frombuffer(ids.prompt(), np.uint32)))
        turns.append(replace(turn, ids=ids, stamp=str(stamp)))
    return replace(episode, group=group, turns=turns)


def _pickle_of_rank(played: list[list[Episode]], rank: int) -> bytes:
    groups = enumerate(played, rank * len(played))
    return pickle.dumps([_as_of_rank(episode, rank, number) for number, group in groups for episode in group])


def _set_up(
    workload: Workload, episode_count: int, ranks: FirstRank, engine_class: Any
) -> tuple[Any, list[Group], Rules]:
    """An engine, this rank's groups, and their rules."""
    words, tokenizer = _make_words_and_tokenizer()
    word_ids = np.array(tokenizer.encode("".join(words)))
    engine = engine_class(partial(_random_reply, word_ids, tokenizer.eos_token_id), ranks)
    observation_tokens = workload.context_tokens // workload.turns - workload.reply_tokens - _TEMPLATE_TOKENS
    make_env = partial(_Talks, words, observation_tokens)
    numbers = range(0, episode_count // workload.group_size, ranks.count)
    groups = [Group(Task("talks", make_env, {"number": number}), (number,), workload.group_size) for number in numbers]
    config = RolloutConfig(
        max_turns=workload.turns,
        max_turn_tokens=workload.reply_tokens,
        max_context_tokens=2 * workload.context_tokens,
        retokenize=workload.retokenize,
    )
    return engine, groups, Rules(ChatTemplate(tokenizer, name="chatml"), config, GroupInfo())


def _sample(
    workload: Workload, episode_count: int, ranks: FirstRank, phases: dict[str, float]
) -> tuple[list[Episode], float]:
    """All ranks' episodes, and the seconds that this rank's own took outside the engine."""
    engine, groups, rules = _set_up(workload, episode_count, ranks, ScriptedEngine)
    played: list[list[Episode]] = []

    async def play_and_keep(group: Group, sampler: Sampler) -> list[Episode]:
        played.append(await play_group(group, sampler, rules))
        return played[-1]

    with closing(Sampler(engine, play_and_keep, MAX_RUNNING_EPISODES, batched=False)) as sampler:
        start = time.perf_counter()
        sampler.start(groups)
        sampler.take(0)  # Every group is due, so this plays them all, and gathers none yet.
        rollout_seconds = time.perf_counter() - start - engine.seconds
        ranks.arriving = [_pickle_of_rank(played, rank) for rank in range(1, ranks.count)]
        with timed(phases, "gather"):
            played.clear()
            return sampler.take(len(groups)), rollout_seconds


def _take_step(workload: Workload, episode_count: int, rank_count: int) -> Result:
    sys.stdout = sys.stderr  # Only the table goes to stdout.
    keep_freed_memory()
    args = train_grpo.parse(["--env", "calculator"])
    ranks = FirstRank(rank_count)
    start_gib = host_peak_gib()
    phases: dict[str, float] = {}
    episodes, rollout_seconds = _sample(workload, episode_count * workload.episodes_factor, ranks, phases)
    with timed(phases, "update"):
        check_versions(episodes, 0)
        metrics = train_grpo.learn(args, 1, episodes, Objective(), _PolicyWithoutModel(ranks), None, None)
    with timed(phases, "metrics"):
        metrics |= summarise(episodes)
    with tempfile.TemporaryDirectory() as path:
        folder: Any = SimpleNamespace(path=Path(path), typed_path=path, commit=lambda done: None)
        with RunLog(folder, ranks, args.steps, args.log_episodes) as log, timed(phases, "log"):
            log.step(1, metrics, episodes)
    return Result(
        episodes=len(episodes),
        sampled_tokens=int(metrics["tokens/sampled"]),
        longest_context=max(episode.turns[-1].ids.length for episode in episodes),
        rollout_seconds=rollout_seconds,
        outside_seconds=sum(phases.values()),
        phases=phases,
        peak_gib=host_peak_gib(),
        start_gib=start_gib,
    )


def measure(args: Namespace) -> None:
    names = args.workloads or WORKLOADS
    if unknown := sorted(set(names) - WORKLOADS.keys()):
        raise UserError(f"there is no workload {unknown[0]}. Choose from: {', '.join(WORKLOADS)}.")
    if args.episodes % (8 * args.ranks):
        raise UserError(f"--episodes must be a multiple of {8 * args.ranks}, so that each rank has whole groups of 8.")
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(_take_step, WORKLOADS[name], args.episodes, args.ranks).result()
        results[name] = asdict(result)
        memory = f"{result.peak_gib:.2f} GiB at the peak, {result.start_gib:.2f} before the step"
        seconds = f"{result.outside_seconds:.1f} s outside the rollout, {result.rollout_seconds:.1f} s in it"
        show(f"{name}, {result.episodes:,} episodes, one rank of {args.ranks}", "", memory, seconds)
    if args.json:
        Path(args.json).write_text(json.dumps(results, indent=2))


def measure_busy(args: Namespace) -> None:
    """The share of a rollout of long episodes in which an engine that works in the background has work."""
    workload = WORKLOADS["30_turns"]
    engine, groups, rules = _set_up(workload, args.episodes, FirstRank(args.ranks), BackgroundEngine)
    with closing(Sampler(engine, partial(play_group, rules=rules), MAX_RUNNING_EPISODES, batched=False)) as sampler:
        start = time.perf_counter()
        sampler.play(groups)
        seconds = time.perf_counter() - start
    working = engine.step_count * STEP_SECONDS
    least = workload.turns * workload.reply_tokens * STEP_SECONDS
    detail = f"it works for {working:.1f} s of {seconds:.1f}, of which its longest episode needs {least:.1f}; "
    detail += f"time/engine_idle is {sum(sampler.pacer.idle_seconds.values()):.1f} s"
    name = f"30_turns, {args.episodes:,} episodes, one rank of {args.ranks}, an engine in the background"
    show(name, "the rollout", f"{working / seconds:.1%}", detail)
