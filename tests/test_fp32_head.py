"""Under --head-dtype float32, neither sampler nor trainer rounds its logits."""

from types import SimpleNamespace

import pytest
import runs
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from verbatim import fp32_head
from verbatim.run.inputs import Inputs
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.training.heads import TokenLogprobs


def with_fp32_logits(head):
    fp32_head.use_fp32_head(SimpleNamespace(get_output_embeddings=lambda: head))
    return head


def test_the_logits_are_exact_and_the_gradients_those_of_a_plain_head():
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 100, dtype=torch.bfloat16)
    hidden = (20 * torch.randn(2, 5, 64)).bfloat16().requires_grad_()
    exact = torch.nn.functional.linear(hidden.double(), head.weight.double(), head.bias.double())
    assert (head(hidden) - exact).abs().max() > 0.05
    logits = with_fp32_logits(head)(hidden)
    assert (logits - exact).abs().max() < 1e-4

    inputs = (hidden, head.weight, head.bias)
    grad = torch.randn(2, 5, 100)
    pairs = zip(torch.autograd.grad(logits, inputs, grad), torch.autograd.grad(exact, inputs, grad), strict=True)
    for found, expected in pairs:
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_gpu_makes_no_fp32_copy_of_the_weight(monkeypatch):
    made = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                made.append(result.numel())
            return result

    monkeypatch.setattr(fp32_head, "_multiplies_into_fp32", lambda hidden: True)
    with FakeTensorMode():
        head = with_fp32_logits(torch.nn.Linear(1024, 150_000, bias=False, dtype=torch.bfloat16))
        with Noting():
            head(torch.empty(1, 8, 1024, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    assert max(made) == 8 * 150_000
    assert head.weight.grad.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("device", "flag", "expected"), [("cuda", "auto", True), ("cuda", "model", False), ("cpu", "auto", False)]
)
def test_it_is_the_default_on_a_gpu(device, flag, expected):
    ranks = SimpleNamespace(device=torch.device(device))
    inputs = SimpleNamespace(args=SimpleNamespace(head_dtype=flag), dtype=torch.bfloat16, ranks=ranks)
    assert Inputs.fp32_head.func(inputs) is expected


@pytest.mark.slow
def test_the_flag_reaches_the_engine_the_policy_and_the_reference(tiny_model, tmp_path, monkeypatch):
    sampled, scored = set(), set()
    forward, score = TransformersEngine._forward, TokenLogprobs.apply

    def noted_forward(*arguments, **inputs):
        batch = forward(*arguments, **inputs)
        sampled.add(batch.logits.dtype)
        return batch

    monkeypatch.setattr(TransformersEngine, "_forward", noted_forward)
    monkeypatch.setattr(TokenLogprobs, "apply", lambda logits, *rest: scored.add(logits.dtype) or score(logits, *rest))
    options = ["--dtype", "bfloat16", "--head-dtype", "float32", "--kl-coef", 0.1, "--steps", 1, "--max-turns", 1]
    (row,) = runs.train(tiny_model(), tmp_path, *options)
    assert sampled == scored == {torch.float32}
    assert row["policy/grad_norm"] > 0
