"""Data files, as other trainers write them and as people save them."""

import copy
import json
import os
import pickle
import tracemalloc

import datasets
import pytest
import runs
from runs import train, write_jsonl
from scripted import play

from verbatim.data import files
from verbatim.data.files import Rows
from verbatim.data.tasks import batch_positions, load_tasks
from verbatim.user_error import UserError

ROWS = [{"question": "Agent, number?", "answer": "007"}, {"question": 'Say "é"\ntwice', "answer": "1, 2"}]
CSV = 'question,answer\n"Agent, number?",007\n"Say ""é""\ntwice","1, 2"\n'
SEMICOLONS = 'question;answer\nAgent, number?;007\n"Say ""é""\ntwice";1, 2\n'
HEADER, FIRST, SECOND = CSV.split("\n", 2)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ASK = [{"role": "user", "content": "What is 9 + 9?"}]
LAYOUTS = {
    "verl": {
        "data_source": "openai/gsm8k",
        "prompt": ASK,
        "reward_model": {"ground_truth": "18"},
        "extra_info": {"index": 0},
    },
    "skyrl": {"env_class": "gsm8k", "prompt": ASK, "reward_spec": {"method": "rule", "ground_truth": "18"}},
    "trl_string": {"prompt": "What is 9 + 9?", "answer": "18"},
    "trl_messages": {"prompt": ASK, "answer": 18},
}


def write_parquet(path, rows):
    datasets.Dataset.from_list(rows).to_parquet(path)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV.encode()),
        ("excel.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("semicolons.csv", SEMICOLONS.encode()),
        ("title.csv", f"My tasks;\n;\n{SEMICOLONS};\n\n".encode()),
        ("plain_title.csv", f"Exported on Monday, by me\n\n{CSV}".encode()),
        ("title_as_wide.csv", f"Tasks, March\n{CSV}".encode()),
        ("title_of_two_cells.csv", f"Tasks,March\n{CSV}".encode()),
        ("title_that_is_a_name.csv", f"Problem\nMarch, 2024, final\n{CSV}".encode()),
        ("title_with_other_delimiter.csv", f"sep=;\nTasks, March\n{SEMICOLONS}".encode()),
        ("repeated_header.csv", f"{HEADER}\n{FIRST}\n Question,ANSWER,\n{SECOND}{HEADER}".encode()),
        ("joined.csv", f"Tasks, March\n{HEADER}\n{FIRST}\n\ufeffTasks, April\n{HEADER}\n{SECOND}".encode("utf-8-sig")),
        ("joined.jsonl", JSONL.replace("\n{", "\n\ufeff{").encode("utf-8-sig")),
        ("pasted.csv", f"```csv\n{CSV}```\n".encode()),
        ("second_column.csv", f",Tasks\n,{HEADER}\n,{FIRST}\n,{HEADER}\n,{SECOND}".encode()),
        ("tabs.tsv", SEMICOLONS.replace(";", "\t").encode("utf-16")),
        ("clean.jsonl", JSONL.encode()),
        ("windows.jsonl", f"\n{JSONL}\n".replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("array.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("lines.json", JSONL.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_tasks(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(Rows(str(tmp_path / name))) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.jsonl",
            b'{"question": "?", "answer": 1}\n\n{"question": "?", "result": 1}',
            'a.jsonl, row 3: its "answer" is empty.*question, result',
        ),
        ("a.jsonl", b'{"question": "?", "result": 1}', 'row 1: no "answer" column.*question, result'),
        ("a.csv", b"question;answer\nA;1,250\n", "row 2: .*decimal comma. Write 1.2500 if it is, and 1250 if not"),
        ("a.tsv", b"question\tAnswer\nA\t-$1,250\n", "row 2: .*decimal comma"),
        ("a.csv", b"question,answer\nA,1\nanswer,question\n2,B\n", "row 3: .*another order"),
        ("a.csv", b"question,answer,Answer\nA,1,2\n", 'two columns are named "answer"'),
        ("a.jsonl", b'{"question": "?", "answer": 1}\n{"question": ', "a.jsonl, row 2: not valid JSON"),
        ("a.jsonl", b'{"question": "?", "answer": "some"}', "row 1: the answer must be a number"),
        ("a.jsonl", b'{"prompt": [1], "answer": 1}', 'row 1: the "prompt" column must hold'),
        ("a.jsonl", b'{"prompt": [{"role": "user", "value": "?"}], "answer": 1}', '"role" and "content"'),
        ("a.csv", b"prompt,answer\n\"[{'role': 'user', 'content': '?'}]\",1\n", "row 2: .*messages written as text"),
        ("a.csv", b"prompt\nHello, world\nWrite, please\n", "row 2: 2 cells under 1 columns"),
        ("a.csv", b"question;answer\nA;0.125\nB;1.200\n", "row 3: .*1.200 may separate thousands"),
        ("a.csv", b"question;answer\nA;0,125\n", "row 2: .*decimal comma. Write 0.125"),
        ("a.csv", b"question|Final Answer\nA|12,5 %\n", "row 2: .*decimal comma"),
        ("a.tsv", b"question\tanswer\nA\t1250,125\n", "row 2: .*decimal comma"),
        ("a.csv", b"question,answer,notes\nB,1,200,\n", "row 2: 4 cells under 3 columns"),
        ("a.csv", b"question,answer,\nA,1,\nB,1,200\n", "row 3: 3 cells under 2 columns"),
        ("a.csv", b"question,answer,notes\nAdd 1, 2,x,\nA,1,\n", "row 2: 4 cells under 3 columns"),
        ("a.csv", b"question,answer\nA,(7)\n", "row 2: .*negative number.*Write -7"),
        ("a.csv", b"question,answer\nA,#DIV/0!\n", "row 2: .*missing value"),
        ("a.jsonl", b"[1]", "row 1: expected an object"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"question,answer\nA,1\nB,1,200\n", "a.csv, row 3: 3 cells under 2 columns"),
        ("a.csv", b'question,answer\nA,1\n"B,2\n', "a.csv, row 3: .*Quote"),
        ("a.csv", b"question,answer\nA,1\nCaf\xe9,2\n", "a.csv, row 3: not UTF-8"),
        ("a.parquet", b"text", "cannot load .*a.parquet"),
        ("a.xlsx", b"PK", "must end in one of"),
    ],
    ids=lambda value: "",
)
def test_a_bad_file_is_named_with_row_and_cause(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=expected):
        load_tasks(["train"], "gsm8k", {}, str(tmp_path / name), None)


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_a_row_over_the_limit_is_refused(write, tmp_path, monkeypatch):
    for module in (files,):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 100)
    file = write(tmp_path / f"a.{write.__name__.removeprefix('write_')}", [{"prompt": "a"}, {"prompt": "a" * 100}])
    with pytest.raises(UserError, match="row 2: over the limit of 100"):
        list(Rows(str(file)))


