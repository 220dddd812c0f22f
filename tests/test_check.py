"""Every planted fault stops a run before it is trained on, in bf16 at a rate of 1e-6. No healthy run is stopped."""

import re
from dataclasses import replace

import pytest
import runs
import torch
from faults import FAULTS, ONLY_ON_VLLM
from hypothesis import given
from hypothesis import strategies as st
from parts import model_config
from tiny import plain_logprobs, set_logprobs
from transformers import AutoModelForCausalLM
from trees import placed, random_turns

from episode import Episode, Turn
from update import Objective, Optimizer, update_policy
from verbatim.check import Stamp, WeightFingerprints
from verbatim.training.check import find_faults
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import build_paths, deal, pack
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError

SUBTLE = ["--dtype", "bfloat16", "--lr", 1e-6, "--steps", 3, "--save-every", 0]
ON_BOTH = [name for name in FAULTS if name not in ONLY_ON_VLLM]
CPU = torch.device("cpu")


def architecture_for(fault):
    return "qwen3_moe" if "experts" in fault else "llama"


def assert_only_healthy_steps_are_kept(out, fault):
    healthy = [] if fault.endswith("from_the_start") else [1]
    assert [row["step"] for row in runs.metrics(out)] == healthy
    assert [int(path.name[-6:]) for path in out.glob("checkpoints/*")] == healthy


@pytest.mark.slow
@pytest.mark.parametrize("fault", ON_BOTH)
def test_a_fault_stops_the_run_and_the_step_before_it_is_saved(fault, tiny_model, tmp_path, monkeypatch):
    plant, expected = FAULTS[fault]
    plant(monkeypatch)
    with pytest.raises(UserError, match=expected):
        runs.train(tiny_model(architecture_for(fault)), tmp_path, *SUBTLE)
    assert_only_healthy_steps_are_kept(tmp_path, fault)


def assert_stopped_in_other_processes(faults, engine, rank_count, tiny_model, out):
    options = [*SUBTLE, "--engine", engine, "--max-turn-tokens", 24]  # Prompts must grow longer than a cache block.
    if "not_repacked" in faults[0]:
        options += ["--dtype", "auto"]  # vLLM repacks weights only for a precision that the CPU has instructions for.
    flags = runs.flags(tiny_model(architecture_for(faults[0])), out, *options)
    output = runs.run([",".join(faults), *flags], rank_count, "tests/helpers/faults.py", PYTHONPATH=str(runs.ROOT))
    for fault in faults:
        for rank in range(rank_count):
            assert re.search(f"{fault} on rank {rank}: .*{FAULTS[fault][1]}", output), output
        assert_only_healthy_steps_are_kept(out / fault, fault)


@pytest.mark.slow
def test_a_fault_on_one_of_two_ranks_stops_both(tiny_model, tmp_path):
    faults = [name for name in ON_BOTH if name != "experts"]
    assert_stopped_in_other_processes(faults, "transformers", 2, tiny_model, tmp_path)


def on_vllm(fault, rank_count):
    is_quick = rank_count == 1 and fault in ("kept_cache", "head_not_repacked_from_the_start")
    return pytest.param(fault, rank_count, marks=pytest.mark.slow if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("fault", "rank_count"), [on_vllm(fault, count) for fault in FAULTS for count in (1, 2)])
def test_a_fault_stops_a_run_on_vllm(fault, rank_count, tiny_model, tmp_path):
    pytest.importorskip("vllm")
    assert_stopped_in_other_processes([fault], "vllm", rank_count, tiny_model, tmp_path)


