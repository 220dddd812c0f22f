"""--plan, and the settings that a start on GPUs takes from it."""

import re
from types import SimpleNamespace

import count_memory
import pytest
import runs
import torch
from transformers import AutoConfig

import train_grpo
import train_sft
from verbatim.run.plan import settle_memory_flags


@pytest.fixture
def qwen3(tmp_path):
    def folder_of(size):
        sizes = dict(head_dim=128, vocab_size=151936, max_position_embeddings=131072)
        AutoConfig.for_model(**count_memory.QWEN3[size], **sizes).save_pretrained(tmp_path / size)
        return tmp_path / size

    return folder_of


@pytest.fixture
def plan(qwen3, capsys):
    def run(size, gpus, *flags, script=train_grpo):
        status = runs.call(script.main, ["--model", qwen3(size), "--plan", gpus, *flags])
        return status, capsys.readouterr().out

    return run


def gib_of(phase, output):
    return float(re.search(rf"{phase} +([\d.]+) GiB", output)[1])


@pytest.mark.parametrize(("size", "lora_rank", "gpus", "context"), count_memory.ROWS)
def test_the_usual_jobs_fit_with_no_memory_flag(size, lora_rank, gpus, context, plan):
    status, output = plan(size, gpus, "--lora-rank", lora_rank, "--max-context-tokens", context)
    assert status == 0, output
    assert max(gib_of(phase, output) for phase in ("update", "rollout", "sync")) <= (22 if gpus == "1x24" else 76)
    assert int(re.search(r"holds (\d+) full-length", output)[1]) >= 1


def test_a_job_that_does_not_fit_is_told_what_would(plan):
    status, output = plan("8B", "1 X 24GB")
    assert status == 1 and "does not fit" in output
    assert plan("8B", re.search(r"or on (\w+)\.", output)[1])[0] == 0


def test_a_given_setting_is_obeyed_even_where_it_is_the_default(plan):
    status, output = plan("8B", "8x80", "--max-context-tokens", 131072, "--sequence-parallel", 1)
    assert status == 1 and "--sequence-parallel 1" in output
    assert re.search(r"would fit with --micro.*--sequence-parallel [248]", output)


def test_every_other_model_is_counted(plan, qwen3):
    fixed = ["--activation-checkpointing", "--offload=false", "--offload-optimizer=false", "--micro-batch-tokens", 4096]
    fixed += ["--sequence-parallel", 1, "--gpu-memory-fraction", 0.5]
    weights = 1.72e9 / 2**30

    def rollout_gib(*flags):
        return gib_of("rollout", plan("1.7B", "2x80", *fixed, *flags)[1])

    alone = rollout_gib()
    assert alone == pytest.approx(40 + 12 * weights / 2, abs=0.1)
    assert rollout_gib("--algo", "ppo") - alone == pytest.approx(12 * weights / 2, abs=0.15)
    assert rollout_gib("--kl-coef", 0.1) - alone == pytest.approx(2 * weights / 2, abs=0.15)
    assert rollout_gib("--teacher", qwen3("1.7B")) - alone == pytest.approx(2 * weights / 2, abs=0.15)
    assert rollout_gib("--reward-model", qwen3("1.7B")) - alone == pytest.approx(2 * weights, abs=0.5)


def test_supervised_training_has_a_plan_with_no_engine(plan):
    status, output = plan("1.7B", "1x80", script=train_sft)
    assert status == 0 and "update" in output and "rollout" not in output


def test_a_family_that_cannot_be_counted_is_not_refused(tmp_path, capsys):
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path)
    assert runs.call(train_grpo.main, ["--model", tmp_path, "--plan", "1x24"]) == 0
    assert "cannot count" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_start_on_gpus_sets_only_what_was_left_open(device, qwen3, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 80 * 2**30))
    ranks = SimpleNamespace(
        device=torch.device(device), count=8, per_node=8, gather=lambda one: [one], on_main=lambda work: work()
    )
    flags = f"--model {qwen3('8B')} --env gsm8k --dtype bfloat16 --max-context-tokens 131072 --micro-batch-tokens 4096"
    args = train_grpo.parse(flags.split())
    args.gpu_memory_fraction = 0.6
    settle_memory_flags(args, ranks)
    assert (args.micro_batch_tokens, args.gpu_memory_fraction) == (4096, 0.6)
    assert args.activation_checkpointing == (args.sequence_parallel > 1) == (device == "cuda")


@pytest.mark.slow
def test_the_plan_is_within_a_tenth_of_a_count_on_fake_tensors():
    assert "counted" in runs.finish(runs.start(["--rows", 6, "--layers", 2], script="scripts/count_memory.py"))
