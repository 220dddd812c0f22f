"""The layout of stored weights: which tensors of a model's files make up which of its weights in transformers.

Files may hold a weight under another name, in parts, or twice, and may hold tensors that transformers never loads. An
export has the layout of its source, and so has a sync to vLLM, whose loaders are written for files.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from verbatim.model_files import auto_class, empty_model, load_config, tower_names, weight_files
from verbatim.user_error import UserError

Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass
class _Header:
    """What a file says about one of its tensors."""

    file: Path
    shape: tuple[int, ...]
    is_fp32: bool


@dataclass
class _Conversion:
    """Stored tensors that transformers joins or splits as it loads them, such as the experts of one layer."""

    reverse: Any  # The WeightConverter that gives the stored tensors back.
    weights: dict[str, str]  # The model's name of each weight, and the name under which `reverse` takes it.
    stored_names: dict[str, str] = field(default_factory=dict)  # By the names that `reverse` gives.


class StoredLayout:
    """The tensors in a model's folder, matched to the model's weights by the rules that `from_pretrained` follows.

    A stored name is that of a tensor in the files. Any other name is that of a weight in the model.
    """

    def __init__(self, folder: Path) -> None:
        self.config = load_config(folder)
        self.model = empty_model(auto_class(folder), folder, torch.float32)
        self.carried: list[str] = []  # The stored names of what is never trained, such as a tower or a draft head.
        self._folder = folder
        self._headers = _read_headers(folder)
        self._stored_names: dict[str, list[str]] = defaultdict(list)  # Of each weight that is stored as it is.
        self._conversions: dict[str, _Conversion] = {}  # Of each other weight.
        self._match_names()

    @property
    def stored_twice(self) -> list[list[str]]:
        """The pairs of stored names of weights that the config ties, where the files hold both."""
        ties = self.model.all_tied_weights_keys.items()
        pairs = [[*self._stored_names[copy], *self._stored_names[original]] for copy, original in ties]
        return [pair for pair in pairs if len(pair) == 2]

    @cached_property
    def has_own_head(self) -> bool:
        """Whether the files hold different values for weights that the config ties. transformers then keeps both."""
        return any(not self.read(copy).equal(self.read(original)) for copy, original in self.stored_twice)

    def as_stored(self, weights: Weights, with_tied_copies: bool = False, split_experts: bool = True) -> Weights:
        """The weights under their stored names, and in their stored parts.

        Files may hold a tied weight under both of its names. It is then given twice only `with_tied_copies`.
        """
        waiting: dict[str, torch.Tensor] = {}  # For the other weights that are stored in one tensor with them.
        for name, tensor in weights:
            conversion = self._conversions.get(name)
            if conversion is None:
                stored_names = self._with_tied_copies(name) if with_tied_copies else self._stored_names[name]
                for stored_name in stored_names or [name]:
                    yield stored_name, tensor
            elif ".experts." in name and not split_experts:
                yield name, tensor
            else:
                waiting[name] = tensor
                if waiting.keys() >= conversion.weights.keys():
                    yield from self._reverse(conversion, {one: waiting.pop(one) for one in conversion.weights})

    @property
    def carried_bytes(self) -> int:
        """The most that the carried tensors take on a device, where they may be in fp32."""
        return sum(4 * math.prod(self._headers[stored_name].shape) for stored_name in self.carried)

    def carried_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for stored_name in self.carried:
            yield stored_name, self.read(stored_name)

    def read(self, stored_name: str) -> torch.Tensor:
        with safe_open(self._headers[stored_name].file, "pt") as opened:
            return opened.get_tensor(stored_name)

    def read_head(self) -> torch.Tensor:
        """The output head's weight, as [vocabulary, hidden size]."""
        return self.read(self._stored_head)

    def unrounded(self, stored_name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`tensor`, plus what the stored one of that name loses when it is rounded to `dtype`."""
        if stored_name not in self._headers or not tensor.is_floating_point():
            return tensor
        stored = self.read(stored_name)
        if stored.dtype == dtype or stored.equal(tensor):  # A buffer, for one, was never rounded.
            return tensor
        return tensor + (stored.float() - stored.to(dtype))

    def needs_fp32(self, stored_name: str) -> bool:
        """Whether the files hold this tensor in fp32 and their head in half of that, as Qwen3.5's rates of decay."""
        header = self._headers.get(stored_name)
        return header is not None and header.is_fp32 and not self._headers[self._stored_head].is_fp32

    @cached_property
    def _stored_head(self) -> str:
        head = self.model.get_output_embeddings()
        name = next(f"{name}.weight" for name, module in self.model.named_modules() if module is head)
        tied_name = self.model.all_tied_weights_keys.get(name, name)
        stored_names = [*self._stored_names[name], *self._stored_names[tied_name]]
        if not stored_names:
            raise UserError(f"{self._folder} lacks weights that the model needs: {name}")
        return stored_names[0]

    def _with_tied_copies(self, name: str) -> list[str]:
        names = [name]
        if not self.has_own_head:
            names += [copy for copy, original in self.model.all_tied_weights_keys.items() if original == name]
        return [stored_name for one in names for stored_name in self._stored_names[one]]

    def _match_names(self) -> None:
        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        converter_of = {pattern: one for one in converters for pattern in one.source_patterns}
        state = self.model.state_dict()
        prefix = self.model.base_model_prefix
        towers = tower_names(self.model)
        for stored_name in self._headers:
            name, pattern = rename_source_key(stored_name, renamings, converters, prefix, state)
            if name not in state and stored_name in state:
                name, pattern = stored_name, None
            if name not in state or name.startswith(towers):
                self.carried.append(stored_name)
            elif pattern is None:
                self._stored_names[name].append(stored_name)
            else:
                renamed, _ = rename_source_key(stored_name, renamings, [])
                if name not in self._conversions:
                    self._add_conversion(converter_of[pattern], name, renamed)
                self._conversions[name].stored_names[renamed] = stored_name

    def _add_conversion(self, converter: Any, name: str, renamed: str) -> None:
        """`name` is the first of the weights that `converter` makes of the tensor `renamed`."""
        converted, _ = converter.rename_source_key(renamed)
        first = converter.target_patterns[0]
        weights = {name.replace(first, one): converted.replace(first, one) for one in converter.target_patterns}
        self._conversions |= dict.fromkeys(weights, _Conversion(converter.reverse_transform(), weights))

    def _reverse(self, conversion: _Conversion, weights: dict[str, torch.Tensor]) -> Weights:
        for name, tensor in weights.items():
            first_part, pattern = conversion.reverse.rename_source_key(conversion.weights[name])
            conversion.reverse.add_tensor(first_part, name, pattern, tensor)
        parts = conversion.reverse.convert(first_part, model=self.model, config=self.model.config)
        for renamed, part in parts.items():
            stored_name = conversion.stored_names[renamed]
            # transformers transposes Qwen3-VL's experts only if they do not fit the model, and so never back again.
            is_transposed = part.shape != self._headers[stored_name].shape
            yield stored_name, part.mT if is_transposed else part


def _read_headers(folder: Path) -> dict[str, _Header]:
    """The header of each stored tensor. A folder with only a config, as a count of memory uses, has none."""
    headers = {}
    for file in filter(Path.exists, weight_files(folder)):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(name)
                headers[name] = _Header(file, tuple(tensor.get_shape()), tensor.get_dtype() == "F32")
    return headers
