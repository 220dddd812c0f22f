"""Real vLLM in the trainer's process. Each engine is slow to start, so a few runs serve many tests."""

import json
import random
from itertools import islice

import psutil
import pytest
import runs
from runs import episodes, finish, flags, metrics, sampled, start
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_sft

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")

ON_VLLM = ["--engine", "vllm", "--temperature", 0.7]
NOTES_ITS_MEMORY = """
from pathlib import Path
from toy_envs import Noise

class Noting(Noise):
    def step(self, reply):
        Path(self.log).with_suffix(".maps").write_text(Path("/proc/self/maps").read_text())
        return super().step(reply)
"""


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    """A tiny model that was taught to write think blocks, with a generation config that would change its policy."""
    out, rng = tmp_path_factory.mktemp("thinker"), random.Random(0)

    def reply():
        words = rng.choices(["the", "answer", "is", "hello", "world", "again", "number"], k=4)
        return {"role": "assistant", "content": "<think>\n{} {}\n</think>\n\n{} {}".format(*words)}

    opening = ({"role": "user", "content": f"train {number % 5}"} for number in range(200))
    rows = [{"messages": [ask, reply(), {"role": "user", "content": "Again."}, reply()]} for ask in opening]
    options = ["--data", runs.write_jsonl(out / "rows.jsonl", rows), "--chat-template", "qwen3_without_thinking"]
    options += "--dtype float32 --steps 80 --prompts-per-step 4 --lr 3e-3 --eval-every 0".split()
    runs.call(train_sft.main, ["--model", tiny_model(), "--out", out / "sft", *options])
    file = out / "sft" / "model" / "generation_config.json"
    hostile = {"do_sample": True, "top_k": 2, "repetition_penalty": 2.0, "temperature": 0.1}
    file.write_text(json.dumps(json.loads(file.read_text()) | hostile))
    return file.parent


def run_thinker(model, out, ranks, *extra):
    options = ["--chat-template", "qwen3_without_thinking", "--retokenize", "--max-turn-tokens", 40, "--stop", "agai"]
    options += ["--steps", 3, "--lr", 3e-4, "--eval-every", 3, "--env-kwargs", json.dumps({"log": f"{out}.log"})]
    allocator = dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], "expandable_segments:True")
    env = out.with_suffix(".py")
    env.write_text(NOTES_ITS_MEMORY)
    arguments = flags(model, out, *ON_VLLM, *options, *extra, "--env", f"{env}:Noting", env=None)
    return runs.run(arguments, ranks, PYTHONPATH=f"{runs.ROOT}:{runs.TOYS.parent}", **allocator)


@pytest.fixture(scope="module")
def one_rank(thinker, tmp_path_factory):
    out = tmp_path_factory.mktemp("one_rank") / "run"
    out.with_suffix(".out").write_text(run_thinker(thinker, out, 1))
    return out


def test_the_gap_stays_small_after_updates_while_history_is_rewritten(one_rank):
    assert [row["step"] for row in metrics(one_rank)] == [0, 1, 2, 3]
    for row in metrics(one_rank)[1:]:
        assert row["policy/logprob_gap"] < 1e-4 and row["policy/grad_norm"] > 0 and row["template/rewrites"] > 0
    assert sum("reasoning_content" in episode.messages[1] for episode in episodes(one_rank, 3)) > 4


def test_the_same_prompt_gets_the_new_weights_and_not_the_generation_config(one_rank, thinker):
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (thinker, one_rank / "model")]
    for step, (own, other) in ((0, models), (3, models[::-1])):
        turn = episodes(one_rank, step, "eval")[0].turns[0]
        assert len(turn.prompt_ids) + len(turn.sampled_ids) > 32  # a block, which the prefix cache could keep
        assert plain_logprobs(own, turn, 0.7).tolist() == pytest.approx(turn.logprobs, abs=1e-3)
        assert plain_logprobs(other, turn, 0.7).tolist() != pytest.approx(turn.logprobs, abs=1e-2)


def test_a_stop_string_inside_a_token_keeps_the_token(one_rank, thinker):
    tokenizer = AutoTokenizer.from_pretrained(thinker)
    turns = [turn for step in (1, 2, 3) for episode in episodes(one_rank, step) for turn in episode.turns]
    stopped = [turn for turn in turns if "agai" in tokenizer.decode(turn.sampled_ids)]
    assert stopped and all("agai" not in tokenizer.decode(turn.sampled_ids[:-1]) for turn in stopped)
    assert any(tokenizer.decode(turn.sampled_ids).endswith("again") for turn in stopped)


def test_the_console_has_no_library_noise(one_rank, thinker):
    lines = one_rank.with_suffix(".out").read_text().splitlines()
    assert sum(line.startswith("step") for line in lines) == 4
    ours = ("step", "rollout: ", "writing", "finished", "to serve it", str(thinker))
    assert [line for line in lines if not line.startswith(ours)] == []


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_two_ranks_sample_and_learn_as_one_does(tensor_parallel, one_rank, thinker, tmp_path):
    out = tmp_path / "run"
    run_thinker(thinker, out, 2, "--tensor-parallel", tensor_parallel)
    assert "cpushm" not in out.with_suffix(".maps").read_text()  # A killed run would leave shared memory behind.
    for found, expected in zip(metrics(out)[1:], metrics(one_rank)[1:], strict=True):
        assert sampled(out, found["step"]) == sampled(one_rank, found["step"])
        assert found["policy/grad_norm"] == pytest.approx(expected["policy/grad_norm"], rel=1e-3)
    turns = sum(len(json.loads(line)["turns"]) for file in out.glob("episodes/*") for line in file.open())
    assert out.with_suffix(".log").read_text().count("step") == turns  # each env step ran once


