"""What the endpoint for agents costs us, with many agents at once and a scripted engine.

The agents use the real `openai` client, in another process, so that the CPU time of this one is all ours.
"""

import asyncio
import json
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from benchmarks.stand_ins import FirstRank, ScriptedEngine
from benchmarks.table import show
from chat_template import ChatTemplate
from envs import AgentEnv, Endpoint, Env, GroupInfo, Reply, Step
from rollout import Rules, play_group
from verbatim.data.tasks import Task
from verbatim.model_files import fetch, load_tokenizer
from verbatim.sampling.conversation import Group, RolloutConfig
from verbatim.sampling.sampler import Sampler

_QUESTION = "What is 23 times 47? Give only the number."

# It reads an endpoint from each line. Once it has them all, all of its agents start together.
_AGENTS = """
import asyncio, json, ssl, sys
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

count, calls, api, question = json.loads(sys.argv[1])
no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

async def agent(base_url, api_key):
    http_client = DefaultAsyncHttpxClient(verify=no_certificates, timeout=600)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=http_client) as client:
        messages = []
        for _ in range(calls):
            messages.append({"role": "user", "content": question})
            if api == "chat":
                completion = await client.chat.completions.create(model="policy", messages=messages)
                reply = completion.choices[0].message.content
            else:
                reply = (await client.responses.create(model="policy", input=messages)).output_text
            messages.append({"role": "assistant", "content": reply})

async def main():
    await asyncio.gather(*[agent(*json.loads(sys.stdin.readline())) for _ in range(count)])

asyncio.run(main())
"""


class _Remote(AgentEnv):
    """An agent that hands its endpoint to the agents' process, and ends when that does."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    async def run(self, task: dict[str, Any], endpoint: Endpoint) -> float:
        print(json.dumps([endpoint.base_url, endpoint.api_key]), file=self._process.stdin, flush=True)
        return float(await asyncio.to_thread(self._process.wait) == 0)


class _Plain(Env):
    def reset(self, task: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": _QUESTION}]

    def step(self, reply: Reply) -> Step:
        return Step(1.0, observation=_QUESTION)


def _play(make_env: Callable[[], Env], template: ChatTemplate, agents: int, calls: int) -> tuple[float, int]:
    """Our milliseconds of CPU time for each call, and how many episodes failed."""
    reply_ids = [*template.codec.encode("It is 1081."), template.end_of_turn["user"]]
    engine = ScriptedEngine(lambda request: reply_ids, FirstRank(1))
    rules = Rules(template, RolloutConfig(max_turns=calls, retokenize=True), GroupInfo())
    groups = [Group(Task("benchmark", make_env, {}), (number,), 1) for number in range(agents)]
    start = time.process_time()
    with closing(Sampler(engine, partial(play_group, rules=rules), max_running=agents, batched=False)) as sampler:
        episodes = sampler.play(groups)
    seconds = time.process_time() - start
    failed = [episode for episode in episodes if episode.failed or not episode.reward or len(episode.turns) != calls]
    return 1000 * seconds / (agents * calls), len(failed)


def _play_agents(template: ChatTemplate, agents: int, calls: int, api: str) -> tuple[float, int]:
    command = [sys.executable, "-c", _AGENTS, json.dumps([agents, calls, api, _QUESTION])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        return _play(partial(_Remote, process), template, agents, calls)


def measure(args: Namespace) -> None:
    template = ChatTemplate(load_tokenizer(fetch(args.model, weights=False)))
    plain, _ = _play(_Plain, template, args.agents, args.calls)
    for api in ("chat", "responses"):
        _play_agents(template, 1, 1, api)  # The first call pays for the imports.
        cost, failed = _play_agents(template, args.agents, args.calls, api)
        name = f"{args.agents} agents x {args.calls} calls, {api}"
        detail = f"{cost:.2f} ms a call against {plain:.2f} ms; {failed} failed"
        show(name, "an env under `--retokenize`", f"{cost / plain:.1f}x the CPU time", detail)
