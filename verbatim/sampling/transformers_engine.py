"""Sampling with transformers, for where vLLM cannot be installed or lacks a model."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from episode import Request
from verbatim.check import Stamp, WeightFingerprints
from verbatim.fp32_head import use_fp32_head
from verbatim.model_files import auto_class, load_config, tower_modules, tower_names
from verbatim.ranks import Ranks
from verbatim.sampling.engine import Adapter, Engine, EngineConfig, Requests, Sample, Samples, Weights
from verbatim.sampling.prefix_cache import SPARE_TOKENS, PrefixCache, common_length, holds_only_keys_and_values
from verbatim.user_error import UserError

# On a GPU, the batch gets this part of what the weights leave of the engine's share. The rest is for the prefix cache,
# which grows by copying, and for activations.
BATCH_SHARE = 0.25

_HOST = torch.device("cpu")
_FEW_TOKENS = 16  # Computing this many again costs less than another forward pass.
_PREFILL_TOKENS = 8192  # The most in one pass, unless a single prompt has more.
_TOKENS_AHEAD = 128  # A row joins a batch only if all of its rows have room to grow by this many.
_ROWS_FOR_WEIGHT_FIRST = range(9, 49)
_GROUPED_SDPA = "grouped_sdpa"
# cuDNN's attention is left out. It plans again for each length, and has given wrong results in decoding on a B200.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# These hand attention their cache as it is, and take positions from `position_ids` alone.
_SHARED_START_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granite")

_SharedStart = list[tuple[torch.Tensor, torch.Tensor]]  # Each layer's keys and values, [1, heads, tokens, head size].


@dataclass
class _Row:
    """A request that is being decoded, or that waits for its place in a batch."""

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
    def ids(self) -> list[int]:
        """What a prefill computes. A row that had to leave a batch comes back with the start of its reply."""
        return self.request.prompt_ids + self.sampled_ids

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
    shared_start: _SharedStart | None = None  # Tokens that come first in all rows, and are in no row's cache or mask.

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
        self.positions = self.positions[index]
        self.logits = self.logits[index]


class TransformersEngine(Engine):
    """An engine on transformers' own forward pass.

    Equal prompts of a batch are computed once. So is any shared prefix, until the next sync, and new requests can join
    a running batch. With images or recurrent layers neither holds, and they wait until that batch ends.

    A batch has as many rows as its cache has room for. If their replies outgrow it, half of them wait for a later one.
    """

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
        if config.fp32_head:
            use_fp32_head(model)
        self._prefixes = PrefixCache()
        with torch.no_grad(), sdpa_kernel(_SDPA_KERNELS):
            trial = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=True)
        self._shares_prefixes = holds_only_keys_and_values(trial.past_key_values)
        self._shares_start = self.device.type == "cpu" and _can_share_start(model.config, trial.past_key_values)
        self._token_bytes, self._row_bytes = _bytes_of_token_and_row(trial)
        if not self._shares_prefixes:  # All prompts go through one pass, so a layer's activations count too.
            self._token_bytes += 32 * model.config.get_text_config().hidden_size * config.dtype.itemsize
        self._cache_bytes = config.cpu_kv_cache_gib * 2**30  # For the batch, and as much for the prefix cache.
        if self.device.type == "cuda":
            share = config.gpu_memory_fraction * torch.cuda.mem_get_info(self.device)[1]
            self._cache_bytes = BATCH_SHARE * (share - model.get_memory_footprint())
        self._waiting: deque[_Row] = deque()
        self._decoding: Iterator[Samples] = iter(())
        self._rows: list[_Row] = []  # The batch in hand.

    def _advance(self, requests: Requests) -> Samples:
        self._waiting.extend(map(self._make_row, requests))
        finished = next(self._decoding, None)
        if finished is None and self._waiting:
            self._rows = self._take_waiting(max(1, self._count_fitting(self._waiting)))
            self._decoding = self._decode(self._rows)
        return finished or {}

    def _unfinished_samples(self) -> Samples:
        rows = chain(self._rows, self._waiting)
        return {row.request_id: row.sample() for row in rows if row.sampled_ids and not row.finish_reason}

    def _make_row(self, request_id: int) -> _Row:
        request = self.running[request_id]
        return _Row(request_id, request, torch.Generator(self.device).manual_seed(request.seed))

    def _take_waiting(self, count: int) -> list[_Row]:
        return [self._waiting.popleft() for _ in range(count)]

    def _count_fitting(self, rows: Iterable[_Row]) -> int:
        """How many of the first rows fit in one batch, with room for their next tokens."""
        shared: list[int] = []
        longest = 0
        ahead = 0
        count = 0
        for row in rows:
            ids = row.ids
            if row.request.images or not self._shares_start:
                shared = []
            elif count:
                shared = shared[: common_length([shared, ids])]
            else:
                shared = ids
            longest = max(longest, len(ids))
            ahead = max(ahead, min(_TOKENS_AHEAD, row.request.max_tokens - len(row.sampled_ids)))
            if not self._fits(count + 1, longest + ahead - len(shared)):
                break
            count += 1
        return count

    def _fits(self, rows: int, width: int) -> bool:
        return rows * (self._row_bytes + (width + SPARE_TOKENS) * self._token_bytes) <= self._cache_bytes

    @torch.inference_mode()
    def _decode(self, rows: list[_Row]) -> Iterator[Samples]:
        """Yields after each token, with the requests that it finished."""
        uses_prefixes = self._shares_prefixes and not any(row.request.images for row in rows)
        if self._cache_is_full():
            self._prefixes = PrefixCache()
        batch = self._read_batch(rows, self._prefill_into_cache(rows)) if uses_prefixes else self._prefill_whole(rows)
        while True:
            for row, id, logprob in zip(rows, *_sample(batch.logits, rows), strict=True):
                self._extend(row, id, logprob)
            finished = {index: row for index, row in enumerate(rows) if row.finish_reason}
            if uses_prefixes and not self._cache_is_full():  # The next turn's prompt may go on from the reply.
                replies = {index: (row.path, row.ids_after_path[:-1]) for index, row in finished.items()}
                self._prefixes.write(batch.cache, replies)
            yield {row.request_id: row.sample() for row in finished.values()}

            staying = [index for index in range(len(rows)) if index not in finished]
            if not staying:
                return
            if len(staying) > 1 and not self._fits(len(staying), batch.mask.size(1) + 1):
                half = len(staying) // 2
                self._put_back([rows[index] for index in staying[half:]])
                staying = staying[:half]
            if len(staying) < len(rows):
                staying = _with_fewest_moves(staying)
                batch.keep(staying)
                rows = self._rows = [rows[index] for index in staying]
            batch = self._feed_last_ids(batch, rows)
            if uses_prefixes and (joining := self._take_joining(rows)):
                self._prefixes.write(batch.cache, dict(enumerate((row.path, row.ids_after_path) for row in rows)))
                logits = batch.logits
                del batch  # Its cache makes room for the next.
                rows = self._rows = rows + joining
                batch = self._read_batch(rows, torch.cat([logits, self._prefill_into_cache(joining)]))

    def _put_back(self, rows: list[_Row]) -> None:
        """They keep their replies and their generators, so they will draw what they would have drawn."""
        for row in reversed(rows):
            row.path = []  # The prefix cache may start afresh meanwhile.
            self._waiting.appendleft(row)

    def _take_joining(self, rows: list[_Row]) -> list[_Row]:
        """Joining copies the whole batch's cache, so it is done only when it doubles the batch."""
        if len(self._waiting) < len(rows) or self._cache_is_full():
            return []
        without_images = takewhile(lambda row: not row.request.images, self._waiting)
        count = self._count_fitting(chain(rows, without_images)) - len(rows)
        return self._take_waiting(count) if count >= len(rows) else []

    def _cache_is_full(self) -> bool:
        return self._prefixes.held_bytes > self._cache_bytes

    def _feed_last_ids(self, batch: _Batch, rows: list[_Row]) -> _Batch:
        inputs: dict[str, Any] = {
            "input_ids": torch.tensor([row.sampled_ids[-1:] for row in rows], device=self.device),
            "attention_mask": torch.cat([batch.mask, batch.mask[:, -1:]], dim=1),
            "position_ids": batch.positions + 1,
        }
        if batch.shared_start:
            inputs["shared_start"] = batch.shared_start  # transformers hands it on to `_grouped_sdpa`.
        return self._forward(batch.cache, **inputs)

    def _forward(self, cache: Any, **inputs: Any) -> _Batch:
        with sdpa_kernel(_SDPA_KERNELS):
            output = self.model(past_key_values=cache, use_cache=True, logits_to_keep=1, **inputs)
        mask = inputs["attention_mask"]
        # Qwen-VL's positions have three dimensions. They are equal for text, with which a prompt ends.
        positions = inputs["position_ids"][..., -1].reshape(-1, len(mask), 1)[0]
        return _Batch(output.past_key_values, mask, positions, output.logits[:, -1], inputs.get("shared_start"))

    def _prefill_whole(self, rows: list[_Row]) -> _Batch:
        """One pass over the distinct prompts."""
        distinct, places = _distinct_prompts(rows)
        ids, mask = _pad_on_left([row.ids for row in distinct], self.device)  # [rows, width]
        fed_ids = [own_ids[is_real].tolist() for own_ids, is_real in zip(ids.cpu(), mask.cpu(), strict=True)]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": _positions(mask)}
        with_images = self._image_inputs(distinct, ids, mask)
        if with_images:
            with with_images.embedding(self.model):
                batch = self._forward(None, **inputs | with_images.arguments)
        else:
            batch = self._forward(None, **inputs)
        for row, place in zip(rows, places, strict=True):
            row.fed_prompt_ids = fed_ids[place][: len(row.request.prompt_ids)]
            row.fed_images = distinct[place].fed_images
        batch.keep(places)
        return batch

    def _prefill_into_cache(self, rows: list[_Row]) -> torch.Tensor:
        """Put what is new of each prompt into the prefix cache. Returns the logits, as [rows, vocabulary]."""
        prompt_tokens = sum(len(row.ids) for row in rows)
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += prompt_tokens  # Each pass takes off what it computes.
        distinct, places = _distinct_prompts(rows)
        logits: dict[int, torch.Tensor] = {}  # By the request's id.
        while pending := [row for row in distinct if row.request_id not in logits]:
            for row in pending:
                self._prefixes.extend_path(row.path, row.ids)
            chosen = _next_to_prefill(pending)
            logits |= zip([row.request_id for row in chosen], self._prefill_ends(chosen), strict=True)

        for row, place in zip(rows, places, strict=True):
            row.path = distinct[place].path.copy()
            row.fed_prompt_ids = self._prefixes.ids_of(row.path[: len(row.request.prompt_ids)])
        return torch.stack([logits[distinct[place].request_id] for place in places])

    def _read_batch(self, rows: list[_Row], logits: torch.Tensor) -> _Batch:
        shared_start = None
        shared = 0
        if self._shares_start and len(rows) > 1:
            shared = max(0, common_length([row.path for row in rows]) - 1)  # Each row keeps a token of its own.
        if shared < _FEW_TOKENS:  # A second call of attention would cost more than it saves.
            shared = 0
        else:
            start = self._prefixes.read([rows[0].path[:shared]])
            shared_start = [(layer.keys, layer.values) for layer in start.layers]
        paths = [row.path[shared:] for row in rows]
        mask = _left_padded_mask(list(map(len, paths)), self.device)
        return _Batch(self._prefixes.read(paths), mask, shared + _positions(mask)[:, -1:], logits, shared_start)

    def _prefill_ends(self, rows: list[_Row]) -> torch.Tensor:
        """Compute and keep the prompts' ends, as many tokens of each as any lacks. Returns [rows, vocabulary]."""
        width = max(map(_uncached_count, rows))
        prompts = [row.ids for row in rows]
        ids, is_computed = _pad_on_left([prompt[-width:] for prompt in prompts], self.device)
        mask = _left_padded_mask([len(prompt) for prompt in prompts], self.device)
        cache = self._prefixes.read([row.path[: max(0, len(row.ids) - width)] for row in rows])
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

    def _extend(self, row: _Row, id: int, logprob: float) -> None:
        if math.isnan(logprob):
            raise UserError("the model's logits hold inf or nan. If training has diverged, try a lower --lr.")
        row.sampled_ids.append(id)
        row.logprobs.append(logprob)
        if id in self.config.stop_ids or self.has_just_stopped(row.request, row.sampled_ids):
            row.finish_reason = "stop"
        elif len(row.sampled_ids) == row.request.max_tokens:
            row.finish_reason = "length"

    def _load(self, weights: Weights) -> None:
        self._adapter_hooks.close()
        for weight in self._synced_weights():
            if weight.device != self.device:  # It has slept.
                weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=self.device)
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
        self._waiting.clear()
        self._prefixes = PrefixCache()
        self._rows = []
        self._decoding = iter(())

    def sleep(self) -> None:
        """The next sync writes all weights but a tower's, so those are dropped, and not copied to the host."""
        if self.device == _HOST:
            return
        for weight in self._synced_weights():
            weight.data = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
        for tower in tower_modules(self.model):
            tower.cpu()

    def _synced_weights(self) -> list[torch.nn.Parameter]:
        towers = tower_names(self.model)
        return [weight for name, weight in self.model.named_parameters() if not name.startswith(towers)]


