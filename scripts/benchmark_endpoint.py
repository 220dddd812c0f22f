"""What the endpoint for agents costs us, with many agents at once and a scripted engine.

    python scripts/benchmark_endpoint.py

The agents use the real `openai` client, in another process, so that the CPU time of this one is all ours.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from chat_template import ChatTemplate
from envs import AgentEnv, Endpoint, Env, Reply, Step
from rollout import Job, RolloutConfig, collect
from verbatim.data.tasks import Task
from verbatim.model_files import fetch, load_tokenizer, quiet_libraries
from verbatim.run.shared_flags import COUNT, make_parser
from verbatim.sampling.engine import Engine, Requests, Samples
from verbatim.user_error import run_script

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


class _ScriptedEngine(Engine):
    def __init__(self, reply_ids: list[int]) -> None:
        ranks: Any = SimpleNamespace(from_leader=lambda value: value)
        super().__init__(ranks)
        self._reply_ids = reply_ids

    def _advance(self, requests: Requests) -> Samples:
        return {number: (list(self._reply_ids), [-0.5] * len(self._reply_ids), "stop") for number in requests}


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


def _measure(make_env: Callable[[], Env], template: ChatTemplate, agents: int, calls: int) -> tuple[float, int]:
    """Our milliseconds of CPU time for each call, and how many episodes failed."""
    engine = _ScriptedEngine([*template.codec.encode("It is 1081."), template.end_of_turn["user"]])
    jobs = [Job(Task("benchmark", make_env, {}), number, (number,)) for number in range(agents)]
    config = RolloutConfig(max_turns=calls, retokenize=True, max_running_episodes=agents)
    start = time.process_time()
    episodes = collect(jobs, engine, template, config)
    seconds = time.process_time() - start
    failed = [episode for episode in episodes if episode.failed or not episode.reward or len(episode.turns) != calls]
    return 1000 * seconds / (agents * calls), len(failed)


def _measure_agents(template: ChatTemplate, agents: int, calls: int, api: str) -> tuple[float, int]:
    command = [sys.executable, "-c", _AGENTS, json.dumps([agents, calls, api, _QUESTION])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        return _measure(partial(_Remote, process), template, agents, calls)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer and template are used.")
    add("--agents", type=COUNT, default=256, help="How many agents run at once.")
    add("--calls", type=COUNT, default=8, help="How many calls each agent makes.")
    args = parser.parse_args(argv)
    quiet_libraries()
    template = ChatTemplate(load_tokenizer(fetch(args.model, weights=False)))

    plain, _ = _measure(_Plain, template, args.agents, args.calls)
    print(f"an ordinary env under --retokenize: {plain:.2f} ms of CPU time for each turn")
    for api in ("chat", "responses"):
        _measure_agents(template, 1, 1, api)  # The first call pays for the imports.
        cost, failed = _measure_agents(template, args.agents, args.calls, api)
        print(f"{api}: {cost:.2f} ms for each call, {cost / plain:.1f} times as much; {failed} of {args.agents} failed")


if __name__ == "__main__":
    run_script(main)
