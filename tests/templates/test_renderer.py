"""Every publisher's template that the trl package ships, read in place, against transformers' own rendering."""

import re

import pytest
from openings import OPENING
from templates_at_hand import NAMES, encode, full_render, load

from episode import Turn
from verbatim.templates.inspector import report


def shows(template, messages):
    try:
        return messages[-1]["content"] in full_render(template, messages)
    except Exception:
        return False


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nIt is wet.\n</think>\n\nYes.<|im_end|>"),
        ("deepseek_r1_distill", "It is wet.</think>Yes.<｜end▁of▁sentence｜>"),
        ("qwen3_5_nothink", "Yes.<|im_end|>"),
        ("glm5", "It is wet.</think>Yes.<|user|>"),
    ],
)
def test_reasoning_is_trained_wherever_the_prompt_leaves_room_for_it(name, expected):
    template = load(name)
    (turn,) = template.to_turns([*OPENING, {"role": "assistant", "reasoning_content": "It is wet.", "content": "Yes."}])
    assert template.codec.decode(turn.sampled_ids) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<|im_end|>"),
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("llama3_1_v2", "<|eot_id|>"),
        ("olmo3_instruct", "<|im_end|>"),
        ("glm4moe", "<|user|>"),
        ("gptoss", "<|return|>"),
    ],
)
def test_the_token_that_ends_a_turn_is_found(name, expected):
    template = load(name)
    assert template.codec.decode([template.end_of_turn["user"]]) == expected


def test_there_are_104():
    assert len(NAMES) == 104


@pytest.mark.slow
@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", NAMES)
def test_three_turns_match_a_full_render(name, role):
    template = load(name)
    history, as_shown = list(OPENING), list(OPENING)
    prompt = template.prompt(history)
    assert prompt == encode(template, full_render(template, history))
    for number in range(3):
        reply, seen = f"Reply {number}.", {"role": role, "content": f"Seen {number}."}
        assistant = {"role": "assistant", "content": reply}
        if role == "tool":
            seen |= {"name": "weather", "tool_call_id": "c00000000"}
        is_folded = role == "tool" and not template.probe.takes_role("tool")
        if is_folded and shows(template, [*as_shown, assistant, seen]):
            # It may be folded only because the template would then give the assistant no turn.
            unprompted = template.tokenizer.apply_chat_template([*as_shown, assistant, seen], tokenize=False)
            assert unprompted == full_render(template, [*as_shown, assistant, seen])
        folded = {"role": "user", "content": f"<tool_response>\n{seen['content']}\n</tool_response>"}
        as_shown += [assistant, folded if is_folded else seen]
        expected = full_render(template, as_shown)
        assert seen["content"] in expected
        piece = encode(template, expected.rpartition(reply)[2])

        cut = Turn.of(prompt, encode(template, reply), finish_reason="length")
        assert template.appended(cut, history, 1, [seen]) == prompt + cut.sampled_ids + piece
        # A model that writes the template's own ending must get the same prompt, with nothing doubled.
        ends = [index + 1 for index, id in enumerate(piece[:3]) if id in template.stop_ids]
        assert ends or name == "gptoss"  # which ends a reply with one token, and shows another in history
        ended = Turn.of(prompt, cut.sampled_ids + (piece[: ends[0]] if ends else [template.end_of_turn["user"]]))
        prompt = template.appended(ended, history, 1, [seen])
        assert prompt == (
            cut.prompt_ids + cut.sampled_ids + piece if ends else ended.prompt_ids + ended.sampled_ids + piece
        )

        history += [assistant, seen]
        assert template.prompt(history) == encode(template, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_conversations_become_turns_that_parse_back(name):
    template = load(name)
    messages = [*OPENING, {"role": "assistant", "content": "Rain."}, {"role": "user", "content": "Sure?"}]
    messages.append({"role": "assistant", "reasoning_content": "It is wet.", "content": "Yes."})
    turns = template.to_turns(messages)
    assert [turn.prompt_ids for turn in turns] == [template.prompt(messages[:1]), template.prompt(messages[:3])]
    assert [template.parse(turn)[0].content for turn in turns] == ["Rain.", "Yes."]
    is_written = "It is wet." in template.codec.decode(turns[1].sampled_ids)
    assert template.parse(turns[1])[0].reasoning == ("It is wet." if is_written else "")
    for turn in turns:
        assert [id in template.stop_ids for id in turn.sampled_ids] == [False] * (len(turn.sampled_ids) - 1) + [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_inspector_marks_the_replies_as_trained_and_not_the_users_words(name):
    table = report(load(name)).partition("─┼─")[2].splitlines()[1:]
    for side in (0, 1):
        column = "".join(line.split(" │")[side].strip() for line in table).replace("·", "")
        trained = "".join(re.findall("«(.*?)»", column))
        assert "41" in trained and "42" in trained
        assert "low." in column and "low." not in trained


@pytest.mark.parametrize(
    ("name", "tool_format", "rewrites"),
    [
        ("qwen2_5", "hermes", False),
        ("qwen3", "hermes", True),
        ("qwen3_coder", "qwen3_coder", False),
        ("qwen3_5_think", "qwen3_coder", True),
        ("nemotron_3_nano", "qwen3_coder", True),
        ("glm4moe", "glm", True),
        ("glm5", "glm", True),
        ("laguna", "glm", False),
        ("llama3_1", "llama3", False),
        ("mistral_medium_3_5", "mistral", False),
        ("smollm2", "plain", False),
        ("deepseek_r1_distill", "plain", True),
        ("gptoss", "derived", True),
        ("gemma4", "derived", True),
    ],
)
def test_formats_and_rewriting_are_detected(name, tool_format, rewrites):
    template = load(name)
    assert (template.tool_format, template.history_change() is not None) == (tool_format, rewrites)
