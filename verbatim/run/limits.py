"""The limits on tokens. None that the user did not choose may decide the reward."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from episode import Episode
from verbatim.model_files import load_config, longest_context, longrope_switch, positions_of
from verbatim.run.record import Record
from verbatim.sampling.conversation import RolloutConfig
from verbatim.user_error import UserError

DEFAULT_CONTEXT_TOKENS = 4096


def context_tokens(args: argparse.Namespace, model: Path, saved: Record | None = None) -> int:
    """The most tokens in a prompt and its reply. By default it grows by --max-turn-tokens, within the model's own."""
    config = load_config(model)
    positions = positions_of(config)
    asked = args.max_context_tokens
    if asked and positions and asked > positions:
        raise UserError(f"--max-context-tokens {asked} is more than the model's {positions} positions.")
    default = DEFAULT_CONTEXT_TOKENS + (vars(args).get("max_turn_tokens") or 0)
    if saved and _has_limits_of(saved, args):
        default = saved.context_tokens or default
    context = asked or min(default, longest_context(config) or default)
    switch = longrope_switch(config)
    if switch and context > switch:
        raise UserError(
            f"the context has {context} tokens, and past {switch} this model's LongRoPE gives all tokens of a batch "
            f"other rotations, so a token could not be trained as it was sampled. Pass --max-context-tokens {switch}."
        )
    return context


def refuse_conflict(args: argparse.Namespace, saved: Record | None) -> None:
    reply, context = args.max_turn_tokens, args.max_context_tokens
    if reply and context and reply > context and not (saved and _has_limits_of(saved, args)):
        raise UserError(
            f"--max-turn-tokens {reply} is more than --max-context-tokens {context}, which holds the prompt and the "
            "reply. Raise the second, or leave one of them out."
        )


def notes_on(config: RolloutConfig) -> Iterator[str]:
    if (config.max_turn_tokens or 0) >= config.max_context_tokens:
        yield f"the context has {config.max_context_tokens:,} tokens, so no reply can reach --max-turn-tokens."


def refuse_cut_by_default(episodes: list[Episode], context: int, model: Path) -> None:
    """Stop if a `context` that was not typed has cut most replies, or has ended most episodes."""
    played = [episode for episode in episodes if episode.usable]
    replies = [turn for episode in played for turn in episode.turns if not turn.given]
    cut = [turn for turn in replies if turn.finish_reason == "length" and turn.ids.length >= context]
    ended = [episode for episode in played if episode.stop_reason == "context" and not episode.has_own_context]
    if len(cut) > len(replies) / 2:
        problem = f"{len(cut)} of the first {len(replies)} replies were cut"
    elif len(ended) > len(played) / 2:
        problem = f"{len(ended)} of the first {len(played)} episodes were ended"
    else:
        return
    if context == longest_context(load_config(model)):
        cause = f"the model's own context of {context:,} tokens, which no flag can raise"
        remedy = "Use a model with a longer one, or set a lower --max-turn-tokens."
    else:
        cause = f"the default context of {context:,} tokens"
        remedy = f"Give replies more room, as with --max-turn-tokens {2 * DEFAULT_CONTEXT_TOKENS}, or the whole "
        remedy += "episode with --max-context-tokens."
    raise UserError(
        f"{problem} by {cause}, so that limit would decide the reward. {remedy} "
        f"To go on as it is, pass --max-context-tokens {context}."
    )


def _has_limits_of(saved: Record, args: argparse.Namespace) -> bool:
    return all(saved.flags.get(name) == vars(args).get(name) for name in ("max_turn_tokens", "max_context_tokens"))
