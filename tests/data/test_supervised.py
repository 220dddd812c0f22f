"""What SFT shows and trains, for each form of row."""

import json
import re

import pytest
from openings import OPENING
from runs import write_jsonl
from templates_at_hand import NAMES, encode
from templates_at_hand import load as shipped
from tiny import ROOT, make_tokenizer

import train_sft
from chat_template import ChatTemplate
from episode import Episode, Turn
from verbatim.data.split import DataRecord
from verbatim.data.supervised import load_conversations
from verbatim.user_error import UserError

CHATML = ChatTemplate(make_tokenizer(), "chatml")
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
THOUGHT = "<think>\nSix sevens.\n</think>\n\n42"
STOCK = {"name": "stock", "description": "How many.", "parameters": {"type": "object", "properties": {}}}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def custom(body, head=""):
    """ChatML in which `body` writes the message `m`."""
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}"
    source = head + turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    return ChatTemplate(make_tokenizer(template=source))


@pytest.fixture
def turns(tmp_path):
    """The prompt and the target of each turn that a row is trained in, as text."""

    def read(row, template=CHATML, *flags, record=None):
        args = train_sft.parse(["--data", str(write_jsonl(tmp_path / "a.jsonl", [row])), "--eval-every", "0", *flags])
        data, _ = load_conversations(args, template, 4096, record)
        decode = template.codec.decode
        return [(decode(turn.prompt_ids), decode(turn.sampled_ids)) for turn in data.sample(1)[0].turns]

    return read


def retry(first, second, **columns):
    return {"messages": [user("Q"), assistant("41", **first), user("Again."), assistant("42", **second)], **columns}


@pytest.mark.parametrize(
    "row",
    [
        retry({"weight": 0}, {"weight": 1.0}),
        retry({"train": False}, {}),
        retry({"Loss": "false"}, {"Loss": None}),
        retry({"loss_mask": 0}, {"loss_mask": 1}),
        retry({"mask": True}, {"mask": False}),
        retry({"masked": True}, {}),
        retry({}, {}, loss_mask=[0, 0, 0, 1]),
    ],
)
def test_a_masked_message_is_shown_and_not_trained(row, turns):
    ((prompt, target),) = turns(row)
    assert "41" in prompt and target == "42<|im_end|>"


