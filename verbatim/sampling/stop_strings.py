"""Finding a stop string in sampled ids."""

import bisect
from collections.abc import Sequence
from typing import Any

_SLACK_TOKENS = 8  # A token has at least a byte, but the first ones of a window may decode differently.


def has_just_stopped(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> bool:
    """For a reply that is looked at after each token. Only its end is decoded."""
    window = max(len(stop.encode(errors="replace")) for stop in stop_strings) + _SLACK_TOKENS
    return _has_stop(tokenizer, ids[-window:], stop_strings)


def length_at_stop(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> int | None:
    """How many ids it takes to finish the first stop string, or None if there is none."""
    if not _has_stop(tokenizer, ids, stop_strings):
        return None
    lengths = range(len(ids) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: _has_stop(tokenizer, ids[:length], stop_strings))


def _has_stop(tokenizer: Any, ids: Sequence[int], stop_strings: Sequence[str]) -> bool:
    text = tokenizer.decode(list(ids))
    return any(stop in text for stop in stop_strings)
