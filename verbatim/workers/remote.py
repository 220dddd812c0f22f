"""JSON requests to a server that the user named, with deadlines, patient retries and a limit on those in flight."""

import asyncio
import json
import os
import random
import ssl
import time
from asyncio import sleep
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

import aiohttp
import certifi
import tenacity

from verbatim.user_error import UserError, first_line
from verbatim.workers.threads import loop_on_thread

ATTEMPTS_PER_URL = 3  # Only a server that seems worth waiting for gets more.
BACKOFF_SECONDS = 1.0  # The first pause between attempts. It doubles each time, before jitter.
_LONGEST_PAUSE = 30  # in units of BACKOFF_SECONDS
_PATIENCE = 480  # how long retries go on, in units of BACKOFF_SECONDS
_LONGEST_RETRY_AFTER_SECONDS = 300
_CALL_SECONDS = 540  # A call ends, with its cause, before the default --env-timeout of 600 s ends its episode.
_POLL_SECONDS = 0.1
_TIMED_OUT = 408
_TOO_MANY_REQUESTS = 429

_jitter = random.SystemRandom()  # Seeded ranks would all retry at the same moment.
_live_urls: set[str] = set()  # These have answered before, so a lost connection means a restart and not a typo.


class _Failure(Exception):
    """One request failed, and another may succeed."""

    def __init__(self, problem: str, worth_waiting: bool, retry_after_seconds: float = 0) -> None:
        super().__init__(problem)
        self.worth_waiting = worth_waiting
        self.retry_after_seconds = retry_after_seconds


def send_json(
    urls: Sequence[str],
    body: Any,
    timeout_seconds: float,
    max_in_flight: int,
    api_key: str | None = None,
    fail_fast: bool = False,
) -> Future[Any]:
    """POST `body`. `urls` are replicas, and are tried in turn. Cancelling the future hangs up.

    `timeout_seconds` is for one whole response. `max_in_flight` is for each URL, over all threads of this process.
    With `fail_fast`, only a server that asks us to wait is waited for.
    """
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise UserError("the API key has a line break or another character that HTTP cannot send. Set it again.")
    call = _Call(urls, body, timeout_seconds, max_in_flight, api_key, fail_fast)
    return asyncio.run_coroutine_threadsafe(call.answer(), loop_on_thread("requests"))


def wait_for_answer(answer: Future[Any]) -> Any:
    """Its result, for sync code. An env's timeout can interrupt a thread only while that runs Python."""
    try:
        while not answer.done():
            wait([answer], _POLL_SECONDS)
        return answer.result()
    finally:
        answer.cancel()


def without_key(text: str, api_key: str | None) -> str:
    """The text with the API key hidden. Some servers quote the key in their errors, and errors are logged."""
    return text.replace(api_key, "[API key]") if api_key else text


@dataclass(repr=False)
class _Call:
    """What the attempts of one `send_json` share."""

    urls: Sequence[str]
    body: Any
    timeout_seconds: float
    max_in_flight: int
    api_key: str | None
    fail_fast: bool
    started: float = field(default_factory=lambda: time.monotonic())
    failures: dict[str, _Failure] = field(default_factory=dict)  # the last of each URL

    @property
    def seconds_left(self) -> float:
        return self.started + max(_CALL_SECONDS, self.timeout_seconds) - time.monotonic()

    async def answer(self) -> Any:
        is_failure = tenacity.retry_if_exception_type(_Failure)
        retrying = tenacity.AsyncRetrying(sleep, self.gives_up, self.next_pause, is_failure)
        try:
            return await retrying(self.ask_each)
        except tenacity.RetryError as error:
            attempts = error.last_attempt.attempt_number
            listed = "; ".join(f"{url}: {failure}" for url, failure in self.failures.items())
            raise UserError(f"gave up after {attempts} attempts ({listed}). Is the server running?") from None

    async def ask_each(self) -> Any:
        for url in self.urls:
            try:
                return await self._ask(url)
            except _Failure as failure:
                self.failures[url] = failure
        raise self.failures[self.urls[-1]]

    def next_pause(self, state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_exponential(BACKOFF_SECONDS, max=_LONGEST_PAUSE * BACKOFF_SECONDS)(state)
        retry_after = max(failure.retry_after_seconds for failure in self.failures.values())
        return retry_after + backoff * _jitter.uniform(0.5, 1.5)

    def gives_up(self, state: tenacity.RetryCallState) -> bool:
        if state.upcoming_sleep >= self.seconds_left:
            return True
        worth_waiting = any(failure.worth_waiting for failure in self.failures.values())
        has_patience = time.monotonic() + state.upcoming_sleep < self.started + _PATIENCE * BACKOFF_SECONDS
        return state.attempt_number >= ATTEMPTS_PER_URL and not (worth_waiting and has_patience)

    async def _ask(self, url: str) -> Any:
        slots = _slots(asyncio.get_running_loop(), url, self.max_in_flight)
        try:
            async with asyncio.timeout(self.seconds_left):
                await slots.acquire()
        except TimeoutError:
            problem = f"no slot came free in time; raise max_in_flight ({self.max_in_flight}) if it can take more"
            raise _Failure(problem, worth_waiting=False) from None
        try:
            async with asyncio.timeout(min(self.timeout_seconds, self.seconds_left)):
                return await self._fetch(url)
        except TimeoutError:
            raise _Failure(f"no answer in {self.timeout_seconds:g} s", worth_waiting=not self.fail_fast) from None
        except aiohttp.ClientConnectionError:
            raise _Failure("cannot connect", worth_waiting=url in _live_urls) from None
        except aiohttp.ClientError as error:
            raise _Failure(without_key(first_line(error), self.api_key), worth_waiting=url in _live_urls) from None
        finally:
            slots.release()

    async def _fetch(self, url: str) -> Any:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        async with aiohttp.ClientSession(headers=headers, trust_env=True, timeout=aiohttp.ClientTimeout()) as session:
            response = await session.post(url, json=self.body, ssl=_certificates())
            content = await response.read()
        _live_urls.add(url)
        if response.ok:
            with suppress(ValueError, RecursionError):
                return json.loads(content)

        status = response.status
        problem = f"HTTP {status} {without_key(content.decode(errors='replace'), self.api_key)[:200]}"
        if response.ok:
            raise _Failure(f"the answer is not JSON: {problem}", worth_waiting=False)
        if status < 500 and status not in (_TIMED_OUT, _TOO_MANY_REQUESTS):
            raise UserError(f"{url} refused the request: {problem}")
        retry_after = _retry_after_seconds(response.headers.get("Retry-After", ""))
        asks_to_wait = status == _TOO_MANY_REQUESTS or retry_after > 0
        raise _Failure(problem, worth_waiting=asks_to_wait or not self.fail_fast, retry_after_seconds=retry_after)


@cache
def _slots(loop: asyncio.AbstractEventLoop, url: str, count: int) -> asyncio.Semaphore:
    """The limit on a URL's requests in flight. A forked child has another loop, and so gets slots of its own."""
    return asyncio.Semaphore(count)


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where())


def _retry_after_seconds(header: str) -> float:
    """The wait that a Retry-After header asks for, in seconds or as an HTTP date. It is 0 if it gives neither."""
    seconds = 0.0
    if header.replace(".", "", 1).isdecimal():
        seconds = float(header)
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER_SECONDS)
