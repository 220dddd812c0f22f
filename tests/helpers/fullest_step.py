"""Take the fullest step that the plan allows for, and compare torch's peak with it. It takes train_grpo.py's flags."""

import math
from dataclasses import fields

import torch
from count_memory import fullest_turns

import train_grpo
from chat_template import ChatTemplate
from update import make_optimizer
from verbatim.console import say
from verbatim.ranks import Ranks
from verbatim.run.inputs import Inputs
from verbatim.run.plan import Job, Machine, Plan
from verbatim.training.memory import GIB, MemorySettings
from verbatim.training.policy import Policy

args = train_grpo.parse()
ranks = Ranks()
inputs = Inputs(args, ranks, ChatTemplate, None, args.model)
job = Job.from_flags(args, None, ranks.count, inputs.dtype)
settings = MemorySettings(**{field.name: getattr(args, field.name) for field in fields(MemorySettings)})
planned = Plan(job, settings, Machine(ranks.count, ranks.per_node, capacity=0)).update_bytes

policy = Policy(inputs.model_config(make_optimizer), ranks, lora_rank=args.lora_rank)
turns = fullest_turns(args.micro_batch_tokens, job.context, 2 * ranks.count // args.sequence_parallel)
if torch.cuda.is_available():
    torch.cuda.reset_peak_memory_stats()
policy.score(turns, sum(turn.sampled_count for _, turn in turns), lambda logprobs, *_: logprobs.sum())
assert math.isfinite(policy.step(lr=1e-6))
if torch.cuda.is_available():
    peak = torch.cuda.max_memory_allocated()
    say(f"The plan says {planned / GIB:.1f} GiB, and the peak is {peak / GIB:.1f}.")
    assert peak < 1.1 * planned
