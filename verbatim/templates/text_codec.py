"""Text to ids and back, such that a message which spells out a control token cannot become one."""

import hashlib
import re
import secrets
import string
import sys
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import dropwhile, groupby
from typing import Any

from cachetools import LRUCache

# Put inside a control token's text, it passes through any Jinja filter, and `encode` cuts the text there.
CUT = f"{secrets.randbelow(10**24):024d}"

_CHARACTERS_TO_TRY = 8  # for each token of a limit, in the first start of a text that is counted
_CUT_MARGIN = 64  # how many more tokens a start of a text may have than the same characters within the whole


def encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, which tokenizers reject."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode()


def make_guard(tokens: Iterable[str]) -> Callable[[Any], Any]:
    """A function that makes `tokens` plain text, in every string of a nested value."""
    pattern = _first_character_pattern(tokens)

    def guard(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: match[0] + CUT, encodable(value))
        if isinstance(value, dict):
            return {guard(key): guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [guard(item) for item in value]
        return value

    return guard


def _first_character_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for each token's first character. It only looks ahead for the rest, so that tokens may overlap."""
    can_be_cut = sorted(token for token in tokens if len(token) > 1)
    options = []
    for first, group in groupby(can_be_cut, key=lambda token: token[0]):
        rests = "|".join(re.escape(token[1:]) for token in group)
        options.append(f"{re.escape(first)}(?={rests})")
    matches_nothing = "(?!)"
    return re.compile("|".join(options) or matches_nothing)


class TextCodec:
    """Text to ids and back. `markup` holds the template's markers, and text between two of them is encoded once."""

    def __init__(self, tokenizer: Any, markup: str = "") -> None:
        self.tokenizer = tokenizer
        self._pieces = PieceEncoder(tokenizer, markup)
        self._decodes_in_backend = _only_calls_backend(tokenizer, ("decode", "_decode"))
        # SentencePiece puts a space before a text, which is wrong in the middle of one.
        self.adds_space = self.decode(self._pieces.encode("a") * 2) != "aa"
        self._adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """The text's ids, with no BOS: that is the template's job. `continues` says that other ids come first."""
        ids: list[int] = []
        for index, piece in enumerate(text.split(CUT)):
            is_mid_text = continues or index > 0
            if self.adds_space and is_mid_text:
                ids += self._continuation(piece)
            else:
                ids += self._pieces.encode(piece)
        return ids

    def encode_document(self, text: str) -> list[int]:
        """The ids of text that no template has seen, with one BOS if the tokenizer adds one, and no EOS."""
        ids = self.encode(text)
        if not self._adds_bos:
            return ids
        bos = self.tokenizer.bos_token_id
        return [bos, *dropwhile(lambda id: id == bos, ids)]

    def count_if_far_over(self, text: str, limit: int) -> int:
        """The tokens in a mere start of the text, if those are over `limit`, and else 0. This spares a huge text."""
        length = _CHARACTERS_TO_TRY * (limit + _CUT_MARGIN)
        while length < len(text):
            count = len(self.encode(encodable(text[:length]))) - _CUT_MARGIN
            if count > limit:
                return count
            length *= 4
        return 0

    def decode(self, ids: list[int]) -> str:
        """The text of the ids. Those beyond the vocabulary, which a padded embedding lets a model sample, give none."""
        if self._decodes_in_backend:  # transformers' wrapper takes many times as long as decoding a short reply.
            return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _continuation(self, text: str) -> list[int]:
        """Encodes the text after a newline, which takes the added space, and then drops the newline's ids."""
        newline_ids = self._pieces.encode("\n")
        ids = self._pieces.encode(f"\n{text}")
        if ids[: len(newline_ids)] == newline_ids:
            return ids[len(newline_ids) :]
        return self._pieces.encode(text)  # The newline merged with the start of the text.


# ---- Encoding a long render without encoding its earlier turns again. The ids are those of encoding it whole ----
#
# A tokenizer first splits a text at its added tokens, and then encodes each part alone. So a render can be cut just
# before such a token, and each piece's ids remembered. A piece keeps the token that starts it, which shows the
# tokenizer that the text after it is not the start of the whole: SentencePiece would put a space there.

# This holds the ids of 512 episodes of 60,000 tokens.
_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 250  # a key, and its places in the cache's dicts

# A token that starts with a letter or a space can change how a single_word or rstrip token before it is matched.
_SAFE_STARTS = tuple(string.punctuation.replace("_", ""))

# What is put around each marker at start-up, to compare pieces with the whole.
_TRIAL_TEXTS = ("", "word", " two words ", "\n", " \n\n  ", "12.", "\u0301É中")


class PieceEncoder:
    """An encoder that cuts a text at the markers in `markup`, and remembers each piece's ids.

    If no marker is safe to cut at, texts are encoded whole.
    """

    def __init__(self, tokenizer: Any, markup: str) -> None:
        self._tokenizer = tokenizer
        self._cache: LRUCache[bytes, array] = LRUCache(_CACHE_BYTES, lambda ids: sys.getsizeof(ids) + _ENTRY_BYTES)
        self._marker_pattern: re.Pattern[str] | None = None
        self._words: _WordIds | None = None
        markers = _safe_markers(tokenizer, markup)
        if markers:
            self._marker_pattern = re.compile("|".join(re.escape(marker) for marker in markers))
            if not self._agrees_with_whole(markers):
                self._marker_pattern = None
            elif _splits_at_spaces(tokenizer):
                self._words = _WordIds(self._piece)
                if self._by_words(_SPACED_TRIAL).tolist() != self._whole(_SPACED_TRIAL):
                    self._words = None

    def encode(self, text: str) -> list[int]:
        if self._marker_pattern is None:
            return self._whole(text)
        cuts = [match.start() for match in self._marker_pattern.finditer(text)]
        ids = array("I")
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            ids += self._remembered(text[start:end])
        return ids.tolist()

    def _remembered(self, piece: str) -> array:
        key = hashlib.sha256(piece.encode(errors="surrogatepass")).digest()  # The text would outweigh its ids.
        ids = self._cache.get(key)
        if ids is None:
            ids = self._by_words(piece)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._cache[key] = ids
        return ids

    def _by_words(self, text: str) -> array:
        if self._words is None:
            return array("I", self._piece(text))
        first, *others = _SPACE_AFTER_WORD.split(text)
        ids = array("I", self._piece(first))
        ids.frombytes(b"".join(map(self._words.__getitem__, others)))
        return ids

    def _whole(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _piece(self, text: str) -> list[int]:
        """The same ids as `_whole`, but sooner, since it does not work out where each token lies in the text."""
        backend = self._tokenizer.backend_tokenizer
        if backend.truncation or backend.padding or backend.encode_special_tokens:
            return self._whole(text)  # Another caller has left its settings behind, and this resets them.
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _agrees_with_whole(self, markers: list[str]) -> bool:
        """Whether pieces give the ids of the whole. A class, or a setting such as split_special_tokens, may not."""
        if any(len(self._whole(marker)) != 1 for marker in markers):
            return False
        for filler in _TRIAL_TEXTS:
            text = filler.join(["", *markers, *markers, ""])
            if self.encode(text) != self._whole(text):
                return False
        return True


def _safe_markers(tokenizer: Any, markup: str) -> list[str]:
    """The added tokens in `markup` at which the tokenizer always splits, whatever stands around them."""
    if not _only_calls_backend(tokenizer):
        return []  # The rules below are those of the tokenizers library.
    normalizer = tokenizer.backend_tokenizer.normalizer
    changes_text = normalizer is not None and str(normalizer) != "Sequence(normalizers=[])"  # DeepSeek's is empty.
    tokens = list(tokenizer.added_tokens_decoder.values())
    contents = [token.content for token in tokens]

    markers = []
    for token in tokens:
        if token.content not in markup or not token.content.startswith(_SAFE_STARTS):
            continue
        depends_on_neighbours = token.lstrip or token.single_word or (token.normalized and changes_text)
        if not depends_on_neighbours and not _can_overlap(token.content, contents):
            markers.append(token.content)
    return markers


def _only_calls_backend(tokenizer: Any, methods: tuple[str, ...] = ("encode", "_encode_plus")) -> bool:
    """Whether the tokenizer's class leaves all to the tokenizers library. CodeLlama's looks through the text first."""
    from transformers import PreTrainedTokenizerFast

    return all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in methods)


def _can_overlap(marker: str, contents: list[str]) -> bool:
    """Whether another match could take some of the marker's characters, so that the tokenizer does not split there."""
    starts = tuple(marker[:length] for length in range(1, len(marker)))
    ends = tuple(marker[length:] for length in range(1, len(marker)))
    for other in contents:
        if other != marker and (other in marker or marker in other):
            return True
        if other.endswith(starts) or other.startswith(ends):
            return True
    return False


# ---- Encoding a new text from words that were met before. Again, the ids are those of encoding it whole ----
#
# Most tokenizers split a text before each space that follows a word, and then encode each word alone. Looking a word
# up takes a tenth of the time that the library needs for it.

_SPACE_AFTER_WORD = re.compile(r" (?<=[!-~] )")
_AFTER_SPACE = ("word", "Word", "'s", "12", ".", "é", "中", "\u0301", " a", "\nb", "\t")
_SPACED_TRIAL = "".join(f"{chr(before)} {after}" for before in range(ord("!"), ord("~") + 1) for after in _AFTER_SPACE)
_MOST_WORDS = 200_000
_LONGEST_WORD = 64


class _WordIds(dict[str, bytes]):
    """The ids of each word with a space before it."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = array("I", self._encode(f" {word}")).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


def _splits_at_spaces(tokenizer: Any) -> bool:
    """Whether no token can reach across a space that follows a word."""
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    added = tokenizer.added_tokens_decoder.values()
    if pre_tokenizer is None or any(token.rstrip or _SPACE_AFTER_WORD.search(token.content) for token in added):
        return False
    starts = {start for _, (start, _) in pre_tokenizer.pre_tokenize_str(_SPACED_TRIAL)}
    return all(space.start() in starts for space in _SPACE_AFTER_WORD.finditer(_SPACED_TRIAL))
