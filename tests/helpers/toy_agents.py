"""Agents that use the real `openai` client. Runs load this file through --env."""

import json
import ssl
import zlib
from concurrent.futures import ThreadPoolExecutor

from openai import DefaultHttpxClient, OpenAI

from envs import AgentEnv

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them takes longer than a whole test.


def client_for(endpoint, **options):
    http_client = DefaultHttpxClient(verify=NO_CERTIFICATES)
    return OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http_client, **options)


def user(content):
    return {"role": "user", "content": content}


class Planner(AgentEnv):
    """It plans, asks two sub-agents at once, goes on, and then compacts its history. `log` gets all that it sends."""

    tools = (object(),)  # An agent's own, which are not ours to read.

    def __init__(self, log=None):
        self.log = log

    @classmethod
    def tasks(cls, split):
        return [{"text": f"{split} {number}"} for number in range(8)]

    @classmethod
    def score_group(cls, task, episodes, group):
        return [0.001 * len(replies) for replies in group.replies]

    def run(self, task, endpoint):
        client = client_for(endpoint)

        def ask(*messages):
            if self.log:
                with open(self.log, "a") as file:
                    file.write(json.dumps(messages) + "\n")
            completion = client.chat.completions.create(model=endpoint.model, messages=messages, stop=["e"])
            return completion.choices[0].message.content

        history = [{"role": "system", "content": "You plan."}, user(task["text"])]
        history.append({"role": "assistant", "content": ask(*history)})
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(lambda part: ask(user(f"Do part {part} of {task['text']}.")), (1, 2)))
        summary = ask(*history, user(f"Sum up: {found}"))
        answer = ask(history[0], user(f"So far: {summary}"))
        return {"noise": zlib.crc32(answer.encode()) % 1000 / 1000, "bonus": 1}
