"""A reader uses the report in headless Chromium, with real keys and a real Back. The runs are written by hand."""

import base64
import io
import json
import random

import pytest
import report
from browser import BROWSER, TOKENIZER, chromium, encode, episode, write_run
from PIL import Image

from episode import Context, Episode
from verbatim.user_error import UserError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]

GAP = "Log-prob gap, trainer to sampler"
HOSTILE = '</script><img src=x onerror="document.title=1">'
LONG_NAME = "second_run_with_a_name_that_is_far_too_long_for_a_phone_" + "x" * 20
WIDE_TEXT = "中文 é 🙂 ok"
RED, PHOTO, MISSING, CORRUPT = (digit * 32 for digit in "abcd")


def agent_episode():
    """Its second prompt parts from the first inside a character: 中 and 丫 share two of their three bytes."""
    first = episode(0, 0, question="go 中")
    second = episode(0, 1, question="go 丫")
    second.turns[0].rewritten = True
    turns = first.turns + second.turns
    contexts = [Context(0, 1), Context(2, 3)]
    return Episode(0, "agent", "done", first.messages + second.messages, turns=turns, contexts=contexts)


def picture_episode(*names):
    made = episode(1, 1, question="look" + "<s>" * 200)
    made.messages[0]["content"] = [{"type": "text", "text": HOSTILE}]
    made.messages[0]["content"] += [{"type": "image", "image": name} for name in names]
    return made


def evaluation(rewards):
    """`rewards` has a list for each task's name. None stands for an episode that failed."""
    episodes = []
    for group, (name, samples) in enumerate(rewards.items()):
        for reward in samples:
            stop_reason = "error" if reward is None else "done"
            episodes.append(episode(group, reward or 0, task={"q": name}, task_id=name, stop_reason=stop_reason))
    return episodes


def curve_rows():
    rows = []
    for step in range(1, 11):
        row = {"step": step, "reward/mean": step / 10, "policy/entropy": 1 / step}
        row |= {"policy/logprob_gap": 0.021 + step * 0.0025, "env/sql/reward": step / 10, "env/sql/reward/count": 4}
        row |= {"env/sql/valid": step / 20, "env/sql/valid/count": 4}
        rows.append(row)
    rows[-1] |= {"eval/reward": 0.9996, "eval/env/sql/valid": 0.75, "eval/env/sql/pass@1": 1}
    return rows


def first_run(folder):
    rows = curve_rows()
    for row, norm in zip(rows, [1, 2, 3, None, 5, None, 7, 8, 9, 8], strict=True):
        row["policy/grad_norm"] = norm
    facts = {"task": {"question": HOSTILE, "table": "wide_" * 40}, "metrics": {"valid": 1, "rows": 1234.5}}
    mixed = [
        episode(0, 0.9996, [WIDE_TEXT, "again"], question="naïve 日本", **facts),
        episode(0, 1234),
        episode(1, 0),
        episode(1, 0.99996),
        episode(2, 0, stop_reason="error", error="The env raised."),
        episode(2, 0, replies=[], stop_reason="context"),
    ]
    episodes = {
        "step-000001": mixed,
        "step-000002": [episode(group, group, ["hello\n" * 30] * 4) for group in (0, 1)],
        "step-000003": [agent_episode(), picture_episode(RED, PHOTO, RED, MISSING, CORRUPT, "../outside")],
        "step-000011": [episode(0, 1)],
        "eval-000000": evaluation({"up": [0, 1], "down": [1, 1], "flat": [1, None], "lost": [1], "gone": [0]}),
        "eval-000010": evaluation({"flat": [1, 1], "up": [1, 1], "down": [0, 0.5], "lost": [None]}),
    }
    write_run(folder, rows, episodes)
    Image.new("RGB", (40, 30), "red").save(folder / "images" / f"{RED}.png")
    Image.linear_gradient("L").resize((1600, 800)).save(folder / "images" / f"{PHOTO}.jpg")
    Image.new("RGB", (8, 8), "blue").save(folder / "outside.png")
    (folder / "images" / f"{CORRUPT}.png").write_text("no picture")
    return folder