def _can_share_start(config: Any, cache: Any) -> bool:
    has_window = any(cache.is_sliding)
    return config.model_type in _SHARED_START_TYPES and config._attn_implementation == _GROUPED_SDPA and not has_window


def _bytes_of_token_and_row(trial: Any) -> tuple[int, int]:
    """From a pass over one token: what each token adds to a batch, and what a row holds whatever its length."""
    token_bytes = 0
    row_bytes = 32 * trial.logits.numel()  # Sampling makes several copies of them.
    for layer in trial.past_key_values.layers:
        for name, value in vars(layer).items():
            size = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
            if name in ("keys", "values"):
                token_bytes += size
            else:
                row_bytes += size  # A recurrent layer's state.
    return token_bytes, row_bytes


def _with_fewest_moves(staying: list[int]) -> list[int]:
    """An order for the rows that stay, in which the last ones fill the gaps and the others keep their places."""
    kept = set(staying)
    last_ones = [index for index in staying if index >= len(staying)]
    return [place if place in kept else last_ones.pop() for place in range(len(staying))]


def _with_adapter(a: torch.Tensor, b: torch.Tensor, scale: float, layer: Any, inputs: Any, output: Any) -> torch.Tensor:
    return output + inputs[0] @ a.T @ b.T * scale


def _distinct_prompts(rows: list[_Row]) -> tuple[list[_Row], list[int]]:
    """The first row with each prompt, and for every row the place of its own prompt among those."""
    distinct: list[_Row] = []
    place_of: dict[Any, int] = {}
    places = []
    for row in rows:
        prompt = (tuple(row.ids), tuple(row.request.images))
        if prompt not in place_of:
            place_of[prompt] = len(distinct)
            distinct.append(row)
        places.append(place_of[prompt])
    return distinct, places


