"""The HTTP server that agents call. There is one in each process, on a thread of its own."""

import asyncio
import hashlib
import json
import logging
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from openai.types import Model

from envs.base import Endpoint, bypass_proxy, new_key
from verbatim.agents import chat_api, responses_api
from verbatim.agents.chat_api import MODEL_NAME, Answer, ModelCall, Refusal
from verbatim.redaction import without_endpoint_keys
from verbatim.user_error import UserError
from verbatim.workers.processes import allow_many_open_files
from verbatim.workers.threads import Worker, loop_on_thread

MAX_REQUEST_BYTES = 16 * 2**20
_BACKLOG = 4096  # All of a step's agents connect at once.
_MAX_CHARGE_SECONDS = 0.25  # A longer wait for a refusal was one for the trainer, such as for an update.


def episode_over() -> Refusal:
    return Refusal("the API key belongs to no episode that is under way.", "invalid_api_key", status=401)


@dataclass
class PendingCall:
    """A call that has arrived. A retry of it waits for the same outcome."""

    outcome: Future[Answer | Refusal]
    was_abandoned: bool = False  # Its client stopped waiting before the answer came.


class AgentLine:
    """One episode's calls. They arrive on the server's thread, and `answer` runs for each on the rollout's loop."""

    def __init__(self, worker: Worker, answer: Callable[[ModelCall], Coroutine[Any, Any, Answer | Refusal]]) -> None:
        self.key = new_key()
        self.worker = worker  # Its newest call is the agent's `run`.
        self.retries = 0
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._calls: dict[bytes, list[PendingCall]] = {}  # By a digest of the request.
        self._is_closed = False

    def ask(self, call: ModelCall, digest: bytes, is_retry: bool) -> PendingCall:
        """Start a call. An equal request is a new sample, unless it is marked as a retry or the first was abandoned."""
        with self._lock:
            if self._is_closed:
                raise episode_over()
            earlier = self._calls.setdefault(digest, [])
            repeated = [pending for pending in earlier if pending.was_abandoned]
            if is_retry:
                repeated = repeated or earlier[-1:]
            if repeated:
                self.retries += 1
                repeated[0].was_abandoned = False
                return repeated[0]
            earlier.append(PendingCall(asyncio.run_coroutine_threadsafe(self._answer(call), self._loop)))
            return earlier[-1]

    def answers(self) -> list[Answer]:
        """The answers that the agent has been given so far."""
        results = [outcome.result() for outcome in self._outcomes() if outcome.done() and not outcome.cancelled()]
        return [result for result in results if isinstance(result, Answer)]

    def close(self) -> None:
        """Refuse the calls that are still waiting, and all later ones. It raises any error of ours in a call."""
        self._is_closed = True
        ended = [outcome for outcome in self._outcomes() if not outcome.cancel()]
        for outcome in ended:
            outcome.result()

    def _outcomes(self) -> list[Future[Answer | Refusal]]:
        with self._lock:
            return [pending.outcome for same in self._calls.values() for pending in same]


# ---- The server, which finds a request's line by its API key ----

_LINE = web.RequestKey("line", AgentLine)


@cache
def server_on(host: str) -> "Server":
    return Server(host)


class Server:
    """The endpoint. A request's API key says which episode's line it joins."""

    def __init__(self, host: str) -> None:
        self._lines: dict[str, AgentLine] = {}  # By key.
        allow_many_open_files()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise UserError(f"cannot listen on --agent-host {host}: {error.strerror}.") from None
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        bypass_proxy(name)
        address = f"[{name}]" if ":" in name else name
        self.base_url = f"http://{address}:{listener.getsockname()[1]}/v1"

        asyncio.run_coroutine_threadsafe(self._listen(listener), loop_on_thread("endpoint")).result()

    @contextmanager
    def opened(self, line: AgentLine) -> Iterator[Endpoint]:
        """The endpoint of one episode. The line's key is accepted for as long as this lasts."""
        self._lines[line.key] = line
        try:
            yield Endpoint(self.base_url, line.key, MODEL_NAME)
        finally:
            del self._lines[line.key]
            line.close()

    async def _listen(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", partial(_answer, chat_api))
        app.router.add_post("/v1/responses", partial(_answer, responses_api))
        app.router.add_get("/v1/models", _list_models)
        app.router.add_get("/v1/models/{name:.+}", _show_model)
        logger = logging.getLogger(__name__)
        logger.addFilter(_is_our_fault)
        runner = web.AppRunner(app, access_log=None, logger=logger, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        """Checks the key before the body is read, and gives each error OpenAI's shape."""
        try:
            _, _, key = request.headers.get("Authorization", "").partition(" ")
            line = self._lines.get(key)
            if line is None:
                raise episode_over()
            request[_LINE] = line
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = Refusal(f"the request is over {MAX_REQUEST_BYTES:,} bytes.", "request_too_large", status=413)
        except web.HTTPException as error:
            refusal = Refusal(f"{error.reason}: {request.method} {request.path}", "unknown_url", status=error.status)
        except RecursionError:
            refusal = Refusal("the request is nested too deeply.")
        return web.json_response(refusal.as_json(), status=refusal.status)


async def _answer(api: ModuleType, request: web.Request) -> web.Response:
    line = request[_LINE]
    data = await request.read()
    try:
        # A tool may have printed the agent's variables. The key must not reach a prompt, since prompts are logged.
        body = json.loads(without_endpoint_keys(data.decode()))
    except ValueError as error:
        raise Refusal(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("the request must be a JSON object.")
    if api is responses_api:
        body = responses_api.with_items_filled_in(body, line.answers)

    # OpenAI's clients number their tries. Others may name each request, and send that name again.
    request_name = request.headers.get("Idempotency-Key", "")
    is_retry = bool(request_name) or request.headers.get("x-stainless-retry-count", "0") != "0"
    digest = hashlib.sha256(f"{request.path} {request_name!r} ".encode() + data).digest()
    call = api.read_call(body)
    call.take_role_from(body.get("model"))
    pending = line.ask(call, digest, is_retry)
    was_answered = pending.outcome.done()
    clock = line.worker.newest_call
    start = time.monotonic()
    waiting = asyncio.wrap_future(pending.outcome)
    try:
        with clock.paused():
            await asyncio.wait([waiting])
    except asyncio.CancelledError:
        pending.was_abandoned = True
        raise
    outcome = episode_over() if waiting.cancelled() else waiting.result()
    if was_answered or isinstance(outcome, Refusal):
        # Nothing was sampled for this call. If its wait were free, an agent could retry for ever.
        clock.charge(min(time.monotonic() - start, _MAX_CHARGE_SECONDS))
    if isinstance(outcome, Refusal):
        raise outcome
    if body.get("stream"):
        return web.Response(text="".join(api.events(outcome, body)), content_type="text/event-stream")
    return web.json_response(api.response(outcome, body))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Whether to log an error. One about invalid HTTP may quote the request's key, and its client is sent it anyway."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _model() -> dict[str, Any]:
    return Model(id=MODEL_NAME, object="model", created=0, owned_by="verbatim-rl").to_dict()


async def _list_models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_model()]})


async def _show_model(request: web.Request) -> web.Response:
    return web.json_response(_model())
