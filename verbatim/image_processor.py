"""A model's own processor, asked about one image at a time. Only a run that meets an image imports this."""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from envs.pictures import Picture
from verbatim.model_files import load_config
from verbatim.multimodal import can_take_images
from verbatim.user_error import UserError, first_line

_CACHED_EXPANSIONS = 256
_TEXT_KEYS = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class Expansion:
    """What takes the place of an image's placeholder in a prompt."""

    text: str
    features: int  # How many of its tokens the image's features replace.


def load_processor(folder: Path, kwargs: dict[str, Any]) -> "ImageProcessor":
    """`kwargs` are --processor-kwargs. It raises UserError for a model that takes no images."""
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
    return key in _TEXT_KEYS or is_token_types(key)


def is_token_types(key: str) -> bool:
    """Whether it marks the tokens that are an image's. Models have several names for that."""
    return key.endswith("token_type_ids")


def _without_video(folder: Path, config: Any) -> Any:
    """Qwen-VL's processor also loads one for videos, which needs torchvision and is never used here."""
    from transformers import PROCESSOR_MAPPING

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
