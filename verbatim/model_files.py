"""A model's files: finding them, checking them, and what they say about the model. None of this loads the weights."""

import hashlib
import json
import logging
import os
import re
import shlex
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from verbatim.console import say
from verbatim.loading import in_start_folder
from verbatim.user_error import UserError, first_line

if TYPE_CHECKING:
    import torch

    from verbatim.ranks import Ranks

# The configuration, the tokenizer, the chat template, and a multimodal model's processor.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
PROCESSOR_FILES = "*processor_config.json"


def quiet_libraries() -> None:
    """Silence the libraries' logs. Call it before importing them. Set a variable by hand to see that library's log."""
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


def fetch_config(name: str) -> Path:
    """A folder that holds a model's config.json. Nothing else is downloaded."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    try:
        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json")).parent
    except Exception as error:
        raise _hub_refusal(name, None, error) from None


def _from_hub(name: str, weights: bool, commit: str | None) -> Path:
    """The folder of a model from the Hub. If the cache holds all its files, no network is needed."""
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
    has_tokenizer = any(folder.glob("tokenizer*"))
    if (folder / "manifest.json").exists() and not has_tokenizer:
        export = f"python checkpoint.py {shlex.quote(name)} NEW_FOLDER"
        raise UserError(
            f"{name} is a checkpoint. Make a model of it with `{export}`, and pass that folder. "
            "To go on training from it, pass it to train_grpo.py as --from-checkpoint."
        )
    if (folder / "metrics.jsonl").exists() and not has_tokenizer:
        raise UserError(
            f"{name} is a run's folder, and holds no tokenizer. Pass its model/, "
            "or export one of its checkpoints with checkpoint.py."
        )
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UserError(
            f"{name} is a LoRA adapter, and no whole model. If a run wrote it, pass the model/ beside it, which has "
            "the adapter merged in. Otherwise merge it with peft's merge_and_unload, and save that with its tokenizer."
        )
    if weights:
        _check_config(name, folder)
    if not has_tokenizer:
        raise UserError(f"{folder} holds no tokenizer. Give a Hugging Face model folder, such as a run's model/.")
    if missing := _missing_file(folder, weights):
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


# ---- Reading a model's folder ----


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


def positions_of(config: Any) -> int | None:
    """The longest context that the model's config allows, if it says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def longest_context(config: Any) -> int | None:
    """The longest context in which a token's log-prob depends on its own context alone."""
    return longrope_switch(config) or positions_of(config)


def longrope_switch(config: Any) -> int | None:
    """The length at which LongRoPE changes from its short rotations to its long ones, or None for any other RoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for one in [rope, *rope.values()]:  # Each type of layer may have a RoPE of its own.
        if isinstance(one, dict) and one.get("rope_type") == "longrope":
            return one["original_max_position_embeddings"]
    return None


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


# ---- Refusing files that are damaged, and weights that are quantized ----

_LFS_POINTER_START = b"version https://git-lfs"
# Only files that get read are checked. A folder may hold others, such as another trainer's log.
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    PROCESSOR_FILES,
    "chat_template.*",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_VOCABULARY_FILES = ["tokenizer.model", "vocab.*", "merges.txt"]  # These are read if there is no tokenizer.json.


def check_small_files(folder: Path) -> None:
    patterns = list(_SETTINGS_FILES)
    if not (folder / "tokenizer.json").exists():
        patterns += _VOCABULARY_FILES
    for pattern in patterns:
        for file in sorted(folder.glob(pattern)):
            if file.suffix == ".json":
                read_json(file)
            else:
                _check_downloaded(file)


def read_json(file: Path) -> dict[str, Any]:
    _check_downloaded(file)
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise damaged(file, first_line(error)) from None
    if not isinstance(content, dict):
        raise damaged(file, "it holds no JSON object")
    return content


def check_config_unquantized(name: str, config: dict[str, Any]) -> None:
    """Refuse a config.json that names a quantization. A multimodal model may do so in its `text_config`."""
    quantization = config.get("quantization_config")
    if quantization:
        method = quantization.get("quant_method", "it has a quantization_config")
        raise _quantized(name, method)
    for part in config.values():
        if isinstance(part, dict):
            check_config_unquantized(name, part)


def check_weights(name: str, file: Path) -> None:
    """Refuse damaged or quantized weights. Only the header is read, which also says how long the file must be."""
    _check_downloaded(file)
    try:
        with safe_open(file, "numpy") as tensors:
            dtypes = {key: tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(file, first_line(error)) from None
    for key, dtype in dtypes.items():
        if _is_quantized(key, dtype):
            raise _quantized(name, f"{key} is {dtype}")


def _is_quantized(key: str, dtype: str) -> bool:
    if dtype.startswith(("F8", "F6", "F4")):
        return True
    # GPTQ packs `qweight` into integers, and gpt-oss `down_proj_blocks`. Other integers are no sign of quantizing:
    # BERT stores `position_ids`, and Pythia a mask named `bias`.
    last_part = key.rpartition(".")[2]
    is_weight = "weight" in last_part or last_part.endswith("_blocks")
    return is_weight and dtype.startswith(("I", "U"))


def _quantized(name: str, evidence: str) -> UserError:
    fix = "Use the bf16 model that it was made from."
    if evidence == "mxfp4":  # gpt-oss is published in no other form.
        fix = (
            "Use a bf16 copy. To make one, load it in transformers with "
            "from_pretrained(..., quantization_config=Mxfp4Config(dequantize=True)), "
            "then write it with save_pretrained(..., save_original_format=False), and its tokenizer beside it."
        )
    return UserError(f"{name} is quantized ({evidence}), and only unquantized weights can be loaded. {fix}")


def _check_downloaded(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER_START))
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. {_how_to_replace(file)}") from None
    if start == _LFS_POINTER_START:
        raise UserError(
            f"{file} is a Git LFS pointer, not the file itself. "
            "Run `git lfs install && git lfs pull` in the clone that it came from."
        )


def damaged(file: Path, cause: str) -> UserError:
    return UserError(f"{file} is cut short or damaged ({cause}). {_how_to_replace(file)}")


def _how_to_replace(file: Path) -> str:
    snapshot = file.absolute().parent
    name = name_on_hub(snapshot)
    if name is None:
        return "Copy or download it again."
    return f"Download it again: hf download {name} {file.name} --revision {snapshot.name} --force-download"


def name_on_hub(folder: Path) -> str | None:
    """The name of a model in the Hub's cache, which keeps it as models--OWNER--NAME/snapshots/COMMIT."""
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/")


