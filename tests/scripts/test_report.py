"""The HTML report, in headless Chromium."""

import html
import json
import re
import shutil
import subprocess
import sys

import pytest
import report
import runs
from runs import train, write_jsonl

from verbatim.report.reading import spread
from verbatim.report.tokens import token_spans
from verbatim.user_error import UserError

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- @SCRIPT@ &amp;'
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
# It runs after the page's own script, acts as a reader would, and leaves what it saw in the page.
READER = """
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent);
const choose = (id, value, event) => { byId(id).value = value; byId(id).dispatchEvent(new Event(event)); };
const seen = { flags: texts("#runs .chip"), titles: texts("#charts h3"), curves: all(".plot")[0].data.map((t) => t.y) };
seen.lines = all(".plot")[0].querySelectorAll(".js-line").length;
choose("run", 1, "change");
choose("step", "step-000002", "change");
choose("group", 1, "change");
seen.inGroup = all("#list tr[tabindex]").length;
choose("low", LOW, "input");
seen.inRange = all("#list tr[tabindex]").length;
all("#list tr[tabindex]")[0].click();
seen.conversation = texts(".message");
seen.logprobs = all("#tokens .trained").map((element) => Number(element.title.split(" ")[1]));
seen.rewrites = all(".rewrite").length;
seen.injected = all("img").length + (document.title === "1");
document.body.replaceChildren(make("pre", {}, JSON.stringify(seen)));
"""


@pytest.fixture(scope="module")
def two_runs(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = ["--data", write_jsonl(folder / "rows.jsonl", [{"text": HOSTILE}])]
    train(tiny_model(), folder / "<img src=x>", *data, "--eval-every", 2, "--eval-tasks", 1, "--eval-data", data[1])
    train(tiny_model(), folder / "live", *data, "--retokenize", "--max-logprob-gap", "inf")
    shutil.rmtree(folder / "live" / "model")
    with (folder / "live" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward/me')
    return folder / "<img src=x>", folder / "live"


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_reader_sees_curves_and_episodes_and_text_stays_text(two_runs, tmp_path):
    file = tmp_path / "report.html"
    report.main([*map(str, two_runs), "--out", str(file)])
    group = [episode for episode in runs.episodes(two_runs[1], 2) if episode.group == 1]
    best = max(group, key=lambda episode: episode.reward)
    with file.open("a") as page:
        page.write(f"<script>{READER.replace('LOW', str(best.reward))}</script>")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    command = [BROWSER, *options, f"--user-data-dir={tmp_path}/profile", file.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen = json.loads(html.unescape(re.findall("<body><pre>(.*)</pre>", dom)[0]))

    assert {"--retokenize false", "--retokenize true"} <= set(seen["flags"]) and "--seed 0" not in seen["flags"]
    assert {"Reward", "Evaluation reward", "Entropy", "Stop reasons", "Seconds per phase"} <= set(seen["titles"])
    assert seen["lines"] == 2 and seen["curves"][0] == [row["reward/mean"] for row in runs.metrics(two_runs[0])[1:]]
    assert (seen["inGroup"], seen["inRange"], seen["injected"]) == (4, 1, 0)
    assert seen["conversation"][0] == f"user{HOSTILE}" and len(seen["conversation"]) == len(best.messages)
    assert seen["logprobs"] == pytest.approx([logprob for turn in best.turns for logprob in turn.logprobs], abs=1e-3)
    assert seen["rewrites"] == sum(turn.rewritten for turn in best.turns) > 0


def test_the_token_view_holds_each_turns_real_prompt(two_runs):
    episodes = runs.episodes(two_runs[1], 1)
    assert any(turn.rewritten for episode in episodes for turn in episode.turns)
    for episode in episodes:
        seen = []
        for turn, span in zip(episode.turns, token_spans(episode), strict=True):
            assert seen[: span["kept"]] + span["prompt"] == turn.prompt_ids and bool(span["dropped"]) == turn.rewritten
            seen = turn.prompt_ids + span["ids"]


def test_a_long_run_shows_evenly_spaced_steps():
    assert [spread(list(range(9)), count) for count in (0, 1, 3, -1)] == [[], [8], [0, 4, 8], list(range(9))]


def test_without_plotly_the_error_says_what_to_install(two_runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(UserError, match="pip install plotly"):
        report.main([str(two_runs[0])])


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a run folder"):
        report.main([str(tmp_path)])
