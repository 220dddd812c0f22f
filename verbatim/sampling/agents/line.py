"""One episode's calls, on their way from the server's thread to the scheduler's."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from envs.agent import _new_key
from envs.calls import Call
from verbatim.sampling.agents.calls import Answer, ModelCall, Refusal


def episode_over() -> Refusal:
    return Refusal("the API key belongs to no episode that is under way.", "invalid_api_key", status=401)


@dataclass
class Asked:
    """A call that has arrived. A retry of it waits for the same outcome."""

    outcome: Future[Answer | Refusal] = field(default_factory=Future)
    was_abandoned: bool = False  # Its client stopped waiting before the answer came.


class Line:
    def __init__(self) -> None:
        self.key = _new_key()
        self.clock = Call()  # It times the agent, and is paused while a call waits.
        self.retries = 0
        self._lock = threading.Lock()
        self._asked: dict[bytes, list[Asked]] = {}  # By a digest of the request.
        self._inbox: list[tuple[ModelCall, Asked]] = []
        self._wakeup: Future[None] = Future()
        self._is_closed = False

    def ask(self, call: ModelCall, digest: bytes, is_retry: bool) -> Asked:
        """An equal request is a new sample, unless it is marked as a retry or the first one's client gave up."""
        with self._lock:
            if self._is_closed:
                raise episode_over()
            earlier = self._asked.setdefault(digest, [])
            repeated = [asked for asked in earlier if asked.was_abandoned]
            if is_retry:
                repeated = repeated or earlier[-1:]
            if repeated:
                self.retries += 1
                repeated[0].was_abandoned = False
                return repeated[0]
            asked = Asked()
            earlier.append(asked)
            self._inbox.append((call, asked))
            self._wake()
            return asked

    def answers(self) -> list[Answer]:
        """All that the agent has been given so far."""
        with self._lock:
            outcomes = [asked.outcome for same in self._asked.values() for asked in same]
        results = [outcome.result() for outcome in outcomes if outcome.done()]
        return [result for result in results if isinstance(result, Answer)]

    def take(self) -> list[tuple[ModelCall, Asked]]:
        with self._lock:
            taken = self._inbox
            self._inbox = []
            return taken

    def wakeup(self) -> Future[None]:
        """It is done as soon as there is a call to take, or the line is closed."""
        with self._lock:
            if self._wakeup.done() and not self._inbox and not self._is_closed:
                self._wakeup = Future()
            return self._wakeup

    def close(self) -> None:
        """Refuse the calls that are still waiting, and all later ones."""
        with self._lock:
            self._is_closed = True
            self._inbox = []
            for same in self._asked.values():
                for asked in same:
                    if not asked.outcome.done():
                        asked.outcome.set_result(episode_over())
            self._wake()

    def answer(self, asked: Asked, outcome: Answer | Refusal) -> bool:
        """Returns whether it came in time."""
        with self._lock:
            if self._is_closed:
                return False
            asked.outcome.set_result(outcome)
            return True

    def _wake(self) -> None:
        if not self._wakeup.done():
            self._wakeup.set_result(None)
