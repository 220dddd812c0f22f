"""Rows of supervised data to episodes whose turns hold the assistant's tokens."""

import argparse
import bisect
import copy
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from envs.base import Row
from envs.columns import _checking_images
from envs.data import Rows
from envs.mixing import as_list, mixed_positions, set_names
from envs.split import DataRecord
from envs.tasks import batch_positions, content_hash, sample_positions
from episode import Episode, Turn
from verbatim.step_files import files_by_step
from verbatim.templates import examples
from verbatim.templates.examples import Example, is_logged_episode, read_examples, task_hash
from verbatim.templates.renderer import Renderer
from verbatim.templates.reply_text import joined_message
from verbatim.templates.targets import has_reasoning, raw_turns_at, turns_at, turns_thinking_off
from verbatim.user_error import UserError

TRIAL_ROWS = 1000  # how many to try, at most, for one that fits

# Programs import these from this module.
REPLY_COLUMNS = examples.REPLY_COLUMNS
messages_of = examples.messages_of
tools_of = examples.tools_of


class Conversations:
    """The rows of a file, or the logged episodes in a folder. Each is checked now, and rendered when used.

    `record` is told what the source holds, and gets the notes to print.
    """

    def __init__(
        self,
        source: str,
        split: str,
        args: argparse.Namespace,
        template: Renderer,
        limit: int,
        record: DataRecord | None = None,
    ) -> None:
        self.source = source
        self.template = template
        self.limit = limit
        self.last_only = args.train_on == "last"
        self._split = split
        self._min_reward = args.min_reward if split == "train" else None
        self._skips_bad_rows = getattr(args, "skip_bad_rows", False)

        files = _episode_files(Path(source)) or [source]
        self.parts = [Rows(file, split) for file in files]
        # Rows are numbered through all the files. These are the numbers at which each file starts.
        self.starts = [0, *accumulate(len(rows) for rows in self.parts)]
        self.indices, self.hashes = self._check_rows(record or DataRecord())

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, seed: int, step: int, size: int) -> list[Episode]:
        return self._episodes(batch_positions(len(self), seed, step, size))

    def sample(self, size: int) -> list[Episode]:
        episodes = self._episodes(sample_positions(len(self), size))
        if not episodes:
            raise self._too_long()
        return episodes

    def check_one_fits(self) -> None:
        if len(self) == 0:
            raise UserError(f"{self.source} has no rows left on one side of the held-out split. Pass a new --out.")
        if not any(self._episodes([position]) for position in sample_positions(len(self), TRIAL_ROWS)):
            raise self._too_long()

    def _only(self, chosen: np.ndarray) -> "Conversations":
        part = copy.copy(self)
        part.indices = self.indices[chosen]
        part.hashes = self.hashes[chosen]
        return part

    def _check_rows(self, record: DataRecord) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the rows to use, and the hash of each one's task."""
        indices = []
        task_hashes = []
        row_hashes = []
        problems = []
        reasoning_lost = 0
        for start, rows in zip(self.starts, self.parts, strict=False):
            for index, row in enumerate(rows):
                row_hashes.append(content_hash(row))
                try:
                    if not _is_wanted(row, self._min_reward):
                        continue
                    with _checking_images(self.template.image_processor) as image_digests:
                        row_examples = self._examples(row)
                    task_hashes.append(task_hash(row, list(image_digests)))
                except (ValueError, UserError) as error:
                    problems.append(f"{rows.where(index)}: {str(error).rstrip('.')}.")
                    if not self._skips_bad_rows:
                        raise UserError(f"{problems[0]} To leave such rows out, pass --skip-bad-rows.") from None
                    continue
                indices.append(start + index)
                if any(map(self._loses_reasoning, row_examples)):
                    reasoning_lost += 1

        if problems and not indices:
            raise UserError(f"no row of {self.source} is usable. {problems[0]}")
        if not indices:
            raise UserError(f"{self.source} has no finished episode with a reward of at least --min-reward.")
        if problems:
            count = f"{len(problems):,} of {len(row_hashes):,}"
            record.notes.append(f"skipped {count} rows as unusable. The first is {problems[0]}")
        if reasoning_lost:
            record.notes.append(
                f"{self.template.name} has thinking turned off, so the reasoning in {reasoning_lost:,} rows of "
                f"{self.source} is not trained. Turn it on with --chat-template-kwargs, or pass another template."
            )
        flag = "--data" if self._split == "train" else "--eval-data"
        record.note_rows(flag, self.source, np.array(row_hashes, np.uint64))
        return np.array(indices), np.array(task_hashes, np.uint64)

    def _examples(self, row: Row) -> list[Example]:
        """The row as it will be trained. It raises if the template cannot show it."""
        row_examples = read_examples(row)
        if self.last_only:
            row_examples = [replace(row_examples[-1], places=row_examples[-1].places[-1:])]
        return [self._checked(example) for example in row_examples]

    def _checked(self, example: Example) -> Example:
        for place in reversed(example.prefills):
            example = self._with_prefill_joined(example, place)

        template = self.template
        if self._is_raw(example):
            if example.tools or any("tool_calls" in message for message in example.messages):
                raise ValueError("it has tools, which --raw-prompts cannot show. Give its prompt as a list of messages")
            return example
        if example.text_prompt and template.is_rendered(example.text_prompt):
            raise ValueError(
                "its prompt ends in the chat template's own generation prompt, and would be wrapped a second time. "
                "Pass --raw-prompts to use it as it is"
            )
        roles = {message["role"] for message in example.messages}
        if not template.source or not roles <= {"system", "developer", "user", "assistant", "tool"}:
            template.render(example.messages, example.tools)  # Only such rows are likely to be refused there.
        return example

    def _with_prefill_joined(self, example: Example, place: int) -> Example:
        messages = list(example.messages)
        if place + 1 < len(messages):
            messages[place : place + 2] = [joined_message(messages[place], messages[place + 1], self.template.probe)]
        places = [trained - 1 if trained > place else trained for trained in example.places]
        return replace(example, messages=messages, places=places)

    def _is_raw(self, example: Example) -> bool:
        return self.template.raw_prompts and example.text_prompt is not None

    def _loses_reasoning(self, example: Example) -> bool:
        if self._is_raw(example) or not turns_thinking_off(self.template):
            return False
        return any(has_reasoning(self.template, example.messages[place]) for place in example.places)

    def _too_long(self) -> UserError:
        return UserError(
            f"the conversations of {self.source} are over {self.limit} tokens. Raise --max-context-tokens."
        )

    def _episodes(self, positions: list[int]) -> list[Episode]:
        """A conversation that is over the limit is left out, never cut."""
        episodes = []
        for position in positions:
            turns = self._turns(int(self.indices[position]))
            if all(len(turn.prompt_ids) + len(turn.sampled_ids) <= self.limit for turn in turns):
                episodes.append(Episode(position, turns=turns))
        return episodes

    def _turns(self, row_number: int) -> list[Turn]:
        part = bisect.bisect_right(self.starts, row_number) - 1
        rows = self.parts[part]
        index = row_number - self.starts[part]
        turns = []
        try:
            for example in self._examples(rows[index]):
                if self._is_raw(example):
                    turns += raw_turns_at(self.template, example.messages, example.places)
                else:
                    turns += turns_at(self.template, example.messages, example.places, example.tools)
        except UserError as error:
            raise UserError(f"{rows.where(index)}: {error}") from None
        return turns


