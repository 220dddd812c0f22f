"""Speed and memory, in one table. docs/performance.md explains it.

    python scripts/benchmark.py                   # trl, engines, lake, host and busy
    python scripts/benchmark.py host --workloads 30_turns

Where there are two sides, they take turns, first steps are left out, and figures are medians. The parts are:

    cut        the tokens that an update computes twice, which is a count and needs no model
    trl        a step, against TRL's
    engines    the transformers engine, against vLLM
    tiny       our own Python, beside a tiny model
    lake       a step of the bench's lake
    envs       slow envs, against --batched
    staleness  partial rollouts, over whole runs
    growth     ten times the episodes, and ten times the turns
    host       the host's memory and time for a step of long episodes, which needs no model
    busy       how much of such a rollout an engine in the background works, which needs no model
    endpoint   the endpoint for agents, against an ordinary env, which needs only the model's tokenizer
    images     the update on groups that share an image, against plain rows
    update     the update alone, which needs no vLLM, datasets or TRL
    save       how long a save holds up training
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.table import show

from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags
from verbatim.run.shared_flags import COUNT
from verbatim.user_error import UserError, run_script

_USUAL_PARTS = ["trl", "engines", "lake", "host", "busy"]


def _load_parts() -> dict[str, Callable[[Namespace], None]]:
    """The parts, in the order that they run. The updates come last, because this process keeps their memory."""
    from benchmarks import endpoint, host, images, races, update_alone, whole_runs

    return {
        "cut": update_alone.count_recomputed,
        "trl": races.against_trl,
        "engines": races.engines,
        "tiny": races.tiny_model,
        "lake": whole_runs.lake,
        "envs": races.slow_envs,
        "staleness": races.partial_rollouts,
        "growth": races.growth,
        "host": host.measure,
        "busy": host.measure_busy,
        "endpoint": endpoint.measure,
        "images": images.measure,
        "update": update_alone.measure,
        "save": whole_runs.save,
    }


def _parse(argv: list[str] | None) -> Namespace:
    parser = shared_flags.make_parser(__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=_USUAL_PARTS, metavar="PART", help="The parts to run.")
    add("--repeats", type=COUNT, default=3, help="How many steps to measure, after the first.")
    add("--data", default="openai/gsm8k:main", help='Rows that have a "question" and an "answer".')
    add("--trl-config", type=shared_flags.json_object, default={}, metavar="JSON", help="Settings for GRPOConfig.")
    shared_flags.add_model_flags(parser)

    add = parser.add_argument_group("host").add_argument
    add("--workloads", nargs="+", metavar="NAME", help="Run only these of the workloads in benchmarks/host.py.")
    add("--episodes", type=COUNT, default=1024, help="The episodes of a step, over all ranks.")
    add("--ranks", type=COUNT, default=8, help="How many ranks share the step. With 1, this one plays every episode.")
    add("--json", metavar="FILE", help="Also write the results to this file.")

    add = parser.add_argument_group("endpoint").add_argument
    add("--agents", type=COUNT, default=256, help="How many agents run at once.")
    add("--calls", type=COUNT, default=8, help="How many calls each agent makes.")

    add = parser.add_argument_group("images", "Only this part reads these flags and the template's.").add_argument
    add("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="It takes the place of --model.")
    shared_flags.add_template_flags(parser)
    parser.set_defaults(processor_kwargs={"do_image_splitting": False})
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    quiet_libraries()
    import torch

    from verbatim.hardware import compute_dtype

    parts = _load_parts()
    if unknown := sorted(set(args.parts) - parts.keys()):
        raise UserError(f"there is no part {unknown[0]}. Choose from: {', '.join(parts)}.")
    args.dtype = str(compute_dtype(args.dtype)).removeprefix("torch.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.dtype} on {device}, medians of {args.repeats} where two sides take turns\n")
    show("workload", "against", "result", "measured")
    show(*["---"] * 4)
    for name, part in parts.items():
        if name in args.parts:
            part(args)


if __name__ == "__main__":
    run_script(main)
