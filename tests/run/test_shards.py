"""A save is written while training goes on."""

import threading

import pytest
import runs
import torch
from safetensors.torch import load_file

import train_grpo
from verbatim import hardware
from verbatim.run import shards, state
from verbatim.user_error import UserError


@pytest.fixture
def held_write(monkeypatch):
    """Writes wait for this event."""
    go_on, write = threading.Event(), shards.write_shards

    def held(*arguments):
        assert go_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(shards, "write_shards", held)
    return go_on


def saved(out):
    return sorted(path.name for path in out.glob("checkpoints/step-*"))


@pytest.mark.slow
@pytest.mark.parametrize("extra", [[], ["--offload", "--offload-optimizer"]], ids=["plain", "on the host already"])
def test_a_save_holds_its_own_step_though_training_has_gone_on(extra, held_write, tiny_model, tmp_path):
    def loop(out, steps):
        flags = runs.flags(tiny_model(), out, "--steps", steps, "--save-every", 2, "--keep-checkpoints", -1, *extra)
        with train_grpo.Run(train_grpo.parse(flags)) as run:
            for step in run.steps:
                run.state.setdefault("steps", []).append(step)
                metrics = run.learn(run.sample())
                run.sync()
                if step == 3:
                    assert saved(out) == []
                    held_write.set()
                run.finish(metrics)
        (file,) = (out / "checkpoints" / "step-000002").glob("*.safetensors")
        assert state.from_json(file.with_name("state.json").read_text()) == {"steps": [1, 2]}
        return load_file(file)

    torch.testing.assert_close(loop(tmp_path / "went on", 3), loop(tmp_path / "stopped", 2), atol=0, rtol=0)
    assert saved(tmp_path / "went on") == ["step-000002", "step-000003"]


@pytest.mark.slow
def test_an_error_waits_for_the_write_and_older_checkpoints_go_only_after_it(held_write, tiny_model, tmp_path):
    options = ["--save-every", 1, "--keep-checkpoints", 1]
    held_write.set()
    runs.train(tiny_model(), tmp_path, *options, "--steps", 1)
    held_write.clear()
    args = train_grpo.parse(runs.flags(tiny_model(), tmp_path, *options, "--steps", 9))
    with pytest.raises(KeyboardInterrupt), train_grpo.Run(args) as run:
        for _ in run.steps:
            run.learn([])
            run.sync()
            run.finish({})
            assert saved(tmp_path) == ["step-000001"]
            threading.Timer(0.3, held_write.set).start()
            raise KeyboardInterrupt
    assert saved(tmp_path) == ["step-000002"]


@pytest.mark.slow
def test_without_room_on_the_host_nothing_is_copied_and_the_run_waits(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "host_room", lambda: 1000)
    monkeypatch.setattr(shards, "copied_to_host", None)
    monkeypatch.setattr(shards, "FILE_BYTES", 100_000)
    with train_grpo.Run(train_grpo.parse(runs.flags(tiny_model(), tmp_path, "--save-every", 1))) as run:
        for step in run.steps:
            run.learn(run.sample())
            run.sync()
            run.finish({})
            assert len(list(tmp_path.glob(f"checkpoints/step-00000{step}/*.safetensors"))) > 2
    assert len(runs.train(tiny_model(), tmp_path, "--steps", 3)) == 3


@pytest.mark.slow
def test_a_write_that_fails_stops_the_run_before_the_next_save(tiny_model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(shards, "save_file", full)
    with pytest.raises(UserError, match="cannot save .*step-000005: No space left"):
        runs.train(tiny_model(), tmp_path, "--steps", 20, "--save-every", 5, "--max-turns", 1)
    assert len(runs.metrics(tmp_path)) < 10


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": 1000, "job/memory.current": 700, "job/memory.stat": "inactive_file 200"}),
        (
            "4:memory:/not/mounted\n3:cpu:/",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "total_inactive_file 200",
            },
        ),
    ],
)
def test_the_hosts_room_is_that_of_the_cgroup(membership, files, tmp_path):
    unlimited = {"job/task/memory.max": "max", "job/task/memory.current": 5, "job/task/memory.stat": "anon 5"}
    contents = {f"sys/fs/cgroup/{name}": text for name, text in (files | unlimited).items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert hardware.host_room(tmp_path) == 500
