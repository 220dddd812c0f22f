"""An output head that gives fp32 logits from bf16 inputs, for the trainer and the transformers engine alike.

bf16 rounds a logit of 20 to a multiple of 0.125, and sampler and trainer may round to different neighbours. That is a
large part of the gap between them. It goes only if both sides leave their logits unrounded.
"""

from functools import partial
from typing import Any

import torch


def use_fp32_head(model: Any) -> None:
    head = model.get_output_embeddings()
    head.forward = partial(_logits, head)


def _logits(head: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    logits = _Fp32Product.apply(hidden.flatten(0, -2), head.weight)  # [positions, vocabulary]
    if head.bias is not None:
        logits = logits + head.bias
    return logits.unflatten(0, hidden.shape[:-1])


class _Fp32Product(torch.autograd.Function):
    """hidden @ weight.T, in fp32. The backward pass is that of a plain head, in the precision of the inputs."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        if _multiplies_into_fp32(hidden):
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return hidden.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        hidden, weight = ctx.saved_tensors
        needs_hidden, needs_weight = ctx.needs_input_grad
        grad = grads[0].to(weight.dtype)  # [positions, vocabulary]
        return grad @ weight if needs_hidden else None, grad.T @ hidden if needs_weight else None


def _multiplies_into_fp32(hidden: torch.Tensor) -> bool:
    """A GPU sums bf16 products in fp32 anyway, so there it takes no fp32 copy of the weight. vLLM does the same."""
    return hidden.is_cuda
