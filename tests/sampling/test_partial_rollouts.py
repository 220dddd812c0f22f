"""--max-staleness and --max-running-episodes. Order is shown with events and token counts, never with clocks."""

import asyncio
import json
import signal
import threading
from collections import Counter
from contextlib import closing

import pytest
import runs
import torch
from parts import model_config
from runs import episodes, metrics
from scripted import Observes, StandIn, play_all, sample_of
from tiny import make_tokenizer, plain_logprobs
from transformers import AutoModelForCausalLM

import train_grpo
from envs import Step
from episode import Episode, Request, Turn
from update import Objective, Optimizer, update_policy
from verbatim.check import Stamp
from verbatim.data.tasks import batch_positions
from verbatim.sampling.conversation import Group
from verbatim.sampling.sampler import Sampler
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.training.policy import Policy
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError


def flags(model, out, *extra, env="Uneven"):
    arguments = runs.flags(model, out, "--group-size", 2, "--max-turn-tokens", 40, *extra, env=env)
    arguments.remove("--batched")
    return arguments


def train(model, out, *extra, env="Uneven"):
    assert runs.call(train_grpo.main, flags(model, out, *extra, env=env)) == 0
    return metrics(out)


def versions_of(turn):
    return turn.token_versions or [turn.weight_version] * len(turn.sampled_ids)


def assert_every_drawn_task_is_trained_once(out, steps, size=2):
    trained = Counter(episode.task["number"] for step in range(1, steps + 1) for episode in episodes(out, step))
    drawn = Counter(number for step in range(1, steps + 1) for number in batch_positions(12, 0, step, size))
    assert trained == drawn + drawn  # A group has two episodes.


def assert_each_token_is_that_of_its_own_version(out, model, steps, bound):
    """Each step's weights are exported from its checkpoint, for plain forward passes."""
    import checkpoint

    models = [AutoModelForCausalLM.from_pretrained(model)]
    for step in range(1, steps):
        runs.call(checkpoint.main, [out / "checkpoints" / f"step-{step:06d}", out.with_name(f"version{step}")])
        models.append(AutoModelForCausalLM.from_pretrained(out.with_name(f"version{step}")))
    joined = 0
    for step in range(1, steps + 1):
        turns = [turn for episode in episodes(out, step) for turn in episode.turns]
        ages = [step - 1 - version for turn in turns for version in versions_of(turn)]
        (row,) = (row for row in metrics(out) if row["step"] == step)
        assert min(ages) >= 0 and max(ages) <= bound
        assert (row["staleness/mean"], row["staleness/max"]) == pytest.approx((sum(ages) / len(ages), max(ages)))
        for turn in turns:
            by_version = {version: plain_logprobs(models[version], turn) for version in set(versions_of(turn))}
            expected = [by_version[version][index].item() for index, version in enumerate(versions_of(turn))]
            assert turn.logprobs == pytest.approx(expected, abs=1e-3) and len(expected) <= 40
            joined += len(by_version) > 1
    assert joined


KEEP_ALL = ["--steps", 5, "--save-every", 1, "--keep-checkpoints", 9, "--lr", 3e-3]


@pytest.mark.parametrize("bound", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_long_replies_carry_over_and_are_trained_as_often_as_short_ones(bound, tiny_model, tmp_path):
    out = tmp_path / "run"
    rows = train(tiny_model(), out, *KEEP_ALL, "--max-staleness", bound, "--eval-every", 2, "--eval-tasks", 2)
    assert_every_drawn_task_is_trained_once(out, 5)
    assert_each_token_is_that_of_its_own_version(out, tiny_model(), 5, bound)
    assert (
        max(row.get("policy/logprob_gap", 0) for row in rows)
        < 1e-4
        < max(row.get("staleness/drift", 0) for row in rows)
    )
    for step in (2, 4):  # Paused episodes do not join an evaluation, which has one version.
        evaluated = episodes(out, step, "eval")
        assert len(evaluated) == 2
        assert {version for episode in evaluated for turn in episode.turns for version in versions_of(turn)} == {step}


@pytest.mark.parametrize(
    ("rank_count", "extra"),
    [
        pytest.param(2, [], marks=pytest.mark.slow),
        pytest.param(1, ["--engine", "vllm", "--stop", "never"], marks=pytest.mark.slow),
        pytest.param(2, ["--engine", "vllm"], marks=pytest.mark.long),
        pytest.param(2, ["--engine", "vllm", "--tensor-parallel", 2], marks=pytest.mark.long),
    ],
    ids=["two_ranks", "vllm", "two_vllms", "tensor_parallel"],
)
def test_it_holds_on_several_ranks_and_on_vllm(rank_count, extra, tiny_model, tmp_path):
    if "vllm" in extra:
        pytest.importorskip("vllm")
    out = tmp_path / "run"
    options = [*KEEP_ALL, "--max-staleness", 2, "--prompts-per-step", 4, *extra]
    runs.run(flags(tiny_model(), out, *options), rank_count)
    assert_every_drawn_task_is_trained_once(out, 5, size=4)
    assert_each_token_is_that_of_its_own_version(out, tiny_model(), 5, bound=2)


def test_a_slow_env_goes_on_during_updates_and_is_waited_for_at_the_bound(tiny_model, tmp_path):
    """The first task's env answers only once step 2 has been logged."""
    first_task = batch_positions(12, 0, 1, 2)[0]
    waits = json.dumps({"slow": first_task, "metrics": str(tmp_path / "metrics.jsonl")})
    train(tiny_model(), tmp_path, "--steps", 4, "--max-staleness", 2, "--env-kwargs", waits, env="WaitsForStep2")
    numbers = [{episode.task["number"] for episode in episodes(tmp_path, step)} for step in range(1, 5)]
    assert [first_task in trained for trained in numbers] == [False, False, True, False]
    assert metrics(tmp_path)[2]["staleness/max"] == 2
    assert_every_drawn_task_is_trained_once(tmp_path, 4)


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["signal", "finished"])
def test_groups_in_flight_are_played_after_a_resume(stop, tiny_model, tmp_path, monkeypatch):
    options = ["--max-staleness", 2, "--steps", 5]
    if stop == "finished":
        train(tiny_model(), tmp_path, *options, "--steps", 2)
    else:
        learn = train_grpo.learn

        def signalling(args, step, *rest):
            if step == 2:
                signal.raise_signal(signal.SIGUSR1)
            return learn(args, step, *rest)

        monkeypatch.setattr(train_grpo, "learn", signalling)
        assert runs.call(train_grpo.main, flags(tiny_model(), tmp_path, *options)) == 128 + signal.SIGUSR1
    manifest = json.loads((tmp_path / "checkpoints" / "step-000002" / "manifest.json").read_text())
    assert len(manifest["partial_rollouts"]["in_flight"]) == (2 if stop == "signal" else 0)
    train(tiny_model(), tmp_path, *options)
    assert_every_drawn_task_is_trained_once(tmp_path, 5)


