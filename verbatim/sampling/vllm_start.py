"""Starting vLLM, and saying why when it does not start."""

import dataclasses
import difflib
import importlib.util
import logging
import math
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from verbatim.console import say
from verbatim.hardware import has_expandable_segments
from verbatim.model_files import is_multimodal, load_config
from verbatim.ranks import Ranks
from verbatim.sampling.engine import EngineConfig
from verbatim.user_error import UserError

# The second is what a torchvision says that was built for another torch.
_TORCHVISION_FAILURES = ["No module named 'torchvision", "operator torchvision::nms does not exist"]


def start_llm(config: EngineConfig, ranks: Ranks) -> Any:
    """An instance of vLLM's LLM class, in this process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    _put_own_programs_on_path()
    on_gpu = ranks.device.type == "cuda"
    if on_gpu:
        say(
            "starting vLLM: it loads the weights, compiles the model and captures CUDA graphs. "
            "That can take several minutes, and less the next time. VLLM_LOGGING_LEVEL=INFO shows each stage."
        )
    log = _ErrorLog()
    try:
        with log.listening():
            from vllm import LLM

            return LLM(**llm_options(config, ranks))
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explain(error, log.records, on_gpu)) from error


def _put_own_programs_on_path() -> None:
    """Put Python's own folder on PATH, as activating the venv would. vLLM uses FlashInfer only if it finds `ninja`."""
    own_folder = str(Path(sys.executable).parent)
    folders = os.get_exec_path()
    if own_folder not in folders:
        os.environ["PATH"] = os.pathsep.join([own_folder, *folders])


class _ErrorLog(logging.Handler):
    """Keeps the errors that vLLM logs. Of a model that it cannot import, it raises only "check the logs"."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    @contextmanager
    def listening(self) -> Iterator[None]:
        from vllm.config.logging import LoggingConfig
        from vllm.logger import configure_logging_if_needed

        # If it were left to LLM() to set up the log, that would remove this handler.
        configure_logging_if_needed(LoggingConfig())
        logger = logging.getLogger("vllm")
        level = logger.level
        logger.setLevel(min(level, logging.ERROR))  # The console's handler has its own level, and stays quiet.
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)


def _explain(error: Exception, records: list[logging.LogRecord], on_gpu: bool) -> str:
    lines = [f"vLLM did not start: {_describe(error)}"]
    root = _root_cause(error)
    if root is not error:
        lines.append(f"That was caused by {_describe(root)}")
    tracebacks = traceback.format_exception(error)
    for record in records:
        line = f"It logged: {record.getMessage()}"
        if record.exc_info and record.exc_info[1]:
            tracebacks += traceback.format_exception(record.exc_info[1])
            # vLLM imports a model in a subprocess, and quotes its whole traceback. The cause is the last line.
            line += ": " + _describe(record.exc_info[1]).splitlines()[-1]
        if line not in lines:
            lines.append(line)
    lines.append(_remedy("".join(tracebacks), on_gpu))
    return "\n".join(lines)


def _describe(error: BaseException) -> str:
    text = str(error).strip()
    frames = traceback.extract_tb(error.__traceback__)
    if frames and not text:  # A bare assert, of which vLLM has many.
        text = f"{frames[-1].line} ({frames[-1].filename}, line {frames[-1].lineno})"
    return f"{type(error).__name__}: {text}"


def _root_cause(error: BaseException) -> BaseException:
    chain = [error]
    while True:
        cause = chain[-1].__cause__
        if cause is None and not chain[-1].__suppress_context__:
            cause = chain[-1].__context__
        if cause is None or cause in chain:
            return chain[-1]
        chain.append(cause)


def _remedy(tracebacks: str, on_gpu: bool) -> str:
    if any(failure in tracebacks for failure in _TORCHVISION_FAILURES):
        return (
            "vLLM's code for this model imports torchvision, even for text. Install the torchvision that was built "
            "for this torch, from PyTorch's own package index, or pass --engine transformers."
        )
    memory_flag = "--gpu-memory-fraction" if on_gpu else "--cpu-kv-cache-gib"
    return (
        f"Its settings here are {memory_flag}, --max-context-tokens, --tensor-parallel and --engine-kwargs. "
        "VLLM_LOGGING_LEVEL=INFO shows its log. For a model that vLLM lacks, pass --engine transformers."
    )


# ---- Which of vLLM's arguments --engine-kwargs may change ----

_SET_BY_FLAG = {
    "model": "--model",
    "revision": "--model",
    "tokenizer": "--model",
    "tokenizer_revision": "--model",
    "chat_template": "--chat-template",
    "dtype": "--dtype",
    "seed": "--seed",
    "max_model_len": "--max-context-tokens",
    "tensor_parallel_size": "--tensor-parallel",
    "gpu_memory_utilization": "--gpu-memory-fraction",
    "kv_cache_memory_bytes": "--cpu-kv-cache-gib (on a GPU, --gpu-memory-fraction)",
    "skip_tokenizer_init": "--stop",
    "mm_processor_kwargs": "--processor-kwargs",
}

_REFUSED_BECAUSE = {
    "vLLM would run another model than the one that is trained": [
        "convert",
        "disable_sliding_window",
        "enable_lora",
        "hf_config_path",
        "hf_overrides",
        "kv_cache_dtype",
        "limit_mm_per_prompt",
        "mm_processor_cache_gb",
        "mm_device_do_normalize",
        "load_format",
        "model_class_overrides",
        "model_weights",
        "quantization",
        "quantization_config",
        "runner",
        "trust_remote_code",
    ],
    "the samples or their log-probs would not be those of the policy": [
        "generation_config",
        "logits_processors",
        "logprobs_mode",
        "override_generation_config",
        "watermark_config",
    ],
    "the weight sync does not reach a draft model, a moved expert or an outside cache": [
        "enable_eplb",
        "kv_offloading_size",
        "kv_transfer_config",
        "spec_method",
        "spec_model",
        "spec_tokens",
        "speculative_config",
    ],
    "vLLM runs inside the trainer's ranks, and takes turns with it on their devices": [
        "data_parallel_size",
        "device_ids",
        "distributed_executor_backend",
        "enable_sleep_mode",
        "nnodes",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
    ],
}


def check_kwargs(kwargs: dict[str, Any]) -> None:
    """Refuse the names in --engine-kwargs that are not the user's to set, or that vLLM does not know."""
    for name in kwargs:
        if name in _SET_BY_FLAG:
            raise UserError(f'--engine-kwargs cannot set "{name}", because {_SET_BY_FLAG[name]} sets it.')
        for reason, names in _REFUSED_BECAUSE.items():
            if name in names:
                raise UserError(f'--engine-kwargs cannot set "{name}": {reason}. Leave it out.')
    if importlib.util.find_spec("vllm"):  # --plan also runs where it is not installed.
        for name in kwargs:
            _check_known(name)


