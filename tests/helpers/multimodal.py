"""Tiny random checkpoints that have a vision tower."""

import json

import torch
from tiny import ARCHITECTURES, SIZES, VOCAB_SIZE, make_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

IMAGE_ID = VOCAB_SIZE - 1
TOWER = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
)
QWEN_TOWER = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=64)
QWEN_ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
FAMILIES = {
    "gemma3": dict(
        text_config=dict(ARCHITECTURES["gemma3_text"], head_dim=32, final_logit_softcapping=None),
        vision_config=TOWER,
        mm_tokens_per_image=4,
        image_token_index=IMAGE_ID,
    ),
    "qwen3_5": dict(
        text_config=dict(ARCHITECTURES["qwen3_5_text"], rope_parameters=QWEN_ROPE | {"mrope_interleaved": True}),
        vision_config=QWEN_TOWER,
        image_token_id=IMAGE_ID,
    ),
    "mistral3": dict(
        text_config=dict(SIZES, model_type="mistral", head_dim=32, sliding_window=None),
        vision_config=dict(TOWER, model_type="pixtral", head_dim=8),
        image_token_index=IMAGE_ID,
    ),
}


def save_multimodal(folder, family, **text_overrides):
    tokenizer = make_tokenizer()
    eos = tokenizer.eos_token_id
    text = dict(vocab_size=VOCAB_SIZE, max_position_embeddings=2048, initializer_range=0.1)
    text |= dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=eos, pad_token_id=eos)
    settings = FAMILIES[family] | {"text_config": text | FAMILIES[family]["text_config"] | text_overrides}
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return folder
