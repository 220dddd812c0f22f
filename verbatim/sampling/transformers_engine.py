"""Sampling with transformers, for where vLLM cannot be installed or lacks a model."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from episode import Request
from verbatim.check import Stamp, WeightFingerprints
from verbatim.model_files import auto_class, load_config, tower_names
from verbatim.ranks import Ranks
from verbatim.sampling.engine import Adapter, Engine, EngineConfig, Requests, Sample, Samples, Weights
from verbatim.sampling.prefix_cache import PrefixCache, holds_only_keys_and_values

_FEW_TOKENS = 16  # Computing this many again costs less than another forward pass.
_ROWS_FOR_WEIGHT_FIRST = range(9, 49)
_GROUPED_SDPA = "grouped_sdpa"


@dataclass
class _Row:
    """A request in the batch that is being decoded."""

    request_id: int
    request: Request
    generator: torch.Generator
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    fed_prompt_ids: list[int] = field(default_factory=list)  # As they went into the model.
    fed_images: list[str] = field(default_factory=list)
    path: list[int] = field(default_factory=list)  # Its nodes in the prefix cache.

    @property
    def ids_after_path(self) -> list[int]:
        return self.sampled_ids[len(self.path) - len(self.request.prompt_ids) :]

    def sample(self) -> Sample:
        stamp = Stamp.of(self.fed_prompt_ids, self.sampled_ids, self.request.temperature, self.fed_images)
        return Sample(self.sampled_ids, self.logprobs, self.finish_reason or "paused", stamp)


@dataclass
class _Batch:
    """What the model has computed of some sequences. They are padded on the left, so that all end together."""

    cache: Any
    mask: torch.Tensor  # [rows, width], true at the real tokens
    positions: torch.Tensor  # [rows, 1], of each row's last token
    logits: torch.Tensor  # [rows, vocabulary], for its next one

    def keep(self, rows: list[int]) -> None:
        """A row that is named twice is copied."""
        index = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
        self.positions = self.positions[index]
        self.logits = self.logits[index]


class TransformersEngine(Engine):
    """An engine on transformers' own forward pass.

    Equal prompts of a batch are computed once. So is any shared prefix, until the next sync, and new requests can join
    a running batch. With images or recurrent layers neither holds, and they wait until that batch ends.
    """

    BATCH_SIZE = 64

    def __init__(self, config: EngineConfig, ranks: Ranks) -> None:
        super().__init__(config, ranks)
        self.device = ranks.device
        self.takes_adapter = config.rounds_adapter_away
        self._adapter_hooks = ExitStack()
        # The default attention leaves out soft-capping, which Gemma 2 has.
        is_capped = getattr(load_config(config.model).get_text_config(), "attn_logit_softcapping", None)
        attention = "eager" if is_capped else None
        model: Any = auto_class(config.model).from_pretrained(
            config.model, dtype=config.dtype, attn_implementation=attention
        )
        self.model = model.to(self.device)
        if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
            model.set_attn_implementation(_GROUPED_SDPA)
        if self.device.type == "cpu" and config.dtype == torch.float32:
            for layer in model.modules():
                if type(layer) is torch.nn.Linear and layer.bias is None:
                    layer.forward = partial(_linear_on_cpu, layer)
        self._prefixes = PrefixCache()
        with torch.no_grad():
            trial = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=True)
        self._shares_prefixes = holds_only_keys_and_values(trial.past_key_values)
        self._most_cached_bytes = config.cpu_kv_cache_gib * 2**30
        if self.device.type == "cuda":  # The rest of the engine's share is for the weights and the running batch.
            self._most_cached_bytes = config.gpu_memory_fraction * torch.cuda.mem_get_info(self.device)[1] / 4
        self.waiting: deque[int] = deque()
        self.decoding: Iterator[Samples] = iter(())
        self._rows: list[_Row] = []  # The batch in hand.

    def _advance(self, requests: Requests) -> Samples:
        self.waiting.extend(requests)
        finished = next(self.decoding, None)
        if finished is None and self.waiting:
            self._rows = self._take_waiting()
            self.decoding = self._decode(self._rows)
        return finished or {}

    def _unfinished_samples(self) -> Samples:
        return {row.request_id: row.sample() for row in self._rows if row.sampled_ids and not row.finish_reason}

    def _take_waiting(self) -> list[_Row]:
        size = min(self.BATCH_SIZE, len(self.waiting))
        return [self._make_row(self.waiting.popleft()) for _ in range(size)]

    def _make_row(self, request_id: int) -> _Row:
        request = self.running[request_id]
        return _Row(request_id, request, torch.Generator(self.device).manual_seed(request.seed))

    @torch.inference_mode()
    def _decode(self, rows: list[_Row]) -> Iterator[Samples]:
        """Yields after each token, with the requests that it finished."""
        uses_prefixes = self._shares_prefixes and not any(row.request.images for row in rows)
        if self._cache_is_full():
            self._prefixes = PrefixCache()
        batch = self._read_batch(rows, self._prefill_into_cache(rows)) if uses_prefixes else self._prefill_whole(rows)
        while True:
            for row, logits in zip(rows, batch.logits, strict=True):
                self._extend(row, logits)
            finished = {index: row for index, row in enumerate(rows) if row.finish_reason}
            if uses_prefixes:  # The next turn's prompt may go on from the reply.
                replies = {index: (row.path, row.ids_after_path[:-1]) for index, row in finished.items()}
                self._prefixes.write(batch.cache, replies)
            yield {row.request_id: row.sample() for row in finished.values()}

            staying = [index for index in range(len(rows)) if index not in finished]
            if not staying:
                return
            if finished:
                batch.keep(staying)
                rows = [rows[index] for index in staying]
            ids = torch.tensor([row.sampled_ids[-1:] for row in rows], device=self.device)
            mask = torch.cat([batch.mask, batch.mask[:, -1:]], dim=1)
            batch = self._forward(batch.cache, input_ids=ids, attention_mask=mask, position_ids=batch.positions + 1)
            if uses_prefixes and self._waiting_can_join(len(rows)):
                self._prefixes.write(batch.cache, dict(enumerate((row.path, row.ids_after_path) for row in rows)))
                joining = self._take_waiting()
                rows = self._rows = rows + joining
                batch = self._read_batch(rows, torch.cat([batch.logits, self._prefill_into_cache(joining)]))

    def _waiting_can_join(self, running: int) -> bool:
        """Joining copies the whole batch's cache, so it is done only when it doubles the batch."""
        if not running <= len(self.waiting) <= self.BATCH_SIZE - running or self._cache_is_full():
            return False
        return not any(self.running[request_id].images for request_id in self.waiting)

    def _cache_is_full(self) -> bool:
        return self._prefixes.held_bytes > self._most_cached_bytes

    def _forward(self, cache: Any, **inputs: Any) -> _Batch:
        output = self.model(past_key_values=cache, use_cache=True, logits_to_keep=1, **inputs)
        mask = inputs["attention_mask"]
        # Qwen-VL's positions have three dimensions. They are equal for text, with which a prompt ends.
        positions = inputs["position_ids"][..., -1].reshape(-1, len(mask), 1)[0]
        return _Batch(output.past_key_values, mask, positions, output.logits[:, -1])

    def _prefill_whole(self, rows: list[_Row]) -> _Batch:
        """One pass over the distinct prompts."""
        distinct, places = _distinct_prompts(rows)
        ids, mask = _pad_on_left([row.request.prompt_ids for row in distinct], self.device)  # [rows, width]
        for row, own_ids, is_real in zip(distinct, ids.cpu(), mask.cpu(), strict=True):
            row.fed_prompt_ids = own_ids[is_real].tolist()
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": _positions(mask)}
        with_images = self._image_inputs(distinct, ids, mask)
        if with_images:
            with with_images.embedding(self.model):
                batch = self._forward(None, **inputs | with_images.arguments)
        else:
            batch = self._forward(None, **inputs)
        for row, place in zip(rows, places, strict=True):
            row.fed_prompt_ids = distinct[place].fed_prompt_ids
            row.fed_images = distinct[place].fed_images
        batch.keep(places)
        return batch

    def _prefill_into_cache(self, rows: list[_Row]) -> torch.Tensor:
        """Put what is new of each prompt into the prefix cache. Returns the logits, as [rows, vocabulary]."""
        prompt_tokens = sum(len(row.request.prompt_ids) for row in rows)
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += prompt_tokens  # Each pass takes off what it computes.
        distinct, places = _distinct_prompts(rows)
        logits: dict[int, torch.Tensor] = {}  # By the request's id.
        while pending := [row for row in distinct if row.request_id not in logits]:
            for row in pending:
                self._prefixes.extend_path(row.path, row.request.prompt_ids)
            chosen = _next_to_prefill(pending)
            logits |= zip([row.request_id for row in chosen], self._prefill_ends(chosen), strict=True)

        for row, place in zip(rows, places, strict=True):
            row.path = distinct[place].path.copy()
            row.fed_prompt_ids = self._prefixes.ids_of(row.path)
        return torch.stack([logits[distinct[place].request_id] for place in places])

    def _read_batch(self, rows: list[_Row], logits: torch.Tensor) -> _Batch:
        mask = _left_padded_mask([len(row.path) for row in rows], self.device)
        return _Batch(self._prefixes.read([row.path for row in rows]), mask, _positions(mask)[:, -1:], logits)

    def _prefill_ends(self, rows: list[_Row]) -> torch.Tensor:
        """Compute and keep the prompts' ends, as many tokens of each as any lacks. Returns [rows, vocabulary]."""
        width = max(map(_uncached_count, rows))
        prompts = [row.request.prompt_ids for row in rows]
        ids, is_computed = _pad_on_left([prompt[-width:] for prompt in prompts], self.device)
        mask = _left_padded_mask([len(prompt) for prompt in prompts], self.device)
        cache = self._prefixes.read([row.path[: max(0, len(row.request.prompt_ids) - width)] for row in rows])
        batch = self._forward(cache, input_ids=ids, attention_mask=mask, position_ids=_positions(mask)[:, -width:])
        fed_ids = ids.tolist()
        ends = {index: (row.path, fed_ids[index][-_uncached_count(row) :]) for index, row in enumerate(rows)}
        self._prefixes.write(batch.cache, ends)
        self.cached_tokens -= int(is_computed.sum())
        return batch.logits

    def count_cached_blocks(self) -> int:
        return len(self._prefixes)

    def _image_inputs(self, rows: list[_Row], ids: torch.Tensor, mask: torch.Tensor) -> Any:
        """The model's image inputs for these rows, or None if no row has an image."""
        if not any(row.request.images for row in rows):
            return None
        from verbatim.vision import PlacedImage, Vision, load_processor

        processor = load_processor(self.config.model, self.config.processor_kwargs)
        nodes = np.arange(ids.numel()).reshape(ids.shape)
        paths = [row_nodes[is_real] for row_nodes, is_real in zip(nodes, mask.cpu().numpy(), strict=True)]
        images = []
        for row, path in zip(rows, paths, strict=True):
            own = [PlacedImage(span.picture, path[span.start : span.end]) for span in row.request.images]
            row.fed_images = [image.picture for image in own]
            images += own
        return Vision(self.model.base_model, processor, self.config.dtype, self.device).inputs(ids, images, paths)

    def _extend(self, row: _Row, logits: torch.Tensor) -> None:
        id, logprob = _sample(logits, row.request, row.generator)
        row.sampled_ids.append(id)
        row.logprobs.append(logprob)
        if id in self.config.stop_ids or self.has_just_stopped(row.request, row.sampled_ids):
            row.finish_reason = "stop"
        elif len(row.sampled_ids) == row.request.max_tokens:
            row.finish_reason = "length"

    def _load(self, weights: Weights) -> None:
        self._adapter_hooks.close()
        own = self.model.to(self.device).state_dict()
        self.receipt = WeightFingerprints(self.config.dtype)
        for name, tensor in weights:
            own[name].copy_(tensor)
            self.receipt.note(name, own[name])
        # A tied head counts as loaded only while it still shares its memory with the embedding.
        loaded = {own[name].data_ptr() for name in self.receipt.fingerprints}
        towers = tower_names(self.model)
        for name, tensor in own.items():
            if tensor.data_ptr() not in loaded and not name.startswith(towers):
                self.receipt.unloaded.append(name)

    def load_adapter(self, adapter: Adapter) -> None:
        self._adapter_hooks.close()
        scale = adapter.config.lora_alpha / adapter.config.r
        for name, weight in adapter.weights.items():
            if name.endswith(".lora_A.weight"):
                a = weight.to(self.device, self.config.dtype)
                b = adapter.weights[name.replace(".lora_A.", ".lora_B.")].to(a)
                layer = self.model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
                self._adapter_hooks.enter_context(layer.register_forward_hook(partial(_with_adapter, a, b, scale)))

    def _reset(self) -> None:
        super()._reset()
        self.waiting.clear()
        self._prefixes = PrefixCache()
        self._rows = []
        self.decoding = iter(())

    def sleep(self) -> None:
        self.model.cpu()


