"""Agents that call the endpoint with the real `openai` client, against a scripted engine."""

import asyncio
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest
from scripted import Observes, play
from tiny import make_tokenizer

openai = pytest.importorskip("openai")
pytest.importorskip("aiohttp")

from agent_calls import CALL, TEMPLATE, Answering, chat, play_agents, run  # noqa: E402
from toy_agents import Planner, client_for, user  # noqa: E402

import envs  # noqa: E402
from chat_template import ChatTemplate  # noqa: E402
from envs import AgentEnv, Step  # noqa: E402
from episode import Episode  # noqa: E402

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
STOCK = {"name": "stock", "description": "How many.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": STOCK}]


def rendered(messages, tools=None):
    options = dict(tools=tools, chat_template=TEMPLATE.source, add_generation_prompt=True)
    return TEMPLATE.tokenizer.apply_chat_template(messages, **options)["input_ids"]


def stock_reply(prompt):
    return "There are 7." if "<tool_response>" in prompt else CALL


@pytest.mark.parametrize("batched", [False, True])
def test_each_prompt_is_what_the_agent_sent(batched, tmp_path):
    (episode,) = play_agents(partial(Planner, tmp_path / "sent"), max_turns=5, batched=batched)
    sent = [json.loads(line) for line in (tmp_path / "sent").read_text().splitlines()]
    assert len(sent) == 5 and sorted(turn.prompt_ids for turn in episode.turns) == sorted(map(rendered, sent))
    assert episode.stop_reason == "done" and episode.reward == pytest.approx(episode.metrics["noise"] + 1.005)

    stored = Episode.from_json(episode.to_json())
    for turn, context in zip(stored.turns, stored.contexts, strict=True):
        messages, _ = stored.conversation(context)
        assert rendered(messages[:-1]) == turn.prompt_ids and messages[-1]["content"] == "ok"
    assert stored.transcript().count("a new context") == 3 and len(stored.messages) == 5 + 2 + 2 + 3


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_have_tools_reasoning_parts_and_usage(stream):
    def complete(client, messages):
        if not stream:
            return chat(client, messages=messages, tools=TOOLS)
        options = dict(model="any", messages=messages, tools=TOOLS, stream_options={"include_usage": True})
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion()

    def agent(client):
        messages = [user([{"type": "text", "text": "Pea"}, {"type": "text", "text": "rs?"}])]
        first = complete(client, messages)
        (call,) = first.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("stock", {"item": "pears"})
        assert (first.choices[0].finish_reason, first.choices[0].message.reasoning_content) == ("tool_calls", "Hmm.")
        messages += [first.choices[0].message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "7"}]
        second = complete(client, messages)
        assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("There are 7.", "stop")
        return {"reward": 1, "prompt": second.usage.prompt_tokens, "sampled": second.usage.completion_tokens}

    episode = run(agent, Answering(stock_reply))
    first, second = episode.turns
    assert first.prompt_ids == rendered([user("Pears?")], TOOLS) and not second.rewritten
    assert (episode.metrics["prompt"], episode.metrics["sampled"]) == (len(second.prompt_ids), len(second.sampled_ids))
    assert [message["role"] for message in episode.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(("stream", "by_id"), [(False, False), (True, False), (False, True)])
def test_responses_have_tools_reasoning_and_usage(stream, by_id):
    def respond(client, **options):
        options |= dict(model="any", instructions="Be brief.", tools=[{"type": "function", **STOCK}])
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            return events.get_final_response()

    def agent(client):
        first = respond(client, input="Pears?")
        reasoning, call = first.output
        assert (reasoning.content[0].text, call.name, call.arguments) == ("Hmm.", "stock", '{"item": "pears"}')
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
        if by_id:
            second = respond(client, input=[result], previous_response_id=first.id)
        else:
            question = user([{"type": "input_text", "text": "Pears?"}])
            second = respond(client, input=[question, reasoning.to_dict(), call.to_dict(), result])
        assert (second.output_text, second.status) == ("There are 7.", "completed")
        return second.usage.total_tokens

    episode = run(agent, Answering(stock_reply))
    first, second = episode.turns
    assert first.prompt_ids == rendered([{"role": "system", "content": "Be brief."}, user("Pears?")], TOOLS)
    assert not second.rewritten and episode.reward == len(second.prompt_ids + second.sampled_ids)


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_an_item_that_the_episode_was_given(kind):
    def agent(client):
        options = dict(model="any", tools=[{"type": "function", **STOCK}])
        first = client.responses.create(input="Pears?", **options)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
        references = [{**kind, "id": item.id} for item in first.output]
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
        client.responses.create(input=[user("Pears?"), *references, result], **options)
        with pytest.raises(openai.NotFoundError, match="no item with the id 'msg_other'"):
            client.responses.create(input=[user("Pears?"), {**kind, "id": "msg_other"}], **options)
        return 1

    episode = run(agent, Answering(lambda prompt: CALL.replace("<tool_call>", "Wait.\n<tool_call>")))
    first, second = episode.turns
    whole_first = first.prompt_ids + first.sampled_ids
    assert second.prompt_ids[: len(whole_first)] == whole_first


def test_a_reply_that_comes_back_with_other_spacing_branches_and_its_cost_is_counted():
    compact = CALL.replace('"item": "pears"', '"item":"pears"')
    sent = []

    def agent(client):
        message = chat(client, tools=TOOLS).choices[0].message.to_dict()
        chat(client, messages=[user("Hi"), message, {"role": "tool", "content": "7"}], tools=TOOLS)
        sent.extend([user("Hi"), message, {"role": "tool", "content": "7"}])
        return 1

    episode = run(agent, Answering(lambda prompt: compact))
    first, second = episode.turns
    assert second.prompt_ids == rendered(sent, TOOLS) and second.rewritten
    lost = TEMPLATE.codec.encode('"pears"}}\n</tool_call>')
    assert (episode.metrics["endpoint_changed_replies"], episode.metrics["endpoint_branch_tokens"]) == (1, len(lost))
    assert first.sampled_ids[-len(lost) - 1 : -1] == lost


def test_a_model_can_be_looked_up_under_any_name():
    def agent(client):
        assert [client.models.retrieve(name).id for name in ("policy", "Qwen/Qwen3-8B")] == ["policy"] * 2
        return bool(chat(client))

    assert run(agent).reward == 1


def test_a_response_can_go_on_from_an_earlier_one_with_no_new_input():
    def agent(client):
        first = client.responses.create(model="any", input="Hi")
        return bool(client.responses.create(model="any", input=[], previous_response_id=first.id))

    assert run(agent).turns[1].prompt_ids == rendered([user("Hi"), {"role": "assistant", "content": "ok"}])


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The client gives it about its own class.
def test_a_reply_that_the_client_has_parsed_goes_on_in_the_same_conversation():
    class Order(openai.BaseModel):
        item: str

    def agent(client):
        parsed = client.chat.completions.parse(model="any", messages=[user("Hi")], response_format=Order)
        reply = parsed.choices[0].message
        chat(client, messages=[user("Hi"), reply, user("More.")])
        return reply.parsed.item == "pears"

    episode = run(agent, Answering(lambda prompt: '{"item": "pears"}'))
    assert episode.reward == 1 and [(one.start, one.reply) for one in episode.contexts] == [(0, 1), (0, 3)]


def test_a_broken_call_comes_back_as_text():
    def agent(client):
        message = chat(client, tools=TOOLS).choices[0].message
        return not message.tool_calls and message.content == '<tool_call>{"name": "stock"'

    assert run(agent, Answering(lambda prompt: '<tool_call>{"name": "stock"')).reward == 1


def test_a_retry_gets_the_same_turn_and_an_equal_call_a_new_one():
    def agent(client):
        patient = client.with_options(timeout=30)
        return len({chat(client).id, chat(patient).id})

    engine = Answering(seconds=0.4)
    episode = run(agent, engine, dict(timeout=0.2, max_retries=5))
    assert episode.reward == len(episode.turns) == len({request.seed for request in engine.requests}) == 2
    assert len(engine.requests) == 2 and episode.metrics["endpoint_retries"] >= 1


def test_a_full_context_is_openais_error_on_which_an_agent_compacts():
    def agent(client):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as caught:
            chat(client, "long " * 99)
        assert caught.value.code == "context_length_exceeded"
        chat(client, "short")
        return 1

    episode = run(agent, max_context_tokens=64)
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("done", 1, 1)


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_turns": 3}, "max_turns"), ({"max_context_tokens": 64}, "context")]
)
def test_an_agent_that_dies_of_a_limit_scores_0_and_does_not_fail(limit, reason):
    def agent(client):
        for length in (1, 2, 3, 99):
            chat(client, "long " * length)

    episode = run(agent, **limit)
    assert (episode.stop_reason, episode.reward, len(episode.turns), episode.usable) == (reason, 0, 3, True)


