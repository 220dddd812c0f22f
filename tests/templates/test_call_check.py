"""A call makes a round trip under a template, or the template is refused with a flag that settles it."""

import pytest
from calls import OPENING, TOOLS, read
from family_templates import JSON, NAME, calls, family
from runs import call
from scripted import Observes, play
from templates_at_hand import ALL_NAMES, from_source, load
from tiny import save_model

import rollout
from verbatim.user_error import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
OWN_CALLS = family(calls("", f"<do>{NAME} {JSON}</do>", "", ""))
SHOWS_TOOLS = "{%- if tools %}"
ASKS_FOR = "<|system|>Write <tool_call>EXAMPLE</tool_call> to call one of "
TAGGED = "tool<arg_key>key</arg_key><arg_value>value</arg_value>"


def asking_for(example, reply="{{ m.content }}"):
    return family(reply).replace("<|system|>", ASKS_FOR.replace("EXAMPLE", example), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NAMES)
def test_every_template_at_hand_makes_the_round_trip(name):
    load(name).check_round_trip(OPENING, TOOLS)
    load(name).check_round_trip([SYSTEM, *OPENING], TOOLS)


def test_an_opening_may_have_images_examples_and_a_prefill():
    picture = {"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "And here?"}]}
    opening = [*OPENING, {"role": "assistant", "content": "Wet."}, picture, {"role": "assistant", "content": "It is"}]
    load("qwen3").check_round_trip(opening, TOOLS)


@pytest.mark.parametrize(
    ("source", "problem", "tool_format"),
    [
        (
            OWN_CALLS.replace("</do>", "{{ ' #' ~ c.id if m != messages[-1] }}</do>"),
            "differs from a full render",
            "plain",
        ),
        (OWN_CALLS.replace(SHOWS_TOOLS, "{%- if tools and messages[0].role == 'system' %}"), "only in some", "plain"),
        (OWN_CALLS.replace(SHOWS_TOOLS, "{%- if tools and messages[0].role != 'system' %}"), "tools out", "plain"),
        (OWN_CALLS.replace(SHOWS_TOOLS, "{%- if tools and messages[-1].role == 'user' %}"), "tools out", "plain"),
        (OWN_CALLS.replace("<|tool|>{{ m.content }}<|end|>", ""), "result as a tool's", "plain"),
        (asking_for(TAGGED), "asks for calls like", "glm"),
        (asking_for("<function=f><parameter=k>v</parameter></function>"), "asks for calls like", "qwen3_coder"),
        (asking_for("tool(key=value)"), "asks for calls like", "plain"),
    ],
    ids=["id in history", "with system", "without system", "after a user", "no result", "tags", "functions", "python"],
)
def test_a_template_that_makes_no_round_trip_names_a_format_that_does(source, problem, tool_format):
    with pytest.raises(UserError, match=f"{problem}.*--tool-format {tool_format}"):
        from_source(source).check_round_trip([SYSTEM, *OPENING], TOOLS)
    from_source(source, tool_format=tool_format).check_round_trip([SYSTEM, *OPENING], TOOLS)


@pytest.mark.parametrize("retokenize", [False, True])
@pytest.mark.parametrize(
    ("prompt", "after_result"),
    [
        ("<|assistant|><think></think>", "<|assistant|><think></think>"),
        ("{{ '<|assistant|>' if add_generation_prompt and messages[-1].role != 'tool' }}", ""),
    ],
    ids=["always prompts", "no header"],
)
def test_a_result_is_shown_in_the_templates_own_form(prompt, after_result, retokenize):
    template = from_source(OWN_CALLS.partition("{% if add_generation_prompt")[0] + prompt)
    template.check_round_trip(OPENING, TOOLS, retokenize)
    env = Observes([{"role": "tool", "content": "Rain."}], opening=OPENING, tools=TOOLS)
    second = play(env, ["<do>weather {}</do>"], template, retokenize=retokenize).turns[1]
    assert template.codec.decode(second.prompt_ids).endswith(f"</do><|end|><|tool|>Rain.<|end|>{after_result}")


def test_a_named_format_that_does_not_read_the_templates_calls_is_refused():
    with pytest.raises(UserError, match="not read back as mistral"):
        from_source(OWN_CALLS, tool_format="mistral").check_round_trip(OPENING, TOOLS)


@pytest.mark.parametrize(
    ("name", "text", "errors"),
    [
        ("llama3_1", '<|python_tag|>weather.call(city="Oslo")', [True]),
        ("llama3_1", '[weather(city="Oslo"), get_time()]', [True, True]),
        ("llama3_1", '{"name": "get_time", "parameters": {}}; weather(city="Oslo")', [False, True]),
        ("lfm2", '[weather(city="Oslo")]', [True]),
        ("lfm2", "<|tool_call_start|>[weather(city=), get_time()]<|tool_call_end|>", [True, True]),
        ("olmo3_instruct", '<function_calls>get_time()</function_calls>\nweather(city="Oslo")', [False, True]),
        ("lfm2", 'I ran weather(city="Oslo").\nget_time() gave noon.', []),
    ],
)
def test_a_python_style_call_comes_back_as_a_call_or_an_error(name, text, errors):
    assert [bool(call.error) for call in read(load(name), text).tool_calls] == errors


@pytest.mark.slow
def test_a_run_is_refused_at_start_up_if_its_envs_tools_make_no_round_trip(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(asking_for(TAGGED))
    env = tmp_path / "env.py"
    env.write_text(
        f"from envs import Env\nclass Calls(Env):\n    tools = {TOOLS!r}\n"
        "    tasks = classmethod(lambda cls, split: [{}])\n    def reset(self, task): return 'Go.'\n"
    )
    model = tmp_path / "model"
    save_model(model)
    with pytest.raises(UserError, match="--tool-format glm"):
        call(rollout.main, ["--model", model, "--env", f"{env}:Calls", "--chat-template", template])
