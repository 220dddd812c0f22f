"""An exported model gets, from a stock server, the prompts that it was trained on."""

import copy
import json
from pathlib import Path

import pytest
import runs
from calls import ARGUMENTS, OPENING, TOOLS, calling, sampled_ids
from templates_at_hand import ALL_NAMES, NOW, from_source, load
from tiny import CHATML, make_tokenizer, save_model
from tool_templates import FOR_TOOLS
from transformers import AutoTokenizer, GenerationConfig

import checkpoint
from chat_template import ChatTemplate
from verbatim.templates import served
from verbatim.templates.served import serve_command


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def result(number, content):
    return say("tool", content, name="weather", tool_call_id=f"c0000000{number}")


CONVERSATIONS = [
    (OPENING, None),
    (OPENING, TOOLS),
    ([say("system", "Be {{ brief }}."), *OPENING, say("assistant", "Rain."), say("user", "A"), say("user", "B")], None),
    ([say("developer", "Be brief."), *OPENING, say("assistant", "Rain."), say("system", "Last try.")], TOOLS),
    ([say("system", "Be brief."), *OPENING, calling(("weather", ARGUMENTS)), result(0, "Rain.")], TOOLS),
    ([*OPENING, say("assistant", "Rain."), result(0, "Snow.")], None),
    *(
        ([*OPENING, calling(("weather", {"city": "Oslo"}), **{field: "Look."}), result(0, "Rain.")], TOOLS)
        for field in ("reasoning_content", "reasoning", "thinking")
    ),
    ([*OPENING, say("assistant", "Rain.", reasoning_content="Look."), say("user", "Sure?")], None),
]


def stock(template, messages, tools=None, **variables):
    tokenizer = copy.copy(template.tokenizer)
    tokenizer.chat_template = template.served()
    options = dict(tools=tools, add_generation_prompt=True, strftime_now=NOW.strftime, tokenize=False)
    return tokenizer.apply_chat_template(messages, **options, **variables)


def trained(template, messages, tools=None):
    return template.codec.decode(template.prompt(messages, tools))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALL_NAMES if name != "kimi"])  # Its servers make its ids.
def test_the_saved_template_gives_the_prompts_of_training(name):
    template = load(name)
    for messages, tools in CONVERSATIONS:
        assert stock(template, messages, tools) == trained(template, messages, tools)


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "qwen3"])
def test_plain_tools_are_served_from_messages_as_the_api_sends_them(name):
    template = load(name, tool_format="plain")
    message = calling(("weather", json.dumps(ARGUMENTS)), ("get_time", ""), reasoning_content="Look.")
    parts = [{"type": "text", "text": "What is "}, {"type": "text", "text": "the weather?"}]
    messages = [say("user", parts), message | {"content": None}, result(0, {"sky": "grå"}), result(1, [12, 30])]
    assert "You can call these tools" in trained(template, messages, TOOLS)
    assert stock(template, messages, TOOLS) == trained(template, messages, TOOLS)


@pytest.mark.parametrize("value", [False, None, 0.5, "it's {{ 7*7 }} %} \\ \n \U0001f600", {"a": {"b": [1]}}])
def test_variables_become_defaults_that_a_request_can_override(value):
    template = from_source("{{ mood | tojson }}" + CHATML, kwargs={"mood": value})
    assert stock(template, OPENING) == trained(template, OPENING)
    assert stock(template, OPENING, mood=7).startswith("7<|im_start|>")


def test_both_named_templates_are_saved():
    template = ChatTemplate(make_tokenizer(template={"default": CHATML, "tool_use": FOR_TOOLS}))
    for messages, tools in CONVERSATIONS:
        assert stock(template, messages, tools) == trained(template, messages, tools)


def test_a_saved_template_can_be_trained_on_and_saved_again():
    first = load("smollm2")
    second = from_source(first.served())
    for messages, tools in CONVERSATIONS:
        assert stock(second, messages, tools) == trained(second, messages, tools) == trained(first, messages, tools)


def test_a_template_that_needs_no_fold_is_saved_as_it_is():
    template = ChatTemplate(make_tokenizer(), "qwen3_with_thinking")
    assert template.served() == template.source


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("smollm2", "--enable-auto-tool-choice --tool-call-parser hermes"),
        ("gptoss", "--reasoning-parser openai_gptoss --enable-auto-tool-choice --tool-call-parser openai"),
        ("words", " # No --tool-call-parser is known for this model's calls."),
    ],
)
def test_the_command_names_the_parsers(name, flags):
    assert serve_command(load(name), Path("my run/model")) == f"vllm serve 'my run/model' {flags}"


@pytest.mark.long
def test_vllm_has_the_parsers_that_are_named_and_they_read_the_calls():
    pytest.importorskip("vllm")
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    call_parsers = {*served._CALL_PARSERS.values(), *served._CALL_PARSERS_BY_SIGN.values()}
    assert call_parsers <= set(ToolParserManager.list_registered())
    assert set(served._REASONING_PARSERS_BY_SIGN.values()) <= set(ReasoningParserManager.list_registered())

    request = ChatCompletionRequest(model="any", messages=OPENING, tools=TOOLS)
    for name in "smollm2 qwen3_coder glm5 llama3_1 gemma4 lfm2_v2 olmo3_instruct".split():
        template = load(name)
        parser = ToolParserManager.get_tool_parser(serve_command(template, Path("m")).split()[-1])
        text = template.codec.decode(sampled_ids(template, calling(("weather", {"city": "Oslo"})))[:-1])
        (call,) = parser(template.tokenizer).extract_tool_calls(text, request).tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"}), name


@pytest.mark.slow
def test_a_run_and_its_checkpoint_export_the_template_and_the_stop_tokens(tmp_path, capsys):
    tokenizer = make_tokenizer(eos="</s>", template={"default": "{{ mood }}" + CHATML, "tool_use": FOR_TOOLS})
    base = save_model(tmp_path / "base", tokenizer=tokenizer)
    run = tmp_path / "run"
    runs.train(base, run, "--steps", 1, "--chat-template-kwargs", '{"mood": "Calm."}')
    assert f"vllm serve {run}/model --enable-auto-tool-choice --tool-call-parser hermes" in capsys.readouterr().out
    runs.call(checkpoint.main, [run / "checkpoints" / "step-000001", tmp_path / "again"])

    first = runs.episodes(run, 1)[0]
    for folder in (run / "model", tmp_path / "again"):
        saved = AutoTokenizer.from_pretrained(folder)
        prompt = saved.apply_chat_template(first.messages[:1], add_generation_prompt=True)["input_ids"]
        assert prompt == first.turns[0].prompt_ids and saved.decode(prompt).startswith("Calm.")
        assert "Look it up." in saved.apply_chat_template(OPENING, tools=TOOLS, tokenize=False)
        assert saved.decode(GenerationConfig.from_pretrained(folder).eos_token_id) == "</s><|im_end|>"
