"""Each fork of docs/forking.md is applied from the page's own text, and forks of other kinds get what they need."""

import ast
import json
import re
import shutil
import statistics
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
import runs
import torch
from gradients import make_batch
from parts import model_config
from scripted import Observes, play
from tiny import ROOT, make_tokenizer
from transformers import AutoModelForCausalLM

import advantages
import envs
import losses
import train_grpo
import update
from envs import Step
from episode import Episode, Turn
from update import Objective, Optimizer, update_policy
from verbatim.training.policy import Policy
from verbatim.user_error import UserError
from verbatim.workers.calls import checked_step

PAGE = (ROOT / "docs" / "forking.md").read_text()
CODE = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


def fork_here(module, patch):
    """Run the page's code as the end of the module, until the test is over."""
    for name, value in list(vars(module).items()):
        if name.isupper() and isinstance(value, dict | set | list):
            patch.setattr(module, name, value.copy())
    names = dict(vars(module))
    exec(CODE[f"{module.__name__}.py"], names)
    if module is update:
        patch.setattr(update, "make_optimizer", names["make_optimizer"])


@pytest.fixture
def clone(tmp_path):
    """A copy of the source, to edit."""
    folder = tmp_path / "clone"
    for name in ("verbatim", "envs", "chat_templates"):
        shutil.copytree(ROOT / name, folder / name)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    return folder