class MixedConversations:
    """Several sources, by name. A step draws from them in proportion to `weights`, or else to their sizes."""

    def __init__(self, sets: list[Conversations], weights: list[float] | None = None) -> None:
        names = set_names([one.source for one in sets])
        self.sets = dict(zip(names, sets, strict=True))
        self.weights = weights

    def __len__(self) -> int:
        return sum(len(one) for one in self.sets.values())

    def batch(self, seed: int, step: int, size: int) -> list[Episode]:
        sets = list(self.sets.values())
        counts = [len(one) for one in sets]
        episodes = []
        for source, position in mixed_positions(counts, self.weights, seed, step, size):
            episodes += sets[source]._episodes([position])
        return episodes


def _is_wanted(row: Row, min_reward: float | None) -> bool:
    if is_logged_episode(row):
        failed = row["stop_reason"] in ("error", "timeout")
        if failed or not row.get("turns"):
            return False
    if min_reward is None:
        return True
    if not isinstance(row.get("reward"), int | float):
        raise ValueError('--min-reward needs a number in a "reward" column, as logged episodes have')
    return row["reward"] >= min_reward


def _episode_files(folder: Path) -> list[str]:
    """The episode files of training, or else those of an evaluation, as `rollout.py --out` writes them."""
    if (folder / "episodes").is_dir():
        folder = folder / "episodes"
    logged = files_by_step(folder, "step", ".jsonl") or files_by_step(folder, "eval", ".jsonl")
    if logged:
        return [str(file) for file in logged.values()]  # A user's copy beside them would count its episodes twice.
    # No run wrote this folder, so its user has gathered the files.
    files = list(folder.glob("step-*.jsonl")) or list(folder.glob("eval-*.jsonl"))
    return sorted(str(file) for file in files)


def load_conversations(
    args: argparse.Namespace, template: Renderer, limit: int, record: DataRecord | None = None
) -> tuple[Conversations | MixedConversations, Conversations | MixedConversations | None]:
    """The conversations to train on, and those to evaluate on. `record` keeps the held-out split of a resumed run."""
    record = record or DataRecord()
    sources = as_list(args.data)
    train_sets = [Conversations(source, "train", args, template, limit, record) for source in sources]
    eval_sets = []
    if args.eval_every and args.eval_data:
        for source in as_list(args.eval_data):
            eval_sets.append(Conversations(source, "eval", args, template, limit, record))
    elif args.eval_every:
        masks = record.held_out(sources, [one.hashes for one in train_sets])
        eval_sets = [one._only(is_held_out) for one, is_held_out in zip(train_sets, masks, strict=True)]
        train_sets = [one._only(~is_held_out) for one, is_held_out in zip(train_sets, masks, strict=True)]
    for one in train_sets + eval_sets:
        one.check_one_fits()

    data = _combined(train_sets, getattr(args, "data_weights", None))
    return data, _combined(eval_sets) if eval_sets else None


def _combined(sets: list[Conversations], weights: list[float] | None = None) -> Conversations | MixedConversations:
    if len(sets) == 1:
        return sets[0]
    return MixedConversations(sets, weights)
