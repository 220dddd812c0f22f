"""The printed table, the tasks' statistics and the page's size, from run folders that are written by hand."""

import json
import re
import sys

import pytest
import report
from browser import episode, write_run
from runs import write_jsonl

from verbatim.report.reading import read_run, spread
from verbatim.report.seeds import final_scores
from verbatim.report.tasks import RunTasks
from verbatim.run.log import score_lines
from verbatim.user_error import UserError


@pytest.fixture
def seed(tmp_path):
    """Makes a run of the setting "lake" from its evaluations, by step."""

    def make(number, evaluations, breaks=(), tokens_a_step=100, **flags):
        rows = []
        for step in range(max(evaluations) + 1):
            row = {"step": step} | ({"tokens/sampled": tokens_a_step} if step else {})
            score = evaluations.get(step, {})
            rows.append(row | (score if isinstance(score, dict) else {"eval/reward": score}))
        folder = write_run(tmp_path / f"s{number}", rows, {}, **{"setting": "lake", "steps": 4, "seed": number} | flags)
        return read_run(folder, 0, 0, None) | {"evaluation_breaks": list(breaks)}

    return make


def table(*runs):
    return [" | ".join(row.cells) for row in final_scores(list(runs)).rows]


def test_only_seeds_at_one_step_are_pooled_and_those_that_are_not_final_come_last(seed):
    runs = [
        seed(1, {0: 0.1, 3: {}}),
        seed(2, {0: 0.1, 4: 0.8}),
        seed(3, {0: 0.1, 2: 0.4, 3: {}}),
        seed(4, {0: 0.1, 4: {"eval/failed": 7}}),
        seed(5, {0: 0.1, 4: 0.2}, breaks=[4]),
        seed(6, {0: 0.1, 4: 0.9}),
    ]
    assert table(*runs) == table(*runs[::-1])
    assert table(*runs) == [
        "lake: s{2,6} | 2 | step 4 | 400 | 0.850 ± 0.050",
        "lake: s1 | 1 | step 0 (before training) | 0 | 0.100",
        "lake: s3 | 1 | step 2 (not final) | 200 | 0.400",
        "lake: s4 | 1 | step 4 (its evaluation failed) | 400 | -",
        "lake: s5 | 1 | step 4 (before s5 changed its evaluation) | 400 | 0.200",
    ]


def test_seeds_that_ended_at_one_budget_are_pooled_at_it(seed):
    budget = {"max_sampled_tokens": 250, "steps": 100}
    runs = [seed(1, {3: 0.5}, **budget), seed(2, {2: 0.7}, tokens_a_step=130, **budget), seed(3, {2: 0.1}, **budget)]
    assert table(*runs) == [
        "lake: s{1,2} | 2 | a budget of 250 tokens (step 2 to 3) | 260 to 300 | 0.600 ± 0.100",
        "lake: s3 | 1 | step 2 (not final) | 200 | 0.100",
    ]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.0002, 0.0004], "0.0003 ± 0.0001"),
        ([0.5, 0.5004], "0.500 ± 0.0002"),
        ([0.99996], "0.99996"),
        ([-1e-17], "0.000"),
        ([0.5, None], "0.500 (1 of 2 seeds)"),
        ([{"eval/reward": 1, "eval/unscored": 0.001, "eval/failed": 1}], "1.000 (0.1% not scored)"),
        ([{"eval/reward": 1, "eval/failed": 3, "eval/skipped": 1}], "1.000 (4 not scored)"),
    ],
)
def test_a_score_hides_neither_its_size_nor_what_it_leaves_out(seed, scores, expected):
    (row,) = final_scores([seed(number, {4: score}) for number, score in enumerate(scores)]).rows
    assert row.cells[-1] == expected


