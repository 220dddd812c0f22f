"""Writing a policy as a Hugging Face folder. Heavy imports wait, because `checkpoint.py --help` imports this."""

import copy
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from verbatim.disk import make_empty_folder, replace_folder
from verbatim.model_files import PROCESSOR_FILES, is_multimodal, name_on_hub, untie
from verbatim.run.record import TRAINED_QUESTIONS_FILE
from verbatim.user_error import UserError, first_line

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from verbatim.training.policy import Policy

SHARD_BYTES = 4 * 2**30


def adapter_folder(model_folder: Path) -> Path:
    """The adapter's folder: beside the model's, since inside it `from_pretrained` would add it a second time."""
    if model_folder.name == "model":
        return model_folder.with_name("adapter")
    return model_folder.with_name(f"{model_folder.name}-adapter")


def export(folder: Path, policy: "Policy", template: Any, base_model: str, run: Path, dtype: str = "float32") -> None:
    """Write the weights, and the tokenizer with the `ChatTemplate` that was used. Every rank must call this.

    The files have the tensors of the starting model's, under the same names. With LoRA, they hold the merged weights,
    and the adapter goes in a folder beside them. The device holds one whole weight at a time.
    """
    adapter_weights = policy.adapter_weights()
    weights = gathered_weights(policy, dtype)
    if not policy.ranks.is_main:
        for _ in weights:  # rank 0 needs the other ranks to gather each tensor
            pass
        return
    aside = folder.with_name(f".{folder.name}.partial")
    try:
        make_empty_folder(aside)
        _write_weights(aside, _tensors_of_files(policy, weights, dtype))
        _write_config(aside, policy, dtype)
        _write_processor(aside, policy.config.folder, template.processor_kwargs)
        _write_tokenizer(aside, template)
        _write_generation_config(aside, policy.config.folder, template.stop_ids)
        if (run / TRAINED_QUESTIONS_FILE).exists():  # A run that starts from this model will not evaluate on them.
            shutil.copy(run / TRAINED_QUESTIONS_FILE, aside)
        if policy.lora:
            _write_adapter(aside / "adapter", policy, adapter_weights, base_model)
            _write_tokenizer(aside / "adapter", template)
            _write_generation_config(aside / "adapter", policy.config.folder, template.stop_ids)
            replace_folder(aside / "adapter", adapter_folder(folder))
        replace_folder(aside, folder)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(aside, ignore_errors=True)
        raise UserError(f"cannot write {folder}: {first_line(error)}. Make room, then run the same command.") from None
    except UserError:
        shutil.rmtree(aside, ignore_errors=True)
        raise


def gathered_weights(policy: "Policy", dtype: str) -> Iterator[tuple[str, "Tensor"]]:
    """The policy's weights on rank 0's host. The other ranks help to gather them, and get none."""
    for name, tensor in policy.full_weights():
        problem = _problem_of(name, tensor, dtype)
        on_host = tensor.cpu() if policy.ranks.is_main else None
        del tensor  # The device must not hold it during the next gather.
        if on_host is not None:
            yield name, on_host
        # While rank 0 writes a file, the others wait here, on the host. In the next gather they would wait inside
        # NCCL, which gives up after ten minutes.
        for found in filter(None, policy.ranks.gather(problem)):
            raise UserError(found)


def _problem_of(name: str, tensor: "Tensor", dtype: str) -> str | None:
    """Why a weight cannot be exported, if it cannot. `isfinite` would take temporaries larger than the weight."""
    import torch

    if not tensor.is_floating_point() or tensor.numel() == 0:
        return None
    extremes = torch.stack(tensor.aminmax())  # Both are nan if any number is.
    if not extremes.isfinite().all():
        return (
            f"the weights hold inf or nan, first in {name}, so no model was written. "
            "Export an earlier checkpoint with checkpoint.py, or train again with a lower --lr or --weight-decay."
        )
    if not extremes.to(getattr(torch, dtype)).isfinite().all():
        return f"{name} has numbers that are too large for {dtype}, so no model was written. Change --export-dtype."
    return None