def plain_gradient(folder, episodes, token_loss):
    """`token_loss(episode, turn, logprobs, entropy)` is averaged over all tokens of plain passes."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    terms = []
    for episode in episodes:
        for turn in episode.turns:
            logits = model(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0, len(turn.prompt_ids) - 1 : -1]
            policy = torch.distributions.Categorical(logits=logits)
            terms.append(token_loss(episode, turn, policy.log_prob(torch.tensor(turn.sampled_ids)), policy.entropy()))
    torch.cat(terms).mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def standardised(value, values):
    return (value - statistics.fmean(values)) / (statistics.stdev(values) + 1e-6) if len(values) > 1 else 0.0


def grpo_of(episode, episodes):
    return standardised(episode.reward, [other.reward for other in episodes if other.group == episode.group])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


# ---- Estimators ----


def test_gigpo_has_the_gradient_of_the_papers_formula(tiny_model, tmp_path, monkeypatch, gradients):
    fork_here(advantages, monkeypatch)
    runs.train(tiny_model(), tmp_path, "--advantage", "gigpo", "--gamma", 0.9, "--steps", 1, env="Walks")
    episodes = runs.episodes(tmp_path, 1)
    to_go = {}
    for episode in episodes:
        for number, turn in enumerate(episode.turns):
            to_go[id(turn)] = sum(0.9**later * one.reward for later, one in enumerate(episode.turns[number:]))

    def loss(episode, turn, logprobs, entropy):
        group = [one for other in episodes if other.group == episode.group for one in other.turns]
        alike = [to_go[id(one)] for one in group if one.info == turn.info]
        return -(grpo_of(episode, episodes) + standardised(to_go[id(turn)], alike)) * logprobs

    assert len({str(turn.info) for episode in episodes for turn in episode.turns}) > 2
    assert_close(gradients[0], plain_gradient(tiny_model(), episodes, loss))


@pytest.mark.parametrize(("groups", "expected"), [([0, 0], [-0.01, 0.01]), ([0, 1], [-0.01, 0.01])])
def test_a_small_penalty_stays_small_under_an_estimator_that_divides(groups, expected, monkeypatch):
    monkeypatch.setitem(advantages.ESTIMATORS, "mine", lambda r: advantages.grpo(r))
    index = torch.arange(2)
    tied = advantages.Rollouts(torch.ones(2).double(), index, index, torch.tensor(groups))
    assert advantages.with_penalties("mine", tied, torch.tensor([-0.03, -0.01])).tolist() == pytest.approx(expected)


def test_an_estimator_that_gives_a_value_for_each_episode_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(advantages.ESTIMATORS, "mine", lambda r: torch.ones(len(r.episodes)))
    with pytest.raises(UserError, match=r"mine gave shape \[8\].*r.episode"):
        runs.train(tiny_model(), tmp_path, "--advantage", "mine")


@pytest.mark.slow
def test_a_forked_estimator_cannot_add_a_critic_to_a_run(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(advantages.ESTIMATORS, "mine", advantages.gae)
    monkeypatch.setattr(advantages, "NEED_CRITIC", {"gae", "mine"})
    runs.train(tiny_model(), tmp_path, "--advantage", "mine", "--steps", 1)
    with pytest.raises(UserError, match="add or remove the critic"):
        runs.train(tiny_model(), tmp_path, "--allow-changes")
    assert "critic/loss" in runs.train(tiny_model(), tmp_path, "--advantage", "gae", "--allow-changes")[-1]


# ---- Losses ----


def test_the_high_entropy_loss_trains_only_tokens_above_its_threshold(tiny_model, tmp_path, monkeypatch, gradients):
    fork_here(losses, monkeypatch)
    masks = []

    def loss(episode, turn, logprobs, entropy):
        masks.extend((entropy > 0.672).tolist())
        return -grpo_of(episode, episodes) * logprobs * (entropy > 0.672)

    sure = AutoModelForCausalLM.from_pretrained(tiny_model())
    sure.model.norm.weight.data *= 8  # It is then unsure of only some tokens.
    sure.save_pretrained(shutil.copytree(tiny_model(), tmp_path / "sure"))
    runs.train(tmp_path / "sure", tmp_path / "run", "--loss", "high_entropy", "--steps", 1)
    episodes = runs.episodes(tmp_path / "run", 1)
    torch.testing.assert_close(gradients[0], plain_gradient(tmp_path / "sure", episodes, loss), atol=1e-4, rtol=1e-3)
    assert 0.1 < statistics.fmean(masks) < 0.9


@pytest.mark.parametrize("has_opted_in", [False, True], ids=["new", "edited in place"])
def test_a_loss_that_does_not_vanish_gets_tied_episodes(has_opted_in, tiny_model, tmp_path, monkeypatch, gradients):
    def mine(t, clip):
        return losses.clipped(t, clip) - t.entropy + (t.logprobs - t.sampler_logprobs - 1).square()

    monkeypatch.setitem(losses.LOSSES, "mine", mine)
    monkeypatch.setattr(losses, "ZERO_WITHOUT_ADVANTAGE", [mine] * has_opted_in)
    runs.train(tiny_model(), tmp_path, "--loss", "mine", "--steps", 1, "--prompts-per-step", 5, env="HalfTied")
    episodes = runs.episodes(tmp_path, 1)

    def loss(episode, turn, logprobs, entropy):
        return -grpo_of(episode, episodes) * logprobs - entropy - 2 * logprobs

    assert_close(gradients[0], plain_gradient(tiny_model(), episodes, loss))


def test_a_new_loss_gets_the_episodes_ratio_without_asking(tiny_model, ranks, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "mine", lambda t, clip: losses.gspo(t, clip))
    batch = make_batch(AutoModelForCausalLM.from_pretrained(tiny_model()))
    weights = []
    for name in ("mine", "gspo"):
        policy = Policy(model_config(tiny_model(), torch.float32), ranks)
        update_policy(policy, batch, [batch.everything] * 2, torch.ones(batch.size), Objective(name), Optimizer(1e-2))
        weights.append(dict(policy.full_weights()))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_loss_that_averages_by_itself_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "mine", lambda t, clip: losses.clipped(t, clip).mean())
    with pytest.raises(UserError, match="a loss for each token"):
        runs.train(tiny_model(), tmp_path, "--loss", "mine")


# ---- Optimizers. tests/training/test_optimizer.py has other kinds. ----


def test_muon_takes_the_steps_of_plain_muon(tiny_model, tmp_path, monkeypatch, gradients):
    fork_here(update, monkeypatch)
    options = ["--lr-warmup-steps", 2, "--weight-decay", 0.5, "--max-grad-norm", 0, "--offload"]
    runs.train(tiny_model(), tmp_path, *options)
    weights = dict(AutoModelForCausalLM.from_pretrained(tiny_model()).named_parameters())
    matrices = [weight for name, weight in weights.items() if "proj" in name]
    muon = torch.optim.Muon(matrices, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([weight for name, weight in weights.items() if "proj" not in name], weight_decay=0.5)
    for rate, gradient in zip((5e-4, 1e-3), gradients, strict=True):
        for name, weight in weights.items():
            weight.grad = gradient[name]
        for optimizer, scale in ((muon, 2), (adamw, 1)):
            optimizer.param_groups[0]["lr"] = rate * scale
            optimizer.step()
    torch.testing.assert_close(runs.weights(tmp_path / "model"), weights, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_muon_resumes_to_the_same_bits(rank_count, clone, tiny_model, tmp_path):
    source = (clone / "update.py").read_text()
    (old,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "make_optimizer"]
    (clone / "update.py").write_text(source.replace(ast.get_source_segment(source, old), CODE["update.py"]))

    def train(out):
        flags = runs.flags(tiny_model(), out, "--steps", 3, "--save-every", 1, "--keep-checkpoints", -1)
        runs.run(flags, rank_count, script=clone / "train_grpo.py")

    train(tmp_path / "whole")
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for later in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(resumed / later)
    train(resumed)
    runs.assert_same_weights(resumed / "model", tmp_path / "whole" / "model")
    assert "Muon and AdamW" in (resumed / "checkpoints" / "step-000003" / "manifest.json").read_text()


# ---- A flag ----


@pytest.mark.slow
def test_the_new_flag_bounds_advantages_and_an_older_run_resumes(tiny_model, tmp_path, monkeypatch, gradients):
    source = (ROOT / "train_grpo.py").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
        assert source.count(old) == 1
        source = source if new in source else source.replace(old, new)
    forked = {"__name__": "train_grpo"}
    exec(source, forked)
    assert runs.call(forked["main"], runs.flags(tiny_model(), tmp_path / "new", "--advantage-bound", 0.5)) == 0
    episodes = runs.episodes(tmp_path / "new", 1)

    def loss(episode, turn, logprobs, entropy):
        return -min(0.5, max(-0.5, grpo_of(episode, episodes))) * logprobs

    assert_close(gradients[0], plain_gradient(tiny_model(), episodes, loss))
    runs.train(tiny_model(), tmp_path / "old", "--steps", 1)
    with pytest.raises(UserError, match="--advantage-bound was 0.0, now 0.5"):
        runs.call(forked["main"], runs.flags(tiny_model(), tmp_path / "old", "--advantage-bound", 0.5))
    assert runs.call(forked["main"], runs.flags(tiny_model(), tmp_path / "old")) == 0


# ---- A loop of one's own ----


def own_loop(flags, between=lambda episodes: episodes):
    with train_grpo.Run(train_grpo.parse(argv=flags)) as run:
        for _ in run.steps:
            metrics = run.learn(between(run.sample()))
            run.sync()
            run.finish(metrics)
    return run


def test_the_pages_loop_trains_on_what_it_keeps_and_scores(tiny_model, tmp_path, monkeypatch, gradients):
    flags = runs.flags(tiny_model(), tmp_path, "--steps", 1, "--max-turns", 2, "--group-size", 8)
    monkeypatch.setattr(sys, "argv", ["my_loop.py", *flags])
    exec(CODE["my_loop.py"], {})
    kept = [episode for episode in runs.episodes(tmp_path, 1) if episode.stop_reason == "done"]
    assert 2 < runs.metrics(tmp_path)[0]["mine/kept"] == len(kept) < 16
    assert all(round(episode.reward, 9) == round(episode.reward, 3) >= 0 for episode in kept)  # the env's own
    for episode in kept:
        episode.reward -= 0.01 * len(episode.turns)
    expected = plain_gradient(tiny_model(), kept, lambda episode, turn, logprobs, _: -grpo_of(episode, kept) * logprobs)
    assert_close(gradients[0], expected)


def test_the_pages_other_loop_samples_more_for_ties(tiny_model, tmp_path, monkeypatch):
    flags = runs.flags(tiny_model(), tmp_path, "--steps", 1, "--prompts-per-step", 5, "--extra", 3, env="HalfTied")
    monkeypatch.setattr(sys, "argv", ["more_for_ties.py", *flags])
    exec(CODE["more_for_ties.py"], {})
    (row,) = runs.metrics(tmp_path)
    assert 0 < row["mine/tied_tasks"] < 5
    assert row["episode/count"] == row["episode/trained"] == 20 + 3 * row["mine/tied_tasks"]


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_loop_ends_on_the_scripts_weights_twice_and_off_the_main_thread(engine, tiny_model, tmp_path):
    pytest.importorskip(engine)
    code = f"""
