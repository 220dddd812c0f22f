"""Each template's own tool calls: read back exactly, answered as the template would, and never fatal when broken."""

import json
import random

import pytest
from calls import ARGUMENTS, OPENING, TOOLS, calling, read, sampled_ids
from family_templates import FAMILIES, calls, family
from scripted import Observes, play
from templates_at_hand import ALL_NAMES, encode, from_source, full_render, load

from envs import ToolCall, ToolEnv
from verbatim.templates.reply_parser import TOOL_FORMATS
from verbatim.user_error import UserError

both_modes = pytest.mark.parametrize("retokenize", [False, True])


def as_json(tool_calls):
    return json.dumps([[call.name, call.arguments, call.error] for call in tool_calls], sort_keys=True)


class Answers(ToolEnv):
    tools = TOOLS

    def __init__(self):
        self.called = []

    def reset(self, task):
        return OPENING

    def call_tool(self, name, arguments):
        self.called.append([name, arguments, None])
        return f"Rain {len(self.called)}."

    def score(self, reply):
        return float(reply.content == "Wet.")


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NAMES)
def test_three_turns_of_calls_run_in_the_templates_own_format(name):
    template = load(name)
    is_plain = template.tool_format == "plain"
    tools = [tool["function"] for tool in TOOLS] if name == "apertus" else TOOLS
    assert is_plain != ("get_time" in full_render(template, OPENING, tools))
    functions = [[("weather", ARGUMENTS)], [("get_time", {})], [("weather", {"city": "7"})]]
    if template.probe.takes_parallel_calls or not template.probe.takes_calls:
        functions[2].append(("get_time", {"days": 7}))
    replies = [sampled_ids(template, calling(*turn, reasoning_content="Look.")) for turn in functions]
    replies.append(sampled_ids(template, {"role": "assistant", "content": "Wet."}))
    assert all(ids[-1] in template.stop_ids and not set(ids[:-1]) & set(template.stop_ids) for ids in replies)

    episodes = []
    for retokenize in (False, True):
        env = Answers()
        episode = play(env, replies, template, retokenize=retokenize, max_context_tokens=10**5, max_turn_tokens=999)
        assert (episode.stop_reason, episode.reward, episode.metrics["tool_errors"]) == ("done", 1, 0)
        expected = [[name, arguments, None] for turn in functions for name, arguments in turn]
        assert json.dumps(env.called, sort_keys=True) == json.dumps(expected, sort_keys=True)
        episodes.append(episode)

    appended, retokenized = episodes
    places = [place for place, message in enumerate(retokenized.messages) if message["role"] == "assistant"]
    for number in (1, 2, 3):
        whole = template.codec.decode(retokenized.turns[number].prompt_ids)
        before = appended.turns[number - 1]
        added = appended.turns[number].prompt_ids[len(before.prompt_ids) + len(before.sampled_ids) :]
        assert f"Rain {number}." in template.codec.decode(added)
        ending = [] if name.startswith("olmo3") else before.sampled_ids[-1:]  # It shows another in history.
        assert whole.endswith(template.codec.decode(ending + added))
        if not is_plain and name not in ("lfm2", "lfm2_v3", "granite_3_3"):  # These three write no calls.
            history = template.probe.call_form.applied(retokenized.messages[: places[number]])
            assert sum("tool_calls" in message for message in history) == number
            assert whole == full_render(template, history, tools)


# These are written from each publisher's description of its format, and not by its template.
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", 'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'),
        ("gemma4", 'Wait.<|tool_call>call:weather{city:<|"|>Oslo<|"|>, days: 3}<tool_call|><|tool_response>'),
        ("lfm2", 'Wait.<|tool_call_start|>[weather(city="Oslo", days=3)]<|tool_call_end|>'),
        ("lfm2_2_5", '<|tool_call_start|>[weather(city="Oslo",days=3)]<|tool_call_end|>Wait.'),
        ("olmo3_instruct", "Wait.<function_calls>weather(city='Oslo', days=3)</function_calls>"),
        ("granite_3_3", 'Wait.<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}]'),
        (
            "kimi",
            "Wait.<|section|> <|call|>functions.weather:12<|arguments|>"
            '{"city":"Oslo","days":3}<|call_end|><|section_end|>',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
            '{"city":"Oslo","days":3}<|call|>',
        ),
        (
            "inkling",
            "<|content_text|>Wait.<|end_message|><|message_model|>weather<|content_invoke_tool_json|>"
            '{"name":"weather","args":{"city":"Oslo","days":3}}<|end_message|><|content_model_end_sampling|>',
        ),
    ],
)
def test_calls_as_models_write_them(name, text):
    reply = read(load(name), text)
    assert as_json(reply.tool_calls) == as_json([ToolCall("weather", {"city": "Oslo", "days": 3})])
    assert reply.content == "Wait."


