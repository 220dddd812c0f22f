"""A reader compares real runs in headless Chromium: seeds, costs, tasks, saved charts, touch and focus."""

import csv
import io
import shutil
from statistics import fmean, stdev
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
import report
import runs
from browser import BROWSER, chromium
from tiny import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]
NAMES = ["seed-1", "seed-2", "changed", "duel"]

ROLES = ROOT / "tests" / "helpers" / "role_envs.py"


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    common = [
        "--env",
        f"{ROLES}:Mixed",
        "--prompts-per-step",
        4,
        "--lr",
        2e-5,
        "--log-episodes",
        3,
    ]
    common += ["--eval-every", 2, "--eval-samples", 4, "--max-context-tokens", 2048]

    def train(name, *flags):
        runs.train(tiny_model(), folder / name, *common, *flags, env=None)

    train("seed-1", "--seed", 1)
    train("seed-2", "--seed", 2)
    train("changed", "--steps", 1)
    train("changed", "--clip-high", 0.3, "--allow-changes")
    train(
        "duel",
        "--env",
        f"{ROLES}:Duel",
        "--steps",
        1,
        "--eval-every",
        0,
        "--log-episodes",
        -1,
    )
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
    browser.choose(run=0, step="step-000001", axis="step")
    yield browser
    assert browser.seen("Runtime.exceptionThrown") == []


def rows_of(page, table):
    return page.each(f"#{table} tr:has(td)", "[...e.cells].map((cell) => cell.textContent)")


def of_seeds(folder, metric, step):
    return [runs.metrics(folder / name)[step][metric] for name in NAMES[:2]]


def saved(page, title, form):
    """What the chart's button would download."""
    catch = "HTMLAnchorElement.prototype.click = function () { done(this.href); };"
    page.js(f"window.saving = new Promise((done) => {{ {catch} }}); 0")
    page.in_chart(title, f".{form}", "e.click()")
    return unquote(page.js("saving").partition(",")[2])


def test_seeds_are_one_setting_with_a_band_and_a_standard_error(page, folder):
    finals = of_seeds(folder, "eval/reward", 2)
    name, seeds, _, _, score, _ = rows_of(page, "final")[0]
    assert (name, seeds, score) == ("seed-{1,2}", "2", f"{fmean(finals):.3f} ± {stdev(finals) / 2**0.5:.3f}")
    ((mean, *_, band),) = page.in_chart("Reward", ".plot", "e.data.map((trace) => trace.y)")
    first = of_seeds(folder, "reward/mean", 1)
    assert (mean[0], band[0], band[-1]) == pytest.approx((fmean(first), max(first), min(first)))


def test_a_chart_against_sampled_tokens_is_saved_as_csv_and_svg(page, folder):
    page.choose(axis="tokens")
    lines = [line for line in csv.DictReader(io.StringIO(saved(page, "Reward", "csv"))) if line["setting"] == "changed"]
    rows = runs.metrics(folder / "changed")[1:]
    assert [(int(line["tokens"]), float(line["value"])) for line in lines] == [
        (row["tokens/sampled_total"], row["reward/mean"]) for row in rows
    ]
    texts = "".join(ElementTree.fromstring(saved(page, "Reward", "svg")).itertext())
    assert "sampled tokens" in texts and "seed-{1,2}" in texts


def test_tasks_are_scored_from_all_samples_and_one_that_failed_says_so(page, folder):
    rows = {row[3]: row for row in rows_of(page, "tasks")}
    assert rows['{"kind": "breaks"}'][:2] == ["failed", "failed"]
    rewards = [float(row[1]) for row in rows.values() if row[1] != "failed"]
    assert fmean(rewards) == pytest.approx(runs.metrics(folder / "seed-1")[2]["eval/reward"], abs=1e-3)
    assert [rows_of(page, kind) for kind in ("never", "always")] == [
        [["8", "0", '{"kind": "never"}']],
        [["8", "1", '{"kind": "always"}']],
    ]


def test_the_page_shows_changed_flags_unlogged_episodes_tools_and_roles(page):
    assert page.texts(".change") == ["After step 1, --clip-high is 0.3. It was 0.2."]
    assert page.texts("#count")[0].startswith("3 of 16 episodes.")
    assert "Count an item." in page.texts("#tools")[0]
    page.choose(run=3)
    assert page.texts(".message.sampled .quiet")[0].startswith("first · turn 1")
    assert {"first", "second"} <= set(page.texts("#roles dt"))


def test_a_constant_learning_rate_is_not_drawn_at_zero(page):
    page.choose(metric="policy/lr")
    assert page.each("#metric + .plot", "e.layout.yaxis.range") == [[0, 4e-5]]


def test_the_least_likely_token_is_marked_and_one_key_away(page):
    least = min(page.each("#tokens .reply", "Number(e.title.split(' ')[1])"))
    assert page.each("#tokens .least", "e.title") == [f"log-prob {least}"]
    page.js("byId('tokens').focus()")
    page.press("l")
    assert page.texts("#readout")[0].endswith(f"log-prob {least}")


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


def test_many_runs_differ_in_colour_and_the_runs_of_earlier_releases_open(browser, tmp_path):
    releases = ROOT / "tests" / "releases"
    commits = ("8d6a730", "0e4f9e4", "0fa586f")
    folders = [shutil.copytree(releases / commit / "run", tmp_path / commit) for commit in commits]
    folders += [shutil.copytree(folders[0], tmp_path / f"again-{number}") for number in range(7)]
    report.main([*map(str, folders), "--tokenizer", str(releases / "model")])
    browser.open(folders[0] / "report.html")
    assert len(set(browser.each("#runs .dot", "e.style.background"))) == 10
    for run, lacks_scores in enumerate([True, True, False]):
        browser.choose(run=run, step="step-000002", **{"trained-run": run})
        assert browser.texts("#tokens .reply")
        assert ("only its logged episodes" in browser.texts("#solving")[0]) == lacks_scores
    assert browser.seen("Runtime.exceptionThrown") == []
