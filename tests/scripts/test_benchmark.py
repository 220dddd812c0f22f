"""scripts/benchmark.py, in the parts that need no weights."""

import json

import pytest
import runs


@pytest.mark.slow
def test_the_host_and_endpoint_parts_play_all_that_they_are_asked_to(tiny_model, tmp_path):
    pytest.importorskip("openai")
    results = tmp_path / "host.json"
    flags = ["host", "endpoint", "--workloads", "30_turns", "--episodes", 16, "--ranks", 2, "--json", results]
    flags += ["--model", tiny_model(), "--agents", 3, "--calls", 2]
    lines = runs.finish(runs.start(flags, script="scripts/benchmark.py")).splitlines()

    host = json.loads(results.read_text())["30_turns"]
    assert (host["episodes"], host["sampled_tokens"]) == (16, 16 * 30 * 256)
    assert host["longest_context"] == pytest.approx(32_000, rel=0.02)
    for api in ("chat", "responses"):
        (row,) = [line for line in lines if line.startswith(f"| 3 agents x 2 calls, {api} |")]
        assert row.endswith("; 0 failed |")
