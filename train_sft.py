"""A supervised warm start, through the same template, prefix tree and policy as train_grpo.py.

python train_sft.py --data conversations.jsonl --out runs/sft
python train_sft.py --data runs/first/episodes --min-reward 1 --out runs/sft
python train_grpo.py --model runs/sft/model --env gsm8k
"""

import argparse
import math
from statistics import fmean
from typing import TYPE_CHECKING

from chat_template import ChatTemplate
from checkpoint import TrainingRun
from episode import Episode
from verbatim.console import say
from verbatim.data.supervised import Conversations, MixedConversations, load_conversations
from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags
from verbatim.user_error import run_script

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from torch import Tensor

    from verbatim.training.policy import Policy


# fmt: off
def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    add = parser.add_argument_group("data").add_argument
    add("--data", action=shared_flags.Sources,
        help="The conversations: files, Hub data sets, or the episodes/ folders of runs.")
    add("--eval-data", action=shared_flags.Sources,
        help="Sets of conversations to evaluate on, each reported by its name. "
             "If not given, a part of --data is held out.")
    shared_flags.add_data_flags(add)
    add("--eval-tasks", type=shared_flags.COUNT, default=256,
        help="Evaluate on at most this many conversations of each set.")
    add("--min-reward", type=float,
        help="Keep only the logged episodes that earned at least this much.")
    add("--train-on", choices=["all", "last"], default="all",
        help="Which of a conversation's assistant messages are trained.")
    add("--prompts-per-step", type=shared_flags.COUNT, default=32,
        help="The number of conversations in a step, over all ranks.")
    add("--max-context-tokens", type=shared_flags.COUNT,
        help="Skip conversations that are longer. If not given, it is 4096, or the model's limit if that is lower.")
    shared_flags.add_optimizer_flags(parser, lr=1e-5)
    shared_flags.add_run_flags(parser)
    args = parser.parse_args(argv)
    if not args.data and not args.plan:
        parser.error("the following arguments are required: --data")
    return args
# fmt: on


def mean_loss(policy: "Policy", episodes: list[Episode], learn: bool) -> tuple[float, int]:
    """The mean negative log-prob of the assistant's tokens, and how many tokens were computed for it."""
    from verbatim.training.token_batch import TokenBatch

    batch = TokenBatch(episodes)

    def loss(logprobs: "Tensor", entropy: "Tensor", tokens: "Tensor") -> "Tensor":
        return -logprobs.sum() / batch.size

    scores = policy.score(batch.turns(batch.everything), batch.size, loss if learn else None)
    return -float(scores.outputs.mean()), scores.computed_tokens


def _learn(args: argparse.Namespace, step: int, episodes: list[Episode], policy: "Policy") -> dict[str, float]:
    from update import lr_factor

    lr = args.lr * lr_factor(step, args.steps, args.lr_warmup_steps, args.lr_schedule)
    metrics = {"policy/lr": lr, "episode/skipped": args.prompts_per_step - len(episodes)}
    if episodes:
        metrics["train/loss"], metrics["tokens/computed"] = mean_loss(policy, episodes, learn=True)
        grad_norm = policy.step(lr, args.weight_decay, args.max_grad_norm)
        metrics["policy/grad_norm"] = grad_norm
        metrics["policy/skipped_updates"] = 0 if math.isfinite(grad_norm) else 1
    return metrics


def _evaluation_sets(held_out: Conversations | MixedConversations | None, size: int) -> dict[str, list[Episode]]:
    if held_out is None:
        return {}
    if isinstance(held_out, MixedConversations):
        return {name: one.sample(size) for name, one in held_out.sets.items()}
    return {held_out.source: held_out.sample(size)}


def _evaluate(policy: "Policy", sets: dict[str, list[Episode]]) -> dict[str, float]:
    """The mean loss over the tokens of all sets, and where there are several, that of each."""
    losses = {}
    token_counts = []
    for name, episodes in sets.items():
        losses[f"eval/data/{name}/loss"], _ = mean_loss(policy, episodes, learn=False)
        token_counts.append(sum(episode.sampled_tokens for episode in episodes))
    metrics = {"eval/loss": fmean(losses.values(), token_counts)}
    if len(sets) > 1:
        metrics |= losses
    return metrics


def train(args: argparse.Namespace) -> int:
    """Run or resume the training that the flags describe. Returns the exit status."""
    from update import make_optimizer
    from verbatim.hardware import keep_freed_memory
    from verbatim.ranks import Ranks
    from verbatim.run.plan import print_plan, settle_memory_flags
    from verbatim.run.setup import Setup
    from verbatim.training.policy import Policy

    if args.plan:
        return print_plan(args)
    shared_flags.check_data_flags(args)
    shared_flags.check_run_flags(args)
    keep_freed_memory()
    ranks = Ranks()
    settle_memory_flags(args, ranks)
    setup = Setup(args, ranks, args.model, ChatTemplate, args.sequence_parallel)
    data, held_out = load_conversations(args, setup.template, setup.max_context_tokens, setup.data_record)
    with TrainingRun(setup, "train_sft") as run:
        setup.template.now = run.folder.started

        say(f"{args.model} on {ranks.count} x {ranks.device.type}, {len(data):,} train conversations")
        for note in setup.data_record.notes:
            say(f"note: {note}")
        config = setup.model_config(make_optimizer)
        policy = Policy(config, ranks, lora_rank=args.lora_rank, lora_alpha=args.lora_alpha, seed=args.seed)
        eval_sets = _evaluation_sets(held_out, args.eval_tasks)

        with run.resumed({"policy": policy}, evaluate=lambda: ([], _evaluate(policy, eval_sets))) as steps:
            for step in steps:
                episodes = data.batch(args.seed, step, args.prompts_per_step)
                with steps.timed("update"):
                    metrics = _learn(args, step, episodes, policy)
                steps.learned(step, metrics)
                steps.finish()  # Evaluate, log and save.
    return run.exit_status


def main(argv: list[str] | None = None) -> int:
    quiet_libraries()
    return train(parse(argv))


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