# There is one template for each way of writing a call.
FORMATS = [*"qwen3 qwen3_coder glm4moe llama3_1 mistral_medium_3_5 smollm2 gptoss gemma4 inkling".split()]
FORMATS += [*"lfm2 lfm2_2_5 lfm2_v2 olmo3_instruct muse_spark deepseekv4_1_flash".split(), *FAMILIES]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_or_lacks_a_tag_never_runs_with_other_arguments(name):
    template = load(name)
    arguments = {"city": "Oslo", "days": 31, "zip": "0150"}
    ids = sampled_ids(template, calling(("weather", arguments)))
    text = template.codec.decode(ids[:-1])
    cuts = [text[:end] for end in range(len(text))]
    closers = [
        "</parameter>",
        "</arg_value>",
        "</atem:parameter>",
        "</｜DSML｜ parameter>",
        '<|"|>',
        '"',
        "'",
        ",",
        "}",
    ]
    damaged = [
        text[:start] + text[start + len(closer) :]
        for closer in closers
        for start in range(len(text))
        if text.startswith(closer, start)
    ]
    errors = 0
    for sample in cuts + damaged:
        for call in read(template, sample).tool_calls:
            assert call.error or (call.name, call.arguments) == ("weather", arguments), sample
            errors += bool(call.error)
    assert errors > 10


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=search>\n<parameter=query>\npears\n<parameter=limit>\n3\n</parameter>\n</function>\n"
        "</tool_call>",
        "<tool_call><function=search><parameter=query>a</parameter><parameter=query>b</parameter></function></tool_call>",
        "<tool_call><function=search>pears</function></tool_call>",
        '<tool_call>{"name": "search", "query": "pears"}</tool_call>',
        '<tool_call>{"name": "search", "arguments": {"query": "a", "query": "b"}}</tool_call>',
        '<tool_call>{"name": "search", "arguments": {"query": "a"}}, "limit": 3}}</tool_call>',
        '<tool_call>{"name": "search", "arguments": {"query": ' + "[" * 200 + "]" * 200 + "}}</tool_call>",
    ],
    ids=["closer", "xml twice", "no key", "outside", "json twice", "early brace", "deep"],
)
def test_a_call_whose_arguments_are_in_doubt_is_an_error(text):
    (call,) = TOOL_FORMATS["qwen3_coder" if "<function=" in text else "hermes"](text, [])[1]
    assert call.error and call.arguments == {}


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "lfm2"])
def test_a_number_that_json_cannot_hold_is_an_error(name, number):
    template = load(name)
    text = template.probe.calls.write(calling(("weather", {"days": 31}))["tool_calls"])
    assert read(template, text.replace("31", "1e99")).tool_calls[0].arguments == {"days": 1e99}
    (call,) = read(template, text.replace("31", number)).tool_calls
    assert "not a finite number" in call.error and call.arguments == {}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "STRING"}, "7", "7"),
        ({"type": "str, optional"}, "7", "7"),
        ({"type": "List[str]"}, "['a']", ["a"]),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"type": "integer", "enum": 7, "anyOf": 1}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [1, None]}", {"a": [1, None]}),
        ({"type": "integer"}, "7 or 8", "7 or 8"),
        ({}, "NaN", "NaN"),
        (True, "7.5", 7.5),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, expected):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}, "$defs": definitions}}}]
    written = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = TOOL_FORMATS["qwen3_coder"](written, tools)[1]
    assert repr(call.arguments) == repr({"x": expected})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qwen3", "<think>a</think>b"),
        ("qwen3", "a</think>b"),
        ("ministral", "[PONDER]a[/PONDER]b"),
        ("ministral", "[TOOL_CALLS]get_time[ARGS]{} or so"),
    ],
)
def test_markers_in_an_argument_stay_in_it(name, value):
    template = load(name)
    reply = read(template, template.probe.calls.write(calling(("weather", {"city": value}))["tool_calls"]))
    assert as_json(reply.tool_calls) == as_json([ToolCall("weather", {"city": value})])
    assert reply.reasoning == ""


def test_a_call_that_trails_off_in_spaces_is_an_error():
    """With patterns that can give white space back, this takes hours."""
    (call,) = TOOL_FORMATS["glm"]("<tool_call>weather<arg_key>" + " " * 32_000, TOOLS)[1]
    assert call.error


def test_calls_are_read_under_a_template_that_cannot_list_every_schema():
    lists_types = """{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}
{{- p.additionalProperties.type if p.type == "object" }}{% endfor %}{% endfor %}"""
    assert from_source(lists_types + FAMILIES["command_r"]).tool_format == "derived"


def test_a_template_whose_calls_lose_something_is_refused_with_a_way_out():
    flattens = "<call>{{ c.function.name }}{{ c.function.arguments | tojson | replace('true', '1') }}</call>"
    source = family(calls("", flattens, "", ""))
    with pytest.raises(UserError, match="read back exactly. Pass --tool-format plain"):
        from_source(source).prompt(OPENING, TOOLS)
    assert from_source(source.replace("'1'", "'true'")).tool_format == "derived"