import signal, sys
from concurrent.futures import ThreadPoolExecutor
from test_forks import own_loop, runs, train_grpo

def flags(name, steps):
    return runs.flags({str(tiny_model())!r}, {str(tmp_path)!r} + name, "--engine", {engine!r}, "--steps", steps)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
signal.signal(signal.SIGTERM, mine := lambda *_: None)
train_grpo.main(flags("/script", 2))
kept = own_loop(flags("/loop", 1))  # The folder is free again, though this run is still referred to.
assert signal.getsignal(signal.SIGTERM) is mine and signal.getsignal(signal.SIGINT) is signal.default_int_handler
ThreadPoolExecutor(1).submit(own_loop, flags("/loop", 2)).result()
"""
    if engine == "vllm":  # It ends the process groups, which other tests share.
        variables = runs.environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}:{ROOT / 'tests' / 'helpers'}")
        subprocess.run([sys.executable, "-c", code], env=variables, check=True, timeout=600)
    else:
        runs.call(lambda _: exec(code, {}), [])
    runs.assert_same_weights(tmp_path / "loop" / "model", tmp_path / "script" / "model")


@pytest.mark.parametrize(
    ("calls", "came", "due"),
    [
        ("sync", "run.sync", "run.learn"),
        ("sample learn sample", "run.sample", "run.sync"),
        ("sample learn finish", "run.finish", "run.sync"),
        ("sample learn sync", "for step", "run.finish"),
        ("sample learn sync finish sample", "run.sample", "for step"),
    ],
)
@pytest.mark.slow
def test_calls_in_a_wrong_order_are_refused(calls, came, due, tiny_model, tmp_path):
    run = train_grpo.Run(train_grpo.parse(argv=runs.flags(tiny_model(), tmp_path)))
    with pytest.raises(UserError, match="`with Run.*` is due"):
        run.sample()
    with pytest.raises(UserError, match=f"`{came}.*` came where `{due}"), run:
        for _ in run.steps:
            for call in calls.split():
                getattr(run, call)(*{"learn": [[]], "finish": [{}]}.get(call, []))


def test_a_refused_run_frees_its_folder_and_a_break_logs_and_exports(tiny_model, tmp_path):
    flags = runs.flags(tiny_model(), tmp_path)
    with train_grpo.Run(train_grpo.parse(argv=flags)) as run:
        for _ in run.steps:
            run.learn(run.sample())
            break
    assert [row["step"] for row in runs.metrics(tmp_path)] == [1] and (tmp_path / "model").is_dir()
    with pytest.raises(UserError, match="other flags") as kept_traceback:
        own_loop([*flags, "--lr", "1"])
    assert own_loop(flags) and kept_traceback


def test_a_reward_that_is_no_number_is_refused(tiny_model, tmp_path):
    def spoil(episodes):
        episodes[0].reward = float("nan")
        return episodes

    with pytest.raises(UserError, match="has the reward nan"):
        own_loop(runs.flags(tiny_model(), tmp_path), spoil)


@pytest.mark.slow
def test_notes_reach_an_estimator_through_workers_partial_rollouts_and_ranks(tiny_model, tmp_path):
    """The second step shows that ranks which filter differently are stopped."""
    (tmp_path / "loop.py").write_text(
        "import os, advantages, train_grpo\n"
        "def mine(r):\n"
        "    assert all(type(turn.info['state']) is tuple for turn in r.turns)\n"
        "    assert [turn for episode in r.episodes for turn in episode.turns] == r.turns\n"
        "    return advantages.grpo(r)\n"
        "advantages.ESTIMATORS['mine'] = mine\n"
        "with train_grpo.Run(train_grpo.parse()) as run:\n"
        "    for step in run.steps:\n"
        "        metrics = run.learn(run.sample()[(step - 1) * int(os.environ['RANK']) :])\n"
        "        run.sync()\n"
        "        run.finish(metrics)\n"
    )
    options = ["--advantage", "mine", "--env-processes", 1, "--max-staleness", 1]
    flags = runs.flags(tiny_model(), tmp_path / "run", *options, env="Walks")
    output = runs.run(flags, 2, script=tmp_path / "loop.py", PYTHONPATH=str(ROOT), status=None)
    assert "different episodes or rewards" in output and "step 1 is saved" in output
    assert {tuple(episode.turns[0].info["state"]) for episode in runs.episodes(tmp_path / "run", 1)} == {(0, 0)}


# ---- Envs and records ----


def test_the_window_shows_only_the_task_and_the_last_exchange(tmp_path):
    (tmp_path / "window.py").write_text(CODE["window.py"])
    episode = play(envs.load(f"{tmp_path}/window.py:Window")(), ["1", "99", "2", "42"], row={"a": 6, "b": 7})
    seen = [
        {"role": "user", "content": "What is 6 * 7? End your reply with the number."},
        {"role": "assistant", "content": "2"},
        {"role": "user", "content": "2 is too low. Try again."},
    ]
    tokenizer = make_tokenizer()
    render = tokenizer.apply_chat_template(seen, tokenize=False, add_generation_prompt=True)
    assert episode.turns[-1].prompt_ids == tokenizer.encode(render, add_special_tokens=False)
    assert episode.reward == 1 / 4 and episode.turns[-1].rewritten


def test_a_turn_keeps_the_notes_as_they_were_at_its_step():
    class Counts(Observes):
        notes = {"seen": []}

        def step(self, reply):
            self.notes["seen"].append(reply.text)
            return Step(observation="On.", info=self.notes | {"odd": float("nan")})

    episode = play(Counts(), ["a", "b"], max_turns=2)
    assert [turn.info["seen"] for turn in episode.turns] == [["a"], ["a", "b"]]
    assert json.loads(episode.to_json())["turns"][0]["info"] == {"seen": ["a"], "odd": "nan"}


@pytest.mark.parametrize(("info", "cause"), [([1], "must be a dict"), ({"lock": threading.Lock()}, "survive pickling")])
def test_notes_that_cannot_travel_are_refused(info, cause):
    with pytest.raises(UserError, match=cause):
        checked_step(Step(info=info))


def test_new_fields_of_step_and_turn_are_kept():
    @dataclass
    class ForkedStep(Step):
        hint: str = ""

    @dataclass
    class ForkedTurn(Turn):
        hints: list = field(default_factory=list)

    assert checked_step(ForkedStep(1, hint="left")).hint == "left"
    line = Episode(0, turns=[ForkedTurn.of([1], [2], [0.0], hints=["left"])]).to_json()
    read = Episode.from_json(line)
    assert read.turns[0].hints == ["left"] and json.loads(read.to_json()) == json.loads(line)
