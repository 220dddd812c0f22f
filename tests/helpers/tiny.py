"""Tiny random models, and a byte-level tokenizer that needs no download."""

from array import array
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[2]
CHATML = (ROOT / "chat_templates" / "chatml.jinja").read_text()
VOCAB_SIZE = 384  # above the tokenizer's, as in many real models
CORPUS = ["system user assistant the answer is What times Result think hello world again Try number\n\n"] * 4

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
GATED_DELTA = dict(
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
ARCHITECTURES = {
    "llama": dict(SIZES, hidden_size=128, tie_word_embeddings=True),
    "qwen3": dict(SIZES, head_dim=16),
    "qwen3_moe": dict(SIZES, head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "gemma3_text": dict(
        SIZES,
        head_dim=16,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
        final_logit_softcapping=2.0,
    ),
    "gpt2": dict(n_embd=64, n_layer=2, n_head=4),
    "granite": dict(SIZES, logits_scaling=3.0),
    "phimoe": dict(SIZES, sliding_window=4, num_local_experts=2),
    "gemma2": dict(SIZES, head_dim=16, attn_logit_softcapping=0.05),
    "lfm2": dict(SIZES, layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(SIZES, **EXPERTS, layer_types=["conv", "full_attention"], num_dense_layers=1),
    "olmo_hybrid": dict(SIZES, **GATED_DELTA),
    "qwen3_5_text": dict(SIZES, **GATED_DELTA),
    "qwen3_5_moe_text": dict(SIZES, **GATED_DELTA, **EXPERTS, shared_expert_intermediate_size=32),
    "qwen3_next": dict(SIZES, **GATED_DELTA, **EXPERTS, shared_expert_intermediate_size=32),
    "gpt_oss": dict(
        SIZES,
        head_dim=32,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "glm4_moe": dict(SIZES, head_dim=32, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "phi3": SIZES,
    "falcon_h1": dict(SIZES, mamba_d_ssm=64, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=8),
}


def make_tokenizer(special=("<|im_start|>", "<|im_end|>"), added=(), eos="<|im_end|>", template=CHATML):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    )
    core.add_special_tokens(["<s>", "</s>", *special])
    core.add_tokens([AddedToken(token, normalized=False) for token in added])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def save_model(folder, architecture="llama", auto_class=AutoModelForCausalLM, tokenizer=None, seed=0, **overrides):
    tokenizer = tokenizer or make_tokenizer()
    eos = tokenizer.eos_token_id
    settings = dict(vocab_size=VOCAB_SIZE, max_position_embeddings=2048, initializer_range=0.1)
    settings |= dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=eos, pad_token_id=eos)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **settings | ARCHITECTURES.get(architecture, SIZES) | overrides)
    model = auto_class.from_config(config)
    for name, weight in model.named_parameters():
        # A new gated-delta layer forgets within a few tokens, which would hide a wrong state at a fork.
        if name.endswith("linear_attn.A_log"):
            weight.data = torch.linspace(-6, 0, len(weight))
        # New sinks are all close to zero, which would hide one on the wrong head.
        if name.endswith(".sinks"):
            weight.data = torch.linspace(-1, 3, len(weight))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_logprobs(model, turn, temperature=1.0):
    """The independent answer: one ordinary forward pass over one turn."""
    ids = torch.tensor([turn.prompt_ids + turn.sampled_ids], device=model.device)
    logits = model(ids).logits[0, len(turn.prompt_ids) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(turn.prompt_ids) :, None])[:, 0]


def set_logprobs(turn, logprobs):
    turn.packed_logprobs = array("d", logprobs).tobytes()
