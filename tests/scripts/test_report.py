"""From real runs to the report's page, which a reader opens in headless Chromium."""

import csv
import io
import shutil
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest
import report
import runs
from browser import BROWSER, chromium
from report_envs import HOSTILE
from tiny import ROOT

import train_grpo
from verbatim.report.tokens import token_spans
from verbatim.run.log import read_scores
from verbatim.run.record import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]

HELPERS = ROOT / "tests" / "helpers"
DUEL = "<img src=x>"
NAMES = ["seed-1", "seed-2", "seed-3", "changed", DUEL, "cramped", "restarts"]


def train_with_restarts(flags):
    with train_grpo.Run(train_grpo.parse(flags)) as run:
        for _ in run.steps:
            episodes = run.sample(run.tasks[:1])
            metrics = run.learn(episodes + run.sample([run.restart(episodes[0], turn=2)]))
            run.sync()
            run.finish(metrics)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Seed 1 is evaluated at steps 0, 2 and 3, and seed 2 at 0 and 3. Seed 3 is still writing its step 2."""
    folder = tmp_path_factory.mktemp("runs")

    def train(name, *flags):
        runs.train(tiny_model(), folder / name, "--lr", 2e-5, *flags, env=None)

    quiz = ["--env", f"{HELPERS}/report_envs.py:Quiz", "--prompts-per-step", 4, "--log-episodes", 8, "--steps", 3]
    quiz += ["--eval-every", 3, "--eval-samples", 2, "--max-context-tokens", 2048]
    train("seed-1", *quiz, "--seed", 1, "--eval-every", 2)
    train("seed-2", *quiz, "--seed", 2)
    train("seed-3", *quiz, "--seed", 3)
    shutil.rmtree(folder / "seed-3" / "model")
    written = (folder / "seed-3" / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "seed-3" / "metrics.jsonl").write_text("".join(written[:2]) + written[2][:30])

    noise = ["--env", f"{runs.TOYS}:Noise", "--eval-every", 1, "--retokenize", "--max-logprob-gap", "inf"]
    train("changed", *noise, "--steps", 1)
    train("changed", *noise, "--steps", 3, "--eval-temperature", 0.5, "--clip-high", 0.3, "--allow-changes")
    train(DUEL, "--env", f"{HELPERS}/role_envs.py:Duel", "--steps", 1, "--eval-every", 1, "--max-turns", 5)
    endless = ["--env", f"{HELPERS}/report_envs.py:Endless", "--lr", 2e-5, "--steps", 1]
    train("cramped", *endless, "--max-turns", 50, "--max-context-tokens", 64)
    runs.call(train_with_restarts, runs.flags(tiny_model(), folder / "restarts", *endless, env=None))
    report.main([str(folder / name) for name in NAMES])
    return folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser, folder):
    file = folder / "seed-1" / "report.html"
    if not browser.js("location.href").startswith(file.as_uri()):
        browser.open(file)
    browser.choose(run=0, step="step-000001", low="", high="", **{"trained-run": 0})
    if browser.js("byId('axis').value") != "step":
        browser.choose(axis="step")
    yield browser
    assert browser.seen("Runtime.exceptionThrown") == []


def logged(folder, name, metric):
    return {row["step"]: row[metric] for row in read_metrics(folder / name) if metric in row}


def csv_of(page, title, setting):
    return [line for line in csv.DictReader(io.StringIO(page.saved(title, "csv"))) if line["setting"] == setting]


def traces_of(page, title, name):
    (traces,) = page.in_chart(title, ".plot", "e.data")
    return [trace for trace in traces if trace.get("meta", "").startswith(name)]


def test_finished_seeds_are_pooled_with_their_unscored_share_and_one_in_training_stands_apart(page, folder):
    finals = [logged(folder, name, "eval/reward")[3] for name in NAMES[:2]]
    finished, *_, going = page.table("final")
    assert finished[:3] == ["seed-{1,2}", "2", "step 3"]
    assert finished[4] == f"{fmean(finals):.3f} ± {stdev(finals) / 2**0.5:.3f} (40% not scored)"
    assert going[:3] == ["seed-3", "1", "step 0 (before training)"]
    assert "standard error" in page.each("#final tr:nth-child(2) td", "e.title")[4]
    assert "40% not scored at step 3" in page.table("runs")[0][3]


@pytest.mark.parametrize(("title", "metric"), [("Reward", "reward/mean"), ("Evaluation reward", "eval/reward")])
def test_each_point_is_the_mean_of_the_seeds_that_measured_its_step(page, folder, title, metric):
    seeds = [logged(folder, name, metric) for name in NAMES[:3]]
    measured = {step: [seed[step] for seed in seeds if step in seed] for step in seeds[0]}
    lines = csv_of(page, title, "seed-{1,2,3}")
    assert [(int(line["step"]), int(line["seeds"])) for line in lines] == [(x, len(y)) for x, y in measured.items()]
    assert [float(line["value"]) for line in lines] == pytest.approx([fmean(values) for values in measured.values()])


def test_no_line_joins_points_of_different_seeds_and_hover_says_what_each_is(page, folder):
    whole, partial = traces_of(page, "Evaluation reward", "seed-")
    assert whole["x"] == [0] and [y is not None for y in partial["y"]] == [True, False, True]
    assert "1 of 3 seeds: seed-1<br>40% not scored" in partial["text"][0]
    _, partial = traces_of(page, "Reward", "seed-")
    assert partial["x"] == [2, 3] and "± is one standard error over seeds" in partial["text"][0]
    ((*_, band),) = page.in_chart("Reward", ".plot", "e.data.map((trace) => trace.y)")
    second = [logged(folder, name, "reward/mean")[2] for name in NAMES[:2]]
    assert (band[0], band[-1]) == pytest.approx((max(second), min(second)))


def test_the_curves_are_the_same_in_any_order_of_the_runs(page, folder, tmp_path):
    def curves():
        found = []
        for axis in ("tokens", "step"):
            page.choose(axis=axis)
            found += [csv_of(page, title, "seed-{1,2,3}") for title in ("Reward", "Evaluation reward")]
        return found

    expected = curves()
    report.main([*(str(folder / name) for name in NAMES[2::-1]), "--out", str(tmp_path / "reversed.html")])
    page.open(tmp_path / "reversed.html")
    assert all(expected) and curves() == expected


def test_another_evaluation_temperature_breaks_the_curve(page):
    after, before = traces_of(page, "Evaluation reward", "changed")
    assert (before["x"], after["x"]) == ([0, 1], [2, 3])
    assert [trace["x"] for trace in traces_of(page, "Reward", "changed")] == [[1, 2, 3]]
    dashes = "e.layout.shapes.filter((shape) => shape.line.dash === 'dash').map((shape) => shape.x0)"
    assert [page.in_chart(title, ".plot", dashes) for title in ("Evaluation reward", "Reward")] == [[[1]], [[]]]
    assert "measure something else" in page.in_chart("Evaluation reward", ".notes")[0]
    assert page.table("runs")[3][3].endswith("step 2 → 3")
    assert "After step 1, --clip-high is 0.3. It was 0.2." in page.texts(".change")
    for earlier, is_warned in [(1, True), (2, False)]:
        page.choose(before=f"3/eval-00000{earlier}", after="3/eval-000003")
        assert ("cannot be compared" in page.texts("#changes")[0]) == is_warned


def test_a_chart_against_sampled_tokens_is_saved_as_csv(page, folder):
    page.choose(axis="tokens")
    assert [(int(line["tokens"]), float(line["value"])) for line in csv_of(page, "Reward", "changed")] == [
        (row["tokens/sampled_total"], row["reward/mean"]) for row in runs.metrics(folder / "changed")[1:]
    ]


def test_an_episode_of_a_tied_group_gave_no_gradient(page, folder):
    words = {}
    for step in (1, 2, 3):
        page.choose(step=f"step-00000{step}")
        for episode, word in zip(runs.episodes(folder / "seed-1", step), page.column(5), strict=True):
            words.setdefault(episode.messages[1]["content"], set()).add(word)
    assert words["Always?"] == words["Never?"] == {"no"} and "yes" in words[HOSTILE]
    page.choose(run=3)
    page.click_episode(page.column(5).index("yes"))
    assert page.texts("#tokens .trained") and "solid underline" in page.texts("#key")[0]
    page.choose(run=0)
    page.click_episode(page.column(5).index("no"))
    assert page.texts("#use") == ["This episode gave no gradient."] and not page.texts("#tokens .trained")


def test_a_filter_counts_the_episodes_that_were_not_logged_too(page, folder):
    earned = [line["reward"] for line in read_scores(folder / "seed-1") if line["step"] == 1]
    shown = sum(episode.usable and episode.reward == 0 for episode in runs.episodes(folder / "seed-1", 1))
    assert page.texts("#count") == ["8 of 16 episodes shown. The run logged 8 of the 16 whole."]
    page.choose(low="0", high="0")
    assert 0 < shown < earned.count(0)
    assert page.texts("#count")[0].startswith(
        f"{earned.count(0)} of 16 episodes match, and {shown} of those are shown."
    )


def test_tasks_show_their_questions_and_their_failures(page, folder):
    assert page.table("never") == [["12", "0", "–", "Never?"]]
    assert page.table("always") == [["12", "1", "–", "Always?"]]
    assert page.table("unscored") == [["12", "1", "9 failed", "Flaky?"]]
    page.choose(before="0/eval-000000", after="0/eval-000003")
    scores = {row[3]: row[1] for row in page.table("tasks")}
    assert (scores.pop("Broken?"), scores.pop("Down?")) == ("2 failed", "2 failed")
    assert fmean(map(float, scores.values())) == pytest.approx(logged(folder, "seed-1", "eval/reward")[3], abs=1e-3)
    assert "Count an item." in page.texts("#tools")[0]


def test_self_play_shows_rewards_by_role(page, folder):
    episodes = runs.episodes(folder / DUEL, 1)
    page.choose(run=4, before="4/eval-000000", after="4/eval-000001", **{"trained-run": 4})
    assert page.texts("#task-lists h3") == ["2 of 2 tasks with a reward for each of several roles"]
    for group, (_, rewards, _, _) in enumerate(page.table("by-role")):
        won = fmean(episode.role_rewards["first"] for episode in episodes if episode.group == group)
        shown = {role: float(reward) for role, reward in map(str.split, rewards.splitlines())}
        assert shown == pytest.approx({"first": won, "second": -won}, abs=1e-3)
    won = episodes[0].role_rewards["first"]
    assert page.column(2)[0] == f"first {won}\nsecond {-won}"
    assert page.texts(".message.sampled .quiet")[0].startswith("first · turn 1")
    assert {row[3] for row in page.table("tasks")} == {"first", "second"}
    final = dict(zip(page.texts("#final th"), page.table("final")[2], strict=True))
    assert final["eval/role/first/reward"] == f"{logged(folder, DUEL, 'eval/role/first/reward')[1]:.3f}"


def test_restarts_are_marked_and_are_in_no_statistic_of_their_task(page):
    page.choose(run=6, **{"trained-run": 6})
    assert page.column(3) == ["3"] * 4 + ["3\nrestarted"] * 4
    assert page.table("never") == [["4", "0", "–", "Go."]]
    page.click_episode(4)
    assert ["given by a restart" in text for text in page.texts("#tokens .turn > .quiet")] == [True, True, False]


def test_the_one_stop_reason_of_a_run_has_its_name(browser, folder):
    report.main([str(folder / "cramped")])
    browser.open(folder / "cramped" / "report.html")
    assert browser.in_chart("Stop reasons", ".legendtext") == ["context"]
    assert "It reached the context limit." in browser.texts("#conversation")[0]


def test_text_stays_text(page):
    page.choose(before="0/eval-000000", after="0/eval-000003")
    assert DUEL in page.texts("#runs .run-name") and HOSTILE in page.texts("#tasks td")
    assert page.texts("img") == [] and page.js("document.title") != "1"


def test_the_token_view_holds_each_turns_real_prompt_and_log_probs(page, folder):
    episodes = runs.episodes(folder / "changed", 1)
    for episode in episodes:
        seen = []
        for turn, span in zip(episode.turns, token_spans(episode), strict=True):
            assert seen[: span["kept"]] + span["prompt"] == turn.prompt_ids and bool(span["dropped"]) == turn.rewritten
            seen = turn.prompt_ids + span["ids"]
    rewritten = max(episodes, key=lambda episode: sum(turn.rewritten for turn in episode.turns))
    page.choose(run=3)
    page.click_episode(episodes.index(rewritten))
    logprobs = [logprob for turn in rewritten.turns for logprob in turn.logprobs]
    assert page.each("#tokens .reply", "Number(e.title.split(' ')[1])") == pytest.approx(logprobs, abs=1e-3)
    assert len(page.texts("#tokens .rewrite")) == sum(turn.rewritten for turn in rewritten.turns) > 0
    assert len(page.texts(".message")) == len(rewritten.messages)
    assert {"--retokenize false", "--retokenize true"} <= set(page.texts("#runs .chip"))


def test_a_constant_learning_rate_is_not_drawn_at_zero(page):
    page.choose(metric="policy/lr")
    assert page.each("#metric + .plot", "e.layout.yaxis.range") == [[0, 4e-5]]


def test_the_least_likely_token_is_one_key_away_and_shows_the_cursor(page):
    least = min(page.each("#tokens .reply", "Number(e.title.split(' ')[1])"))
    marks = "[e.title, getComputedStyle(e).outlineStyle]"
    assert page.each("#tokens .least", marks) == [[f"log-prob {least}", "dashed"]]
    page.js("byId('tokens').focus()")
    page.press("l")
    assert page.texts("#readout")[0].endswith(f"the least likely: log-prob {least}")
    assert page.each("#tokens .least", marks) == [[f"log-prob {least}", "solid"]]


def test_a_swipe_over_a_chart_scrolls_the_page(page):
    page.call("Emulation.setTouchEmulationEnabled", enabled=True)
    (box,) = page.in_chart(
        "Reward", ".plot", "(e.scrollIntoView({ block: 'center' }), e.getBoundingClientRect().toJSON())"
    )
    before = page.js("scrollY")
    x, y = box["x"] + 150, box["y"] + 150
    for kind, rise in [("touchStart", 0), *(("touchMove", 20 * move) for move in range(1, 6))]:
        page.call("Input.dispatchTouchEvent", type=kind, touchPoints=[{"x": x + rise / 4, "y": y - rise}])
    page.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
    page.js("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.call("Emulation.setTouchEmulationEnabled", enabled=False)
    assert page.js("scrollY") > before and page.in_chart("Reward", ".plot", "e.layout.xaxis.autorange") == [True]


def test_back_returns_the_focus_to_what_was_opened(page, tmp_path):
    opener = page.js(
        "(() => { const e = document.querySelector('#tasks button'); e.focus(); e.click(); return e.id; })()"
    )
    assert page.js("document.activeElement.id") == "episode-0"
    page.js("new Promise((done) => { addEventListener('popstate', () => done()); history.back(); })")
    assert page.js("document.activeElement.id") == opener

    page.js("byId('high').focus()")
    page.press("Tab", "ArrowDown")
    (tmp_path / "other.html").write_text("another page")
    page.open(tmp_path / "other.html")
    with page.waiting_for("Page.loadEventFired"):
        page.js("history.back()")
    assert page.js("document.activeElement.id") == "episode-1"


def test_the_runs_of_earlier_releases_open_and_each_of_many_has_a_colour_and_a_place_in_a_saved_legend(
    browser, tmp_path
):
    releases = ROOT / "tests" / "releases"
    commits = ("8d6a730", "0e4f9e4", "0fa586f")
    folders = [shutil.copytree(releases / commit / "run", tmp_path / commit) for commit in commits]
    folders += [shutil.copytree(folders[0], tmp_path / f"again-{number}") for number in range(27)]
    report.main([*map(str, folders), "--tokenizer", str(releases / "model")])
    browser.open(folders[0] / "report.html")
    assert len(set(browser.each("#runs .dot", "e.style.background"))) == 30
    svg = ElementTree.fromstring(browser.saved("Reward", "svg"))
    entries = [one for one in svg.iter() if one.get("class") == "traces"]
    assert len(entries) == 30 and "step" in "".join(svg.itertext())
    (frame,) = [one[0] for one in svg.iter() if one.get("class") == "legend"]
    lowest = float(entries[-1].get("transform").strip(")").split(",")[1])
    assert lowest < float(frame.get("height")) < float(svg.get("height"))
    for run, lacks_scores in enumerate([True, True, False]):
        browser.choose(run=run, step="step-000002", **{"trained-run": run})
        assert browser.texts("#tokens .reply") and set(browser.column(5)) == {"?"}
        assert ("only its logged episodes" in browser.texts("#solving")[0]) == lacks_scores
    assert browser.seen("Runtime.exceptionThrown") == []
