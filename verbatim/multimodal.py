"""Checkpoints that hold a vision or audio tower beside their language model. Only the language model is trained."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from verbatim.model_files import load_config, weight_files

_PROCESSOR_FILES = "*processor_config.json"


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def can_take_images(config: Any) -> bool:
    """Whether transformers has a backbone for it that holds a tower and takes that tower's features."""
    backbone = MODEL_MAPPING.get(type(config), None)
    with_head = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return with_head not in (None, backbone) and hasattr(backbone, "get_image_features")


def auto_class(folder: Path) -> Any:
    """Of some checkpoints, such as Qwen3.5's, the usual class would load only the text part. Others lack that class."""
    config = load_config(folder)
    lacks_usual_class = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    if is_multimodal(config) and (lacks_usual_class or can_take_images(config)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def tower_modules(model: Any) -> list[Any]:
    """The modules that are no part of the language model. A projector is among them."""
    if not is_multimodal(model.config):
        return []
    decoder = model.get_decoder()
    return [child for child in model.base_model.children() if decoder not in child.modules()]


def tower_names(model: Any) -> tuple[str, ...]:
    """The prefixes of those modules' weights."""
    towers = tower_modules(model)
    return tuple(f"{name}." for name, module in model.named_modules() if module in towers)


def name_in_checkpoints(name: str, config: Any) -> str:
    """Where transformers has a class for the text part alone, runs were first stored under that class's names."""
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if is_multimodal(config) and text_class and text_class.config_class is not type(config):
        return re.sub(r"(language|text)_model\.", "", name, count=1)
    return name


class StoredLayout:
    """How a multimodal checkpoint names its tensors, which depends on the class and the library that saved it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}  # By the name of a tensor.
        for file in weight_files(folder):
            with safe_open(file, "pt") as opened:
                self._files.update(dict.fromkeys(opened.keys(), file))
        self._stored_prefixes = {_part_of(name): _prefix_of(name) for name in self._files}

    def stored_name(self, name: str) -> str:
        prefix = _prefix_of(name)
        return self._stored_prefixes.get(_part_of(name), prefix) + name.removeprefix(prefix)

    def tensors_beside(self, names: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """The stored tensors of every part of the model to which none of `names` belongs."""
        known_parts = {_part_of(name) for name in names}
        for name, file in self._files.items():
            if _part_of(name) not in known_parts:
                with safe_open(file, "pt") as opened:
                    yield name, opened.get_tensor(name)

    def write_configs(self, folder: Path) -> None:
        """The whole model's configuration, marked as fp32 like the trained weights, and its processor's."""
        config = load_config(self._folder)
        for part in [config, *(getattr(config, name) for name in config.sub_configs)]:
            if part is not None:
                part.dtype = torch.float32
        config.save_pretrained(folder)
        for file in self._folder.glob(_PROCESSOR_FILES):
            shutil.copyfile(file, folder / file.name)


def _prefix_of(name: str) -> str:
    """The start of a tensor's name that only says how models are nested.

    Gemma 3 stores "language_model.model.norm.weight", Qwen3.5 "model.language_model.norm.weight", and a model of text
    alone "model.norm.weight".
    """
    prefix = ""
    for word in name.split("."):
        if word not in ("model", "language_model"):
            break
        prefix += f"{word}."
    return prefix


def _part_of(name: str) -> str:
    """The first word after that prefix, such as "layers", "lm_head" or "vision_tower"."""
    return name.removeprefix(_prefix_of(name)).partition(".")[0]
