"""Encoding a render in remembered pieces, against the tokenizer's own encoding of the whole."""

import random
import tracemalloc

import pytest
from scripted import Observes, play_all
from templates_at_hand import NAMES, encode, full_render, load
from tiny import make_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from chat_template import ChatTemplate
from verbatim.templates import text_codec
from verbatim.templates.text_codec import PieceEncoder

MARKERS = ["<a>", "<b>", "[c]", "<a>x", "x<b", ">[", "<<", "ab", "\n\n", " <b>", "_d_", "a", "a b"]
WORDS = [" ", "  ", "\n", "\t", "a", "b", "x", "A", "<A>", "hello", " world", "<", ">", "\u0338", "é", "中", "▁", "1"]
LEGACY_SPACE = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
QWEN_SPLIT = pre_tokenizers.Split(
    Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated"
)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
KINDS = {  # a normalizer and a pre-tokenizer
    "byte level": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "byte level with a space": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "as in Qwen": (normalizers.NFC(), pre_tokenizers.Sequence([QWEN_SPLIT, BYTES])),
    "across words": (None, BYTES),
    "space first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "space always": (normalizers.Sequence([]), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "space by normalizer": (LEGACY_SPACE, None),
    "stripped": (normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]), pre_tokenizers.Whitespace()),
}


def random_text(rng, parts, length):
    return "".join(rng.choices(parts, k=rng.randrange(length)))


def random_tokenizer(kind, rng):
    core = Tokenizer(models.BPE(unk_token="?"))
    core.normalizer, core.pre_tokenizer = KINDS[kind]
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["?"], show_progress=False)
    core.train_from_iterator([random_text(rng, WORDS + MARKERS, 30) for _ in range(20)], trainer)
    for marker in rng.sample(MARKERS, 4):
        flags = {flag: rng.random() < 0.25 for flag in ("lstrip", "rstrip", "normalized", "single_word", "special")}
        if kind == "stripped" and marker.isspace():
            flags["normalized"] = False  # It would become empty, on which the library itself fails.
        core.add_tokens([AddedToken(marker, **flags)])
    return PreTrainedTokenizerFast(tokenizer_object=core, split_special_tokens=rng.random() < 0.1)


def count_characters(monkeypatch):
    sizes = []

    def counting(encode_batch):
        def counted(backend, texts, **options):
            sizes.extend(len(text) for text in texts)
            return encode_batch(backend, texts, **options)

        return counted

    for name in ("encode_batch", "encode_batch_fast"):
        monkeypatch.setattr(Tokenizer, name, counting(getattr(Tokenizer, name)))
    return sizes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_pieces_give_the_ids_of_the_whole_whatever_the_added_tokens(kind):
    for seed in range(40):
        rng = random.Random(seed)
        tokenizer = random_tokenizer(kind, rng)
        encoder = PieceEncoder(tokenizer, "".join(MARKERS))
        parts = WORDS + list(tokenizer.get_added_vocab()) * 4
        for _ in range(30):
            text = random_text(rng, parts, 16)
            assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False), (seed, text)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_prompt_is_the_whole_render_encoded_under_shipped_templates(name):
    template = load(name)
    rng = random.Random(name)
    messages = []
    for _ in range(4):
        messages.append({"role": "user", "content": f"Q{random_text(rng, WORDS, 12)}"})
        assert template.prompt(messages) == encode(template, full_render(template, messages))
        messages.append({"role": "assistant", "content": f"R{random_text(rng, WORDS, 12)}"})


@pytest.mark.parametrize("name", ["chatml", "qwen3_without_thinking"])
def test_retokenizing_sends_each_message_to_the_tokenizer_once(name, monkeypatch):
    template = ChatTemplate(make_tokenizer(), name)
    reply = encode(template, "<think>\nHmm.\n</think>\n\nYes.<|im_end|>")
    observations = [f"{turn} {'hello world ' * 10}" for turn in range(29)]
    sizes = count_characters(monkeypatch)
    options = dict(retokenize=True, max_turns=30, max_context_tokens=10**5)
    (episode,), _ = play_all(lambda: Observes(*observations), [{}], [reply], template, **options)
    sent = sum(sizes)
    last_render = template.render(episode.messages[:-1])
    assert len(episode.turns) == 30
    assert episode.turns[-1].prompt_ids == encode(template, last_render)
    assert 0 < sent <= len(last_render) - 29 * len("hello world " * 9)  # Nor is a word sent twice.


def test_truncation_that_another_caller_asked_for_does_not_cut_a_prompt():
    tokenizer = make_tokenizer()
    encoder = PieceEncoder(tokenizer, "<|im_start|>")
    text = "<|im_start|>one two three"
    expected = tokenizer.encode(text, add_special_tokens=False)
    tokenizer("hello", truncation=True, max_length=2)
    assert encoder.encode(text) == expected


def test_text_in_use_stays_while_the_cache_stays_within_its_bytes(monkeypatch):
    monkeypatch.setattr(text_codec, "_CACHE_BYTES", 600_000)
    tokenizer = make_tokenizer()
    encoder = PieceEncoder(tokenizer, "<|im_start|>")
    in_flight = [f"<|im_start|>{episode}{'z' * 100}" for episode in range(256)]
    sizes = count_characters(monkeypatch)
    tracemalloc.start()
    for turn in range(30):
        for text in in_flight:
            encoder.encode(text)
        encoder.encode(f"{turn:02}{'z' * 10_000}")  # Together, these are twice what the cache holds.
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 700_000
    assert sum(sizes) == len("".join(in_flight)) + 30 * 10_002


def test_a_huge_text_is_found_to_be_too_long_from_its_start(monkeypatch):
    codec = load("qwen3").codec
    text = "word " * 2000
    assert codec.count_if_far_over(text, len(codec.encode(text))) == 0

    encode = codec.encode
    lengths = []
    monkeypatch.setattr(codec, "encode", lambda text: lengths.append(len(text)) or encode(text))
    assert codec.count_if_far_over("word " * 3_000_000, 4096) > 4096
    assert sum(lengths) < 200_000