def test_the_last_message_that_is_not_masked_counts_as_last(turns):
    assert turns(retry({}, {"weight": 0}), CHATML, "--train-on", "last") == [(ASKED, "41<|im_end|>")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (retry({"weight": 0.5}, {}), '"weight" is 0.5'),
        (retry({}, {}, weight=2), '"weight" is 2'),
        (retry({"mask": 1}, {}), '"mask" of 1'),
        (retry({"weight": 0, "train": True}, {}), "disagree"),
        (retry({"weight": 0}, {"weight": 0}), "masked"),
        (retry({"train_detail": [{"begin_offset": 0}]}, {}), '"train_detail"'),
        (retry({}, {}, loss_mask=[0, 1]), "2 values for 4 messages"),
        (retry({}, {}, images=["a.png"]), '"images"'),
        (retry({}, {}, chat_template_kwargs={"enable_thinking": False}), '"chat_template_kwargs"'),
        ({"messages": [user("Q", train=True), assistant("42")]}, "train a user message"),
        ({"prompt": "Q", "completion": "42", "Image": "a.png"}, '"image"'),
        ({"prompt": "Q", "completion": "41", "label": False}, '"label"'),
        *(
            ({"prompt": "Q", "completion": "41", "Label": label}, '"label"')
            for label in ("False", " FALSE", 0, "0", 0.0)
        ),
        (retry({}, {}, label="no"), '"label"'),
        ({"messages": [user(None), assistant("42")]}, "the user has no text"),
        ({"conversations": [{"from": "human", "value": ""}, {"from": "gpt", "value": "42"}]}, "the user has no text"),
        ({"instruction": "Q", "history": [[None, "41"]], "output": "42"}, "the user has no text"),
        ({"messages": [user("Q"), assistant(None)]}, "the assistant has no text"),
        ({"messages": [user("Q"), assistant(" ")]}, "would be trained is empty"),
        (retry({"role": "AI"}, {}), "role 'AI'"),
        (retry({}, {}, context="A passage."), '"context"'),
        ({"prompt": "Q", "input": "6, 7", "completion": "42"}, '"input"'),
        ({"prompt": "Q", "completion": "", "answer": "42"}, '"completion" is empty'),
        ({"prompt": "Q", "completion": float("nan")}, '"completion" is empty'),
        ({"instruction": "Q", "history": [["Q", "41"]], "output": ""}, '"output" is empty'),
        ({"question": "Q", "context": "A passage.", "answer": "42"}, '"context"'),
        ({"prompt": ASKED, "completion": "42"}, "--raw-prompts"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(row, expected, turns):
    with pytest.raises(UserError, match=f"row 1: .*{expected}"):
        turns(row)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "42"}]},
        {"instruction": "Q", "input": "", "output": "42"},
        {"Prompt": "Q", "Completion": "42"},
        {"MESSAGES": [{"Role": "User", "Content": "Q"}, {"Role": "Assistant", "Content": "42"}]},
        {"messages": [user("Q")], "response": "42"},
        {"messages": [user("Q", role=" user"), assistant("42", role="assistant ")], "prompt": "Q", "label": "True"},
    ],
)
def test_each_form_of_row_gives_the_same_turn_after_its_system_column(row, turns):
    assert turns(row) == [(ASKED, "42<|im_end|>")]
    assert turns(row | {"System": "Be brief."}) == [
        (f"<|im_start|>system\nBe brief.<|im_end|>\n{ASKED}", "42<|im_end|>")
    ]


def test_an_answer_is_the_reply_to_a_conversation_that_ends_in_a_question(turns):
    ((prompt, target),) = turns({"messages": [user("Q"), assistant("41"), user("Again.")], "answer": "42"})
    assert "Again." in prompt and target == "42<|im_end|>"


def test_an_alpaca_history_and_input_are_used(turns):
    first, second = turns({"history": [["Q", "41"]], "instruction": "Multiply.", "input": "6, 7", "output": "42"})
    assert first == (ASKED, "41<|im_end|>")
    assert "Multiply.\n\n6, 7" in second[0] and second[1] == "42<|im_end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant(THOUGHT)]},
        {"messages": [user("Q"), assistant("42", reasoning_content="Six sevens.")]},
        {"prompt": "Q", "reasoning": "Six sevens.", "completion": "42"},
    ],
)
def test_reasoning_is_trained_where_the_template_strips_it(row, turns):
    strips = custom('{{ m.content.split("</think>")[-1] }}')
    assert turns(row, strips) == [(ASKED, f"{THOUGHT}<|im_end|>")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_reasoning_is_trained_once_or_a_note_says_that_thinking_is_off(name, turns):
    template = shipped(name)
    record = DataRecord()
    ((prompt, target),) = turns({"messages": [user("Q"), assistant(THOUGHT)]}, template, record=record)
    reply, _ = template.parse(Turn.of(encode(template, prompt), encode(template, target)))
    assert reply.content == "42"
    assert reply.reasoning == ("" if record.notes else "Six sevens.")
    assert all("thinking turned off" in note for note in record.notes)


@pytest.mark.parametrize(
    "row",
    [
        {"tools": [STOCK], "messages": [user("Q"), assistant(None, tool_calls=[{"function": {"name": "stock"}}])]},
        {"functions": [STOCK], "messages": [user("Q"), assistant(None, function_call={"name": "stock"})]},
        {
            "Tools": json.dumps([STOCK]),
            "conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": '{"name": "stock"}'}],
        },
    ],
)
def test_calls_are_trained_in_a_format_that_has_no_parser(row, turns):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments|tojson }}{% endfor %}"
    template = custom("{{ m.content }}" + calls, head="{{ tools | tojson if tools }}")
    ((prompt, target),) = turns(row, template)
    assert template.tool_format is None
    assert "How many." in prompt and target == "stock {}<|im_end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q"), assistant("It is")], "completion": " 42"},
        {"prompt": "Q", "prefill": "It is", "completion": [assistant(" 42")]},
        {"messages": [user("Q"), assistant("It is", prefix=True), assistant(" 42")]},
    ],
)
def test_a_prefill_is_continued_and_not_trained(row, turns):
    assert turns(row) == [(f"{ASKED}It is", " 42<|im_end|>")]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "llama3_1", "smollm2"])
