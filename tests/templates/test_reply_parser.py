import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import ToolCall
from verbatim.templates.reply_parser import TOOL_FORMATS, split_reasoning

PROPERTIES = {"code": {"type": "string"}, "n": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
F, G = '{"name": "f", "arguments": {"code": "7", "n": 7}}', '{"name": "g", "arguments": {}}'
PARALLEL = [
    ("hermes", f"Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>"),
    (
        "qwen3_coder",
        "Wait.\n<tool_call>\n<function=f>\n<parameter=code>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (
        "glm",
        "Wait.<tool_call>f\n<arg_key>code</arg_key>\n<arg_value>7</arg_value><arg_key>n</arg_key>"
        "<arg_value>7</arg_value></tool_call><tool_call>g</tool_call>",
    ),
    ("llama3", f"<|python_tag|>{F}; {G}".replace("arguments", "parameters")),
    ("mistral", 'Wait.[TOOL_CALLS]f[ARGS]{"code": "7", "n": 7}[TOOL_CALLS]g[ARGS]{}'),
    ("mistral", f"Wait.[TOOL_CALLS] [{F}, {G}]"),
]


@pytest.mark.parametrize(("name", "text"), PARALLEL)
def test_parallel_calls_parse(name, text):
    content, calls = TOOL_FORMATS[name](text, TOOLS)
    assert content.strip() == ("" if name == "llama3" else "Wait.")
    assert calls == [ToolCall("f", {"code": "7", "n": 7}), ToolCall("g", {})]


@pytest.mark.parametrize(("name", "text"), PARALLEL)
def test_a_call_cut_short_is_an_error(name, text):
    *whole, last = TOOL_FORMATS[name](text[:-1], TOOLS)[1]
    assert "cut short" in last.error and not any(call.error for call in whole)


@pytest.mark.parametrize("arguments", ["[1]", '"x"', "7", "null"])
def test_arguments_that_are_not_an_object_are_an_error(arguments):
    (call,) = TOOL_FORMATS["hermes"](f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>', TOOLS)[1]
    assert "JSON object" in call.error


def test_a_closing_tag_inside_a_string_is_part_of_the_string():
    text = '<tool_call>{"name": "f", "arguments": {"code": "</tool_call>"}}</tool_call>'
    assert TOOL_FORMATS["hermes"](text, TOOLS) == ("", [ToolCall("f", {"code": "</tool_call>"})])


def test_json_that_is_an_answer_is_not_a_llama_call():
    for text in ('{"total": 3}', '{"name": "Ada", "age": 36}'):
        assert TOOL_FORMATS["llama3"](text, TOOLS) == (text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("<t> a </t>b", ("a", "b")), ("a</t>b", ("a", "b")), ("b<t>a", ("a", "b")), ("b", ("", "b"))],
)
def test_reasoning_parses_with_either_marker_missing(text, expected):
    assert split_reasoning(text, "<t>", "</t>") == expected


@given(st.sampled_from(PARALLEL), st.integers(0, 200), st.integers(0, 20), st.text(max_size=5))
def test_damaged_text_never_raises(case, start, length, inserted):
    name, text = case
    content, calls = TOOL_FORMATS[name](text[:start] + inserted + text[start + length :], TOOLS)
    assert isinstance(content, str) and all(
        isinstance(c.arguments, dict) and bool(c.name) != bool(c.error) for c in calls
    )
