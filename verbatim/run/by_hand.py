"""For `rollout.py --play`: a person types the replies. All else is as in a rollout, and no model is read."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from envs.base import Message
from episode import Episode, Request, Turn
from verbatim.console import say
from verbatim.messages import with_images_as_text

_END = "<|end|>"
_REPLY_PROMPT = "assistant: "
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{{ '\\n' }}{% endfor %}"
    "{{ '" + _REPLY_PROMPT + "' if add_generation_prompt }}"
)


def readable_template(template_class: Any) -> Any:
    """A `ChatTemplate` whose prompts are for people, on a tokenizer that has one token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    class Readable(template_class):
        def render_as_given(self, messages: list[Message], *arguments: Any, **options: Any) -> str:
            return super().render_as_given(with_images_as_text(messages), *arguments, **options)

        def encode(self, text: str, messages: list[Message], continues: bool = False) -> list[int]:
            return self.codec.encode(text, continues)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([_END])
    return Readable(PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE))


class Keyboard:
    """It stands in for the sampler, for one episode. At the end of the input it raises EOFError."""

    def __init__(self, template: Any) -> None:
        self._template = template
        self._last: Turn | None = None

    def slot(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def pause(self) -> None:
        """There is no engine to keep busy."""

    async def sample(self, request: Request, key: Any) -> Turn:
        seen = []
        if self._last:
            say(f"[reward {self._last.reward:g}]")
            seen = self._last.prompt_ids + self._last.sampled_ids
        if os.path.commonprefix([seen, request.prompt_ids]) != seen:
            say("[a new context]")
            seen = []
        shown = self._template.codec.decode(request.prompt_ids[len(seen) :]).replace(_END, "")
        say(shown.removesuffix(_REPLY_PROMPT).strip())

        ids = self._template.codec.encode(self._template.guard(_typed()) + _END)
        self._last = Turn.of(request.prompt_ids, ids, [0.0] * len(ids))
        return self._last


def _typed() -> str:
    text = input(_REPLY_PROMPT)
    while text.endswith("\\"):
        text = text.removesuffix("\\") + "\n" + input()
    return text


def show_outcome(episode: Episode) -> None:
    if episode.error:
        say(episode.error)
    if episode.usable:
        metrics = "".join(f", {name} {value:g}" for name, value in episode.metrics.items())
        say(f"[reward {episode.turns[-1].reward:g}]")
        metrics += "".join(f", {role} earned {reward:g}" for role, reward in episode.role_rewards.items() if role)
        say(f"[{episode.stop_reason}: total reward {episode.reward:g}{metrics}]")
    else:
        say(f"[{episode.stop_reason}: no reward]")
