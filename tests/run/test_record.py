"""One record says what a run is: a resume, a branch, a scoring and the pooling of seeds all go by it."""

import json
import shutil
import sys

import pytest
import runs
from runs import call, metrics, train
from safetensors.torch import load_file, save_file
from tiny import CHATML, ROOT

import rollout
import train_grpo
import train_sft
from verbatim.redaction import hidden
from verbatim.run import record
from verbatim.run.record import Record
from verbatim.user_error import UserError

pytestmark = pytest.mark.slow
BRIEF = ["--max-turns", 1, "--steps", 1, "--group-size", 2]


def extend(out, *flags):
    assert call(train_grpo.main, ["--out", out, *flags]) == 0
    return Record.read(out)


def score(run, out, *flags):
    call(rollout.main, ["--run", run, "--out", out, *flags])
    return metrics(out)[0]


def prompts(path, numbers):
    return runs.write_jsonl(
        path, [{"prompt": f"Question {number}", "text": f"Question {number}"} for number in numbers]
    )


def texts(episodes):
    return {episode.task["text"] for episode in episodes}


# ---- What is not given again is as the run had it ----


def test_a_resume_takes_the_runs_flags_and_deletes_nothing_that_they_kept(tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path, *BRIEF, "--keep-checkpoints", -1, "--save-every", 1, "--retokenize", "--kl-coef", 0.1)
    saved = extend(tmp_path, "--steps", 3)
    assert list(saved.checkpoints) == [1, 2, 3] and saved.changes == []
    assert "--kl-coef 0.1" in capsys.readouterr().out

    # A command that names the env is a whole one, so what it leaves out is a change.
    with pytest.raises(UserError, match="--retokenize was True, now False"):
        train(tiny_model(), tmp_path, *BRIEF, "--steps", 4, "--kl-coef", 0.1)
    train(tiny_model(), tmp_path, *BRIEF, "--steps", 4, "--kl-coef", 0.1, "--allow-changes")
    assert list(Record.read(tmp_path).checkpoints) == [1, 2, 3, 4] and not Record.read(tmp_path).flags["retokenize"]

    with pytest.raises(UserError, match="--kl-coef was 0.1, now 0.0"):  # --allow-changes was for that one start.
        extend(tmp_path, "--steps", 5, "--kl-coef=None")
    cleared = extend(tmp_path, "--steps", 5, "--keep-checkpoints=None", "--batched=false")
    assert list(cleared.checkpoints) == [4, 5] and not cleared.flags["batched"]


def test_a_later_default_never_touches_a_run_but_the_plan_chooses_again(tiny_model, tmp_path):
    train(tiny_model(), tmp_path, *BRIEF, "--max-sampled-tokens", 1)
    config = json.loads((tmp_path / "config.json").read_text())
    config["flags"] |= {"clip_low": 0.3, "activation_checkpointing": True}  # Neither was given.
    (tmp_path / "config.json").write_text(json.dumps(config))
    args = train_grpo.parse(runs.flags(tiny_model(), tmp_path, *BRIEF))
    assert (args.clip_low, args.activation_checkpointing, args.max_sampled_tokens) == (0.3, False, 1)


def test_a_budget_that_leaves_no_step_is_named(tiny_model, tmp_path, capsys):
    train(tiny_model(), tmp_path, *BRIEF, "--max-sampled-tokens", 1)
    extend(tmp_path, "--steps", 2)
    assert "--max-sampled-tokens 1 leaves no step" in capsys.readouterr().out
    assert list(extend(tmp_path, "--steps", 2, "--max-sampled-tokens=None").checkpoints) == [1, 2]


def test_the_best_on_tasks_that_were_edited_in_place_is_kept(tiny_model, tmp_path, monkeypatch):
    scores = iter([0.0, 0.5, 0.1, 0.9, 0.1])
    monkeypatch.setattr(rollout.Rollout, "evaluate", lambda *_: ([], {"eval/reward": next(scores)}))
    tasks = prompts(tmp_path / "eval.jsonl", range(3))
    options = ["--eval-data", tasks, "--eval-every", 1, "--keep-best", "--keep-checkpoints", 1]
    train(tiny_model(), tmp_path / "run", *BRIEF, *options, "--steps", 2)
    prompts(tasks, range(3, 6))
    assert list(extend(tmp_path / "run", "--steps", 4).checkpoints) == [1, 3, 4]


