"""Rows of supervised data to episodes whose turns hold the assistant's tokens. docs/sft.md lists the forms."""

import argparse
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from envs.base import Message, Row
from envs.tools import tool_schema
from episode import Episode, Turn
from verbatim.data.files import Rows
from verbatim.data.rows import (
    CONVERSATION_COLUMNS,
    OUTPUT_COLUMNS,
    PREFILL_COLUMNS,
    PROMPT_COLUMNS,
    PROMPT_FORMS,
    Reading,
    check_message,
    check_reading,
    chosen_cell,
    chosen_column,
    find,
    is_marked_prefill,
    plain_name,
    prompt_identity,
    read_row,
    with_images,
)
from verbatim.data.split import DataRecord
from verbatim.data.tasks import (
    CheckedSource,
    DataOptions,
    Source,
    TaskSet,
    Usable,
    as_list,
    check_source,
    content_hash,
    question_of,
    sample_positions,
    set_names,
    split_sources,
)
from verbatim.disk import files_by_step
from verbatim.messages import as_messages, text_of
from verbatim.templates.message_forms import PREFILL_KEY, as_text_message, joined_message
from verbatim.templates.probe_messages import REASONING_FIELDS
from verbatim.templates.renderer import Renderer
from verbatim.templates.targets import check_target_is_whole, has_reasoning, raw_turns_at, turns_at, turns_thinking_off
from verbatim.user_error import UserError

# ---- One row, read as messages and the places of those to train ----

_REPLY_COLUMNS = ("completion", "response", "solution", "answer", "output")
_BAD_LABELS = ("false", "no", "0", "0.0", "-1", "-1.0")  # KTO's data marks a reply to avoid with one of these.


@dataclass
class Example:
    messages: list[Message]
    tools: list[Row]
    places: list[int]  # where the messages to train are
    prefills: list[int] = field(default_factory=list)  # where the messages are that the next one goes on from
    text_prompt: str | None = None  # the prompt, if the row gave it as a string


def _read_example(row: Row) -> Example:
    """The row as one example. Raises ValueError or UserError if it cannot be trained as it asks."""
    # Beside a whole conversation, a "prompt" column with no reply of its own only repeats the first message.
    preferred = ("messages",) if chosen_column(row, _REPLY_COLUMNS) else CONVERSATION_COLUMNS
    forms = list(dict.fromkeys([*preferred, *PROMPT_FORMS]))
    reading = read_row(row, forms=forms)
    check_reading(row, reading)
    prompt = reading.prompt
    is_whole = _is_whole_conversation(row, reading)
    reply = reading.reply if is_whole else _reply_of(row, reading)
    for message in reply:
        check_message(message)

    choices = _choices_of(row, prompt + reply)
    messages = [as_text_message(message) for message in prompt + reply]
    prefills = [place for place in range(len(messages)) if _is_prefill(messages, place, 0 if is_whole else len(prompt))]
    # The worked examples in a prompt are not trained, unless they are marked to be. Alpaca's history is.
    first_trained = 0 if is_whole or reading.column == "instruction" else len(prompt)
    replies = [place for place in _assistant_places(messages) if place not in prefills]
    places = [place for place in replies if choices[place] or (choices[place] is None and place >= first_trained)]
    if not places:
        raise ValueError("it has no assistant message to learn from, or each one is masked")
    _add_reasoning_column(row, messages[places[-1]])
    for place in places:
        if not any(str(messages[place].get(key, "")).strip() for key in ("content", "tool_calls", *REASONING_FIELDS)):
            raise ValueError("a reply that would be trained is empty")
    return Example(messages, _tools_of(row), places, prefills, reading.text)


def _is_whole_conversation(row: Row, reading: Reading) -> bool:
    """Whether the row's messages hold its replies. If not, they are only a prompt, and a column holds the reply."""
    if reading.column not in CONVERSATION_COLUMNS:
        return False
    if reading.reply and find(row, PREFILL_COLUMNS):
        raise ValueError('it has a prefill column beside a finished conversation. Put the reply in a "completion"')
    if reading.reply or not chosen_column(row, _REPLY_COLUMNS):
        return True
    # A conversation may end in a tool's result, and an "answer" beside it is then only one to check against.
    return reading.prompt[-1]["role"] == "tool" and not chosen_column(row, OUTPUT_COLUMNS)


def _reply_of(row: Row, reading: Reading) -> list[Message]:
    preferred = OUTPUT_COLUMNS if reading.column == "instruction" else ()
    reply = chosen_cell(row, list(dict.fromkeys([*preferred, *_REPLY_COLUMNS])), "completion")
    if isinstance(reply, dict | list):
        return as_messages(reply if isinstance(reply, list) else [reply])
    return [{"role": "assistant", "content": str(reply)}]


