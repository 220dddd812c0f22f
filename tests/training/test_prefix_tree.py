"""The prefix tree against one plain forward pass for each turn."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import model_config
from tiny import plain_logprobs, save_model
from transformers import AutoModelForCausalLM
from trees import ON_TREE, assert_matches_plain_passes, placed, random_turns

from episode import Turn
from verbatim.training import heads, tree_attention, tree_recurrence
from verbatim.training.policy import Critic, Policy
from verbatim.training.prefix_tree import build_paths, cut, deal, most_nodes, pack

ON_ROWS = ["falcon_h1", "gemma2"]


def long_turns(seed):
    """Forks before, on and after the edges of chunks of 64, forks off forks, and branches of very uneven lengths."""
    rng = random.Random(seed)

    def ids(count):
        return [rng.randrange(20, 200) for _ in range(count)]

    trunk = ids(270)
    turns = [Turn.of(trunk[:260], trunk[260:])]
    for fork in (1, 63, 64, 65, 127, 128, 258):
        turns.append(Turn.of(trunk[:fork], ids(rng.choice([2, 9, 70]))))
    # Below a second root, a piece of 3 chunks is padded to the 4 of another before its state is passed on.
    for length in (192, 256):
        prompt = ids(length + 1)
        turns += [Turn.of(prompt, ids(3)), Turn.of(prompt, ids(70))]
    for parent in rng.sample(turns, 3):
        turns.append(Turn.of(parent.prompt_ids + parent.sampled_ids[:-1], [7, *ids(4)]))
    return [*turns, turns[0]]


@pytest.mark.parametrize("budget", [24, 4096])  # 24 cuts each group across micro-batches
@pytest.mark.parametrize("architecture", ON_TREE + ON_ROWS)
@pytest.mark.slow
def test_logprobs_and_gradients_equal_plain_passes(architecture, budget, tiny_model, ranks):
    seed = len(architecture) + budget
    policy, _ = assert_matches_plain_passes(tiny_model(architecture), ranks, seed, micro_batch_tokens=budget)
    assert (policy.tree_obstacle is None) == (architecture in ON_TREE)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "gpt_oss"])
@pytest.mark.slow
def test_long_paths_are_attended_in_blocks_with_the_same_result(architecture, tiny_model, ranks, monkeypatch):
    monkeypatch.setattr(tree_attention, "_TINY_PATH", 0)
    monkeypatch.setattr(tree_attention, "SHORT_PATH", 3)
    monkeypatch.setattr(tree_attention, "QUERY_BLOCK", 4)
    policy, _ = assert_matches_plain_passes(tiny_model(architecture), ranks, seed=3)
    assert policy.tree_obstacle is None


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_next", "lfm2", "gpt_oss"])
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_forks_on_both_sides_of_a_chunks_edge_equal_plain_passes(architecture, checkpointing, tiny_model, ranks):
    folder = tiny_model(architecture)
    options = dict(make_turns=long_turns, activation_checkpointing=checkpointing)
    policy, _ = assert_matches_plain_passes(folder, ranks, seed=int(checkpointing), **options)
    assert policy.tree_obstacle is None


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_next", "qwen3_5_text", "lfm2", "gpt_oss"])
def test_lora_gradients_on_the_tree_equal_those_on_rows(architecture, tiny_model, ranks):
    policy = Policy(model_config(tiny_model(architecture), torch.float32), ranks, lora_rank=4)
    assert policy.tree_obstacle is None

    def gradient():
        policy.optimizer.zero_grad()
        policy.score(*placed(long_turns(2)), lambda logprobs, *_: logprobs.sum())
        return torch.cat([weight.grad.full_tensor().flatten() for weight in policy.trained.values()])

    gradient()
    policy.step(lr=1e-2)  # One factor of each adapter starts at zero.
    found = gradient()
    policy.tree_obstacle = "the test"
    policy.model.set_attn_implementation("eager")
    expected = gradient()
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_next", "lfm2", "gpt_oss"])
def test_a_filler_gives_every_weight_a_gradient_of_zero(architecture, tiny_model, ranks):
    policy = Policy(model_config(tiny_model(architecture), torch.float32), ranks)
    logprobs, _ = policy.root(pack([], True, ranks.device))
    logprobs.sum().backward()
    for name, weight in policy.trained.items():
        assert not weight.grad.full_tensor().any(), name


def test_the_delta_rule_takes_a_shared_prompt_once_and_pads_little(tiny_model, ranks, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    policy = Policy(model_config(tiny_model("qwen3_5_text"), torch.float32), ranks)
    switch = modeling_qwen3_5.torch_chunk_gated_delta_rule
    original = switch.original
    shapes = []
    monkeypatch.setattr(switch, "original", lambda q, *a, **k: shapes.append(q.shape[:2]) or original(q, *a, **k))
    replies = [[first] * 33 for first in range(7)] + [[9] * 401]
    policy.score(*placed([Turn.of([8] * 512, reply) for reply in replies]))
    assert shapes == [(1, 512), (7, 32), (1, 400)]


def test_the_probe_finds_a_state_that_is_lost_between_chunks(tiny_model, ranks, monkeypatch):
    cut_into_pieces = tree_recurrence._cut_into_pieces

    def without_parents(*args):
        pieces = cut_into_pieces(*args)
        for piece in pieces:
            piece.parent = None
        return pieces

    monkeypatch.setattr(tree_recurrence, "_cut_into_pieces", without_parents)
    assert "outside attention" in Policy(model_config(tiny_model("qwen3_5_text"), torch.float32), ranks).tree_obstacle


def flash_scores(query, key, query_starts, key_starts, scale, window_size_left):
    """[heads, nodes, keys], masked as flash attention masks them."""
    visible = []
    for queries, keys in zip(query_starts.diff().tolist(), key_starts.diff().tolist(), strict=True):
        own = torch.ones(queries, keys, device=query.device).tril(keys - queries)
        visible.append(own.triu(keys - queries - window_size_left) if window_size_left >= 0 else own)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return scores.masked_fill(torch.block_diag(*visible) == 0, -torch.inf)


def flash_forward(query, key, value, query_starts, key_starts, *_, scale, window_size_left, **__):
    value = value.nan_to_num()  # The kernel never reads another branch, where the probe puts NaN.
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = flash_scores(query, key, query_starts, key_starts, scale, window_size_left)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1), None, None, None


def flash_backward(grad, query, key, value, output, lse, query_starts, key_starts, *_, scale, window_size_left, **__):
    """Algorithm 2 of the FlashAttention-2 paper, which takes the output and the log-sum-exp on trust."""
    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    weights = (flash_scores(query, key, query_starts, key_starts, scale, window_size_left) - lse[..., None]).exp()
    weights_grad = torch.einsum("qhd,khd->hqk", grad, value)
    scores_grad = scale * weights * (weights_grad - (grad * output).sum(-1).T[..., None])
    query_grad = torch.einsum("hqk,khd->qhd", scores_grad, key)
    key_grad = torch.einsum("hqk,qhd->khd", scores_grad, query).unflatten(1, (-1, group)).sum(2)
    value_grad = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (-1, group)).sum(2)
    return query_grad, key_grad, value_grad


def test_sinks_around_flash_attentions_formulas_equal_plain_passes(tiny_model, ranks, monkeypatch):
    """A CPU has no flash kernel, so its formulas stand in for it. tests/test_gpu.py runs the kernel itself."""
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", flash_backward)
    monkeypatch.setattr(tree_attention, "_has_flash_kernel", lambda *args: True)
    policy, _ = assert_matches_plain_passes(tiny_model("gpt_oss"), ranks, seed=4)
    assert policy.tree_obstacle is None


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_next", "lfm2", "gpt_oss"])
def test_hybrids_and_sinks_are_on_the_tree_in_bf16(architecture, tiny_model, ranks):
    policy = Policy(model_config(tiny_model(architecture), torch.bfloat16), ranks)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).to(ranks.device)
    turns = random_turns(0)
    expected = torch.cat([plain_logprobs(plain, turn) for turn in turns]).cpu()
    assert policy.tree_obstacle is None
    assert (policy.score(*placed(turns)).outputs - expected).abs().mean() < 0.05


@pytest.mark.parametrize("nodes", [5, 200])
def test_large_attention_scores_keep_their_precision_in_bf16(nodes):
    inputs = torch.randn(3, nodes, 2, 64, generator=torch.Generator().manual_seed(0))
    inputs[:2, :, :, 0] += 100  # as a large bias on queries and keys does
    expected = torch.nn.functional.scaled_dot_product_attention(
        *inputs.bfloat16().float().transpose(1, 2), is_causal=True
    )
    found = tree_attention._attend(*inputs.bfloat16(), None, None)
    assert (found - expected.transpose(0, 1)).abs().mean() < 0.01


def test_a_recurrent_layer_that_the_config_does_not_declare_is_found_in_bf16(tiny_model, ranks, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    assert Policy(model_config(tiny_model(), torch.bfloat16), ranks).tree_obstacle is None
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x + 1e-3 * x.cumsum(1)))
    assert "outside attention" in Policy(model_config(tiny_model(), torch.bfloat16), ranks).tree_obstacle


def test_activation_checkpointing_changes_nothing(tiny_model, ranks):
    assert_matches_plain_passes(tiny_model(), ranks, seed=1, activation_checkpointing=True)


def test_logits_exist_for_a_bounded_number_of_positions(tiny_model, ranks, monkeypatch):
    sizes = []
    apply = heads.TokenLogprobs.apply
    monkeypatch.setattr(heads, "LOGIT_TOKENS", 7)
    monkeypatch.setattr(heads, "CPU_BLOCK_BYTES", 5000)
    monkeypatch.setattr(heads.TokenLogprobs, "apply", lambda x, *rest: sizes.append(len(x)) or apply(x, *rest))
    assert_matches_plain_passes(tiny_model("gemma3_text"), ranks, seed=2)
    assert max(sizes) == 7


def test_entropy_and_its_gradient_equal_torchs():
    logits = torch.randn(5, 11, generator=torch.Generator().manual_seed(0), requires_grad=True)
    parents, targets = torch.tensor([0, 0, 2, 4]), torch.tensor([3, 3, 1, 10])
    logprobs, entropy = heads.TokenLogprobs.apply(logits, parents, targets, 0.7)
    expected = torch.distributions.Categorical(logits=logits / 0.7)
    losses = (
        logprobs.sum() + entropy.square().sum(),
        expected.logits[parents, targets].sum() + expected.entropy().square().sum(),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "qwen3_next", "lfm2", "gpt_oss"])
def test_critic_values_equal_plain_passes_and_attend_to_the_end_token(architecture, tiny_model, ranks):
    critic = Critic(model_config(tiny_model(architecture), torch.float32), ranks)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).model.to(ranks.device)
    turns = [*long_turns(3)[:5], Turn.of([4, plain.config.pad_token_id, 5], [6, plain.config.pad_token_id])]
    assert critic.tree_obstacle is None
    assert not critic.score(*placed(turns)).outputs.any()
    torch.nn.init.ones_(critic.root.value.weight)
    rows = [torch.tensor([turn.prompt_ids + turn.sampled_ids], device=ranks.device) for turn in turns]
    expected = [
        plain(row).last_hidden_state[0, len(t.prompt_ids) - 1 : -1].sum(-1) for row, t in zip(rows, turns, strict=True)
    ]
    torch.testing.assert_close(critic.score(*placed(turns)).outputs, torch.cat(expected).cpu(), atol=1e-4, rtol=0)


sequences = st.lists(st.sampled_from([0, 1, 300]), min_size=1, max_size=6)


@given(
    st.lists(st.builds(Turn.of, sequences, sequences), min_size=1, max_size=12), st.integers(1, 30), st.integers(1, 3)
)
def test_every_token_is_scored_once_in_its_own_context(turns, budget, rank_count):
    expected = [(t.prompt_ids + t.sampled_ids[:i], id) for t in turns for i, id in enumerate(t.sampled_ids)]
    found = []
    dealt = deal(build_paths(placed(turns)[0]), budget, True, rank_count)
    assert len({len(runs) for runs in dealt}) == 1
    for run in sum(dealt, []):
        batch = pack(run, True, torch.device("cpu"))
        assert batch.input_ids.numel() <= budget or len(run) <= 1
        root_paths = [path.tolist() for path in batch.branches.key_nodes.split(batch.branches.key_lengths)]
        for node, target, token in zip(batch.scored_nodes[batch.parents], batch.targets, batch.tokens, strict=True):
            path = next(path for path in root_paths if node in path)
            context = path[: path.index(node) + 1]
            assert batch.position_ids[0, context].tolist() == list(range(len(context)))
            found.append((int(token), (batch.input_ids[0, context].tolist(), int(target))))
    assert sorted(found) == list(enumerate(expected))


def test_a_shared_prefix_is_computed_once():
    turns = [Turn.of([7] * 100, [first, 1, 2]) for first in range(8)]
    assert pack(build_paths(placed(turns)[0]), True, torch.device("cpu")).input_ids.numel() == 100 + 8 * 2


def forking_episode(rng, context, turn_count, reasoning, prompt=()):
    history = [*prompt, *rng.choices(range(1000), k=context - len(prompt))]
    ends = [max(len(prompt), context * number // turn_count) for number in range(1, turn_count + 1)]
    return [Turn.of(history[:end], rng.choices(range(1000), k=reasoning)) for end in ends]


def unique_tokens(paths):
    return sum(path.length - path.shared for path in paths)


@pytest.mark.parametrize("seed", range(3))
def test_an_episode_whose_reasoning_is_dropped_is_computed_about_once_at_every_budget(seed):
    paths = build_paths(placed(forking_episode(random.Random(seed), 30_000, 30, 300))[0])
    for budget in [1, *range(1024, 65_536, 1024)]:
        computed = sum(run.tokens for run in cut(paths, budget, True))
        assert computed <= (1.2 if budget < 20_000 else 1) * unique_tokens(paths), budget


@pytest.mark.parametrize("seed", range(20))
def test_a_larger_budget_never_computes_more_and_no_run_outgrows_the_plan(seed):
    rng = random.Random(seed)
    prompt = rng.choices(range(1000), k=rng.choice([5, 700]))
    turns = []
    for _ in range(rng.randint(1, 4)):
        turns += forking_episode(rng, rng.randint(800, 6000), rng.randint(1, 20), rng.randint(2, 900), prompt)
    paths = build_paths(placed(turns)[0])
    longest = max(path.length for path in paths)
    totals = []
    for budget in sorted([longest - 1, longest, longest + 1, *rng.sample(range(1, 20_000), 12), 10**6]):
        runs = cut(paths, budget, True)
        sizes = [pack(run.paths, True, torch.device("cpu")).input_ids.numel() for run in runs]
        assert sizes == [run.tokens for run in runs]
        assert max(sizes) <= most_nodes(budget, longest)
        assert sum(len(path.turns) for run in runs for path in run.paths) == len(turns)
        totals.append(sum(sizes))
    assert totals == sorted(totals, reverse=True)
    assert totals[-1] == unique_tokens(paths)


def test_a_cut_falls_between_groups_where_it_can():
    turns = [Turn.of([group] * 100, [first] * 11) for group in range(3) for first in range(8)]
    assert [run.tokens for run in cut(build_paths(placed(turns)[0]), 300, True)] == [180, 180, 180]


def test_ranks_get_about_equal_tree_tokens():
    rng = random.Random(0)
    turns = [Turn.of([group] * 50, [i] * rng.randint(5, 40 * (1 + group % 3))) for group in range(12) for i in range(8)]
    dealt = deal(build_paths(placed(turns)[0]), 100_000, True, 4)
    sizes = [sum(pack(run, True, torch.device("cpu")).input_ids.numel() for run in runs) for runs in dealt]
    assert max(sizes) < 1.15 * sum(sizes) / 4


def test_a_gated_delta_path_of_several_stretches_has_the_plain_gradient(tiny_model, ranks, monkeypatch):
    monkeypatch.setattr("verbatim.training.tree_recurrence._STRETCH", 64)
    folder = tiny_model("qwen3_5_text")
    plain = AutoModelForCausalLM.from_pretrained(folder)
    turn = Turn.of([5 + place % 50 for place in range(150)], [7, 8, 9])
    plain_logprobs(plain, turn).sum().backward()
    policy = Policy(model_config(folder, torch.float32), ranks)
    assert policy.tree_obstacle is None
    policy.score([(0, turn)], 3, lambda logprobs, *_: logprobs.sum())
    found = {name: weight.grad.full_tensor() for name, weight in policy.model.named_parameters()}
    torch.testing.assert_close(
        found, {name: weight.grad for name, weight in plain.named_parameters()}, atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
def test_rounding_alone_keeps_no_model_off_the_tree(tmp_path, ranks, monkeypatch):
    """With such large weights, bf16's rounding moves a log-prob by more than any fixed tolerance would allow."""
    folder = save_model(tmp_path, "llama", initializer_range=1.0, num_hidden_layers=32)
    assert Policy(model_config(folder, torch.bfloat16), ranks).tree_obstacle is None
    monkeypatch.setattr(tree_attention, "ROUNDING_MARGIN", 0)
    assert Policy(model_config(folder, torch.bfloat16), ranks).tree_obstacle is not None
