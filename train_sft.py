"""A supervised warm start, through the same template, prefix tree and policy as train_grpo.py.

python train_sft.py --data conversations.jsonl --out runs/sft
python train_sft.py --data runs/first/episodes --min-reward 1 --out runs/sft
python train_grpo.py --model runs/sft/model --env gsm8k
"""

import argparse
import math
from typing import TYPE_CHECKING

from chat_template import ChatTemplate
from checkpoint import Checkpoints
from episode import Episode
from verbatim.console import say
from verbatim.data.supervised import load_conversations
from verbatim.data.tasks import content_hash
from verbatim.model_files import quiet_libraries
from verbatim.run import resume, shared_flags
from verbatim.run.metrics import held_out_loss
from verbatim.run.shared_flags import Kind
from verbatim.user_error import Stopped, run_script

# What needs torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from torch import Tensor

    from verbatim.training.policy import Policy

_CHECKED_CONVERSATIONS = 128  # Under LoRA, this many are searched for tokens that it cannot teach.


# fmt: off
def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = shared_flags.make_parser(__doc__)
    shared_flags.add_model_flags(parser)
    shared_flags.add_template_flags(parser)
    add = parser.group("data")
    add("--data", action=shared_flags.Sources,
        help="The conversations: files, Hub data sets, or the episodes/ folders of runs.")
    shared_flags.add_data_flags(add)
    add("--min-reward", type=float,
        help="Keep only the logged episodes that earned at least this much.")
    add("--train-on", kind=Kind.BOTH, choices=["all", "last"], default="all",
        help="Which of a conversation's assistant messages are trained.")
    add("--prompts-per-step", type=shared_flags.COUNT, default=32,
        help="The number of conversations in a step, over all ranks.")
    add("--max-context-tokens", kind=Kind.BOTH, type=shared_flags.COUNT,
        help="Skip conversations that are longer. If not given, it is 4096, or the model's limit if that is lower.")

    add = parser.group("evaluation")
    add("--eval-data", kind=Kind.BOTH, action=shared_flags.Sources,
        help="Sets of conversations to evaluate on, each reported by its name. "
             "If not given, a part of --data is held out.")
    add("--eval-tasks", kind=Kind.MEASURES, type=shared_flags.COUNT, default=256,
        help="Evaluate on at most this many conversations of each set.")
    shared_flags.add_optimizer_flags(parser, lr=1e-5)
    shared_flags.add_run_flags(parser)
    parser.put_first("--model --data --out --steps --prompts-per-step --lr --lora-rank --train-on --wandb-project")
    args = parser.parse_args(argv)
    if saved := resume.saved_run(args.out, None, "train_sft"):
        resume.inherit(args, saved, resume.flags_to_inherit(args, saved, is_whole="data" in args.given))
    if not args.data and not args.plan:
        parser.error("the following arguments are required: --data")
    return args
# fmt: on


def mean_loss(policy: "Policy", episodes: list[Episode]) -> tuple[float, int]:
    """The mean negative log-prob of the assistant's tokens, and how many tokens its backward pass computed."""
    from verbatim.training.token_batch import TokenBatch

    batch = TokenBatch(episodes)

    def loss(logprobs: "Tensor", entropy: "Tensor", tokens: "Tensor") -> "Tensor":
        return -logprobs.sum() / batch.size

    scores = policy.score(batch.turns(batch.everything), batch.size, loss)
    return -float(scores.outputs.mean()), scores.computed_tokens


def _learn(args: argparse.Namespace, step: int, episodes: list[Episode], policy: "Policy") -> dict[str, float]:
    from update import lr_factor

    lr = args.lr * lr_factor(step, args.steps, args.lr_warmup_steps, args.lr_schedule)
    metrics = {"policy/lr": lr, "episode/skipped": args.prompts_per_step - len(episodes)}
    if episodes:
        metrics["train/loss"], metrics["tokens/computed"] = mean_loss(policy, episodes)
        grad_norm = policy.step(lr, args.weight_decay, args.max_grad_norm)
        metrics["policy/grad_norm"] = grad_norm
        metrics["policy/skipped_updates"] = 0 if math.isfinite(grad_norm) else 1
    return metrics


def train(args: argparse.Namespace) -> None:
    """Run or resume the training that the flags describe."""
    from update import make_optimizer
    from verbatim.run.training import Training
    from verbatim.training.lora import check_can_write
    from verbatim.training.policy import Policy

    with Training(args, "train_sft", ChatTemplate, Checkpoints) as run:
        inputs = run.inputs
        config = inputs.model_config(make_optimizer)
        data, eval_sets = run.ranks.main_first(
            lambda: load_conversations(args, inputs.template, inputs.max_context_tokens, inputs.data_record)
        )
        if args.lora_rank:
            sample = data.batch(args.seed, 1, _CHECKED_CONVERSATIONS)
            trained_ids = {id for episode in sample for turn in episode.turns for id in turn.sampled_ids}
            check_can_write(inputs.model_folder, inputs.template, trained_ids)
        turns = [turn for episodes in eval_sets.values() for episode in episodes for turn in episode.turns]
        evaluated = [content_hash([turn.prompt_ids, turn.sampled_ids]) for turn in turns]
        run.claim(model_reader=None, evaluation=content_hash(evaluated) if eval_sets else None)

        say(f"{args.model} on {run.ranks.count} x {run.ranks.device.type}, {len(data):,} train conversations")
        for note in inputs.data_record.notes:
            say(f"note: {note}")
        policy = Policy(config, run.ranks, lora_rank=args.lora_rank, lora_alpha=args.lora_alpha, seed=args.seed)
        run.resume({"policy": policy}, lambda: ([], held_out_loss(policy, eval_sets) | inputs.data_record.labels()))
        for step in run.steps():
            episodes = data.batch(args.seed, step, args.prompts_per_step)
            with run.timed("update"):
                metrics = _learn(args, step, episodes, policy)
            run.learned(metrics)
            run.finish({})  # Evaluate, log and save.


def main(argv: list[str] | None = None) -> int:
    quiet_libraries()
    args = parse(argv)
    shared_flags.check_data_flags(args)
    shared_flags.check_run_flags(args)
    if args.plan:
        from verbatim.run.plan import print_plan

        return print_plan(args)
    try:
        train(args)
    except Stopped as stop:
        return stop.status
    return 0


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