@pytest.mark.parametrize(("start", "rest"), [("It is", " wet."), ("<think>\nIt is", " wet.\n</think>\n\nRain.")])
def test_a_logged_reply_is_trained_from_where_its_prefill_ended(name, start, rest, turns):
    template = shipped(name)
    sampled = [*encode(template, rest), template.end_of_turn["user"]]
    turn = Turn.of(template.prompt([*OPENING, assistant(start)]), sampled)
    _, message = template.parse(turn, prefill=assistant(start))
    row = json.loads(Episode(0, stop_reason="done", messages=[*OPENING, message], turns=[turn]).to_json())
    assert turns(row, template) == [(template.codec.decode(turn.prompt_ids), template.codec.decode(sampled))]


def test_raw_prompts_are_trained_as_they_are(turns):
    base = ChatTemplate(make_tokenizer(eos="</s>", template=None), raw_prompts=True)
    assert turns({"prompt": "6 * 7 =", "completion": " 42"}, base) == [("6 * 7 =", " 42</s>")]
    with pytest.raises(UserError, match="row 1: the model has no chat template"):
        turns({"messages": [user("Q"), assistant("42")]}, base)

    chat = ChatTemplate(make_tokenizer(eos="</s>"), raw_prompts=True)
    for completion in ("42", "42<|im_end|>\n"):
        assert turns({"prompt": ASKED, "completion": completion}, chat) == [(ASKED, "42<|im_end|>")]


def test_text_parts_may_hold_their_text_as_a_value(turns):
    row = {"messages": [user([{"type": "text", "value": "Q"}]), assistant([{"type": "text", "value": "42"}])]}
    assert turns(row) == [(ASKED, "42<|im_end|>")]


def test_a_template_that_stops_after_the_reasoning_is_refused(turns):
    template = custom("{% if m.thinking %}{{ m.thinking }}<|im_end|><|im_start|>answer\n{% endif %}{{ m.content }}")
    assert turns({"messages": [user("Q"), assistant("42")]}, template) == [(ASKED, "42<|im_end|>")]
    with pytest.raises(UserError, match=r"row 1: .*without its content"):
        turns({"messages": [user("Q"), assistant("42", thinking="Six sevens.")]}, template)


def logged(messages, places, **fields):
    """The log of an episode in which the messages at `places` were sampled."""
    sampled = [Turn.of(CHATML.prompt(messages[:at]), encode(CHATML, messages[at]["content"])) for at in places]
    return json.loads(Episode(0, stop_reason="done", messages=messages, turns=sampled).to_json()) | fields


HINTED = [user("Q"), assistant("41"), user("Look."), assistant("Hint"), user("Again."), assistant("42")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (logged(HINTED, [1, 5]), ["41", "42"]),
        (logged(HINTED, [3, 5]), ["Hint", "42"]),
        (logged(HINTED[:4], [1]), ["41"]),
        (
            logged(
                [*HINTED, user("New."), assistant("43")],
                [1, 5, 7],
                contexts=[{"start": 0, "reply": 3}, {"start": 0, "reply": 5}, {"start": 6, "reply": 7}],
            ),
            ["41", "42", "43"],
        ),
        (
            logged(
                [*HINTED, user("New."), assistant("43")],
                [3, 7, 5],
                contexts=[{"start": 0, "reply": 3}, {"start": 6, "reply": 7}, {"start": 0, "reply": 5}],
            ),
            ["43", "Hint", "42"],
        ),
    ],
    ids=["in an observation", "in the opening", "a prefill with no reply", "guessed before a new context", "in turns"],
)
def test_what_the_env_wrote_as_the_assistant_is_not_trained(row, expected, turns):
    assert [target.removesuffix("<|im_end|>") for _, target in turns(row)] == expected


