"""The choice of faster kernels. A CPU compiles for real, and stands in for flash attention with plain products."""

from types import SimpleNamespace

import pytest
import torch
from parts import model_config
from torch.nn.attention import _registry
from trees import assert_matches_plain_passes, placed, random_turns

from verbatim.training import kernels, tree_attention
from verbatim.training.kernels import Kernels
from verbatim.training.policy import Critic, Policy


@pytest.fixture
def choosing(monkeypatch):
    """Each new Policy chooses its kernels, as it does on a GPU."""
    start = Policy.__init__
    monkeypatch.setattr(Policy, "__init__", lambda self, *a, **k: start(self, *a, **k) or self.choose_kernels())
    yield
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "checkpointing", "options"),
    [
        ("llama", True, {"backend": "eager"}),
        pytest.param("gemma3_text", False, {"backend": "aot_eager"}, marks=pytest.mark.long),
        pytest.param("qwen3", True, kernels._COMPILE_OPTIONS, marks=pytest.mark.long),
    ],
)
def test_the_compiled_update_equals_plain_passes(
    architecture, checkpointing, options, choosing, tiny_model, ranks, monkeypatch
):
    monkeypatch.setattr(kernels, "_COMPILE_OPTIONS", options)
    config = dict(activation_checkpointing=checkpointing, micro_batch_tokens=24)
    policy, _ = assert_matches_plain_passes(tiny_model(architecture), ranks, 0, **config)
    assert policy.kernels == Kernels(compiled=True)


def fails(plain, **options):
    def compiled(*args, **kwargs):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    return compiled


def has_wrong_gradient(plain, **options):
    def compiled(*args, **kwargs):
        result = plain(*args, **kwargs)
        return 2 * result - result.detach() if isinstance(result, torch.Tensor) else result

    return compiled


@pytest.fixture
def compiling_with(monkeypatch):
    def use(compiler):
        monkeypatch.setattr(kernels.Compilable, "_compiled", property(lambda self: compiler(self._plain)))

    return use


@pytest.mark.parametrize(("compiler", "cause"), [(fails, "no compiler"), (has_wrong_gradient, "results differ")])
def test_a_compiler_that_fails_or_errs_is_named_and_left_out(
    compiler, cause, compiling_with, choosing, tiny_model, ranks, capsys
):
    compiling_with(compiler)
    policy, _ = assert_matches_plain_passes(tiny_model(), ranks, 0)
    assert policy.kernels == Kernels()
    output = capsys.readouterr().out
    assert "does without torch.compile" in output and cause in output


@pytest.mark.parametrize(("micro_batch_tokens", "wanted"), [(2000, 2000), (10**6, 3000)])
def test_the_first_compiled_call_has_the_size_of_a_micro_batch(
    micro_batch_tokens, wanted, compiling_with, tiny_model, ranks, monkeypatch
):
    """Inductor tunes its kernels to that call."""
    monkeypatch.setattr("verbatim.training.policy._MOST_TRIAL_TOKENS", 3000)
    rows = {}  # Of the first call of each compiled function.

    def noting(plain):
        def compiled(first, *args, **kwargs):
            rows.setdefault(plain.__name__, first.shape[-2])
            return plain(first, *args, **kwargs)

        return compiled

    compiling_with(noting)
    Policy(model_config(tiny_model("qwen3"), torch.float32, micro_batch_tokens), ranks).choose_kernels()
    assert rows.keys() == {"forward", "_normaliser_and_entropy", "_softmax_grad"}
    assert 0.9 * wanted < rows["forward"] <= wanted
    assert min(rows.values()) > 512  # A GPU's softmax works through blocks of that many rows.


def test_a_critic_a_frozen_model_and_an_adapter_pass_the_probe(compiling_with, tiny_model, ranks):
    compiling_with(lambda plain: plain)
    config = model_config(tiny_model(), torch.float32)
    for model in (Critic(config, ranks), Policy(config, ranks, frozen=True), Policy(config, ranks, lora_rank=2)):
        model.choose_kernels()
        assert model.kernels.compiled
        assert all(weight.grad is None for weight in model.root.parameters())


@pytest.mark.parametrize(("third_is_off_by", "chosen"), [(0, "FA3"), (0.1, "FA4"), (None, "FA4")])
def test_the_first_flash_attention_that_is_right_is_used_in_the_update_alone(
    third_is_off_by, chosen, compiling_with, choosing, tiny_model, ranks, monkeypatch, capsys
):
    attend = tree_attention._attend
    used = set()

    def install(name, error):
        def flash(*args):
            used.add(name)
            return attend(*args) * (1 + error)  # An error of None makes it raise.

        def activate():
            monkeypatch.setattr(tree_attention, "_attend", flash)
            return SimpleNamespace(remove=lambda: monkeypatch.setattr(tree_attention, "_attend", attend))

        monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, name, activate)

    compiling_with(lambda plain: plain)
    install("FA3", third_is_off_by)
    install("FA4", 0)
    policy, _ = assert_matches_plain_passes(tiny_model("gpt_oss"), ranks, 0)
    assert policy.kernels.flash == chosen
    assert ("does without flash attention 3" in capsys.readouterr().out) == (chosen == "FA4")
    used.clear()
    policy.score(*placed(random_turns(0)))
    assert used == {chosen}
    assert tree_attention._attend is attend
