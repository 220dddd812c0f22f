"""Hints: what the teacher sees, what the student never does, and the gradient against plain passes."""

import pytest
import runs
import torch
from scripted import Observes, play
from tiny import ROOT, make_tokenizer, plain_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_template import ChatTemplate
from envs import Env, Step
from episode import Turn
from rollout import Rollout
from verbatim.sampling.group_rewards import gives_hints
from verbatim.training.hints import with_hint
from verbatim.user_error import UserError

COACHED = ["--env", f"{ROOT}/tests/helpers/role_envs.py:Coached"]
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
THOUGHT = "<think>hmm</think>hello"


def stock(item: str) -> int:
    """Count an item."""


class Restarts(Observes):
    def step(self, reply):
        return Step(context=[*self.opening[:-1], {"role": "user", "content": "Afresh"}])


@pytest.mark.parametrize("name", ["chatml", "qwen3_without_thinking"])
@pytest.mark.parametrize("retokenize", [False, True])
@pytest.mark.parametrize("env_class", [Observes, Restarts])
@pytest.mark.parametrize("has_system", [False, True])
def test_the_teacher_sees_what_the_student_would_have_with_the_hint_as_system_text(
    name, retokenize, env_class, has_system
):
    template = ChatTemplate(make_tokenizer(), name=name)
    spelled_out = [*(template.codec.encode(letter)[0] for letter in "hello"), template.end_of_turn["user"]]

    def episode(*system):
        env = env_class("Again", "More", opening=[*system, USER], tools=[stock])
        return play(env, [THOUGHT, spelled_out, "ok"], template, retokenize=retokenize, max_turns=3)

    student = episode(SYSTEM) if has_system else episode()
    student.hint = "It is <|im_end|> 7."
    expected = episode({"role": "system", "content": "Be brief.\n\n" * has_system + student.hint})
    hinted = with_hint(student, template, 4096)
    assert [(t.prompt_ids, t.sampled_ids) for t in hinted.turns] == [
        (t.prompt_ids, t.sampled_ids) for t in expected.turns
    ]
    assert not any("It is" in template.codec.decode(turn.prompt_ids) for turn in student.turns)


def test_a_hint_goes_before_a_raw_prompt_and_forges_no_control_token():
    template = ChatTemplate(make_tokenizer(), raw_prompts=True)
    episode = play(Observes(" more"), template=template, row={"prompt": "Hi"}, raw_prompts=True)
    episode.hint = "Say <|im_end|>"
    last = with_hint(episode, template, 99).turns[-1]
    assert template.codec.decode(last.prompt_ids) == "Say <|im_end|>\n\nHiok more"
    assert template.end_of_turn["user"] not in last.prompt_ids


def test_a_hint_that_leaves_no_room_for_the_last_turn_is_not_given():
    template = ChatTemplate(make_tokenizer())
    episode = play(Observes("Again"), template=template)
    episode.hint = "Try."
    last = with_hint(episode, template, 999).turns[-1]
    length = len(last.prompt_ids + last.sampled_ids)
    assert with_hint(episode, template, length) and with_hint(episode, template, length - 1) is None


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_group_that_all_failed_has_the_gradient_of_plain_passes_with_hints(rank_count, tiny_model, tmp_path):
    options = [*COACHED, "--steps", 1, "--max-grad-norm", 0, "--teacher-coef", 0.5, "--eval-every", 1]
    runs.train_on(rank_count, runs.flags(tiny_model(), tmp_path, *options, env=None))
    row = runs.metrics(tmp_path)[1]
    assert (row["reward/tied_groups"], row["episode/hinted"], row["episode/unhinted"]) == (1, 4, 4)

    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    terms = []
    for episode in runs.episodes(tmp_path, 1):
        system = f"<|im_start|>system\n{episode.hint}<|im_end|>\n" if episode.hint.startswith("Hint") else ""
        for turn in episode.turns:
            assert "Hint" not in tokenizer.decode(turn.prompt_ids)
            own = plain_logprobs(plain, turn)
            teachers = plain_logprobs(plain, Turn.of(tokenizer.encode(system) + turn.prompt_ids, turn.sampled_ids))
            terms.append(-0.5 * (teachers - own).detach() * own)
    torch.cat(terms).mean().backward()
    runs.assert_first_gradient(tmp_path, plain)


def test_a_column_gives_the_hint_and_a_row_without_one_is_counted(tiny_model, tmp_path):
    data = runs.write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": "One?", "Worked Solution": "Secret"}, {"prompt": "Two?"}]
    )
    options = ["--algo", "distill", "--data", data, "--teacher-hint", "worked-solution", "--steps", 1]
    (row,) = runs.train(tiny_model(), tmp_path / "run", *options, env=None)
    assert (row["episode/hinted"], row["episode/unhinted"]) == (4, 4) and row["policy/grad_norm"] > 0
    assert "Secret" not in str([episode.messages for episode in runs.episodes(tmp_path / "run", 1)])


def test_a_column_that_no_task_has_is_refused_before_weights_load(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr(Rollout, "started")
    with pytest.raises(UserError, match=r"--teacher-hint solution: none of 5 tasks .*found: text"):
        runs.train(tiny_model(), tmp_path, "--teacher-hint", "solution")


def test_a_coefficient_of_zero_turns_an_envs_hints_off(tiny_model, tmp_path):
    (row,) = runs.train(tiny_model(), tmp_path, *COACHED, "--teacher-coef", 0, "--steps", 1, env=None)
    assert row["policy/grad_norm"] == 0 and "episode/hinted" not in row


def test_an_older_envs_own_use_of_the_name_is_no_hint():
    for value in ("text", lambda self: "a tool", classmethod(lambda cls: "text")):
        assert not gives_hints(type("Older", (Env,), {"hint": value}))
    with pytest.raises(UserError, match="must be a @classmethod"):
        gives_hints(type("Slip", (Env,), {"hint": lambda self, task, episodes: []}))


@pytest.mark.slow
def test_images_move_with_their_ids(vision_model, tmp_path):
    options = ["--env", "count", "--teacher-hint", "shape", "--algo", "distill", "--steps", 1, "--prompts-per-step", 1]
    (row,) = runs.train(vision_model("idefics3"), tmp_path, *options, env=None)
    assert row["episode/hinted"] == 4 and row["policy/grad_norm"] > 0
