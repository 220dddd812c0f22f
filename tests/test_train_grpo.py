"""Whole runs of a tiny model on the transformers engine."""

import json
import sys

import pytest
import runs
import torch
from runs import episodes, sampled, train
from tiny import plain_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollout
import train_grpo
from chat_template import ChatTemplate
from rollout import Rollout
from train_grpo import PRESETS
from verbatim.user_error import UserError

CONTRACT = (
    "step reward/mean episode/turns policy/logprob_gap policy/grad_norm policy/entropy tokens/sampled tokens/computed "
    "template/rewrites time/step time/rollout time/update time/sync eval/reward"
).split()


def test_a_run_writes_the_files_of_the_contract(tiny_model, tmp_path, capsys):
    rows = train(
        tiny_model(), tmp_path, "--eval-every", 2, "--temperature", 0.7, "--chat-template", "qwen3_with_thinking"
    )
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert set(CONTRACT) <= rows[2].keys() and "eval/reward" in rows[0] and "eval/reward" not in rows[1]
    assert all(row["policy/logprob_gap"] < 1e-4 and row["policy/grad_norm"] > 0 for row in rows[1:])
    odd = [episode.metrics["odd"] for episode in episodes(tmp_path, 1)]
    assert 0 < rows[1]["env/Noise/odd"] == pytest.approx(sum(odd) / len(odd))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["flags"]["temperature"]) == (1, 0.7) and "torch" in config["packages"]
    record = json.loads((tmp_path / "episodes" / "step-000002.jsonl").read_text().splitlines()[0])
    assert {"group", "reward", "stop_reason", "messages", "turns"} <= record.keys()
    assert {turn.weight_version for episode in episodes(tmp_path, 2) for turn in episode.turns} == {1}
    assert (tmp_path / "checkpoints" / "step-000002").is_dir()
    assert capsys.readouterr().out.count("\nstep ") == 3

    model, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert model.dtype == torch.float32 and model.lm_head.weight is model.model.embed_tokens.weight
    assert tokenizer.chat_template == ChatTemplate(tokenizer, "qwen3_with_thinking").source
    turn = episodes(tmp_path, 2, "eval")[0].turns[-1]
    assert plain_logprobs(model, turn, 0.7).tolist() == pytest.approx(turn.logprobs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algo", [name for name in PRESETS if name != "distill"])
def test_each_preset_raises_the_reward(algo, tiny_model, tmp_path):
    options = ["--steps", 8, "--group-size", 16, "--max-turn-tokens", 2, "--mini-batch-prompts", 1, "--lr", 3e-3]
    options += ["--no-overlong-filter", "--length-penalty-fraction", 0]  # every reply here is cut by the limit
    rows = train(tiny_model(), tmp_path, "--algo", algo, *options, env="LikesE")
    assert rows[0]["reward/mean"] < 0.3 and rows[-1]["reward/mean"] > 0.6
    assert ("critic/loss" in rows[0]) == (algo == "ppo")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gemma3_text", "gemma2", "gpt2", "lfm2"])
def test_other_architectures_train_and_export(architecture, tiny_model, tmp_path, capsys):
    rows = train(tiny_model(architecture), tmp_path, "--eval-every", 2, "--eval-tasks", 1, "--retokenize")
    assert rows[2]["policy/logprob_gap"] < 1e-4
    assert ("one path a row" in capsys.readouterr().out) == (architecture == "gemma2")
    assert runs.weights(tmp_path / "model").keys() == runs.weights(tiny_model(architecture)).keys()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
    turn = episodes(tmp_path, 2, "eval")[0].turns[-1]
    assert plain_logprobs(model, turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)


def test_samples_differ_within_a_group_and_between_seeds(tiny_model, tmp_path):
    for name, seed in (("a", 1), ("b", 2), ("c", 1)):
        train(tiny_model(), tmp_path / name, "--seed", seed, "--steps", 1, "--prompts-per-step", 1, "--group-size", 8)
    a, b, c = ([tuple(episode[0][1]) for episode in sampled(tmp_path / name, 1)] for name in "abc")
    assert len({*a, *b}) == 16 and a == c


@pytest.mark.slow
@pytest.mark.parametrize("where", ["loss", "reward"])
@pytest.mark.parametrize("lora", [[], ["--lora-rank", 4]])
def test_the_kl_is_to_the_starting_model(where, lora, tiny_model, tmp_path):
    options = ["--kl-coef", 0.5, "--kl-estimator", "k2", "--kl-in", where, *lora]
    first, second = train(tiny_model(), tmp_path / "kl", *options)
    start = AutoModelForCausalLM.from_pretrained(tiny_model())
    turns = [turn for episode in episodes(tmp_path / "kl", 2) for turn in episode.turns]
    log_ratio = torch.cat([torch.tensor(turn.logprobs) - plain_logprobs(start, turn) for turn in turns]).detach()
    assert first["policy/kl"] < 1e-9
    assert second["policy/kl"] == pytest.approx(float(log_ratio.square().mean() / 2), rel=1e-2)


@pytest.mark.parametrize(
    ("options", "count"), [([], 1), (["--kl-coef", 1], 2), (["--kl-coef", 1, "--lora-rank", 2], 1)]
)
@pytest.mark.slow
def test_a_reference_is_loaded_only_when_needed(options, count, tiny_model, tmp_path, monkeypatch):
    from verbatim.training import policy

    loads, load = [], policy.load_shards
    monkeypatch.setattr(policy, "load_shards", lambda *args: loads.append(load(*args)))
    train(tiny_model(), tmp_path, "--steps", 1, *options)
    assert len(loads) == count


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2"])
def test_lora_exports_an_adapter_and_a_merged_model_that_agree(architecture, tiny_model, tmp_path):
    from peft import PeftModel

    rows = train(tiny_model(architecture), tmp_path, "--lora-rank", 4, "--eval-every", 2, "--eval-tasks", 1)
    assert rows[2]["policy/logprob_gap"] < 1e-4
    turn, base = (
        episodes(tmp_path, 2, "eval")[0].turns[0],
        AutoModelForCausalLM.from_pretrained(tiny_model(architecture)),
    )
    assert plain_logprobs(base, turn).tolist() != pytest.approx(turn.logprobs, abs=1e-3)
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        PeftModel.from_pretrained(base, tmp_path / "adapter"),
    ):
        assert plain_logprobs(model, turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)