def _tensors_of_files(
    policy: "Policy", weights: Iterable[tuple[str, "Tensor"]], dtype_name: str
) -> Iterator[tuple[str, "Tensor"]]:
    """The trained weights as the starting model's files would hold them, and then all else that those files hold."""
    import torch

    layout = policy.stored_layout
    dtype = getattr(torch, dtype_name)
    for name, tensor in layout.as_stored(weights, with_tied_copies=True):
        if policy.lora and policy.config.dtype != torch.float32:  # The trainer holds the base rounded to that dtype.
            tensor = layout.unrounded(name, tensor, policy.config.dtype)
        yield name, tensor if layout.needs_fp32(name) else _narrowed(tensor, dtype)
    for name, tensor in layout.carried_tensors():
        yield name, tensor if layout.needs_fp32(name) else _narrowed(tensor, dtype)


def _narrowed(tensor: "Tensor", dtype: "torch.dtype") -> "Tensor":
    """The tensor in `dtype`, if that makes it smaller."""
    is_wider = tensor.is_floating_point() and tensor.dtype.itemsize > dtype.itemsize
    return tensor.to(dtype) if is_wider else tensor


def _write_weights(folder: Path, weights: Iterable[tuple[str, "Tensor"]]) -> None:
    """Write safetensors files as `from_pretrained` reads them, holding one file's worth at a time."""
    import torch
    from safetensors.torch import save_file

    shard: dict[str, Tensor] = {}
    file_of: dict[str, str] = {}
    total_bytes = 0
    shard_bytes = 0

    def flush(file: str) -> None:
        save_file(shard, folder / file, metadata={"format": "pt"})
        file_of.update(dict.fromkeys(shard, file))
        shard.clear()

    def next_file() -> str:
        files_written = len(set(file_of.values()))
        return f"model-{files_written + 1:05d}.safetensors"

    for name, tensor in weights:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            flush(next_file())
            shard_bytes = 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # A file's tensors may share no memory.
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    if not file_of:  # it all fits in one file, which needs no index
        flush("model.safetensors")
        return
    flush(next_file())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_config(folder: Path, policy: "Policy", dtype: str) -> None:
    config = copy.deepcopy(policy.stored_layout.config)
    for part in [config, *(getattr(config, name) for name in config.sub_configs)]:
        if part is not None:
            part.dtype = dtype
    if policy.stored_layout.has_own_head:
        untie(config)
    if not is_multimodal(config):  # The starting model may have been saved without its head.
        config.architectures = [type(policy.model).__name__]
    config.save_pretrained(folder)


def _write_processor(folder: Path, base_folder: Path, processor_kwargs: dict[str, Any]) -> None:
    for file in base_folder.glob(PROCESSOR_FILES):
        shutil.copyfile(file, folder / file.name)
    if processor_kwargs:
        from verbatim.vision import save_settings

        save_settings(folder, processor_kwargs)


def _write_tokenizer(folder: Path, template: Any) -> None:
    tokenizer = copy.deepcopy(template.tokenizer)
    tokenizer.chat_template = template.served()
    writes_own_format = template.is_models_own and template.tool_format == template.own_tool_format
    if getattr(tokenizer, "response_template", None) and not writes_own_format:
        tokenizer.response_template = None  # It tells how to read replies in the original format.
    tokenizer.save_pretrained(folder)


def _write_generation_config(folder: Path, base_folder: Path, stop_ids: list[int]) -> None:
    """The base model's settings, but with the stop ids that the policy was trained to end on."""
    from transformers import GenerationConfig

    source = base_folder / "generation_config.json"
    settings = GenerationConfig().to_diff_dict()
    if source.exists():
        settings = json.loads(source.read_text())
    settings["eos_token_id"] = stop_ids
    (folder / source.name).write_text(json.dumps(settings, indent=2))


def _write_adapter(folder: Path, policy: "Policy", weights: dict[str, "Tensor"], base_model: str) -> None:
    """The adapter names its base so that peft finds those very weights, from any working folder."""
    from safetensors.torch import save_file

    assert policy.lora
    make_empty_folder(folder)
    save_file(weights, folder / "adapter_model.safetensors")
    config = copy.deepcopy(policy.lora.config)
    base_folder = policy.config.folder
    if name_on_hub(base_folder) == base_model:
        config.base_model_name_or_path = base_model
        config.revision = base_folder.name
    else:
        config.base_model_name_or_path = os.path.abspath(base_folder)
    config.save_pretrained(str(folder))
