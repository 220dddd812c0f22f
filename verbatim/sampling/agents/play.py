"""Playing an episode whose env is an agent. It is one more kind of `play`, for the same scheduler."""

import copy
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from envs import AgentEnv, Step
from envs.agent import Endpoint, _without_keys
from envs.calls import current_call
from envs.tools import _total
from episode import Episode
from verbatim.sampling.agents.calls import Refusal
from verbatim.sampling.agents.line import Line
from verbatim.sampling.agents.record import Record
from verbatim.sampling.agents.session import Session, Settings, say_once
from verbatim.sampling.env_values import checked_step
from verbatim.sampling.env_worker import EnvWorker
from verbatim.sampling.scheduler import AnyOf, Job, Play, describe_failure
from verbatim.user_error import UserError

_STOP_REASONS = {"max_turns": "max_turns", "context_length_exceeded": "context"}  # By the code of a refusal.


def play_agent(job: Job, episode: Episode, worker: EnvWorker, template: Any, settings: Settings) -> Play:
    env = worker.env
    assert isinstance(env, AgentEnv)
    if getattr(env.run, "__func__", None) is AgentEnv.run:
        raise UserError(f"{type(env).__name__} needs a run(task, endpoint) method.")
    server = _server(settings.agent_host)
    if not settings.max_context_tokens:  # This is the trial at start-up, which runs no agent.
        episode.stop_reason = "context"
        return

    line = Line()
    record = Record(episode)
    session = Session(job.key, line, record, template, settings)

    def run(endpoint: Endpoint) -> Any:
        line.clock = current_call.get() or line.clock
        return env.run(copy.deepcopy(job.task.row), endpoint)

    try:
        with server.opened(line) as endpoint:
            running = worker.call(lambda: run(endpoint))
            running.add_done_callback(lambda _: line.close())
            while not running.done():
                turns = yield AnyOf(session.start_calls(), line.wakeup())
                session.finish_calls(turns)
    finally:
        record.finish()
        episode.metrics |= session.metrics()
    _conclude(episode, session, running)


def _server(host: str) -> Any:
    try:
        from verbatim.sampling.agents.server import server_on
    except ModuleNotFoundError as error:
        raise UserError(f"an agent needs an optional package. Run: pip install {error.name}") from None
    return server_on(host)


def _conclude(episode: Episode, session: Session, running: Future[Any]) -> None:
    error = running.exception()
    limit = session.limit
    if error:
        # An agent that lets the error of a limit end it has run out, as any episode may. If that were a failure,
        # running out would never be penalised.
        limit = _limit_behind(error, session)
        if not limit:
            raise error
    episode.stop_reason = _STOP_REASONS[str(limit.code)] if limit else "done"
    if not episode.turns:
        if not limit:
            raise UserError("the agent made no call to the model. Give its client the endpoint's URL and key.")
        say_once("skipped", f"note: an agent's first call was refused, so its episode is skipped. {limit.message}")
    elif not error:
        step = _as_step(running.result())
        episode.turns[-1].reward = step.reward
        episode.metrics |= {_without_keys(name): value for name, value in step.metrics.items()}


def _limit_behind(error: BaseException, session: Session) -> Refusal | None:
    """The refusal that the error came of. Libraries wrap it in their own, and a program only prints it."""
    text = describe_failure(error)
    if session.limit and _quotes(text, session.limit):
        return session.limit
    # Calls in parallel may have followed the one that was too long. But the agent may also have compacted, and
    # then met another error while it was handling that one. So only the last error that is shown counts here.
    last_error = text.rpartition("Traceback (most recent call last):")[2]
    for refusal in session.full_contexts:
        if _quotes(last_error, refusal):
            return refusal
    return None


def _quotes(text: str, refusal: Refusal) -> bool:
    last_words = refusal.message[-20:]  # They have no quote that a repr would escape.
    return last_words in text or (refusal.code == "context_length_exceeded" and refusal.code in text)


def _as_step(returned: Any) -> Step:
    if isinstance(returned, Mapping):
        return checked_step(Step(_total(returned, "run"), metrics=dict(returned)), "run")
    return checked_step(Step(returned), "run")
