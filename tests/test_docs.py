"""The code on the docs' pages runs, and the pages keep up with the code."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import report
import runs
from scripted import play
from tiny import ROOT, make_tokenizer

import checkpoint
import envs
import rollout
import train_grpo

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def guess_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guess.py").write_text("\n".join(blocks("walkthrough.md", "python") + blocks("envs.md", "python")))
    return tmp_path / "guess.py"


def test_the_envs_on_the_page_can_be_won(guess_file):
    guess = play(envs.load(f"{guess_file}:Guess")(), ["10", "15", "13"], row={"secret": 13})
    assert [message["content"] for message in guess.messages[2::2]] == ["Higher.", "Lower."]
    assert guess.reward == pytest.approx(0.8) and guess.metrics == {"found": 1}
    call = '<tool_call>{"name": "stock", "arguments": {"item": "pears"}}</tool_call>'
    shop = play(envs.load(f"{guess_file}:Shop")(), [call, "There are 7."], row={"item": "pears"})
    assert shop.messages[2]["content"] == "7" and shop.reward == 1


@pytest.mark.slow
def test_the_walk_throughs_commands_run(guess_file, tiny_model, monkeypatch, capsys):
    small = ["--model", tiny_model(), *"--engine transformers --dtype float32 --group-size 4".split()]
    scripts = {
        "rollout.py": rollout,
        "train_grpo.py": train_grpo,
        "checkpoint.py": checkpoint,
        "scripts/report.py": report,
    }
    monkeypatch.setattr("builtins.input", lambda prompt="": "4")
    for line in "".join(blocks("walkthrough.md", "sh")).replace("\\\n", "").splitlines():
        for seed in "12" if "$seed" in line else "1":
            program, *words = shlex.split(line.replace("$seed", seed).replace("guess-*", "guess-1 runs/guess-2"))
            if program == "python":
                script, *flags = words
                model = small[: None if script == "train_grpo.py" else -2] if "--env" in flags else []
                assert not runs.call(
                    scripts[script].main, [*flags, *model, *(["--steps", 3] if "--seed" in flags else [])]
                )
    assert "| guess-{1,2} | 2 |" in capsys.readouterr().out and Path("exported/model.safetensors").exists()


def test_every_metric_is_explained(tiny_model, tmp_path):
    rows = runs.train(tiny_model(), tmp_path, "--algo", "ppo", "--kl-coef", 0.1, "--eval-every", 1, "--steps", 1)
    names = {name for name in rows[1] if name != "step" and not re.search("env/|pass@", name)}
    assert names - set(re.findall("`([^`\n]+)`", (ROOT / "docs" / "metrics.md").read_text())) == set()


def test_the_table_of_presets_is_what_they_set():
    page = (ROOT / "docs" / "algorithms.md").read_text()
    for name in train_grpo.PRESETS:
        args = train_grpo.parse(["--env", "calculator", "--algo", name, "--teacher", "any"])
        named = " | ".join(f"`{cell}`" for cell in (name, args.advantage, args.loss, args.loss_average))
        assert f"| {named} | {args.clip_low:g}, {args.clip_high:g} |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    links = [page.parent / link for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    scripts = [ROOT / name for name in re.findall(r"(?:scripts|verbatim|tests)/[\w/]+\.(?:sh|py)", page.read_text())]
    assert [path for path in links + scripts if not path.exists()] == []


MCP_SERVER = """
from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool()
def stock(item: str) -> int:
    "How many of an item the shop has."
    return {"pears": 7}[item]


server.run()
"""


@pytest.mark.slow
def test_the_tools_of_an_mcp_server_are_shown_and_run(tmp_path, monkeypatch):
    pytest.importorskip("mcp")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "server.py").write_text(MCP_SERVER)
    (tmp_path / "served.py").write_text(blocks("tools.md", "python")[0])
    calls = [
        f'<tool_call>{{"name": "stock", "arguments": {{"item": "{item}"}}}}</tool_call>' for item in ("figs", "pears")
    ]
    env = envs.load(f"{tmp_path}/served.py:Served")()
    episode = play(env, [*calls, "There are 7."], row={"question": "Pears?", "answer": "7"})
    assert (episode.error, episode.reward, episode.metrics["tool_errors"]) == (None, 1, 1)
    assert episode.messages[2]["content"].startswith("Error: RuntimeError") and episode.messages[4]["content"] == "7"
    assert "How many of an item" in make_tokenizer().decode(episode.turns[0].prompt_ids)
