"""Rows of supervised data to episodes whose turns hold the assistant's tokens. docs/sft.md lists the forms."""

import argparse
import bisect
import copy
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import numpy as np

from envs.base import Message, Row
from envs.tools import tool_schema
from episode import Episode, Turn
from verbatim.data.files import Rows
from verbatim.data.rows import (
    PROMPT_COLUMNS,
    check_prompt,
    conversation_of,
    find,
    is_marked_prefill,
    prompt_identity,
    prompt_of,
    tool_settings,
    with_images,
)
from verbatim.data.split import DataRecord
from verbatim.data.tasks import (
    DataOptions,
    as_list,
    batch_positions,
    check_rows,
    content_hash,
    mixed_positions,
    question_of,
    sample_positions,
    set_names,
)
from verbatim.disk import files_by_step
from verbatim.messages import as_messages, text_of
from verbatim.templates.message_forms import PREFILL_KEY, as_text_message, joined_message
from verbatim.templates.probe_messages import REASONING_FIELDS
from verbatim.templates.renderer import Renderer
from verbatim.templates.targets import check_target_is_whole, has_reasoning, raw_turns_at, turns_at, turns_thinking_off
from verbatim.user_error import UserError

# ---- One row, read as messages and the places of those to train ----

REPLY_COLUMNS = ("completion", "response", "solution", "answer")
_WHOLE_REPLY_COLUMNS = ("completion", "response", "output")  # The others may hold only an answer to check against.


@dataclass
class Example:
    messages: list[Message]
    tools: list[Row]
    places: list[int]  # where the messages to train are
    prefills: list[int] = field(default_factory=list)  # where the messages are that the next one goes on from
    text_prompt: str | None = None  # the prompt, if the row gave it as a string


def is_logged_episode(row: Row) -> bool:
    return "stop_reason" in row and "turns" in row


def read_examples(row: Row) -> list[Example]:
    """The row's examples: one, or one for each conversation of a logged episode. The last turn's comes last."""
    if not is_logged_episode(row) or not row.get("contexts"):
        return [read_example(row)]
    by_start: dict[int, list[Row]] = {}
    for context in row["contexts"]:
        by_start[context["start"]] = [*by_start.pop(context["start"], []), context]

    examples = []
    for start, contexts in by_start.items():
        tools = tools_of(row)
        if contexts[-1].get("tools") is not None:
            tools = [tools[place] for place in contexts[-1]["tools"]]
        logged = with_images({}, row["messages"][start : contexts[-1]["reply"] + 1])
        messages = [as_text_message(message) for message in logged]
        places = [context["reply"] - start for context in contexts]
        examples.append(Example(messages, tools, places, text_prompt=_logged_text_prompt(row, messages[: places[0]])))
    return examples


def read_example(row: Row) -> Example:
    """The row as one example. Raises ValueError or UserError if it cannot be trained as it asks."""
    if find(row, ("label",)) is False:
        raise ValueError('its "label" is false, which marks a reply to avoid. Remove such rows')
    prompt, rest = _prompt_and_rest(row)
    choices = choices_of(row, prompt + rest)
    messages = [as_text_message(message) for message in prompt + rest]
    prefills = [place for place in range(len(messages)) if _is_prefill(messages, place, len(prompt))]

    replies = [place for place in _assistant_places(messages) if place not in prefills]
    # The worked examples in a prompt are not trained, unless they are marked to be.
    by_default = [place for place in replies if place >= len(prompt)]
    if is_logged_episode(row):
        replies = by_default = replies[-len(row["turns"]) :]  # Only these were sampled, whatever a mark says.
    places = [place for place in replies if choices[place] or (choices[place] is None and place in by_default)]
    if not places:
        raise ValueError("it has no assistant message to learn from, or each one is masked")
    _add_reasoning_column(row, messages[places[-1]])

    text_prompt = None
    if prompt and isinstance(find(row, PROMPT_COLUMNS), str):
        text_prompt = find(row, PROMPT_COLUMNS)
    elif is_logged_episode(row) and by_default:
        text_prompt = _logged_text_prompt(row, opening=messages[: by_default[0]])
    return Example(messages, tools_of(row), places, prefills, text_prompt)


def messages_of(row: Row) -> list[Message]:
    prompt, rest = _prompt_and_rest(row)
    return [as_text_message(message) for message in prompt + rest]


