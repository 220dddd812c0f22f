"""What a run logs. wandb is the real one: an offline run that is read back, and a server on loopback that is down."""

import json
import os
import struct
from pathlib import Path

import pytest
import runs
from runs import train
from servers import serve

from episode import Episode, Turn
from verbatim.run.log import spread_of
from verbatim.run.record import Record


@pytest.fixture(autouse=True)
def private_wandb(monkeypatch, tmp_path_factory):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    yield
    wandb.teardown()


def test_logged_episodes_are_the_worst_the_best_a_failure_and_a_spread_over_tasks():
    episodes = [Episode(index // 4, turns=[Turn.of([1], [2], reward=0.5)]) for index in range(400)]
    episodes[133].turns[0].reward, episodes[271].turns[0].reward, episodes[399].stop_reason = 0, 1, "error"
    assert [episode.group for episode in spread_of(episodes, 8)] == [33, 67, 99, 0, 20, 40, 60, 80]
    assert len({id(episode) for episode in spread_of(episodes, 399)}) == 399
    assert spread_of(episodes, -1) == episodes and spread_of(episodes, 0) == []


def records(file):
    """A .wandb file has LevelDB's log format: blocks of 32 KiB, in which each fragment has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, whole = file.read_bytes(), 7, b""
    while (position := position + (-position % 32768 if -position % 32768 < 7 else 0)) < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        whole += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(whole)
            whole = b""


def values(items):
    return {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_an_offline_run_holds_metrics_config_and_episodes_and_resumes_as_the_same_run(tiny_model, tmp_path):
    for steps in (1, 2):
        rows = train(tiny_model(), tmp_path, "--wandb-project", "demo", "--steps", steps)
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    found = [record for file in files for record in records(file)]
    starts = [record.run for record in found if record.HasField("run")]
    assert {(run.project, run.run_id) for run in starts} == {
        ("demo", json.loads((tmp_path / "config.json").read_text())["id"])
    }
    assert values(starts[0].config.update)["group_size"] == 4
    assert starts[-1].run_group == Record.read(tmp_path).setting
    assert any((record.metric.glob_name, record.metric.step_metric) == ("*", "step") for record in found)
    history = [values(record.history.item) for record in found if record.HasField("history")]
    assert [{name: logged[name] for name in row} for logged, row in zip(history, rows, strict=True)] == rows

    table = json.loads((files[-1].parent / "files" / history[-1]["episodes/train/path"]).read_text())
    first, episode = dict(zip(table["columns"], table["data"][0], strict=True)), runs.episodes(tmp_path, 2)[0]
    assert json.loads(first["turn_rewards"]) == [turn.reward for turn in episode.turns]
    assert episode.messages[0]["content"] in first["conversation"]


@pytest.mark.slow
def test_an_outage_does_not_stop_training(tiny_model, tmp_path, monkeypatch, capsys):
    asked = []
    with serve(lambda path, body: asked.append(path) or 503) as url:
        for name, value in dict(MODE="online", BASE_URL=url, API_KEY="x" * 40, INIT_TIMEOUT="2").items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        assert len(train(tiny_model(), tmp_path, "--wandb-project", "demo")) == 2
    output = capsys.readouterr().out
    assert asked and "warning: wandb did not start" in output and "wandb sync" in output


@pytest.mark.slow
def test_a_failure_in_mid_run_is_reported_once(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wandb.Run.log", lambda *args: 1 / 0)
    assert len(train(tiny_model(), tmp_path, "--wandb-project", "demo")) == 2
    assert capsys.readouterr().out.count("wandb failed, and the run goes on") == 1


def test_the_dashboard_plots_against_step():
    from wandb_dashboard import build

    workspace = build("team", "demo")
    plots = [panel for section in workspace.sections for panel in section.panels if hasattr(panel, "y")]
    assert {panel.x for panel in plots} == {"step"}
    sent = "".join(section._to_model().model_dump_json() for section in workspace.sections)
    assert all(name in sent for name in ("reward/mean", "eval/reward", "policy/logprob_gap", "episodes/train"))


@pytest.mark.slow
def test_the_table_of_episodes_shows_their_pictures(tmp_path, capsys):
    from PIL import Image
    from vision_models import noise, showing

    from episode import Episode, Turn
    from verbatim.pictures import with_pictures
    from verbatim.run.log import WandbLog
    from verbatim.run.record import Record

    episodes = [
        Episode(0, messages=with_pictures([showing(*parts)], [])) for parts in ([noise(1), "Is it?"], [noise(2)])
    ]
    episodes.append(Episode(1, messages=[{"role": "user", "content": "Hi"}]))
    episodes[2].task, episodes[2].metrics = {"question": "Hi"}, {"found": 1}
    episodes[2].turns = [Turn.of([1], [2], finish_reason="length")]
    log = WandbLog("demo", Record(tmp_path, None, "train_grpo", "train_grpo", "", "abc", {}, [], [], 4096))
    log.log({"step": 1}, episodes, [])
    log.finish(failed=False)
    assert "warning" not in capsys.readouterr().out
    (file,) = tmp_path.glob("wandb/offline-run-*/files/media/table/**/*.json")
    table = json.loads(file.read_text())
    assert table["columns"][-1] == "images" and "[image " in table["data"][0][-2] and table["data"][2][-1] is None
    row = dict(zip(table["columns"], table["data"][2], strict=True))
    assert (row["task"], row["metrics"], row["finish_reasons"]) == ('{"question": "Hi"}', '{"found": 1}', '["length"]')
    staged = [path for path in Path(os.environ["WANDB_DATA_DIR"]).rglob("*") if path.is_file()]
    shown = {Image.open(path).tobytes() for path in staged if path.read_bytes().startswith(b"\x89PNG")}
    assert shown == {noise(1).tobytes(), noise(2).tobytes()}
