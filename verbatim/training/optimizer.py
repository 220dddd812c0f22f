"""Scheduling, moving and saving any torch optimizer, whatever state it keeps and whenever it makes it.

`update.make_optimizer` gives one optimizer, or a list of them for different weights.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_map_with_path

from verbatim.console import say
from verbatim.ranks import Ranks
from verbatim.training.offload import HOST, HostCopies, on_host
from verbatim.user_error import UserError

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SET_EACH_STEP = ("params", "lr", "weight_decay", "follows_weight_decay")


class ManagedOptimizer:
    """What `make_optimizer` has `made` for one model. `weights` are by their names in a checkpoint."""

    def __init__(
        self, made: Any, weights: dict[str, Any], ranks: Ranks, moments_on_host: bool, adam_settings: dict[str, Any]
    ) -> None:
        self.made = made
        self._moments_on_host = moments_on_host
        self._weights = weights
        self._ranks = ranks
        self._offloaded: set[tuple[str, str]] = set()  # Each is a name from `_states`, and a key of that state.
        self._host_copies = HostCopies()
        self._set_in_adam(adam_settings)
        self._first_groups = [dict(group) for group in self._groups()]
        self._warn_of_surprises()
        for optimizer in self._optimizers():
            if moments_on_host and type(optimizer) is not torch.optim.AdamW:
                raise UserError("--offload-optimizer works only with AdamW. Pass --offload-optimizer=false.")
            _allocate_moments(optimizer, moments_on_host)

    def step(self, lr: float, weight_decay: float) -> None:
        """A group's rate is `lr` times its `lr_scale`. It gets `weight_decay` unless it has named its own."""
        for optimizer in self._optimizers():
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
                is_inherited = group.get("weight_decay") is optimizer.defaults.get("weight_decay")
                if group.setdefault("follows_weight_decay", is_inherited):
                    group["weight_decay"] = weight_decay
            with _FinishedReductions(), implicit_replication():  # The second lets plain tensors meet sharded ones.
                if self._moments_on_host:
                    _step_weight_by_weight(optimizer)
                else:
                    optimizer.step()

    def offload(self) -> None:
        for name, state in self._states():
            for key, value in state.items():
                if any(isinstance(leaf, Tensor) and leaf.device != HOST for leaf in tree_leaves(value)):
                    self._offloaded.add((name, key))
                    state[key] = self._on_host((name, key), value)

    def onload(self) -> None:
        """Only what was on the device goes back there. Most optimizers keep their count of steps on the host."""
        states = dict(self._states())
        for name, key in self._offloaded:
            states[name][key] = tree_map_only(Tensor, lambda tensor: tensor.to(self._ranks.device), states[name][key])
        self._offloaded.clear()

    def tensors(self) -> dict[str, Tensor]:
        """Its state, by name. A checkpoint is loaded into these same tensors."""
        tensors: dict[str, Tensor] = {}
        self._describe_state(tensors)
        return tensors

    def layout(self) -> dict[str, Any]:
        """For a checkpoint's manifest: the form of its state, and the values that are no tensors. All ranks call it."""
        tensors: dict[str, Tensor] = {}
        state = self._describe_state(tensors)
        is_local = any(name.endswith(self._rank_suffix) for name in tensors)
        states = self._ranks.gather(state) if is_local else [state]
        return {"class": self._class_name(), "is_local": is_local, "states": states}

    def prepare(self, layout: dict[str, Any] | None) -> None:
        """Give it the state that `layout` describes, with empty tensors. Earlier releases saved none, and had AdamW."""
        saved_class = layout["class"] if layout else "AdamW"
        if saved_class != self._class_name():
            raise UserError(
                f"the checkpoint's optimizer is {saved_class}, and make_optimizer now gives {self._class_name()}. "
                "Restore it, or start a new run from an export of the checkpoint."
            )
        if layout is None:
            return
        if layout["is_local"] and len(layout["states"]) != self._ranks.count:
            raise UserError(f"the optimizer keeps state for each rank, so resume on {len(layout['states'])} of them.")
        saved = layout["states"][self._ranks.rank if layout["is_local"] else 0]
        states = dict(self._states())
        for name in saved.keys() - states.keys():
            raise UserError(f"the checkpoint's optimizer has state for {name}, and the one of make_optimizer has none.")
        for name, state in states.items():
            like = self._weights.get(name, next(iter(self._weights.values())))
            for key, form in saved.get(name, {}).items():
                state.pop(key, None)  # Its memory is needed for the new one.
                state[key] = _empty(form, like)
                if self._moments_on_host and key in _MOMENTS:
                    state[key] = on_host(state[key])

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self.made) if isinstance(self.made, list | tuple) else [self.made]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers() for group in optimizer.param_groups]

    def _class_name(self) -> str:
        return " and ".join(type(optimizer).__name__ for optimizer in self._optimizers())

    def _states(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each dict that may hold state, by name: one for each weight, and the groups, where some optimizers count."""
        names = {weight: name for name, weight in self._weights.items()}
        for optimizer in self._optimizers():
            for group in optimizer.param_groups:
                yield from ((names[weight], optimizer.state[weight]) for weight in group["params"])
            for key in optimizer.state.keys() - names.keys():
                raise UserError(f"the optimizer's state has {key!r:.60}, which is no weight. Keep it in a param group.")
        for number, group in enumerate(self._groups()):
            yield f"group-{number}", _ChangedEntries(group, self._first_groups[number])

    def _on_host(self, place: tuple[str, str], value: Any) -> Any:
        def move(path: Any, leaf: Any) -> Any:
            return self._host_copies.moved((place, path), leaf) if isinstance(leaf, Tensor) else leaf

        return tree_map_with_path(move, value)

    def _set_in_adam(self, settings: dict[str, Any]) -> None:
        """Adam and its relatives are known by their betas. Muon, for one, has an eps that means something else."""
        groups = [group for group in self._groups() if "betas" in group]
        if settings and not groups:
            raise UserError(f"--adam-{min(settings)} has no effect, since make_optimizer gives {self._class_name()}.")
        for group in groups:
            group.update(settings)

    @property
    def _rank_suffix(self) -> str:
        return f".rank-{self._ranks.rank}"

    def _describe_state(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        described: dict[str, Any] = {}
        for name, state in self._states():
            for key, value in state.items():
                is_offloaded = (name, key) in self._offloaded
                described.setdefault(name, {})[key] = self._describe(value, f"{name}.{key}", is_offloaded, tensors)
        return described

    def _describe(self, value: Any, name: str, is_offloaded: bool, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The value's form as JSON, which `_empty` reads. Its tensors go into `tensors`."""
        if value is None or isinstance(value, int | float | str):
            return {"value": value}
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            forms = [[key, self._describe(item, f"{name}.{key}", is_offloaded, tensors)] for key, item in items]
            return {"items": forms, "is_dict": isinstance(value, dict)}
        if not isinstance(value, Tensor):
            raise UserError(
                f"the optimizer's {name} cannot be saved. Keep tensors and numbers there, not {value!r:.60}."
            )

        form: dict[str, Any] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, DTensor):
            form["shard_dim"] = getattr(value.placements[-1], "dim", None)
        else:
            form["on_host"] = value.device == HOST and not is_offloaded
            if value.dim():  # It is not sharded like a weight, so each rank may hold other values.
                name += self._rank_suffix
        tensors[name] = value if value.dim() else value.view(1)  # A checkpoint needs at least one dimension.
        return form

    def _warn_of_surprises(self) -> None:
        held = {weight for group in self._groups() for weight in group["params"]}
        left_out = [name for name, weight in self._weights.items() if weight not in held]
        if left_out:
            say(f"warning: make_optimizer leaves {len(left_out)} weights untrained, such as {left_out[0]}.")
        for optimizer in self._optimizers():
            if len({group.get("lr") for group in optimizer.param_groups if "lr_scale" not in group}) > 1:
                say('warning: --lr replaces the "lr" of every group. Give a group "lr_scale" to make its rate differ.')


