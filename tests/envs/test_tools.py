"""ToolEnv: schemas, calls and their errors."""

import asyncio
import enum
import threading
from typing import Literal

import pydantic
import pytest
from odd_envs import Fined, Stalls
from scripted import play, play_all
from templates_at_hand import ALL_NAMES, load
from tool_replies import ASK, call, rewards

from envs import ToolEnv
from envs.tools import tool_schema
from verbatim.run.metrics import summarise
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


class Way(enum.Enum):
    FAST = "courier"
    SLOW = "pickup"


class Address(pydantic.BaseModel):
    postcode: str


class Folder(pydantic.BaseModel):
    inside: list["Folder"]


def ship(to: list[Address], way: Way | None = None) -> str:
    """Send the parcel."""


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALL_NAMES if name != "apertus"])  # That one shows no arguments.
def test_every_template_shows_an_enums_choices_and_a_nested_types_fields(name):
    prompt = load(name).render(ASK, [tool_schema(ship)])
    assert all(word in prompt for word in ("courier", "pickup", "postcode")) and "$ref" not in prompt


def test_a_servers_schema_is_written_out_too_and_a_type_may_hold_itself():
    way = {"allOf": [{"$ref": "#/definitions/Way"}], "description": "How."}
    parameters = {"properties": {"way": way}, "definitions": {"Way": {"enum": ["courier"]}}}
    written = tool_schema({"name": "ship", "parameters": parameters})["function"]["parameters"]
    assert written == {"properties": {"way": {"enum": ["courier"], "description": "How."}}}

    def walk(top: Folder) -> None: ...

    written = tool_schema(walk)["function"]["parameters"]
    assert written["properties"]["top"]["properties"]["inside"]["items"] == {"$ref": "#/$defs/Folder"}
    assert "Folder" in written["$defs"]


def play_one(env_class, replies, **config):
    (episode,), _ = play_all(env_class, [{}], replies, **config)
    return episode


on_threads_and_in_workers = pytest.mark.parametrize("processes", [0, pytest.param(1, marks=pytest.mark.slow)])


@on_threads_and_in_workers
def test_stalling_to_a_limit_earns_what_a_wrong_answer_does(processes):
    waits = call("fetch", what="more")
    wrong = play_one(Stalls, [waits, "No."], env_processes=processes)
    at_turns = play_one(Stalls, [waits], max_turns=2, env_processes=processes)
    room = len(at_turns.turns[1].prompt_ids)
    at_context = play_one(Stalls, [waits], max_context_tokens=room, env_processes=processes)
    outcomes = [(episode.stop_reason, rewards(episode)) for episode in (wrong, at_turns, at_context)]
    assert outcomes == [("done", [0, -1]), ("max_turns", [0, -1]), ("context", [-1])]
    assert at_turns.metrics == {"tool_calls": 2, "tool_errors": 0, "right": -1}


def test_cut_short_is_told_the_limit_and_only_after_a_turn():
    assert rewards(play_one(Fined, ["ok"], max_turns=2)) == [1, 1 - len("max_turns")]
    assert rewards(play_one(Fined, ["ok"], max_context_tokens=20)) == [1 - len("context")]
    assert rewards(play_one(Fined, ["ok"], max_context_tokens=2)) == []


def test_a_tool_env_with_a_step_of_its_own_needs_no_score():
    class OwnStep(ToolEnv):
        reset, step = Fined.reset, Fined.step

    assert rewards(play(OwnStep(), max_turns=2)) == [1, 1]


@on_threads_and_in_workers
def test_a_tool_that_is_unavailable_fails_the_episode_and_other_errors_are_counted(processes):
    down = play_one(Stalls, [call("fetch", what="more") + call("fetch", what="down")], env_processes=processes)
    assert down.failed and "Unavailable: the server is down" in down.error
    one_of_one = play_one(Stalls, [call("fetch", what="odd"), "Yes."])
    none_of_three = play_one(Stalls, [call("fetch", what="more") * 3, "Yes."], max_turn_tokens=999)
    metrics = summarise([down, one_of_one, none_of_three])
    assert (metrics["episode/failed"], metrics["reward/mean"], metrics["env/test/tool_error_share"]) == (1, 1, 1 / 4)
