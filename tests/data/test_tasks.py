"""Several sources, the env of a row, unusable rows, and what episodes record of their tasks."""

import sys
from collections import Counter

import numpy as np
import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st
from runs import episodes, train, write_jsonl

import envs
import rollout
from verbatim.data.tasks import DataOptions, Task, env_of, load_tasks, mixed_positions, set_names
from verbatim.user_error import UserError


def texts(folder, name, numbers):
    return write_jsonl(folder / f"{name}.jsonl", [{"text": f"{name} {number}"} for number in numbers])


def played(out, step, kind="step"):
    return [episode.task["text"] for episode in episodes(out, step, kind)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 7))
def test_sources_are_drawn_by_weight_and_no_row_repeats_before_its_source_runs_out(weights, size):
    counts = [5, 11, 3, 40][: len(weights)]
    drawn = [place for step in range(1, 31) for place in mixed_positions(counts, weights, 0, step, size)]
    assert drawn == mixed_positions(counts, weights, 0, 1, 30 * size)
    for source, count in enumerate(counts):
        own = [position for drawn_from, position in drawn if drawn_from == source]
        assert abs(len(own) - len(drawn) * weights[source] / sum(weights)) <= 1.5
        assert len(set(own[:count])) == min(count, len(own))


def test_without_weights_each_row_is_drawn_equally_often():
    assert set(Counter(mixed_positions([2, 6], None, 0, 1, 24)).values()) == {3}


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["data/gsm8k.jsonl", "aime.parquet"], ["gsm8k", "aime"]),
        (["a/test.jsonl", "b/test.jsonl"], ["a-test", "b-test"]),
        (["a.csv", "a.jsonl"], ["a-1", "a-2"]),
        (["openai/gsm8k:main", "Qwen/math-1.5"], ["gsm8k:main", "math-1.5"]),
    ],
)
def test_sources_get_short_and_distinct_names(sources, names):
    assert set_names(sources) == names


def test_a_run_mixes_by_weight_and_reports_each_set_by_name(tiny_model, tmp_path, capsys):
    small, large = texts(tmp_path, "small", range(4)), texts(tmp_path, "large", range(50))
    easy, hard = texts(tmp_path, "easy", range(2)), texts(tmp_path, "hard", range(9))
    options = ["--data", small, large, "--data-weights", 3, 1, "--eval-data", easy, hard, "--eval-tasks", 3]
    before, row = train(
        tiny_model(), tmp_path / "run", *options, "--prompts-per-step", 4, "--steps", 1, "--eval-every", 1
    )
    assert Counter(text.split()[0] for text in played(tmp_path / "run", 1)) == {"small": 12, "large": 4}
    assert (row["data/small/episodes"], row["data/large/episodes"]) == (12, 4)
    for name, count in (("easy", 2), ("hard", 3)):
        rewards = [e.reward for e in episodes(tmp_path / "run", 0, "eval") if e.task["text"].startswith(name)]
        assert len(rewards) == count and before[f"eval/data/{name}/reward"] == pytest.approx(np.mean(rewards))
    assert f"hard {before['eval/data/hard/reward']:.3f}" in capsys.readouterr().out


def test_a_repeated_flag_overrides_with_a_note(capsys):
    assert runs.train_grpo.parse("--data a.csv --data b.csv".split()).data == "b.csv"
    assert capsys.readouterr().out.count("--data was given again") == 1
    with pytest.raises(UserError, match="has 1 numbers, and --data 2 sources"):
        runs.train_grpo.parse("--data a.csv b.csv --data-weights 1".split())


def test_a_flag_skips_and_counts_unusable_rows(tiny_model, tmp_path, capsys):
    rows = [{"question": f"{number}?", "answer": "" if number in (1, 3) else number} for number in range(5)]
    options = ["--env", "gsm8k", "--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--prompts-per-step", 5]
    with pytest.raises(UserError, match="row 2: .*--skip-bad-rows"):
        train(tiny_model(), tmp_path / "run", *options, env=None)
    train(tiny_model(), tmp_path / "run", *options, "--skip-bad-rows", "--steps", 1, env=None)
    assert {episode.task["question"] for episode in episodes(tmp_path / "run", 1)} == {"0?", "2?", "4?"}
    assert "skipped 2 of 5 rows" in capsys.readouterr().out


def test_rows_that_ask_for_tools_need_an_env(tiny_model, tmp_path):
    row = {"data_source": "gsm8k", "agent_name": "tool_agent", "prompt": "1 + 1?", "answer": "2"}
    with pytest.raises(UserError, match="row 1: .*agent_name.*--env"):
        train(tiny_model(), tmp_path / "run", "--data", write_jsonl(tmp_path / "rows.jsonl", [row]), env=None)


def test_an_episode_records_its_task_with_long_values_cut_and_a_stable_id():
    row = {"text": "x" * 5000, "cases": list(range(99)), 3: object()}
    task = Task("test", None, row)
    assert task.record["text"] == "x" * 1000 + "... [5,000 characters]" and len(task.record["cases"]) == 51
    assert task.id == Task("other", None, dict(reversed(row.items())) | {3: object()}).id
    assert task.id != Task("test", None, row | {"text": "x" * 5001}).id


def evaluate(tiny_model, folder, rows, *extra):
    options = "--engine transformers --dtype float32 --max-turn-tokens 3 --max-turns 2 --env gsm8k_retry".split()
    data = write_jsonl(folder / "rows.jsonl", rows)
    runs.call(rollout.main, ["--model", tiny_model(), "--eval-data", data, "--out", folder / "out", *options, *extra])
    return episodes(folder / "out", 0, "eval")


