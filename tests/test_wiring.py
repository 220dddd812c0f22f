"""Each flag reaches the place where it acts: a run that is given only flags must learn as plain_trainer.py does."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from plain_trainer import PlainTrainer, Settings
from runs import assert_first_gradient, episodes, train, weights
from tiny import CHATML, plain_logprobs, save_model, set_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_grpo
from envs import Env, Step
from verbatim.sampling.engine import Engine

COMMON = dict(steps=3, max_turns=2, max_turn_tokens=6, lr=3e-3)
TOLERANCE = 1e-3


@dataclass
class Case:
    flags: dict
    mistakes: dict  # Each of these settings, taken alone, must give another result than the run's.


CASES = {
    "clipping": Case(
        dict(epochs=2, mini_batch_prompts=1, clip_low=0.05, clip_high=0.1, dual_clip=1.02, correction_cap=1.3),
        dict(epochs=1, mini_batch_prompts=None, clip_low=0.2, clip_high=0.2, dual_clip=0.0, correction_cap=2.0),
    ),
    "optimizer": Case(
        dict(steps=4, lr_warmup_steps=2, lr_schedule="linear", weight_decay=5.0, max_grad_norm=0, correction="none"),
        dict(lr_warmup_steps=0, lr_schedule="constant", weight_decay=0.0, max_grad_norm=1.0, correction="truncate"),
    ),
    "loss_terms": Case(
        dict(epochs=2, kl_coef=0.5, entropy_coef=0.1, loss_average="episode", correction="mask", temperature=0.7),
        dict(kl_coef=-0.5, entropy_coef=-0.1, loss_average="token", correction="truncate", temperature=1.0),
    ),
    "critic": Case(
        dict(advantage="gae", epochs=2, gamma=0.9, gae_lambda=0.7, value_clip=0.02, critic_lr=2e-3)
        | dict(lr_schedule="cosine", weight_decay=5.0, max_grad_norm=2.0, kl_coef=0.5, kl_in="reward"),
        dict(gamma=1.0, gae_lambda=1.0, value_clip=0.2, critic_lr=1e-5, lr_schedule="linear")
        | dict(weight_decay=0.0, max_grad_norm=0, kl_coef=-0.5),
    ),
    "lora": Case(
        dict(lora_rank=4, lora_alpha=12, advantage="rloo", loss_average="constant", length_penalty_fraction=0.5)
        | dict(kl_coef=0.5, kl_in="reward", kl_estimator="k1"),
        dict(lora_alpha=32, loss_average="token", length_penalty_sign=1, kl_coef=-0.5, kl_estimator="k3"),
    ),
    "reinforce_pp": Case(
        dict(advantage="reinforce_pp", gamma=0.8, kl_coef=0.5, kl_in="reward", kl_estimator="k2", overlong_filter=True),
        dict(gamma=1.0, kl_coef=-0.5, kl_in="loss", overlong_filter=False),
    ),
    "kl_in_grpo_reward": Case(
        dict(kl_coef=0.5, kl_in="reward", length_penalty_fraction=0.5),
        dict(kl_coef=-0.5, kl_in="loss", length_penalty_sign=1),
    ),
    "kl_in_turn_grpo_reward": Case(
        dict(advantage="turn_grpo", gamma=0.5, kl_coef=0.5, kl_in="reward", kl_estimator="k1"),
        dict(gamma=1.0, kl_coef=-0.5),
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is smaller than the other tiny models, since the plain trainer runs it thousands of times."""
    return save_model(tmp_path_factory.mktemp("one_layer"), hidden_size=32, num_hidden_layers=1)


@pytest.fixture
def inexact_sampler(monkeypatch):
    """Put the recorded log-probs off by up to 0.9, so that the correction has something to correct."""
    exact_step = Engine.step

    def step(self, requests):
        finished = exact_step(self, requests)
        for turn in finished.values():
            errors = [0.3 * (token % 7 - 3) for token in turn.sampled_ids]
            set_logprobs(turn, [logprob + error for logprob, error in zip(turn.logprobs, errors, strict=True)])
        return finished

    monkeypatch.setattr(Engine, "step", step)


def as_flags(settings):
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        words += [flag] if value is True else [flag, value]
    return words


def replay_differs(model, settings, out, rows):
    """Whether a replay under `settings` gives gradient norms or final weights that are well outside the tolerance."""
    trainer = PlainTrainer(model, settings)
    for row in rows:
        expected = trainer.learn(row["step"], episodes(out, row["step"]))
        norms = [name for name in expected if name.endswith("grad_norm")]
        if any(row[name] != pytest.approx(expected[name], rel=3 * TOLERANCE) for name in norms):
            return True
    return weight_error(model, trainer, out) > 3 * TOLERANCE


