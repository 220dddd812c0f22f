"""What vLLM is started with, and what is said when it does not start. No engine is started here."""

import importlib.util
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from verbatim.ranks import Ranks
from verbatim.run.startup import choose_engine
from verbatim.sampling import vllm_engine, vllm_start
from verbatim.sampling.engine import EngineConfig
from verbatim.user_error import UserError


@pytest.fixture
def options_for(tiny_model, monkeypatch):
    """vLLM takes many seconds to import, so the two questions that are put to it are answered here."""

    def options(device, architecture="llama", capability=(9, 0), **kwargs):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(vllm_start, "_check_known", lambda name: None)
        monkeypatch.setattr(vllm_start, "_is_recurrent", lambda options: architecture == "lfm2")
        config = EngineConfig(tiny_model(architecture), torch.float32, 512, [], [], kwargs=kwargs)
        ranks = SimpleNamespace(device=torch.device(device), tensor_parallel=2, engine_count=1, engine_index=0)
        return vllm_start.llm_options(config, ranks)

    return options


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("max_model_len", "--max-context-tokens sets it"),
        ("gpu_memory_utilization", "--gpu-memory-fraction sets it"),
        ("logprobs_mode", "not be those of the policy"),
        ("quantization", "another model"),
        ("speculative_config", "draft model"),
        ("distributed_executor_backend", "inside the trainer's ranks"),
    ],
)
def test_an_argument_that_is_not_the_users_to_set_is_refused_by_name(name, reason):
    with pytest.raises(UserError, match=f'cannot set "{name}".*{reason}'):
        vllm_start.check_kwargs({"max_num_seqs": 8, name: 1})


def test_the_transformers_engine_refuses_arguments_for_vllm():
    with pytest.raises(UserError, match=r"\(max_num_seqs\) are arguments for vLLM"):
        choose_engine("transformers", 1, {"max_num_seqs": 8})


def test_chunked_prefill_is_refused_only_on_a_cpu(options_for):
    assert options_for("cuda", enable_chunked_prefill=True)["enable_chunked_prefill"]
    with pytest.raises(UserError, match='"enable_chunked_prefill" on a CPU'):
        options_for("cpu", enable_chunked_prefill=True)


def test_a_recurrent_model_on_a_gpu_keeps_its_prefix_cache_and_runs_fewer_sequences(options_for):
    options = options_for("cuda", "lfm2")
    assert options["enable_prefix_caching"] and options["enable_chunked_prefill"]
    assert options["max_num_seqs"] == 256
    assert options_for("cuda", "lfm2", max_num_seqs=64)["max_num_seqs"] == 64
    assert "max_num_seqs" not in options_for("cuda")


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_turn_the_custom_all_reduce_off(variable, options_for, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    assert not options_for("cuda")["disable_custom_all_reduce"]
    monkeypatch.setenv(variable, "max_split_size_mb:512, expandable_segments: True")
    assert options_for("cuda")["disable_custom_all_reduce"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:512", "max_split_size_mb:512,expandable_segments:True"),
        ("expandable_segments:False", None),
    ],
)
def test_a_start_on_a_gpu_turns_expandable_segments_on_unless_the_user_has_chosen(given, expected, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given)
    monkeypatch.setenv("LOCAL_RANK", "0")
    applied = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", applied.append)
    for name, answer in [("is_available", True), ("device_count", 1), ("set_device", None)]:
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    Ranks._pick_device(SimpleNamespace(per_node=1))
    assert applied == ([expected] if expected else [])
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == (expected or given)


def test_a_b200_without_flashinfers_kernels_gets_an_attention_that_needs_none(options_for, monkeypatch):
    assert "attention_backend" not in options_for("cuda")
    assert options_for("cuda", capability=(10, 0))["attention_backend"] == "TRITON_ATTN"
    assert options_for("cuda", capability=(10, 0), attention_backend="FLASH_ATTN")["attention_backend"] == "FLASH_ATTN"
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name == "flashinfer_cubin" or find(name, *rest)
    )
    assert "attention_backend" not in options_for("cuda", capability=(10, 0))


@pytest.mark.parametrize("has_room", [True, False])
def test_vllm_is_never_shut_down_in_its_sleep_and_hides_no_error(has_room, tiny_model, ranks, monkeypatch):
    calls, at_exit = [], []

    def wake_up():
        if not (has_room or at_exit):
            raise RuntimeError("CUDA Error: out of memory")
        calls.append("wake")

    core = SimpleNamespace(shutdown=lambda: calls.append("shutdown"))
    llm = SimpleNamespace(wake_up=wake_up, llm_engine=SimpleNamespace(engine_core=core))
    monkeypatch.setattr(vllm_engine, "start_llm", lambda *_: llm)
    monkeypatch.setattr(vllm_engine, "atexit", SimpleNamespace(register=at_exit.append))
    engine = vllm_engine.VllmEngine(EngineConfig(tiny_model(), torch.float32, 512, [], []), ranks)
    engine.asleep = True
    engine.close()
    assert bool(calls) == has_room
    for hook in at_exit:
        hook()
    assert calls == ["wake", "shutdown"]


def test_the_interpreters_folder_is_put_on_the_path_once(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    vllm_start._put_own_programs_on_path()
    vllm_start._put_own_programs_on_path()
    assert os.get_exec_path() == [str(Path(sys.executable).parent), "/nowhere"]


def test_a_failed_start_shows_the_root_of_the_chain_and_what_was_only_logged():
    error = RuntimeError("Engine core initialization failed")
    error.__cause__ = KeyError("wrapper")
    error.__cause__.__cause__ = MemoryError("out of memory")
    logged = logging.makeLogRecord({"msg": "no kernel for %s", "args": ("sm_70",)})
    assert vllm_start._explain(error, [logged], on_gpu=True).splitlines()[:3] == [
        "vLLM did not start: RuntimeError: Engine core initialization failed",
        "That was caused by MemoryError: out of memory",
        "It logged: no kernel for sm_70",
    ]
