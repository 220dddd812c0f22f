"""On-policy distillation, against plain forward passes of both models."""

import pytest
import runs
import torch
from parts import model_config
from runs import episodes, train, write_jsonl
from tiny import make_tokenizer, plain_logprobs, save_model
from transformers import AutoModelForCausalLM

from chat_template import ChatTemplate
from episode import Episode, Turn
from rollout import Rollout
from verbatim.model_files import load_tokenizer
from verbatim.training.teacher import Teacher
from verbatim.user_error import UserError


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1)


def plain_gradient(student_folder, teacher_folder, played, coef, reward_advantages, temperature):
    """The gradient of the mean of -advantage * log-prob, and the mean of the student's log-prob less the teacher's."""
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (student_folder, teacher_folder))
    terms, log_ratios = [], []
    for episode, reward_advantage in zip(played, reward_advantages, strict=True):
        for turn in episode.turns:
            logprobs = plain_logprobs(student, turn, temperature)
            log_ratios.append((logprobs - plain_logprobs(teacher, turn, temperature)).detach())
            terms.append(-(reward_advantage - coef * log_ratios[-1]) * logprobs)
    torch.cat(terms).mean().backward()
    return {name: weight.grad for name, weight in student.named_parameters()}, float(torch.cat(log_ratios).mean())


@pytest.mark.parametrize("beside_a_reward", [False, True])
def test_the_gradient_equals_an_independent_one(beside_a_reward, teacher, gradients, tiny_model, tmp_path, capsys):
    options = ["--teacher", teacher, "--steps", 1, "--retokenize", "--temperature", 0.8]
    if beside_a_reward:
        options += ["--teacher-coef", 0.3, "--prompts-per-step", 1]
    else:
        options += ["--algo", "distill", "--group-size", 1, "--prompts-per-step", 4]
    (row,) = train(tiny_model(), tmp_path, *options)
    played = episodes(tmp_path, 1)
    assert max(len(episode.turns) for episode in played) > 1

    rewards = torch.tensor([episode.reward for episode in played])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6) if beside_a_reward else torch.zeros(4)
    expected, kl = plain_gradient(tiny_model(), teacher, played, 0.3 if beside_a_reward else 1, advantages, 0.8)
    torch.testing.assert_close(gradients[0], expected, atol=1e-5, rtol=1e-4)
    assert row["policy/teacher_kl"] == pytest.approx(kl, abs=1e-4)
    assert f"teacher kl {kl:.3f}" in capsys.readouterr().out


def exact_kl(student_folder, teacher_folder, turns):
    """Over the whole vocabulary, which takes away the noise of an estimate from a few hundred tokens."""
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (student_folder, teacher_folder))
    total = 0
    for turn in turns:
        ids = torch.tensor([turn.prompt_ids + turn.sampled_ids[:-1]])
        own, other = (model(ids).logits[0, len(turn.prompt_ids) - 1 :].log_softmax(-1) for model in (student, teacher))
        total += (own.exp() * (own - other)).sum().item()
    return total


