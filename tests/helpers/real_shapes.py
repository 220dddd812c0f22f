"""Random models with their family's widths, cut so that each check of a GPU fits in 16 GiB.

They have few layers, few experts and a short window, and only the first has its whole vocabulary.
"""

import torch
from tiny_model import save_random_model

SHAPES = {
    "Qwen3-0.6B": dict(
        model_type="qwen3",
        num_hidden_layers=6,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe",
        num_hidden_layers=2,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=16,
        num_experts_per_tok=8,
        vocab_size=32768,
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
        vocab_size=32768,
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
        vocab_size=8192,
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
        vocab_size=32768,
        tie_word_embeddings=True,
    ),
}
TINY = dict(
    hidden_size=64,
    intermediate_size=64,
    moe_intermediate_size=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    vocab_size=512,
)


def save_real_shape(folder, name):
    """On a CPU it has the same kinds of layer, at a size that runs in moments."""
    shape = SHAPES[name]
    if not torch.cuda.is_available():
        shape = {key: TINY.get(key, value) for key, value in shape.items()}
    words = [str(number) for number in range(2 * shape["vocab_size"])]  # Ids without text would all earn the same.
    return save_random_model(folder, shape, "cuda" if torch.cuda.is_available() else "cpu", words)
