"""Prompts with images for vLLM.

Given a placeholder, vLLM would expand the first ones that it finds, and so take an image token that the model has
sampled for a later image's place. It gets the expanded ids instead, with the place of each image.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from episode import Request
from verbatim.user_error import UserError
from verbatim.vision import load_processor

_CACHED_IMAGES = 64


class VllmImages:
    """Makes vLLM's prompts for requests with images. `config` is the engine's `EngineConfig`."""

    def __init__(self, llm: Any, config: Any) -> None:
        _refuse_one_way_attention(llm.llm_engine.vllm_config)
        self._llm = llm
        self._processor = load_processor(config.model, config.processor_kwargs)
        self._processed = lru_cache(_CACHED_IMAGES)(self._process)

    def prompt(self, request: Request) -> dict[str, Any]:
        items = []
        places = []
        for span in request.images:
            item, place, ids = self._processed(span.picture)
            place = replace(place, offset=span.start - ids.index(self._processor.feature_id))
            own_ids = request.prompt_ids[place.offset : place.offset + place.length]
            if self._feature_places(ids) != self._feature_places(own_ids):
                raise UserError("vLLM gives an image other tokens than transformers does. Pass --engine transformers.")
            items.append(item)
            places.append(place)
        return {
            "type": "multimodal",
            "prompt_token_ids": list(request.prompt_ids),
            "mm_kwargs": {"image": items},
            "mm_hashes": {"image": [str(span.picture) for span in request.images]},  # Its caches go by these.
            "mm_placeholders": {"image": places},
        }

    def in_use(self, internal_id: str) -> list[str]:
        """The hashes of a request's images, as vLLM's scheduler holds them."""
        request = self._llm.llm_engine.engine_core.engine_core.scheduler.requests[internal_id]
        return [feature.mm_hash for feature in request.mm_features]

    def _process(self, picture: Any) -> tuple[Any, Any, list[int]]:
        """What vLLM makes of the image alone: its tensors, its range of ids, and those ids."""
        placeholder_id = self._llm.get_tokenizer().convert_tokens_to_ids(self._processor.placeholder)
        prompt = {"prompt_token_ids": [placeholder_id], "multi_modal_data": {"image": picture.pixels()}}
        (processed,) = self._llm.llm_engine.renderer.render_cmpl([prompt])
        (place,) = processed["mm_placeholders"]["image"]
        ids = processed["prompt_token_ids"][place.offset : place.offset + place.length]
        return processed["mm_kwargs"]["image"][0], place, ids

    def _feature_places(self, ids: list[int]) -> list[int]:
        return [place for place, id in enumerate(ids) if id == self._processor.feature_id]


def _refuse_one_way_attention(vllm_config: Any) -> None:
    """Refuse two-way attention on a CPU. vLLM would go on in silence, and in bf16 the gap can pass for rounding."""
    attends_both_ways = vllm_config.model_config.is_mm_prefix_lm
    if attends_both_ways and vllm_config.device_config.device_type == "cpu":
        raise UserError(
            "this model's image tokens attend both ways, which vLLM cannot compute on a CPU. "
            "Pass --engine transformers."
        )
