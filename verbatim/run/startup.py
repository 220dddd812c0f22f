"""What is tried and said about the tasks, the template and the engine, before any weights load."""

import asyncio
import importlib.util
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from envs.base import Row
from episode import Episode
from verbatim.data.rows import prompt_identity
from verbatim.data.tasks import Task, TaskSet, as_list
from verbatim.sampling.conversation import Conversation, RolloutConfig
from verbatim.sampling.group_rewards import gives_hints, hint_in
from verbatim.user_error import UserError
from verbatim.workers.calls import Opening, reset_env
from verbatim.workers.placement import worker_for
from verbatim.workers.threads import run_on

_TRIAL_TASKS = 1000  # How many tasks to try, at most.
_TRIAL_FAILURES = 4  # The env is taken to be broken if this many fail before any other is tried.


def choose_engine(name: str, tensor_parallel: int, kwargs: dict[str, Any], assumes_vllm: bool = False) -> str:
    """The engine that --engine means. It refuses flags that this engine cannot honour."""
    from verbatim.sampling.vllm_start import check_kwargs

    has_vllm = assumes_vllm or importlib.util.find_spec("vllm") is not None
    if name == "auto":
        name = "vllm" if has_vllm else "transformers"
    if name == "vllm" and not has_vllm:
        raise UserError(
            "--engine vllm, but vLLM is not installed. Run scripts/setup.sh, or pass --engine transformers."
        )
    if name == "transformers" and tensor_parallel > 1:
        raise UserError("--tensor-parallel needs the vLLM engine.")
    if name == "transformers" and kwargs:
        raise UserError(
            f"--engine-kwargs ({', '.join(kwargs)}) are arguments for vLLM, but the engine is transformers. "
            "Leave them out, or pass --engine vllm."
        )
    check_kwargs(kwargs)
    return name


def refuse_rendered(template: Any, row: Row) -> None:
    """Raise ValueError for a row whose prompt a chat template has already rendered."""
    prompt = prompt_identity(row)
    if not template.raw_prompts and isinstance(prompt, str) and template.is_rendered(prompt):
        raise ValueError(
            "its prompt ends in the chat template's own generation prompt, and would be wrapped a second time. "
            "Pass --raw-prompts to send it as it is"
        )


def has_hints(tasks: TaskSet, column: str | None, has_one_env: bool) -> bool:
    """Whether the tasks come with hints, from the `column` of --teacher-hint or from their env."""
    tried = _spread(tasks, 1 if has_one_env and not column else _TRIAL_TASKS)
    if not column:
        return any(gives_hints(task.env_class) for task in tried)
    if not any(hint_in(task.row, column) for task in tried):
        count = min(len(tasks), _TRIAL_TASKS)
        found = ", ".join(tasks[0].record)
        raise UserError(f"--teacher-hint {column}: none of {count} tasks has text in that column (found: {found}).")
    return True


def try_tasks(splits: dict[str, TaskSet], template: Any, config: RolloutConfig) -> None:
    """Open episodes of each split, spread over its tasks, until one has a prompt that leaves room for a reply."""
    with closing(asyncio.new_event_loop()) as loop:
        for split, tasks in splits.items():
            run_on(loop, _try_split(split, tasks, template, config))


async def _try_split(split: str, tasks: TaskSet, template: Any, config: RolloutConfig) -> None:
    count = min(len(tasks), _TRIAL_TASKS)
    errors = []
    for attempt, task in enumerate(_spread(tasks, count), 1):
        try:
            opening = await _opening_of(task, config)
            if opening.is_agent:  # It writes its own prompts, once it runs.
                from verbatim.agents.server import server_on

                server_on(config.agent_host)
                return
            conversation = Conversation(Episode(0), task.row, (), opening, template, config)
        except UserError as error:
            errors.append(error)
            if len(errors) == attempt == min(count, _TRIAL_FAILURES):
                raise UserError(f"{task.env_name} cannot start an episode: {errors[0]}") from None
            continue
        # In a single message or a raw prompt, a result goes on in the reply, in no form of the template's.
        if not (config.single_message or conversation.is_raw):
            template.check_round_trip(opening.messages, opening.tools, config.retokenize)
        if conversation.has_room:
            return
    raise UserError(
        f"none of {count} {split} prompts leaves room for a reply in {config.max_context_tokens} tokens. "
        "Raise --max-context-tokens."
    )


async def _opening_of(task: Task, config: RolloutConfig) -> Opening:
    env = worker_for(task.env_class, config.env_timeout, config.env_processes)
    try:
        await env.open(task.make_env)
        return await env.call(reset_env, task.row)
    finally:
        with suppress(UserError):
            await env.close()


def _spread(tasks: TaskSet, most: int) -> Iterator[Task]:
    count = min(len(tasks), most)
    return (tasks[number * len(tasks) // count] for number in range(count))


def notes_on_data(splits: dict[str, TaskSet], env: str | None, data: Any, eval_data: Any) -> Iterator[str]:
    if data and not eval_data and "eval" in splits:
        yield f"evaluation uses rows held out of {' and '.join(as_list(data))}. --eval-data evaluates on a whole file."
    if data or eval_data:
        rows_env = next(iter(splits.values()))[0].row.get("env_class")
        if rows_env and env not in (None, rows_env, "skyrl_gym"):
            yield f'--env {env} plays all rows, whatever their "env_class". Leave it out to go by that.'


def notes_on_template(template: Any, config: RolloutConfig) -> Iterator[str]:
    if not (template.end_of_turn or template.stop_strings):
        yield f"{template.name} ends a turn with text that is no token here. Only EOS and --stop end a reply."
    if not (config.retokenize or config.single_message) and (change := template.history_change()):
        yield f"in deployment {template.name} {change}, unlike here. --retokenize trains on that."