def second_run(folder):
    pairs = [episode(place // 2, reward) for place, reward in enumerate([1, 1, 0, 1, 1, 0, 0, 1])]
    episodes = {
        "step-000001": [episode(0, 1)],
        "step-000002": pairs,
        "step-000006": [picture_episode(RED)],
        "eval-000010": evaluation({"down": [1], "up": [0]}),
    }
    write_run(folder, curve_rows(), episodes, data="/a/long/path" * 12)
    Image.new("RGB", (40, 30), "red").save(folder / "images" / f"{RED}.png")
    return folder


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    report.main([str(first_run(folder / "first")), str(second_run(folder / LONG_NAME))])
    return folder / "first" / "report.html"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser, file):
    """The report of the two runs, at the first step of the first. It is loaded again only if a test has left it."""
    if not browser.js("location.href").startswith(file.as_uri()):
        browser.open(file)
    browser.choose(run=0, step="step-000001", low="", high="")
    yield browser
    assert browser.seen("Runtime.exceptionThrown") == []
    requested = [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")]
    assert [url for url in requested if not url.startswith(("file:", "data:"))] == []


def test_after_back_the_controls_and_the_page_agree(page, tmp_path):
    page.choose(run=1, step="step-000002", low="1", metric="policy/entropy")
    page.click_episode(2)
    (tmp_path / "other.html").write_text("another page")
    page.open(tmp_path / "other.html")
    with page.waiting_for("Page.loadEventFired"):
        page.js("history.back()")
    page.js("new Promise((done) => setTimeout(done))")  # Chromium refills controls just after the page has loaded.
    assert page.each("#metric, #run, #step, #low", "e.value") == ["policy/entropy", "1", "step-000002", "1"]
    assert page.column(1) == ["0", "0", "1", "2", "3"]
    assert page.texts("#list .chosen td")[0] == "1"
    assert page.each("#metric + .plot", "e.data[0].y") == [[1 / step for step in range(1, 11)]]


def test_a_gradient_that_was_not_recorded_is_not_guessed(page):
    assert page.column(5) == ["?"] * 6
    assert page.texts("#use") == ["The run has not recorded whether this episode gave a gradient."]
    assert page.texts("#tokens .reply") and not page.texts("#tokens :is(.trained, .untrained)")


def test_an_unscored_episode_is_in_no_range_of_rewards(page):
    assert page.column(4) == ["done"] * 4 + ["error", "context"]
    page.choose(low="0", high="0")
    assert page.column(4) == ["done"]


def test_rewards_are_not_rounded_to_other_numbers(page):
    assert page.column(2) == ["0.9996", "1234", "0", "0.99996", "–", "–"]
    assert page.texts("#runs td")[3] == "0.9996step 10"
    assert page.table("final")[0][4] == "0.9996"
    assert "reward 0.9996" in page.texts(".message.sampled")[1]


@pytest.mark.parametrize(("low", "high"), [(0.021, 0.049), (8e-7, 3e-5), (1e-7, 0.04), (0.003, 0.04), (0, 0)])
def test_the_gap_axis_has_complete_numbers_in_any_range(page, low, high):
    """The rows are swapped in the page, since to load a page for each range would take seconds."""
    rows = [{"step": 1, "gap": low}, {"step": 2, "gap": high}]
    run = {"rows": rows, "changes": [], "evaluation_breaks": []}
    page.js(f"settings.push({{ name: 'gaps', runs: [runs.push({json.dumps(run)}) - 1] }})")
    page.js("plot(metricMenu.parentElement, ['gap'], true); runs.pop(); settings.pop()")
    ticks = [float(text.replace("−", "-")) for text in page.texts("#metric + .plot .ytick")]
    assert len(ticks) >= 3 and ticks == sorted(set(ticks))
    assert any(low <= tick <= high for tick in ticks)


def test_the_gap_chart_is_numbered_between_two_and_five_hundredths(page):
    ticks = [float(text) for text in page.in_chart(GAP, ".ytick")]
    assert len([tick for tick in ticks if 0.02 < tick < 0.05]) >= 2


def test_a_nan_breaks_its_line_and_a_lone_point_still_shows(page):
    widths = page.in_chart("Gradient norm", ".scatterlayer .js-line", "e.getBBox().width")
    assert [round(2 * width / widths[0]) for width in widths if width] == [2, 3]  # steps 1 to 3, and 7 to 10
    assert len([width for width in page.in_chart("Gradient norm", ".point", "e.getBBox().width") if width]) == 1


def test_equal_curves_both_show_and_the_legend_names_their_runs(page):
    assert page.in_chart("Reward", ".run-name") == ["first", LONG_NAME]
    assert page.in_chart("Gradient norm", ".run-name") == ["first"]
    pixels = page.screenshot("#charts .card:first-child .plot").getcolors(maxcolors=1_000_000)
    count_of = {colour: count for count, colour in pixels}
    for dot in page.in_chart("Reward", ".dot", r"e.style.background.match(/\d+/g).map(Number)"):
        assert count_of.get(tuple(dot), 0) > 100


def test_a_character_that_spans_tokens_is_whole(page):
    assert "\ufffd" in TOKENIZER.decode(encode(WIDE_TEXT)[0])
    assert page.texts("#tokens .ids") == [f"naïve 日本{WIDE_TEXT}", "naïve 日本again"]
    assert len(page.texts("#tokens .reply")) == len(encode(WIDE_TEXT) + encode("again"))


def test_the_keyboard_reaches_a_conversation_and_each_log_prob(page):
    page.choose(step="step-000002")
    page.js("byId('high').focus()")
    page.press("Tab", "ArrowDown", "ArrowUp", "Tab")
    assert page.js("document.activeElement.id") == "conversation"
    assert page.texts("#list .chosen td")[0] == "0"
    page.press("Tab")
    logprobs = []
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "ArrowLeft", "End", "ArrowUp"):
        page.press(key)
        logprobs.append(float(page.texts("#readout")[0].split("log-prob ")[1]))
    last = len(encode("hello\n" * 30)) / 1000
    assert logprobs == pytest.approx([-1.001, -1.002, -2.001, -1 - last, -4 - last, -4.001])


def test_the_arrow_keys_choose_an_episode(page):
    page.js("byId('high').focus()")
    page.press("Tab", "ArrowDown")
    assert "reward 1234" in page.texts("#conversation")[0]


def test_a_phone_does_not_scroll_sideways(page):
    page.resize(360)
    try:
        page.js("document.querySelector('details').open = true")
        for step in ("step-000001", "step-000003"):
            page.choose(step=step)
            page.click_episode(1)
            assert page.js("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
            assert set(page.each(".scrolls, .card:has(#list, #tasks)", "e.scrollWidth - e.clientWidth")) == {0}
    finally:
        page.resize(1400)


@pytest.mark.parametrize("width", [360, 760])
def test_a_narrow_window_shows_the_scores_and_the_chosen_tokens_log_prob(page, width):
    page.resize(width, height=500)
    try:
        assert max(page.each("#final td, #runs td", "e.getBoundingClientRect().right")) <= width
        page.choose(step="step-000002")
        page.js("scrollTo(0, 0); byId('tokens').focus({ preventScroll: true })")
        page.press("ArrowRight")
        token, readout = page.each("#tokens .current, #readout", "e.getBoundingClientRect().toJSON()")
        assert 0 <= token["top"] < token["bottom"] <= readout["top"] and readout["bottom"] <= 500
    finally:
        page.resize(1400)


def test_a_map_keeps_its_columns(page):
    page.js("document.querySelector('.message').append(...['i.i.', 'WHWH'].map((row) => make('span', {}, row)))")
    narrow, wide = page.each(".message > span", "e.getBoundingClientRect().width")
    assert narrow == pytest.approx(wide, abs=0.1)


def test_changing_the_run_keeps_the_step_or_takes_the_nearest(page):
    for step, expected in [("step-000002",) * 2, ("step-000011", "step-000006"), ("eval-000000", "eval-000010")]:
        page.choose(run=0, step=step)
        page.choose(run=1)
        assert page.js("byId('step').value") == expected


def test_the_next_episode_opens_at_its_top(page):
    page.choose(step="step-000002")
    assert page.each(".scrolls", "(e.scrollTop = 300, e.scrollTop)") == [300, 300]
    page.click_episode(1)
    assert page.each(".scrolls", "e.scrollTop") == [0, 0]


def test_an_episode_shows_its_task_and_the_envs_metrics(page):
    assert page.texts("#task > *") == ["question", HOSTILE, "table", "wide_" * 40]
    assert page.texts("#env-metrics > *") == ["valid", "1", "rows", "1234.5"]
    assert page.texts("img") == []


def test_each_of_the_envs_metrics_has_a_chart(page):
    assert [title for title in page.texts("#charts h3") if title.startswith("env/")] == ["env/sql/valid"]
    (curves,) = page.in_chart("env/sql/valid", ".plot", "e.data.map((trace) => [trace.name, trace.y])")
    assert page.in_chart("env/sql/valid", ".legendtext") == ["training", "evaluation"]
    assert page.in_chart("env/sql/valid", ".run-name") == ["first", LONG_NAME]
    assert curves[:2] == [["training", [step / 20 for step in range(1, 11)]], ["evaluation", [0.75]]]


def test_two_evaluations_are_compared_task_by_task(page):
    def table():
        return page.each("#tasks tr:has(td)", "[...e.cells].map((cell) => cell.textContent).join(' ')")

    assert table() == [
        '1 1 failed – {"q": "lost"}',
        '1 0.25 -0.75 {"q": "down"}',
        '0.5 1 +0.5 {"q": "up"}',
        '1 (1 failed) 1 0 {"q": "flat"}',
    ]
    assert page.texts("#changes")[0].startswith("1 better, 1 worse, 1 the same, 2 not scored in both.")
    page.js("byId('after-1').click()")
    assert page.column(2) == ["0", "0.5"] and page.texts("#task dd") == ["down"]
    page.js("new Promise((done) => { addEventListener('popstate', () => done()); history.back(); })")
    assert page.js("byId('step').value") == "step-000001" and len(page.column(1)) == 6

    page.choose(before="0/eval-000010", after="1/eval-000010")
    assert table() == ['1 failed – – {"q": "lost"}', '1 0 -1 {"q": "up"}', '0.25 1 +0.75 {"q": "down"}']


def test_a_score_leads_to_its_episodes_even_if_the_browser_ignores_the_change_of_address(page):
    page.choose(before="0/eval-000000", after="0/eval-000010")
    page.js("history.pushState = () => {}; byId('after-1').click()")
    page.js("delete history.pushState")
    assert page.column(2) == ["0", "0.5"] and page.texts("#task dd") == ["down"]


def test_an_agents_contexts_are_divided(page):
    page.choose(step="step-000003")
    classes = page.each("#conversation :is(.message, .context)", "e.className")
    assert classes == ["message", "message sampled", "rewrite context", "message", "message sampled"]
    assert page.texts("#tokens .ids") == ["go 中hello", "丫hello"]


def test_pictures_are_thumbnails_and_each_is_in_the_file_once(page, file):
    page.choose(step="step-000003")
    page.click_episode(1)
    page.js("Promise.all([...document.images].map((image) => image.decode()))")
    assert page.each("img", "[e.naturalWidth, e.naturalHeight]") == [[40, 30], [320, 160], [40, 30]]
    red = page.each("img", "e.src")[0]
    assert Image.open(io.BytesIO(base64.b64decode(red.split(",")[1]))).getpixel((0, 0)) == (255, 0, 0)
    assert file.read_text().count(red) == 1
    missing, corrupt, misnamed = page.texts(".no-picture")
    assert f"no images/{MISSING}.png" in missing and "cannot be read" in corrupt and "32 hex digits" in misnamed
    assert page.texts(".message")[0].startswith(f"user{HOSTILE}")
    assert page.texts(".repeats") == ["<s> × 200"]


def test_long_episodes_and_their_pictures_stay_under_20_mb_and_the_page_says_what_is_left_out(browser, tmp_path):
    names = [f"{number:032x}" for number in range(96)]
    episodes = [picture_episode(name) for name in names]
    for one in episodes:
        one.messages.append({"role": "tool", "content": "a row of a table\n" * 12_000})
    logged = {f"step-00000{step + 1}": episodes[step::3] for step in range(3)}
    run = write_run(tmp_path / "long", curve_rows()[:3], logged)
    for name in names:
        Image.frombytes("L", (128, 128), random.Random(name).randbytes(128 * 128)).save(run / "images" / f"{name}.png")
    report.main([str(run), "--episodes", "-1"])
    assert (run / "report.html").stat().st_size > 24e6
    report.main([str(run)])
    assert 19.5e6 < (run / "report.html").stat().st_size < 20e6

    browser.open(run / "report.html")
    for step in logged:
        browser.choose(step=step)
        shown = len(browser.column(1))
        assert shown >= 20 and f"has {32 - shown} more that did not fit" in browser.texts("#count")[0]
        assert len(browser.texts("img")) == 1
    with pytest.raises(UserError, match="even with no episodes"):
        report.main([str(run), "--max-mb", "1"])


def test_the_curves_of_a_very_long_run_are_thinned_to_fit(browser, tmp_path):
    padding = {f"time/part{number}": 0.123456789 for number in range(80)}
    rows = [{"step": step, "reward/mean": step, **padding} for step in range(1, 3001)]
    rows[1234]["reward/mean"] = None
    run = write_run(tmp_path / "long", rows, {})
    report.main([str(run), "--max-mb", "7"])
    assert (run / "report.html").stat().st_size < 7e6
    browser.open(run / "report.html")
    (values,) = browser.in_chart("Reward", ".plot", "e.data[0].y")
    assert (values[0], values[-1]) == (1, 3000) and None in values
    assert "one step in" in browser.texts("#thinned")[0]
