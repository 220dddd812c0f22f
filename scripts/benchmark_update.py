"""For benchmark.py: the update alone, on made-up ids. It needs only torch and transformers."""

import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from episode import Episode, Turn
from update import Objective, Optimizer, update_policy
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


def count_recomputed(show: Callable[..., None]) -> None:
    """The tokens that an update computes over the unique ones. This is a count, and needs no model."""
    batch = TokenBatch([long_episode(30_000)])
    paths = build_paths(batch.turns(batch.everything))
    unique = sum(path.length - path.shared for path in paths)
    for budget in (4, 16, 32, 48):
        computed = sum(run.tokens for run in cut(paths, budget * 1024, as_tree=True))
        name = f"30 turns to 30,000 tokens, reasoning dropped, budget {budget}k"
        show(name, "unique tokens", f"{computed / unique:.2f}x the tokens", f"{computed:,} against {unique:,}")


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


def alternate(jobs: list[Callable[[], int]], repeats: int) -> list[tuple[float, int]]:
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


def compare(policy: Policy, repeats: int, show: Callable[..., None]) -> None:
    """The update against the machine's peak, and on the tree against rows."""
    _require_tree(policy)
    shared = one_turn(shared=True)
    apart = one_turn(shared=False)
    dropped = reasoning_dropped()
    show("8 x (64 + 128), update", "matrix-product peak", *_against_peak(policy, shared, repeats))
    show("no shared prefix, update", "plain rows", *_against_rows(policy, apart, repeats))
    show("8 x 4 turns, reasoning dropped, update", "one row per turn", *_against_rows(policy, dropped, repeats))


def compare_hybrid(dtype: torch.dtype, ranks: Ranks, repeats: int, show: Callable[..., None]) -> None:
    """The tree against rows, for a random model with gated-delta layers."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **_HYBRID)).save_pretrained(folder)
        policy = Policy(ModelConfig(Path(folder), dtype), ranks)
        _require_tree(policy)
        prompt = ids(512)
        episodes = [Episode(0, turns=[turn(prompt, ids(32))]) for _ in range(8)]
        show("a hybrid, 8 x (512 + 32), update", "plain rows", *_against_rows(policy, episodes, repeats))


def _require_tree(policy: Policy) -> None:
    if policy.tree_obstacle:
        raise UserError(f"the model has {policy.tree_obstacle}, so there is no tree to measure. Pass another --model.")


def _against_peak(policy: Policy, episodes: list[Episode], repeats: int) -> tuple[str, str]:
    """The table's last two cells: the result, and what was measured."""
    size = 8192 if torch.cuda.is_available() else 2048
    products = matrix_products(size, policy)
    on_tree, on_products = alternate([partial(update, policy, episodes, as_tree=True), products], repeats)
    seconds, tokens = on_tree
    peak_seconds, peak_operations = on_products
    # For each weight and token, the forward pass takes 2 operations and the backward pass 4.
    rate = 6 * policy.model.num_parameters() * tokens / seconds
    peak = peak_operations / peak_seconds
    return f"{rate / peak:.0%}", f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s; {seconds:.3g} s"


def _against_rows(policy: Policy, episodes: list[Episode], repeats: int) -> tuple[str, str]:
    """The table's last two cells: the result, and what was measured."""
    job = partial(update, policy, episodes)
    on_tree, on_rows = alternate([partial(job, as_tree=True), partial(job, as_tree=False)], repeats)
    seconds, tokens = on_tree
    row_seconds, row_tokens = on_rows
    detail = f"{seconds:.3g} s against {row_seconds:.3g} s; {tokens:,} tokens against {row_tokens:,}"
    return f"{row_seconds / seconds:.2f}x", detail