def _uncached_count(row: _Row) -> int:
    return len(row.request.prompt_ids) + len(row.sampled_ids) - len(row.path)


def _next_to_prefill(rows: list[_Row]) -> list[_Row]:
    """Those that lack about as much as the one that lacks most. Of those that lack the same start, one goes first."""
    most = max(map(_uncached_count, rows))
    by_start: dict[Any, _Row] = {}
    for row in rows:
        if _uncached_count(row) >= most - max(_FEW_TOKENS, most // 8):
            cached = len(row.path)
            start = (*row.path[-1:], tuple(row.ids[cached : cached + _FEW_TOKENS]))
            by_start.setdefault(start, row)
    return list(by_start.values())[: max(1, _PREFILL_TOKENS // most)]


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
    if queries > 1:
        return sdpa_attention_forward(module, query, key, *rest, **kwargs)
    grouped = query.reshape(rows, key.size(1), -1, head_size)
    if start := kwargs.get("shared_start"):
        value, mask = rest
        start_key, start_value = start[module.layer_idx]
        output = _attend_with_start(grouped, key, value, mask, start_key, start_value, kwargs["scaling"])
    elif heads == key.size(1):
        return sdpa_attention_forward(module, query, key, *rest, **kwargs)
    else:
        output = sdpa_attention_forward(None, grouped, key, *rest, **kwargs | {"is_causal": False})[0].transpose(1, 2)
    return output.reshape(rows, 1, heads, -1), None


def _attend_with_start(
    query: torch.Tensor,  # [rows, key heads, heads of each, head size]
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    start_key: torch.Tensor,
    start_value: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Attention on a CPU, where reading keys is what takes the time, so those that all rows share are read once."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # It also gives each query's log-sum-exp.
    bias = None if mask is None else torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    own, own_total = attend(query, key, value, attn_mask=bias, scale=scale)
    all_queries = query.transpose(0, 1).flatten(1, 2)[None]  # [1, key heads, rows x heads of each, head size]
    of_start = attend(all_queries, start_key, start_value, scale=scale)
    shared, shared_total = (result[0].unflatten(1, (len(query), -1)).transpose(0, 1) for result in of_start)
    own_weight = (own_total - shared_total).sigmoid()[..., None]
    return torch.lerp(shared.float(), own.float(), own_weight).to(query.dtype)


AttentionInterface.register(_GROUPED_SDPA, _grouped_sdpa)
AttentionMaskInterface.register(_GROUPED_SDPA, sdpa_mask)


def _sample(logits: torch.Tensor, rows: list[_Row]) -> tuple[list[int], list[float]]:
    """Each row's next id and its log-prob, from `logits`, which is [rows, vocabulary]."""
    settings = [[row.request.temperature, row.request.top_p] for row in rows]
    temperatures, top_ps = torch.tensor(settings, device=logits.device).split(1, dim=1)  # [rows, 1]
    is_greedy = temperatures == 0
    logits = logits.float() / temperatures.masked_fill(is_greedy, 1)
    if any(row.request.top_p < 1 for row in rows):
        sorted_probs, order = logits.softmax(-1).sort(descending=True)
        mass_before = sorted_probs.cumsum(-1) - sorted_probs
        is_cut = (mass_before >= top_ps) & (top_ps < 1)
        logits.masked_fill_(torch.empty_like(is_cut).scatter_(1, order, is_cut), -torch.inf)
    logprobs = logits.log_softmax(-1)

    # The id whose probability is largest over an exponential draw has the distribution of those probabilities.
    # Only the draws are made row by row, so that a row's depend on nothing but its own seed.
    uniform = torch.empty(logits.shape, dtype=torch.float64, device=logits.device)
    for draws, row in zip(uniform, rows, strict=True):
        draws.uniform_(generator=row.generator)
    exponential = uniform.neg_().log1p_().neg_().float().masked_fill_(is_greedy, 1)
    ids = logprobs.exp().div_(exponential).argmax(-1, keepdim=True)  # [rows, 1]
    return ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist()