def weight_error(model, trainer, out):
    """The distance between the two trainers' final weights, as a part of the distance that the run's moved."""
    start = weights(model)
    found = weights(out / "model")
    expected = trainer.final_weights()
    error = torch.cat([(found[name] - expected[name]).flatten() for name in start])
    moved = torch.cat([(found[name] - start[name]).flatten() for name in start])
    return float(error.norm() / moved.norm())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_run_learns_as_the_plain_trainer_does(case, model, inexact_sampler, tmp_path):
    # The stop string gives the replies different lengths.
    rows = train(model, tmp_path, *as_flags(COMMON | case.flags), "--stop", "e", "--max-logprob-gap", 2)
    settings = Settings(**COMMON | case.flags)
    assert len(rows) == settings.steps

    trainer = PlainTrainer(model, settings)
    for row in rows:
        expected = trainer.learn(row["step"], episodes(tmp_path, row["step"]))
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-6)
    assert weight_error(model, trainer, tmp_path) < TOLERANCE

    for name, value in case.mistakes.items():
        mistaken = replace(settings, **{name: value})
        assert replay_differs(model, mistaken, tmp_path, rows), f"This case does not depend on {name}."


class TiedAfterOneStep(Env):
    """The first step moves the policy away from the reference. After it, only the KL tells episodes apart."""

    def __init__(self, out):
        self.log = Path(out) / "metrics.jsonl"

    @classmethod
    def tasks(cls, split):
        return [{"text": f"{split} {number}"} for number in range(5)]

    def reset(self, task):
        return [{"role": "user", "content": task["text"]}]

    def step(self, reply):
        is_first_step = not self.log.exists() or not self.log.read_text()
        return Step(len(reply.text) if is_first_step else 0.2, done=True)


@pytest.mark.parametrize("advantage", ["grpo", "turn_grpo", "reinforce_pp"])
@pytest.mark.slow
def test_on_tied_groups_the_kl_in_the_reward_scales_with_its_coefficient(advantage, model, tmp_path):
    norms = {}
    for coefficient in (0.1, 0.001):
        out = tmp_path / str(coefficient)
        flags = COMMON | dict(steps=2, advantage=advantage, kl_coef=coefficient, kl_in="reward")
        env = ["--env", f"{__file__}:TiedAfterOneStep", "--env-kwargs", json.dumps({"out": str(out)})]
        rows = train(model, out, *as_flags(flags), *env, env=None)
        assert {episode.reward for episode in episodes(out, 2)} == {0.2}
        assert not replay_differs(model, Settings(**flags), out, rows)
        norms[coefficient] = rows[1]["policy/grad_norm"]
    assert norms[0.1] / norms[0.001] == pytest.approx(100, rel=TOLERANCE)


@pytest.mark.parametrize("mode", [[], ["--retokenize"]], ids=["appended", "retokenized"])
def test_template_variables_reach_every_prompt(mode, model, tmp_path):
    template = tmp_path / "greeting.jinja"
    template.write_text(CHATML.replace('"<|im_start|>assistant\\n"', '"<|im_start|>assistant\\n" ~ greeting'))
    options = ["--chat-template", template, "--chat-template-kwargs", json.dumps({"greeting": "Well:"})]
    train(model, tmp_path / "run", "--steps", 1, *options, *mode)
    tokenizer = AutoTokenizer.from_pretrained(model)
    played = episodes(tmp_path / "run", 1)
    assert any(len(episode.turns) > 1 for episode in played)
    for episode in played:
        for turn in episode.turns:
            assert tokenizer.decode(turn.prompt_ids).endswith("<|im_start|>assistant\nWell:")


@pytest.mark.parametrize("flags", [["--loss", "dppo"], ["--correction", "sequence", "--correction-cap", 1.15]], ids=str)
def test_dppo_and_the_sequence_mask_go_by_the_samplers_log_probs(flags, model, inexact_sampler, tmp_path):
    options = ["--steps", 1, "--max-grad-norm", 0, "--advantage", "dr_grpo", "--micro-batch-tokens", 1, "--retokenize"]
    options += ["--max-logprob-gap", "inf"]
    (row,) = train(model, tmp_path, *options, *flags)
    plain = AutoModelForCausalLM.from_pretrained(model)
    played = episodes(tmp_path, 1)
    terms = []
    for episode in played:
        advantage = episode.reward - sum(one.reward for one in played if one.group == episode.group) / 4
        logprobs = torch.cat([plain_logprobs(plain, turn) for turn in episode.turns])
        log_ratio = logprobs.detach() - torch.tensor([value for turn in episode.turns for value in turn.logprobs])
        weight = log_ratio.exp() if "dppo" in flags else float(log_ratio.mean().abs() <= math.log(1.15))
        terms.append(-advantage * weight * logprobs)
    torch.cat(terms).mean().backward()
    assert_first_gradient(tmp_path, plain)
    assert "dppo" in flags or 0 < row["policy/masked_tokens"] < 1


def test_the_sequence_masks_band_is_narrow_unless_it_is_given():
    assert train_grpo.parse(["--env", "any", "--correction", "sequence"]).correction_cap == 1.01
