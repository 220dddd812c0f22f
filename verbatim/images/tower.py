"""Giving images to a transformers model, for the trainer and for the transformers engine alike.

The frozen tower encodes each image once. The model then gets those features, and merges them in as it always does.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only

from episode import ImageSpan, Turn
from verbatim.images.pictures import Picture, as_picture
from verbatim.images.processor import ImageProcessor, is_about_tokens, is_token_types, load_processor
from verbatim.model_files import tower_modules
from verbatim.training import tree_attention
from verbatim.training.prefix_tree import MicroBatch, Path, build_paths, pack
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError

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


# ---- A micro-batch's images, and the probe of whether the tree then computes what a plain pass does ----

_REPLY_TOKENS = 4
_FP32_TOLERANCE = 1e-4  # Both are relative errors of hidden states.
_BF16_TOLERANCE = 0.2


class ImageBatches:
    """Gives micro-batches the inputs for their images. `root` is a head, with its model."""

    def __init__(self, root: Any, config: ModelConfig, device: torch.device) -> None:
        self._root = root
        self._dtype = config.dtype
        self._device = device
        self._folder = config.folder
        processor = load_processor(config.folder, config.processor_kwargs)
        self._vision = Vision(root.model.base_model, processor, config.dtype, device)
        self._is_two_way = False  # Gemma 3's image tokens attend to all of their own image.

    def with_inputs(self, batch: MicroBatch) -> MicroBatch:
        """The batch with the features of its images, and whatever else the model needs for them."""
        images = [PlacedImage(picture, nodes) for picture, nodes in batch.images]
        for image in images:
            count = int((batch.input_ids.flatten()[image.nodes] == self._vision.processor.feature_id).sum())
            if count != self._vision.processor.expansion(image.picture).features:
                raise UserError(f"{self._folder} gives an image other tokens than the model that sampled with it.")
        inputs = self._vision.inputs(batch.input_ids, images, batch.root_paths())
        if self._is_two_way and batch.branches:
            inputs.two_way = _two_way_keys(batch, inputs, self._device)
        return replace(batch, image_inputs=inputs)

    @torch.no_grad()
    def find_obstacle(self, own_attention: str, tries_tree: bool) -> str | None:
        """What keeps images off the tree, if anything. It raises if even rows differ from the model's own pass."""
        model = self._root.model
        model.set_attn_implementation(own_attention)
        paths, plain_inputs = self._sample()
        row = pack(paths[-1:], False, self._device)
        expected = self._hidden_states(replace(row, image_inputs=plain_inputs), row.tokens)

        def error_of(batch: MicroBatch) -> float:
            difference = self._hidden_states(batch, row.tokens) - expected
            return float(difference.norm() / expected.norm())

        tolerance = _FP32_TOLERANCE if self._dtype == torch.float32 else _BF16_TOLERANCE
        if self._dtype != torch.float32:
            with tree_attention.rounding_otherwise(model):
                rounding_error = error_of(replace(row, image_inputs=plain_inputs))
            tolerance = max(tolerance, tree_attention.ROUNDING_MARGIN * rounding_error)
        row = self.with_inputs(row)
        row_error = error_of(row)
        if not row_error < tolerance:  # NaN fails this.
            raise UserError(f"{self._folder} takes images in a way that is not known here. Train it on text alone.")
        if not tries_tree:
            return None

        # Positions are given, so knowing which tokens are an image's can change only the mask.
        untyped = {key: value for key, value in row.image_inputs.arguments.items() if not is_token_types(key)}
        one_way_error = error_of(replace(row, image_inputs=ImageInputs(untyped)))
        self._is_two_way = one_way_error > row_error + _FP32_TOLERANCE
        if self._is_two_way:
            tolerance = min(tolerance, one_way_error / 2)  # Rounding in bf16 must not hide a mask that is wrong.

        model.set_attn_implementation(tree_attention.NAME)
        with tree_attention.noting_obstacles() as obstacles:
            tree_error = error_of(self.with_inputs(pack(paths, True, self._device)))
        if tree_error < tolerance and not obstacles:
            return None
        return "a way of attending to images that the tree lacks"

    def _sample(self) -> tuple[list[Path], ImageInputs]:
        """A small tree, and what the processor itself gives for its last path."""
        processor = self._vision.processor
        picture = as_picture(Image.radial_gradient("L").resize((112, 84)))
        plain = self._vision.plain_inputs(picture, f"Look at {processor.placeholder} and say what it is.")
        prompt = plain.pop("input_ids")[0].tolist()
        plain.pop("attention_mask", None)
        for key in filter(is_token_types, plain):
            plain[key] = torch.nn.functional.pad(plain[key], (0, _REPLY_TOKENS - 1))
        places = np.flatnonzero(np.array(prompt) == processor.feature_id)
        images = [ImageSpan(picture, int(places[0]), int(places[-1]) + 1)]

        first_id = self._root.model.config.get_text_config().vocab_size // 100
        reply = list(range(first_id, first_id + _REPLY_TOKENS))
        turns = [
            Turn([prompt[0], 0], reply),  # It sorts first, so the image's nodes are not at their own depths.
            Turn(prompt, reply, images=images),
            Turn(prompt, reply[::-1], images=images),
        ]
        paths = build_paths([(index * _REPLY_TOKENS, turn) for index, turn in enumerate(turns)])
        return paths, ImageInputs({**plain, "position_ids": None})

    def _hidden_states(self, batch: MicroBatch, tokens: torch.Tensor) -> torch.Tensor:
        """The hidden states that predict `tokens`. A head's output would not do: a new critic's is always zero."""
        outputs = []
        with self._root.model.get_decoder().register_forward_hook(lambda module, _, output: outputs.append(output)):
            self._root(batch)
        nodes = batch.scored_nodes[batch.parents[torch.isin(batch.tokens, tokens)]]
        return outputs[0].last_hidden_state.flatten(0, 1)[nodes].float()


def _two_way_keys(batch: MicroBatch, inputs: ImageInputs, device: torch.device) -> Sequence[Any]:
    """For each run of features: its nodes, and the nodes of its root path up to its end."""
    key = next(filter(is_token_types, inputs.arguments))
    is_feature = inputs.arguments[key].flatten().cpu().numpy()
    blocks = {}
    for path in batch.root_paths():
        edges = np.flatnonzero(np.diff(is_feature[path], prepend=0, append=0))
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            keys = torch.from_numpy(path[:end]).to(device)
            blocks[path[start]] = (keys[start:], keys)
    return list(blocks.values())
