"""Sampling with vLLM, in the trainer's own process."""

import atexit
import gc
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from safetensors.torch import save_file

from episode import Request
from verbatim.check import Stamp, WeightFingerprints
from verbatim.console import say
from verbatim.ranks import Ranks
from verbatim.sampling.engine import Adapter, Engine, EngineConfig, Requests, Sample, Samples, Weights
from verbatim.sampling.vllm_start import start_llm, takes_adapter, takes_images
from verbatim.stored_weights import StoredLayout
from verbatim.user_error import UserError

_SMALL_PARAMETER = 2**18  # numbers


class VllmEngine(Engine):
    """An engine on vLLM. On a GPU it sleeps while the trainer works."""

    checkpoint_names = True

    def __init__(self, config: EngineConfig, ranks: Ranks) -> None:
        super().__init__(config, ranks)
        self.on_gpu = ranks.device.type == "cuda"
        self.asleep = False
        self._temperatures: dict[int, float] = {}  # Of the running requests, as vLLM holds them.
        self._image_hashes: dict[int, list[str]] = {}  # Likewise.
        self._ever_loaded: set[str] = set()
        self._small_parameters: dict[str, torch.Tensor] = {}  # On the host, while it sleeps.
        self._adapter: Any = None  # vLLM's LoRARequest
        self._adapter_numbers = itertools.count(1)
        self.takes_adapter = takes_adapter(config)
        if config.rounds_adapter_away and not self.takes_adapter:
            say(
                "note: vLLM gets this model's LoRA merged into bf16 weights, which rounds away most of an early "
                "update. The sampler then lags the trainer, which --correction makes up for."
            )
        self.llm = start_llm(config, ranks)

    @property
    def works_ahead(self) -> bool:  # type: ignore[override]
        return self.on_gpu and self.llm.llm_engine.engine_core.engine_core.batch_queue is not None

    def _advance(self, requests: Requests) -> Samples:
        for request_id, request in requests.items():
            prompt: Any = {"type": "token", "prompt_token_ids": request.prompt_ids}
            if request.images:
                prompt = self._images.prompt(request)
            parameters = self._sampling_parameters(request)
            internal_id = self.llm.llm_engine.add_request(
                str(request_id), prompt, parameters, lora_request=self._adapter
            )
            if request.images:
                self._image_hashes[request_id] = self._images.in_use(internal_id)
            self._temperatures[request_id] = parameters.temperature
        # Even an eager vLLM compiles a sum, for token ranks that we never read. On a CPU that takes a C++ compiler.
        with nullcontext() if self.on_gpu else torch.compiler.set_stance("force_eager"):
            outputs = self.llm.llm_engine.step()
        finished = {}
        for output in outputs:
            if output.finished:
                request_id = int(output.request_id)
                self.prompt_tokens += len(output.prompt_token_ids)
                self.cached_tokens += output.num_cached_tokens or 0
                sample = output.outputs[0]
                logprobs = sample.logprobs.logprobs
                assert sample.logprobs.token_ids == list(sample.token_ids)
                temperature = self._temperatures.pop(request_id)
                images = self._image_hashes.pop(request_id, [])
                stamp = Stamp.of(output.prompt_token_ids, sample.token_ids, temperature, images)
                finished[request_id] = Sample(list(sample.token_ids), logprobs, sample.finish_reason, stamp)
        if any(request.stop for request in self.running.values()):
            self._end_at_own_stop_strings(finished)
        return finished

    def _end_at_own_stop_strings(self, finished: Samples) -> None:
        """End the requests that have met an agent's stop string. vLLM has no tokenizer unless --stop needs one."""

        def has_stopped(request_id: int, ids: list[int]) -> bool:
            request = self.running[request_id]
            return bool(request.stop) and self.has_just_stopped(request, ids)

        for request_id, sample in finished.items():
            if has_stopped(request_id, sample.ids):
                finished[request_id] = sample._replace(finish_reason="stop")
        for request_id, state in self._request_states().items():
            if has_stopped(request_id, state.detokenizer.output_token_ids):
                finished[request_id] = self._sample_so_far(request_id, state, "stop")
                self.llm.llm_engine.abort_request([str(request_id)])
                del self._temperatures[request_id]
                self._image_hashes.pop(request_id, None)

    @cached_property
    def _images(self) -> Any:
        from verbatim.sampling.images import VllmImages

        if not self._has_tower:
            raise UserError('a prompt has an image, and --engine-kwargs has "language_model_only". Leave that out.')
        return VllmImages(self.llm, self.config)

    @cached_property
    def _has_tower(self) -> bool:
        return takes_images(self.config)

    @cached_property
    def _stored_layout(self) -> StoredLayout:
        return StoredLayout(self.config.model)

    def _unfinished_samples(self) -> Samples:
        samples: Samples = {}
        for request_id, state in self._request_states().items():
            if state.detokenizer.output_token_ids:
                samples[request_id] = self._sample_so_far(request_id, state, "paused")
        return samples

    def _request_states(self) -> dict[int, Any]:
        """vLLM's state of each running request. It returns nothing for an aborted one, so samples are read here."""
        states = self.llm.llm_engine.output_processor.request_states.values()
        return {int(state.external_req_id): state for state in states}

    def _sample_so_far(self, request_id: int, state: Any, reason: str) -> Sample:
        ids = list(state.detokenizer.output_token_ids)
        images = self._image_hashes.get(request_id, [])
        stamp = Stamp.of(state.prompt_token_ids, ids, state.temperature, images)
        return Sample(ids, list(state.logprobs_processor.logprobs.logprobs), reason, stamp)

    def _sampling_parameters(self, request: Request) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            max_tokens=request.max_tokens,
            seed=request.seed,
            logprobs=0,  # Only that of the sampled id.
            flat_logprobs=True,  # One list for the reply. A dict for each token would slow every step.
            ignore_eos=True,  # The stop ids alone decide.
            stop_token_ids=self.config.stop_ids,
            stop=self.config.stop_strings,
            detokenize=bool(self.config.stop_strings),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def _load(self, weights: Weights) -> None:
        # The KV cache wakes last, which leaves its memory free for the tensors in transit.
        self._wake("weights")
        for name, parameter in self._parameters():
            if name in self._small_parameters:
                parameter.data.copy_(self._small_parameters.pop(name))
        self._adapter = None  # A reload makes vLLM forget it.
        self.receipt = WeightFingerprints(self.config.dtype)
        self.receipt.unloaded = self._reload(self.receipt.noting(weights))
        self._wake("kv_cache")
        self.asleep = False

    def load_adapter(self, adapter: Adapter) -> None:
        """vLLM reads an adapter only from files. It holds one, so each takes the place of the one before."""
        from vllm.lora.request import LoRARequest

        number = next(self._adapter_numbers)
        with tempfile.TemporaryDirectory() as folder:
            save_file(adapter.weights, f"{folder}/adapter_model.safetensors")
            adapter.config.save_pretrained(folder)
            self._adapter = LoRARequest(f"adapter-{number}", number, folder)
            self.llm.llm_engine.add_lora(self._adapter)

    def _parameters(self) -> list[tuple[str, torch.Tensor]]:
        return self.llm.apply_model(lambda model: list(model.named_parameters()))[0]

    def _reload(self, weights: Weights) -> list[str]:
        """Load the weights. Returns the parameters that vLLM loaded in some earlier sync, and not in this one."""
        if self._has_tower:
            # A tower never changes, but vLLM drops all its weights when it sleeps.
            weights = itertools.chain(weights, self._stored_layout.carried_tensors())
        loaded = reload_weights(self.llm, weights, self.on_gpu)
        self._ever_loaded |= loaded
        return sorted(self._ever_loaded - loaded)

    def _wake(self, part: str) -> None:
        if self.asleep:
            torch.cuda.empty_cache()  # vLLM maps memory itself, and cannot use what torch has cached.
            self.llm.wake_up(tags=[part])

    def _reset(self) -> None:
        if self.running:
            self.llm.llm_engine.abort_request([str(id) for id in self.running])
        super()._reset()
        self._temperatures.clear()
        self._image_hashes.clear()
        core = self.llm.llm_engine.engine_core.engine_core
        # A GPU schedules steps ahead, and those hold blocks of the cache.
        while core.batch_queue or core.scheduler.has_requests():
            self.llm.llm_engine.step()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache")
        if self._has_tower:
            self.llm.llm_engine.reset_encoder_cache()  # A reload empties it, and does not tell vLLM's scheduler.

    def count_cached_blocks(self) -> int:
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        return len(scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)

    def sleep(self) -> None:
        if self.on_gpu and not self.asleep:
            # A sync writes only what the trainer has. vLLM adds parameters of its own, such as scales, which are small.
            for name, parameter in self._parameters():
                if parameter.numel() <= _SMALL_PARAMETER:
                    self._small_parameters[name] = parameter.detach().to("cpu", copy=True)
            self.llm.sleep(level=2)  # This drops the weights as well, since the trainer has them.
            self.asleep = True

    def close(self) -> None:
        """vLLM would free a sleeping engine's memory a second time, and crash before any error had been printed."""
        if self.asleep:
            try:
                self.llm.wake_up()
            except RuntimeError:
                # An error's traceback still holds the update's memory. This runs before vLLM's own hook does.
                atexit.register(self._close_at_exit)
                return
            self.asleep = False
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()

    def _close_at_exit(self) -> None:
        with suppress(RuntimeError):  # After some errors CUDA fails for good, and that has been said.
            self.llm.wake_up()
            self.llm.llm_engine.engine_core.shutdown()