def tools_of(row: Row) -> list[Row]:
    tools = find(row, ("tools",)) or find(row, ("functions",)) or []
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = json.loads(tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('"tools" must be a list of JSON schemas')
    return [tool_schema(tool) for tool in tools]


def task_hash(row: Row, image_digests: Sequence[str] = ()) -> int:
    """The hash of the row's task. It keeps a task on one side of the split, and holds out the same rows as RL does.

    Stored runs find their split by it, so it reads "messages" as they are written, whatever their masks say.
    """
    if image_digests and not is_logged_episode(row):
        return content_hash([prompt_identity(row), list(image_digests)])
    if any(row.get(column) for column in PROMPT_COLUMNS) or not _has_standard_messages(row):
        return content_hash(prompt_identity(row))
    messages = [as_text_message(message) for message in row["messages"]]
    places = _assistant_places(messages)
    if is_logged_episode(row) and row.get("contexts"):
        return content_hash(row.get("task_id") or messages[: row["contexts"][0]["reply"]])
    if is_logged_episode(row):
        places = places[-len(row["turns"]) :]
    for place in places:
        # An assistant's greeting, before any user has spoken, does not end the task's text.
        if any(message["role"] == "user" for message in messages[:place]):
            return content_hash(messages[:place])
    return content_hash(messages)


def _logged_text_prompt(row: Row, opening: list[Message]) -> str | None:
    """A logged episode's prompt if it was a string, or None. The log has only messages, so its task must tell."""
    if not opening or not isinstance(opening[-1]["content"], str):
        return None
    task_prompt = prompt_identity(row.get("task") or {})
    if isinstance(task_prompt, str) or (task_prompt is None and len(opening) == 1):
        return opening[-1]["content"]
    return None


def _has_standard_messages(row: Row) -> bool:
    messages = row.get("messages")
    if not isinstance(messages, list):
        return False
    body = ("content", "tool_calls", *REASONING_FIELDS)
    return all("role" in message and any(key in message for key in body) for message in messages)


def _prompt_and_rest(row: Row) -> tuple[list[Message], list[Message]]:
    """The prompt's messages, and those after it. A row that is one whole conversation has an empty prompt."""
    row = _with_content(row)
    reply = find(row, (*REPLY_COLUMNS, "output"))
    has_prompt_and_reply = reply is not None and find(row, PROMPT_COLUMNS) is not None
    if not has_prompt_and_reply or find(row, ("messages",)) is not None:
        conversation = conversation_of(row)
        if conversation is None:
            raise ValueError(
                'needs a list of "messages" or "conversations", a "prompt" and a "completion", '
                f'or an "instruction" and an "output" (found: {", ".join(row)})'
            )
        if reply is None or not _awaits_reply(row, conversation):
            prompt_of(row | {"prompt": conversation})  # It refuses settings that cannot be applied.
            return [], with_images(row, conversation)
        row = row | {"prompt": conversation}

    check_prompt(row, used=[*tool_settings(row), "extra_info"])  # Tools are only shown here, and never run.
    return prompt_of(row), _reply_messages(reply)


def _with_content(row: Row) -> Row:
    """The row with an empty content in each message that has only reasoning. A message with nothing is refused."""
    if not isinstance(row.get("messages"), list):
        return row
    messages = []
    for message in row["messages"]:
        names = {key.lower() for key in message} if isinstance(message, dict) else set()
        if "role" in names and not names & {"content", "tool_calls", "function_call"}:
            message = as_text_message(message)
        messages.append(message)
    return row | {"messages": messages}


def _awaits_reply(row: Row, conversation: list[Message]) -> bool:
    """Whether the conversation is only the prompt, and the reply is in a column of its own."""
    last = conversation[-1]
    if last["role"] == "assistant":
        return is_marked_prefill(last)
    return not _assistant_places(conversation) or find(row, _WHOLE_REPLY_COLUMNS) is not None


def _reply_messages(reply: Any) -> list[Message]:
    if isinstance(reply, dict):
        reply = [reply]
    if isinstance(reply, list):
        return as_messages(_with_content({"messages": reply})["messages"])
    return [{"role": "assistant", "content": str(reply)}]


def _assistant_places(messages: list[Message]) -> list[int]:
    """Where the assistant's messages are, except a first message, which has no prompt to be trained after."""
    return [place for place in range(1, len(messages)) if messages[place]["role"] == "assistant"]


def _is_prefill(messages: list[Message], place: int, prompt_length: int) -> bool:
    message_and_next = messages[place : place + 2]
    if any(message["role"] != "assistant" for message in message_and_next):
        return False
    return place == prompt_length - 1 or is_marked_prefill(messages[place])


def _add_reasoning_column(row: Row, reply: Message) -> None:
    reasoning = find(row, REASONING_FIELDS)
    if not isinstance(reasoning, str) or any(reply.get(name) for name in REASONING_FIELDS):
        return
    is_in_reply = reasoning.strip() in reply["content"] or "</think>" in reply["content"]
    if not is_in_reply:
        reply["reasoning_content"] = reasoning


# ---- Telling a logged episode's replies from the assistant's messages that its env wrote ----


def _with_replies_found(row: Row, template: Renderer) -> Row:
    """The row, with "contexts" that hold the true places of its replies, where the log only implies or guesses them.

    A log with no contexts implies that the last of the assistant's messages were sampled. Earlier releases wrote such
    logs even if the env had added some later, and made the same guess for the turns before a new context.
    """
    if not is_logged_episode(row) or not isinstance(row.get("messages"), list):
        return row
    contexts = row.get("contexts") or []
    first = [context["reply"] for context in contexts if context["start"] == 0]
    if contexts and (len(first) < 2 or len(first) == len(contexts)):
        return row
    turns = row["turns"][: len(first)] if contexts else row["turns"]
    messages = as_messages(row["messages"][: first[-1] + 1] if contexts else row["messages"])
    candidates = _assistant_places(messages)
    guess = candidates[-len(turns) :]
    is_recorded = bool(contexts) and first != guess
    if is_recorded or len(candidates) <= len(turns) + _worked_examples(row):
        return row

    places = _sampled_places(messages, turns, template)
    if places is None:
        raise ValueError(
            "its env wrote some of the assistant's messages, and the log does not say which. "
            "Train a model with the tokenizer that sampled it, or log the episodes again"
        )
    if places == guess:
        return row
    return row | {"contexts": [{"start": 0, "reply": place} for place in places] + contexts[len(first) :]}


def _worked_examples(row: Row) -> int:
    """How many of the assistant's messages are in the task's own prompt, and also open the logged episode."""
    prompt = prompt_identity(row.get("task") or {})
    if not isinstance(prompt, list) or prompt != row["messages"][: len(prompt)]:
        return 0
    return len(_assistant_places(prompt))


def _sampled_places(messages: list[Message], turns: list[Row], template: Renderer) -> list[int] | None:
    """The place of each turn's reply, or None if the ids, as this tokenizer reads them, spell no such message."""
    places = [len(messages)]
    markers = "".join(template.probe.reasoning_frame)  # The prompt may have opened the reasoning.
    for turn in reversed(turns):
        prompt = template.codec.decode(turn.get("prompt_ids", []))
        sampled = template.codec.decode(turn.get("sampled_ids", []))
        fitting = []
        for place in _assistant_places(messages[: places[0]]):
            written = markers + messages[place].get(PREFILL_KEY, "") + sampled
            is_spelled = all(word in written for word in _words(messages[place]))
            follows_prompt = all(word in prompt for word in re.findall(r"\w+", text_of(messages[place - 1])))
            if is_spelled and follows_prompt:
                fitting.append(place)
        if not fitting:
            return None
        places.insert(0, max(fitting, key=lambda place: (len(_words(messages[place])), place)))
    return places[:-1]


def _words(message: Message) -> set[str]:
    """The words of a message's content and reasoning, and the names of the tools that it calls."""
    reasoning = [str(message.get(name) or "") for name in REASONING_FIELDS]
    names = [one["function"]["name"] for one in as_text_message(message).get("tool_calls", [])]
    return set(re.findall(r"\w+", " ".join([text_of(message), *reasoning, *names])))


# ---- The marks with which a row says which messages are trained ----

# OpenAI says weight, Axolotl train or training, XTuner loss, verl loss_mask, slime step_loss_mask, ms-swift loss_scale.
_TRUE_TRAINS = (
    "weight",
    "train",
    "training",
    "trainable",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
    "loss_weight",
)
_TRUE_HIDES = ("mask", "masked")  # torchtune says masked.
_MARKS = (*_TRUE_TRAINS, *_TRUE_HIDES)
# These choose tokens or characters within a message.
_FINER_MARKS = ("train_detail", "train_details", "training_detail", "completion_mask", "assistant_masks")
_MARKS_A_PART = "marks a part of a message, but a message is trained whole or not at all"
_WORDS = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}  # A CSV file holds only text.


