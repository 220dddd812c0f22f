"""Envs that spin, hang, crash or exit cost only their own episode."""

import asyncio
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import runs
from scripted import Observes, play, play_all
from tiny import ROOT
from unruly_envs import HELLO, Exits, OneTask

import envs
from envs import Env, Step, ToolEnv
from envs.reward_function import reward_function_env
from verbatim.user_error import UserError
from verbatim.workers.processes import Pool, WorkerDied
from verbatim.workers.threads import EnvFailed

FILE = ROOT / "tests" / "helpers" / "unruly_envs.py"
PATIENCE = 180  # seconds; reached only if a test is about to fail
threads_and_processes = pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.slow)])


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


class Spinner:
    def __init__(self):
        self.rounds = 0

    def spin(self):
        while True:
            self.rounds += 1

    def spin_and_swallow(self):
        while True:
            try:  # noqa: SIM105
                self.spin()
            except BaseException:
                pass

    def is_still(self):
        before = self.rounds
        time.sleep(0.2)
        return 0 < before == self.rounds


class Runs(Env):
    def __init__(self, work=None):
        self.work = work
        self.closed = False

    def reset(self, task):
        return HELLO

    def step(self, reply):
        if self.work:
            self.work()
        return Step(1.0, done=True)

    def close(self):
        self.closed = True


class RunsAsync(Runs):
    async def step(self, reply):
        await asyncio.sleep(0 if self.work else 0.1)
        return super().step(reply)

    async def close(self):
        self.closed = True


class RunsAsScore(ToolEnv, Runs):
    def score(self, reply):
        self.work()


