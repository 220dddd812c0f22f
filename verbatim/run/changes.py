"""Which flags may differ when a run is resumed, and the record of those that --allow-changes has let change."""

import os
from typing import Any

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


def describe(name: str, old: Flags, new: Flags) -> str:
    return f"--{name.replace('_', '-')} was {old.get(name)}, now {new[name]}"


def flags_at(config: dict[str, Any], step: int) -> Flags:
    """The flags that a step of a run was taken with. `config` is the content of its config.json."""
    flags = dict(config["flags"])
    for change in reversed(config.get("changes", [])):
        if change["step"] >= step and change["flag"] in flags:
            flags[change["flag"]] = change["old"]
    return flags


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
