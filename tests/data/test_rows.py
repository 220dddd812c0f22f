"""What a row shows to the model, what is refused, and which replies its answer accepts."""

import json

import datasets
import pandas
import pytest
from runs import write_jsonl

from envs import Reply
from envs.gsm8k import Gsm8k
from envs.math_answer import Math
from verbatim.data.files import Rows
from verbatim.data.rows import answer_of, check_prompt, checking_images, prompt_identity, prompt_of, read_row
from verbatim.data.tasks import DataOptions, load_tasks
from verbatim.messages import as_messages
from verbatim.user_error import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "6 * 7?"}
ANSWER = {"role": "assistant", "content": "42"}
PREFILL = {"role": "assistant", "content": "Let me see."}
SHAREGPT = [{"from": "human", "value": "6 * 7?"}, {"from": "gpt", "value": "42"}]
VERL_TOOL_ROW = {
    "data_source": "openai/gsm8k",
    "agent_name": "tool_agent",
    "prompt": [ASK],
    "reward_model": {"ground_truth": "42"},
    "extra_info": {"need_tools_kwargs": True, "tools_kwargs": {"check": {"create_kwargs": {"ground_truth": "42"}}}},
}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "6 * 7?", "system": "Be brief."}, [SYSTEM, ASK]),
        ({"prompt": "6 * 7?", "system": "6"}, [{"role": "system", "content": "6"}, ASK]),
        ({"Prompt": [ASK], "System Prompt": "Be brief."}, [SYSTEM, ASK]),
        ({"prompt": [SYSTEM, ASK], "system_prompt": "Be brief."}, [SYSTEM, ASK]),
        ({"prompt": "6 * 7?", "system": "", "images": [], "tools": "[]", "chat_template_kwargs": {}}, [ASK]),
        ({"prompt": "6 * 7?", "image": "python:3.12", "agent_name": "single_turn_agent"}, [ASK]),
        ({"prompt": [ASK, PREFILL]}, [ASK, PREFILL]),
        ({"prompt": "6 * 7?", "prefill": "Let me see."}, [ASK, PREFILL]),
        ({"messages": [ASK]}, [ASK]),
        ({"messages": [ASK, ANSWER, ASK, ANSWER]}, [ASK, ANSWER, ASK]),
        ({"messages": json.dumps([ASK, ANSWER])}, [ASK]),
        ({"messages": [ASK, PREFILL], "continue_final_message": True}, [ASK, PREFILL]),
        ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, ASK]),
        ({"instruction": "Add.", "input": "6, 7", "output": "13"}, [{"role": "user", "content": "Add.\n\n6, 7"}]),
        ({"instruction": "6 * 7?", "input": "", "history": [["6 * 7?", "42"]]}, [ASK, ANSWER, ASK]),
        ({"prompt": [ASK], "question": "6  *\n7?", "input": "", "choices": {"text": [6, "7"]}, "context": None}, [ASK]),
        ({"messages": [{"role": " User\n", "content": "6 * 7?"}, ANSWER | {"role": "assistant "}]}, [ASK]),
        ({"QUESTION": "6 * 7?"}, [{"role": "user", "content": "6 * 7?\nThink."}]),
    ],
)
def test_what_bears_on_the_prompt_is_shown(row, expected):
    check_prompt(row)
    assert prompt_of(row, "Think.") == expected


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"videos": [{"video": "a.mp4"}]}, '"videos"'),
        ({"audio": {"path": "a.wav"}}, '"audio"'),
        ({"prompt": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}, '"input_audio"'),
        ({"tools": [{"name": "add"}]}, r"\(tools\).*--env"),
        (VERL_TOOL_ROW, "agent_name, extra_info.need_tools_kwargs, extra_info.tools_kwargs.*--env"),
        ({"extra_info": {"interaction_kwargs": {"name": "gsm8k"}}}, "interaction_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "--chat-template-kwargs"),
        ({"prompt": [SYSTEM, ASK], "system": "Be long."}, '"system" column differs'),
        ({"prompt": [SYSTEM, ASK], "system": "brief"}, '"system" column differs'),
        ({"prompt": [ASK, PREFILL], "prefill": "So"}, '"prefill" column differs'),
        ({"choices": ["41", "42"]}, '"choices"'),
        ({"context": "A week has seven days."}, '"context"'),
        ({"prompt": "6 * 7?", "Context": "A week has seven days."}, '"context" column would not be shown'),
        ({"prompt": [ASK], "choices": {"text": ["41", "42"]}}, '"choices"'),
        ({"input": "In base 8."}, '"input"'),
        ({"prompt": "6 * 7?", "input": "In base 8."}, '"input"'),
        ({"prompt": "6 * 7?", "history": [["Use base 8.", "I will."]]}, '"history"'),
        ({"prompt": "Solve this."}, '"question" column would not be shown with the "prompt"'),
        ({"prompt": [ASK | {"content": None}]}, "the user has no text"),
        ({"question": " "}, "the user has no text"),
        ({"prompt": [ASK, ANSWER | {"role": "asistant"}, ASK]}, "role 'asistant'"),
        ({"answer": "", "label": "3"}, '"answer" is empty'),
        ({"answer": float("nan"), "label": "3"}, '"answer" is empty'),
        ({"question": "Total"}, "row of totals"),
        ({"answer": "12.345,75"}, "local format"),
        ({"answer": "7-"}, "local format"),
        ({"answer": []}, "answer is empty"),
        ({"answer": " "}, "answer is empty"),
    ],
)
@pytest.mark.parametrize("env", ["gsm8k", "math"])
def test_what_cannot_be_used_is_refused_by_name(env, columns, named):
    with pytest.raises(ValueError, match=named):
        {"gsm8k": Gsm8k, "math": Math}[env].check({"question": "6 * 7?", "answer": "42", **columns})