@pytest.mark.parametrize("env_class", [Runs, RunsAsync, RunsAsScore])
@pytest.mark.parametrize("loop", ["spin", pytest.param("spin_and_swallow", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_endless_loop_stops_after_its_timeout(env_class, loop):
    spinner = Spinner()
    env = env_class(getattr(spinner, loop))
    assert play(env, env_timeout=0.5).stop_reason == "timeout"
    eventually(spinner.is_still)
    assert env.closed
    assert play(RunsAsync(), env_timeout=PATIENCE).reward == 1


def test_an_endless_reward_function_stops_after_its_timeout():
    spinner = Spinner()
    env = reward_function_env(lambda completions: spinner.spin())
    assert play_all(env, [{"prompt": "?"}], env_timeout=0.5)[0][0].stop_reason == "timeout"
    eventually(spinner.is_still)


@pytest.mark.slow
def test_the_episodes_that_an_async_spin_held_up_go_on():
    made = [RunsAsync(), RunsAsync(Spinner().spin), RunsAsync()]
    episodes, _ = play_all(made.pop, [{}] * 3, env_timeout=2)
    assert sorted(episode.stop_reason for episode in episodes) == ["done", "done", "timeout"]


@pytest.mark.slow
def test_a_task_that_an_env_left_spinning_is_stopped():
    spinner = Spinner()

    async def spin():
        spinner.spin()

    play(RunsAsync(lambda: asyncio.create_task(spin())), env_timeout=0.5)
    eventually(spinner.is_still)
    assert play(RunsAsync(), env_timeout=PATIENCE).reward == 1


@pytest.mark.slow
def test_later_episodes_go_on_while_an_async_method_blocks_outside_python():
    release = threading.Event()
    try:
        assert play(RunsAsync(release.wait), env_timeout=0.5).stop_reason == "timeout"
        assert play(RunsAsync(), env_timeout=PATIENCE).reward == 1
    finally:
        release.set()


@threads_and_processes
def test_an_episodes_async_methods_run_in_one_task(processes, tmp_path):
    (episode,), _ = play_all(OneTask, [{"file": tmp_path / "same"}], env_processes=processes)
    assert (episode.reward, episode.error, (tmp_path / "same").read_text()) == (1, None, "True")


def test_close_runs_in_the_same_task_after_a_timeout(tmp_path):
    episode = play(OneTask(), row={"file": tmp_path / "same", "sleep": 3600}, env_timeout=0.5)
    assert (episode.stop_reason, (tmp_path / "same").read_text()) == ("timeout", "True")


@threads_and_processes
def test_an_exit_in_close_is_only_that_envs_oddity(processes):
    episodes, _ = play_all(Exits, [{"is_async": False}, {"is_async": True}], env_processes=processes)
    for episode in episodes:
        assert (episode.reward, episode.usable) == (1, True)
        assert episode.error.startswith("in close()") and "SystemExit" in episode.error


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_a_worker_that_overruns_is_killed_with_its_children_and_harms_no_other(batched, tmp_path):
    rows = [{"turns": 3}] * 16 + [{"do": "backtrack"}, {"do": "raise"}, {"do": "crash"}]
    make_env = partial(envs.load(f"{FILE}:Pooled"), folder=str(tmp_path))
    (*good, hung, raised, crashed), _ = play_all(make_env, rows, env_timeout=2, batched=batched)
    assert [episode.reward for episode in good] == [1 + 2 + 3] * 16
    assert not any(episode.metrics["torch"] for episode in good)
    assert hung.stop_reason == "timeout"
    assert "return 1 / 0" in raised.error and "ZeroDivisionError" in raised.error
    assert "ended with status 7" in crashed.error
    pids = (tmp_path / "pids").read_text().split() + [int(episode.metrics["pid"]) for episode in good]
    eventually(lambda: all(map(has_ended, pids)))


@pytest.mark.slow
def test_waiting_for_a_worker_is_no_part_of_the_timeout():
    episodes, _ = play_all(envs.load(f"{FILE}:Pooled"), [{"sleep": 0.3}] * 10, env_timeout=1.5, env_processes=1)
    assert [episode.stop_reason for episode in episodes] == ["done"] * 10


@pytest.mark.slow
def test_tools_run_on_a_workers_main_thread():
    replies = ['<tool_call>{"name": "on_main_thread", "arguments": {}}</tool_call>', "Done."]
    (episode,), _ = play_all(partial(envs.load(f"{FILE}:Tools"), pay=3), [{}], replies, env_processes=-1)
    assert (episode.messages[2]["content"], episode.reward) == ("true", 3)
    assert episode.tools[0]["function"]["name"] == "on_main_thread"


def test_an_env_that_a_worker_cannot_import_says_so():
    with pytest.raises(UserError, match="a worker process cannot import"):
        play(Runs(), env_processes=1)


@pytest.mark.slow
def test_a_pool_keeps_its_worker_until_a_call_overruns_or_ends_it():
    pool = Pool(size=1)
    first = pool.call(os.getpid)
    with pytest.raises(EnvFailed, match="invalid literal"):
        pool.call(int, "x")
    assert pool.call(os.getpid) == first != os.getpid()
    with pytest.raises(TimeoutError):
        pool.call(time.sleep, 3600, timeout=0.1)
    assert has_ended(first)
    with pytest.raises(WorkerDied, match="status 3"):
        pool.call(os._exit, 3)
    assert pool.call(pow, 2, 5) == 32


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_backtracking_regex_ends_the_run_and_its_workers(number, tiny_model, tmp_path):
    options = ["--env", f"{FILE}:HangsInStepTwo", "--env-kwargs", f'{{"folder": "{tmp_path}"}}', "--env-processes", 1]
    process = runs.start(runs.flags(tiny_model(), tmp_path / "run", *options, env=None))
    try:
        eventually((tmp_path / "pids").exists)
        process.send_signal(number)
        output = process.communicate(timeout=PATIENCE)[0]
    finally:
        process.kill()
    assert "Traceback" not in output
    if number == signal.SIGTERM:
        assert list((tmp_path / "run" / "checkpoints").glob("*1")), output
    eventually(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


def test_an_env_finds_nothing_on_its_thread_that_an_earlier_one_left():
    local = threading.local()

    class Leaves(Observes):
        def reset(self, task):
            self.opening = getattr(local, "left", "Nothing.")
            local.left = "A closed connection."
            return super().reset(task)

    assert [play(Leaves()).messages[0]["content"] for _ in range(2)] == ["Nothing."] * 2
