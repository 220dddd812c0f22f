"""Requests to a judge that is busy, slow, down or wrong."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from servers import Raw, serve, with_slots

from envs.judge import Judge
from verbatim.user_error import UserError
from verbatim.workers import remote

VERDICT = {"choices": [{"message": {"content": "Score: 7"}}]}


@pytest.fixture(autouse=True)
def no_server_has_answered(monkeypatch):
    monkeypatch.setattr(remote, "_live_urls", set())


@pytest.fixture
def pauses(monkeypatch):
    """Pauses between attempts are listed here, and move the clock on in place of taking time."""
    pauses = []
    monkeypatch.setattr(
        remote, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(pauses), time=time.time)
    )

    async def sleep(seconds):
        pauses.append(float(seconds))

    monkeypatch.setattr(remote, "sleep", sleep)
    return pauses


def grade(url, **options):
    judge = Judge(url, "model", **options)
    judge.reset({"prompt": "What is 2 + 2?"})
    return judge.step(SimpleNamespace(content="4")).reward


def in_turn(*answers):
    remaining = iter(answers)
    return lambda path, body: next(remaining)


def busy(retry_after):
    return Raw([f"HTTP/1.0 429 Busy\r\nRetry-After: {retry_after}\r\n\r\n".encode()])


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "status"), [(16, 429), (8, 503), (16, None)])
def test_a_judge_with_few_slots_scores_every_episode(slots, status, monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0.05)
    answer = with_slots(slots, status, lambda path, body: time.sleep(0.2) or VERDICT)
    with serve(answer) as url, ThreadPoolExecutor(128) as threads:
        assert list(threads.map(lambda _: grade(url, timeout_seconds=0.6), range(128))) == [0.7] * 128


def test_all_episodes_share_the_limit_on_requests_in_flight():
    three_at_once = threading.Barrier(3, timeout=10)

    def answer(path, body):
        three_at_once.wait()
        time.sleep(0.05)
        return VERDICT

    with serve(with_slots(3, 400, answer)) as url, ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda _: grade(url, max_in_flight=3), range(12))) == [0.7] * 12


@pytest.mark.parametrize("limit", [0, -1, 1.5, "8", None])
def test_a_limit_that_is_no_count_is_refused(limit):
    with pytest.raises(UserError, match="max_in_flight must be a whole number"):
        Judge("http://127.0.0.1", "model", max_in_flight=limit)


@pytest.mark.parametrize(("header", "seconds"), [("40", 40), ("7.5", 7.5), ("86400", 300), ("soon", 0), ("-5", 0)])
def test_retry_after_is_honoured_up_to_a_bound(header, seconds, pauses):
    with serve(in_turn(busy(header), VERDICT)) as url:
        assert grade(url) == 0.7
    assert seconds < pauses[0] <= seconds + 1.5


def test_retry_after_may_be_a_date(pauses):
    with serve(in_turn(busy(formatdate(time.time() + 100, usegmt=True)), VERDICT)) as url:
        assert grade(url) == 0.7
    assert 90 < pauses[0] <= 101.5


@pytest.mark.parametrize("answer", [408, 429, 503, busy(200)])
def test_retries_go_on_for_minutes_and_end_before_the_default_env_timeout(answer, pauses):
    with serve(lambda path, body: answer) as url, pytest.raises(UserError, match="gave up after.*HTTP"):
        grade(url)
    assert 300 < sum(pauses) < 540


def test_pauses_grow_and_have_jitter(pauses):
    with serve(in_turn(*[503] * 12, VERDICT)) as url:
        assert grade(url) == 0.7
    for pause, backoff in zip(pauses, [1, 2, 4, 8, 16] + [30] * 7, strict=True):
        assert 0.4 * backoff < pause <= 1.5 * backoff
    assert max(pauses[5:]) - min(pauses[5:]) > 1


def test_only_a_judge_that_has_answered_is_waited_for_when_it_refuses_connections(pauses):
    with serve(in_turn()) as url:
        port = int(url.rpartition(":")[2])
    with pytest.raises(UserError, match="after 3 attempts.*cannot connect"):
        grade(url)
    assert sum(pauses) < 5
    with serve(in_turn(VERDICT), port):
        assert grade(url) == 0.7
    with pytest.raises(UserError, match="cannot connect"):
        grade(url)
    assert sum(pauses) > 300


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_refusal_is_not_retried(status):
    with serve(in_turn(status, VERDICT)) as url, pytest.raises(UserError, match=f"refused the request: HTTP {status}"):
        grade(url)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nPadding:"], ids=["body", "headers"])
def test_a_dripping_answer_hits_the_deadline_and_gives_its_slot_back(start, monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0)

    def drip():
        spaces = (time.sleep(0.02) or b" " for _ in range(200))
        return Raw(itertools.chain([start], spaces))

    with serve(in_turn(drip(), drip(), drip(), VERDICT)) as url:
        with pytest.raises(UserError, match="no answer in 0.2 s"):
            grade(url, timeout_seconds=0.2, max_in_flight=1)
        assert grade(url, max_in_flight=1) == 0.7


def test_a_temperature_of_none_is_left_out():
    temperatures = []
    with serve(lambda path, body: temperatures.append(body.get("temperature", "absent")) or VERDICT) as url:
        grade(url)
        grade(url, temperature=0.5)
        grade(url, temperature=None)
    assert temperatures == [0, 0.5, "absent"]


@pytest.mark.parametrize(
    ("key", "answer"),
    [
        ("sk-secret", Raw([b"HTTP/1.0 401 No\r\n\r\nwrong key: sk-secret"])),
        ("sk-secret", {"error": "wrong key: sk-secret"}),
        ("sk-secret\n", VERDICT),
    ],
)
def test_no_error_quotes_the_api_key(key, answer, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key)
    with serve(in_turn(answer)) as url, pytest.raises((UserError, ValueError), match="API key") as caught:
        grade(url)
    assert "secret" not in str(caught.value)