@pytest.mark.parametrize(
    ("columns", "place"),
    [
        ({"prompt": [{"role": "user", "content": "<image>How many sides?"}], "images": ["a.png"]}, '"images" column'),
        ({"Image": "square.png"}, '"image" column'),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "message"),
    ],
)
@pytest.mark.parametrize("env", [Gsm8k, Math])
def test_an_image_for_a_text_model_is_refused_by_its_place(env, columns, place):
    def refuse():
        raise UserError("the model takes only text")

    with checking_images(refuse), pytest.raises(UserError, match=f"{place} holds an image, but the model takes only"):
        env.check({"question": "6 * 7?", "answer": "42", **columns})


@pytest.mark.parametrize("row", [{"messages": [ASK, ANSWER]}, {"instruction": "6 * 7?", "output": "42"}])
def test_choices_beside_any_form_of_prompt_are_refused(row):
    with pytest.raises(ValueError, match='"options" column would not be shown'):
        check_prompt(row | {"options": ["41", "42"]})
    check_prompt(row | {"Options": ["41", "42"]}, used=["options"])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("column", "later"), [("answer", "label"), ("prompt", "question")])
def test_a_column_is_chosen_once_for_a_file(column, later, suffix, tmp_path):
    """The first row lacks the column, and has a later one that would do."""
    full = {"prompt": "1?", "question": "1?", "answer": "1", "label": "0"}
    rows = [{name: value for name, value in full.items() if name != column}, full]
    file = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        write_jsonl(file, rows)
    else:
        getattr(pandas.DataFrame(rows), f"to_{suffix}")(file, index=False)
    with pytest.raises(UserError, match=f'row [12]: its "{column}" is empty .*{later}'):
        load_tasks(["train"], "gsm8k", {}, str(file), None)
    (task,) = load_tasks(["train"], "gsm8k", {}, str(file), None, DataOptions(skip_bad_rows=True))["train"]
    assert task.row == full


