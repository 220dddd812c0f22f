"""One run on the runner and the scheduler that vLLM uses on a GPU. It does not reach sleep or CUDA graphs."""

import json
import re
import sys
from pathlib import Path

import pytest
import runs
from transformers import AutoTokenizer

TRITON = Path(sys.prefix, "triton-for-tests")
pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRITON.exists(), reason="needs scripts/setup.sh --test-tools")]

STEPS = [1, 2, 3]
STOPS = ["w", "q"]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("gpu_runner") / "run"
    scheduling = {"enable_chunked_prefill": True, "max_num_batched_tokens": 24, "max_num_seqs": 8}
    options = ["--engine", "vllm", "--engine-kwargs", json.dumps(scheduling), "--stop", *STOPS, "--steps", len(STEPS)]
    options += "--dtype bfloat16 --lora-rank 8 --lr 1e-2 --max-staleness 1".split()
    # The cache has six blocks, and a reply that outgrows its first may find none.
    options += ["--max-turn-tokens", 24, "--max-context-tokens", 128, "--cpu-kv-cache-gib", 6 * 16 / 2**20]
    arguments = runs.flags(tiny_model(), out, *options, env="ShortFirst")
    process = runs.start(arguments, script="tests/helpers/gpu_runner.py", PYTHONPATH=f"{runs.ROOT}:{TRITON}")
    out.with_suffix(".out").write_text(runs.finish(process))
    return out


def turns_of(run):
    return [turn for step in STEPS for episode in runs.episodes(run, step) for turn in episode.turns]


def test_the_run_met_what_a_gpu_does(run):
    seen = json.loads(re.search("vLLM's steps: (.*)", run.with_suffix(".out").read_text())[1])
    assert [name for name, count in seen.items() if not count] == []
    assert any(turn.token_versions for turn in turns_of(run))  # An update paused a reply.


def test_the_trainer_agrees_with_it_at_each_step(run):
    rows = runs.metrics(run)
    assert [row["step"] for row in rows if row["policy/grad_norm"] > 0] == STEPS
    gaps = [row["policy/logprob_gap_max"] for row in rows if "policy/logprob_gap_max" in row]
    assert len(gaps) > 1 and max(gaps) < 0.1


def test_a_reply_ends_at_its_first_stop_string_though_the_next_step_was_under_way(run, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())

    def has_stop(ids):
        return any(stop in tokenizer.decode(ids) for stop in STOPS)

    assert any(has_stop(turn.sampled_ids) for turn in turns_of(run))
    assert not any(has_stop(turn.sampled_ids[:-1]) for turn in turns_of(run))