def give_up():
    raise RuntimeError("I give up.") from None


def sleep_for_ever():
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("ending", "reward"),
    [
        (give_up, 0),
        (partial(sys.exit, 3), 0),
        (lambda: None, 0),
        (lambda: {"a": "b"}, 0),
        (sleep_for_ever, 0),
        (lambda: 2, 2),
    ],
)
@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_turns": 1}, "max_turns"), ({"max_context_tokens": 64}, "context")]
)
@pytest.mark.slow
def test_an_agent_that_a_limit_has_stopped_has_run_out_however_it_ends(ending, reward, limit, reason):
    def agent(client):
        chat(client)
        with suppress(openai.BadRequestError):
            chat(client, "long " * 99)
        return ending()

    episode = run(agent, env_timeout=2 if ending is sleep_for_ever else 60, **limit)
    assert (episode.stop_reason, episode.reward, len(episode.turns), episode.usable) == (reason, reward, 1, True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(text="long " * 99), "context"),
        (dict(extra_body={"chat_template_kwargs": {"tokenize": True}}), "timeout"),
        (dict(extra_headers={"Idempotency-Key": "same"}), "timeout"),
    ],
)
@pytest.mark.slow
def test_an_agent_that_retries_for_ever_is_ended(options, reason):
    def retry(client):
        with suppress(openai.AuthenticationError):  # The episode is over.
            while True:
                with suppress(openai.BadRequestError):
                    chat(client, **options)

    def agent(client):
        chat(client)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(retry, [client] * 8))

    assert run(agent, may_fail=True, env_timeout=2, max_context_tokens=64).stop_reason == reason


