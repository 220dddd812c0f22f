"""The checks of a machine with GPUs, which scripts/check_gpu.py runs. Each name starts with that of its check.

If this file is named on a machine without a GPU, they run at a tiny size.
"""

import functools
import gc
import shutil
from unittest import mock

import pytest
import runs
import torch
from benchmarks import update_alone
from parts import model_config
from real_shapes import save_real_shape
from safetensors.torch import load_file
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM
from trees import ON_TREE, assert_matches_plain_passes, placed

from episode import Episode
from verbatim.hardware import compute_dtype
from verbatim.training import tree_attention
from verbatim.training.kernels import Kernels
from verbatim.training.policy import Policy

pytestmark = pytest.mark.gpu

ON_GPU = torch.cuda.is_available()
GPUS = max(1, torch.cuda.device_count())
DTYPE = compute_dtype("auto") if ON_GPU else torch.float32
HAS_BF16 = not ON_GPU or DTYPE is torch.bfloat16

DENSE = "Qwen3-0.6B"
PPO = "--engine transformers --algo ppo --kl-coef 0.01"
FULLEST = "--engine transformers --activation-checkpointing --micro-batch-tokens 2048 --max-context-tokens 8192"
WITH_VLLM = {
    "dense": (DENSE, ""),
    "adapter": (DENSE, "--lora-rank 8 --lr 1e-2 --offload"),
    "experts": ("Qwen3-30B-A3B", ""),
    "tensor parallel": ("Qwen3-30B-A3B", "--tensor-parallel 2"),
}


