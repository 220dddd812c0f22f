"""The supervised warm start."""

import pytest
import runs
import torch
from runs import metrics, train, write_jsonl
from tiny import make_tokenizer, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollout
import train_sft
from chat_template import ChatTemplate
from verbatim.data.supervised import load_conversations
from verbatim.user_error import UserError


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def sft(model, out, data, *extra):
    options = "--dtype float32 --steps 1 --prompts-per-step 2 --lr 1e-3 --eval-every 0".split()
    assert runs.call(train_sft.main, ["--model", model, "--out", out, "--data", data, *options, *extra]) == 0
    return metrics(out)


@pytest.mark.parametrize("train_on", ["all", "last"])
def test_the_loss_is_over_assistant_tokens_only(train_on, tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Hi", "hello", "Again", "hello world")}])
    (row,) = sft(tiny_model(), tmp_path / "run", data, "--train-on", train_on)
    pieces = ["<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "hello<|im_end|>"]
    pieces += ["\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n", "hello world<|im_end|>"]
    ids = [AutoTokenizer.from_pretrained(tiny_model()).encode(piece) for piece in pieces]
    trained = (1, 3) if train_on == "all" else (3,)
    labels = [id if index in trained else -100 for index, piece in enumerate(ids) for id in piece]
    plain = AutoModelForCausalLM.from_pretrained(tiny_model())(
        torch.tensor([sum(ids, [])]), labels=torch.tensor([labels])
    )
    assert row["train/loss"] == pytest.approx(plain.loss.item(), abs=1e-4)


@pytest.mark.slow
def test_it_lowers_held_out_loss_resumes_and_feeds_grpo(tiny_model, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"Q{n}", "completion": f"the answer is {n}"} for n in range(30)]
    )
    whole = sft(tiny_model(), tmp_path / "whole", data, "--steps", 8, "--eval-every", 4)
    assert whole[-1]["eval/loss"] < 0.6 * whole[0]["eval/loss"]
    for steps in (4, 8):
        sft(tiny_model(), tmp_path / "parts", data, "--steps", steps, "--eval-every", 4)
    runs.assert_same_weights(tmp_path / "parts" / "model", tmp_path / "whole" / "model")
    assert train(tmp_path / "whole" / "model", tmp_path / "rl")[-1]["policy/logprob_gap"] < 1e-4


def test_logged_episodes_are_chosen_by_reward(tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path / "rl")
    good = sum(episode.reward >= 0.9 for step in (1, 2) for episode in runs.episodes(tmp_path / "rl", step))
    sft(tiny_model(), tmp_path / "sft", tmp_path / "rl" / "episodes", "--min-reward", 0.9)
    assert 0 < good < 16 and f" {good} train conversations" in capsys.readouterr().out
    with pytest.raises(UserError, match="no finished episode with a reward"):
        sft(tiny_model(), tmp_path / "none", tmp_path / "rl" / "episodes", "--min-reward", 99)


def load(model, data, *extra):
    args = train_sft.parse([*map(str, ["--model", model, "--data", data, *extra])])
    return load_conversations(args, ChatTemplate.from_flags(args, model), 1024)


def test_a_prompts_worked_example_is_not_trained_and_tools_may_be_json_text(tiny_model, tmp_path):
    tools = '[{"name": "stock", "parameters": {"type": "object", "properties": {}}}]'
    row = {"prompt": chat("Hi", "an example", "Again"), "completion": chat("", "hello")[1], "tools": tools}
    data, _ = load(tiny_model(), write_jsonl(tmp_path / "a.jsonl", [row]), "--eval-every", 0)
    (turn,), decode = data.sample(1)[0].turns, AutoTokenizer.from_pretrained(tiny_model()).decode
    assert decode(turn.sampled_ids) == "hello<|im_end|>" and '"stock"' in decode(turn.prompt_ids)


def test_the_episodes_of_an_evaluation_can_be_learned_from(tiny_model, tmp_path):
    options = "--engine transformers --max-turn-tokens 2 --eval-samples 2".split()
    runs.call(rollout.main, ["--model", tiny_model(), "--env", f"{runs.TOYS}:Tied", "--out", tmp_path, *options])
    trained, evaluated = load(tiny_model(), tmp_path)
    assert [len(part) for part in (trained, *evaluated.values())] == [8, 2]


