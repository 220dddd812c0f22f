"""The progress of a rollout, in a terminal and in a log file."""

import os
import pty
import select
import subprocess
import sys
import time

import pytest
import runs
from tiny import ROOT


def test_a_log_file_gets_plain_lines_of_progress(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("verbatim.console._LINE_SECONDS", 0)
    runs.train(tiny_model(), tmp_path, "--steps", 1, "--max-running-episodes", 3)
    output = capsys.readouterr()
    lines = [line for line in output.out.splitlines() if line.startswith("rollout: ")]
    assert lines[0].startswith("rollout: 0 done, 3 running, 5 queued, ") and "\r" not in output.out + output.err
    assert lines[-1].startswith("rollout: 8 done, 0 running, 0 queued, ") and not lines[-1].endswith(" 0 tokens/s")


ENV_WITH_BREAKPOINT = """
import time
from envs import Env, Step

class Stops(Env):
    @classmethod
    def tasks(cls, split):
        return [{}]

    def reset(self, task):
        return "Hi"

    def step(self, reply):
        time.sleep(0.8)
        secret = 6 * 7
        breakpoint()
        return Step(1.0, done=True)
"""


@pytest.mark.slow
def test_a_terminal_shows_progress_and_a_breakpoint_outlasts_the_timeout(tiny_model, tmp_path):
    import termios

    (tmp_path / "stops.py").write_text(ENV_WITH_BREAKPOINT)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    flags = f"--env {tmp_path}/stops.py:Stops --engine transformers --max-turn-tokens 2 --env-timeout 3".split()
    command = [sys.executable, ROOT / "rollout.py", "--model", tiny_model(), *flags]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=runs.environment())

    def read_until(text):
        seen = ""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    try:
        assert "\rrollout: 0 done, 1 running, 0 queued" in read_until("(Pdb) ")
        time.sleep(4)
        os.write(ours, b"secret\n")
        assert "rollout:" not in read_until("42")
        os.write(ours, b"continue\n")
        assert "reward 1 (done)" in read_until("eval/reward")
        assert process.wait(60) == 0
    finally:
        process.kill()
