"""The report's token view: the ids that each turn adds, and the text of each."""

import os
from functools import cache
from itertools import groupby
from typing import Any

from episode import Episode
from verbatim.model_files import fetch, load_tokenizer
from verbatim.user_error import UserError

_BROKEN = "\ufffd"  # A tokenizer decodes part of a character to this.
_MAX_JOINED = 32  # Qwen's tokens can end inside one character after another, so there may be more than four.
_MIN_REPEATS = 16  # A picture is hundreds of one token.

# A token as the page gets it: its id, or its text where that depends on its neighbours, or [id, how many in a row].
Piece = int | str | list[int]


def token_spans(episode: Episode) -> list[dict[str, Any]]:
    """For each turn, the prompt ids that the turn before does not account for, and then the sampled ids."""
    spans = []
    seen: list[int] = []
    for turn in episode.turns:
        kept = len(os.path.commonprefix([seen, turn.prompt_ids]))
        spans.append(
            {
                "kept": kept,
                "dropped": len(seen) - kept,
                "prompt": turn.prompt_ids[kept:],
                "ids": turn.sampled_ids,
                "logprobs": [round(logprob, 3) for logprob in turn.logprobs],
                "reward": turn.reward,
                "finish": turn.finish_reason,
                "rewritten": turn.rewritten,
                "role": turn.role,
                "trained": turn.trained,
                "given": turn.given,
            }
        )
        seen = turn.prompt_ids + turn.sampled_ids
    return spans


class TokenTexts:
    def __init__(self, model: str, commit: str | None) -> None:
        try:
            self._tokenizer = load_tokenizer(fetch(model, weights=False, commit=commit))
        except UserError as error:
            raise UserError(f"the token view needs the run's tokenizer; name it with --tokenizer. {error}") from None
        # SentencePiece drops the space before a first token, so each token is decoded after another.
        self._lead_ids = self._tokenizer.encode("a", add_special_tokens=False)
        self._lead_text = self._tokenizer.decode(self._lead_ids)
        self.decode = cache(self._decode)

    def _decode(self, *ids: int) -> str:
        return self._tokenizer.decode([*self._lead_ids, *ids]).removeprefix(self._lead_text)

    def add_pieces(self, spans: list[dict[str, Any]]) -> None:
        """Give each of an episode's spans its `prompt_pieces` and `reply_pieces`."""
        seen: list[int] = []
        for span in spans:
            kept = span["kept"]
            seen[kept:] = span["prompt"] + span["ids"]
            start = kept
            while start > 0 and self._is_partial(seen[start - 1]):  # A rewrite may begin inside a character.
                start -= 1
            pieces = self._with_whole_characters(seen[start:])[kept - start :]
            prompt_length = len(span["prompt"])
            span["prompt_pieces"] = _with_repeats_counted(pieces[:prompt_length])
            span["reply_pieces"] = pieces[prompt_length:]

    def _is_partial(self, id: int) -> bool:
        return _BROKEN in self.decode(id)

    def _with_whole_characters(self, ids: list[int]) -> list[int | str]:
        """One piece for each id. A character that spans tokens goes to the last of them."""
        pieces: list[int | str] = []
        while len(pieces) < len(ids):
            place = len(pieces)
            if self._is_partial(ids[place]):
                pieces += self._joined(ids[place : place + _MAX_JOINED])
            else:
                pieces.append(ids[place])
        return pieces

    def _joined(self, ids: list[int]) -> list[int | str]:
        """What each of the first ids adds, until a character is whole. Bytes that never make one stay as they are."""
        pieces: list[int | str] = []
        written = 0
        for count, id in enumerate(ids, 1):
            if not self._is_partial(id):
                break
            text = self.decode(*ids[:count])
            whole = text.rstrip(_BROKEN)
            pieces.append(whole[written:])
            written = max(written, len(whole))
            if whole == text:
                return pieces
        return [ids[0]]


def _with_repeats_counted(pieces: list[int | str]) -> list[Piece]:
    counted: list[Piece] = []
    for piece, equal in groupby(pieces):
        repeats = list(equal)
        if isinstance(piece, int) and len(repeats) >= _MIN_REPEATS:
            counted.append([piece, len(repeats)])
        else:
            counted += repeats
    return counted


def token_ids(episode: dict[str, Any]) -> set[int]:
    ids: set[int] = set()
    for span in episode["turns"]:
        ids.update(span["prompt"], span["ids"])
    return ids
