"""From a micro-batch to one number for each sampled token: its log-prob, or its value."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from verbatim.training.kernels import Compilable
from verbatim.training.prefix_tree import MicroBatch
from verbatim.training.tree_attention import TreeLayout

LOGIT_TOKENS = 2048  # Logits exist for this many positions at a time, however long a path is.
CPU_BLOCK_BYTES = 4 * 2**20  # The softmax works through blocks that stay in a CPU's cache.


def run_backbone(model: Any, batch: MicroBatch) -> tuple[Any, torch.Tensor]:
    """The backbone's output, and the hidden states of the scored nodes, as [scored nodes, hidden size]."""
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
    images = batch.image_inputs
    if batch.branches:
        inputs["tree"] = TreeLayout(batch.branches, images.two_way if images else (), batch.slices)
    if images:
        with images.embedding(model):
            output = model.base_model(**inputs | images.arguments)
    else:
        output = model.base_model(**inputs)
    return output, output.last_hidden_state.flatten(0, 1).index_select(0, batch.scored_nodes)


class ValueHead(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.value = nn.Linear(model.config.get_text_config().hidden_size, 1)

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The value of the state before each sampled token. A critic has no entropy, so that is zero."""
        _, hidden = run_backbone(self.model, batch)
        values = nn.functional.linear(hidden.float(), self.value.weight.float(), self.value.bias.float())
        values = values[batch.parents, 0]  # [tokens]
        return values, torch.zeros_like(values)


class LogprobHead(nn.Module):
    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.ending_ids: list[int] = []  # For a teacher: each of these gets the probability of them all.

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each sampled token's log-prob, and the entropy of the distribution that it came from."""
        output, hidden = run_backbone(self.model, batch)
        chunks = hidden.split(LOGIT_TOKENS)
        counts = torch.bincount(batch.parents // LOGIT_TOKENS, minlength=len(chunks)).tolist()
        parents = (batch.parents % LOGIT_TOKENS).split(counts)  # As indices into their own chunks.
        targets = batch.targets.split(counts)
        parts = list(zip(chunks, parents, targets, strict=True))
        # Backward reaches the last chunk first, so its logits can stay. The others' are computed again.
        results = [checkpoint(self._score, type(output), *part, use_reentrant=False) for part in parts[:-1]]
        results.append(self._score(type(output), *parts[-1]))
        logprobs, entropy = zip(*results, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def _score(
        self, output_type: type, hidden: torch.Tensor, parents: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # The model's own forward may scale its logits, as Granite's does, or soft-cap them, as Gemma's does.
        # So run it, with a backbone that returns `hidden`.
        backbone = self.model.base_model
        backbone.forward = lambda *args, **kwargs: output_type(last_hidden_state=hidden.unsqueeze(0))
        try:
            logits = self.model(input_ids=None).logits.squeeze(0)  # [nodes, vocabulary]
        finally:
            del backbone.forward
        logprobs, entropy = TokenLogprobs.apply(logits, parents, targets, self.temperature)
        if self.ending_ids:
            endings = logits[:, self.ending_ids][parents].float() / self.temperature  # [tokens, ending ids]
            gain = endings.logsumexp(-1) - logits[parents, targets].float() / self.temperature
            logprobs = logprobs + gain * torch.isin(targets, targets.new_tensor(self.ending_ids))
        return logprobs, entropy[parents]


class TokenLogprobs(torch.autograd.Function):
    """log_softmax(logits / temperature) at (parents, targets), and each row's entropy, in fp32.

    Autograd would keep several fp32 copies of the logits. This keeps only the logits, and works in blocks.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, parents: torch.Tensor, targets: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normaliser = logits.new_empty(len(logits), dtype=torch.float32)  # [nodes]
        entropy = torch.empty_like(normaliser)  # [nodes]
        for rows in _blocks(logits):
            normaliser[rows], entropy[rows] = _normaliser_and_entropy(logits[rows].detach(), temperature)
        ctx.save_for_backward(logits, parents, targets, normaliser, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return logits[parents, targets].float() / temperature - normaliser[parents], entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor, None, None, None]:
        logits, parents, targets, normaliser, entropy = ctx.saved_tensors
        logprob_grad, entropy_grad = grads  # [tokens] and [nodes]. Either is None if the loss does not use it.
        if logprob_grad is None:
            logprob_grad = normaliser.new_zeros(len(parents))
        logprob_grad = logprob_grad / ctx.temperature
        if entropy_grad is not None:
            entropy_grad = entropy_grad / ctx.temperature
        row_grad = torch.zeros_like(normaliser).index_add_(0, parents, logprob_grad)  # [nodes]
        logits_grad = torch.empty_like(logits)
        blocks = _blocks(logits)
        edges = parents.new_tensor([rows.start for rows in blocks] + [len(logits)])
        bounds = torch.searchsorted(parents, edges).tolist()
        for rows, first, last in zip(blocks, bounds[:-1], bounds[1:], strict=True):
            of_entropy = None if entropy_grad is None else (entropy[rows, None].detach(), entropy_grad[rows, None])
            block = _softmax_grad(logits[rows].detach(), ctx.temperature, normaliser[rows], row_grad[rows], of_entropy)
            picked = (parents[first:last] - rows.start, targets[first:last])
            logits_grad[rows] = block.index_put_(picked, logprob_grad[first:last], accumulate=True)
        return logits_grad, None, None, None


@Compilable
def _normaliser_and_entropy(logits: torch.Tensor, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    shifted = logits.to(torch.float32, copy=True).div_(temperature)  # [rows, vocabulary]
    top = shifted.amax(-1, keepdim=True)
    weights = shifted.sub_(top).exp()
    total = weights.sum(-1)  # [rows]
    return top[:, 0] + total.log(), total.log() - weights.mul_(shifted).sum(-1) / total


@Compilable
def _softmax_grad(
    logits: torch.Tensor,  # [rows, vocabulary]
    temperature: float,
    normaliser: torch.Tensor,  # [rows]
    row_grad: torch.Tensor,  # [rows], the sum of the gradients of each row's log-probs
    of_entropy: tuple[torch.Tensor, torch.Tensor] | None,  # each row's entropy and its gradient, as [rows, 1]
) -> torch.Tensor:
    """The logits' gradient, but for the targets' own terms."""
    logprobs = logits.to(torch.float32, copy=True).div_(temperature).sub_(normaliser[:, None])
    factor = -row_grad[:, None]
    if of_entropy is not None:
        entropy, entropy_grad = of_entropy
        factor = factor - entropy_grad * (logprobs + entropy)
    return logprobs.exp_().mul_(factor)


def _blocks(logits: torch.Tensor) -> list[slice]:
    size = 512 if logits.is_cuda else max(1, CPU_BLOCK_BYTES // (4 * logits.size(1)))
    return [slice(start, start + size) for start in range(0, len(logits), size)]
