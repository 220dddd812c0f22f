"""Tiny random vision-language models with real processors, and a plain pass over a conversation with images."""

import json
import random

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from templates_at_hand import FOLDER
from tiny import ARCHITECTURES, GATED_DELTA, SIZES, VOCAB_SIZE, make_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

SIGLIP = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1, image_size=32, patch_size=8
)
QWEN_PROCESSOR = dict(
    image_processor_type="Qwen2VLImageProcessor", patch_size=8, size=dict(shortest_edge=256, longest_edge=4096)
)
QWEN_TOWER = dict(depth=2, hidden_size=16, intermediate_size=16, out_hidden_size=128, num_heads=2, patch_size=8)
QWEN_TOKENS = ["<|image_pad|>", "<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]


def qwen_text(**rope):
    return dict(
        SIZES, hidden_size=128, head_dim=32, rope_parameters=dict(rope_type="default", rope_theta=100.0, **rope)
    )


# The first token of each is the one that features replace, and the second ends a turn.
FAMILIES = {
    "idefics3": dict(
        template="smolvlm",
        tokens=["<image>", "<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<global-img>"],
        config=dict(text_config=dict(SIZES, model_type="llama", hidden_size=128), vision_config=SIGLIP, scale_factor=2),
        preprocessor=dict(
            image_processor_type="Idefics3ImageProcessor",
            size=dict(longest_edge=64),
            max_image_size=dict(longest_edge=32),
        ),
        processor=dict(processor_class="Idefics3Processor", image_seq_len=4),
    ),
    "gemma3": dict(
        template="gemma3",
        tokens=["<image_soft_token>", "<end_of_turn>", "<start_of_turn>", "<start_of_image>", "<end_of_image>"],
        added=["\n" * count for count in (1, 2, 3, 4)],  # vLLM looks these up, to join the newlines around an image.
        named_tokens=dict(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"),
        config=dict(
            text_config=dict(ARCHITECTURES["gemma3_text"], head_dim=32, sliding_window=6, final_logit_softcapping=None),
            vision_config=SIGLIP,
            mm_tokens_per_image=16,
        ),
        preprocessor=dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=32, width=32)),
        processor=dict(processor_class="Gemma3Processor", image_seq_length=16),
    ),
    "qwen2_vl": dict(
        template="qwen2_5_vl",
        tokens=QWEN_TOKENS,
        config=dict(
            text_config=qwen_text(mrope_section=[4, 6, 6]),
            vision_config=dict(depth=1, embed_dim=16, hidden_size=128, num_heads=2, patch_size=8),
        ),
        preprocessor=QWEN_PROCESSOR,
        processor=dict(processor_class="Qwen2VLProcessor"),
    ),
    "qwen2_5_vl": dict(
        template="qwen2_5_vl",
        tokens=QWEN_TOKENS,
        config=dict(
            text_config=qwen_text(mrope_section=[4, 6, 6]),
            vision_config=dict(QWEN_TOWER, window_size=32, fullatt_block_indexes=[1]),
        ),
        preprocessor=QWEN_PROCESSOR,
        processor=dict(processor_class="Qwen2_5_VLProcessor"),
    ),
    # Half of its layers are recurrent.
    "qwen3_5": dict(
        template="qwen3_vl",
        tokens=QWEN_TOKENS,
        config=dict(
            text_config=qwen_text(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
            | GATED_DELTA
            | dict(linear_key_head_dim=128, linear_value_head_dim=128),
            vision_config=QWEN_TOWER,
        ),
        preprocessor=QWEN_PROCESSOR,
        processor=dict(processor_class="Qwen3VLProcessor"),
    ),
    # Its tower also adds to the first layers' outputs.
    "qwen3_vl": dict(
        template="qwen3_vl",
        tokens=QWEN_TOKENS,
        config=dict(
            text_config=qwen_text(mrope_section=[6, 5, 5], mrope_interleaved=True),
            vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0]),
        ),
        preprocessor=QWEN_PROCESSOR,
        processor=dict(processor_class="Qwen3VLProcessor"),
    ),
}


def save_vision_model(folder, family):
    spec = FAMILIES[family]
    image_token, end_token, *_ = spec["tokens"]
    template = (FOLDER / f"{spec['template']}.jinja").read_text()
    tokenizer = make_tokenizer(spec["tokens"], spec.get("added", ()), eos=end_token, template=template)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | spec.get("named_tokens", {})))
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["preprocessor"]))
    (folder / "processor_config.json").write_text(json.dumps(spec["processor"]))

    eos = tokenizer.eos_token_id
    text = dict(vocab_size=VOCAB_SIZE, max_position_embeddings=2048, initializer_range=0.1)
    text |= dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=eos, pad_token_id=eos)
    settings = spec["config"] | {"text_config": text | spec["config"]["text_config"]}
    config = AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    config.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
    config.pad_token_id = eos
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if not weight.any() and weight.dim() > 1:  # Gemma's projector starts at zero, which would hide every image.
            torch.nn.init.normal_(weight, std=0.2)
        elif "connector" in name or "merger" in name:
            weight.data *= 3
    model.save_pretrained(folder)
    if family == "gemma3":
        name_tower_as_published(folder / "model.safetensors")
    return folder


def name_tower_as_published(file):
    """Published checkpoints have one more level in the names of the tower's weights, and vLLM needs it."""
    weights = load_file(file)
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}
    save_file(renamed, file, {"format": "pt"})


def noise(seed, size=(48, 32)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def showing(*parts, role="user"):
    """A message of texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def plain_image_logprobs(model, processor, turn, images):
    """The independent answer: the model is given the pixels, and works out its own positions and masks."""
    ids = torch.tensor([turn.prompt_ids + turn.sampled_ids[:-1]])
    inputs = {}
    if images:
        inputs = dict(processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt"))
        del inputs["attention_mask"]
        for key in [key for key in inputs if key.endswith("token_type_ids")]:
            inputs[key] = (ids == model.config.image_token_id).long()
    model.base_model.rope_deltas = None  # Qwen-VL would reuse those of the pass before.
    logits = model(**inputs | {"input_ids": ids}, use_cache=False).logits[0, len(turn.prompt_ids) - 1 :]
    return logits.log_softmax(-1).gather(1, torch.tensor(turn.sampled_ids)[:, None])[:, 0]
