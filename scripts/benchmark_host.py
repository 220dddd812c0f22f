"""The host's memory and time for one step of long episodes, as one rank of 8. It needs no model and no GPU.

    python scripts/benchmark_host.py --episodes 128

This rank plays its eighth of the episodes on a scripted engine, and the rest arrive as pickles. The update is the
real one without its forward and backward passes. Each workload runs in a process of its own.
"""

import argparse
import json
import multiprocessing
import pickle
import random
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from verbatim.compact import ID_BYTES, from_rows, to_bytes, to_rows

import train_grpo
from chat_template import ChatTemplate
from envs import Env, Message, Reply, Step
from episode import Episode
from rollout import Job, RolloutConfig, collect
from update import Objective
from verbatim.check import Stamp, hash_ids
from verbatim.data.tasks import Task
from verbatim.hardware import host_peak_gib, keep_freed_memory
from verbatim.run.log import RunLog, timed
from verbatim.run.metrics import summarise
from verbatim.run.shared_flags import COUNT, make_parser
from verbatim.sampling.engine import Engine, Requests, Samples
from verbatim.sampling.sampler import RankEpisodes, Sampler
from verbatim.training.check import check_versions
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import MicroBatch
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError, run_script

_RANKS = 8
_FULL_SIZE = 1024
_LOGPROB = float(np.float32(-0.7))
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
    rollout_seconds: float  # Of this rank's eighth, without the time that the engine took.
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


class _ScriptedEngine(Engine):
    def __init__(self, ranks: Any, word_ids: list[int], end_id: int) -> None:
        super().__init__(ranks)
        self.seconds = 0.0
        self._word_ids = np.array(word_ids)
        self._end_id = end_id

    def _advance(self, requests: Requests) -> Samples:
        start = time.thread_time()
        samples = {}
        for request_id, request in requests.items():
            ids = np.random.default_rng(request.seed).choice(self._word_ids, request.max_tokens - 1).tolist()
            samples[request_id] = ([*ids, self._end_id], [_LOGPROB] * request.max_tokens, "stop")
        self.seconds += time.thread_time() - start
        return samples


class _OneOfEight:
    """A stand-in for `Ranks`. Nothing is sent, but episodes are pickled and unpickled as if they were."""

    count = _RANKS
    rank = 0
    is_main = True
    device = torch.device("cpu")

    def __init__(self) -> None:
        self.arriving: list[bytes] = []

    def gather(self, value: Any) -> list[Any]:
        if not isinstance(value, RankEpisodes):
            return [value]
        pickles = [pickle.dumps(value), *self.arriving]
        self.arriving = []
        return [pickle.loads(one) for one in pickles]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.fill_(_LOGPROB) if tensor.dim() else tensor  # All ranks agree with the sampler.

    def from_leader(self, value: Any) -> Any:
        return value

    def on_main(self, function: Any) -> Any:
        return function()

    def agreed_signal(self) -> int:
        return 0


class _NoModel(torch.nn.Module):
    temperature = 1.0

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = torch.full(batch.tokens.shape, _LOGPROB, requires_grad=True)
        return logprobs, torch.zeros_like(logprobs)

    def set_requires_all_reduce(self, required: bool) -> None:
        pass


class _PolicyWithoutModel(Policy):
    def __init__(self, ranks: Any) -> None:
        self.root = _NoModel()
        self.config = ModelConfig(Path(), torch.float32)
        self.ranks = ranks
        self.tree_obstacle = None

    def step(self, lr: float, weight_decay: float = 0.0, max_grad_norm: float = 1.0) -> float:
        return 0.0


def _make_words_and_tokenizer() -> tuple[list[str], Any]:
    """Words, and a tokenizer in which each is one token. With its space it has five characters, about as in English."""
    draws = random.Random(0)
    words = [" " + "".join(draws.choices(string.ascii_lowercase, k=4)) for _ in range(20_000)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=100_000, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*words, "user", "assistant"], trainer)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return words, PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