def test_quick_failures_of_a_few_tasks_do_not_stop_the_run(tiny_model, tmp_path):
    failing = json.dumps({"on": list(batch_positions(12, 0, 1, 2))})
    options = ["--steps", 3, "--max-staleness", 1, "--max-step-attempts", 1, "--env-kwargs", failing]
    rows = train(tiny_model(), tmp_path, *options, env="FailsAtOnce")
    assert sum(row["episode/failed"] for row in rows) == 4
    assert_every_drawn_task_is_trained_once(tmp_path, 3)


def test_a_broken_env_stops_the_run_at_its_first_step(tiny_model, tmp_path):
    with pytest.raises(UserError, match="4 of 4 episodes failed"):
        train(tiny_model(), tmp_path, "--max-staleness", 2, env="Raises")
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_skipped_episodes_count_among_those_that_have_not_failed(ranks):
    played = [Episode(0, stop_reason=reason) for reason in ["error"] * 2 + ["context"] * 3]

    async def play_group(group, sampler):
        return played

    with closing(Sampler(StandIn(), play_group, 1, False)) as sampler:
        assert len(sampler.play([Group(None, (), 5)])) == 5


@pytest.mark.slow
def test_no_episode_of_training_is_alive_during_an_evaluation(tiny_model, tmp_path):
    log = tmp_path / "alive"
    options = ["--steps", 3, "--max-staleness", 2, "--max-running-episodes", 3, "--eval-every", 1, "--eval-tasks", 4]
    train(tiny_model(), tmp_path / "run", *options, "--env-kwargs", json.dumps({"alive": str(log)}), env="LogsLife")
    alive = Counter()
    for line in log.read_text().splitlines():
        split, change = line.split()
        alive[split] += int(change)
        assert alive.total() <= 3 and not (alive["train"] and alive["eval"])
    assert set(alive) == {"train", "eval"}
    assert_every_drawn_task_is_trained_once(tmp_path / "run", 3)


def test_refills_replace_tied_groups_among_partial_rollouts(tiny_model, tmp_path):
    rows = train(tiny_model(), tmp_path, "--max-staleness", 1, "--max-refills", 2, "--max-turn-tokens", 2, env="Tied")
    assert [(row["episode/count"], row["episode/trained"]) for row in rows] == [(12, 4)] * 2
    assert [episode.group for episode in episodes(tmp_path, 2)] == sorted([*range(6)] * 2)


@pytest.mark.slow
def test_an_error_on_one_rank_stops_the_other_and_saves(tiny_model, tmp_path):
    arguments = flags(tiny_model(), tmp_path, "--max-staleness", 2, "--steps", 9, env="BreaksRollout")
    output = runs.run(arguments, 2, TOY_METRICS=str(tmp_path / "metrics.jsonl"), status=None)
    assert "rank 1 failed with ZeroDivisionError" in output and len(list(tmp_path.glob("checkpoints/step-*"))) == 1