def test_a_rendered_prompt_is_refused_or_sent_as_it_is(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    rendered = "<|im_start|>user\n1 + 1?<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": rendered, "answer": 2}, {"prompt": [{"role": "user", "content": "1 + 1?"}], "answer": 2}]
    with pytest.raises(UserError, match="row 1: .*--raw-prompts"):
        evaluate(tiny_model, tmp_path, rows)
    raw, templated = evaluate(tiny_model, tmp_path, rows, "--raw-prompts")
    expected = AutoTokenizer.from_pretrained(tiny_model()).encode(rendered)
    assert raw.turns[0].prompt_ids == templated.turns[0].prompt_ids == expected


@pytest.mark.parametrize("extra", [[], ["--retokenize"]])
def test_a_reply_goes_on_from_a_prefill(extra, tiny_model, tmp_path):
    from transformers import AutoTokenizer

    prompt = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "Let me see."}]
    (episode,) = evaluate(tiny_model, tmp_path, [{"prompt": prompt, "answer": 12345}], *extra)
    first, second = (AutoTokenizer.from_pretrained(tiny_model()).decode(turn.prompt_ids) for turn in episode.turns)
    assert first == "<|im_start|>user\n1 + 1?<|im_end|>\n<|im_start|>assistant\nLet me see."
    assert second.startswith(first) and second.count("Let me see.") == 1 and second.count("assistant\n") == 2
    assert [message["role"] for message in episode.messages] == ["user", "assistant"] * 2


@pytest.mark.parametrize(("counts", "size"), [([12], 3), ([8, 4], 3), ([7], 2)])
def test_refills_draw_no_task_twice_while_others_are_left(counts, size):
    for step in (1, 2, 3):
        draws = [mixed_positions(counts, None, 0, step, size, refill) for refill in range(sum(counts) // size)]
        assert max(Counter(sum(draws, [])).values()) == 1


@pytest.mark.parametrize(
    ("source", "env"),
    [("openai/gsm8k", "gsm8k"), ("lighteval/MATH", "math"), ("math_dapo", "math"), ("AIME2024", "math")],
)
def test_a_known_data_source_picks_its_env(source, env):
    assert env_of({"data_source": source}) == env


@pytest.mark.parametrize("source", ["math_code_tests", "gsm8k_code", "my/gsm8k", "aime_proofs", "MetaMathQA"])
def test_any_other_data_source_is_refused(source):
    with pytest.raises(ValueError, match=f"{source}.*--env"):
        env_of({"data_source": source})


@pytest.mark.parametrize("name", ["theirs.py", "./theirs.py", "theirs"])
def test_a_row_runs_no_file_that_the_command_line_does_not_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    env_class = f"Theirs{len(name)}"  # Envs are cached by their names.
    (tmp_path / "theirs.py").write_text(f"from envs import Env\nopen('ran', 'w').close()\nclass {env_class}(Env): ...")
    data = str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "?", "Env Class": f"{name}:{env_class}"}]))
    for options in (DataOptions(), DataOptions(allowed_envs=["mine.py"], skip_bad_rows=True, needs_reward=False)):
        with pytest.raises(UserError, match='row 1: its "env_class" would run .*theirs.*--allow-envs'):
            load_tasks(["train"], None, {}, data, None, options)
    assert load_tasks(["train"], "prompts", {}, data, None)["train"][0].env_name == "prompts"
    assert not (tmp_path / "ran").exists()

    allowed = [str(tmp_path / "theirs.py"), "theirs"]
    (task,) = load_tasks(["train"], None, {}, data, None, DataOptions(allowed_envs=allowed))["train"]
    assert task.env_name == env_class and (tmp_path / "ran").exists()


def test_a_row_names_only_those_of_skyrls_envs_that_run_no_code():
    assert env_of({"env_class": "gsm8k_multi_turn"}) == "skyrl_gym"
    with pytest.raises(ValueError, match="'lcb'.*--env skyrl_gym"):
        env_of({"env_class": "lcb"})


def test_unchanged_rows_are_checked_once_and_any_change_has_them_checked_again(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    code = tmp_path / "counted.py"
    code.write_text(
        "from envs import Env\n"
        "class Counted(Env):\n"
        "    checks = []\n"
        "    @classmethod\n"
        "    def check(cls, task, bad=0):\n"
        "        cls.checks.append(task)\n"
        "        if task['n'] == bad:\n"
        "            raise ValueError('bad')\n"
    )
    data = write_jsonl(tmp_path / "rows.jsonl", [{"n": n} for n in range(1000)])
    checks = envs.load(f"{code}:Counted").checks

    def read(**kwargs):
        checks.clear()
        options = DataOptions(skip_bad_rows=True, check_settings=[])
        tasks = load_tasks(["train", "eval"], f"{code}:Counted", kwargs, str(data), None, options)
        return len(checks), tasks["train"].sources[0].numbers.tolist(), options.record.as_json(), options.record.notes

    count, *first = read()
    assert count == 1000 and "skipped 1 of 1,000" in first[-1][0]
    assert list(read()) == [0, *first]
    assert "row 6" in read(bad=5)[-1][0]
    code.write_text(code.read_text() + "\n")
    assert read()[0] == 1000
    data.write_text(data.read_text().replace("999", "998"))
    assert read()[0] == 1000
