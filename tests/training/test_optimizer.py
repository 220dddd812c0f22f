"""Any torch optimizer is scheduled, offloaded, saved and resumed. As a script, it resumes each on several ranks."""

import sys
from pathlib import Path

import pytest
import runs
import torch
from parts import model_config
from second_device import HOST, second_device, side_of
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM

import checkpoint
import update
from episode import Turn
from verbatim.ranks import Ranks
from verbatim.run.record import Record
from verbatim.training.policy import Policy
from verbatim.user_error import UserError


class Odd(torch.optim.Optimizer):
    """It counts in Python and in its group, and keeps a list of plain tensors that differ between ranks."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.0, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["steps"] = state.get("steps", 0) + 1
                state["past"] = [*state.get("past", [])[-1:], weight.grad.to_local().clone()]
                weight.to_local().sub_(sum(state["past"]), alpha=group["lr"] * state["steps"] * group["count"])


KINDS = {
    "sgd": lambda weights: torch.optim.SGD(weights.values(), momentum=0.9, dampening=0.5),
    "nadam": lambda weights: torch.optim.NAdam(weights.values()),
    "amsgrad": lambda weights: torch.optim.AdamW(weights.values(), amsgrad=True),
    "adafactor": lambda weights: torch.optim.Adafactor(weights.values()),
    "odd": lambda weights: Odd(weights.values()),
}


def load(folder, ranks, make, **config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update, "make_optimizer", make)
        return Policy(model_config(folder, torch.float32, **config), ranks)


def turns_of(number):
    return [(0, Turn.of([5, 6], [7 + number, 8])), (2, Turn.of([9], [10, 11 + number]))]


def take_step(policy, number, weight_decay=0.0):
    policy.score(turns_of(number), 4, lambda logprobs, *_: -logprobs.sum())
    policy.step(1e-2, weight_decay)


def assert_resumes_to_the_same_bits(kind, model, out, ranks):
    whole = load(model, ranks, KINDS[kind])
    out.mkdir(parents=True, exist_ok=True)
    ranks.on_main(Record(out, None, "train_grpo", "test", "", "", {}, [], [], None).write)
    checkpoints = checkpoint.Checkpoints(out, ranks)
    for number in range(2):
        take_step(whole, number)
    checkpoints.save(2, {"policy": whole})
    checkpoints.wait()
    resumed = load(model, ranks, KINDS[kind])
    checkpoints.load(2, {"policy": resumed})
    for policy in (whole, resumed):
        take_step(policy, 2)
    if kind != "odd":
        plain = AutoModelForCausalLM.from_pretrained(model)
        optimizer = KINDS[kind](dict(plain.named_parameters()))
        optimizer.param_groups[0].update(lr=1e-2, weight_decay=0.0)
        for number in range(3):
            optimizer.zero_grad()
            sum(-plain_logprobs(plain, turn).sum() for _, turn in turns_of(number)).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.step()
        name = "model.layers.1.mlp.up_proj.weight"
        assert (dict(whole.full_weights())[name] - plain.get_parameter(name)).abs().mean() < 1e-6
    torch.testing.assert_close(dict(resumed.full_weights()), dict(whole.full_weights()), atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_state_that_is_made_at_the_first_step_is_resumed(kind, tiny_model, tmp_path, ranks):
    assert_resumes_to_the_same_bits(kind, tiny_model(), tmp_path, ranks)


@pytest.mark.slow
def test_so_it_is_on_two_ranks_and_only_sharded_state_moves_to_one(tiny_model, tmp_path, ranks):
    variables = {"PYTHONPATH": f"{runs.ROOT}:{runs.ROOT / 'tests' / 'helpers'}"}
    runs.run([tiny_model(), tmp_path], 2, script=__file__, **variables)
    checkpoint.Checkpoints(tmp_path / "sgd", ranks).load(2, {"policy": load(tiny_model(), ranks, KINDS["sgd"])})
    with pytest.raises(UserError, match="resume on 2"):
        checkpoint.Checkpoints(tmp_path / "odd", ranks).load(2, {"policy": load(tiny_model(), ranks, KINDS["odd"])})


def test_every_group_follows_the_rate_and_keeps_a_weight_decay_of_its_own(tiny_model, ranks):
    def make(weights):
        first, second, *rest = weights.values()
        groups = [{"params": [first]}, {"params": [second], "lr_scale": 3}, {"params": rest, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups)

    policy = load(tiny_model(), ranks, make)
    for weight_decay in (0.1, 0.2):
        take_step(policy, 0, weight_decay)
    settings = [(group["lr"], group["weight_decay"]) for group in policy.optimizer.param_groups]
    assert settings == [(0.01, 0.2), (0.03, 0.2), (0.01, 0.0)]


def test_weights_that_it_leaves_out_are_named_and_keep_no_gradient(tiny_model, ranks, capsys):
    policy = load(tiny_model(), ranks, lambda weights: torch.optim.SGD(list(weights.values())[1:]))
    take_step(policy, 0)
    assert "leaves 1 weights untrained" in capsys.readouterr().out
    assert all(weight.grad is None for weight in policy.trained.values())


def test_offloading_returns_only_what_was_on_the_device(tiny_model):
    with second_device():
        policy = load(tiny_model(), Ranks(), KINDS["nadam"], offload=True)
        take_step(policy, 0)
        sides = {name: side_of(tensor) for name, tensor in policy.state().items()}
        policy.offload()
        assert {side_of(tensor) for tensor in policy.state().values()} == {HOST} != set(sides.values())
        policy.onload()
        assert {name: side_of(tensor) for name, tensor in policy.state().items()} == sides
        take_step(policy, 1)


def test_another_optimizer_cannot_resume_a_run_but_can_export_it(tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(update, "make_optimizer", KINDS["sgd"])
        runs.train(tiny_model(), tmp_path / "run", "--steps", 1)
    with pytest.raises(UserError, match="optimizer is SGD, and make_optimizer now gives AdamW"):
        runs.train(tiny_model(), tmp_path / "run")
    runs.call(checkpoint.main, [tmp_path / "run" / "checkpoints" / "step-000001", tmp_path / "exported"])
    runs.assert_same_weights(tmp_path / "exported", tmp_path / "run" / "model")


@pytest.mark.slow
def test_adams_flags_decide_the_step_and_the_moments(tiny_model, tmp_path, gradients):
    flags = ["--adam-betas", 0.5, 0.75, "--adam-eps", 1e-3, "--max-grad-norm", 0]
    runs.train(tiny_model(), tmp_path, *flags)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model())
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, betas=(0.5, 0.75), eps=1e-3, weight_decay=0)
    for gradient in gradients:
        for name, weight in plain.named_parameters():
            weight.grad = gradient[name]
        optimizer.step()
    torch.testing.assert_close(runs.weights(tmp_path / "model"), dict(plain.named_parameters()), atol=1e-6, rtol=0)


def test_adams_flags_are_refused_for_an_optimizer_that_has_no_use_for_them(tiny_model, ranks):
    with pytest.raises(UserError, match="--adam-eps has no effect, since make_optimizer gives SGD"):
        load(tiny_model(), ranks, KINDS["sgd"], adam_settings={"eps": 1e-3})


def test_state_that_cannot_be_saved_is_refused_at_the_first_step(tiny_model, ranks):
    policy = load(tiny_model(), ranks, KINDS["odd"])
    policy.optimizer.state[next(iter(policy.trained.values()))]["draws"] = torch.Generator()
    with pytest.raises(UserError, match="draws cannot be saved"):
        take_step(policy, 0)


if __name__ == "__main__":
    for name in KINDS:
        assert_resumes_to_the_same_bits(name, Path(sys.argv[1]), Path(sys.argv[2], name), Ranks())
