"""Writing a policy as a Hugging Face folder. Heavy imports wait, because `checkpoint.py --help` imports this."""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from verbatim.disk import make_empty_folder, replace_folder
from verbatim.model_files import StoredLayout, write_weights
from verbatim.run.record import TRAINED_QUESTIONS_FILE
from verbatim.user_error import UserError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from verbatim.training.lora import Lora
    from verbatim.training.policy import Policy


def adapter_folder(model_folder: Path) -> Path:
    """The adapter's folder: beside the model's, since inside it `from_pretrained` would add it a second time."""
    if model_folder.name == "model":
        return model_folder.with_name("adapter")
    return model_folder.with_name(f"{model_folder.name}-adapter")


def export(folder: Path, policy: "Policy", template: Any, base_model: str, run: Path) -> None:
    """Write the fp32 weights, and the tokenizer with the `ChatTemplate` that was used. Every rank must call this.

    With LoRA, the weights are the merged ones, and the adapter goes in a folder beside them.
    """
    adapter_weights = policy.adapter_weights()
    weights = _gathered_weights(policy)
    if not policy.ranks.is_main:
        for _ in weights:  # rank 0 needs the other ranks to gather each tensor
            pass
        return
    aside = folder.with_name(f".{folder.name}.partial")
    try:
        make_empty_folder(aside)
        if policy.stored_layout:
            tied_names = policy.model.all_tied_weights_keys
            write_weights(aside, policy.stored_layout.with_untrained_parts(weights, tied_names))
            policy.stored_layout.write_configs(aside)
            if template.processor_kwargs:
                from verbatim.vision import save_settings

                save_settings(aside, template.processor_kwargs)
        else:
            write_weights(aside, weights)
            _write_config(aside, policy.model)
        _write_tokenizer(aside, template)
        _write_generation_config(aside, policy.config.folder, template.stop_ids)
        if (run / TRAINED_QUESTIONS_FILE).exists():  # A run that starts from this model will not evaluate on them.
            shutil.copy(run / TRAINED_QUESTIONS_FILE, aside)
        if policy.lora:
            _write_adapter(aside / "adapter", policy.lora, adapter_weights, base_model)
            replace_folder(aside / "adapter", adapter_folder(folder))
        replace_folder(aside, folder)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(aside, ignore_errors=True)
        raise UserError(f"cannot write {folder}: {first_line(error)}. Make room, then run the same command.") from None
    except UserError:
        shutil.rmtree(aside, ignore_errors=True)
        raise


def _gathered_weights(policy: "Policy") -> Iterator[tuple[str, "Tensor"]]:
    base = StoredLayout(policy.config.folder) if policy.lora and policy.ranks.is_main else None
    for name, tensor in policy.full_weights():
        if base:  # Under LoRA the trainer holds the base in its compute dtype, and the files may be more precise.
            tensor = base.unrounded(name, tensor, policy.config.dtype)
        is_finite = bool(tensor.isfinite().all())
        yield name, tensor
        # While rank 0 writes a file, the others wait here, on the host. In the next gather they would wait inside
        # NCCL, which gives up after ten minutes.
        if not all(policy.ranks.gather(is_finite)):
            raise UserError(
                f"the weights hold inf or nan, first in {name}, so no model was written. "
                "Export an earlier checkpoint with checkpoint.py, or train again with a lower --lr or --weight-decay."
            )


def _write_config(folder: Path, model: Any) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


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


def _write_adapter(folder: Path, lora: "Lora", weights: dict[str, "Tensor"], base_model: str) -> None:
    from safetensors.torch import save_file

    make_empty_folder(folder)
    save_file(weights, folder / "adapter_model.safetensors")
    lora.config.base_model_name_or_path = base_model
    lora.config.save_pretrained(str(folder))
