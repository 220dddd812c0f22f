"""Whole runs whose env is an agent, and what reads their episodes."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import runs
from agent_calls import CALL, TEMPLATE, Answering, play_agents
from tiny import ROOT, plain_logprobs, save_model
from toy_agents import Planner
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import envs
import train_sft
from verbatim.data.supervised import load_conversations
from verbatim.sampling.reward_model import RewardModel

pytestmark = pytest.mark.slow
AGENT = ["--env", f"{ROOT}/tests/helpers/toy_agents.py:Planner", "--max-turns", 5]


@pytest.mark.parametrize(("ranks", "flags"), [(1, ["--engine", "vllm"]), (2, ["--env-processes", 1])], ids=str)
def test_the_gradient_is_that_of_plain_passes_over_what_the_agent_sent(ranks, flags, tiny_model, tmp_path):
    log = tmp_path / "sent.jsonl"
    options = ["--steps", 1, "--max-grad-norm", 0, "--advantage", "dr_grpo", "--max-turn-tokens", 12]
    options += ["--env-kwargs", json.dumps({"log": str(log)}), *flags]
    runs.run(runs.flags(tiny_model(), tmp_path / "run", *AGENT, *options, env=None), ranks)
    episodes = runs.episodes(tmp_path / "run", 1)
    turns = [turn for episode in episodes for turn in episode.turns]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    sent = [json.loads(line) for line in log.read_text().splitlines()]
    prompts = tokenizer.apply_chat_template(sent, add_generation_prompt=True, tokenize=False)
    assert len(turns) == 40 and sorted(tokenizer.decode(turn.prompt_ids) for turn in turns) == sorted(prompts)
    assert not any("e" in tokenizer.decode(turn.sampled_ids[:-1]) for turn in turns)  # It is the agent's stop string.
    assert all(turn.finish_reason == "stop" for turn in turns if "e" in tokenizer.decode(turn.sampled_ids))

    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    tokens = sum(len(turn.sampled_ids) for turn in turns)
    for episode in episodes:
        group = [other.reward for other in episodes if other.group == episode.group]
        for turn in episode.turns:
            (-(episode.reward - sum(group) / 4) * plain_logprobs(plain, turn).sum() / tokens).backward()
    runs.assert_first_gradient(tmp_path / "run", plain)


def test_an_agent_is_evaluated_carried_over_and_resumed_and_no_file_has_its_key(tiny_model, tmp_path):
    data = [runs.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(4)]) for name in "ab"]
    options = [*AGENT, "--data", *data, "--eval-data", data[0], "--eval-every", 2, "--eval-tasks", 2]
    options += ["--max-staleness", 1, "--group-size", 2, "--algo", "ppo", "--env-timeout", 30]
    for steps in (2, 3):
        flags = runs.flags(tiny_model(), tmp_path / "run", *options, "--steps", steps, env=None)
        assert runs.call(runs.train_grpo.main, [flag for flag in flags if flag != "--batched"]) == 0
    rows = runs.metrics(tmp_path / "run")
    assert [(row["episode/failed"], row["episode/turns"]) for row in rows[1:]] == [(0, 5)] * 3
    assert rows[3]["eval/env/Planner/bonus"] == 1 and "data/b/reward" in rows[3]
    assert not any(b"sk-verbatim" in file.read_bytes() for file in (tmp_path / "run").rglob("*.json*"))


def test_sft_and_the_reward_model_read_each_calls_own_context(tmp_path):
    (episode,) = play_agents(Planner, max_turns=5)
    (tmp_path / "step-000001.jsonl").write_text(episode.to_json() + "\n")
    for train_on, expected in (("all", episode.turns), ("last", episode.turns[-1:])):
        flags = train_sft.parse(["--data", str(tmp_path), "--eval-every", "0", "--train-on", train_on])
        (trained,) = load_conversations(flags, TEMPLATE, 4096)[0]
        pairs = [sorted((turn.prompt_ids, turn.sampled_ids) for turn in turns) for turns in (trained.turns, expected)]
        assert pairs[0] == pairs[1]

    folder = save_model(tmp_path / "scorer", auto_class=AutoModelForSequenceClassification, num_labels=1)
    scorer = RewardModel("scorer", folder, 1.0)
    assert (
        scorer.tokenizer.decode(scorer.encode(episode))
        == TEMPLATE.codec.decode(episode.turns[-1].prompt_ids + episode.turns[-1].sampled_ids) + "\n"
    )


def test_a_command_that_does_not_exist_is_refused_before_weights_load(tiny_model, tmp_path):
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}])
    options = ["--env", "command", "--env-kwargs", '{"command": "no-such-agent --fast"}', "--data", data]
    with pytest.raises(runs.train_grpo.UserError, match="starts with no-such-agent, which is not a program"):
        runs.train(tiny_model(), tmp_path / "run", *options, env=None)
    assert not (tmp_path / "run").exists()


def test_the_recipes_agent_and_the_readmes_can_be_won(tmp_path):
    def reply(prompt):
        return "The answer is 1081." if "gave 1081" in prompt else "<calc>23*47</calc>"

    command = [sys.executable, str(ROOT / "scripts" / "recipes" / "compacting_agent.py")]
    (episode,) = play_agents(partial(envs.load("command"), command), Answering(reply), [{"a": 23, "b": 47}])
    assert episode.reward == 1 and episode.turns[1].rewritten

    (tmp_path / "agent.py").write_text(re.search("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    row = {"question": "Is it?", "answer": "ok"}
    (episode,) = play_agents(envs.load(f"{tmp_path}/agent.py:Researcher"), rows=[row])
    assert (episode.reward, len(episode.turns)) == (1, 2)


@pytest.fixture(scope="module")
def python_with_agent_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    libraries = ["openai-agents==0.28.*", "langgraph==1.3.*", "langchain-openai", "smolagents[openai]==1.26.*"]
    subprocess.run([folder / "bin" / "pip", "install", "-q", "--no-compile", *libraries], check=True)
    return str(folder / "bin" / "python")


@pytest.mark.long
@pytest.mark.parametrize("library", ["openai_agents", "langgraph", "smolagents"])
def test_a_stock_agent_plays_a_tool_task(library, python_with_agent_libraries):
    def reply(prompt):
        if "7001" not in prompt:
            return CALL
        if library == "smolagents":  # Its agents end by calling a tool.
            return '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "There are 7001."}}\n</tool_call>'
        return "There are 7001."

    command = [python_with_agent_libraries, str(ROOT / "tests" / "helpers" / "stock_agents.py"), library]
    make_env = partial(envs.load("command"), command)
    (episode,) = play_agents(make_env, Answering(reply), [{"question": "How many pears?"}], max_context_tokens=10**5)
    assert (episode.error, episode.reward, len(episode.turns)) == (None, 1, 2)
    print(library, episode.metrics, [len(turn.prompt_ids + turn.sampled_ids) for turn in episode.turns])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="It needs Node.js.")
def test_a_stock_agent_in_javascript_plays_a_tool_task(tmp_path):
    libraries = ["ai@6", "@ai-sdk/openai@3", "zod@4"]
    subprocess.run(["npm", "install", "--prefix", tmp_path, "--no-audit", "--ignore-scripts", *libraries], check=True)
    program = shutil.copy(ROOT / "tests" / "helpers" / "stock_agent.mjs", tmp_path)

    def reply(prompt):
        return "There are 7001." if "7001" in prompt else CALL.replace("<tool_call>", "Wait.\n<tool_call>")

    make_env = partial(envs.load("command"), ["node", program])
    (episode,) = play_agents(make_env, Answering(reply), [{"question": "How many pears?"}], max_context_tokens=10**5)
    assert (episode.error, episode.reward, len(episode.turns)) == (None, 1, 2)
    assert episode.metrics["endpoint_changed_replies"] == 0


def test_an_agent_that_runs_out_of_calls_gets_the_reward_of_cut_short():
    class Fined(Planner):
        def cut_short(self, stop_reason):
            return {"max_turns": -5}[stop_reason]

    (episode,) = play_agents(Fined, max_turns=1)
    assert episode.stop_reason == "max_turns" and episode.reward == pytest.approx(-5, abs=0.01)