def test_a_calls_template_variables_apply_to_it_alone_over_those_of_the_flag():
    template = ChatTemplate(make_tokenizer(), "qwen3_with_thinking", kwargs={"enable_thinking": False})

    def agent(client):
        for variables in ({"enable_thinking": True}, {"other": 1}, None):
            chat(client, extra_body={"chat_template_kwargs": variables})
        return 1

    episode = run(agent, Answering(template=template))
    endings = [template.codec.decode(turn.prompt_ids).rpartition("assistant\n")[2] for turn in episode.turns]
    assert endings == ["", "<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n"]
    assert episode.metrics["endpoint_ignored_settings"] == 0


def test_a_response_repeats_its_requests_settings():
    settings = dict(instructions="Be brief.", tools=[{"type": "function", **STOCK}], tool_choice="none")
    settings |= dict(max_output_tokens=9, metadata={"run": "a"}, parallel_tool_calls=False)

    def agent(client):
        return settings.items() <= client.responses.create(model="any", input="Hi", **settings).to_dict().items()

    assert run(agent).reward == 1


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("x" * 99, [("message", "incomplete")]),
        ("<think>\n" + "x" * 99, [("reasoning", "incomplete")]),
        ("<think>\nx\n</think>\n\n" + "x" * 99, [("reasoning", "completed"), ("message", "incomplete")]),
    ],
    ids=["text", "reasoning", "both"],
)
def test_the_item_in_which_a_response_is_cut_is_incomplete(text, items):
    def agent(client):
        response = client.responses.create(model="any", input="Hi", max_output_tokens=30)
        assert [(item.type, item.status) for item in response.output] == items
        return response.status == "incomplete"

    assert run(agent, Answering(lambda prompt: text)).reward == 1


def test_a_refusal_in_the_history_is_the_assistants_text():
    as_part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    as_field = {"role": "assistant", "content": None, "refusal": "No."}

    def agent(client):
        client.responses.create(model="any", input=[user("Hi"), as_part, user("Do.")])
        return all([chat(client, messages=[user("Hi"), reply, user("Do.")]) for reply in (as_part, as_field)])

    expected = rendered([user("Hi"), {"role": "assistant", "content": "No."}, user("Do.")])
    assert [turn.prompt_ids for turn in run(agent).turns] == [expected] * 3