def test_a_branch_is_checked_like_a_new_run_and_survives_a_kill_while_it_copies(tiny_model, tmp_path, monkeypatch):
    train(tiny_model(), tmp_path / "parent", *BRIEF, "--correction", "sequence")
    branch = ["--from-checkpoint", tmp_path / "parent" / "checkpoints" / "step-000001", "--steps", 2]
    with pytest.raises(UserError, match="--correction has no effect with --loss dppo.*--correction=None"):
        extend(tmp_path / "branch", *branch, "--loss", "dppo")

    def killed(source, target):
        target.mkdir(parents=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copytree", killed)
        extend(tmp_path / "branch", *branch)
    with pytest.raises(UserError, match="a branch that never began"):
        extend(tmp_path / "branch")
    branched = extend(tmp_path / "branch", *branch)
    assert list(branched.checkpoints) == [1, 2] and branched.setting != Record.read(tmp_path / "parent").setting


# ---- A run is scored as it was trained ----


def test_a_run_is_scored_on_its_own_questions_and_template_whatever_became_of_their_files(tiny_model, tmp_path):
    data, template, run = prompts(tmp_path / "data.jsonl", range(30)), tmp_path / "mine.jinja", tmp_path / "run"
    template.write_text(CHATML)
    options = ["--data", data, "--chat-template", template, "--eval-every", 1, "--lora-rank", 2, "--lr", 0.05]
    own = train(tiny_model(), run, *BRIEF, *options, "--dtype", "bfloat16")[-1]
    held_out = texts(runs.episodes(run, 1, "eval"))
    prompts(data, range(90))
    template.write_text("Edited. " + CHATML)
    assert score(run, tmp_path / "scored")["eval/reward"] == own["eval/reward"]
    for again, before in zip(runs.episodes(tmp_path / "scored", 0, "eval"), runs.episodes(run, 1, "eval"), strict=True):
        assert again.turns[0].logprobs == before.turns[0].logprobs  # So the adapter was not rounded into the weights.

    prompts(data, [number for number in range(30) if f"Question {number}" not in held_out])
    with pytest.raises(UserError, match="--eval-data"):
        score(run, tmp_path / "gone")


def test_a_run_that_held_nothing_out_is_not_scored_on_its_own_rows(tiny_model, tmp_path):
    train(tiny_model(), tmp_path / "run", *BRIEF, "--data", prompts(tmp_path / "data.jsonl", range(30)))
    with pytest.raises(UserError, match="--eval-data"):
        score(tmp_path / "run", tmp_path / "scored")


def test_distillation_and_sft_get_their_own_kind_of_score(tiny_model, tmp_path):
    options = ["--algo", "distill", "--teacher", tiny_model("qwen3"), "--eval-every", 1]
    own = train(tiny_model(), tmp_path / "distill", *BRIEF, *options)[-1]
    assert score(tmp_path / "distill", tmp_path / "a")["eval/teacher_kl"] == pytest.approx(own["eval/teacher_kl"])

    rows = [{"prompt": f"Question {number}", "completion": "Yes."} for number in range(20)]
    sft = ["--data", runs.write_jsonl(tmp_path / "sft.jsonl", rows), "--steps", 1, "--dtype", "float32"]
    call(train_sft.main, ["--model", tiny_model(), "--out", tmp_path / "sft", *sft])
    assert score(tmp_path / "sft", tmp_path / "b")["eval/loss"] == pytest.approx(
        metrics(tmp_path / "sft")[-1]["eval/loss"]
    )
    before = Record.read(tmp_path / "sft").evaluation
    other = runs.write_jsonl(tmp_path / "other.jsonl", [row | {"prompt": f"{row['prompt']}?"} for row in rows[:2]])
    call(train_sft.main, ["--out", tmp_path / "sft", "--eval-data", other, "--allow-changes"])
    assert Record.read(tmp_path / "sft").evaluation != before  # Its replies are the same.
    with pytest.raises(UserError, match="holds the results of train_sft.py"):
        train(tiny_model(), tmp_path / "sft", "--allow-changes")
    with pytest.raises(UserError, match="holds the results of train_grpo.py"):
        call(train_sft.main, ["--out", tmp_path / "distill", *sft, "--allow-changes"])


@pytest.mark.parametrize(
    ("flags", "reader"),
    [(["--teacher-hint", "text"], "the teacher of hints"), (["--kl-coef", 0.1], "the KL's reference")],
)
def test_a_resume_is_refused_if_weights_that_it_still_reads_have_changed(flags, reader, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    train(model, tmp_path / "run", *BRIEF, *flags)
    weights = {name: weight + 1 for name, weight in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=f"other weights than the run began with, and {reader} depends"):
        extend(tmp_path / "run", "--steps", 2, "--allow-changes")


def test_a_scoring_needs_the_teacher_that_the_run_had_but_not_its_starting_model(tiny_model, tmp_path):
    model, teacher = (shutil.copytree(tiny_model(), tmp_path / name) for name in ("model", "teacher"))
    own = train(model, tmp_path / "run", *BRIEF, "--teacher", teacher, "--eval-every", 1)[-1]
    shutil.rmtree(model)
    assert score(tmp_path / "run", tmp_path / "a")["eval/teacher_kl"] == pytest.approx(own["eval/teacher_kl"])
    shutil.copy(tmp_path / "run" / "model" / "model.safetensors", teacher)
    with pytest.raises(UserError, match="teacher holds other weights"):
        score(tmp_path / "run", tmp_path / "b")


READS_FILES = """
import json, pathlib
from toy_envs import Noise

class Own(Noise):
    @classmethod
    def tasks(cls, split):
        return list(map(json.loads, pathlib.Path(__file__).with_name(f"{split}.jsonl").read_text().splitlines()))
"""


def test_an_envs_own_tasks_are_in_the_record(tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(READS_FILES)
    trained, held_out = prompts(tmp_path / "train.jsonl", range(12)), prompts(tmp_path / "eval.jsonl", range(10, 14))
    options = [*BRIEF, "--env", f"{tmp_path}/own.py:Own", "--eval-every", 1]
    train(tiny_model(), tmp_path / "run", *options)
    assert texts(runs.episodes(tmp_path / "run", 1, "eval")) == {"Question 12", "Question 13"}
    assert score(tmp_path / "run", tmp_path / "a", "--eval-data", trained)["eval/on_trained_rows"] == 1
    prompts(held_out, range(20, 24))
    with pytest.raises(UserError, match="no longer gives the tasks.*--eval-data"):
        score(tmp_path / "run", tmp_path / "b")
    train(tiny_model(), tmp_path / "other", *options)
    assert Record.read(tmp_path / "other").setting != Record.read(tmp_path / "run").setting


def test_a_scoring_of_an_earlier_release_is_read(tmp_path):
    flags = {"model": "any", "eval_data": None, "max_context_tokens": None}
    config = {"format_version": 1, "script": "rollout", "started": "2026-01-01T00:00:00", "id": "a", "flags": flags}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Record.read(tmp_path).trainer == "rollout"


# ---- Only runs of one experiment are pooled ----


def test_only_seeds_share_a_setting(tiny_model, tmp_path, monkeypatch):
    data = prompts(tmp_path / "data.jsonl", range(12))

    def setting(name, *flags):
        train(tiny_model(), tmp_path / name, *BRIEF, "--data", data, *flags)
        return Record.read(tmp_path / name).setting

    first = setting("first")
    assert setting("seed", "--seed", 1, "--save-every", 7, "--clip-low", 0.2) == first
    others = [setting("rate", "--lr", 0.1)]
    with monkeypatch.context() as patch:
        hashes = record.code_hashes
        patch.setattr(record, "code_hashes", lambda *files: hashes(*files) | {"losses.py": "edited"})
        others.append(setting("fork"))
    prompts(data, range(1, 13))
    others.append(setting("data"))
    assert len({first, *others}) == 4
    assert setting("named", "--setting", "mine") == "mine"
    assert list(extend(tmp_path / "fork", "--steps", 2).changes[-1]["new"]) == ["losses.py"]


def test_a_loop_is_recorded_by_its_name_and_its_hash_and_not_by_its_text(tiny_model, tmp_path, monkeypatch):
    script = tmp_path / "my_loop.py"
    script.write_text("import method.core\nKEY = 'hunter2'\n")
    (tmp_path / "method").mkdir()
    (tmp_path / "method" / "core.py").write_text("from method.part import loss")
    (tmp_path / "method" / "part.py").write_text("")
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
        train(tiny_model(), tmp_path / "run", *BRIEF)
    saved = Record.read(tmp_path / "run")
    assert saved.script == "my_loop" and "hunter2" not in (tmp_path / "run" / "config.json").read_text()
    assert {"script:my_loop.py", "script:method/part.py", "env:toy_envs.py", "losses.py"} <= saved.code.keys()
    with pytest.raises(UserError, match="the script was my_loop, now train_grpo.*--allow-changes"):
        extend(tmp_path / "run", "--steps", 2)


# ---- Secrets ----


def test_what_counts_as_a_secret():
    secrets = dict.fromkeys(["api_key", "hf_token", "password", "OPENAI_API_KEY", "clientSecret", "api_key_2"], "abc")
    others = {"answer_key": "solution", "max_tokens": "many", "think_token": "<think>", "key": "column"}
    assert hidden({"nested": secrets | others}) == {"nested": dict.fromkeys(secrets, "[secret]") | others}
    assert hidden({"api_keys": {"search": "abc"}}) == {"api_keys": {"search": "[secret]"}}
    urls = ["redis://me:p4ss/w0rd@127.0.0.1/0", "http://127.0.0.1:80/@me"]
    assert hidden(urls) == ["redis://me:[secret]@127.0.0.1/0", urls[1]]


LEAKY_ENV = """
from toy_envs import Noise

class Leaky(Noise):
    def __init__(self, api_key, url):
        super().__init__()
        assert api_key.startswith("sk-real") and "p4ssw0rd" in url
        self.key, self.url = api_key, url

    def step(self, reply):
        step = super().step(reply)
        if step.metrics["odd"] and step.reward < 0.5:
            raise OSError(f"{self.url} refused {self.key}")
        step.info = {"key": self.key}
        return step
"""


def test_a_secret_reaches_the_env_and_nothing_that_is_shared(tiny_model, tmp_path, monkeypatch, capsys):
    import report

    def given(key):
        return ["--env-kwargs", json.dumps({"api_key": key, "url": "http://me:p4ssw0rd@127.0.0.1:9/x"})]

    (tmp_path / "leaky.py").write_text(LEAKY_ENV)
    run = tmp_path / "run"
    flags = [*BRIEF, "--group-size", 8, "--env", f"{tmp_path}/leaky.py:Leaky", *given("sk-real-first")]
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", [str(ROOT / "train_grpo.py"), *map(str, flags)])
    assert train(tiny_model(), run, *flags, "--wandb-project", "test")[0]["episode/failed"]
    for script, words in ((train_grpo, ["--out", run, "--steps", 2]), (rollout, ["--run", run])):
        with pytest.raises(UserError, match="--env-kwargs had a secret"):
            call(script.main, words)
    assert extend(run, "--steps", 2, "--wandb-project=None", *given("sk-real-second")).changes == []
    report.main([str(run)])
    shared = [file.read_bytes() for file in run.rglob("*") if file.is_file()] + [str(capsys.readouterr()).encode()]
    assert any(b"refused [secret]" in text for text in shared)
    assert not any(b"sk-real" in text or b"p4ssw0rd" in text for text in shared)


def test_a_secret_that_an_earlier_release_stored_is_hidden_as_it_is_read(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "releases" / "0fa586f" / "run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["flags"]["env_kwargs"] = {"hf_token": "hf_stored_long_ago"}
    (run / "config.json").write_text(json.dumps(config))
    assert Record.read(run).flags["env_kwargs"] == {"hf_token": "[secret]"}
