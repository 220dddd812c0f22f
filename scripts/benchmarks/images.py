"""The update on groups that share an image: on the tree, against plain rows that each encode their image."""

import itertools
from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch

from benchmarks.update_alone import against_rows, ids, load_policy, update
from chat_template import ChatTemplate
from episode import Episode, Turn
from verbatim.hardware import compute_dtype, keep_freed_memory
from verbatim.model_files import fetch
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import MicroBatch
from verbatim.vision import ImageInputs

_GROUP_SIZE = 8
_REPLY_TOKENS = 32


def _group(template: ChatTemplate, messages: list[dict[str, Any]]) -> list[Episode]:
    prompt: Any = template.prompt(messages)
    episodes = []
    for index in range(_GROUP_SIZE):
        reply = [100 + index, *ids(_REPLY_TOKENS - 1)]
        episodes.append(Episode(0, turns=[Turn.of(prompt, reply, [0.0] * len(reply), images=prompt.images)]))
    return episodes


class _PlainRows:
    """In place of the policy's own way with images: each row's pixels go to the model, which runs its tower on all."""

    def __init__(self, template: ChatTemplate, policy: Policy) -> None:
        self._processor = template.image_processor()
        self._policy = policy

    def with_inputs(self, batch: MicroBatch) -> MicroBatch:
        rows = [self._processor.process(picture) for picture, _ in batch.images]
        pixels = torch.cat([row["pixel_values"] for row in rows]).to(self._policy.ranks.device)
        return replace(batch, image_inputs=ImageInputs({"pixel_values": pixels}))


def measure(args: Namespace) -> None:
    from envs.count import Count  # It needs pillow, which is optional.

    keep_freed_memory()
    folder = fetch(args.vision_model)
    template = ChatTemplate.from_flags(args, folder)
    policy = load_policy(folder, compute_dtype(args.dtype), processor_kwargs=args.processor_kwargs)
    policy.prepare_for_images()
    on_tree = policy._images
    tasks = itertools.cycle(Count.tasks("train"))  # Each update has a new image, so no cache serves it.

    def step(as_tree: bool) -> int:
        policy._images = on_tree if as_tree else _PlainRows(template, policy)
        return update(policy, _group(template, Count().reset(next(tasks))), as_tree)

    against_rows("8 replies about one image, update", "plain rows", step, args.repeats)