def test_arrows_null_padding_reaches_no_env(tmp_path):
    rows = [{"prompt": ASK, "info": {"a": 1}}, {"prompt": [ASK[0] | {"name": "x"}], "info": {"b": "2"}}]
    assert list(Rows(str(write_parquet(tmp_path / "a.parquet", rows)))) == rows


@pytest.mark.parametrize("cells", [("1", "20"), ("cat", "tac"), ("  a = 1\n  b = 2", "3")])
def test_rows_that_leave_off_their_last_cell_keep_their_header(cells, tmp_path):
    (tmp_path / "a.csv").write_text("given,wanted,notes\n" + '"{}",{}\n'.format(*cells) * 3)
    assert list(Rows(str(tmp_path / "a.csv"))) == [{"given": cells[0], "wanted": cells[1], "notes": ""}] * 3


def test_a_file_name_is_no_pattern(tmp_path):
    file = write_parquet(tmp_path / "v1.parquet", ROWS).rename(tmp_path / "v[1].parquet")
    assert list(Rows(str(file))) == ROWS


@pytest.mark.parametrize(
    ("name", "has_data", "expected"),
    [
        ("NoClassMethod", False, "put @classmethod"),
        ("Columns", False, "list of dicts, not a dict"),
        ("Columns", True, "a.jsonl, row 1: no column 'secret'"),
        ("score", True, 'a.jsonl, row 1: no "answer" column.*verdict'),
    ],
)
def test_common_slips_in_an_env_are_named(name, has_data, expected, tmp_path):
    (tmp_path / "slips.py").write_text(
        "from envs import Env\n"
        "class NoClassMethod(Env):\n    def tasks(self, split): return [{}]\n"
        "class Columns(Env):\n    tasks = classmethod(lambda cls, split: {'a': [1]})\n"
        "    check = classmethod(lambda cls, task: task['secret'])\n"
        "def score(solution_str, ground_truth): return solution_str == ground_truth\n"
    )
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "?", "verdict": "1"}])
    with pytest.raises(UserError, match=expected):
        load_tasks(["train"], f"{tmp_path}/slips.py:{name}", {}, str(file) if has_data else None, None)