class _FinishedReductions(TorchFunctionMode):
    """Completes each sum or norm over the ranks at once. torch's Adafactor, for one, fails on a rank's part of one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, DTensor) and any(placement.is_partial() for placement in result.placements):
            return result.redistribute(
                placements=[Replicate() if one.is_partial() else one for one in result.placements]
            )
        return result


class _ChangedEntries(dict[str, Any]):
    """The entries of a parameter group that its optimizer has changed. A write goes to the group too."""

    def __init__(self, group: dict[str, Any], first: dict[str, Any]) -> None:
        self._group = group
        for key, value in group.items():
            may_have_changed = value is not first.get(key) or isinstance(value, Tensor)
            if may_have_changed and key not in _SET_EACH_STEP:
                self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._group[key] = value


def _empty(form: dict[str, Any], weight: DTensor) -> Any:
    """A value of the form that `_describe` gave, on the devices of `weight`. Its tensors hold zeros."""
    if "value" in form:
        return form["value"]
    if "items" in form:
        items = {key: _empty(item, weight) for key, item in form["items"]}
        return items if form["is_dict"] else list(items.values())
    dtype = getattr(torch, form["dtype"])
    if "on_host" in form:
        return torch.zeros(form["shape"], dtype=dtype, device=HOST if form["on_host"] else weight.device)
    if form["shape"] == list(weight.shape) and form["shard_dim"] == 0:
        return torch.zeros_like(weight, dtype=dtype)
    placement = Replicate() if form["shard_dim"] is None else Shard(form["shard_dim"])
    placements = [*weight.placements[:-1], placement]
    return distributed.zeros(form["shape"], dtype=dtype, device_mesh=weight.device_mesh, placements=placements)


def _allocate_moments(optimizer: torch.optim.Optimizer, moments_on_host: bool) -> None:
    """AdamW would make its state after the first backward pass. Then a run could fit at step 1 and not at step 2."""
    if type(optimizer) is not torch.optim.AdamW:
        return
    for group in optimizer.param_groups:
        counts_on_device = group["fused"] or group["capturable"]
        moments = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
        for weight in group["params"]:
            state = optimizer.state[weight]
            for key in moments:
                state[key] = on_host(torch.zeros_like(weight)) if moments_on_host else torch.zeros_like(weight)
            state["step"] = torch.zeros((), device=weight.device if counts_on_device else HOST)


@torch.no_grad()
def _step_weight_by_weight(optimizer: torch.optim.Optimizer) -> None:
    """AdamW's step, with the moments of one weight at a time on its device. It treats each number on its own."""
    groups = optimizer.param_groups
    try:
        for group in groups:
            for weight in group["params"]:
                state = optimizer.state[weight]
                moments = {key: state[key] for key in _MOMENTS if key in state}
                state.update({key: moment.to(weight.device, non_blocking=True) for key, moment in moments.items()})
                optimizer.param_groups = [group | {"params": [weight]}]
                optimizer.step()
                for key, moment in moments.items():
                    moment._local_tensor.copy_(state[key]._local_tensor)
                state.update(moments)
    finally:
        optimizer.param_groups = groups
