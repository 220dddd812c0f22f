"""Rows that hold only a prompt, for distillation."""

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.rows import check_prompt, prompt_of


class Prompts(Env):
    """One reply to each prompt, and no reward."""

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task)

    def reset(self, task: Row) -> list[Message]:
        return prompt_of(task)

    def step(self, reply: Reply) -> Step:
        return Step(done=True)