def _with_adapter(a: torch.Tensor, b: torch.Tensor, scale: float, layer: Any, inputs: Any, output: Any) -> torch.Tensor:
    return output + inputs[0] @ a.T @ b.T * scale


def _distinct_prompts(rows: list[_Row]) -> tuple[list[_Row], list[int]]:
    """The first row with each prompt, and for every row the place of its own prompt among those."""
    distinct: list[_Row] = []
    place_of: dict[Any, int] = {}
    places = []
    for row in rows:
        prompt = (tuple(row.request.prompt_ids), tuple(row.request.images))
        if prompt not in place_of:
            place_of[prompt] = len(distinct)
            distinct.append(row)
        places.append(place_of[prompt])
    return distinct, places


def _uncached_count(row: _Row) -> int:
    return len(row.request.prompt_ids) - len(row.path)


def _next_to_prefill(rows: list[_Row]) -> list[_Row]:
    """Those that lack about as much as the one that lacks most. Of those that lack the same start, one goes first."""
    most = max(map(_uncached_count, rows))
    by_start: dict[Any, _Row] = {}
    for row in rows:
        if _uncached_count(row) >= most - max(_FEW_TOKENS, most // 8):
            cached = len(row.path)
            start = (*row.path[-1:], tuple(row.request.prompt_ids[cached : cached + _FEW_TOKENS]))
            by_start.setdefault(start, row)
    return list(by_start.values())


def _pad_on_left(prompts: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and a mask that is true at the real ones. Both are [prompts, width]."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, _left_padded_mask([len(prompt) for prompt in prompts], device)


def _left_padded_mask(lengths: list[int], device: torch.device) -> torch.Tensor:
    padding = max(lengths) - torch.tensor(lengths, device=device)
    return torch.arange(max(lengths), device=device) >= padding[:, None]


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _linear_on_cpu(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """For some batches, torch's product on a CPU is twice as fast with the weight on the left."""
    rows = inputs.flatten(0, -2)
    if len(rows) not in _ROWS_FOR_WEIGHT_FIRST:
        return torch.nn.functional.linear(inputs, layer.weight)
    return (layer.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)


def _grouped_sdpa(module: Any, query: torch.Tensor, key: torch.Tensor, *rest: Any, **kwargs: Any) -> Any:
    """transformers' attention, except that in decoding the heads that share a key head become its queries.

    Under a padding mask, transformers would copy all keys and values once for each of those heads.
    """
    rows, heads, queries, head_size = query.shape
    if queries > 1 or heads == key.size(1):
        return sdpa_attention_forward(module, query, key, *rest, **kwargs)
    grouped = query.reshape(rows, key.size(1), -1, head_size)
    output, _ = sdpa_attention_forward(None, grouped, key, *rest, **kwargs | {"is_causal": False})
    return output.transpose(1, 2).reshape(rows, 1, heads, -1), None


AttentionInterface.register(_GROUPED_SDPA, _grouped_sdpa)
AttentionMaskInterface.register(_GROUPED_SDPA, sdpa_mask)


def _sample(logits: torch.Tensor, request: Request, generator: torch.Generator) -> tuple[int, float]:
    """An id and its log-prob, from `logits`, which is [vocabulary]."""
    is_greedy = request.temperature == 0
    logits = logits.float() / (1.0 if is_greedy else request.temperature)
    if request.top_p < 1:
        sorted_probs, order = logits.softmax(-1).sort(descending=True)
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        logits[order[mass_before >= request.top_p]] = -torch.inf
    logprobs = logits.log_softmax(-1)
    if is_greedy:
        id = int(logprobs.argmax())
    else:
        id = int(torch.multinomial(logprobs.exp(), 1, generator=generator))
    return id, float(logprobs[id])
