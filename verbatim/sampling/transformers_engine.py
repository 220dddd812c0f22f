"""Sampling with transformers, for where vLLM cannot be installed or lacks a model."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from episode import Request
from verbatim.check import Stamp, WeightFingerprints
from verbatim.model_files import auto_class, load_config, load_tokenizer, tower_names
from verbatim.ranks import Ranks
from verbatim.sampling.engine import Adapter, Engine, EngineConfig, Requests, Samples, Weights, has_just_stopped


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

    def stamp(self) -> Stamp:
        return Stamp.of(self.fed_prompt_ids, self.sampled_ids, self.request.temperature, self.fed_images)


class TransformersEngine(Engine):
    """An engine on transformers' own forward pass, with no prefix cache. New requests wait for the batch to end."""

    BATCH_SIZE = 64
    gives_receipts = True

    def __init__(self, config: EngineConfig, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.config = config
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
        self.tokenizer = load_tokenizer(config.model) if config.stop_strings else None
        self.waiting: deque[int] = deque()
        self.decoding: Iterator[Samples] = iter(())
        self._rows: list[_Row] = []  # The batch in hand.

    def _advance(self, requests: Requests) -> Samples:
        self.waiting.extend(requests)
        finished = next(self.decoding, None)
        if finished is None and self.waiting:
            size = min(self.BATCH_SIZE, len(self.waiting))
            self._rows = [self._make_row(self.waiting.popleft()) for _ in range(size)]
            self.decoding = self._decode(self._rows)
        return finished or {}

    def count_unfinished_tokens(self) -> int:
        return sum(len(row.sampled_ids) for row in self._rows if row.finish_reason is None)

    def _unfinished_samples(self) -> Samples:
        samples: Samples = {}
        for row in self._rows:
            if row.sampled_ids and row.finish_reason is None:
                samples[row.request_id] = (row.sampled_ids, row.logprobs, "paused")
                self._stamps[row.request_id] = row.stamp()
        return samples

    def _make_row(self, request_id: int) -> _Row:
        request = self.running[request_id]
        return _Row(request_id, request, torch.Generator(self.device).manual_seed(request.seed))

    @torch.no_grad()
    def _decode(self, rows: list[_Row]) -> Iterator[Samples]:
        """Yields after each forward pass, with the requests that it finished."""
        inputs, mask = _pad_on_left([row.request.prompt_ids for row in rows], self.device)  # [rows, width]
        for row, ids, is_real in zip(rows, inputs.cpu(), mask.cpu(), strict=True):
            row.fed_prompt_ids = ids[is_real].tolist()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        cache = None
        with_images = self._image_inputs(rows, inputs, mask)
        while any(row.finish_reason is None for row in rows):
            arguments = {"input_ids": inputs, "position_ids": positions, "attention_mask": mask}
            forward = partial(self.model, past_key_values=cache, use_cache=True, logits_to_keep=1)
            if with_images and cache is None:
                arguments |= with_images.arguments
                with with_images.embedding(self.model):
                    output = forward(**arguments)
                # Qwen-VL's have three dimensions. They are equal for text, with which a prompt ends.
                positions = arguments["position_ids"].view(-1, *inputs.shape)[0]
            else:
                output = forward(**arguments)
            cache = output.past_key_values
            # A finished row stays in the batch, and repeats its last id at its last position.
            inputs = inputs[:, -1:].clone()
            positions = positions[:, -1:].clone()
            mask = torch.cat([mask, mask[:, -1:]], dim=1)
            finished: Samples = {}
            for index, row in enumerate(rows):
                if row.finish_reason is not None:
                    continue
                self._extend(row, output.logits[index, -1])
                inputs[index] = row.sampled_ids[-1]
                positions[index] += 1
                if row.finish_reason is not None:
                    self._stamps[row.request_id] = row.stamp()
                    finished[row.request_id] = (row.sampled_ids, row.logprobs, row.finish_reason)
            yield finished

    def _image_inputs(self, rows: list[_Row], ids: torch.Tensor, mask: torch.Tensor) -> Any:
        """The model's image inputs for these rows, or None if no row has an image."""
        if not any(row.request.images for row in rows):
            return None
        from verbatim.images.processor import load_processor
        from verbatim.images.tower import PlacedImage, Vision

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
        if self._stops(row):
            row.finish_reason = "stop"
        elif len(row.sampled_ids) == row.request.max_tokens:
            row.finish_reason = "length"

    def _stops(self, row: _Row) -> bool:
        if row.sampled_ids[-1] in self.config.stop_ids:
            return True
        stop_strings = [*self.config.stop_strings, *row.request.stop]
        if stop_strings and self.tokenizer is None:
            self.tokenizer = load_tokenizer(self.config.model)
        return bool(stop_strings) and has_just_stopped(self.tokenizer, row.sampled_ids, stop_strings)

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
        self._rows = []
        self.decoding = iter(())

    def sleep(self) -> None:
        self.model.cpu()


def _with_adapter(a: torch.Tensor, b: torch.Tensor, scale: float, layer: Any, inputs: Any, output: Any) -> torch.Tensor:
    return output + inputs[0] @ a.T @ b.T * scale


def _pad_on_left(prompts: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and a mask that is true at the real ones. Both are [prompts, width]."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    padding = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
    return ids, torch.arange(width, device=device) >= padding[:, None]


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