# ---- The version of a model that a run began with, which all ranks, a resume and an export must use ----

_LONG_READ_BYTES = 2 * 2**30


@dataclass
class Revision:
    commit: str | None = None  # on the Hub; None for a local folder
    weights_sha256: str | None = None  # None if the weights are not loaded here, as with a pool of reward models
    names_sha256: str | None = None  # of the tensors' names; None also where that was not recorded

    def has_other_weights(self, other: "Revision") -> bool:
        if self.weights_sha256 is None or other.weights_sha256 is None:
            return False
        return self.weights_sha256 != other.weights_sha256

    def has_other_names(self, other: "Revision") -> bool:
        return self.names_sha256 is not None and self.names_sha256 != other.names_sha256


@dataclass
class ModelSource:
    """A model that a flag names, and where its files are."""

    name: str  # as the user gave it
    folder: Path
    has_weights: bool
    commit: str | None = None  # on the Hub; None for a local folder

    @classmethod
    def fetch(cls, ranks: "Ranks", name: str, commit: str | None, weights: bool = True) -> "ModelSource":
        """The model at rank 0's commit, on every rank. Another node's cache may hold another as the newest."""

        def at(commit: str | None) -> "ModelSource":
            with in_start_folder():
                folder = fetch(name, weights, commit)
                if folder == Path(name):
                    return cls(name, folder.absolute(), weights)
                return cls(name, folder.absolute(), weights, folder.name)  # The cache names a folder for its commit.

        on_main = ranks.on_main(lambda: at(commit))
        if ranks.is_main:
            return on_main
        return at(on_main.commit)

    def revision(self, ranks: "Ranks") -> Revision:
        """The commit and the weights' hash. Every rank must call this, and one on each node reads that node's copy."""
        if not self.has_weights:
            return Revision(self.commit)
        is_first_on_node = ranks.rank % ranks.per_node == 0
        own = self._hash_weights() if is_first_on_node else None
        hashes = set(ranks.gather(own)) - {None}
        if len(hashes) > 1:
            raise UserError(f"{self.name} holds other weights on one node than on another. Copy it to each again.")
        return Revision(self.commit, hashes.pop(), self._hash_names())

    def _hash_names(self) -> str:
        names = []
        for file in weight_files(self.folder):
            with safe_open(file, "numpy") as tensors:
                names += tensors.keys()
        return hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()

    def _hash_weights(self) -> str:
        """A hash of the weights' content alone, so that a copy of the folder has the same one."""
        files = weight_files(self.folder)
        total_bytes = sum(file.stat().st_size for file in files)
        if total_bytes > _LONG_READ_BYTES:
            say(f"hashing the weights of {self.name} ({total_bytes / 2**30:.0f} GiB)")
        with ThreadPoolExecutor() as threads:
            return hashlib.sha256(b"".join(threads.map(_hash_file, files))).hexdigest()


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


# ---- The model that a folder describes. It may hold a tower for images or audio, which is never trained ----


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def can_take_images(config: Any) -> bool:
    """Whether transformers has a backbone for it that holds a tower and takes that tower's features."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING

    backbone = MODEL_MAPPING.get(type(config), None)
    with_head = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return with_head not in (None, backbone) and hasattr(backbone, "get_image_features")


def auto_class(folder: Path) -> Any:
    """The class that loads the whole model. The usual one loads only the text part of Qwen3.5, and others lack it."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    config = load_config(folder)
    lacks_usual_class = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    if is_multimodal(config) and (lacks_usual_class or can_take_images(config)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def empty_model(auto_class: Any, folder: Path, dtype: "torch.dtype", untied: bool = False) -> Any:
    """The model on the meta device. If `untied`, it has a head of its own whatever its config says."""
    import torch

    config = load_config(folder)
    if untied:
        untie(config)
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, dtype=dtype)
    except ValueError as error:
        raise UserError(f"{folder} is not a causal language model: {first_line(error)}") from None


def untie(config: Any) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def tower_modules(model: Any) -> list[Any]:
    """The modules that are no part of the language model. A projector is among them."""
    if not is_multimodal(model.config):
        return []
    decoder = model.get_decoder()
    return [child for child in model.base_model.children() if decoder not in child.modules()]


def tower_names(model: Any) -> tuple[str, ...]:
    """The prefixes of the names of the weights in `tower_modules`."""
    towers = tower_modules(model)
    return tuple(f"{name}." for name, module in model.named_modules() if module in towers)


def name_in_checkpoints(name: str, config: Any) -> str:
    """A weight's name in a run's checkpoints.

    Where transformers has a class for the text part alone, runs were first stored under that class's names.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if is_multimodal(config) and text_class and text_class.config_class is not type(config):
        return re.sub(r"(language|text)_model\.", "", name, count=1)
    return name