def test_a_log_of_another_tokenizer_is_refused_unless_it_shows_what_was_sampled(turns):
    row = logged(HINTED, [5]) | {"turns": [{"prompt_ids": [5], "sampled_ids": [6]}]}
    with pytest.raises(UserError, match="the log does not say which"):
        turns(row)
    for evidence in ({"task": {"prompt": HINTED[:5]}}, {"contexts": [{"start": 0, "reply": 5}]}):
        assert [target for _, target in turns(row | evidence)] == ["42<|im_end|>"]


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        (assistant("\n"), "Wet."),
        (assistant(" "), " Wet."),
        (assistant("", reasoning_content="It"), " is.\n</think>\n\nWet."),
    ],
)
def test_a_prefill_of_white_space_or_of_reasoning_is_not_trained(prefill, rest, turns):
    template = shipped("qwen2_5")
    turn = Turn.of(template.prompt([user("Q"), prefill]), [*encode(template, rest), template.end_of_turn["user"]])
    _, message = template.parse(turn, prefill=prefill)
    row = json.loads(Episode(0, stop_reason="done", messages=[user("Q"), message], turns=[turn]).to_json())
    assert turns(row, template) == [(template.codec.decode(turn.prompt_ids), f"{rest}<|im_end|>")]


def test_content_that_a_template_drops_beside_a_call_is_refused_with_a_way_out(turns):
    row = {"tools": [STOCK], "messages": [user("Q"), assistant("Wait.", tool_calls=[{"function": {"name": "stock"}}])]}
    with pytest.raises(UserError, match=r"without its content.*--tool-format plain"):
        turns(row, shipped("llama3_1"))
    ((_, target),) = turns(row, shipped("llama3_1", tool_format="plain"))
    assert target.startswith('Wait.\n<tool_call>{"name": "stock"')


def test_a_huge_prompt_is_left_out_without_being_rendered(turns, monkeypatch):
    monkeypatch.setattr("verbatim.data.supervised.turns_at", lambda *_: pytest.fail("It was rendered."))
    with pytest.raises(UserError, match="over 4096 tokens"):
        turns({"prompt": "word " * 200_000, "completion": "No."})


def test_a_row_that_only_a_whole_render_refuses_is_skipped_on_request(tmp_path):
    template = custom("{{ raise_exception('No cats.') if m.content == 'cat' else m.content }}")
    data = str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": word, "completion": "A"} for word in ("dog", "cat")]))

    def step(*flags):
        args = train_sft.parse(["--data", data, "--eval-every", "0", *flags])
        return load_conversations(args, template, 4096)[0].batch(0, 1, 2)

    with pytest.raises(UserError, match="row 2: .*No cats.*--skip-bad-rows"):
        step()
    assert len(step("--skip-bad-rows")) == 1


def test_the_manuals_row_with_tools_trains_the_call_and_the_answer(turns, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "sft.md").read_text(), re.DOTALL)
    exec(code, {})
    (prompt, call), (later_prompt, answer) = turns(
        json.loads((tmp_path / "shop.jsonl").read_text()), shipped("qwen2_5")
    )
    assert "How many of an item" in prompt and "<tool_response>\n7\n" in later_prompt
    assert call == '<tool_call>\n{"name": "stock", "arguments": {"item": "pears"}}\n</tool_call><|im_end|>'
    assert answer == "There are 7 pears.<|im_end|>"
