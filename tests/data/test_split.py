"""The held-out split: a question that the weights have been trained on is never scored as held out."""

import json
from dataclasses import dataclass

import pytest
from runs import write_jsonl
from tiny import make_tokenizer

import train_sft
from chat_template import ChatTemplate
from verbatim.data.split import DataRecord
from verbatim.data.supervised import load_conversations
from verbatim.data.tasks import DataOptions, as_list, content_hash, load_tasks
from verbatim.user_error import UserError

CHATML = ChatTemplate(make_tokenizer(), "chatml")


@dataclass
class Start:
    """One start of a run. `trained` and `evaluated` hold the "n" of each row."""

    trained: set
    evaluated: set
    record: DataRecord
    sources: dict

    def resumed(self):
        """The record that the next start would read from the run's folder."""
        return DataRecord(json.loads(json.dumps(self.record.as_json())), self.sources, self.record.trained)

    def scored(self):
        record = self.resumed()
        record.repeats_evaluation = True
        return record


def start(data, eval_data=None, record=None, splits=("train", "eval")):
    record = record or DataRecord()
    tasks = load_tasks(splits, "prompts", {}, data, eval_data, DataOptions(record=record))
    trained, evaluated = ({task.row["n"] for task in tasks.get(split, ())} for split in ("train", "eval"))
    return Start(trained, evaluated, record, {"--data": as_list(data), "--eval-data": as_list(eval_data)})


def start_sft(data, *flags, record=None):
    """The "n" of each row that SFT trains on."""
    conversations, _ = load_conversations(train_sft.parse(["--data", *as_list(data), *flags]), CHATML, 4096, record)
    return {source.parts[0][number]["n"] for source in conversations.sources for number in source.numbers}


@pytest.fixture
def write(tmp_path):
    return lambda name, rows: str(write_jsonl(tmp_path / f"{name}.jsonl", rows))


def questions(numbers):
    return [{"question": f"{n}?", "answer": "4", "n": n} for n in numbers]


def asked(question, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": question}]


def chats(numbers, system=None):
    return [{"messages": [*asked(f"{n}?", system), {"role": "assistant", "content": "4"}], "n": n} for n in numbers]


def test_a_tenth_of_the_questions_is_held_out_whatever_their_system_message(write):
    data = write("a", [row for voice in range(8) for row in chats(range(100), f"Use voice {voice}.")])
    run = start(data)
    assert (len(run.trained), len(run.evaluated)) == (90, 10) and not run.trained & run.evaluated
    assert start_sft(data) == run.trained


def test_rl_and_sft_hold_out_the_same_questions_in_any_order_of_rows(write):
    trained = start(write("a", questions(range(50)))).trained
    assert len(trained) == 45 and start_sft(write("b", questions(reversed(range(50))))) == trained


@pytest.mark.parametrize(("count", "held_out"), [(1, 1), (9, 9), (10, 10)])
def test_under_ten_questions_are_split_by_their_whole_prompts(count, held_out, write):
    rows = [
        {"prompt": asked(f"{n}?", f"Use voice {voice}."), "n": f"{n} {voice}"}
        for n in range(count)
        for voice in range(10)
    ]
    run = start(write("a", rows))
    assert (len(run.trained), len(run.evaluated)) == (10 * count - held_out, held_out)
    trained, evaluated = ({name.split()[0] for name in side} for side in (run.trained, run.evaluated))
    assert bool(trained & evaluated) == (count < 10)


def test_a_single_prompt_cannot_be_split(write):
    with pytest.raises(UserError, match="only one distinct prompt.*--eval-data"):
        start(write("a", questions([1, 1])))


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"prompt": asked(text)},
        lambda text: {"messages": [*asked(f"{text}\n", "Be brief."), {"role": "assistant", "content": "4"}]},
        lambda text: {"conversations": [{"from": "human", "value": text}]},
        lambda text: {"prompt": asked([{"type": "text", "text": text}])},
        lambda text: {"instruction": text},
    ],
)
def test_a_question_lies_on_one_side_in_every_source_and_form(form, write):
    data = [write("a", questions(range(30))), write("b", [form(f"{n}?") | {"n": n, "answer": 4} for n in range(100)])]
    run = start(data)
    assert (
        not run.trained & run.evaluated and len(run.trained | run.evaluated) == 100 and 10 <= len(run.evaluated) <= 13
    )
    assert start_sft(data) == run.trained


@pytest.mark.parametrize("change", ["removed", "added"])
def test_a_run_keeps_its_split_when_the_file_changes(change, write):
    first = start(write("a", questions(range(40))))
    numbers = set(range(40)) - set(sorted(first.trained)[:12]) if change == "removed" else set(range(60))
    second = start(write("a", questions(numbers)), record=first.resumed())
    assert len(first.evaluated) == 4 and (second.evaluated, second.trained) == (
        first.evaluated,
        numbers - first.evaluated,
    )
    assert f"It has {len(numbers)} rows, and had 40" in second.record.notes[0]