def test_during_the_critics_warm_up_only_the_critic_learns(tiny_model, tmp_path):
    options = ["--algo", "ppo", "--critic-warmup-steps", 4, "--steps", 4, "--critic-lr", 3e-4, "--group-size", 1]
    rows = train(tiny_model(), tmp_path, *options, env="Tied")
    assert rows[-1]["critic/loss"] < rows[0]["critic/loss"] == pytest.approx(0.5 * 0.2**2)
    assert all(row["policy/logprob_gap"] < 1e-4 for row in rows)
    runs.assert_same_weights(tmp_path / "model", tiny_model())


def test_the_entropy_bonus_raises_entropy_where_rewards_are_tied(tiny_model, tmp_path):
    rows = train(tiny_model(), tmp_path, "--entropy-coef", 1, "--steps", 4, env="Tied")
    assert rows[-1]["policy/entropy"] > rows[0]["policy/entropy"] + 0.05


def test_dynamic_sampling_refills_tied_groups_within_a_bound(tiny_model, tmp_path, monkeypatch):
    trained, learn = [], train_grpo.learn
    monkeypatch.setattr(train_grpo, "learn", lambda *args: trained.append(args[2]) or learn(*args))
    rows = train(tiny_model(), tmp_path / "half", "--max-refills", 20, "--steps", 3, env="HalfTied")
    assert max(row["episode/count"] for row in rows) > 8
    assert [len(step) for step in trained] == [8, 8, 8]
    assert {episode.messages[0]["content"] for step in trained for episode in step} <= {"train 3", "train 4"}
    (row,) = train(tiny_model(), tmp_path / "tied", "--max-refills", 2, "--steps", 1, env="Tied")
    assert (row["episode/count"], row["policy/grad_norm"]) == (24, 0) and row["policy/logprob_gap"] < 1e-4


def test_overlong_episodes_are_not_counted_as_trained_and_the_logged_reward_has_no_penalty(tiny_model, tmp_path):
    options = ["--steps", 1, "--stop", "e", "--max-turn-tokens", 12]
    (row,) = train(tiny_model(), tmp_path / "filter", "--overlong-filter", *options, env="Tied")
    finished = sum(episode.turns[0].finish_reason == "stop" for episode in episodes(tmp_path / "filter", 1))
    assert 0 < row["episode/trained"] == finished < 8
    (row,) = train(tiny_model(), tmp_path / "penalty", "--length-penalty-fraction", 0.5, *options, env="Tied")
    assert row["reward/mean"] == pytest.approx(0.2)


def test_failed_episodes_are_left_out_and_shown_once(tiny_model, tmp_path, capsys):
    rows = train(tiny_model(), tmp_path, "--env-kwargs", '{"on": "01"}', "--prompts-per-step", 5, env="Raises")
    assert [(row["episode/failed"], row["episode/trained"]) for row in rows] == [(8, 12)] * 2
    assert capsys.readouterr().out.count("Traceback") == 1


