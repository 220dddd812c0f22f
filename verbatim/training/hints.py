"""Hints: the teacher scores the student's very ids, in a context that also holds text which the student never saw."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from envs.base import Message
from episode import Episode, ImageSpan, Turn, count_common, to_bytes
from verbatim.messages import joined_text
from verbatim.templates.message_forms import as_text_message


@dataclass
class _Splice:
    """A prompt that starts with `start` gets `hinted_start` in its place. All its later ids stay as they are."""

    start: list[int]
    hinted_start: list[int]
    hinted_images: list[ImageSpan]

    def fits(self, prompt: list[int]) -> bool:
        return prompt[: len(self.start)] == self.start

    def applied(self, turn: Turn, prompt: list[int]) -> Turn:
        shift = len(self.hinted_start) - len(self.start)
        later_images = [span for span in turn.images or () if span.start >= len(self.start)]
        moved = [ImageSpan(picture, start + shift, end + shift) for picture, start, end in later_images]
        ids = Turn.of(self.hinted_start + prompt[len(self.start) :], turn.sampled_ids).ids
        return replace(turn, ids=ids, images=self.hinted_images + moved, stamp=None)  # No engine ran this prompt.


def with_hint(episode: Episode, template: Any, max_context_tokens: int) -> Episode | None:
    """The episode as its teacher sees it, or None if it has no hint, or one that leaves no room for some turn."""
    if not episode.hint.strip():
        return None
    hinted = replace(episode, turns=[])
    splice = None
    for turn, context in zip(episode.turns, episode.turn_contexts(), strict=True):
        prompt = turn.prompt_ids
        if splice is None or turn.rewritten or not splice.fits(prompt):
            messages, tools = episode.conversation(context)
            splices = _splices(messages[:-1], tools, episode.hint, template)
            splice = next((one for one in splices if one.fits(prompt)), None)
        if splice is None:
            return None  # An agent's own variables for the template have changed the start of its prompt.
        hinted.add_turn(splice.applied(turn, prompt))
        if hinted.turns[-1].ids.length > max_context_tokens:
            return None
    return hinted


def _splices(messages: list[Message], tools: list[dict[str, Any]], hint: str, template: Any) -> Iterator[_Splice]:
    """For each way in which the prompt may have been made, how the hint changes it."""
    if template.raw_prompts and all(isinstance(message["content"], str) for message in messages):
        yield _difference(lambda shown: template.raw_prompt(joined_text(shown)), messages, template.guard(hint))
    if template.source:
        yield _difference(lambda shown: template.encode(template.render(shown, tools), shown), messages, hint)


def _difference(make_prompt: Callable[[list[Message]], list[int]], messages: list[Message], hint: str) -> _Splice:
    plain = make_prompt(messages)
    hinted = make_prompt(_with_system_text(messages, hint))
    same_at_end = count_common(to_bytes(reversed(plain)), to_bytes(reversed(hinted)))
    hinted_start = hinted[: len(hinted) - same_at_end]
    images = [span for span in getattr(hinted, "images", ()) if span.start < len(hinted_start)]
    return _Splice(plain[: len(plain) - same_at_end], hinted_start, images)


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    first = as_text_message(messages[0])
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    addition: Any = f"\n\n{text}"
    if isinstance(first["content"], list):
        addition = [{"type": "text", "text": addition}]
    return [first | {"content": first["content"] + addition}, *messages[1:]]
