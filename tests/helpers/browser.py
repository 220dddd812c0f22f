"""Driving Chromium, and writing a run's folder by hand for the report to read."""

import base64
import io
import json
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import unquote

from PIL import Image
from tiny import make_tokenizer

from episode import Episode, Turn
from verbatim.run.record import Record

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TOKENIZER = make_tokenizer()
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

    def table(self, id):
        return self.each(f"#{id} tr:has(td)", "[...e.cells].map((cell) => cell.textContent)")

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

    def resize(self, width, height=900):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def in_chart(self, title, selector, expression="e.textContent"):
        place = self.texts("#charts h3").index(title) + 1
        return self.each(f"#charts .card:nth-child({place}) {selector}", expression)

    def saved(self, title, form):
        """What a chart's button would download."""
        catch = "HTMLAnchorElement.prototype.click = function () { done(this.href); };"
        self.js(f"window.saving = new Promise((done) => {{ {catch} }}); 0")
        self.in_chart(title, f".{form}", "e.click()")
        return unquote(self.js("saving").partition(",")[2])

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


def episode(group, reward, replies=("hello",), question="What is the answer", **fields):
    """In turn t, the log-prob of token n is -(t + n / 1000), both counted from 1."""
    made = Episode(group, "sql", **{"stop_reason": "done", **fields})
    seen = []
    for number, reply in enumerate(replies, 1):
        made.messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        ids = encode(reply)
        logprobs = [-(number + place / 1000) for place in range(1, len(ids) + 1)]
        made.turns.append(Turn.of(seen + encode(question), ids, logprobs))
        seen = made.turns[-1].prompt_ids + ids
    if made.turns:
        made.turns[-1].reward = reward
    return made


def write_run(folder, rows, episodes, **flags):
    (folder / "episodes").mkdir(parents=True)
    (folder / "images").mkdir()
    TOKENIZER.save_pretrained(folder / "model")
    (folder / "model" / "config.json").write_text("{}")
    flags = {"model": "tiny", "env": "sql", "prompts_per_step": 2, "group_size": 2, **flags}
    started = "2026-01-01T00:00:00"
    Record(folder, None, "train_grpo", "train_grpo", started, folder.name, flags, [], list(flags), 1024).write()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, logged in episodes.items():
        (folder / "episodes" / f"{name}.jsonl").write_text("".join(one.to_json() + "\n" for one in logged))
    return folder