@pytest.mark.parametrize(
    ("row", "extra", "expected"),
    [
        ({"text": "a"}, [], 'a.jsonl, row 1: no "prompt" column.*messages'),
        (
            {"messages": [{"role": "user", "text": "Hi"}]},
            [],
            'row 1: .*a message needs "role" and "content"',
        ),
        ({"messages": chat("Hi", "a"), "tools": "search"}, [], 'row 1: "tools" must be a list'),
        ({"messages": chat("Hi")}, [], "row 1: it has no assistant message"),
        ({"messages": chat("Hi", "a")}, ["--min-reward", 1], 'needs a number in a "reward" column'),
        ({"messages": chat("Hi", "a")}, ["--max-context-tokens", 4], "over 4 tokens"),
    ],
)
def test_bad_conversations_fail_before_anything_is_written(row, extra, expected, tiny_model, tmp_path):
    with pytest.raises(UserError, match=expected):
        sft(tiny_model(), tmp_path / "run", write_jsonl(tmp_path / "a.jsonl", [row]), *extra)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
@runs.needs_gsm8k
def test_smollm_learns_gsm8k_conversations_and_grpo_starts_from_it(tmp_path):
    data = ["--data", runs.GSM8K / "train.jsonl", "--eval-data", runs.GSM8K / "test.jsonl"]
    options = "--steps 10 --prompts-per-step 4 --lr 5e-5 --eval-every 10 --eval-tasks 32".split()
    runs.call(train_sft.main, [*data, *options, "--out", tmp_path / "sft"])
    rows = metrics(tmp_path / "sft")
    assert rows[-1]["eval/loss"] < rows[0]["eval/loss"] - 0.1
    (row,) = train(tmp_path / "sft" / "model", tmp_path / "rl", "--env", "gsm8k", *data, "--steps", 1, env=None)
    assert row["policy/logprob_gap"] < 1e-3


def numbered(prefix, count, completion="a"):
    return [{"prompt": f"{prefix}{n}", "completion": completion} for n in range(count)]


def test_sources_are_drawn_by_weight(tiny_model, tmp_path):
    a = write_jsonl(tmp_path / "a.jsonl", numbered("A", 3, "a"))
    b = write_jsonl(tmp_path / "b.jsonl", numbered("B", 30, "b"))
    data, _ = load(tiny_model(), a, b, "--data-weights", 3, 1, "--eval-every", 0)
    decode = AutoTokenizer.from_pretrained(tiny_model()).decode
    assert sorted(decode(episode.turns[0].sampled_ids[0]) for episode in data.batch(0, 1, 8)) == list("aaaaaabb")


def test_each_evaluation_set_is_reported_by_name(tiny_model, tmp_path):
    a = write_jsonl(tmp_path / "a.jsonl", numbered("A", 3, "a"))
    b = write_jsonl(tmp_path / "b.jsonl", numbered("B", 1, "b"))
    both = sft(tiny_model(), tmp_path / "both", a, "--eval-every", 1, "--eval-data", a, b)[0]
    alone = sft(tiny_model(), tmp_path / "alone", a, "--eval-every", 1, "--eval-data", b)[0]
    assert both["eval/data/b/loss"] == pytest.approx(alone["eval/loss"])
    assert both["eval/loss"] == pytest.approx(0.75 * both["eval/data/a/loss"] + 0.25 * both["eval/data/b/loss"])


def test_a_resumed_run_keeps_its_split_when_rows_change(tiny_model, tmp_path, capsys):
    rows = numbered("Q", 20)
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    (source,) = load(tiny_model(), data)[0].sources
    held_out = [row for index, row in enumerate(rows) if index not in source.numbers]
    sft(tiny_model(), tmp_path / "run", data, "--eval-every", 1)
    trained = [row for row in rows if row not in held_out]
    write_jsonl(data, [*trained[:3], *held_out, {"prompt": "No reply."}])
    sft(tiny_model(), tmp_path / "run", data, "--eval-every", 1, "--steps", 2, "--skip-bad-rows")
    printed = capsys.readouterr().out
    assert len(held_out) == 2 and " 3 train conversations" in printed
    assert "a.jsonl has changed" in printed and "skipped 1 of 6 rows" in printed


@pytest.mark.slow
def test_a_model_with_no_template_learns_raw_prompts_and_is_saved_with_none(tmp_path):
    save_model(tmp_path / "base", tokenizer=make_tokenizer(eos="</s>", template=None))
    sft(tmp_path / "base", tmp_path / "run", write_jsonl(tmp_path / "a.jsonl", numbered("Q", 2)), "--raw-prompts")
    assert not AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template
