"""A micro-batch's images, and the probe of whether the tree then computes what a plain pass does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from episode import ImageSpan, Turn
from verbatim.pictures import as_picture
from verbatim.training import tree_attention
from verbatim.training.prefix_tree import MicroBatch, Path, build_paths, pack
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError
from verbatim.vision import ImageInputs, PlacedImage, Vision, is_token_types, load_processor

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
            Turn.of([prompt[0], 0], reply),  # It sorts first, so the image's nodes are not at their own depths.
            Turn.of(prompt, reply, images=images),
            Turn.of(prompt, reply[::-1], images=images),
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
