"""Which flags may differ when a run is resumed, and the record of those that --allow-changes has let change."""

import os
from typing import Any

from envs.mixing import as_list
from verbatim.run.shared_flags import is_finite

Flags = dict[str, Any]

# These say how long, how fast or how visibly a run goes. All others decide what it learns.
MAY_CHANGE = {
    *("out", "steps", "save_every", "keep_checkpoints", "keep_best", "log_episodes", "wandb_project", "allow_changes"),
    *("eval_every", "eval_tasks", "eval_samples", "eval_temperature", "eval_top_p", "eval_pass_reward"),
    *("engine_kwargs", "max_step_attempts", "step_retry_seconds", "max_running_episodes", "skip_bad_rows"),
    *("engine", "tensor_parallel", "gpu_memory_fraction", "cpu_kv_cache_gib", "batched", "max_logprob_gap"),
    *("micro_batch_tokens", "activation_checkpointing", "hybrid_shard", "offload"),
    *("agent_host", "env_timeout", "env_processes", "reward_model_url", "reward_model_timeout"),
}
# Evaluations from before and after a change to one of these cannot be compared.
_DECIDE_EVALUATION = {
    *("env", "env_kwargs", "reward_weights", "reward_model", "reward_model_weight", "teacher", "train_on"),
    *("eval_data", "eval_tasks", "eval_temperature", "eval_top_p"),
    *("max_turns", "max_turn_tokens", "max_context_tokens", "temperature", "stop", "retokenize", "single_message"),
    *("chat_template", "chat_template_kwargs", "tool_format", "processor_kwargs", "raw_prompts"),
}
TEMPLATE_TEXT = "chat_template_text"  # The record lists a change to the template's text as if it were a flag.


def changed_flags(old: Flags, new: Flags) -> list[str]:
    """The flags that differ, among those that decide what a run learns."""
    changed = [name for name in new if name not in MAY_CHANGE and differ(old.get(name), new[name])]
    # Without --eval-data, turning evaluation on or off decides whether rows of --data are held out.
    evaluates_on_held_out_rows = new["data"] and not new["eval_data"]
    if evaluates_on_held_out_rows and bool(old["eval_every"]) != bool(new["eval_every"]):
        changed.append("eval_every")
    return changed


def why_fixed(name: str, old: Flags, new: Flags) -> str | None:
    """Why a flag that differs cannot change even with --allow-changes, or None if it can."""
    if name in ("model", "lora_rank", "lora_alpha"):
        return "the checkpoint's weights depend on it"
    if name == "advantage" and "gae" in (old[name], new[name]):
        return "it would add or remove the critic"
    if name in ("max_staleness", "prompts_per_step") and old.get("max_staleness"):
        return "the checkpoint lists the groups that were in flight"
    return None


def evaluation_differs(old: Flags, new: Flags) -> bool:
    """Whether an evaluation measures something else under the new flags. A lower rate, for one, leaves it as it is."""
    names = set(_DECIDE_EVALUATION)
    if not new["eval_data"]:
        names |= {"data", "min_reward"}  # They decide which rows can be held out.
    if "none" in (old.get("advantage"), new.get("advantage")):
        names.add("advantage")  # Distillation is judged by its KL, and all else by the reward.
    return any(differ(old.get(name), new[name]) for name in names if name in new)


def holds_out_trained_rows(old: Flags, new: Flags) -> bool:
    """Whether the new flags hold rows out of a source that the old ones trained on whole."""
    if _holds_out(old) or not _holds_out(new):
        return False
    return any(not differ(before, now) for before in as_list(old["data"]) for now in as_list(new["data"]))


def _holds_out(flags: Flags) -> bool:
    return bool(flags["data"] and flags["eval_every"] and not flags["eval_data"])


def describe(name: str, old: Flags, new: Flags) -> str:
    return f"--{name.replace('_', '-')} was {old.get(name)}, now {new[name]}"


def flags_at(config: dict[str, Any], step: int) -> Flags:
    """The flags that a step of a run was taken with. `config` is the content of its config.json."""
    earlier = _since_replaced(config, step)
    return {name: earlier.get(name, value) for name, value in config["flags"].items()}


def earlier_template(config: dict[str, Any], step: int) -> str | None:
    """The text of the template that a step was taken with, or None if the run still has that one."""
    return _since_replaced(config, step).get(TEMPLATE_TEXT)


def _since_replaced(config: dict[str, Any], step: int) -> Flags:
    """The values that a step was taken with, and that a later resume changed."""
    values: Flags = {}
    for change in config.get("changes", []):
        if change["step"] >= step:
            values.setdefault(change["flag"], change["old"])
    return values


def differ(old: Any, new: Any) -> bool:
    """Two spellings of one path count as the same value."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return any(differ(old[key], new[key]) for key in old)
    if not isinstance(old, dict) and not is_finite(old):
        return False  # An older release took inf and nan. They can no longer be given, so any value may replace them.
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(differ, old, new))
    if _is_path(old) and _is_path(new):
        return not os.path.samefile(old, new)
    return old != new


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.exists(value)
