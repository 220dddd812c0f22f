"""The trainers keep their tensors on the right devices, as shown by a stand-in for a GPU."""

import pytest
import runs
import torch
from parts import model_config
from second_device import ACCELERATOR, HOST, MixedDevices, second_device, side_of
from tiny import save_model
from transformers import AutoModelForSequenceClassification

import train_sft
import update
from verbatim.hardware import measuring_gpu
from verbatim.ranks import Ranks
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.training.policy import Policy, ShardedModel
from verbatim.user_error import UserError

# The two sides round differently, and with its usual eps Adam makes a whole step of a gradient that is only rounding.
PPO_WITH_OFFLOAD = ["--algo", "ppo", "--kl-coef", 0.1, "--offload", "--adam-eps", 1e-6]
SHORT = ["--max-turns", 2, "--max-turn-tokens", 3, "--group-size", 2]


def train(model, out, *options):
    with second_device() as operations:
        rows = runs.train(model, out, *SHORT, *options)
    assert {"log1p_", "_fused_adamw_"} <= operations  # The engine and the optimizer both ran there.
    assert rows[-1]["policy/grad_norm"] > 0
    return rows


@pytest.mark.parametrize(
    "operation",
    [
        lambda host, there: host + there,
        lambda host, there: torch.cat([there, host]),
        lambda host, there: host[there > 0],
        lambda host, there: there.cpu() * there,
        lambda host, there: there[1:].double() * torch.arange(2),
        lambda host, there: host.sum().add_(there.sum()),
    ],
)
def test_the_stand_in_refuses_what_cuda_refuses(operation):
    with second_device(), pytest.raises(MixedDevices):
        operation(torch.ones(3), torch.ones(3, device=ACCELERATOR))


@pytest.mark.parametrize(
    "operation",
    [
        lambda host, there: there * host.sum(),
        lambda host, there: there[host > 0],
        lambda host, there: there.copy_(host),
        lambda host, there: there + host.to(there.device),
    ],
)
def test_the_stand_in_allows_what_cuda_allows(operation):
    with second_device():
        host = torch.ones(3)
        assert operation(host, torch.ones(3, device=ACCELERATOR)).device == ACCELERATOR
        assert host.device == HOST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", ["--kl-coef", 0.1, "--entropy-coef", 0.01]),
        ("llama", ["--lora-rank", 2, "--kl-coef", 0.1, "--offload", "--activation-checkpointing"]),
        ("qwen3_5_text", []),
        ("lfm2", []),
        ("gpt_oss", []),
    ],
    ids=["grpo", "lora", "qwen3_5_text", "lfm2", "gpt_oss"],
)
def test_training_mixes_no_devices(architecture, options, tiny_model, tmp_path, capsys):
    train(tiny_model(architecture), tmp_path, *options)
    assert "one path a row" not in capsys.readouterr().out  # It trained on the tree.


@pytest.mark.slow
def test_ppo_with_offload_resumes_and_ends_as_on_one_device(tiny_model, tmp_path):
    runs.train(tiny_model(), tmp_path / "plain", *SHORT, *PPO_WITH_OFFLOAD, "--steps", 3)
    for steps in (2, 3):
        train(tiny_model(), tmp_path / "resumed", *PPO_WITH_OFFLOAD, "--steps", steps)
    runs.assert_same_weights(tmp_path / "resumed" / "model", tmp_path / "plain" / "model", tolerance=1e-5)


@pytest.mark.slow
def test_offloading_moves_all_of_the_state(tiny_model):
    with second_device():
        policy = Policy(model_config(tiny_model(), torch.float32, offload=True), Ranks())
        assert set(map(side_of, policy.state().values())) == {ACCELERATOR}
        policy.offload()
        assert set(map(side_of, policy.state().values())) == {HOST}