def test_with_the_sync_disabled_the_guard_stops_the_run(tiny_model, tmp_path):
    output = runs.run(flags(tiny_model(), tmp_path, *ON_VLLM, env="StaleWeights"), status=1)
    assert "over --max-logprob-gap" in output and "stale weights" in output and "Traceback" not in output
    assert len(metrics(tmp_path)) == 1


def test_lora_on_experts_syncs_without_a_barrier(tiny_model, tmp_path):
    # With seed 0, two experts tie to within 1e-6 at one token, and on some CPUs rounding then picks the other.
    arguments = flags(tiny_model("qwen3_moe"), tmp_path, *ON_VLLM, "--lora-rank", 4, "--steps", 3, "--seed", 1)
    arguments.remove("--batched")
    runs.run(arguments)
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3]
    assert all(row["policy/logprob_gap"] < 1e-3 < row["policy/grad_norm"] for row in metrics(tmp_path))


def test_engine_kwargs_reach_vllm_and_its_objection_is_shown(tiny_model, tmp_path):
    below_the_context = json.dumps({"max_num_batched_tokens": 512})
    output = runs.run(flags(tiny_model(), tmp_path, *ON_VLLM, "--engine-kwargs", below_the_context), status=1)
    assert "vLLM did not start" in output and "max_num_batched_tokens (512)" in output
    assert "Traceback" not in output


def test_an_unknown_engine_kwarg_is_refused_with_the_nearest_name(tiny_model, tmp_path):
    output = runs.run(flags(tiny_model(), tmp_path, *ON_VLLM, "--engine-kwargs", '{"max_num_seq": 8}'), status=1)
    assert 'has "max_num_seq"' in output and 'Did you mean "max_num_seqs"?' in output


@pytest.mark.long
def test_memory_is_flat_over_200_steps(tiny_model, tmp_path):
    small_cache = ["--cpu-kv-cache-gib", 0.005]  # its pages become resident as they are first used
    process = start(flags(tiny_model(), tmp_path, *ON_VLLM, "--steps", 205, "--lr", 1e-5, *small_cache))
    steps = (line for line in process.stdout if line.startswith("step"))
    resident = [psutil.Process(process.pid).memory_info().rss / 2**30 for _ in islice(steps, 200)]
    finish(process)
    print(f"resident GiB after steps 50 and 200: {resident[49]:.4f}, {resident[199]:.4f}")
    assert resident[199] - resident[49] < 0.02
    assert metrics(tmp_path)[-1]["memory/host_gib"] == pytest.approx(resident[199], rel=0.5)


@pytest.mark.long
@runs.needs_gsm8k
@pytest.mark.parametrize("ranks", [1, 2])
def test_smollm_trains_on_gsm8k(ranks, tmp_path):
    options = ["--env", "gsm8k", "--data", runs.GSM8K / "train.jsonl", "--out", tmp_path, "--steps", 5]
    runs.run([*options, *"--prompts-per-step 2 --group-size 4 --max-turn-tokens 64 --eval-every 0".split()], ranks)
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3, 4, 5]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() == 134_515_008


def test_the_share_of_prompts_that_came_from_the_cache_is_logged(one_rank):
    """vLLM caches whole blocks, and these prompts are so short that a step's may share none."""
    shares = [row["tokens/cached_share"] for row in metrics(one_rank)[1:]]
    assert min(shares) >= 0 and 0 < max(shares) < 1


def test_a_parameter_that_no_sync_writes_survives_a_sleep(tiny_model, tmp_path):
    """A CPU never sleeps, so this fills the parameters with NaN in place of that."""
    code = f"""
import pathlib, torch
from verbatim.ranks import Ranks
from verbatim.sampling.engine import EngineConfig
from verbatim.sampling.vllm_engine import VllmEngine
from safetensors.torch import load_file

folder = pathlib.Path({str(tiny_model("qwen3"))!r})
engine = VllmEngine(EngineConfig(folder, torch.float32, 64, [0], [], cpu_kv_cache_gib=0.05), Ranks())
(model,) = engine.llm.apply_model(lambda model: model)
model.model.register_parameter("scale", torch.nn.Parameter(torch.tensor([3.0]), requires_grad=False))
engine.llm.sleep = lambda level: [weight.data.fill_(torch.nan) for weight in model.parameters()]
engine.llm.wake_up = lambda tags: None
engine.on_gpu = True
engine.sleep()
assert model.model.scale.isnan()
engine.on_gpu = False
engine.load_weights(load_file(folder / "model.safetensors").items(), 1)
print("the scale is", model.model.scale.item())
"""
    script = tmp_path / "sleep.py"
    script.write_text(code)
    assert "the scale is 3.0" in runs.run([], script=script, PYTHONPATH=str(runs.ROOT))
