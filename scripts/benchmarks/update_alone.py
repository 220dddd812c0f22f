"""The update alone, on made-up ids. It needs only torch and transformers."""

import random
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.table import show, show_speedup
from episode import Episode, Turn
from update import Objective, Optimizer, make_optimizer, update_policy
from verbatim.hardware import compute_dtype, keep_freed_memory
from verbatim.model_files import fetch
from verbatim.ranks import Ranks
from verbatim.training import tree_attention
from verbatim.training.kernels import Kernels
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import build_paths, cut
from verbatim.training.sharding import ModelConfig
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError

# One period of Qwen3.5's layers, in about the proportions of its smallest model, at half the width.
_HYBRID = dict(
    layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    num_hidden_layers=4,
    vocab_size=8192,
    tie_word_embeddings=True,
    hidden_size=512,
    intermediate_size=1792,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    linear_num_key_heads=8,
    linear_num_value_heads=8,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)

_random = random.Random(0)


def ids(count: int) -> list[int]:
    return [_random.randrange(100, 300) for _ in range(count)]


def turn(prompt: list[int], reply: list[int]) -> Turn:
    return Turn.of(prompt, reply, [0.0] * len(reply))


def one_turn(shared: bool) -> list[Episode]:
    prompt = ids(64)
    episodes = []
    for index in range(8):
        if not shared:
            prompt = [index, *ids(63)]
        episodes.append(Episode(0, turns=[turn(prompt, ids(128))]))
    return episodes


def reasoning_dropped() -> list[Episode]:
    """Each reply is 24 tokens of reasoning and 8 of answer, and each observation is 16."""
    prompt = ids(256)
    episodes = [Episode(0) for _ in range(8)]
    for episode in episodes:
        history = prompt
        for _ in range(4):
            answer = ids(8)
            episode.turns.append(turn(history, ids(24) + answer))
            history = history + answer + ids(16)
    return episodes


def long_episode(context: int, turn_count: int = 30) -> Episode:
    """Each turn's reasoning is a hundredth of the last prompt, and the next prompt leaves it out."""
    history = ids(context)
    prompts = [history[: context * number // turn_count] for number in range(1, turn_count + 1)]
    return Episode(0, turns=[turn(prompt, ids(context // 100)) for prompt in prompts])


def count_recomputed(args: Namespace) -> None:
    """The tokens that an update computes over the unique ones. This is a count, and needs no model."""
    batch = TokenBatch([long_episode(30_000)])
    paths = build_paths(batch.turns(batch.everything))
    unique = sum(path.length - path.shared for path in paths)
    for budget in (4, 16, 32, 48):
        computed = sum(run.tokens for run in cut(paths, budget * 1024, as_tree=True))
        name = f"30 turns to 30,000 tokens, reasoning dropped, budget {budget}k"
        show(name, "unique tokens", f"{computed / unique:.2f}x the tokens", f"{computed:,} against {unique:,}")


def load_policy(folder: Path, dtype: torch.dtype, **settings: Any) -> Policy:
    """A policy that has an optimizer. `settings` are those of `ModelConfig`."""
    return Policy(ModelConfig(folder, dtype, make_optimizer=make_optimizer, **settings), Ranks())


def update(policy: Policy, episodes: list[Episode], as_tree: bool) -> int:
    """Forward, backward and optimizer step, on the tree or on plain rows. Returns the tokens computed."""
    batch = TokenBatch(episodes)
    kernels = policy.kernels
    if as_tree:
        policy.tree_obstacle = None
        policy.model.set_attn_implementation(tree_attention.NAME)
    else:
        policy.tree_obstacle = "the benchmark"
        policy.kernels = Kernels()  # A model that trains on rows has only the plain ones.
        policy.model.set_attn_implementation("sdpa" if policy.model._supports_sdpa else "eager")  # gpt-oss has no sdpa.
    advantages = torch.linspace(-1, 1, len(episodes))[batch.episode]
    objective = Objective(correction="none", max_logprob_gap=torch.inf)  # No sampler gave these log-probs.
    metrics = update_policy(policy, batch, [batch.everything], advantages, objective, Optimizer(1e-6))
    policy.kernels = kernels
    return int(metrics["tokens/computed"])


def alternate(jobs: Sequence[Callable[[], int]], repeats: int) -> list[tuple[float, int]]:
    """Each job's median seconds, without its first run, and what it returned."""
    times: list[list[float]] = [[] for _ in jobs]
    results = [0] * len(jobs)
    for _ in range(repeats + 1):
        for index, job in enumerate(jobs):
            start = time.perf_counter()
            results[index] = job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[index].append(time.perf_counter() - start)
    return [(median(own[1:]), result) for own, result in zip(times, results, strict=True)]


def matrix_products(size: int, policy: Policy) -> Callable[[], int]:
    """A job for `alternate` that runs at the machine's peak, and returns how many operations it took."""
    left, right = torch.randn(2, size, size, dtype=policy.config.dtype, device=policy.ranks.device)

    def products() -> int:
        for _ in range(20):
            torch.mm(left, right)
        return 20 * 2 * size**3

    return products


def measure(args: Namespace) -> None:
    """The update against the machine's peak, and on the tree against rows."""
    keep_freed_memory()
    dtype = compute_dtype(args.dtype)
    _measure_model(_on_the_tree(fetch(args.model), dtype), args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **_HYBRID)).save_pretrained(folder)
        prompt = ids(512)
        episodes = [Episode(0, turns=[turn(prompt, ids(32))]) for _ in range(8)]
        job = partial(update, _on_the_tree(Path(folder), dtype), episodes)
        against_rows("a hybrid, 8 x (512 + 32), update", "plain rows", job, args.repeats)


def _on_the_tree(folder: Path, dtype: torch.dtype) -> Policy:
    policy = load_policy(folder, dtype)
    if policy.tree_obstacle:
        raise UserError(f"the model has {policy.tree_obstacle}, so there is no tree to measure. Pass another --model.")
    return policy


def _measure_model(policy: Policy, repeats: int) -> None:
    shared = partial(update, policy, one_turn(shared=True), as_tree=True)
    apart = partial(update, policy, one_turn(shared=False))
    dropped = partial(update, policy, reasoning_dropped())
    products = matrix_products(8192 if torch.cuda.is_available() else 2048, policy)
    (seconds, tokens), (peak_seconds, peak_operations) = alternate([shared, products], repeats)
    # For each weight and token, the forward pass takes 2 operations and the backward pass 4.
    rate = 6 * policy.model.num_parameters() * tokens / seconds
    peak = peak_operations / peak_seconds
    detail = f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s; {seconds:.3g} s"
    show("8 x (64 + 128), update", "matrix-product peak", f"{rate / peak:.0%}", detail)
    against_rows("no shared prefix, update", "plain rows", apart, repeats)
    against_rows("8 x 4 turns, reasoning dropped, update", "one row per turn", dropped, repeats)


def against_rows(name: str, against: str, job: Callable[..., int], repeats: int) -> None:
    """Time an update on the tree and on rows. `job` takes `as_tree`, and returns the tokens computed."""
    sides = [partial(job, as_tree=True), partial(job, as_tree=False)]
    (seconds, tokens), (row_seconds, row_tokens) = alternate(sides, repeats)
    show_speedup(name, against, seconds, row_seconds, f"; {tokens:,} tokens against {row_tokens:,}")