@pytest.mark.slow
def test_a_colocated_reward_model_mixes_no_devices(tiny_model, tmp_path):
    scorer = save_model(tmp_path / "scorer", "qwen3", AutoModelForSequenceClassification, num_labels=1)
    train(tiny_model(), tmp_path / "run", "--reward-model", scorer)
    assert all("reward_model" in episode.metrics for episode in runs.episodes(tmp_path / "run", 2))


@pytest.mark.slow
def test_supervised_training_mixes_no_devices(tiny_model, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hello"}]
    data = runs.write_jsonl(tmp_path / "data.jsonl", [{"messages": messages}])
    arguments = ["--model", tiny_model(), "--data", data, "--eval-data", data, "--out", tmp_path / "run"]
    with second_device() as operations:
        assert runs.call(train_sft.main, [*arguments, "--dtype", "float32", "--steps", 2, "--prompts-per-step", 1]) == 0
    assert "_fused_adamw_" in operations


def leave_the_inputs_of_the_loss_on_the_host(patch):
    patch.setattr(update, "_as_floats_on", lambda device, column: column.float())


def leave_the_moments_on_the_host(patch):
    patch.setattr(ShardedModel, "onload", lambda self: self.root.to(self.ranks.device))


def leave_the_engine_asleep(patch):
    load = TransformersEngine._load
    patch.setattr(TransformersEngine, "_load", lambda self, weights: (load(self, weights), self.sleep()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "operation"),
    [
        (leave_the_inputs_of_the_loss_on_the_host, "index"),
        (leave_the_moments_on_the_host, "_fused_adamw_"),
        (leave_the_engine_asleep, "embedding"),
    ],
)
def test_a_planted_fault_that_one_device_hides_is_caught(plant, operation, tiny_model, tmp_path, monkeypatch):
    plant(monkeypatch)
    options = ["--offload", "--steps", 1]
    runs.train(tiny_model(), tmp_path / "one", *SHORT, *options)
    with pytest.raises(MixedDevices, match=operation):
        train(tiny_model(), tmp_path / "two", *options)


@pytest.mark.slow
def test_moments_stay_on_the_host_through_a_resume_and_give_the_same_weights(tiny_model, tmp_path):
    with second_device():
        state = Policy(model_config(tiny_model(), torch.float32, offload_optimizer=True), Ranks()).state()
        assert all((side_of(tensor) == HOST) == ("exp_avg" in name) for name, tensor in state.items())
    runs.train(tiny_model(), tmp_path / "plain", *SHORT, "--steps", 3)
    for steps in (2, 3):
        train(tiny_model(), tmp_path / "resumed", "--offload", "--offload-optimizer", "--steps", steps)
    runs.assert_same_weights(tmp_path / "resumed" / "model", tmp_path / "plain" / "model", tolerance=1e-5)


def test_a_phase_counts_what_the_gpu_holds_and_not_the_pool_of_a_sleeping_engine(monkeypatch):
    gib = 2**30
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    # To torch, the pool of 40 GiB is still there. The driver sees 30 of the trainer's, and 1 of CUDA's own.
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: (40 + 25) * gib)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: (40 + 30) * gib)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: ((80 - 31) * gib, 80 * gib))
    metrics = {}
    with measuring_gpu(metrics, "update"):
        pass
    assert metrics == {"memory/gpu_update_gib": 26, "memory/gpu_gib": 26}


@pytest.mark.slow
def test_running_out_of_memory_names_the_phase_and_a_flag_and_saves(tiny_model, tmp_path, monkeypatch):
    score = Policy.score

    def fail_in_the_second_step(policy, *arguments):
        if policy.updates:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return score(policy, *arguments)

    monkeypatch.setattr(Policy, "score", fail_in_the_second_step)
    with pytest.raises(UserError, match=r"(?s)out of memory in the update.*--activation-checkpointing"):
        runs.train(tiny_model(), tmp_path, *SHORT)
    assert (tmp_path / "checkpoints" / "step-000001").is_dir()
