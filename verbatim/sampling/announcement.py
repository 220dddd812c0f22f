"""Saying what is about to be sampled, and what about it may surprise."""

from argparse import Namespace
from typing import Any

from envs.mixing import as_list
from verbatim.console import say


def announce(collector: Any) -> None:
    """`collector` is rollout.py's Collector."""
    args = collector.args
    dtype = str(collector.dtype).removeprefix("torch.")
    devices = f"{collector.ranks.count} x {collector.ranks.device.type}"
    counts = " and ".join(f"{len(collector.tasks[split]):,} {split}" for split in collector.splits)
    say(f"{args.model} in {dtype} on {devices}, {collector.engine_name} engine, {counts} tasks")

    for note in collector.data_record.notes:
        say(f"note: {note}")
    if args.engine == "auto" and collector.engine_name != "vllm":
        say("note: vLLM is not installed, so the slower transformers engine samples.")
    _note_data(args, collector.tasks, collector.splits[0])
    _note_template(args, collector.template)


def _note_data(args: Namespace, tasks: dict[str, Any], first_split: str) -> None:
    if args.data and not args.eval_data and "eval" in tasks:
        sources = " and ".join(as_list(args.data))
        say(f"note: evaluation uses rows held out of {sources}. --eval-data evaluates on a whole file.")
    if args.data or args.eval_data:
        rows_env = tasks[first_split][0].row.get("env_class")
        if rows_env and args.env not in (None, rows_env, "skyrl_gym"):
            say(f'note: --env {args.env} plays all rows, whatever their "env_class". Leave it out to go by that.')


def _note_template(args: Namespace, template: Any) -> None:
    if not template.end_of_turn:
        say(f"note: {template.name} ends a turn with text that is no token here. Only EOS and --stop end a reply.")
    if not (args.retokenize or args.single_message):
        change = template.history_change()
        if change:
            say(f"note: in deployment {template.name} {change}, unlike here. --retokenize trains on that.")
