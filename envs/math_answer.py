"""Maths answers in LaTeX, compared by math-verify in worker processes that a time limit can kill.

Its own limit needs the main thread, and cannot interrupt a long integer power.
"""

import importlib.util
import logging
import signal

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.answers import accepted_answers, gives_answer
from verbatim.data.rows import check_prompt, prompt_of
from verbatim.workers.processes import Pool, WorkerDied

if importlib.util.find_spec("math_verify") is None:  # only the workers pay for importing it
    raise ModuleNotFoundError(name="math_verify")


def _prepare() -> None:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # It warns that its own time limits are off.
    parse("$1$", parsing_timeout=None)  # builds the grammar outside the time limit


_pool = Pool(_prepare)


def _compare(answer: str, text: str, cpu_seconds: float) -> bool:
    # The limit is on CPU time, so that a busy machine changes no reward.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # with no handler, the kernel ends this process
    try:
        return gives_answer(answer, text)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def equivalent(answer: str, text: str, cpu_seconds: float) -> bool | None:
    """Whether `text` gives `answer`, or None if that takes too long to tell."""
    try:
        return _pool.call(_compare, answer, text, cpu_seconds)
    except WorkerDied as death:
        if death.status != -signal.SIGPROF:
            raise
        return None


class Math(Env):
    """A maths problem. An answer that cannot be checked in time is wrong, or a model could dodge blame with one."""

    own_process = False  # Only its checks go to workers, so that the episode outlives one that is killed.

    def __init__(self, cpu_seconds: float = 5.0) -> None:
        if cpu_seconds <= 0:
            raise ValueError("cpu_seconds must be above 0")
        self.cpu_seconds = cpu_seconds

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task)
        accepted_answers(task)

    def reset(self, task: Row) -> list[Message]:
        self.answers = accepted_answers(task)
        return prompt_of(task, r"Think step by step, then give the final answer in \boxed{}.")

    def step(self, reply: Reply) -> Step:
        for answer in self.answers:
            verdict = equivalent(answer, reply.content, self.cpu_seconds)
            if verdict is not False:
                break
        return Step(reward=1.0 if verdict else 0.0, done=True, metrics={"verify_timeout": verdict is None})