@pytest.mark.parametrize(("write", "name"), [(write_jsonl, "a.jsonl"), (write_parquet, "a.parquet")])
def test_an_edit_that_keeps_size_and_time_is_read_and_changes_the_fingerprint(write, name, tmp_path):
    fingerprints = []
    for row in [{"answer": "1"}, {"answer": "2"}, {"answer": "1"}]:
        file = write(tmp_path / name, [row])
        os.utime(file, (1, 1))
        rows = Rows(str(file))
        assert list(rows) == [row]
        fingerprints.append(rows.fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_a_delimiter_at_the_end_of_each_row_is_no_split_cell(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,notes\nA,1,easy,\nB,2,,\n")
    assert [row["answer"] for _, row in files.read_rows(tmp_path / "a.csv")] == ["1", "2"]


@pytest.mark.parametrize("text", ['question,answer\nA,"1,250"\n', "question;answer\nA;1,250,000\n"])
def test_commas_that_can_only_separate_thousands_are_kept(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    ((_, row),) = files.read_rows(tmp_path / "a.csv")
    assert row["answer"] in ("1,250", "1,250,000")


@pytest.mark.parametrize("title", ["", "Words\n", "Words,\n,\n", "Words, March\n"])
def test_a_header_of_unknown_names_is_found_under_a_title(title, tmp_path):
    (tmp_path / "a.csv").write_text(f"{title}given,wanted\ncat,tac\ngiven,wanted\nlabel,lebal\n")
    rows = [row for _, row in files.read_rows(tmp_path / "a.csv")]
    assert rows == [{"given": "cat", "wanted": "tac"}, {"given": "label", "wanted": "lebal"}]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_row_keeps_the_files_spelling_and_answers_to_lower_case(name, tmp_path):
    (tmp_path / "a.csv").write_text("Secret Word\ncat\n")
    write_jsonl(tmp_path / "a.jsonl", [{"Secret Word": "cat"}])
    row = pickle.loads(pickle.dumps(copy.deepcopy(Rows(str(tmp_path / name))[0])))
    assert row == {"Secret Word": "cat"} and "secret word" in row and "hint" not in row
    assert (row["secret word"], row.get("secret word"), row.get("hint", 3)) == ("cat", "cat", 3)


def test_a_data_set_is_named_with_its_config_and_split(tmp_path):
    """A folder laid out as a Hub repository is, which `datasets` reads in the same way."""
    for split, row in zip(("train", "test"), ROWS, strict=True):
        write_parquet(tmp_path / "main" / f"{split}.parquet", [row])
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    found = [Rows(f"{tmp_path}:main"), Rows(f"{tmp_path}:main", "eval"), Rows(f"{tmp_path}:main:test")]
    assert [rows[0] for rows in found] == [ROWS[0], ROWS[1], ROWS[1]]
    assert found[0].fingerprint != found[1].fingerprint == found[2].fingerprint
    with pytest.raises(UserError, match="cannot load .*other"):
        Rows(f"{tmp_path}:other")


def test_each_epoch_has_every_task_once_in_a_new_order():
    positions = [position for step in range(1, 6) for position in batch_positions(10, 0, step, 4)]
    assert sorted(positions[:10]) == sorted(positions[10:]) == list(range(10)) and positions[:10] != positions[10:]


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        ("verl", "parquet"),
        ("skyrl", "parquet"),
        ("trl_messages", "jsonl"),
        *(("trl_string", s) for s in ("json", "csv", "tsv")),
    ],
)
def test_each_format_gives_a_task_that_can_be_won(layout, suffix, tmp_path):
    file, table = tmp_path / f"rows.{suffix}", datasets.Dataset.from_list([LAYOUTS[layout]] * 2)
    if suffix in ("csv", "tsv"):
        table.to_csv(file, sep="," if suffix == "csv" else "\t")
    else:
        table.to_parquet(file) if suffix == "parquet" else table.to_json(file, lines=suffix == "jsonl")
    task = load_tasks(["train"], "gsm8k" if layout.startswith("trl") else None, {}, str(file), None)["train"][1]
    episode = play(task.make_env(), ["#### 18"], row=task.row)
    assert (task.env_name, episode.messages[:1], episode.reward) == ("gsm8k", ASK, 1)


def test_rows_can_name_different_envs(tiny_model, tmp_path):
    rows = [
        LAYOUTS["skyrl"],
        {"env_class": "multiply", "a": 2, "b": 3},
        {"env_class": f"{runs.TOYS}:Tied", "text": "a"},
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    options = ["--data", file, "--eval-data", file, "--eval-every", 1, "--prompts-per-step", 3, "--steps", 1]
    last = train(tiny_model(), tmp_path / "run", *options, "--allow-envs", runs.TOYS, env=None)[-1]
    assert {"env/gsm8k/correct", "env/multiply/solved", "eval/env/multiply/reward"} <= last.keys()
    assert last["env/Tied/reward"] == last["eval/env/Tied/reward"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    "count", [pytest.param(30_000, marks=pytest.mark.slow), pytest.param(1_000_000, marks=pytest.mark.long)]
)
def test_a_large_file_starts_training_without_being_held_in_python_objects(count, tiny_model, tmp_path):
    with (file := tmp_path / "rows.jsonl").open("w") as lines:
        lines.writelines(json.dumps({"question": f"{n} {'x' * 300}", "answer": n}) + "\n" for n in range(count))
    Rows(str(write_jsonl(tmp_path / "first.jsonl", ROWS)))  # so that imports are not counted
    tracemalloc.start()
    tasks = load_tasks(["train", "eval"], "gsm8k", {}, str(file), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{peak / 2**20:.0f} MiB of Python objects at most, for a file of {file.stat().st_size / 2**20:.0f} MiB")
    assert len(tasks["train"]) == count - 1000 and peak < file.stat().st_size / 2
    (row,) = train(tiny_model(), tmp_path / "run", "--env", "gsm8k", "--data", file, "--steps", 1, env=None)
    assert row["episode/trained"] == 8