class Spells(StandIn):
    """It samples `text` a character a step, going by how much of it the prompt already holds."""

    def __init__(self, folder, text, stop_strings):
        super().__init__(folder, stop_strings)
        self.tokenizer = make_tokenizer()
        self.ids = self.tokenizer.convert_tokens_to_ids(list(text))
        self.sampled, self.seeds = [], []

    def _advance(self, requests):
        self.seeds += [request.seed for request in requests.values()]
        ((id, request),) = self.running.items()
        self.sampled.append(self.ids[len(request.prompt_ids) - 1 + len(self.sampled)])
        stopped = any(stop in self.tokenizer.decode(self.sampled) for stop in self.config.stop_strings)
        if stopped or len(self.sampled) == request.max_tokens:
            return {id: sample_of(request, self.sampled, "stop" if stopped else "length")}
        return {}

    def _unfinished_samples(self):
        return {id: sample_of(request, self.sampled, "paused") for id, request in self.running.items()}

    def _reset(self):
        super()._reset()
        self.sampled = []


@pytest.mark.parametrize(
    ("stop_strings", "text", "finish_reason"),
    [([], "abcdefg", "length"), (["bc"], "abc", "stop"), (["bcde", "g"], "abcde", "stop"), (["f"], "abcdef", "stop")],
)
def test_a_reply_that_is_continued_twice_keeps_its_limit_and_its_stop_strings(
    stop_strings, text, finish_reason, tiny_model
):
    engine = Spells(tiny_model(), "abcdefghijk", stop_strings)

    async def play_group(group, sampler):
        """The first group samples the reply. Each other one ends a rollout once two more tokens are there."""
        if group.key == (0,):
            return [Episode(0, turns=[await sampler.sample(Request([9], max_tokens=7, seed=0), group.key)])]
        await two_more.wait()
        two_more.clear()
        return [Episode(0)]

    two_more, advance = asyncio.Event(), engine._advance
    engine._advance = lambda requests: [advance(requests), len(engine.sampled) == 2 and two_more.set()][0]
    with closing(Sampler(engine, play_group, 1, False)) as sampler:
        sampler.start([Group(None, (0,), 1)])
        for number in (1, 2):
            sampler.start([Group(None, (number,), 1)])
            assert not sampler.take(1, max_staleness=9)[0].turns
            engine.version += 1
        (turn,) = sampler.take(1)[0].turns
    assert (engine.tokenizer.decode(turn.sampled_ids), turn.finish_reason) == (text, finish_reason)
    assert turn.token_versions == [0, 0, 1, 1, 2, 2, 2][: len(text)] and turn.weight_version == 0
    assert turn.prompt_ids == [9] and turn.stamp == str(Stamp.of([9], turn.sampled_ids, 1.0))
    assert len(set(engine.seeds)) == 3 and not engine.running


def test_a_part_that_ran_in_the_wrong_context_stops_the_run(tiny_model, tmp_path, monkeypatch):
    make_row = TransformersEngine._make_row

    def forgets_what_was_sampled(engine, id):
        row = make_row(engine, id)
        if row.request.max_tokens not in (1, 2, 40):
            row.request = Request(row.request.prompt_ids[:-1], row.request.max_tokens, row.request.seed)
        return row

    monkeypatch.setattr(TransformersEngine, "_make_row", forgets_what_was_sampled)
    with pytest.raises(UserError, match="wrong context"):
        train(tiny_model(), tmp_path, "--max-staleness", 2, "--steps", 6)


def test_with_no_fresh_token_the_exact_checks_run_and_the_log_says_so(tiny_model, ranks, capsys):
    policy = Policy(model_config(tiny_model(), torch.float32), ranks)
    turn = Turn.of([5, 6], [7, 8], [-9.0, -9.0], weight_version=1, stamp=str(Stamp.of([5, 6], [7, 8], 1.0)))

    def update():
        batch = TokenBatch([runs.Episode(0, turns=[turn])])
        batch.set_ages(version=3)
        return update_policy(policy, batch, [batch.everything], torch.ones(2), Objective(), Optimizer(0.0))

    logged = update()
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model()), turn) + 9
    assert "policy/logprob_gap" not in logged and "gap was not measured" in capsys.readouterr().out
    assert logged["staleness/drift"] == pytest.approx(expected.abs().mean().item(), abs=1e-4)
    turn.ids = Turn.of([5, 5], [7, 8]).ids
    with pytest.raises(UserError, match="wrong context"):
        update()


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_episodes_beyond_the_cap_wait_without_timing_out(batched):
    sandboxes = threading.Semaphore(4)

    class Sandboxed(Observes):
        def reset(self, task):
            assert sandboxes.acquire(blocking=False)
            return "Hi"

        def step(self, reply):
            threading.Event().wait(0.05)
            return Step(1.0, done=True)

        def close(self):
            sandboxes.release()

    played, _ = play_all(Sandboxed, [{}] * 120, max_running_episodes=4, batched=batched, env_timeout=1)
    assert [episode.reward for episode in played if episode.usable] == [1] * 120


def test_a_thread_that_cannot_start_is_an_error_that_names_the_limit(monkeypatch):
    start, started = threading.Thread.start, []

    def limited(thread):
        if len(started) == 3:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(UserError, match="--max-running-episodes.*ulimit -u"):
        play_all(Observes, [{}] * 8)