def _check_known(name: str) -> None:
    from vllm import EngineArgs

    known = [field.name for field in dataclasses.fields(EngineArgs)]
    if name in known:
        return
    message = f'--engine-kwargs has "{name}", which is not an argument of vLLM\'s LLM class.'
    for similar in difflib.get_close_matches(name, known, n=1):
        message += f' Did you mean "{similar}"?'
    raise UserError(message)


# ---- The arguments that vLLM starts with ----

_LFM2_TYPES = ("lfm2", "lfm2_moe")
_SPLIT_SIZES = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM makes room for one of these.
# In these, vLLM adapts every layer that the trainer does. It might leave out a router or a recurrent layer.
_ADAPTER_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "gemma2", "gemma3_text")
# vLLM insists on a block of a recurrent model's state for each sequence. An H100's default of 1,024 may not fit.
RECURRENT_SEQUENCES = 256


def llm_options(config: EngineConfig, ranks: Ranks) -> dict[str, Any]:
    """The arguments of vLLM's LLM class."""
    check_kwargs(config.kwargs)
    text_config = load_config(config.model).get_text_config()
    required = {
        "model": str(config.model),
        "dtype": str(config.dtype).removeprefix("torch."),
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": ranks.tensor_parallel,
        "max_model_len": config.max_context_tokens,
        "logprobs_mode": "processed_logprobs",  # After the temperature, as the trainer computes them.
        "generation_config": "vllm",  # The checkpoint's top-k or repetition penalty must not apply.
        "skip_tokenizer_init": not config.stop_strings,
        "language_model_only": True,  # No tower is loaded.
        "hf_overrides": _missing_settings(text_config) | _head_settings(config),
        "seed": (config.seed * ranks.engine_count + ranks.engine_index) % 2**32,  # It also seeds `random`.
    }
    if takes_images(config):
        required |= _image_options(config, ranks)
    if takes_adapter(config):
        rank = min(rank for rank in _ADAPTER_RANKS if rank >= config.lora_rank)
        required |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 1}
    if ranks.device.type == "cuda":
        for_device = _gpu_options(config, _is_recurrent(required))
    else:
        _check_cpu_can_run(config, text_config)
        for_device = _cpu_options(config, text_config.model_type, _is_recurrent(required))
    return required | for_device | {"use_tqdm_on_load": False} | config.kwargs


def tensor_parallel_sizes(config: Any, rank_count: int) -> list[int]:
    """The values of --tensor-parallel by which vLLM can split a model on this many ranks."""
    config = config.get_text_config()
    split = [getattr(config, name, None) or 0 for name in _SPLIT_SIZES]
    common = math.gcd(rank_count, *split)
    sizes = [size for size in range(1, common + 1) if common % size == 0]
    key_heads = getattr(config, "num_key_value_heads", None) or 1  # They are split, or else copied.
    return [size for size in sizes if key_heads % size == 0 or size % key_heads == 0]


def takes_adapter(config: EngineConfig) -> bool:
    can_adapt = load_config(config.model).model_type in _ADAPTER_TYPES and config.lora_rank <= max(_ADAPTER_RANKS)
    return config.rounds_adapter_away and can_adapt


