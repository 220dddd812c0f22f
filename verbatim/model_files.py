"""Finding a model's files, and writing a Hugging Face folder. Neither holds the weights in memory."""

import json
import logging
import os
import shlex
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verbatim.model_checks import check_config_unquantized, check_small_files, check_weights, damaged, read_json
from verbatim.user_error import UserError, first_line

if TYPE_CHECKING:
    import torch

# The configuration, the tokenizer, the chat template, and a multimodal model's processor.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
SHARD_BYTES = 4 * 2**30
DEFAULT_CONTEXT_TOKENS = 4096


def quiet_libraries() -> None:
    """Call before importing them. Each variable can be set by hand, to see that library's log."""
    quiet = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "VLLM_LOGGING_LEVEL": "CRITICAL",  # its errors are also raised, and it logs every request with them
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    for name, value in quiet.items():
        os.environ.setdefault(name, value)
    logging.getLogger("torch._library.triton").setLevel(logging.ERROR)
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())  # it logs before it reads that
    warnings.filterwarnings("ignore", module=r"(torch|transformers|vllm|peft|datasets)(\.|$)")


def fetch(name: str, weights: bool = True, commit: str | None = None) -> Path:
    """The local folder of a model, checked, and downloaded if `name` is on the Hub.

    Without a `commit`, a model that is in the cache is used as it is there, and any other is the Hub's newest.
    """
    folder = Path(name)
    if not folder.is_dir():
        folder = _from_hub(name, weights, commit)
    _check_folder(name, folder, weights)
    return folder


def _from_hub(name: str, weights: bool, commit: str | None) -> Path:
    """Use the cache if it holds all the files, so that a cached model needs no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    def snapshot(patterns: list[str], revision: str | None, cached: bool = False) -> Path:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=cached
        )
        return Path(folder)

    patterns = list(SMALL_FILES)
    if weights:
        patterns.append("model*.safetensors")
    disable_progress_bars()
    try:
        with suppress(OSError):
            folder = snapshot(patterns, commit, cached=True)
            if _missing_file(folder, weights) is None:
                return folder
        # The small files come first, since they may show that the weights are not worth downloading.
        folder = snapshot(SMALL_FILES, commit)
        if weights:
            _check_config(name, folder)
            enable_progress_bars()
            snapshot(patterns, revision=folder.name)
        return folder
    except UserError:
        raise
    except Exception as error:
        raise _hub_refusal(name, commit, error) from None
    finally:
        disable_progress_bars()


def _hub_refusal(name: str, commit: str | None, error: Exception) -> UserError:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return UserError(f'model "{name}" is gated. Ask for access at {constants.ENDPOINT}/{name}, then {log_in}.')
    if commit:
        return UserError(
            f'the run uses commit {commit} of "{name}", which is not in the cache, and the Hub does not give it '
            f"({first_line(error)}). Copy it into {constants.HF_HUB_CACHE} from a machine that has it."
        )
    problem = f'model "{name}" is not a folder, and the Hub does not give it'
    if isinstance(error, RepositoryNotFoundError):
        return UserError(f"{problem}. Check the name. If the model is private, {log_in}.")
    return UserError(f"{problem}: {first_line(error)}")


def _check_folder(name: str, folder: Path, weights: bool) -> None:
    if (folder / "manifest.json").exists() and not any(folder.glob("tokenizer*")):
        export = f"python checkpoint.py {shlex.quote(name)} NEW_FOLDER"
        raise UserError(f"{name} is a checkpoint. Make a model of it with `{export}`, and pass that folder.")
    if (folder / "metrics.jsonl").exists() and not any(folder.glob("tokenizer*")):
        raise UserError(
            f"{name} is a run's folder, and holds no tokenizer. Pass its model/, "
            "or export one of its checkpoints with checkpoint.py."
        )
    if weights:
        _check_config(name, folder)
    missing = _missing_file(folder, weights)
    if missing == "tokenizer":
        raise UserError(f"{folder} holds no tokenizer. Give a Hugging Face model folder, such as a run's model/.")
    if missing:
        raise UserError(f"{folder} has no {missing}. Give a Hugging Face model with safetensors weights.")
    check_small_files(folder)
    if weights:
        for file in weight_files(folder):
            check_weights(name, file)


def _check_config(name: str, folder: Path) -> None:
    file = folder / "config.json"
    if file.exists():
        check_config_unquantized(name, read_json(file))


def _missing_file(folder: Path, weights: bool) -> str | None:
    if not any(folder.glob("tokenizer*")):
        return "tokenizer"
    if weights:
        for file in [folder / "config.json", *weight_files(folder)]:
            if not file.is_file():
                return file.name
    return None


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    file_of = read_json(index).get("weight_map")
    if not file_of:
        raise damaged(index, 'it has no "weight_map"')
    return [folder / name for name in sorted(set(file_of.values()))]


def load_config(folder: Path) -> Any:
    from transformers import AutoConfig
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # of loading the weights, which comes after this
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the configuration of {folder}: {first_line(error)}") from None


def context_limit(folder: Path, asked: int | None) -> int:
    positions = getattr(load_config(folder).get_text_config(), "max_position_embeddings", None)
    if positions and asked and asked > positions:
        raise UserError(f"--max-context-tokens {asked} is more than the model's {positions} positions.")
    if asked:
        return asked
    if positions:
        return min(DEFAULT_CONTEXT_TOKENS, positions)
    return DEFAULT_CONTEXT_TOKENS


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(
            f"cannot read the tokenizer of {folder} ({first_line(error)}). If a file is cut short, download it again."
        ) from None


def own_template(folder: Path, tokenizer: Any) -> Any:
    """The tokenizer's chat template, unless the processor has one in its older file and only that knows of images."""
    file = folder / "chat_template.json"
    if file.exists() and "image" not in str(tokenizer.chat_template):
        return read_json(file).get("chat_template", tokenizer.chat_template)
    return tokenizer.chat_template


def end_token_ids(folder: Path) -> list[int]:
    """The stop ids of the generation config. Its sampling settings are ignored: they would change the policy."""
    for file in (folder / "generation_config.json", folder / "config.json"):
        if not file.exists():
            continue
        ids = json.loads(file.read_text()).get("eos_token_id")
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def write_weights(folder: Path, weights: Iterable[tuple[str, "torch.Tensor"]]) -> None:
    """Safetensors files in the layout of `from_pretrained`, holding one file's worth at a time."""
    from safetensors.torch import save_file

    shard: dict[str, torch.Tensor] = {}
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
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    if not file_of:  # it all fits in one file, which needs no index
        flush("model.safetensors")
        return
    flush(next_file())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
