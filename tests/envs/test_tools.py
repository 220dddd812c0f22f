"""ToolEnv: schemas, calls and their errors."""

import asyncio
import threading
from typing import Literal

import pytest
from scripted import play
from tool_replies import ASK, call, rewards

from envs import ToolEnv
from envs.tools import tool_schema
from verbatim.user_error import UserError


class Toolbox(ToolEnv):
    max_result_chars = 200

    def __init__(self):
        self.tools, self.meeting = [self.repeat, self.meet, self.meet_async], threading.Barrier(3, timeout=10)

    def repeat(self, text: str, times: int = 1, case: Literal["same", "upper"] = "same") -> str:
        """Say it again.

        Args:
            text: What to say.
        """
        return (text.upper() if case == "upper" else text) * (times // times) * times

    def meet(self) -> dict:
        self.meeting.wait()
        return {"met": True}

    async def meet_async(self) -> dict:
        return await asyncio.to_thread(self.meet)

    def reset(self, task):
        return ASK

    def score(self, reply):
        return 1.0


def results(reply):
    episode = play(Toolbox(), [reply, "Done."], max_turn_tokens=999)
    assert rewards(episode) == [0, 1]
    return [message["content"] for message in episode.messages if message["role"] == "tool"], episode.metrics


def test_a_schema_comes_from_signature_and_docstring():
    function = tool_schema(Toolbox().repeat)["function"]
    arguments = function["parameters"]["properties"]
    assert (function["name"], function["description"]) == ("repeat", "Say it again.")
    assert arguments["text"] == {"type": "string", "description": "What to say."}
    assert (arguments["times"]["type"], arguments["case"]["enum"]) == ("integer", ["same", "upper"])
    assert function["parameters"]["required"] == ["text"]
    with pytest.raises(UserError, match='"x" a type annotation'):
        tool_schema(lambda x: x)


def test_parallel_calls_run_together():
    assert results(call("meet") + call("meet_async") + call("meet")) == (
        ['{"met": true}'] * 3,
        {"tool_calls": 3, "tool_errors": 0},
    )


def test_a_long_result_is_cut_and_says_so():
    assert results(call("repeat", text="ab", times=500))[0] == ["ab" * 100 + "\n[cut at 200 of 1000 characters]"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (call("repeat", text="a", times=0), "ZeroDivisionError"),
        (call("repeat", times="many"), "text: Field required; times:"),
        (call("nope"), 'no tool "nope"'),
        ('<tool_call>{"name": "repeat", "argu', "cut short"),
        ('<tool_call>{"name": "repeat", "arguments": [1]}</tool_call>', "must be a JSON object"),
    ],
)
def test_a_bad_call_becomes_an_observation_and_the_episode_goes_on(reply, expected):
    (result,), metrics = results(reply)
    assert expected in result and metrics["tool_errors"] == 1
