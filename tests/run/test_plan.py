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
from verbatim import model_files
from verbatim.run.plan import settle_memory_flags
from verbatim.user_error import UserError

GIB = 2**30


@pytest.fixture
def qwen3(tmp_path):
    def folder_of(size):
        return count_memory.save_config(tmp_path / size, size)

    return folder_of


@pytest.fixture
def plan(qwen3, capsys):
    def run(size, gpus, *flags, script=train_grpo):
        status = runs.call(script.main, ["--model", qwen3(size), "--plan", gpus, *flags])
        return status, capsys.readouterr().out

    return run


def gib_of(phase, output):
    return float(re.search(rf"{phase} +([\d.]+) GiB", output)[1])


@pytest.fixture
def card(monkeypatch):
    """Makes this a machine with eight GPUs of one kind."""

    def install(gib, free_gib=None, has_bf16=True, host_gib=2000):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: ((free_gib or gib - 0.5) * GIB, gib * GIB))
        monkeypatch.setattr("verbatim.run.plan.host_room", lambda: host_gib * GIB)

    return install


def settled(model, flags, gpus=1, device="cuda", **set_by_a_program):
    """The flags as a real start leaves them."""
    ranks = SimpleNamespace(
        device=torch.device(device), count=gpus, per_node=gpus, gather=lambda one: [one], on_main=lambda work: work()
    )
    args = train_grpo.parse(["--model", model, "--env", "gsm8k", *flags.split()])
    vars(args).update(set_by_a_program)
    settle_memory_flags(args, ranks)
    return args


@pytest.mark.parametrize(("size", "flags"), count_memory.ROWS)
def test_the_usual_jobs_fit_with_their_save_and_export(size, flags, plan):
    _, gpus, *others = flags.split()
    status, output = plan(size, gpus, *others)
    assert status == 0, output
    phases = ("update", "rollout", "sync", "save", "export")
    assert max(gib_of(phase, output) for phase in phases) <= (22 if gpus == "1x24" else 76)
    assert int(re.search(r"holds (\d+) full-length", output)[1]) >= 1


def test_the_export_adds_the_largest_weight_in_fp32_and_vllms_graphs_stay(plan):
    resting = 2 * 4.02e9 / GIB + 12 * 66e6 / GIB  # the base in bf16, and the adapters with their moments
    embedding = 4 * 151936 * 2560 / GIB
    for engine, graphs in [("vllm", 1), ("transformers", 0)]:
        _, output = plan("4B", "1x24", "--lora-rank", 32, "--engine", engine)
        assert gib_of("export", output) == pytest.approx(resting + embedding + graphs, abs=0.1)


def test_the_hosts_figure_has_what_is_offloaded_and_the_copy_for_a_save(plan):
    def host_gib(*flags):
        needs = re.search(r"host needs ([\d.]+) GiB, and ([\d.]+) more", plan("8B", "8x80", *flags)[1])
        return float(needs[1]), float(needs[2])

    weights = 8.19e9 / GIB
    plain, to_save = host_gib()
    assert to_save == pytest.approx(12 * weights, abs=0.1)
    assert host_gib("--offload-optimizer")[0] - plain == pytest.approx(8 * weights, abs=0.2)
    assert host_gib("--offload")[0] - plain == pytest.approx(12 * weights, abs=0.2)


def test_a_host_without_room_for_the_moments_is_named(plan, card, qwen3, capsys):
    card(79.6, host_gib=200)
    status, output = plan("32B", "8x80", "--max-context-tokens", 16384, "--offload-optimizer")
    assert status == 1 and "does not fit: the host lacks" in output
    settled(qwen3("32B"), "--max-context-tokens 16384 --offload-optimizer", gpus=8)
    assert "warning: by the plan, the host lacks" in capsys.readouterr().out