def test_the_printed_table_is_markdown_and_explains_its_error(seed):
    text = final_scores([seed(1, {4: 0.2}, setting="a|b"), seed(2, {4: 0.4}, setting="a|b")]).as_markdown()
    assert text.splitlines() == [
        "| setting | seeds | scored at | sampled tokens | eval/reward |",
        "| --- | --- | --- | --- | --- |",
        r"| a\|b | 2 | step 4 | 400 | 0.300 ± 0.100 |",
        "",
        "A score is the mean over the seeds of its row, and ± is one standard error over those seeds.",
    ]


def tasks_of(lines):
    tasks = RunTasks("run", pass_reward=1)
    for line in lines:
        tasks.add(line)
    return tasks


def test_a_task_that_mostly_timed_out_is_listed_with_its_failures():
    episodes = [episode(0, 1, task_id="a")] + [episode(0, 0, task_id="a", stop_reason="timeout")] * 15
    counts, lists = tasks_of(score_lines(1, "train", episodes)).training_lists()
    assert counts == {"tried": 1, "unscored": 1, "never": 0, "always": 0, "by-role": 0}
    assert (lists["unscored"][0]["episodes"], lists["unscored"][0]["unscored"]) == (16, {"timeout": 15})


def test_a_task_with_one_trained_role_is_judged_by_that_roles_reward():
    played = episode(0, 1, ["a question", "an answer"], task_id="a")
    played.turns[0].role, played.turns[0].trained, played.turns[1].role = "customer", False, "clerk"
    _, lists = tasks_of(score_lines(1, "train", [played])).training_lists()
    assert [task["rewards"] for task in lists["always"]] == [{"clerk": 1}]


def test_no_two_tasks_have_one_label():
    preamble = "Read this first. " * 100
    asked = [(f"{preamble}Why?", preamble), (f"{preamble}How?", preamble), ("Go.", "x"), ("Go.", "y")]
    asked += [("Go.", preamble)] * 2
    episodes = [
        episode(group, 0, question=question, task={"q": row}, task_id=str(group))
        for group, (question, row) in enumerate(asked)
    ]
    why, how, *others = tasks_of(score_lines(1, "train", episodes)).labels().values()
    assert why.endswith("first. Why?") and how.endswith("first. How?")
    assert others == ['{"q": "x"}', '{"q": "y"}', "Go. (sql 4)", "Go. (sql 5)"]


@pytest.mark.slow
@pytest.mark.parametrize(("run_count", "max_mb", "is_whole"), [(10, 20, True), (3, 7, False)])
def test_long_runs_fit_whole_by_default_and_are_cut_to_a_smaller_size(tmp_path, run_count, max_mb, is_whole):
    metrics = {f"env/sql/a_metric_{number}": 1 / 3 for number in range(60)}
    rows = [{"step": step, **metrics, **({} if step % 20 else {"eval/reward": 0.5})} for step in range(501)]
    (line,) = score_lines(0, "eval", [episode(0, 1)])
    own = [{"task_id": f"{group:016x}", "group": group, "question": f"{group:400}"} for group in range(256)]
    scores = write_jsonl(tmp_path / "scores", [line | one | {"step": row["step"]} for row in rows[::20] for one in own])
    folders = [write_run(tmp_path / f"s{seed}", rows, {}, seed=seed) for seed in range(run_count)]
    for folder in folders:
        (folder / "scores.jsonl").symlink_to(scores)
    report.main([*map(str, folders), *([] if is_whole else ["--max-mb", str(max_mb)])])

    text = (folders[0] / "report.html").read_text()
    data = json.loads(re.search('type="application/json">(.*)</script>', text)[1])
    assert len(text.encode()) < max_mb * 1e6 and (data["stride"] == 1) == is_whole
    assert all((run["tasks_left_out"] == 0) == is_whole for run in data["runs"])
    assert "eval-000500" in data["runs"][0]["tasks"]


def test_a_long_run_shows_evenly_spaced_steps():
    assert [spread(list(range(9)), count) for count in (0, 1, 3, -1)] == [[], [8], [0, 4, 8], list(range(9))]


def test_without_plotly_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(UserError, match="pip install plotly"):
        report.main([str(write_run(tmp_path / "run", [], {}))])


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a run folder"):
        report.main([str(tmp_path)])