@pytest.fixture(scope="module")
def real_shape(tmp_path_factory):
    return functools.cache(lambda name: save_real_shape(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def rank_count_for(flags):
    if "parallel 2" not in flags:
        return GPUS
    if ON_GPU and GPUS % 2:
        pytest.skip("needs an even number of GPUs")
    return max(2, GPUS)


def train(model, out, flags):
    """Each step's metrics. The run stops by itself if the trainer and the engine disagree."""
    gc.collect()
    torch.cuda.empty_cache()
    options = f"--dtype {'auto' if ON_GPU else 'float32'} --max-turn-tokens 16 --lr 1e-4 {flags}"
    runs.finish(runs.start(runs.flags(model, out, *options.split()), rank_count_for(flags)))
    return runs.metrics(out)


def flat_weights(folder):
    weights = {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


# ---- tree ----


@pytest.mark.parametrize("architecture", ON_TREE)
def test_tree_equals_plain_passes_in_fp32(architecture, tiny_model, ranks):
    assert_matches_plain_passes(tiny_model(architecture), ranks, seed=0)


def forking_turns():
    """A shared prompt that is longer than the models' windows, and second turns that append or rewrite."""
    ids = update_alone.ids
    prompt = ids(150)
    turns = []
    for index in range(3):
        first = update_alone.turn(prompt, ids(20 + 30 * index))
        history = first.sampled_ids[-5:] if index % 2 else first.sampled_ids
        turns += [first, update_alone.turn(prompt + history + ids(10), ids(25))]
    return turns


def on_plain_passes(folder, dtype, turns, advantages):
    """The log-probs and the gradient, on the host."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model.to(advantages.device)
    logprobs = torch.cat([plain_logprobs(model, turn) for turn in turns])
    (logprobs * advantages).sum().backward()
    gradients = [weight.grad.cpu().float().flatten() for _, weight in sorted(model.named_parameters())]
    return logprobs.detach().cpu(), torch.cat(gradients)


def on_tree(folder, ranks, turns, advantages):
    policy = Policy(model_config(folder, DTYPE), ranks)
    assert policy.tree_obstacle is None
    scores = policy.score(*placed(turns), lambda logprobs, _, tokens: (logprobs * advantages[tokens]).sum())
    gradients = [weight.grad.to_local().cpu().flatten() for _, weight in sorted(policy.model.named_parameters())]
    return scores.outputs, torch.cat(gradients)


@pytest.mark.parametrize("name", [DENSE, "Gemma-3-1B", "gpt-oss-20b", "Qwen3.5-0.8B"])
def test_tree_is_at_most_twice_as_far_from_fp32_as_plain_passes_are(name, real_shape, ranks):
    turns = forking_turns()
    advantages = torch.randn(placed(turns)[1], generator=torch.Generator().manual_seed(0)).to(ranks.device)
    exact_logprobs, exact_gradient = on_plain_passes(real_shape(name), torch.float32, turns, advantages)

    def errors(logprobs, gradient):
        return torch.stack([(logprobs - exact_logprobs).abs().mean(), gradient.dist(exact_gradient) / gradient.norm()])

    plain = errors(*on_plain_passes(real_shape(name), DTYPE, turns, advantages))
    with mock.patch.object(tree_attention, "_attend", wraps=tree_attention._attend) as without_flash:
        tree = errors(*on_tree(real_shape(name), ranks, turns, advantages))
    print(f"\n{name}: the log-probs and the gradient are off by {tree.tolist()}, and plain ones by {plain.tolist()}.")
    assert (tree <= 2 * plain + 1e-4).all(), f"{name} is computed wrongly on the tree"
    assert without_flash.called == (DTYPE is torch.float32)


# ---- train ----


def test_train_ppo_and_take_the_same_step_after_a_resume_with_offload(real_shape, tmp_path):
    model, whole, resumed = real_shape(DENSE), tmp_path / "whole", tmp_path / "resumed"
    expected = train(model, whole, f"{PPO} --save-every 1")[-1]
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step-000002", "model"))
    found = train(model, resumed, f"{PPO} --offload")[-1]
    for name in ("policy/grad_norm", "critic/grad_norm"):
        assert found[name] == pytest.approx(expected[name], rel=0.02)
    start, end, end_again = map(flat_weights, (model, whole / "model", resumed / "model"))
    assert end_again.dist(end) < 0.05 * end.dist(start)
    shutil.rmtree(tmp_path)  # Its checkpoints take gigabytes.


@pytest.mark.parametrize("flags", ["--offload-optimizer", "--lora-rank 16", "--sequence-parallel 2"])
def test_train_within_a_tenth_of_the_planned_memory(flags, real_shape):
    small = "" if ON_GPU else "--max-context-tokens 64 --micro-batch-tokens 16"
    arguments = ["--model", real_shape(DENSE), *f"--env none {FULLEST} {flags} {small}".split()]
    path = f"{runs.ROOT}:{runs.ROOT / 'scripts'}"
    process = runs.start(arguments, rank_count_for(flags), "tests/helpers/fullest_step.py", PYTHONPATH=path)
    print(f"\nWith {flags}: {runs.finish(process)}")


# ---- vllm ----


@pytest.mark.parametrize("case", WITH_VLLM)
def test_vllm_sleeps_wakes_with_the_new_weights_and_leaves_room_to_export(case, real_shape, tmp_path):
    pytest.importorskip("vllm")
    if torch.version.cuda and not ON_GPU:
        pytest.skip("this vLLM is built for GPUs")
    name, flags = WITH_VLLM[case]
    if case == "adapter" and HAS_BF16:
        flags += " --dtype bfloat16"  # In fp32, vLLM would get merged weights.
    rows = train(real_shape(name), tmp_path, f"--engine vllm --steps 3 {flags}")
    print(f"\n{case}: the gaps are {[round(row['policy/logprob_gap'], 5) for row in rows]}.")
    assert [row["policy/logprob_gap"] < 0.05 and row["policy/grad_norm"] > 0 for row in rows] == [True] * 3
    if ON_GPU and case != "adapter":  # Awake, it would add its whole share to the update. --offload would blur that.
        assert all(row["memory/gpu_update_gib"] < row["memory/gpu_rollout_gib"] for row in rows)
    moved = flat_weights(tmp_path / "model") - flat_weights(real_shape(name))
    assert moved.isfinite().all() and moved.any()
    shutil.rmtree(tmp_path)


# ---- speed ----


def test_speed_of_an_update_that_computes_each_prompt_once_and_is_compiled(real_shape):
    """The times are only shown. scripts/benchmark.py measures a model of your choice."""
    groups, length = (8, 512) if ON_GPU else (1, 32)
    prompts = [[group, *update_alone.ids(length - 1)] for group in range(groups)]
    episodes = [
        Episode(group, turns=[update_alone.turn(prompt, [number, *update_alone.ids(length // 2)])])
        for group, prompt in enumerate(prompts)
        for number in range(8)
    ]
    policy = update_alone.load_policy(real_shape(DENSE), DTYPE)
    chosen = policy.kernels

    def update(kernels, as_tree):
        policy.kernels = kernels
        return update_alone.update(policy, episodes, as_tree)

    variants = {"as a run takes it": (chosen, True), "on plain kernels": (Kernels(), True), "on rows": (chosen, False)}
    results = update_alone.alternate([functools.partial(update, *variant) for variant in variants.values()], repeats=3)
    for name, (seconds, tokens) in zip(variants, results, strict=True):
        print(f"\nThe update {name}: {seconds:.3g} s, at {tokens / seconds:,.0f} tokens a second.")
    (_, tree_tokens), _, (_, row_tokens) = results
    assert tree_tokens < 0.6 * row_tokens
    assert chosen.compiled == (ON_GPU and HAS_BF16)