def test_the_plan_goes_by_the_precision_and_the_size_of_the_local_card(plan, card):
    status, output = plan("4B", "1x16", "--lora-rank", 8)
    assert status == 0 and "counted in bfloat16" in output and "T4" in output
    card(14.6, has_bf16=False)
    status, output = plan("4B", "1x16", "--lora-rank", 8)
    assert status == 1 and "counted in float32" in output and "12.6 GiB are usable" in output
    with pytest.raises(UserError, match="vLLM refuses bfloat16"):
        plan("4B", "1x16", "--dtype", "bfloat16")


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, "--tensor-parallel 8", "sizes work: 1, 2, 4\\."),
        ({"num_attention_heads": 40, "num_key_value_heads": 10}, "--tensor-parallel 4", "sizes work: 1, 2\\."),
        ({"model_type": "qwen3_next"}, "--sequence-parallel 2", "no recurrent layers"),
        ({"model_type": "gpt2", "n_head": 12}, "--tensor-parallel 8", "cannot split"),
        ({"model_type": "gpt2"}, "--max-context-tokens 2048", "1024 positions"),
        ({}, "--tensor-parallel 3", "must divide the number of ranks"),
        ({}, "--tensor-parallel 2 --engine transformers", "needs the vLLM engine"),
        ({}, '--engine-kwargs {"quantization":"fp8"}', "cannot set"),
        ({"quantization_config": {"quant_method": "awq"}}, "", "is quantized"),
    ],
)
def test_what_cannot_start_is_refused_by_the_plan_and_before_the_download(config, flags, cause, card, tmp_path):
    AutoConfig.for_model(**{"model_type": "qwen2"} | config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=cause):
        runs.call(train_grpo.main, ["--model", tmp_path, "--plan", "8x80", *flags.split()])
    card(80)
    with pytest.raises(UserError, match=cause):
        settled(tmp_path, flags, gpus=8)


def test_the_plan_never_chooses_a_split_that_vllm_refuses(card, tmp_path):
    sizes = dict(hidden_size=5120, intermediate_size=17920, num_hidden_layers=40, max_position_embeddings=131072)
    AutoConfig.for_model("llama", num_attention_heads=40, num_key_value_heads=10, **sizes).save_pretrained(tmp_path)
    card(24)
    assert settled(tmp_path, "--max-context-tokens 32768 --lora-rank 8", gpus=8).tensor_parallel == 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_a_model_with_a_tower_is_counted_with_it(family, tmp_path, capsys):
    config = AutoConfig.for_model(family)
    config.save_pretrained(tmp_path / "whole")
    config.text_config.save_pretrained(tmp_path / "text")
    exports = []
    for folder in ("whole", "text"):
        assert runs.call(train_grpo.main, ["--model", tmp_path / folder, "--plan", "8x141", "--lora-rank", 8]) == 0
        exports.append(gib_of("export", capsys.readouterr().out))
    with torch.device("meta"):
        model = model_files.auto_class(tmp_path / "whole").from_config(config)
    tower = model.base_model.num_parameters() - model.get_decoder().num_parameters()
    assert exports[0] - exports[1] == pytest.approx(2 * tower / GIB, abs=0.1)


def test_a_job_that_does_not_fit_is_told_what_would(plan):
    status, output = plan("8B", "1 X 24GB")
    assert status == 1 and "does not fit" in output
    assert plan("8B", re.search(r"would fit .*on (\w+)\.", output)[1])[0] == 0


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


def test_a_family_that_cannot_be_counted_exits_with_2_and_still_starts(card, tmp_path, capsys):
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path)
    assert runs.call(train_grpo.main, ["--model", tmp_path, "--plan", "1x24"]) == 2
    assert "cannot count" in capsys.readouterr().out
    card(24)
    assert settled(tmp_path, "").gpu_memory_fraction == 0.5


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_start_on_gpus_sets_only_what_was_left_open(device, qwen3, card):
    card(80)
    flags = "--max-context-tokens 131072 --micro-batch-tokens 4096"
    args = settled(qwen3("8B"), flags, gpus=8, device=device, gpu_memory_fraction=0.6)
    assert (args.micro_batch_tokens, args.gpu_memory_fraction) == (4096, 0.6)
    assert args.activation_checkpointing == (args.sequence_parallel > 1) == (device == "cuda")


def test_a_start_leaves_alone_what_another_program_holds(qwen3, card):
    card(80)
    alone = settled(qwen3("1.7B"), "--offload=false").gpu_memory_fraction
    card(80, free_gib=59)
    assert settled(qwen3("1.7B"), "--offload=false").gpu_memory_fraction == pytest.approx(alone - 0.25, abs=0.011)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "layers"), [([6], 2), pytest.param([7, 8, 9], 4, marks=pytest.mark.long)], ids=["qwen3", "others"]
)
def test_the_plan_is_within_a_tenth_of_a_count_on_fake_tensors(rows, layers):
    output = runs.run(["--rows", *rows, "--layers", layers], script="scripts/count_memory.py")
    assert re.findall(r"(\w+): planned", output) == ["update", "save", "export"] * len(rows)
