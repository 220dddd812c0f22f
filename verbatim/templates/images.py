"""From a render that has placeholders to ids that have room for each image's features."""

from typing import Any

from envs.base import Message, image_sources
from episode import ImageSpan, Turn
from verbatim.pictures import as_picture
from verbatim.templates.text_codec import TextCodec
from verbatim.user_error import UserError
from verbatim.vision import ImageProcessor


class PromptWithImages(list[int]):
    """A prompt's ids, which also say where its images are."""

    images: list[ImageSpan]

    @classmethod
    def of(cls, ids: list[int], images: list[ImageSpan]) -> "PromptWithImages":
        prompt = cls(ids)
        prompt.images = images
        return prompt


def encode_with_images(
    codec: TextCodec, processor: ImageProcessor, text: str, messages: list[Message], continues: bool
) -> PromptWithImages:
    """The ids of `text`, with room for the images of `messages`.

    The text is guarded, so the template wrote each placeholder in it.
    """
    pictures = [as_picture(source) for source in image_sources(messages)]
    expanded, *after_each = text.split(processor.placeholder)
    if len(after_each) != len(pictures):
        raise UserError(
            f"the chat template wrote {processor.placeholder} {len(after_each)} times for {len(pictures)} images. "
            "Put images in a user's or a tool's message, and use a template that was made for this model."
        )
    expansions = [processor.expansion(picture) for picture in pictures]
    for expansion, following in zip(expansions, after_each, strict=True):
        expanded += expansion.text + following
    ids = codec.encode(expanded, continues)

    places = [place for place, id in enumerate(ids) if id == processor.feature_id]
    if len(places) != sum(expansion.features for expansion in expansions):
        raise UserError(f"the tokenizer and the processor disagree on {processor.feature_token}, the image token.")
    spans = []
    for picture, expansion in zip(pictures, expansions, strict=True):
        spans.append(ImageSpan(picture, places[0], places[expansion.features - 1] + 1))
        places = places[expansion.features :]
    return PromptWithImages.of(ids, spans)


def with_images_of(prompt: list[int], turn: Turn, added: Any) -> PromptWithImages:
    """`prompt` with the images of the turn that starts it, and of `added`, which ends it. None is expanded again."""
    offset = len(prompt) - len(added)
    new = [ImageSpan(span.picture, span.start + offset, span.end + offset) for span in getattr(added, "images", ())]
    return PromptWithImages.of(prompt, [*(turn.images or ()), *new])
