"""The update on groups that share an image: on the tree, against plain rows that each encode their image.

python scripts/benchmark_images.py
"""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from benchmark_update import alternate, ids, update

from chat_template import ChatTemplate
from envs.count import Count
from episode import Episode, Turn
from verbatim.hardware import compute_dtype, keep_freed_memory
from verbatim.model_files import fetch, quiet_libraries
from verbatim.ranks import Ranks
from verbatim.run import shared_flags
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import MicroBatch
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import run_script
from verbatim.vision import ImageInputs

_GROUP_SIZE = 8
_REPLY_TOKENS = 32


def _group(template: ChatTemplate, task: dict[str, Any]) -> list[Episode]:
    prompt: Any = template.prompt(Count().reset(task))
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


def main(argv: list[str] | None = None) -> None:
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    parser.add_argument("--repeats", type=shared_flags.COUNT, default=2, help="How many updates to time on each side.")
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False})
    args = parser.parse_args(argv)
    quiet_libraries()
    keep_freed_memory()
    folder = fetch(args.model)
    template = ChatTemplate.from_flags(args, folder)
    policy = Policy(ModelConfig(folder, compute_dtype(args.dtype), processor_kwargs=args.processor_kwargs), Ranks())
    policy.prepare_for_images()
    on_tree = policy._images
    tasks = itertools.cycle(Count.tasks("train"))  # Each update has a new image, so no cache serves it.

    def step(as_tree: bool) -> int:
        policy._images = on_tree if as_tree else _PlainRows(template, policy)
        return update(policy, _group(template, next(tasks)), as_tree)

    (seconds, tokens), (row_seconds, row_tokens) = alternate([lambda: step(True), lambda: step(False)], args.repeats)
    print(f"the tree: {seconds:.3g} s for {tokens:,} tokens; plain rows: {row_seconds:.3g} s for {row_tokens:,}")
    print(f"the tree is {row_seconds / seconds:.2f} times as fast")


if __name__ == "__main__":
    run_script(main)