def test_an_agent_that_starts_too_many_calls_at_once_keeps_those_within_the_limit():
    class FansOut(AgentEnv):
        async def run(self, task, endpoint):
            client = client_for(endpoint)
            await asyncio.gather(*[asyncio.to_thread(chat, client, str(number)) for number in range(5)])

    (episode,) = play_agents(FansOut, Answering(seconds=0.3), max_turns=3)
    assert (episode.stop_reason, episode.reward, len(episode.turns), episode.usable) == ("max_turns", 0, 3, True)


def test_an_agent_that_dies_of_a_full_context_has_run_out_though_a_call_in_parallel_came_later():
    def agent(client):
        with ThreadPoolExecutor(1) as pool:
            results = [pool.submit(chat, client, text) for text in ("long " * 99, "short")]
        return len([result.result() for result in results])

    episode = run(agent, max_context_tokens=64)
    assert (episode.stop_reason, episode.reward, len(episode.turns), episode.usable) == ("context", 0, 1, True)


def test_an_agent_that_crashes_after_it_has_compacted_fails():
    def agent(client):
        try:
            chat(client, "long " * 99)
        except openai.BadRequestError:
            return chat(client, "short") and 1 / 0

    episode = run(agent, may_fail=True, max_context_tokens=64)
    assert episode.stop_reason == "error" and "ZeroDivisionError" in episode.error


def test_only_a_live_episodes_key_is_taken_and_it_reaches_no_record():
    clients = []

    def agent(client):
        clients.append(client)
        with pytest.raises(openai.AuthenticationError):
            chat(client.with_options(api_key="sk-other"))
        assert [model.id for model in client.models.list()] == ["policy"]
        chat(client, f"My key is {client.api_key}.")
        raise ValueError(f"{client.api_key} failed")

    episode = run(agent, may_fail=True)
    with pytest.raises(openai.AuthenticationError):
        chat(clients[0])
    assert clients[0].base_url.host == "127.0.0.1" and len(episode.turns) == 1 and "[key] failed" in episode.error
    assert clients[0].api_key not in episode.to_json() + TEMPLATE.codec.decode(episode.turns[0].prompt_ids)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (dict(messages=[]), 400),
        (dict(messages=[{"role": "user", "content": 7}]), 400),
        (dict(messages=[{"content": "Hi"}]), 400),
        (dict(tools=[{"type": "web_search"}]), 400),
        (dict(tools=[{"type": "function", "function": STOCK | {"parameters": json.dumps(PARAMETERS)}}]), 400),
        (dict(tools=[{"type": "function", "function": STOCK | {"parameters": {"properties": ["item"]}}}]), 400),
        (dict(n=1000), 400),
        (dict(max_tokens=0), 400),
        (dict(stop=[7]), 400),
        (dict(extra_body={"chat_template_kwargs": "on"}), 400),
        (dict(extra_body={"chat_template_kwargs": {"max_length": 3}}), 400),
        (dict(extra_body={"chat_template_kwargs": {"messages": []}}), 400),
        (dict(text="x" * 2**24), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_in_openais_shape_and_is_no_turn(options, status):
    def agent(client):
        with pytest.raises(openai.APIStatusError) as caught:
            chat(client, **options)
        assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
        return bool(chat(client))

    assert len(run(agent).turns) == 1


def test_calls_in_parallel_run_together_with_seeds_that_do_not_depend_on_their_order():
    def seeds(order):
        def agent(client):
            with ThreadPoolExecutor() as pool:
                for text in order:
                    pool.submit(chat, client, text)
                    time.sleep(0.03)
            return 1

        engine = Answering(seconds=0.5)
        assert len(run(agent, engine).turns) == engine.most_at_once == 3
        return {(TEMPLATE.codec.decode(request.prompt_ids), request.seed) for request in engine.requests}

    assert seeds("aab") == seeds("baa") and len(seeds("aba")) == 3


def test_settings_of_sampling_are_ignored_and_counted_but_limits_are_obeyed(capsys, monkeypatch):
    monkeypatch.setattr("verbatim.agents.play._said", set())

    def agent(client):
        chat(client, temperature=0, top_p=0.5, seed=1, response_format={"type": "json_object"})
        cut = chat(client, max_tokens=2, n=2, temperature=0)
        assert [(choice.message.content, choice.finish_reason) for choice in cut.choices] == [("xy", "length")] * 2
        assert chat(client, stop="z!").choices[0].message.content == "xy"
        return 1

    engine = Answering(lambda prompt: "xyz! more")
    episode = run(agent, engine, temperature=0.7)
    assert {(request.temperature, request.top_p) for request in engine.requests} == {(0.7, 1.0)}
    assert (len(episode.turns), episode.metrics["endpoint_ignored_settings"]) == (4, 2)
    assert list(engine.requests[-1].stop) == ["z!"] and capsys.readouterr().out.count("the agent sets") == 1


@pytest.mark.parametrize("stop", [["Result:", "Tool Result:"], ["Tool Result:", "Result:"]])
def test_of_two_stop_strings_that_end_together_the_longer_is_left_out(stop):
    episode = run(lambda client: bool(chat(client, stop=stop)), Answering(lambda prompt: "Go. Tool Result: 7"))
    assert episode.messages[-1]["content"] == "Go."


def test_one_call_and_fifty_are_each_one_episode_of_the_baseline():
    from advantages import Rollouts, dr_grpo
    from verbatim.training.token_batch import TokenBatch

    class Calls(AgentEnv):
        async def run(self, task, endpoint):
            client = client_for(endpoint)
            for _ in range(task["calls"]):
                await asyncio.to_thread(chat, client)
            return task["calls"] == 1

    episodes = play_agents(Calls, rows=[{"calls": 1}, {"calls": 50}], max_turns=50)
    episodes[1].group = 0
    batch = TokenBatch(episodes)
    advantages = dr_grpo(Rollouts(batch.rewards, batch.episode, batch.turn, batch.group))
    assert advantages.tolist() == [0.5] * 3 + [-0.5] * 150


def hang(client):
    chat(client)
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("agent", "reason", "message"),
    [
        (lambda client: chat(client) and 1 / 0, "error", "ZeroDivisionError"),
        (lambda client: chat(client) and None, "error", "not a finite number"),
        (lambda client: 1.0, "error", "made no call"),
        (hang, "timeout", "--env-timeout"),
    ],
)
def test_an_agent_that_crashes_hangs_or_makes_no_call_fails(agent, reason, message):
    episode = run(agent, may_fail=True, env_timeout=1)
    assert (episode.stop_reason, episode.usable) == (reason, False) and message in episode.error