HEALTHY = {
    "dense": ("llama", []),
    "experts": ("qwen3_moe", []),
    "lora": ("llama", ["--lora-rank", 2]),
    "rate_0": ("llama", ["--lr", 0]),
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize(("engine", "steps"), [("transformers", 2), pytest.param("vllm", 200, marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_healthy_run_raises_no_alarm(kind, engine, steps, tiny_model, tmp_path):
    architecture, extra = HEALTHY[kind]
    flags = runs.flags(tiny_model(architecture), tmp_path, *SUBTLE, "--engine", engine, "--steps", steps, *extra)
    if engine == "vllm":
        runs.run(flags)
    else:
        runs.call(runs.train_grpo.main, flags)
    assert len(runs.metrics(tmp_path)) == steps


def stamped(turn):
    return replace(turn, stamp=str(Stamp.of(turn.prompt_ids, turn.sampled_ids, 1.0)))


sequences = st.lists(st.sampled_from([0, 1, 300]), min_size=1, max_size=6)
lists_of_turns = st.lists(st.builds(Turn.of, sequences, sequences), min_size=1, max_size=10)


@given(lists_of_turns, st.integers(1, 30), st.booleans(), st.data())
def test_just_the_turn_that_was_changed_is_found(turns, budget, as_tree, data):
    def faulty_tokens(turns):
        (dealt,) = deal(build_paths(placed(turns)[0]), budget, as_tree, 1)
        return [fault.first_token for run in dealt for fault in find_faults(run, pack(run, as_tree, CPU), 1.0)]

    turns = list(map(stamped, turns))
    assert faulty_tokens(turns) == []
    index = data.draw(st.integers(0, len(turns) - 1))
    field = data.draw(st.sampled_from(["prompt_ids", "sampled_ids"]))
    other = data.draw(sequences.filter(lambda ids: ids != getattr(turns[index], field)))
    lists = {"prompt_ids": turns[index].prompt_ids, "sampled_ids": turns[index].sampled_ids, field: other}
    turns[index] = replace(turns[index], ids=Turn.of(**lists).ids)
    assert faulty_tokens(turns) == [placed(turns)[0][index][0]]


@pytest.mark.parametrize("tensor", ["input_ids", "position_ids", "key_nodes", "targets", "parents"])
def test_a_mistake_in_packing_is_found(tensor):
    run = build_paths(placed(list(map(stamped, random_turns(0))))[0])
    batch = pack(run, True, CPU)
    values = getattr(batch.branches if tensor == "key_nodes" else batch, tensor).view(-1)
    values[-1] -= 1
    assert find_faults(run, batch, 1.0)


def hand_built(model, count):
    turns = [Turn.of([5, 6, 7 + index % 300], [8, 9, 10, 11, 12, 13]) for index in range(count)]
    for turn in turns:
        set_logprobs(turn, plain_logprobs(model, turn).tolist())
    return [Episode(index // 2, turns=[turn]) for index, turn in enumerate(turns)]


def update(policy, episodes, advantage=1.0):
    batch = TokenBatch(episodes)
    advantages = torch.full((batch.size,), advantage)
    return update_policy(policy, batch, [batch.everything], advantages, Objective(), Optimizer(0.0))


def test_turns_built_by_hand_train_and_are_checked_one_by_one(tiny_model, ranks):
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    episodes = hand_built(AutoModelForCausalLM.from_pretrained(tiny_model()), 200)
    logprobs = episodes[7].turns[0].logprobs
    logprobs[2] -= 15  # One token may be far off, as when it goes to another expert.
    set_logprobs(episodes[7].turns[0], logprobs)
    assert update(policy, episodes)["policy/logprob_gap"] == pytest.approx(15 / 1200, rel=1e-2)
    set_logprobs(episodes[41].turns[0], [-0.01] * 6)
    with pytest.raises(UserError, match=r"wrong log-probs in turn 1 of episode 41 \(of group 20\)"):
        update(policy, episodes)
    assert policy.updates == 1


def test_a_turn_that_needs_no_forward_pass_is_checked_too(tiny_model, ranks):
    episodes = hand_built(AutoModelForCausalLM.from_pretrained(tiny_model()), 4)
    episodes[3].turns[0] = replace(stamped(episodes[3].turns[0]), ids=Turn.of([1, 2, 3], [8, 9, 10, 11, 12, 13]).ids)
    with pytest.raises(UserError, match="wrong context in turn 1 of episode 3"):
        update(Policy(model_config(tiny_model(), torch.float32), ranks), episodes, advantage=0.0)


@pytest.mark.parametrize("size", [1, 3, 4, 1001])
def test_a_receipt_shows_a_change_in_the_last_bit_of_any_one_weight(size):
    weights = torch.randn(size + 1, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]

    def receipt_of(tensor):
        receipt = WeightFingerprints(torch.bfloat16)
        receipt.note("weight", tensor)
        return receipt

    assert receipt_of(weights).differing_from(receipt_of(weights.float())) == []
    for index in {0, size // 2, size - 1}:
        changed = weights.clone()
        changed.view(torch.int16)[index] ^= 1
        assert receipt_of(weights).differing_from(receipt_of(changed)) == ["weight"]
