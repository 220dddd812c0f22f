"""A model's own parts for images: its processor and its tower. Only a run that meets an image imports this."""

import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PROCESSOR_MAPPING, AutoProcessor

from verbatim.model_files import can_take_images, load_config, tower_modules
from verbatim.pictures import Picture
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


# ---- Giving images to a transformers model, for the trainer and for the transformers engine alike ----
#
# The frozen tower encodes each image once. The model then gets those features, and merges them in as it always does.

_CACHE_BYTES = 2 * 2**30


@dataclass
class PlacedImage:
    picture: Any  # A Picture.
    nodes: np.ndarray  # From its first feature to its last, as indices into the flattened input.


@dataclass
class _Encoded:
    features: Any  # What the model's `get_image_features` returned, on the host.
    layout: dict[str, torch.Tensor]  # What its forward pass needs to know besides, such as Qwen-VL's grid.
    type_keys: list[str]  # The arguments under which it wants to be told which tokens are an image's.
    size: int  # In bytes.


# The policy, the critic and the reference have the same tower, so they share what it gave.
_encoded: LRUCache[Any, _Encoded] = LRUCache(_CACHE_BYTES, lambda one: min(one.size, _CACHE_BYTES))


@dataclass
class ImageInputs:
    """Arguments for a forward pass, in place of the usual ones or beside them."""

    arguments: dict[str, Any]
    true_ids: torch.Tensor | None = None  # Set if `arguments` has other ids than those to embed.
    two_way: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()  # See `TreeLayout`.

    @contextmanager
    def embedding(self, model: Any) -> Iterator[None]:
        if self.true_ids is None:
            yield
            return
        with model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: (self.true_ids,)):
            yield


class Vision:
    """The images' part of a model's forward pass. `backbone` is the model without its head, which holds the tower."""

    def __init__(self, backbone: Any, processor: ImageProcessor, dtype: torch.dtype, device: torch.device) -> None:
        self._backbone = backbone
        self.processor = processor
        self._dtype = dtype
        self._device = device

    def inputs(self, ids: torch.Tensor, images: list[PlacedImage], paths: list[np.ndarray]) -> ImageInputs:
        """The inputs that show `images`, which are in order of nodes, in a forward pass.

        `ids` is [rows, width], and `paths` has the nodes of each sequence in it.
        """
        flat_ids = ids.flatten().cpu()
        in_image = torch.zeros(len(flat_ids), dtype=torch.bool)
        for image in images:
            in_image[image.nodes] = True
        has_feature_id = flat_ids == self.processor.feature_id
        is_feature = (in_image & has_feature_id).view(ids.shape).to(self._device)

        encoded = [self._encode(image.picture) for image in images]
        features = self._on_device(_joined_features([one.features for one in encoded]))
        inputs = ImageInputs({"mm_encoder_outputs": {"image": features}})
        for key in encoded[0].type_keys:
            inputs.arguments[key] = is_feature.long()
        if hasattr(self._backbone, "get_rope_index"):
            positions = self._positions(flat_ids, is_feature.flatten().cpu(), images, encoded, paths)
            inputs.arguments["position_ids"] = positions.view(-1, *ids.shape).to(self._device)

        # A model may sample its own image token. That is text, but the model would look for an image to put there.
        is_stray = (has_feature_id & ~in_image).view(ids.shape).to(self._device)
        if is_stray.any():
            inputs.true_ids = ids.to(self._device)
            inputs.arguments["input_ids"] = inputs.true_ids.masked_fill(is_stray, 0)
        return inputs

    def plain_inputs(self, picture: Picture, text: str) -> dict[str, Any]:
        """The processor's own output, for a pass in which the model runs its own tower."""
        self._use_own_attention()
        return self._on_device(self.processor.process(picture, text))

    def _positions(
        self,
        ids: torch.Tensor,
        is_feature: torch.Tensor,
        images: list[PlacedImage],
        encoded: list[_Encoded],
        paths: list[np.ndarray],
    ) -> torch.Tensor:
        """The position ids, [dimensions, nodes], from the model's own function, one whole sequence at a time."""
        positions = None
        for path in paths:
            on_path = np.isin([image.nodes[0] for image in images], path)
            layouts = [one.layout for one, is_on_path in zip(encoded, on_path, strict=True) if is_on_path]
            arguments = {key: torch.cat([layout[key] for layout in layouts]) for key in layouts[0]} if layouts else {}
            arguments |= {key: is_feature[path].long()[None] for key in encoded[0].type_keys}
            own, _ = self._backbone.get_rope_index(ids[path][None], **arguments)  # [dimensions, 1, length]
            if positions is None:
                positions = own.new_zeros(len(own), len(ids))
            positions[:, path] = own[:, 0]
        assert positions is not None
        return positions

    def _encode(self, picture: Picture) -> _Encoded:
        key = (self.processor, self._dtype, str(picture))
        if key not in _encoded:
            _encoded[key] = self._run_tower(picture)
        return _encoded[key]

    @torch.no_grad()
    def _run_tower(self, picture: Picture) -> _Encoded:
        self._use_own_attention()
        processed = self.processor.process(picture)
        about_image = {key: value for key, value in processed.items() if not is_about_tokens(key)}
        output = self._backbone.get_image_features(**self._on_device(about_image), return_dict=True)
        output.last_hidden_state = None  # It is large, and only what the projector makes of it is used.
        kept = {name: value for name, value in vars(output).items() if value is not None and name in output}
        features = type(output)(**tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), kept))

        wanted = inspect.signature(getattr(self._backbone, "get_rope_index", lambda: None)).parameters
        return _Encoded(
            features=features,
            layout={key: value for key, value in about_image.items() if key in wanted},
            type_keys=list(filter(is_token_types, processed)),
            size=sum(leaf.nbytes for leaf in tree_leaves(kept) if isinstance(leaf, torch.Tensor)),
        )

    def _use_own_attention(self) -> None:
        """Give the tower its own attention back. Switching a model to the tree's attention switches its tower too."""
        not_the_towers = (self._backbone.config, self._backbone.config.get_text_config())
        for tower in tower_modules(self._backbone):
            for module in tower.modules():
                config: Any = getattr(module, "config", None)
                is_switched = getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa")
                if is_switched and all(config is not other for other in not_the_towers):
                    config._attn_implementation = "sdpa" if self._backbone._supports_sdpa else "eager"

    def _on_device(self, value: Any) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

        return tree_map_only(torch.Tensor, move, value)


def _joined_features(outputs: list[Any]) -> Any:
    """What the tower would have given for all the images at once."""
    return type(outputs[0])(**{name: _joined([output[name] for output in outputs]) for name in outputs[0]})


def _joined(values: list[Any]) -> Any:
    """One feature of several images, joined. Each is a tensor, a sequence of one, or such sequences for layers."""
    first = values[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(values)
    if len(first) == 1 and isinstance(first[0], torch.Tensor):
        return type(first)(value[0] for value in values)
    return type(first)(_joined(list(same_layer)) for same_layer in zip(*values, strict=True))
