"""From pictures to a prompt's ids, by the model's own processor. Only a run that meets an image imports this."""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor

from envs import Message
from envs.base import image_sources
from episode import ImageSpan, Request, Turn
from verbatim.images.pictures import Picture, as_picture
from verbatim.model_files import can_take_images, load_config
from verbatim.templates.text_codec import TextCodec
from verbatim.user_error import UserError, first_line

_CACHED_EXPANSIONS = 256


@dataclass(frozen=True)
class Expansion:
    """What takes the place of an image's placeholder in a prompt."""

    text: str
    features: int  # How many of its tokens the image's features replace.


def load_processor(folder: Path, kwargs: dict[str, Any]) -> "ImageProcessor":
    """The model's processor under --processor-kwargs, loaded once. Raises UserError if the model takes no images."""
    return _load(folder.resolve(), json.dumps(kwargs, sort_keys=True))


@cache
def _load(folder: Path, kwargs: str) -> "ImageProcessor":
    return ImageProcessor(folder, json.loads(kwargs))


class ImageProcessor:
    def __init__(self, folder: Path, kwargs: dict[str, Any]) -> None:
        config = load_config(folder)
        if not can_take_images(config):
            raise UserError(f"a {config.model_type} model takes only text here. For images, pass another --model.")
        try:
            self._processor = _without_video(folder, config)
            self.placeholder = str(self._processor.image_token)  # A template writes it, once for each image.
            self.feature_id: int = config.image_token_id  # In an expansion, it stands where a feature goes.
            settings = set(self._processor.image_processor.valid_kwargs.__annotations__)
        except Exception as error:
            raise UserError(f"cannot load the image processor of {folder}: {first_line(error)}") from None
        for name in kwargs.keys() - settings:
            raise UserError(f'--processor-kwargs has "{name}", which is not one of: {", ".join(sorted(settings))}.')
        self._kwargs = kwargs
        self.feature_token: str = self._processor.tokenizer.convert_ids_to_tokens(self.feature_id)
        self.expansion = lru_cache(_CACHED_EXPANSIONS)(self._expansion)

    def process(self, picture: Picture, text: str | None = None) -> dict[str, Any]:
        """The inputs of a plain forward pass over `text`, which has one placeholder and by default nothing else."""
        text = text or self.placeholder
        try:
            inputs = self._processor(
                text=[text], images=[[picture.pixels()]], add_special_tokens=False, return_tensors="pt", **self._kwargs
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"the model's processor refuses image {picture}: {first_line(error)}") from None
        return dict(inputs)

    def _expansion(self, picture: Picture) -> Expansion:
        ids = self.process(picture)["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return Expansion(text, ids.count(self.feature_id))


def is_about_tokens(key: str) -> bool:
    """Whether this output of a processor has an entry for each token. The others describe the image."""
    return key in ("input_ids", "attention_mask") or is_token_types(key)


def is_token_types(key: str) -> bool:
    """Whether this output of a processor marks the tokens that are an image's. Models have several names for it."""
    return key.endswith("token_type_ids")


def _without_video(folder: Path, config: Any) -> Any:
    """The model's processor without Qwen-VL's part for videos, which needs torchvision and is never used here."""
    usual_class = PROCESSOR_MAPPING.get(type(config), None)
    if usual_class is None or "video_processor" not in usual_class.get_attributes():
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    attributes = [name for name in usual_class.get_attributes() if name != "video_processor"]
    stills_only: Any = type(usual_class.__name__, (usual_class,), {"get_attributes": classmethod(lambda _: attributes)})
    return stills_only.from_pretrained(folder, trust_remote_code=False)


def save_settings(folder: Path, kwargs: dict[str, Any]) -> None:
    """Make `kwargs` the defaults of the processor whose files are in `folder`."""
    for name in ("preprocessor_config.json", "processor_config.json"):
        file = folder / name
        if not file.exists():
            continue
        settings = json.loads(file.read_text())
        of_images = settings if name == "preprocessor_config.json" else settings.get("image_processor", {})
        of_images.update(kwargs)
        file.write_text(json.dumps(settings, indent=2))


# ---- From a render that has placeholders to ids that have room for each image's features ----


class PromptWithImages(list[int]):
    """A prompt's ids, which also say where its images are."""

    images: list[ImageSpan]

    @classmethod
    def of(cls, ids: list[int], images: list[ImageSpan]) -> "PromptWithImages":
        prompt = cls(ids)
        prompt.images = images
        return prompt


def encode_with_images(
    codec: TextCodec, processor: ImageProcessor, text: str, messages: list[Message], continues: bool
) -> PromptWithImages:
    """The ids of `text`, with room for the images of `messages`.

    The text is guarded, so the template wrote each placeholder in it.
    """
    pictures = [as_picture(source) for source in image_sources(messages)]
    expanded, *after_each = text.split(processor.placeholder)
    if len(after_each) != len(pictures):
        raise UserError(
            f"the chat template wrote {processor.placeholder} {len(after_each)} times for {len(pictures)} images. "
            "Put images in a user's or a tool's message, and use a template that was made for this model."
        )
    expansions = [processor.expansion(picture) for picture in pictures]
    for expansion, following in zip(expansions, after_each, strict=True):
        expanded += expansion.text + following
    ids = codec.encode(expanded, continues)

    places = [place for place, id in enumerate(ids) if id == processor.feature_id]
    if len(places) != sum(expansion.features for expansion in expansions):
        raise UserError(f"the tokenizer and the processor disagree on {processor.feature_token}, the image token.")
    spans = []
    for picture, expansion in zip(pictures, expansions, strict=True):
        spans.append(ImageSpan(picture, places[0], places[expansion.features - 1] + 1))
        places = places[expansion.features :]
    return PromptWithImages.of(ids, spans)


def with_images_of(prompt: list[int], turn: Turn, added: Any) -> PromptWithImages:
    """`prompt` with the images of the turn that starts it, and of `added`, which ends it. None is expanded again."""
    offset = len(prompt) - len(added)
    new = [ImageSpan(span.picture, span.start + offset, span.end + offset) for span in getattr(added, "images", ())]
    return PromptWithImages.of(prompt, [*(turn.images or ()), *new])


# ---- Prompts with images for vLLM ----
#
# Given a placeholder, vLLM would expand the first ones that it finds, and so take an image token that the model has
# sampled for a later image's place. It gets the expanded ids instead, with the place of each image.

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