@pytest.mark.slow
def test_waiting_for_the_engine_is_no_part_of_the_timeout():
    assert run(lambda client: bool(chat(client)), Answering(seconds=1.5), env_timeout=1).reward == 1


def send_by_hand(client, last_lines):
    """The start of the answer to a request whose text goes on with `last_lines` right after the key."""
    text = f"POST /v1/responses HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {client.api_key}{last_lines}"
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=3) as connection:
        connection.sendall(text.encode())
        return connection.recv(12)


def test_an_agent_that_hangs_in_the_middle_of_a_request_times_out():
    agent = partial(send_by_hand, last_lines="\r\nContent-Length: 99\r\n\r\n{")
    assert run(agent, may_fail=True, env_timeout=0.3).stop_reason == "timeout"


def test_a_request_that_is_not_valid_http_puts_no_key_in_the_log(caplog):
    def agent(client):
        assert send_by_hand(client, "\0\r\n\r\n").endswith(b"400")
        return bool(chat(client))

    assert run(agent).reward == 1 and caplog.text == ""


def test_a_call_that_the_agent_gives_up_on_and_outlives_is_a_turn():
    def agent(client):
        with pytest.raises(openai.APITimeoutError):
            chat(client.with_options(timeout=0.2, max_retries=0), "First")
        return bool(chat(client, "Second"))

    turns = run(agent, Answering(seconds=0.4)).turns
    assert [turn.prompt_ids for turn in turns] == [rendered([user("First")]), rendered([user("Second")])]