# ---- Giving vLLM new weights, with the parts that its own reload would leave stale ----

# gpt-oss's stacks of experts: the name in a checkpoint, and the name under which vLLM takes one expert.
_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


def reload_weights(llm: Any, weights: Weights, on_gpu: bool) -> set[str]:
    """Give vLLM new weights. Returns the names of the parameters that its model says it has loaded."""
    (model,) = llm.apply_model(lambda model: model)
    with _noting_loads(model) as loaded:
        if llm.model_config.hf_config.model_type == "gpt_oss":
            _reload_gpt_oss(llm, weights)
        else:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    if not on_gpu:
        _repack(model)
    return loaded


@contextmanager
def _noting_loads(model: Any) -> Iterator[set[str]]:
    """Collect the names of the parameters that the model loads. vLLM's reload only logs those that are missing."""
    loaded: set[str] = set()
    load_weights = model.load_weights

    def load_and_note(weights: Weights) -> set[str] | None:
        names = load_weights(weights)
        loaded.update(names or ())
        return names

    model.load_weights = load_and_note
    try:
        yield loaded
    finally:
        del model.load_weights


def _reload_gpt_oss(llm: Any, weights: Weights) -> None:
    """Reload gpt-oss, whose sinks and stacked experts vLLM copies straight into its parameters.

    During a reload those are placeholders, so the copies would be lost in silence. Single experts take another
    route, which works. The sinks wait until the real parameters are back.
    """
    sinks: dict[str, torch.Tensor] = {}

    def all_but_sinks() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            module, _, parameter = name.rpartition(".")
            if parameter == "sinks":
                sinks[name] = tensor
            elif parameter in _GPT_OSS_EXPERTS:
                for index, expert in enumerate(tensor):
                    yield f"{module}.{index}.{_GPT_OSS_EXPERTS[parameter]}", expert
            else:
                yield name, tensor

    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": all_but_sinks()})
    llm.apply_model(partial(_load_sinks, sinks=sinks, dtype=llm.model_config.dtype))


def _load_sinks(model: Any, sinks: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
    from vllm.model_executor.layers.attention import Attention

    model.load_weights(sinks.items())
    for module in model.modules():
        if isinstance(module, Attention):
            module.process_weights_after_loading(dtype)  # FlashInfer reads an fp32 copy of the sinks.


def _repack(model: Any) -> None:
    """Repack a tied head and the experts for vLLM's CPU kernels, which its reload forgets to do."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if isinstance(module, ParallelLMHead):
            method.process_weights_after_loading(module)
        elif getattr(method, "moe_kernel", None):
            method.moe_kernel.fused_experts.process_weights_after_loading(module)
