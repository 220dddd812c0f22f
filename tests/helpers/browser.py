"""Opening the report in Chromium."""

import base64
import io
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import report
from PIL import Image
from tiny import make_tokenizer

from episode import Context, Episode, Turn
from verbatim.run.record import Record

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TOKENIZER = make_tokenizer()
HOSTILE = '</script><img src=x onerror="document.title=1">'
LONG_NAME = "second_run_with_a_name_that_is_far_too_long_for_a_phone_" + "x" * 20
WIDE_TEXT = "中文 é 🙂 ok"
RED, PHOTO, MISSING, CORRUPT = (digit * 32 for digit in "abcd")
KEY_CODES = {"Tab": 9, "End": 35, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40, "l": 76}


class Browser:
    """One tab, driven by the DevTools protocol over a pair of pipes."""

    def __init__(self, process):
        self.process = process
        self.sent = 0
        self.unread = b""
        self.events = []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")
        self.resize(1400)

    def receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium has ended."
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.sent += 1
        request = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while self.receive().get("id") != self.sent:
            pass
        return self.events[-1]["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    @contextmanager
    def waiting_for(self, method):
        before = len(self.seen(method))
        yield
        while len(self.seen(method)) == before:
            self.receive()

    def open(self, file):
        with self.waiting_for("Page.loadEventFired"):
            self.call("Page.navigate", url=file.as_uri())

    def js(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => {expression})")

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def column(self, number):
        return self.texts(f"#list td:nth-child({number})")

    def choose(self, **values):
        for id, value in values.items():
            self.js(f"byId('{id}').value = {json.dumps(value)}")
            for event in ("input", "change"):
                self.js(f"byId('{id}').dispatchEvent(new Event('{event}', {{ bubbles: true }}))")

    def click_episode(self, place):
        self.js(f"document.querySelectorAll('#list tr[tabindex]')[{place}].click()")

    def press(self, *keys):
        for key in keys:
            for kind in ("rawKeyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key])

    def resize(self, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    def in_chart(self, title, selector, expression="e.textContent"):
        place = self.texts("#charts h3").index(title) + 1
        return self.each(f"#charts .card:nth-child({place}) {selector}", expression)

    def screenshot(self, selector):
        (box,) = self.each(selector, "e.getBoundingClientRect().toJSON()")
        clip = dict(x=box["x"], y=box["y"] + self.js("scrollY"), width=box["width"], height=box["height"], scale=1)
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return Image.open(io.BytesIO(base64.b64decode(shot["data"]))).convert("RGB")


@contextmanager
def chromium(profile):
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
    # Back then loads the page again, which is when a browser refills its controls.
    options += ["--disable-features=BackForwardCache"]
    # The tests are faster than a reader, and Chromium would ignore changes of address beyond 200 in ten seconds.
    options += ["--disable-ipc-flooding-protection"]
    options += ["--hide-scrollbars", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
    # Chromium reads the protocol from descriptor 3 and writes it to 4. `timeout` ends a browser that hangs.
    command = ["sh", "-c", 'exec timeout 600 "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", BROWSER, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def episode(group, reward, replies=("hello",), question="What is the answer", finish="stop", **fields):
    """In turn t, the log-prob of token n is -(t + n / 1000), both counted from 1."""
    made = Episode(group, "sql", **{"stop_reason": "done", **fields})
    seen = []
    for number, reply in enumerate(replies, 1):
        made.messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        ids = encode(reply)
        logprobs = [-(number + place / 1000) for place in range(1, len(ids) + 1)]
        made.turns.append(Turn.of(seen + encode(question), ids, logprobs, finish))
        seen = made.turns[-1].prompt_ids + ids
    if made.turns:
        made.turns[-1].reward = reward
    return made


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


def counts(count, trained, failed=0, skipped=0):
    return {"episode/count": count, "episode/trained": trained, "episode/failed": failed, "episode/skipped": skipped}


def write_run(folder, rows, episodes, **flags):
    (folder / "episodes").mkdir(parents=True)
    (folder / "images").mkdir()
    TOKENIZER.save_pretrained(folder / "model")
    (folder / "model" / "config.json").write_text("{}")
    flags = {"model": "tiny", "env": "sql", "prompts_per_step": 2, "group_size": 2, **flags}
    Record(folder, None, "train_grpo", "train_grpo", "2026-01-01T00:00:00", folder.name, flags, [], list(flags)).write()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, logged in episodes.items():
        (folder / "episodes" / f"{name}.jsonl").write_text("".join(one.to_json() + "\n" for one in logged))
    return folder


def curve_rows():
    rows = []
    for step in range(1, 11):
        row = {"step": step, "reward/mean": step / 10, "policy/entropy": 1 / step, **counts(4, 4)}
        row |= {"policy/logprob_gap": 0.021 + step * 0.0025, "env/sql/reward": step / 10, "env/sql/reward/count": 4}
        row |= {"env/sql/valid": step / 20, "env/sql/valid/count": 4}
        rows.append(row)
    rows[-1] |= {"eval/reward": 0.9996, "eval/env/sql/valid": 0.75, "eval/env/sql/pass@1": 1}
    return rows


def first_run(folder):
    rows = curve_rows()
    rows[0] |= counts(6, 3, failed=1, skipped=1)
    for row, norm in zip(rows, [1, 2, 3, None, 5, None, 7, 8, 9, 8], strict=True):
        row["policy/grad_norm"] = norm
    facts = {"task": {"question": HOSTILE, "table": "wide_" * 40}, "metrics": {"valid": 1, "rows": 1234.5}}
    mixed = [
        episode(0, 0.9996, [WIDE_TEXT, "again"], question="naïve 日本", **facts),
        episode(0, 1234),
        episode(1, 0),
        episode(1, 0.99996, finish="length"),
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
    write_run(folder, rows, episodes, overlong_filter=True)
    Image.new("RGB", (40, 30), "red").save(folder / "images" / f"{RED}.png")
    Image.linear_gradient("L").resize((1600, 800)).save(folder / "images" / f"{PHOTO}.jpg")
    Image.new("RGB", (8, 8), "blue").save(folder / "outside.png")
    (folder / "images" / f"{CORRUPT}.png").write_text("no picture")
    return folder


def second_run(folder):
    """Its steps 2 and 5 were refilled. All of step 2 is logged, and only part of step 5."""
    rows = curve_rows()
    rows[1] |= counts(8, 4)
    rows[4] |= counts(8, 4)
    rows[5] |= {"policy/skipped_updates": 1}
    refilled = [episode(place // 2, reward) for place, reward in enumerate([1, 1, 0, 1, 1, 0, 0, 1])]
    episodes = {
        "step-000001": [episode(0, 1)],
        "step-000002": refilled,
        "step-000005": refilled[:6],
        "step-000006": [picture_episode(RED)],
        "eval-000010": evaluation({"down": [1], "up": [0]}),
    }
    write_run(folder, rows, episodes, max_refills=1, critic_warmup_steps=1, data="/a/long/path" * 12)
    Image.new("RGB", (40, 30), "red").save(folder / "images" / f"{RED}.png")
    return folder


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    report.main([str(first_run(folder / "first")), str(second_run(folder / LONG_NAME))])
    return folder / "first" / "report.html"