def choices_of(row: Row, messages: list[Message]) -> list[bool | None]:
    """For each message, whether it is marked to be trained. None stands for no mark."""
    row_marks = _marks(row)
    choices = []
    for place, message in enumerate(messages):
        marks = _marks(message)
        for name, value in row_marks:
            if isinstance(value, list):
                marks.append((name, _item_for(place, name, value, messages)))
            elif not _is_trained(name, value):
                raise ValueError(f'the "{name}" column leaves the whole row untrained. Remove the row')
        choices.append(_choice(message, marks))
    return choices


def _marks(cells: dict[str, Any]) -> list[tuple[str, Any]]:
    marks = []
    for key, value in cells.items():
        name = key.lower()
        if value is None or value in ("", []):
            continue
        if name in _FINER_MARKS:
            raise ValueError(f'"{key}" {_MARKS_A_PART}')
        if name in _MARKS:
            marks.append((name, value))
    return marks


def _item_for(place: int, name: str, values: list[Any], messages: list[Message]) -> Any:
    if len(values) != len(messages):
        raise ValueError(
            f'the "{name}" column has {len(values)} values for {len(messages)} messages. Give one for each message'
        )
    return values[place]


def _choice(message: Message, marks: list[tuple[str, Any]]) -> bool | None:
    content = message.get("content")
    for part in content if isinstance(content, list) else []:
        if isinstance(part, dict) and not all(_is_trained(*mark) for mark in _marks(part)):
            raise ValueError(f'"{_marks(part)[0][0]}" {_MARKS_A_PART}')
    if not marks:
        return None

    names = " and ".join(f'"{name}"' for name, _ in marks)
    choices = {_is_trained(name, value) for name, value in marks}
    if len(choices) > 1:
        raise ValueError(f"{names} disagree on whether a message is trained. Keep one of them")
    is_trained = choices.pop()
    if is_trained and message["role"] != "assistant":
        raise ValueError(f"{names} asks to train a {message['role']} message, but only the assistant's can be")
    return is_trained


