"""Faster kernels for the update on a GPU: compiled layers and softmax, and a newer flash attention.

Each is used only if it has matched the plain path at start-up. TORCH_COMPILE_DISABLE=1 turns compiling off.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn import attention

from verbatim.console import say
from verbatim.ranks import Ranks
from verbatim.training import tree_attention
from verbatim.training.prefix_tree import Branches
from verbatim.user_error import first_line

_NEWER_FLASH = ("FA3", "FA4")  # as torch names them. It uses version 2 unless it is asked.
# Rounding as the plain path does keeps passes with and without a gradient alike.
_COMPILE_OPTIONS: dict[str, Any] = {"options": {"emulate_precision_casts": True, "deterministic": True}}
_MOST_VARIANTS = 64  # Each model, with and without a gradient or an adapter, has its own compiled code.
_LEAST_TOLERANCE = 1e-4
_FLASH_TOLERANCE = 0.03  # bf16's rounding gives about a tenth of this.

# A pass of a model over a few tokens. It gives the outputs and, if the model is trained, a part of its gradient.
Trial = Callable[[], list[torch.Tensor]]


@dataclass(frozen=True)
class Kernels:
    """What a model's passes use. The default is the plain path."""

    compiled: bool = False
    flash: str | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Both switches hold for the whole process, where an engine and a reward model run too."""
        with ExitStack() as stack:
            if self.flash:
                attention.activate_flash_attention_impl(self.flash)
                stack.callback(attention.restore_flash_attention_impl)
            if self.compiled:
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS))
                stack.callback(setattr, Compilable, "is_on", False)
                Compilable.is_on = True
            yield


class Compilable:
    """A function that runs compiled under `Kernels.in_use`, and otherwise as it is written."""

    is_on = False
    errors: ClassVar[list[str] | None] = None  # In the probe, they are noted. Raising would leave FSDP in mid-pass.

    def __init__(self, plain: Callable[..., Any]) -> None:
        self._plain = plain

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self._plain, dynamic=True, **_COMPILE_OPTIONS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self._plain(*args, **kwargs)
        try:
            return self._compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self.errors is None:
                raise
            self.errors.append(first_line(error))
            return self._plain(*args, **kwargs)


def can_compile(layer: torch.nn.Module) -> bool:
    """Experts and recurrent layers loop over what their inputs hold, and would be compiled again for each input."""
    return hasattr(layer, "self_attn") and not any("experts" in name for name, _ in layer.named_modules())


def choose(model: Any, trial: Trial, dtype: torch.dtype, ranks: Ranks) -> Kernels:
    """The fastest kernels that match the plain path on every rank. It says so if one does not."""

    def passes(what: str, own_problem: str | None) -> bool:
        problem = next(filter(None, ranks.gather(own_problem)), None)
        if problem:
            say(f"note: the update does without {what}, so it is slower: {problem}")
        return problem is None

    kernels = Kernels(compiled=passes("torch.compile", _problem_of_compiling(model, trial)))
    for name in filter(_is_installed, _NEWER_FLASH):
        config = model.config.get_text_config()
        if passes(f"flash attention {name[-1]}", _problem_of_flash(name, config, dtype, ranks.device)):
            return replace(kernels, flash=name)
    return kernels


def _problem_of_compiling(model: Any, trial: Trial) -> str | None:
    expected = trial()
    with tree_attention.rounding_otherwise(model):
        rounding = _difference(trial(), expected)
    errors = Compilable.errors = []
    try:
        # The backward pass is compiled with the forward one, where its errors can still be caught.
        with Kernels(compiled=True).in_use(), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            found = trial()
    finally:
        Compilable.errors = None
    if errors:
        return errors[0]
    return _mismatch(found, expected, max(_LEAST_TOLERANCE, tree_attention.ROUNDING_MARGIN * rounding))


def _is_installed(flash: str) -> bool:
    try:
        with Kernels(flash=flash).in_use():
            return True
    except Exception as error:
        return not isinstance(error, ModuleNotFoundError)  # The probe reports any other error.


def _problem_of_flash(name: str, config: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        expected = _attend_on_two_branches(config, dtype, device)
        with Kernels(flash=name).in_use():
            found = _attend_on_two_branches(config, dtype, device)
    except Exception as error:
        return first_line(error)
    return _mismatch(found, expected, _FLASH_TOLERANCE)


def _attend_on_two_branches(config: Any, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Outputs and gradients of the tree's attention at the model's sizes, with a window and sinks if it has them."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    key_nodes = torch.tensor([*range(200), *range(150), *range(200, 240)], device=device)
    tree = tree_attention.TreeLayout(Branches([200, 40], [200, 190], key_nodes))
    settings: list[dict[str, Any]] = [{"sliding_window": None}]
    if getattr(config, "sliding_window", None):
        settings.append({"sliding_window": 16, "s_aux": draw(heads)})
    results: list[torch.Tensor] = []
    for options in settings:
        query, key, value = (draw(1, count, 240, head_size) for count in (heads, key_heads, key_heads))
        output, _ = tree_attention.tree_attention(None, query, key, value, None, tree=tree, **options)
        results += [output.detach(), *torch.autograd.grad(output, (query, key, value), draw(*output.shape))]
    return results


def _difference(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest error of any tensor, as a share of its norm. It is infinite if there is a NaN."""
    shares = [(own - plain).norm() / (plain.norm() + 1e-12) for own, plain in zip(found, expected, strict=True)]
    return float(torch.stack(shares).nan_to_num(math.inf).max())


def _mismatch(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> str | None:
    difference = _difference(found, expected)
    if difference <= tolerance:
        return None
    return (
        f"its results differ from the plain path's by {difference:.2g} of their size, and {tolerance:.2g} is allowed."
    )
