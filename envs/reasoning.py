"""Generated puzzles from reasoning-gym, scored by each puzzle's own verifier."""

import json
from functools import cache
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.rows import check_prompt, prompt_of
from verbatim.user_error import UserError

MAX_EVAL_TASKS = 500


@cache
def _dataset(name: str, size: int, config_json: str) -> Any:
    try:
        return reasoning_gym.create_dataset(name, size=size, seed=0, **json.loads(config_json))
    except (ValueError, TypeError, AssertionError) as error:
        raise UserError(f'reasoning-gym cannot make "{name}": {error}. Check --env-kwargs.') from None


class ReasoningGym(Env):
    """A puzzle from the data set `name`. `size` is the number of puzzles to generate, and `config` its own settings."""

    def __init__(self, name: str, size: int = 5000, config: dict[str, Any] | None = None) -> None:
        self.dataset = _dataset(name, size, json.dumps(config or {}))

    @classmethod
    def tasks(cls, split: str, name: str = "", size: int = 5000, config: dict[str, Any] | None = None) -> list[Row]:
        # Small generators repeat themselves, so the split is by question rather than by seed.
        dataset = cls(name, size, config).dataset
        by_question = {entry["question"]: entry for entry in dataset}
        entries = list(by_question.values())
        held_out = min(MAX_EVAL_TASKS, max(1, len(entries) // 10))
        return entries[:held_out] if split == "eval" else entries[held_out:]

    @classmethod
    def check(cls, task: Row) -> None:
        check_prompt(task)

    def reset(self, task: Row) -> list[Message]:
        self.entry = task
        return prompt_of(task, "Give the final answer between <answer> and </answer>.")

    def step(self, reply: Reply) -> Step:
        answer = extract_answer(reply.content) or reply.content.strip()
        return Step(reward=self.dataset.score_answer(answer, self.entry), done=True)