def _as_of_rank(episode: Episode, rank: int) -> Episode:
    """A copy with another first id, so that it shares nothing with the original. Playing one would take longer."""
    rows = to_rows(episode.turns)
    kept, added, *rest = rows[0]
    rows[0] = (kept, to_bytes([rank]) + added[ID_BYTES:], *rest)  # type: ignore[assignment]
    turns = from_rows(rows, type(episode.turns[0]))
    for turn in turns:
        prompt = np.frombuffer(turn.ids.prompt(), np.uint32)
        turn.stamp = str(replace(Stamp.parse(turn.stamp), prompt_hash=hash_ids(prompt)))
    return replace(episode, group=episode.group + rank, turns=turns)


def _play_own_episodes(workload: Workload, episode_count: int, ranks: Any) -> tuple[list[Episode], float]:
    """This rank's episodes, and the seconds that they took outside the engine."""
    words, tokenizer = _make_words_and_tokenizer()
    template = ChatTemplate(tokenizer, name="chatml")
    engine = _ScriptedEngine(ranks, tokenizer.encode("".join(words)), tokenizer.eos_token_id)
    observation_tokens = workload.context_tokens // workload.turns - workload.reply_tokens - _TEMPLATE_TOKENS
    make_env = partial(_Talks, words, observation_tokens)
    jobs = []
    for group in range(0, episode_count // workload.group_size, _RANKS):
        task = Task("talks", make_env, {"number": group})
        jobs += [Job(task, group, (group, sample)) for sample in range(workload.group_size)]
    config = RolloutConfig(
        max_turns=workload.turns,
        max_turn_tokens=workload.reply_tokens,
        max_context_tokens=2 * workload.context_tokens,
        retokenize=workload.retokenize,
    )
    start = time.perf_counter()
    episodes = collect(jobs, engine, template, config)
    return episodes, time.perf_counter() - start - engine.seconds


def _measure_here(workload: Workload, episode_count: int) -> Result:
    keep_freed_memory()
    args = train_grpo.parse(None, ["--env", "calculator"])
    ranks: Any = _OneOfEight()
    start_gib = host_peak_gib()
    own, rollout_seconds = _play_own_episodes(workload, episode_count * workload.episodes_factor, ranks)
    for rank in range(1, _RANKS):
        ranks.arriving.append(pickle.dumps(RankEpisodes([_as_of_rank(episode, rank) for episode in own])))

    phases: dict[str, float] = {}
    with timed(phases, "gather"):
        episodes = Sampler(ranks, Engine(ranks), None, 1.0, False, 1).gathered(RankEpisodes(own))
        del own
    with timed(phases, "update"):
        check_versions(episodes, 0)
        metrics = train_grpo.learn(args, 1, episodes, Objective(), _PolicyWithoutModel(ranks), None, None)
    with timed(phases, "metrics"):
        metrics |= summarise(episodes)
    with tempfile.TemporaryDirectory() as path:
        folder: Any = SimpleNamespace(path=Path(path), typed_path=path, record=lambda done: None)
        with RunLog(folder, args, ranks) as log, timed(phases, "log"):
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


def measure(name: str, episode_count: int = _FULL_SIZE) -> Result:
    """One of WORKLOADS, in a new process, so that the peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, WORKLOADS[name], episode_count).result()


def table(results: dict[str, Result]) -> str:
    """The results as a Markdown table."""
    lines = [
        "| workload | episodes | peak memory | before the step | Python outside the rollout | in the rollout |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, result in results.items():
        memory = f"{result.peak_gib:.2f} GiB | {result.start_gib:.2f} GiB"
        seconds = f"{result.outside_seconds:.1f} s | {result.rollout_seconds:.1f} s"
        lines.append(f"| {name} | {result.episodes:,} | {memory} | {seconds} |")
    return "\n".join(lines)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--episodes", type=COUNT, default=_FULL_SIZE, help="The episodes of a step, over all ranks.")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="Which workloads to run.")
    add("--json", metavar="FILE", help="Also write the results to this file.")
    args = parser.parse_args(argv)
    if args.episodes % 64:
        raise UserError("--episodes must be a multiple of 64, so that each of 8 ranks has whole groups of 8.")
    return args


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    results = {name: measure(name, args.episodes) for name in args.workloads}
    print(table(results))
    if args.json:
        Path(args.json).write_text(json.dumps({name: asdict(result) for name, result in results.items()}, indent=2))


if __name__ == "__main__":
    run_script(main)