@pytest.mark.slow
def test_rows_need_only_a_prompt_and_lora_lowers_the_held_out_kl(teacher, tiny_model, tmp_path, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {number}."} for number in range(200)])
    options = ["--algo", "distill", "--teacher", teacher, "--data", data, "--group-size", 1, "--prompts-per-step", 32]
    options += ["--lora-rank", 4, "--lr", 3e-3, "--steps", 10, "--eval-every", 10, "--eval-samples", 2, "--offload"]
    rows = train(tiny_model(), tmp_path / "run", *options, env=None)
    turns = [episode.turns[0] for episode in episodes(tmp_path / "run", 0, "eval")]
    assert exact_kl(tmp_path / "run" / "model", teacher, turns) < 0.95 * exact_kl(tiny_model(), teacher, turns)
    _, kl = plain_gradient(tiny_model(), teacher, episodes(tmp_path / "run", 0, "eval"), 1, [0] * 40, 1)
    assert rows[0]["eval/teacher_kl"] == pytest.approx(kl, abs=1e-4)
    assert "warning" not in capsys.readouterr().out  # All groups are tied, and that is as it should be.


def test_a_student_that_equals_its_teacher_learns_nothing(tiny_model, tmp_path):
    (row,) = train(tiny_model(), tmp_path, "--algo", "distill", "--teacher", tiny_model(), "--steps", 1)
    assert row["policy/grad_norm"] == row["policy/teacher_kl"] == 0


def test_a_teacher_may_pad_its_vocabulary_less(tiny_model, tmp_path):
    smaller = save_model(tmp_path / "teacher", "qwen3", vocab_size=330)
    (row,) = train(tiny_model(), tmp_path / "run", "--algo", "distill", "--teacher", smaller, "--steps", 1)
    sampled = [id for episode in episodes(tmp_path / "run", 1) for turn in episode.turns for id in turn.sampled_ids]
    assert max(sampled) >= 330 and row["policy/grad_norm"] > 0


@pytest.mark.slow
def test_a_resume_needs_the_same_teacher_and_ends_on_the_same_bits(teacher, tiny_model, tmp_path):
    own = save_model(tmp_path / "teacher", "qwen3", seed=1)
    options = ["--algo", "distill", "--teacher", own]
    train(tiny_model(), tmp_path / "whole", *options)
    for steps in (1, 2):
        train(tiny_model(), tmp_path / "parts", *options, "--steps", steps)
    runs.assert_same_weights(tmp_path / "parts" / "model", tmp_path / "whole" / "model")
    save_model(own, "qwen3", seed=2)
    with pytest.raises(UserError, match="other weights than the run began with"):
        train(tiny_model(), tmp_path / "parts", *options, "--steps", 3)


@pytest.mark.slow
def test_two_ranks_distil_as_one_does(teacher, tiny_model, tmp_path):
    options = ["--algo", "distill", "--teacher", teacher, "--eval-every", 2]
    runs.run(runs.flags(tiny_model(), tmp_path / "two", *options), 2)
    found, expected = runs.metrics(tmp_path / "two")[-1], train(tiny_model(), tmp_path / "one", *options)[-1]
    for name in ("policy/grad_norm", "policy/teacher_kl", "eval/teacher_kl"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "extra", "expected"),
    [
        (dict(tokenizer=make_tokenizer(special=("<|im_end|>", "<|im_start|>"))), [], "disagrees .* on 2 ids"),
        (dict(max_position_embeddings=64), [], "has only 64 positions"),
        (None, ["--algo", "distill"], "needs --teacher"),
        (None, ["--teacher-coef", 0.5], "--teacher-coef has no effect without --teacher"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_at_start_up(
    settings, extra, expected, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.delattr(Rollout, "started")
    if settings:
        extra = ["--algo", "distill", "--teacher", save_model(tmp_path / "teacher", **settings)]
    with pytest.raises(UserError, match=expected):
        train(tiny_model(), tmp_path / "out", *extra)
    assert not (tmp_path / "out").exists()


def test_a_teacher_that_ends_on_another_token_scores_both_as_one_ending(tiny_model, tmp_path, ranks, capsys):
    folder = save_model(tmp_path, tokenizer=make_tokenizer(eos="</s>"))
    template = ChatTemplate(make_tokenizer())
    endings = template.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    teacher = Teacher(model_config(folder, torch.float32), ranks, 1.0)
    teacher.accept_endings_of(tiny_model(), template)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    either = torch.stack([plain_logprobs(plain, Turn.of([5], [6, id])) for id in endings])
    found = teacher.logprobs([Episode(0, turns=[Turn.of([5], [6, endings[1]], [0.0, 0.0])])])
    assert found.tolist() == pytest.approx([either[0, 0].item(), either[:, 1].logsumexp(0).item()], abs=1e-5)
    assert "</s> or <|im_end|>" in capsys.readouterr().out


def test_a_teacher_of_text_alone_is_refused_with_images(vision_model, tmp_path, monkeypatch):
    student = vision_model("idefics3")
    teacher = save_model(tmp_path / "teacher", tokenizer=load_tokenizer(student))
    monkeypatch.delattr(Rollout, "started")
    with pytest.raises(UserError, match="have images, and --teacher .* takes only text"):
        runs.train(student, tmp_path / "run", "--env", "count", "--teacher", teacher, env=None)
