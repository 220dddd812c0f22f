"""Grade-school maths (Cobbe et al., 2021), or any rows whose answer is a number."""

from collections.abc import Sequence
from decimal import Decimal

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.answers import accepted_answers, final_value, last_value, quantity_of, without_numbered_headings
from verbatim.data.files import Rows
from verbatim.data.rows import check_prompt, prompt_of
from verbatim.user_error import UserError

INSTRUCTION = 'Think step by step, then give the final answer after "####".'


def strict(text: str) -> Decimal | None:
    """The number that the text marks last as its answer, if it has a number after "####"."""
    after_hashes = last_value(without_numbered_headings(text), after=r"####[ *]*(?:\$?\\boxed\{|\\\( ?)?")
    return None if after_hashes is None else final_value(text)


def flexible(text: str) -> Decimal | None:
    """The number that the text marks last as its answer, or its last number if it marks none."""
    return final_value(text)


SCORERS = {"strict": strict, "flexible": flexible}


def reference(task: Row) -> Decimal:
    return _references(task)[0]


def _references(task: Row) -> list[Decimal]:
    """The accepted answers that are numbers."""
    answers = accepted_answers(task, has_intervals=False)
    numbers = []
    for answer in answers:
        quantity = quantity_of(answer)
        if quantity:
            numbers += quantity.readings()
    if not numbers:
        raise ValueError(
            f'the answer must be a number such as 1,200.5, or end in "#### number", not {answers[0][-40:]!r}. '
            "For formulas, pass --env math"
        )
    return numbers


class Gsm8k(Env):
    other_answers: Sequence[Decimal] = ()  # accepted as well as `answer`

    def __init__(self, scoring: str = "flexible") -> None:
        if scoring not in SCORERS:
            raise UserError(f'--env-kwargs: scoring must be "strict" or "flexible", not "{scoring}".')
        self.extract = SCORERS[scoring]

    @classmethod
    def tasks(cls, split: str) -> Sequence[Row]:
        return Rows("openai/gsm8k:main", split)

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task)
        reference(task)

    def reset(self, task: Row) -> list[Message]:
        self.answer, *self.other_answers = _references(task)
        return prompt_of(task, INSTRUCTION)

    def step(self, reply: Reply) -> Step:
        correct = float(self.extract(reply.content) in (self.answer, *self.other_answers))
        formatted = float(strict(reply.content) is not None)
        return Step(reward=correct, done=True, metrics={"correct": correct, "formatted": formatted})


class Gsm8kRetry(Gsm8k):
    """GSM8K with another try after a wrong answer, until --max-turns. Each retry multiplies the reward by `decay`."""

    def __init__(self, scoring: str = "flexible", decay: float = 0.5) -> None:
        super().__init__(scoring)
        self.decay = decay
        self.worth = 1.0  # what a right answer earns on this try

    def step(self, reply: Reply) -> Step:
        step = super().step(reply)
        if step.reward:
            return Step(reward=self.worth, done=True, metrics=step.metrics)
        self.worth *= self.decay
        return Step(observation=f"That is not right. Try again. {INSTRUCTION}", metrics=step.metrics)