def test_a_call_that_the_agent_leaves_behind_is_no_turn():
    engine = Answering(seconds=0.2)

    def agent(client):
        chat(client)
        threading.Thread(target=pytest.raises, args=[openai.AuthenticationError, chat, client]).start()
        while len(engine.requests) < 2:
            time.sleep(0.001)
        return 1

    assert len(run(agent, engine).turns) == 1 and not engine.running


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
task = json.load(sys.stdin)
child = subprocess.Popen(["sleep", "600"])
open(sys.argv[1], "w").write(f"{os.getpid()} {child.pid}")
body = json.dumps({"messages": [{"role": "user", "content": task["text"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print("working")
exec(task["then"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "reason", "expected"),
    [
        ("print(0.5)", "done", 0.5),
        ("print(json.dumps({'a': 1, 'b': 2}))", "done", 3),
        ("sys.exit(os.environ['OPENAI_API_KEY'])", "error", "status 1.\n[key]"),
        ("os.system('echo at step number 25 > /dev/stdout; echo 1'); os._exit(0)", "done", 1),
        ("pass", "error", "not 'working'"),
        ("time.sleep(600)", "timeout", "--env-timeout"),
    ],
)
def test_a_command_gets_its_task_as_text_and_ends_with_its_children(then, reason, expected, tmp_path):
    text = f"$(touch {tmp_path}/ran); `touch {tmp_path}/ran`"
    make_env = partial(envs.load("command"), [sys.executable, "-S", "-c", PROGRAM, str(tmp_path / "pids")])
    (episode,) = play_agents(make_env, rows=[{"text": text, "then": then}], env_timeout=3)
    assert episode.stop_reason == reason and (episode.reward == expected or expected in episode.error)
    assert episode.messages[0] == user(text) and not (tmp_path / "ran").exists()
    deadline = time.monotonic() + 10
    while any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split()):
        assert time.monotonic() < deadline


@pytest.mark.parametrize("stream", [1, 2])
def test_a_command_that_prints_without_end_is_ended(stream, monkeypatch):
    monkeypatch.setattr("envs.command._MAX_OUTPUT_BYTES", 1000)
    command = ["sh", "-c", f"while sleep 0.01; do printf %0500d 0 >&{stream}; done"]
    (episode,) = play_agents(partial(envs.load("command"), command), env_timeout=5)
    assert episode.stop_reason == "error" and "printed over 1,000 bytes" in episode.error


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("./agent", "echo 1", "./agent cannot be started: Exec format error. If it is a script"),
        ("./agent", "#!/no/such/python", "./agent cannot be started: No such file or directory. If it is a script"),
        ("./agent 'a", "", '"command" cannot be split into words: No closing quotation.'),
    ],
)
def test_a_command_that_cannot_start_gets_a_plain_error(command, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent").write_text(text)
    (tmp_path / "agent").chmod(0o755)
    (episode,) = play_agents(partial(envs.load("command"), command))
    assert episode.error.startswith(message)


@pytest.mark.slow
def test_an_agent_in_a_worker_process_bypasses_the_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    with socket.socket() as proxy:  # It does not listen, so a call that goes to it fails.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        (episode,) = play_agents(Planner, max_turns=5, env_processes=3)
    assert (episode.error, len(episode.turns)) == (None, 5)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Forgets(Observes):
    def step(self, reply):
        if self.observations[:1] == ["new"]:
            self.observations.pop(0)
            return Step(1.0, observation="Unseen.", context=[{"role": "system", "content": "S"}, user("Summary.")])
        return super().step(reply)


@pytest.mark.parametrize("mode", [{}, {"retokenize": True}, {"single_message": True}])
def test_a_step_can_replace_the_context_and_the_episode_keeps_the_whole_record(mode):
    episode = play(Forgets("A", "new", "B"), ["1", "2", "3", "4"], TEMPLATE, **mode)
    context = [{"role": "system", "content": "S"}, user("Summary.")]
    assert episode.turns[2].prompt_ids == rendered(context)
    last = TEMPLATE.codec.decode(episode.turns[3].prompt_ids)
    assert last.startswith(TEMPLATE.codec.decode(rendered(context)) + "3") and "B" in last and "Hi" not in last
    assert [turn.rewritten for turn in episode.turns] == [False, False, True, False]
    assert [message["content"] for message in episode.messages] == "Hi 1 A 2 Unseen. S Summary. 3 B 4".split()
    seen = [[message["content"] for message in episode.conversation(one)[0]] for one in episode.contexts]
    assert seen == [["Hi", "1"], ["Hi", "1", "A", "2"], ["S", "Summary.", "3"], ["S", "Summary.", "3", "B", "4"]]