def takes_images(config: EngineConfig) -> bool:
    """Whether vLLM loads the tower. An env may show an image at any turn, so a model that has one always does."""
    if config.kwargs.get("language_model_only") or not is_multimodal(load_config(config.model)):
        return False
    from verbatim.vision import load_processor

    try:
        load_processor(config.model, config.processor_kwargs)
    except UserError:
        return False  # The first image, if any comes, raises this error again.
    return True


def _image_options(config: EngineConfig, ranks: Ranks) -> dict[str, Any]:
    from verbatim.pictures import MAX_EPISODE_IMAGES

    return {
        "language_model_only": False,
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"image": MAX_EPISODE_IMAGES, "video": 0, "audio": 0},
        "mm_processor_kwargs": config.processor_kwargs,
        # vLLM's own normalising reads only the model's files, and misses the processor's defaults and our kwargs.
        "mm_device_do_normalize": False,
        "mm_processor_cache_gb": 0,  # With its cache, vLLM would hand out an image's tensors only the first time.
        "skip_mm_profiling": ranks.device.type == "cpu",  # It only sizes the cache, and a flag does that on a CPU.
    }


def _missing_settings(text_config: Any) -> dict[str, Any]:
    """Two widths that vLLM's LFM2 reads, and only Liquid's own config files have. transformers uses the hidden size."""
    if text_config.model_type not in _LFM2_TYPES:
        return {}
    return {name: text_config.hidden_size for name in ("conv_dim", "block_dim") if not hasattr(text_config, name)}


def _head_settings(config: EngineConfig) -> dict[str, Any]:
    """vLLM builds some multimodal models' heads from their text config alone, so that needs the setting too."""
    if not config.fp32_head:
        return {}
    settings = {"head_dtype": "float32"}
    return {**settings, "text_config": settings} if is_multimodal(load_config(config.model)) else settings


def _is_recurrent(options: dict[str, Any]) -> bool:
    """Whether some layers keep a state in place of keys and values, as in Qwen3.5, Qwen3-Next and LFM2."""
    from vllm import EngineArgs

    model_config = EngineArgs(**options).create_model_config()
    return model_config.is_hybrid or model_config.is_attention_free


def _gpu_options(config: EngineConfig, is_recurrent: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "enable_sleep_mode": True,
        "gpu_memory_utilization": config.gpu_memory_fraction,
        "enable_prefix_caching": True,
        # Tensor parallel's custom all-reduce shares buffers between ranks, which fails for expandable segments.
        "disable_custom_all_reduce": has_expandable_segments(),
    }
    if is_recurrent:
        # A state can be cached only where a prefill stops, so prefix caching needs prefills in chunks.
        options["enable_chunked_prefill"] = True
        options["max_num_seqs"] = RECURRENT_SEQUENCES
    if _lacks_flashinfer_kernels() and not config.kwargs.keys() & {"attention_backend", "attention_config"}:
        say("note: vLLM uses Triton's attention. For FlashInfer's, which is faster here, run: vllm download-kernels")
        options["attention_backend"] = "TRITON_ATTN"
    return options


def _lacks_flashinfer_kernels() -> bool:
    """On a B200 and its kin, vLLM picks FlashInfer's attention without looking whether its kernels are installed."""
    is_picked = torch.cuda.get_device_capability()[0] == 10
    return is_picked and importlib.util.find_spec("flashinfer_cubin") is None


def _cpu_options(config: EngineConfig, model_type: str, is_recurrent: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "enforce_eager": True,
        "worker_cls": "verbatim.sampling.vllm_cpu_worker.Worker",
        "kv_cache_memory_bytes": int(config.cpu_kv_cache_gib * 2**30),
        # Only whole blocks are cached, and the CPU's default block of 128 tokens is longer than many prompts.
        "block_size": 32,
        # After a partial prefill vLLM winds the request's generator back, which a CPU generator cannot do.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(4096, config.max_context_tokens),
        # A recurrent state can be cached only with chunked prefill.
        "enable_prefix_caching": not is_recurrent,
    }
    if model_type in _LFM2_TYPES:
        # The CPU's rotary kernel gives wrong results for LFM2, whose queries have an axis for the heads.
        options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    return options


def _check_cpu_can_run(config: EngineConfig, text_config: Any) -> None:
    """Refuse the settings with which vLLM would start on a CPU, and then fail while it samples."""
    has_gpus_runner = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"  # It needs Triton, and winds nothing back.
    if config.kwargs.get("enable_chunked_prefill") and not has_gpus_runner:
        raise UserError(
            '--engine-kwargs cannot turn on "enable_chunked_prefill" on a CPU, '
            "where vLLM fails on a seeded request whose prompt it has split. Leave it out."
        )
    has_gated_delta_layers = hasattr(text_config, "linear_conv_kernel_dim")
    if has_gated_delta_layers and config.dtype != torch.bfloat16:
        raise UserError(
            f"On a CPU, vLLM runs the gated-delta layers of {text_config.model_type} only in bfloat16. "
            "Pass --dtype bfloat16, or --engine transformers."
        )
