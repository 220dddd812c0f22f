"""Models of real shapes with random weights, for checks and benchmarks that download nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from verbatim.templates.renderer import read_template

# The first is whole. The others have their family's widths, but few layers, few experts and a short window.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen2.5-1.5B": dict(
        model_type="qwen2",
        num_hidden_layers=28,
        hidden_size=1536,
        intermediate_size=8960,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "Qwen3-0.6B": dict(
        model_type="qwen3",
        num_hidden_layers=4,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "Gemma-3-1B": dict(
        model_type="gemma3_text",
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=128,
        hidden_size=1152,
        intermediate_size=6912,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        vocab_size=262144,
    ),
    "gpt-oss-20b": dict(
        model_type="gpt_oss",
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=128,
        hidden_size=2880,
        intermediate_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        num_local_experts=4,
        num_experts_per_tok=4,
        vocab_size=201088,
    ),
    "Qwen3.5-0.8B": dict(
        model_type="qwen3_5_text",
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        vocab_size=248320,
        tie_word_embeddings=True,
    ),
}
# It learns a small game in a minute on a CPU. With transformers' usual initializer_range of 0.02, it does not.
TINY_LLAMA = dict(
    model_type="llama",
    num_hidden_layers=2,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    vocab_size=384,
    initializer_range=0.1,
)
_TINY = dict(
    hidden_size=64,
    intermediate_size=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    vocab_size=512,
)
_TINY_LAYERS = 4


def shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    """The same kinds of layer, at a size that a CPU runs in moments."""
    tiny = {name: _TINY.get(name, value) for name, value in shape.items()}
    tiny["num_hidden_layers"] = min(shape["num_hidden_layers"], _TINY_LAYERS)
    return tiny


def save_random_model(folder: Path, shape: dict[str, Any], device: torch.device, texts: Sequence[str] = ()) -> Path:
    """Save a model with random weights. They are drawn on `device`, since a CPU takes a minute to draw many.

    Its tokenizer has a token for each byte, and for the commonest words of `texts`.
    """
    tokenizer = make_tokenizer(texts, shape["vocab_size"])
    end_id = tokenizer.eos_token_id
    config = AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=end_id, pad_token_id=end_id)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_tokenizer(texts: Sequence[str], most_ids: int) -> Any:
    markers = ["<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=most_ids - len(markers), initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    core.add_special_tokens(markers)
    template = read_template("chatml", None)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)