def _is_trained(name: str, value: Any) -> bool:
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), value)
    if value not in (0, 1):
        raise ValueError(f'"{name}" is {value!r:.40}, but a message is trained in full or not at all. Use 0 or 1')
    if name == "mask" and not isinstance(value, bool):
        raise ValueError('a "mask" of 1 trains a message in some data, and hides it in other data. Name it "weight"')
    if name in _TRUE_HIDES:
        return not value
    return bool(value)


# ---- A source of rows, checked at start-up and rendered when it is used ----

TRIAL_ROWS = 1000  # how many to try, at most, for one that fits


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
        self._min_reward = args.min_reward if split == "train" else None

        files = _episode_files(Path(source)) or [source]
        self.parts = [Rows(file, split) for file in files]
        # Rows are numbered through all the files. These are the numbers at which each file starts.
        self.starts = [0, *accumulate(len(rows) for rows in self.parts)]
        record = record or DataRecord()
        template_settings = [str(template.model_folder), template.source, template.kwargs, template.tool_format]
        options = DataOptions(
            skip_bad_rows=args.skip_bad_rows,
            check_takes_images=template.image_processor,
            record=record,
            check_settings=[template_settings, template.raw_prompts, self.last_only, self._min_reward],
        )
        tally: Counter[str] = Counter()
        if record.split_by == "question":
            options.question_of = _question_of
        self.hashes = check_rows(source, self.parts, options, partial(self._hash_task, tally), tally)
        self.indices = self.hashes.usable
        if len(self) == 0:
            raise UserError(f"{source} has no finished episode with a reward of at least --min-reward.")
        if tally["lose_reasoning"]:
            record.notes.append(
                f"{template.name} has thinking turned off, so the reasoning in {tally['lose_reasoning']:,} rows "
                f"of {source} is not trained. Turn it on with --chat-template-kwargs, or pass another template."
            )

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
        return part

    def _hash_task(self, tally: Counter[str], rows: Rows, row: Row, image_digests: Collection[str]) -> int | None:
        if not _is_wanted(row, self._min_reward):
            return None
        if any(map(self._loses_reasoning, self._examples(row))):
            tally["lose_reasoning"] += 1
        return task_hash(row, list(image_digests))

    def _examples(self, row: Row) -> list[Example]:
        """The row as it will be trained. It raises if the template cannot show it."""
        row_examples = read_examples(_with_wanted_turns(_with_replies_found(row, self.template), self._min_reward))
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
        for place in example.places:
            check_target_is_whole(template, example.messages[place], example.tools)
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
        """An episode for each position. A conversation that is over the limit is left out, never cut."""
        episodes = []
        for position in positions:
            turns = self._turns(int(self.indices[position]))
            if turns and all(turn.ids.length <= self.limit for turn in turns):
                episodes.append(Episode(position, turns=turns))
        return episodes

    def _turns(self, row_number: int) -> list[Turn]:
        """The row's turns, or none if it is so far over the limit that it is not worth encoding."""
        part = bisect.bisect_right(self.starts, row_number) - 1
        rows = self.parts[part]
        index = row_number - self.starts[part]
        turns = []
        try:
            for example in self._examples(rows[index]):
                shown = [
                    message for message in example.messages[: example.places[-1]] if message["role"] != "assistant"
                ]
                if self.template.codec.count_if_far_over("".join(map(text_of, shown)), self.limit):
                    return []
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