def test_a_column_with_no_name_is_no_answer():
    with pytest.raises(ValueError, match='no "answer" column'):
        answer_of({"": 0, "question": "6 * 7?"})


def test_a_question_with_an_image_mark_counts_as_shown():
    check_prompt({"prompt": "Look. <image>6 * 7?", "problem": "<image>6 * 7?", "image": "a.png"})


def test_an_env_may_write_its_own_prompt_into_a_files_row(tmp_path):
    (row,) = Rows(str(write_jsonl(tmp_path / "a.jsonl", [{"question": "7?", "context": "6 *"}])))
    row["prompt"] = f"{row['context']} {row['question']}"
    check_prompt(row)
    assert prompt_of(row) == [ASK]


def test_verl_tool_rows_are_not_played_without_tools(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [VERL_TOOL_ROW])
    with pytest.raises(UserError, match="row 1: .*--env"):
        load_tasks(["train"], None, {}, str(file), None)


def test_a_caller_may_deal_with_a_column_itself():
    row = {"prompt": [ASK], "tools": [{"name": "add"}], "images": ["a.png"], "system": "Be brief."}
    check_prompt(row, used=("tools", "images"))
    assert prompt_of(row, used=("images", "system")) == [ASK]


@pytest.mark.parametrize(
    "older",
    [
        [
            {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": '{"a": 1}'}},
            {"role": "function", "content": "2"},
        ],
        [
            {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
            {"from": "observation", "value": "2"},
        ],
    ],
)
def test_older_tool_calls_become_standard_ones(older):
    call = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert prompt_of({"prompt": [ASK, *older]}) == [
        ASK,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "call00001"},
    ]


def test_a_conversation_keeps_its_masks_and_its_system_column():
    assert as_messages([SHAREGPT[1] | {"weight": 0}]) == [ANSWER | {"weight": 0}]
    reading = read_row({"system": "Be brief.", "conversations": SHAREGPT})
    assert (reading.prompt, reading.reply, reading.text) == ([SYSTEM, ASK], [ANSWER], None)


@pytest.mark.parametrize(
    "row",
    [
        {"label": "42"},
        {"ANSWER": "42", "solution": "Multiply."},
        {"Reward_Model": {"Ground_Truth": "42"}},
        {"conversations": SHAREGPT},
        {"instruction": "6 * 7?", "output": "42"},
    ],
)
def test_the_answer_is_found(row):
    assert answer_of(row) == "42"


def test_a_prompts_identity_leaves_out_its_answer():
    assert prompt_identity({"Question": "6 * 7?", "answer": 1}) == "6 * 7?"
    assert prompt_identity({"conversations": SHAREGPT}) == prompt_identity({"messages": [ASK, PREFILL]}) == [ASK]
    assert prompt_identity({"messages": 3}) is None


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_null_cells_are_none_on_request_in_every_format(name, tmp_path):
    rows = [{"a": "1", "b": None}, {"a": None, "b": "2"}]
    write_jsonl(tmp_path / "a.jsonl", [{"a": "1"}, rows[1]])
    (tmp_path / "a.csv").write_text("a,b\n1,\n,2\n")
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    read = Rows(str(tmp_path / name))
    assert [read.with_null_cells(row) for row in read] == rows


def score(env, columns, given):
    env.reset({"problem": "?", **columns})
    text = rf"So it is $\boxed{{{given}}}$."
    return env.step(Reply(text, text)).reward


NUMBERS = [  # the row's answer, right replies, wrong replies
    (["2.5\n"], ["2.5"], ["25"]),
    (["2.5", "two and a half"], ["2.5", r"\frac{5}{2}"], ["2"]),
    ([3, 4], ["3", "4"], ["7"]),
    ('["2.5", "3"]', ["2.5", "3"], ["2"]),
    (r"['$\\frac{1}{2}$' '7']", ["0.5", "7"], ["1"]),
    (r'["\frac{1}{2}"]', ["0.5"], ["2"]),
    ("4.5e33", ["4.5e33", r"4.5 \times 10^{33}", r"45\cdot10^{32}"], ["4.5", "33", "4.5e32", "4.6e33"]),
    ("1e-19", ["1e-19", "10^{-19}"], ["2e-19", r"2 \times 10^{-19}", "0", "-1e-19"]),
    (1e-7, ["0.0000001"], ["0.0000002", "0"]),
    ("0", ["0", "0.0"], ["1e-19"]),
    ("025", ["25", "025"], ["21"]),
    (27.0, ["27", "27.0"], ["270"]),
    ("-1./3", ["-1./3", r"-\frac{1}{3}", r"\dfrac{-1}{3}"], ["-1", r"\frac{1}{3}"]),
    (r"1\frac12", ["3/2", "1 1/2"], ["0.5", "1", "1/0"]),
    ("12.5%", [r"12.5\%", "12.5", "0.125"], ["125"]),
    (r"\$10,\!000", ["10000", r"\$10{,}000"], ["10"]),
    (r"18 \text{ cm}^2", ["18", r"18\,\mathrm{cm}^2"], ["2", "324"]),
    ("9.8 m/s^2", ["9.8", "9.8 m/s^2"], ["2"]),
    (r"$90^{\circ}$", ["90", r"90^\circ"], ["9"]),
    ("2", ["2"], [r"2\sqrt{3}", r"2\pi"]),
    ("#### Step 1\nHalve 3.\nSo $x = \\boxed{\\frac{3}{2}}$ m, from 3.", ["1.5"], ["3"]),
    ("Add 2 and 3.\nThe answer is: 5", ["5"], ["3"]),
]
FORMULAS = [
    ("np.arcsin(10/13)", ["np.arcsin(10/13)", r"\arcsin\left(\frac{10}{13}\right)"], [r"\frac{10}{13}"]),
    ("2*np.sqrt(3)/np.pi**2", [r"\frac{\sqrt{12}}{\pi^2}"], [r"\frac{\sqrt{12}}{\pi}"]),
    (["$1$,$3$"], ["3, 1", "$1$,$3$"], ["1", "3"]),
    ("[1, 2]", ["[1,2]"], ["1", "(1, 2)"]),
    ("(1e-19, 2)", ["(10^{-19}, 2)"], ["(2e-19, 2)"]),
    (r"x = 1.6 \times 10^{-19}", ["1.6e-19"], ["1.7e-19"]),
    ("2e-1", ["0.2", "-1 + 2e"], ["2"]),
    (r"The roots are $\boxed{1}$ and $\boxed{2}$.", ["1, 2"], ["2"]),
    (["2.5", "two and a half"], [r"\text{two and a half}"], ["two"]),
    (r"\frac{1}{3}", ["0.333333"], ["0.3"]),
    ("2x", ["x + x"], ["2"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "answer", "right", "wrong"),
    [(Gsm8k, *case) for case in NUMBERS] + [(Math, *case) for case in NUMBERS + FORMULAS],
)
def test_an_answer_accepts_its_value_and_no_other(env, answer, right, wrong):
    scores = {given: score(env(), {"answer": answer}, given) for given in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_a_final_answer_column_wins_over_the_solution_and_may_need_all_its_parts():
    columns = {"solution": ["Try 5."], "final_answer": ["$1$", "$2$"], "is_multiple_answer": True}
    assert [score(Math(), columns, given) for given in ("2, 1", "1", "5")] == [1, 0, 0]


@pytest.mark.parametrize("env", [Gsm8k, Math])
def test_scientific_notation_is_read_outside_a_box(env):
    text = "It comes to -4.5e33 ergs."
    for answer, reward in (("-4.5e33", 1), ("4.5e33", 0), ("-4.5", 0), ("33", 0)):
        episode = env()
        episode.reset({"problem": "?", "answer": answer})
        assert episode.step(Reply(text, text)).reward == reward
