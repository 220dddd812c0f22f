"""Whole runs with images."""

import json
import subprocess
import sys

import pytest
import runs
from PIL import Image
from stock_processors import stock_processor
from tiny import ROOT
from transformers import AutoModelForImageTextToText, AutoProcessor
from vision_models import noise, plain_image_logprobs

import train_sft
from episode import Turn
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow
LOOKS = ["--env", f"{ROOT}/tests/helpers/image_envs.py:Looks", "--max-turn-tokens", 4]
UNSPLIT = ["--processor-kwargs", '{"do_image_splitting": false}']


def test_vllm_samples_what_the_trainer_computes_and_the_export_is_that_model(vision_model, tmp_path):
    options = [*LOOKS, *UNSPLIT, "--engine", "vllm", "--prompts-per-step", 3, "--eval-every", 2, "--eval-tasks", 3]
    runs.finish(runs.start(runs.flags(vision_model("idefics3"), tmp_path, *options, env=None)))
    assert all(row["policy/logprob_gap"] < 1e-4 < row["policy/grad_norm"] for row in runs.metrics(tmp_path)[1:])
    assert len(list((tmp_path / "images").iterdir())) == 4

    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    processor = AutoProcessor.from_pretrained(tmp_path / "model")
    episode = runs.episodes(tmp_path, 2, "eval")[2]
    images = [Image.open(tmp_path / "images" / f"{span.picture}.png") for span in episode.turns[1].images]
    opening = [{"role": "user", "content": [{"type": "image", "image": images[0]}, episode.messages[0]["content"][1]]}]
    served = processor.apply_chat_template(opening, add_generation_prompt=True, tokenize=True, return_dict=True)
    assert list(served["input_ids"][0]) == episode.turns[0].prompt_ids
    found = plain_image_logprobs(model, processor, episode.turns[1], images)
    assert found.tolist() == pytest.approx(episode.turns[1].logprobs, abs=1e-4)


def test_two_ranks_learn_as_one_does_when_a_rank_or_a_step_has_no_image(vision_model, tmp_path):
    options = [*LOOKS, "--algo", "ppo", "--kl-coef", 0.1, "--prompts-per-step", 1, "--micro-batch-tokens", 1]
    options += ["--group-size", 3, "--lr", 1e-5, "--critic-lr", 1e-5]
    model = vision_model("gemma3")
    runs.run(runs.flags(model, tmp_path / "two", *options, "--steps", 3, env=None), ranks=2)
    runs.train(model, tmp_path / "one", *options, "--steps", 1, env=None)
    one = runs.train(model, tmp_path / "one", *options, "--steps", 3, env=None)  # This is a resume.
    assert {bool(runs.episodes(tmp_path / "two", step)[0].turns[0].images) for step in (1, 2, 3)} == {False, True}
    for name in ("policy/grad_norm", "critic/grad_norm"):
        assert [row[name] for row in runs.metrics(tmp_path / "two")] == pytest.approx(
            [row[name] for row in one], rel=1e-3
        )


def test_lora_and_partial_rollouts_and_sft_on_the_logged_episodes(vision_model, tmp_path):
    model = vision_model("qwen2_vl")
    options = [*LOOKS, "--lora-rank", 2, "--max-staleness", 1, "--prompts-per-step", 3, "--retokenize"]
    assert runs.train(model, tmp_path / "rl", *options, env=None)[0]["policy/logprob_gap"] < 1e-4
    flags = ["--model", model, "--data", tmp_path / "rl", "--steps", 1, "--dtype", "float32", "--eval-every", 0]
    assert runs.call(train_sft.main, [*flags, "--out", tmp_path / "sft"]) == 0


def test_sft_trains_a_reply_in_sight_of_its_image(vision_model, tmp_path):
    model = vision_model("idefics3")
    noise(1).save(tmp_path / "a.png")
    messages = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Noise."}]
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages, "images": ["a.png"]}])
    flags = ["--model", model, "--data", data, "--steps", 1, "--dtype", "float32", "--eval-every", 0]
    assert runs.call(train_sft.main, [*flags, "--prompts-per-step", 1, "--out", tmp_path / "run"]) == 0

    processor = stock_processor(model)
    prompt = processor(text=["<|im_start|>User:<image>What?<end_of_utterance>\nAssistant:"], images=[[noise(1)]])
    turn = Turn.of(list(prompt["input_ids"][0]), processor.tokenizer.encode(" Noise.<end_of_utterance>"))
    expected = plain_image_logprobs(AutoModelForImageTextToText.from_pretrained(model), processor, turn, [noise(1)])
    assert runs.metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(-expected.mean().item(), abs=1e-4)


def test_a_text_model_refuses_an_image_row_by_name_before_weights_load(tiny_model, tmp_path):
    row = {"prompt": [{"role": "user", "content": "<image>How many sides?"}], "images": ["square.png"], "answer": 4}
    options = ["--env", "gsm8k", "--data", runs.write_jsonl(tmp_path / "rows.jsonl", [row])]
    with pytest.raises(UserError, match='row 1: the "images" column holds an image, but a llama model takes only'):
        runs.train(tiny_model(), tmp_path / "run", *options, env=None)


def test_a_run_on_text_imports_nothing_of_ours_for_images_or_agents(tiny_model, tmp_path):
    flags = runs.flags(tiny_model(), tmp_path, "--steps", 1)
    code = f"import sys, json, train_grpo; train_grpo.main({flags}); print(json.dumps(list(sys.modules)))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=runs.environment(), text=True)
    ours = [name for name in json.loads(output.splitlines()[-1]) if name.startswith(("verbatim.", "envs."))]
    assert [name for name in ours if any(word in name for word in ("image", "picture", "vision.", ".agents"))] == []
    assert "verbatim.vision" not in ours and "verbatim.training.policy" in ours


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_vllm_and_the_trainer_agree_on_the_images_of_other_families(family, vision_model, tmp_path):
    pytest.importorskip("torchvision", reason="vLLM's code for these families imports it")
    options = [*LOOKS, "--engine", "vllm", "--prompts-per-step", 3]
    runs.run(runs.flags(vision_model(family), tmp_path, *options, env=None))
    assert [row["policy/logprob_gap"] < 1e-4 < row["policy/grad_norm"] for row in runs.metrics(tmp_path)] == [True] * 2
    assert any(turn.images for episode in runs.episodes(tmp_path, 2) for turn in episode.turns)


@pytest.mark.long
def test_vllm_on_a_cpu_refuses_images_whose_tokens_attend_both_ways(vision_model, tmp_path):
    pytest.importorskip("torchvision", reason="vLLM's code for Gemma 3 imports it")
    options = [*LOOKS, "--engine", "vllm", "--prompts-per-step", 3]
    output = runs.run(runs.flags(vision_model("gemma3"), tmp_path, *options, env=None), status=None)
    assert "attend both ways, which vLLM cannot compute on a CPU. Pass --engine transformers." in output