def test_a_step_that_mostly_fails_stops_the_run_with_the_first_traceback(tiny_model, tmp_path):
    with pytest.raises(UserError, match="(?s)12 of 20 episodes failed.*Traceback.*KeyError: 'broken on train"):
        train(tiny_model(), tmp_path, "--env-kwargs", '{"on": "012"}', "--prompts-per-step", 5, env="Raises")


def test_rollout_py_evaluates_as_training_does(tiny_model, tmp_path, capsys):
    shared = ["--eval-samples", 2, "--eval-temperature", 0.8, "--eval-top-p", 0.5, "--seed", 3]
    before = train(tiny_model(), tmp_path / "train", "--eval-every", 1, "--steps", 1, *shared)[0]
    shared += "--dtype float32 --engine transformers --max-turns 3 --max-turn-tokens 6 --batched".split()
    capsys.readouterr()
    runs.call(
        rollout.main, ["--model", tiny_model(), "--env", f"{runs.TOYS}:Noise", "--out", tmp_path / "eval", *shared]
    )
    assert runs.metrics(tmp_path / "eval") == [before] and "eval/pass@2" in before
    assert "user: eval 0" in capsys.readouterr().out
    turn = episodes(tmp_path / "eval", 0, "eval")[0].turns[0]
    whole = plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model()), turn, 0.8)
    assert (torch.tensor(turn.logprobs) - whole).exp().tolist() == pytest.approx([2] * len(whole), abs=0.3)  # top-p 0.5


def test_without_vllm_the_transformers_engine_is_announced(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    train(tiny_model(), tmp_path, "--engine", "auto", "--steps", 1)
    assert "vLLM is not installed" in capsys.readouterr().out


@pytest.mark.parametrize(("extra", "count"), [([], 1), (["--retokenize"], 0)])
def test_a_template_that_rewrites_history_is_announced(extra, count, tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path, "--chat-template", "qwen3_without_thinking", "--steps", 1, *extra)
    assert capsys.readouterr().out.count("drops the reasoning of earlier turns") == count


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("--env nope", 'no env "nope".*calculator'),
        ("--env missing.py:Env", "missing.py does not exist"),
        (f"--env {runs.TOYS}:Nope", 'no class or function "Nope".*Noise'),
        ('--env-kwargs {"lgo":1}', "takes no argument lgo"),
        ("--env gsm8k --data missing.jsonl", "missing.jsonl does not exist"),
        ("--env math", "Pass --data"),
        ("--env judge", "missing a required argument: 'url'"),
        ("--model /no/such/model", "is not a folder"),
        ("--chat-template nope", "neither a file nor a built-in"),
        ("--retokenize --single-message", "Choose one"),
        ("--max-context-tokens 6", "none of 5 train prompts.*--max-context-tokens"),
        ("--max-context-tokens 9999", "more than the model's 2048"),
        ("--group-size 1", "compares the episodes of a group"),
        ("--algo ppo --group-size 1 --max-refills 1", "--max-refills compares"),
        ("--temperature 0", "no gradient"),
        ("--critic-lr 1e-4", "--critic-lr has no effect"),
        ("--gamma 0.9", "--gamma has no effect"),
        ("--kl-in reward", "--kl-in has no effect without --kl-coef"),
        ("--algo gspo --dual-clip 3", "--dual-clip has no effect"),
        ("--mini-batch-prompts 3", "must divide"),
        ("--loss nope", "clipped, gspo, cispo"),
        ("--tensor-parallel 2", "must divide the number of ranks"),
        ("--reward-model-url http://127.0.0.1:1", "needs --reward-model"),
    ],
)
def test_bad_input_fails_before_the_engine_starts(extra, expected, tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr(Rollout, "started")
    with pytest.raises(UserError, match=expected):
        train(tiny_model(), tmp_path / "out", *extra.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("extra", ["--top-p 0.9", "--top-k 5", "--steps 0", "--lr nan", "--env-kwargs [1]"])
def test_a_wrong_flag_gets_one_line(extra, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_grpo.main(["--env", "calculator", *extra.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert extra.split()[0] in line


def test_any_flag_overrides_the_preset():
    args = train_grpo.parse("--clip-high 0.2 --algo dapo --no-overlong-filter --env calculator".split())
    assert (args.clip_high, args.overlong_filter, args.max_refills) == (0.2, False, 2)


@pytest.mark.parametrize("script", ["train_grpo", "train_sft", "rollout", "chat_template", "checkpoint"])
def test_help_imports_nothing_heavy(script):
    output = runs.finish(runs.start(["--help"], script=f"{script}.py", PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "usage:" in output and "envs" in imported and not imported & {"torch", "transformers", "vllm", "datasets"}