@both_modes
@pytest.mark.parametrize("name", ["ministral", "minimax", "gptoss", "gemma4"])
def test_a_malformed_call_is_answered_and_the_episode_goes_on(name, retokenize):
    template = load(name)
    good = sampled_ids(template, calling(("weather", {"city": "Oslo"})))
    text = template.codec.decode(good)
    bad = encode(template, text[: text.index("Oslo")]) + good[-1:]
    replies = [bad, good, good, sampled_ids(template, {"role": "assistant", "content": "Wet."})]
    episode = play(Answers(), replies, template, retokenize=retokenize, max_context_tokens=10**5)
    assert (episode.stop_reason, episode.reward, episode.metrics["tool_errors"]) == ("done", 1, 1)
    last = template.codec.decode(episode.turns[-1].prompt_ids)
    assert last.index("Error: ValueError") < last.index("Rain 1.") < last.index("Rain 2.")


def random_reply(template, whole_replies, rng):
    """A reply of the template's own, or pieces of some, mixed with its control tokens."""
    if rng.random() < 0.3:
        return rng.choice(whole_replies)
    words = [*template.control_tokens.values(), "<think>", "</think>", "<tool_response>", "{{", " ", "\n", "x"]
    ids = []
    for _ in range(rng.randrange(5)):
        whole = rng.choice(whole_replies)
        start = rng.choice([0, rng.randrange(len(whole))])
        end = rng.choice([len(whole), rng.randrange(len(whole))])
        ids += whole[start:end] if rng.random() < 0.6 else encode(template, rng.choice(words))
    return [id for id in ids if id not in template.stop_ids] + [rng.choice(template.stop_ids)]


class AnswersAnything(Observes):
    def step(self, reply):
        step = super().step(reply)
        results = [{"role": "tool", "name": c.name, "tool_call_id": c.id, "content": "Rain."} for c in reply.tool_calls]
        question = [{"role": "user", "content": "And?"}]
        step.observation = {"results": results or question, "user": question, "both": results + question}.get(
            step.observation
        )
        return step


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NAMES)
def test_nothing_that_a_model_samples_makes_a_template_raise(name):
    template = load(name)
    rng = random.Random(name)
    messages = [
        calling(("weather", {"city": "Oslo", "items": [None, {}]})),
        calling(("unknown", {}), reasoning_content="Look."),
        {"role": "assistant", "content": "Wet.", "reasoning_content": "Look."},
    ]
    whole_replies = [sampled_ids(template, message) for message in messages]
    for number in range(12):
        replies = [random_reply(template, whole_replies, rng) for _ in range(4)]
        env = AnswersAnything(*rng.choices(["results", "results", "user", "both"], k=3), tools=TOOLS)
        episode = play(
            env, replies, template, retokenize=number % 3 > 0, max_context_tokens=10**5, max_turn_tokens=9999
        )
        assert (episode.stop_reason, episode.error) == ("done", None)
        assert template.render(episode.messages, TOOLS, add_generation_prompt=False)  # A reward model reads this.


def test_content_beside_reasoning_and_a_call_is_kept_where_the_template_takes_only_one():
    message = calling(("weather", {"city": "Oslo"}), thinking="Hm.") | {"content": "Wait."}
    result = {"role": "tool", "content": "Rain."}
    expected = full_render(load("gptoss"), [*OPENING, message | {"content": "", "thinking": "Hm.\n\nWait."}, result])
    assert load("gptoss").render([*OPENING, message, result]) == expected


@pytest.mark.parametrize(("name", "expected"), [("kimi", "functions.weather:0"), ("ministral", "[ARGS]")])
def test_the_ids_of_other_peoples_data_take_the_form_that_a_template_needs(name, expected):
    message = calling(("weather", {"city": "Oslo"}))
    message["tool_calls"][0]["id"] = "call_abc123def456"
    text = load(name).render([*OPENING, message, {"role": "tool", "tool_call_id": "call_abc123def456", "content": "."}])
    assert expected in text and "call_abc" not in text


@both_modes
def test_a_result_names_the_id_that_the_model_gave_its_call(retokenize):
    template = load("kimi")

    def reply(*numbers):
        written = "".join(f"<|call|>functions.weather:{number}<|arguments|>{{}}<|call_end|>" for number in numbers)
        return [*encode(template, f"<|section|>{written}<|section_end|>"), template.end_of_turn["user"]]

    replies = [reply(0, 1), reply(2), sampled_ids(template, {"role": "assistant", "content": "Wet."})]
    episode = play(Answers(), replies, template, retokenize=retokenize, max_context_tokens=10**5)
    last = template.codec.decode(episode.turns[-1].prompt_ids)
    assert all(f"## Return of functions.weather:{number}\nRain {number + 1}." in last for number in range(3))
    assert not any(turn.rewritten for turn in episode.turns)


def test_sft_refuses_parallel_calls_that_the_template_would_drop():
    with pytest.raises(UserError, match="only one tool call"):
        sampled_ids(load("gptoss"), calling(("weather", {}), ("get_time", {})))


def test_a_schema_that_nothing_serves_is_refused():
    class Unserved(ToolEnv):
        tools = TOOLS
        reset = Answers.reset

    episode = play(Unserved())
    assert (
        not episode.turns and 'shows the tool "weather" as a schema' in episode.error and "call_tool" in episode.error
    )