def _question_of(row: Row) -> list[str] | None:
    """What the user says before the first trained reply, which is how RL would know the same task."""
    if is_logged_episode(row) and (question := question_of(row.get("task") or {})):
        return question  # The env may have added an instruction to it.
    example = read_examples(row)[0]
    return question_of({"prompt": example.messages[: example.places[0]]})


def _is_wanted(row: Row, min_reward: float | None) -> bool:
    if is_logged_episode(row):
        failed = row["stop_reason"] in ("error", "timeout")
        if failed or not row.get("turns"):
            return False
        if _has_roles(row):
            return any(_wanted_turns(row, min_reward))
    if min_reward is None:
        return True
    if not isinstance(row.get("reward"), int | float):
        raise ValueError('--min-reward needs a number in a "reward" column, as logged episodes have')
    return row["reward"] >= min_reward


def _has_roles(row: Row) -> bool:
    turns = row["turns"] if is_logged_episode(row) and row.get("role_rewards") else []
    return any(turn.get("role") or turn.get("trained") is False for turn in turns)


def _wanted_turns(row: Row, min_reward: float | None) -> list[bool]:
    """For each turn of a logged episode with roles, whether it was trained and its role earned enough."""
    least = -math.inf if min_reward is None else min_reward
    return [turn["trained"] and row["role_rewards"][turn.get("role", "")] >= least for turn in row["turns"]]


def _with_wanted_turns(row: Row, min_reward: float | None) -> Row:
    if not _has_roles(row):
        return row
    last_places = _assistant_places(row["messages"])[-len(row["turns"]) :]
    contexts = row.get("contexts") or [{"start": 0, "reply": place} for place in last_places]
    return row | {"contexts": list(compress(contexts, _wanted_turns(row, min_reward)))}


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
) -> tuple[Conversations | MixedConversations, dict[str, list[Episode]]]:
    """The conversations to train on, and by the name of each set those to evaluate on. `record` keeps the split."""
    record = record or DataRecord()
    holds_out = bool(args.eval_every) and not args.eval_data
    train = [Conversations(source, "train", args, template, limit, record) for source in as_list(args.data)]
    sources = as_list(args.eval_data) if args.eval_every else []
    given = [Conversations(source, "eval", args, template, limit, record) for source in sources]
    trainable, evaluated = record.split([one.hashes for one in train], [one.hashes for one in given], holds_out)
    train_sets = [one._only(mask) for one, mask in zip(train, trainable, strict=True)]
    # A source that joined the run late may have only prompts that were trained on before.
    eval_sets = [
        one._only(mask) for one, mask in zip(train if holds_out else given, evaluated, strict=True) if mask.any()
    ]
    for one in train_sets + eval_sets:
        one.check_one_fits()

    names = set_names([one.source for one in eval_sets]) if eval_sets else []
    evaluated_sets = {name: one.sample(args.eval_tasks) for name, one in zip(names, eval_sets, strict=True)}
    return _combined(train_sets, args.data_weights), evaluated_sets


def _combined(sets: list[Conversations], weights: list[float] | None = None) -> Conversations | MixedConversations:
    if len(sets) == 1:
        return sets[0]
    return MixedConversations(sets, weights)
