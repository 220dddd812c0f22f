"""Prompts that end inside the assistant's message, and prompts that are sent as they are."""

import pytest
from calls import OPENING, TOOLS
from scripted import Observes, play
from templates_at_hand import NAMES, NOW, encode, full_render, load
from tiny import make_tokenizer
from tokenizers import processors

from chat_template import ChatTemplate
from episode import Turn
from verbatim.user_error import UserError


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_prefill_is_left_open_as_transformers_leaves_it(name):
    template = load(name)
    for text in ("Let me look.", "It is: "):
        messages = [*OPENING, assistant(text)]
        options = dict(continue_final_message=True, strftime_now=NOW.strftime, tokenize=False)
        expected = template.tokenizer.apply_chat_template(messages, **options)
        prompt = template.prompt(messages)
        assert prompt == encode(template, expected)
        reply, message = template.parse(Turn.of(prompt, encode(template, "Rain")), prefill=messages[-1])
        assert reply.text == "Rain"
        assert reply.content == message["content"] == expected[expected.rindex(text.strip()) :] + "Rain"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "smollm2"])
@pytest.mark.parametrize("prefill", [assistant("<think>\nIt is"), assistant("", reasoning_content="It is")])
def test_a_prefill_of_reasoning_leaves_one_block_open(name, prefill):
    template = load(name)
    prompt = template.prompt([*OPENING, prefill])
    text = template.codec.decode(prompt)
    assert text.endswith("<think>\nIt is") and text.count("think>") == 1
    reply, _ = template.parse(Turn.of(prompt, encode(template, " wet.</think>Rain.")), prefill=prefill)
    assert (reply.reasoning, reply.content) == ("It is wet.", "Rain.")


def test_a_call_that_the_prefill_began_is_read():
    template = load("qwen2_5")
    prefill = assistant('<tool_call>\n{"name": "weather", ')
    rest = encode(template, '"arguments": {"city": "Oslo"}}\n</tool_call>')
    reply, _ = template.parse(Turn.of(template.prompt([*OPENING, prefill], TOOLS), rest), TOOLS, prefill=prefill)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_rendered_prompt_is_recognised_and_plain_text_is_not(name):
    template = load(name)
    assert template.is_rendered(full_render(template, OPENING))
    for text in ("", "2 + 2?\n", "2 + 2?\nAnswer:", "Ask the assistant\n", "Start with <think>"):
        assert not template.is_rendered(text)


def test_a_generation_prompt_of_plain_text_never_matches():
    source = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
    assert not ChatTemplate(make_tokenizer(template=source)).is_rendered("2 + 2?\nAnswer:")


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_model_with_no_template_takes_raw_prompts(adds_bos):
    tokenizer = make_tokenizer(eos="</s>", template=None)
    bos = tokenizer.bos_token_id
    if adds_bos:
        adder = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
        tokenizer.backend_tokenizer.post_processor = adder
    with pytest.raises(UserError, match="--raw-prompts"):
        ChatTemplate(tokenizer)
    template = ChatTemplate(tokenizer, raw_prompts=True)
    ids = [*encode(template, "hello"), tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert template.raw_prompt("hello<|im_end|>") == ([bos, *ids] if adds_bos else ids)
    assert template.raw_prompt("<s>hello<|im_end|>") == [bos, *ids]
    assert template.stop_ids == [tokenizer.eos_token_id]
    assert template.history_change() is None
    with pytest.raises(UserError, match="no chat template"):
        template.prompt(OPENING)


@pytest.mark.parametrize("retokenize", [False, True])
def test_an_episode_says_which_replies_were_sampled_where_the_env_wrote_one(retokenize):
    written = [
        {"role": "user", "content": "See:"},
        {"role": "assistant", "content": "mine"},
        {"role": "user", "content": "Go."},
    ]
    episode = play(Observes(written, "Again."), ["one", "two", "three"], retokenize=retokenize)
    assert [episode.messages[context.reply]["content"] for context in episode.turn_contexts()] == [
        "one",
        "two",
        "three",
    ]


def test_an_episode_says_which_replies_were_sampled_after_the_envs_own_examples():
    opening = [{"role": "user", "content": "1+1?"}, assistant("2"), {"role": "user", "content": "2+2?"}]
    episode = play(Observes("Again.", opening=opening), ["five", "four"])
    assert [episode.messages[context.reply]["content"] for context in episode.contexts] == ["five", "four"]
