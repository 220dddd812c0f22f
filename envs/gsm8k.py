"""Grade-school maths (Cobbe et al., 2021), or any rows whose answer is a number."""

from collections.abc import Sequence
from decimal import Decimal

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.answers import accepted_answers, final_value, has_number_after_hashes, in_scale_of, quantity_of
from verbatim.data.files import Rows
from verbatim.data.rows import check_prompt, prompt_of
from verbatim.messages import text_of
from verbatim.user_error import UserError

INSTRUCTION = 'Think step by step, then give the final answer after "####".'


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
    """A problem whose answer is a number. With `scoring` "strict", a reply needs a number after "####"."""

    def __init__(self, scoring: str = "flexible") -> None:
        if scoring not in ("strict", "flexible"):
            raise UserError(f'--env-kwargs: scoring must be "strict" or "flexible", not "{scoring}".')
        self.is_strict = scoring == "strict"

    @classmethod
    def tasks(cls, split: str) -> Sequence[Row]:
        return Rows("openai/gsm8k:main", split)

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task)
        _references(task)

    def reset(self, task: Row) -> list[Message]:
        self.answers = _references(task)
        self.messages = prompt_of(task, INSTRUCTION)
        return self.messages

    def step(self, reply: Reply) -> Step:
        value = final_value(reply.content)
        is_formatted = value is not None and has_number_after_hashes(reply.content)
        unscaled = final_value(in_scale_of(text_of(self.messages[-1]), reply.content))
        is_correct = (value in self.answers or unscaled in self.answers) and (is_formatted or not self.is_strict)
        return Step(float(is_correct), done=True, metrics={"correct": is_correct, "formatted": is_formatted})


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