def test_no_change_of_sources_moves_a_question_to_the_other_side(write):
    early = write("early", questions(range(40)))
    first = start(early)
    later = write("later", questions([*first.trained, *range(100, 120)]))
    second = start(later, record=first.resumed())
    assert len(second.evaluated) == 2 and not second.evaluated & first.trained
    third = start(early, later, record=second.resumed())
    assert (third.trained, third.evaluated) == (first.trained, second.evaluated)


def test_what_the_starting_model_was_trained_on_is_not_evaluated(write):
    data = write("rl", questions(range(144)))
    held_out = start(data).evaluated
    sft = DataRecord()
    start_sft(write("sft", chats(range(80), "Be brief.")), "--eval-every", "0", record=sft)
    unseen = {n for n in held_out if n >= 80}
    assert unseen and unseen != held_out

    run = start(data, record=DataRecord(inherited=sft.trained))
    assert (run.evaluated, run.trained) == (unseen, set(range(144)) - held_out)
    assert f"{len(held_out - unseen)} rows of {data} are not evaluated" in run.record.notes[0]
    given = start(write("other", questions([500])), data, record=DataRecord(inherited=sft.trained))
    assert given.evaluated == set(range(80, 144))
    with pytest.raises(UserError, match="no held-out question.*--eval-data"):
        start(write("seen", questions(range(80))), record=DataRecord(inherited=sft.trained))


def test_an_envs_own_evaluation_leaves_out_trained_questions_too(write, tmp_path):
    (tmp_path / "own.py").write_text(
        "from envs import Env\n"
        "class Own(Env):\n"
        "    tasks = classmethod(lambda cls, split: [{'question': f'{n}?', 'n': n} for n in range(5)])\n"
    )
    earlier = start(write("a", questions([0, 3])), splits=["train"])
    options = DataOptions(record=DataRecord(inherited=earlier.record.trained))
    tasks = load_tasks(["eval"], f"{tmp_path}/own.py:Own", {}, None, None, options)["eval"]
    assert [task.row["n"] for task in tasks] == [1, 2, 4]


def test_rows_of_eval_data_are_left_out_of_training(write):
    data, given = write("a", questions(range(20))), write("b", chats(range(17, 23)))
    run = start(data, given)
    assert (run.trained, run.evaluated) == (set(range(17)), set(range(17, 23)))
    assert run.record.notes == [f"3 rows of {data} are in --eval-data, and are not trained."]
    assert run.record.labels() == {} and start_sft(data, "--eval-data", given) == run.trained


def test_one_file_under_both_flags_is_trained_and_its_score_is_labelled(write):
    data = write("a", questions(range(20)))
    run = start(data, data)
    assert run.trained == run.evaluated == set(range(20))
    assert run.record.labels() == {"eval/on_trained_rows": 1} and "on trained rows" in run.record.notes[0]


def test_a_scoring_repeats_the_runs_own_evaluation_or_is_refused(write):
    data = write("a", questions(range(40)))
    run = start(data)
    assert start(write("a", questions(range(90))), record=run.scored(), splits=["eval"]).evaluated == run.evaluated
    with pytest.raises(UserError, match="4 of the run's held-out prompts are gone.*--eval-data"):
        start(write("a", questions(run.trained)), record=run.scored(), splits=["eval"])
    with pytest.raises(UserError, match="held out none.*--eval-data"):
        start(data, record=start(data, splits=["train"]).scored(), splits=["eval"])


def test_a_stored_run_that_split_by_prompt_goes_on_so(write):
    saved = {"split_by": "prompt", "held_out": f"{content_hash('3?'):016x} {content_hash(asked('5?')):016x}"}
    run = start([write("a", questions(range(20))), write("b", chats(range(20)))], record=DataRecord(saved))
    assert (run.trained, run.evaluated) == (set(range(20)), {3, 5})


def test_a_stored_run_that_split_by_column_hashes_a_row_of_messages_whole(write):
    rows = chats(range(40))
    in_order = sorted(rows, key=content_hash)
    first = start(write("a", rows), record=DataRecord({"split_by": "column"}))
    second = start(write("a", in_order[:20]), record=first.resumed())
    assert first.evaluated == second.evaluated == {row["n"] for row in in_order[:4]}


@pytest.mark.parametrize("header", ["Question,Answer,n", "question,answer,N"])
def test_the_case_of_a_header_changes_no_fingerprint(header, write, tmp_path):
    """Stored runs hold the hashes of a table's rows with their names in lower case."""
    (tmp_path / "a.csv").write_text("\n".join([header, *(f"{n}?,4,{n}" for n in range(20))]))
    rows = [row | {"n": str(row["n"])} for row in questions(range(20))]
    for split_by in ("column", "prompt", "question"):
        table, lines = (
            start(data, record=DataRecord({"split_by": split_by}))
            for data in (str(tmp_path / "a.csv"), write("a", rows))
        )
        assert table.record.as_json() == lines.record.as_json() and len(table.evaluated) == 2