def _tools_of(row: Row) -> list[Row]:
    tools = find(row, ["tools"]) or find(row, ["functions"]) or []
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = json.loads(tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('"tools" must be a list of JSON schemas')
    return [tool_schema(tool) for tool in tools]


def _assistant_places(messages: list[Message]) -> list[int]:
    """Where the assistant's messages are, except a first message, which has no prompt to be trained after."""
    return [place for place in range(1, len(messages)) if messages[place]["role"] == "assistant"]


def _is_prefill(messages: list[Message], place: int, prompt_length: int) -> bool:
    if any(message["role"] != "assistant" for message in messages[place : place + 2]):
        return False
    return place == prompt_length - 1 or is_marked_prefill(messages[place])


def _add_reasoning_column(row: Row, reply: Message) -> None:
    reasoning = find(row, REASONING_FIELDS)
    if not isinstance(reasoning, str) or any(reply.get(name) for name in REASONING_FIELDS):
        return
    is_in_reply = reasoning.strip() in reply["content"] or "</think>" in reply["content"]
    if not is_in_reply:
        reply["reasoning_content"] = reasoning


def _task_hash(row: Row, image_digests: Sequence[str]) -> int:
    """The hash of the row's task. It keeps a task on one side of the split, and holds out the same rows as RL does.

    Stored runs find their split by it, so it reads "messages" as they are written, whatever their masks say.
    """
    if image_digests and not _is_logged(row):
        return content_hash([prompt_identity(row), image_digests])
    is_standard = isinstance(row.get("messages"), list) and all(map(_is_standard_message, row["messages"]))
    if any(row.get(column) for column in PROMPT_COLUMNS) or not is_standard:
        return content_hash(prompt_identity(row))
    messages = [as_text_message(message) for message in row["messages"]]
    places = _assistant_places(messages)
    if _is_logged(row) and row.get("contexts"):
        return content_hash(row.get("task_id") or messages[: row["contexts"][0]["reply"]])
    if _is_logged(row):
        places = places[-len(row["turns"]) :]
    for place in places:
        # An assistant's greeting, before any user has spoken, does not end the task's text.
        if any(message["role"] == "user" for message in messages[:place]):
            return content_hash(messages[:place])
    return content_hash(messages)


def _is_standard_message(message: Message) -> bool:
    return "role" in message and any(key in message for key in ("content", "tool_calls", *REASONING_FIELDS))


# ---- A logged episode, of which only what was sampled is trained ----


def _is_logged(row: Row) -> bool:
    return row.keys() >= {"stop_reason", "turns", "messages"}


def _wanted_turns(row: Row, min_reward: float | None) -> list[bool]:
    """For each turn of a logged episode, whether it was trained, and its role or its episode earned enough."""
    if row["stop_reason"] in ("error", "timeout"):
        return []
    turns = row["turns"] or []
    has_roles = row.get("role_rewards") and any(turn.get("role") or turn.get("trained") is False for turn in turns)
    if not has_roles:
        return [_earned_enough(row, min_reward)] * len(turns)
    least = -math.inf if min_reward is None else min_reward
    return [turn["trained"] and row["role_rewards"][turn.get("role", "")] >= least for turn in turns]


def _earned_enough(row: Row, min_reward: float | None) -> bool:
    if min_reward is not None and not isinstance(row.get("reward"), int | float):
        raise ValueError('--min-reward needs a number in a "reward" column, as logged episodes have')
    return min_reward is None or row["reward"] >= min_reward


def _logged_examples(row: Row, wanted: list[bool], template: Renderer) -> list[Example]:
    """An example for each conversation of a logged episode. That of the last turn comes last."""
    choices = _choices_of(row, row["messages"])
    logged = [as_text_message(message) for message in with_images({}, row["messages"])]
    by_start: dict[int, list[Row]] = {}
    for context, is_wanted in zip(_contexts_of(row, logged, template), wanted, strict=False):
        if is_wanted and choices[context["reply"]] is not False:
            by_start[context["start"]] = [*by_start.pop(context["start"], []), context]

    examples = []
    task_prompt = prompt_identity(row.get("task") or {})
    for start, contexts in by_start.items():
        tools = _tools_of(row)
        if contexts[-1].get("tools") is not None:
            tools = [tools[place] for place in contexts[-1]["tools"]]
        messages = logged[start : contexts[-1]["reply"] + 1]
        places = [context["reply"] - start for context in contexts]
        # The log has only messages, so its task must tell whether the prompt was a string.
        was_text = isinstance(task_prompt, str) or (task_prompt is None and places[0] == 1)
        text = messages[places[0] - 1]["content"]
        text_prompt = text if was_text and isinstance(text, str) else None
        examples.append(Example(messages, tools, places, text_prompt=text_prompt))
    return examples


def _contexts_of(row: Row, messages: list[Message], template: Renderer) -> list[Row]:
    """Where each turn's conversation starts, and where its reply is.

    A log need not say that for the first conversation, unless its env wrote some of the assistant's messages. One that
    leaves it open all the same, or that only names the last of them, is settled by the sampled ids.
    """
    contexts = row.get("contexts") or []
    first = [context["reply"] for context in takewhile(lambda context: context["start"] == 0, contexts)]
    turns = row["turns"][: len(first)] if contexts else row["turns"]
    candidates = _assistant_places(messages[: first[-1] + 1] if first else messages)
    places = candidates[-len(turns) :]
    is_stated = len(first) < 2 or len(first) == len(contexts) or first != places
    if contexts and is_stated:
        return contexts

    task_prompt = prompt_identity(row.get("task") or {})
    if isinstance(task_prompt, list) and task_prompt == row["messages"][: len(task_prompt)]:
        candidates = [place for place in candidates if place >= len(task_prompt)]  # The others are worked examples.
    if len(candidates) > len(turns):
        sampled = "\n".join(template.codec.decode(turn.get("sampled_ids", [])) for turn in turns)
        texts = [text_of(message).removeprefix(message.get(PREFILL_KEY, "")).strip() for message in messages]
        spelled = [place for place in candidates if texts[place] in sampled]
        if contexts and set(first) <= set(spelled):
            return contexts
        if len(spelled) != len(turns):
            raise ValueError(
                "its env wrote some of the assistant's messages, and the log does not say which. "
                "Train a model with the tokenizer that sampled it, or log the episodes again"
            )
        places = spelled
    elif contexts:
        return contexts
    return [{"start": 0, "reply": place} for place in places] + contexts[len(first) :]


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


def _choices_of(row: Row, messages: list[Message]) -> list[bool | None]:
    """For each message, whether it is marked to be trained. None stands for no mark."""
    label = find(row, ["label"])
    if str(label).strip().lower() in _BAD_LABELS:
        raise ValueError(
            f'its "label" is {label}, which marks a reply to avoid. Remove such rows, or rename the column'
        )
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
        name = plain_name(key)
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


# ---- Sources of rows, which are checked at start-up and rendered when they are used ----

_TRIAL_ROWS = 1000  # how many to try, at most, for one that fits
_LOSES_REASONING = "loses reasoning"


def load_conversations(
    args: argparse.Namespace, template: Renderer, limit: int, record: DataRecord | None = None
) -> tuple[TaskSet, dict[str, list[Episode]]]:
    """The conversations to train on, and by the name of each set those to evaluate on. `record` keeps the split."""
    options = DataOptions(skip_bad_rows=args.skip_bad_rows, record=record or DataRecord())
    reader = _ExampleReader(template, limit, args.train_on == "last", args.min_reward, options)
    given_reader = replace(reader, min_reward=None)
    holds_out = bool(args.eval_every) and not args.eval_data
    train = [reader.read(name, "train") for name in as_list(args.data)]
    given = [given_reader.read(name, "eval") for name in as_list(args.eval_data) if args.eval_every]
    sources = split_sources(train, given, holds_out, options.record)
    for source in sources["train"]:
        reader.check_one_fits(source, _TRIAL_ROWS)

    eval_reader = reader if holds_out else given_reader
    eval_sets = {}
    for source, name in zip(sources["eval"], set_names([source.name for source in sources["eval"]]), strict=True):
        eval_reader.check_one_fits(source, args.eval_tasks)
        eval_sets[name] = TaskSet([source], eval_reader.make).sample(args.eval_tasks)
    return TaskSet(sources["train"], reader.make, args.data_weights), eval_sets


@dataclass
class _ExampleReader:
    """Checks the rows of a file, or the logged episodes in a folder, and makes an episode of each."""

    template: Renderer
    limit: int  # on a turn's tokens
    last_only: bool
    min_reward: float | None
    options: DataOptions

    def read(self, name: str, split: str) -> CheckedSource:
        template = self.template
        of_template = [str(template.model_folder), template.source, template.kwargs, template.tool_format]
        settings = [of_template, template.raw_prompts, self.last_only, self.min_reward]
        options = replace(self.options, check_takes_images=template.image_processor, check_settings=settings)
        parts = [Rows(file, split) for file in _episode_files(Path(name)) or [name]]
        checked = check_source(name, parts, options, self._check)
        if len(checked.source) == 0:
            raise UserError(f"{name} has no finished episode with a reward of at least --min-reward.")
        if count := checked.kinds[_LOSES_REASONING]:
            options.record.notes.append(
                f"{template.name} has thinking turned off, so the reasoning in {count:,} rows "
                f"of {name} is not trained. Turn it on with --chat-template-kwargs, or pass another template."
            )
        return checked

    def check_one_fits(self, source: Source, tries: int) -> None:
        if len(source) == 0:
            raise UserError(f"{source.name} has no rows left on one side of the held-out split. Pass a new --out.")
        strict = replace(self, options=replace(self.options, skip_bad_rows=False))
        for reader in (self, strict):  # If each row was skipped for a fault, the second round names the first.
            if any(reader.make(source, position) for position in sample_positions(len(source), tries)):
                return
        raise UserError(f"the conversations of {source.name} are over {self.limit} tokens. Raise --max-context-tokens.")

    def make(self, source: Source, position: int, source_name: str = "") -> Episode | None:
        """A row's episode. A conversation that is over the limit is left out, never cut."""
        rows, index = source.locate(position)
        turns = []
        try:
            for example in self._examples(rows[index]):
                shown = [one for one in example.messages[: example.places[-1]] if one["role"] != "assistant"]
                if self.template.codec.count_if_far_over("".join(map(text_of, shown)), self.limit):
                    return None  # It is not worth encoding.
                turns += self._turns(example)
        except UserError as error:  # The template refuses something that shows only in a whole render.
            if self.options.skip_bad_rows:
                return None
            raise UserError(f"{rows.where(index)}: {error} To leave such rows out, pass --skip-bad-rows.") from None
        return Episode(position, turns=turns) if all(turn.ids.length <= self.limit for turn in turns) else None

    def _turns(self, example: Example) -> list[Turn]:
        if self._is_raw(example):
            return raw_turns_at(self.template, example.messages, example.places)
        return turns_at(self.template, example.messages, example.places, example.tools)

    def _check(self, rows: Rows, row: Row, image_digests: Collection[str]) -> Usable | None:
        examples = self._examples(row)
        if not examples:
            return None
        kind = _LOSES_REASONING if any(map(self._loses_reasoning, examples)) else ""
        return Usable(_task_hash(rows.as_hashed(row), list(image_digests)), self._question_of(row), kind)

    def _question_of(self, row: Row) -> list[str] | None:
        """What the user says before the first trained reply, which is how RL would know the same task."""
        if self.options.record.split_by != "question":
            return question_of(row)
        if _is_logged(row) and (question := question_of(row.get("task") or {})):
            return question  # The env may have added an instruction to it.
        if _is_logged(row):
            example = _logged_examples(row, [True] * len(row["turns"]), self.template)[0]
        else:
            example = _read_example(row)
        return question_of({"prompt": example.messages[: example.places[0]]})

    def _examples(self, row: Row) -> list[Example]:
        """The row as it will be trained, or nothing if it is not wanted. It raises if the template cannot show it."""
        if _is_logged(row):
            wanted = _wanted_turns(row, self.min_reward)
            examples = _logged_examples(row, wanted, self.template) if any(wanted) else []
        else:
            examples = [_read_example(row)] if _earned_enough(row, self.min_reward) else []
        if self.last_only:
            examples = [replace(last, places=last.places[-1:]) for last in examples[-1:]]
        return [self._checked(example) for example in examples]

    def _checked(self, example: Example) -> Example:
        template = self.template
        messages = list(example.messages)
        places = example.places
        for place in reversed(example.prefills):
            if place + 1 < len(messages):
                messages[place : place + 2] = [joined_message(messages[place], messages[place + 1], template.probe)]
            places = [trained - 1 if trained > place else trained for trained in places]
        example = replace(example, messages=messages, places=places)

        if self._is_raw(example):
            if example.tools or any("tool_calls" in message for message in messages):
                raise ValueError("it has tools, which --raw-prompts cannot show. Give its prompt as a list of messages")
            return example
        if example.text_prompt and template.is_rendered(example.text_prompt):
            raise ValueError(
                "its prompt ends in the chat template's own generation prompt, and would be wrapped a second time. "
                "Pass --raw-prompts to use it as it is"
            )
        roles = {message["role"] for message in messages}
        if not template.source or not roles <= {"system", "developer", "user", "assistant", "tool"}:
            template.render(messages, example.tools)  # Only such rows are likely to be refused there.
        for place in places:
            check_target_is_whole(template, messages[place], example.tools)
        return example

    def _is_raw(self, example: Example) -> bool:
        return self.template.raw_prompts and example.text_prompt is not None

    def _loses_reasoning(self, example: Example) -> bool:
        if self._is_raw(example) or not turns_thinking_off(self.template):
            return False
        return any(has_reasoning(self.template, example.messages[place]) for place in example.places)
