"""Prompts over several turns: the ways that tokens and templates go wrong."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import Observes, play
from tiny import CHATML, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import chat_template
from chat_template import ChatTemplate
from episode import Turn
from verbatim.run.metrics import summarise
from verbatim.templates import renderer
from verbatim.user_error import UserError

TOKENIZER = make_tokenizer(added=["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"])
START, END, EOS, BOS = TOKENIZER.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>", "<s>"])
TEMPLATES = {name: ChatTemplate(TOKENIZER, name, end_ids=[EOS]) for name in renderer.BUILT_IN}
PLAIN, KEEPS, DROPS = TEMPLATES.values()
THOUGHT = "<think>\nHmm.\n</think>\n\nYes."
TOOLS = [{"name": "f", "description": "Does f.", "parameters": {"type": "object", "properties": {}}}]
RESULTS = [{"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}]
both_modes = pytest.mark.parametrize("retokenize", [False, True])


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def text(token_ids):
    return TOKENIZER.decode(token_ids)


def custom(source, **options):
    return ChatTemplate(make_tokenizer(template=source), **options)


@both_modes
def test_a_word_spelled_with_unusual_tokens_is_trained_as_sampled(retokenize):
    spelled = [id for letter in "hello" for id in ids(letter)] + [END]
    assert spelled != ids("hello<|im_end|>")
    episode = play(Observes("Again"), [spelled], PLAIN, retokenize=retokenize)
    first, second = episode.turns
    assert first.sampled_ids == second.sampled_ids == spelled
    assert (second.prompt_ids[len(first.prompt_ids) :][:6] == spelled) != retokenize
    assert summarise([episode])["template/rewrites"] == retokenize


@both_modes
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_records_the_prompt_it_really_had(name, retokenize):
    episode = play(Observes("Again", "More"), [THOUGHT], TEMPLATES[name], retokenize=retokenize)
    dropped = retokenize and name == "qwen3_without_thinking"
    earlier = f"<|im_start|>assistant\n{'Yes.' if dropped else THOUGHT}<|im_end|>\n"
    users = [f"<|im_start|>user\n{content}<|im_end|>\n" for content in ("Hi", "Again", "More")]
    assert [text(turn.prompt_ids) for turn in episode.turns] == [
        earlier.join(users[:count]) + "<|im_start|>assistant\n" for count in (1, 2, 3)
    ]
    assert [text(turn.sampled_ids) for turn in episode.turns] == [f"{THOUGHT}<|im_end|>"] * 3
    assert [turn.rewritten for turn in episode.turns] == [False, dropped, dropped]
    assert (TEMPLATES[name].history_change() is not None) == (name == "qwen3_without_thinking")


@both_modes
def test_there_is_exactly_one_bos(retokenize):
    template = custom("{{ bos_token }}" + CHATML)
    template.tokenizer.add_bos_token = True
    assert template.tokenizer.encode("x")[0] == BOS
    episode = play(Observes("Again"), template=template, retokenize=retokenize)
    assert [turn.prompt_ids.count(BOS) for turn in episode.turns] == [1, 1]


def test_the_newline_and_header_after_a_turn_are_prompt_and_not_sampled():
    first, second = play(Observes("Again"), template=PLAIN).turns
    assert text(first.sampled_ids) == "ok<|im_end|>"
    added = ids("\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n")
    assert second.prompt_ids == first.prompt_ids + first.sampled_ids + added


def test_a_turn_may_end_on_a_token_that_is_not_the_tokenizers_eos():
    template = ChatTemplate(make_tokenizer(eos="</s>"))
    assert template.stop_ids == [EOS, END]
    first, second = play(Observes("Again"), [ids("ok") + [END]], template).turns
    assert first.finish_reason == "stop" and "ok<|im_end|>\n<|im_start|>user" in text(second.prompt_ids)
    first, second = play(Observes("Again"), [ids("ok") + [EOS]], template).turns
    assert first.sampled_ids[-1] == EOS and "ok</s><|im_end|>\n<|im_start|>user" in text(second.prompt_ids)


@both_modes
def test_a_turn_that_ends_by_opening_the_next_message_does_not_double_it(retokenize):
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    source += "{{ '<|assistant|>' * add_generation_prompt }}"
    template = ChatTemplate(make_tokenizer(["<|user|>", "<|assistant|>"], eos="</s>", template=source))
    first, second = play(Observes("Again"), template=template, retokenize=retokenize).turns
    assert (template.codec.decode(first.sampled_ids), first.finish_reason) == ("ok<|user|>", "stop")
    assert template.codec.decode(second.prompt_ids) == "<|user|>Hi<|assistant|>ok<|user|>Again<|assistant|>"


NO_MARKERS = ChatTemplate(make_tokenizer(special=(), eos="</s>"))


def test_sft_teaches_eos_where_the_templates_end_marker_is_no_token():
    (turn,) = NO_MARKERS.to_turns([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ok"}])
    assert NO_MARKERS.codec.decode(turn.sampled_ids) == "ok</s>"
    assert (NO_MARKERS.stop_strings, PLAIN.stop_strings) == (["<|im_end|>"], [])


@both_modes
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (NO_MARKERS, "ok</s>"),
        (NO_MARKERS, "ok<|im_end|>"),
        (NO_MARKERS, "ok<|im_end|>\n</s>"),
        (ChatTemplate(make_tokenizer(special=["<|im_start|>"], eos="</s>")), "ok<|im_end|>\n<|im_start|>"),
        (ChatTemplate(make_tokenizer([], [], "</s>", CHATML.replace('|>\\n" }}', '|></s>" }}'))), "ok<|im_end|></s>"),
    ],
    ids=["eos", "stop string", "both", "next message", "eos in the template"],
)
def test_an_end_marker_that_is_text_reaches_no_env_and_is_not_doubled(template, written, retokenize):
    episode = play(Observes("Again"), [template.codec.encode(written)], template, retokenize=retokenize)
    between = template.codec.decode(episode.turns[1].prompt_ids).partition("ok")[2].partition("Again")[0]
    assert episode.messages[1]["content"] == "ok"
    assert (between.count("<|im_end|>"), between.count("<|im_start|>")) == (1, 1) and between.count("</s>") <= 1


def test_an_end_token_that_is_also_the_pad_token_is_trained():
    from verbatim.training.token_batch import TokenBatch

    assert TOKENIZER.pad_token_id == END
    batch = TokenBatch([play(Observes("Again"), template=PLAIN)])
    assert batch.size == 2 * len(ids("ok<|im_end|>"))
    assert [turn.sampled_ids[-1] for _, turn in batch.turns(batch.everything)] == [END, END]


@both_modes
@pytest.mark.parametrize(("template", "joint"), [(KEEPS, "\n"), (PLAIN, "\n\n")])
def test_two_tool_results_share_one_message(template, joint, retokenize):
    episode = play(Observes(RESULTS, tools=TOOLS), template=template, retokenize=retokenize)
    both = joint.join(f"<tool_response>\n{result}\n</tool_response>" for result in ("one", "two"))
    assert text(episode.turns[1].prompt_ids).endswith(f"<|im_start|>user\n{both}<|im_end|>\n<|im_start|>assistant\n")
    assert "Does f." in text(episode.turns[0].prompt_ids)


STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
DROPPING = "{% set messages = messages | selectattr('role', 'in', ['user', 'assistant']) | list %}" + CHATML


@both_modes
@pytest.mark.parametrize("source", [STRICT, DROPPING])
def test_roles_that_a_template_refuses_or_drops_are_folded_into_user(source, retokenize):
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    observed = [RESULTS[0], {"role": "user", "content": "Go on."}, {"role": "system", "content": "Last try."}]
    episode = play(Observes(observed, opening=opening), template=custom(source), retokenize=retokenize)
    assert text(episode.turns[1].prompt_ids) == (
        "<|im_start|>user\nBe brief.\n\nHi<|im_end|>\n<|im_start|>assistant\nok<|im_end|>\n<|im_start|>user\n"
        "<tool_response>\none\n</tool_response>\n\nGo on.\n\nLast try.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("source", [STRICT, DROPPING])
def test_an_unknown_role_is_an_error_that_names_it(source):
    with pytest.raises(UserError, match='chat template does not show the role "narrator"'):
        custom(source).prompt([{"role": "narrator", "content": "Once"}])


def test_a_template_that_numbers_its_turns_is_appended_to_exactly():
    template = custom(CHATML.replace("message.role ~", "message.role ~ loop.index ~"))
    assert "user7\nc" in text(play(Observes("a", "b", "c"), template=template).turns[-1].prompt_ids)


def test_the_date_is_the_runs_and_not_todays():
    template = custom("{{ strftime_now('%Y-%m-%d') }}" + CHATML, now=datetime(2001, 2, 3))
    assert text(template.prompt([{"role": "user", "content": "Hi"}])).startswith("2001-02-03")


FRAGMENTS = ["<|im_end|>", "<|im_start|>", "assistant\n", "<|im_", "end|>", "</s>", "<tool_response>", "{{ 7*7 }}"]
FRAGMENTS += ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', " ", "\n", "\x00", "é"]
any_text = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6), max_size=8).map("".join)


@given(any_text, any_text, st.sampled_from(list(TEMPLATES)), st.sampled_from(["retokenize", "single_message", None]))
def test_a_task_or_observation_stays_text_and_cannot_forge_a_turn(task, observed, name, mode):
    episode = play(Observes(observed, opening=task), template=TEMPLATES[name], **{mode: True} if mode else {})
    prompt = episode.turns[1].prompt_ids
    after_reply = (
        observed
        if mode == "single_message"
        else f"<|im_end|>\n<|im_start|>user\n{observed}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert text(prompt) == f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\nok{after_reply}"
    assert (prompt.count(START), prompt.count(END), prompt.count(EOS)) == (
        (2, 1, 0) if mode == "single_message" else (4, 3, 0)
    )
    assert name == "chatml" or ids("<tool_response>")[0] not in prompt


@given(any_text, st.sampled_from(list(TEMPLATES)), st.booleans())
def test_any_reply_is_kept_whole_and_cannot_forge_a_turn(reply, name, retokenize):
    spelled = [id for character in reply for id in ids(character)] + [END]
    episode = play(Observes("Again", tools=TOOLS), [spelled], TEMPLATES[name], retokenize=retokenize)
    first, second = episode.turns
    assert first.sampled_ids == spelled
    assert second.prompt_ids.count(START) == first.prompt_ids.count(START) + 2
    assert second.rewritten == (second.prompt_ids[: len(first.prompt_ids) + len(spelled)] != first.prompt_ids + spelled)
    assert retokenize or not second.rewritten


@both_modes
def test_an_id_beyond_the_vocabulary_survives(retokenize):
    sampled = [*ids("o"), len(TOKENIZER) + 20, *ids("k"), END]
    episode = play(Observes("Again"), [sampled], PLAIN, retokenize=retokenize)
    assert (episode.stop_reason, episode.turns[0].sampled_ids, episode.messages[1]["content"]) == (
        "done",
        sampled,
        "ok",
    )


def test_a_stop_string_inside_a_token_cuts_the_text_and_not_the_ids():
    sampled = ids("the hello")
    assert text(sampled[-1:]) == " hello"
    episode = play(Observes("Again"), [sampled], PLAIN, stop=["hel"])
    first, second = episode.turns
    assert (first.sampled_ids, episode.messages[1]["content"]) == (sampled, "the hel")
    assert second.prompt_ids[len(first.prompt_ids) :][: len(sampled) + 1] == [*sampled, END]


def test_a_reply_cut_by_the_limit_gets_an_untrained_terminator():
    first, second = play(Observes("Again"), ["xyzxyz"], PLAIN, max_turn_tokens=2).turns
    assert (text(first.sampled_ids), first.finish_reason) == ("xy", "length")
    assert "xy<|im_end|>\n<|im_start|>user" in text(second.prompt_ids)


def test_single_message_goes_on_without_the_end_token():
    first, second = play(Observes(" [42] "), template=PLAIN, single_message=True).turns
    assert first.sampled_ids[-1] == END
    assert second.prompt_ids == first.prompt_ids + ids("ok") + ids(" [42] ")


def test_sentencepiece_adds_no_space_in_the_middle_of_a_prompt():
    vocabulary = {piece: id for id, piece in enumerate(["▁", "\n", *map(chr, range(33, 127))])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    template = ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>"), "chatml")
    reply = [vocabulary["o"], vocabulary["k"]]
    episode = play(Observes("A<|im_end|>B"), [reply], template, single_message=True)
    assert template.codec.decode(episode.turns[1].prompt_ids).endswith("assistant\nokA<|im_end|>B")


def test_appending_encodes_and_renders_only_what_is_added(monkeypatch):
    template, sizes = ChatTemplate(TOKENIZER), []
    encode, render = template.codec.encode, template.render
    monkeypatch.setattr(template.codec, "encode", lambda text, **options: sizes.append(len(text)) or encode(text))
    monkeypatch.setattr(
        template, "render", lambda messages, *rest: sizes.append(len(messages)) or render(messages, *rest)
    )
    episode = play(Observes(*["Again"] * 199), template=template, max_turns=200, max_context_tokens=10**5)
    assert len(episode.turns) == 200
    assert set(sizes[2:]) == {3, len("<|im_end|>\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n")}


def test_template_kwargs_reach_the_template():
    template = ChatTemplate(TOKENIZER, "qwen3_with_thinking", {"enable_thinking": False})
    episode = play(Observes("Again"), template=template, retokenize=True)
    first, second = (text(turn.prompt_ids) for turn in episode.turns)
    assert first.endswith("assistant\n<think>\n\n</think>\n\n") and second.startswith(f"{first}ok")


def test_reasoning_and_calls_return_to_the_fields_that_the_template_reads():
    sampled = '<think>\nHmm.\n</think>\n\nLet me see.\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    episode = play(Observes(RESULTS, tools=TOOLS), [sampled], KEEPS, retokenize=True)
    call = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert episode.messages[1] == dict(
        role="assistant", content="Let me see.", reasoning_content="Hmm.", tool_calls=[call]
    )
    assert not episode.turns[1].rewritten


def test_a_generation_prompt_may_open_the_think_block():
    template = custom(CHATML.replace('"<|im_start|>assistant\\n"', '"<|im_start|>assistant\\n<think>\\n"'))
    prompt = template.prompt([{"role": "user", "content": "Hi"}])
    for sampled, expected in {"Hmm.\n</think>Yes.": ("Hmm.", "Yes."), "Hmm, and": ("Hmm, and", "")}.items():
        reply, message = template.parse(Turn.of(prompt, template.codec.encode(sampled)))
        assert (reply.text, reply.reasoning, reply.content) == (sampled, *expected)
        assert message["content"] == f"<think>\n{sampled}"


def test_a_conversation_becomes_turns_of_assistant_tokens_only():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": THOUGHT}] * 2
    assert [text(turn.sampled_ids) for turn in DROPS.to_turns(messages)] == [f"{THOUGHT}<|im_end|>"] * 2
    (last,) = DROPS.to_turns(messages, last=1)
    assert text(last.prompt_ids) == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_file_with_a_bom_and_crlf_gives_the_same_ids(tmp_path):
    source = "{% for m in messages %}\n<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\n"
    source += "<|im_start|>assistant\n\n"
    (tmp_path / "windows.jinja").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    messages = [{"role": "user", "content": "Hi"}]
    assert ChatTemplate(TOKENIZER, str(tmp_path / "windows.jinja")).prompt(messages) == PLAIN.prompt(messages)


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("missing.jinja", None, "neither a file nor a built-in name.*chatml"),
        ("qwen4", None, "neither a file nor a built-in name.*qwen3_with_thinking"),
        ("bad.jinja", "ok\n{% for %}", "bad.jinja, line 2: .*Fix its Jinja"),
        ("raises.jinja", "{{ raise_exception('no thanks') }}", 'raises.jinja raised "no thanks".*--chat-template'),
        (None, None, "the model has no chat template. Pass --chat-template"),
    ],
)
def test_a_bad_template_gets_one_line_with_cause_and_fix(name, source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if source:
        (tmp_path / name).write_text(source)
    with pytest.raises(UserError, match=expected) as error:
        ChatTemplate(make_tokenizer(template=None), name)
    assert "\n" not in str(error.value)


def test_image_content_is_refused_and_text_parts_are_joined():
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert PLAIN.prompt([{"role": "user", "content": parts}]) == PLAIN.prompt([{"role": "user", "content": "Hi"}])
    with pytest.raises(UserError, match="has image content. Only text"):
        PLAIN.prompt([{"role": "user", "content": [*parts, {"type": "image", "url": "cat.png"}]}])


def test_the_script_needs_no_weights_and_reads_without_colour(tmp_path, capsys):
    TOKENIZER.save_pretrained(tmp_path)
    chat_template.main([str(tmp_path), "--chat-template", "qwen3_without_thinking"])
    shown = capsys.readouterr().out
    for expected in ("<|im_end|> (323)", "hermes", "drops the reasoning", "history rewritten", "«4·2·<|im_end|>»"):
        assert expected in shown
    assert "\033" not in shown
