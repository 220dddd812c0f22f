"""Saving, resuming and exporting. As a script, it turns any checkpoint into a Hugging Face folder:

python checkpoint.py runs/mine/checkpoints/step-000010 exported/
"""

import argparse
import hashlib
import json
import shutil
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from verbatim.console import say
from verbatim.disk import files_by_step, make_empty_folder, replace_folder
from verbatim.loading import in_start_folder
from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags
from verbatim.run.export import adapter_folder, export
from verbatim.run.record import MANIFEST_FILE, Record, read_manifest, read_metrics, record_of_checkpoint
from verbatim.templates.served import serve_command
from verbatim.user_error import UserError, first_line, run_script

if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.training.policy import Policy, ShardedModel
    from verbatim.training.sharding import ModelConfig

FILE_BYTES = 2**28  # a file passes through host memory whole


class Checkpoints:
    """A checkpoint is safetensors shards and a manifest of their hashes. Nothing in it is pickled.

    The data's order, the seeds and the learning rate are functions of the step, and need no saving.
    """

    def __init__(self, run: Path, ranks: "Ranks", keep: int = 2, keep_best: bool = False) -> None:
        with in_start_folder():
            self.folder = run.absolute() / "checkpoints"
        self._typed_run = run
        self._damaged: list[Path] = []  # those that `newest` passed over
        self.ranks = ranks
        self.keep = keep  # -1 keeps all.
        self._keeps_best = keep_best
        self.notes: dict[str, Any] = {}  # More entries for the manifest of the next save. `load` reads them back.

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        return list(files_by_step(self.folder, "step"))

    def newest(self, last_step: int) -> int:
        """The step to resume after: that of the newest sound checkpoint, or 0 if the run never saved one."""
        self._damaged = []
        for step in reversed(self.ranks.on_main(self.steps)):
            problem = self.damage(step)
            if problem:
                say(f"warning: {self._shown(step)} is damaged: {problem}.")
                self._damaged.append(self.path(step))
                continue
            if step > last_step:
                raise UserError(f"the run is already at step {step}, past --steps {last_step}. Raise that to go on.")
            return step
        run = self.folder.parent
        saved_before = self.ranks.on_main(lambda: (run / "model").exists() or Record.read(run).has_saved)
        if self._damaged or saved_before:
            raise UserError(
                f"{self._typed_run / 'checkpoints'} has no sound checkpoint to resume, though the run has saved one. "
                "Put one back, or choose another --out to start again."
            )
        return 0

    def is_best(self, step: int) -> bool:
        """For --keep-best: whether the step's logged evaluation beats that of every checkpoint that is comparable."""
        return self._keeps_best and self.ranks.on_main(lambda: step in self._best_of([*self.steps(), step]))

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, or None if it is sound."""
        try:
            manifest = json.loads((self.path(step) / MANIFEST_FILE).read_text())
            expected = dict(manifest["sha256"])
        except (OSError, ValueError, LookupError, TypeError):
            expected = {}
        found = self._hashes(self.path(step))  # before any return, since all ranks must take part
        if not expected:
            return f"{MANIFEST_FILE} is unreadable"
        for name in sorted(expected | found):
            if expected.get(name) != found.get(name):
                return f"{name} is missing or changed"
        return None

    def save(self, step: int, models: Mapping[str, "ShardedModel"]) -> None:
        """Write aside, rename, and only then prune: a kill or a full disk at any point leaves the last one whole."""
        import torch.distributed.checkpoint as dcp

        self._set_damaged_aside()
        aside = self.folder / "partial"
        state = _state(models)
        layouts = {role: model.managed_optimizer.layout() for role, model in models.items() if model.managed_optimizer}
        # Weights that have become NaN are saved to be looked at, but must not push out the last sound ones.
        is_finite = all(self.ranks.gather(_is_finite_here(state)))
        file_of = {}  # the number of the file that each tensor goes in
        total_bytes = 0
        for name, tensor in state.items():
            file_of[name] = 1 + total_bytes // (FILE_BYTES * self.ranks.count)
            total_bytes += tensor.nbytes
        for of_rank in self.ranks.gather(file_of):  # An optimizer may have tensors that only one rank holds.
            file_of = of_rank | file_of
        try:
            self.ranks.on_main(lambda: make_empty_folder(aside))
            writer = dcp.HuggingFaceStorageWriter(str(aside), file_of, save_distributed=True)
            dcp.save(state, storage_writer=writer, process_group=self.ranks.host_group)
            manifest = json.dumps(
                {"step": step, "sha256": self._hashes(aside), **self.notes, "optimizers": layouts}, indent=2
            )
            self.ranks.on_main(lambda: self._publish(aside, step, manifest, prune=is_finite))
        except (OSError, dcp.CheckpointException) as error:
            shutil.rmtree(aside, ignore_errors=True)
            raise UserError(
                f"cannot save {self._shown(step)} ({total_bytes / 2**30:.2f} GiB): {_cause(error)}. "
                "Earlier checkpoints are untouched. Make room, then run the same command to resume."
            ) from None

    def save_if_new(self, step: int, models: Mapping[str, "ShardedModel"]) -> None:
        self._set_damaged_aside()
        if step and step not in self.ranks.on_main(self.steps):
            self.save(step, models)

    def load(self, step: int, models: Mapping[str, "ShardedModel"]) -> None:
        """Works for any number of ranks: each reads the slices that it now owns."""
        import torch.distributed.checkpoint as dcp

        manifest = read_manifest(self.path(step))
        for role, model in models.items():
            if model.managed_optimizer:
                model.managed_optimizer.prepare(manifest.get("optimizers", {}).get(role))
        reader = dcp.HuggingFaceStorageReader(str(self.path(step)))
        try:
            dcp.load(_state(models), storage_reader=reader, process_group=self.ranks.host_group)
        except dcp.CheckpointException as error:
            raise UserError(f"{self._shown(step)} does not fit the model: {_cause(error)}") from None
        self.notes = {name: value for name, value in manifest.items() if name not in ("step", "sha256", "optimizers")}
        self._set_damaged_aside()

    def name_the_best(self) -> None:
        best = self.ranks.on_main(lambda: self._best_of(self.steps()))
        if best:
            say(f"the best evaluation is that of {self._shown(best[-1])}, which checkpoint.py can export")
        for earlier in best[:-1]:
            say(f"{self._shown(earlier)} is kept too: it was the best before a change to what is evaluated")

    def _best_of(self, steps: list[int]) -> list[int]:
        """For --keep-best: the best step of each stretch of the run whose evaluations can be compared, in order.

        Of steps that score the same, it is the earliest.
        """
        if not self._keeps_best:
            return []
        run = self.folder.parent
        record = Record.read(run)
        stretches: dict[int, dict[int, float]] = {}  # Each has its scores by step.
        rows = {row["step"]: row for row in read_metrics(run)}
        lowest = min([0, *(row.get("eval/reward_min") or 0 for row in rows.values())])
        for step in sorted(rows.keys() & steps):
            score = _score(rows[step], record.at(step).flags, lowest)
            if score is not None:
                stretch = bisect_left(record.evaluation_breaks, step)
                stretches.setdefault(stretch, {})[step] = score
        return [max(scores, key=scores.__getitem__) for scores in stretches.values()]

    def _shown(self, step: int) -> Path:
        """A checkpoint's path for a message, with the run's folder as the user typed it."""
        return self._typed_run / "checkpoints" / self.path(step).name

    def _set_damaged_aside(self) -> None:
        """Once they are renamed, they are not lost, and do not count among the ones to keep."""
        for path in self._damaged:
            self.ranks.on_main(partial(replace_folder, path, path.with_suffix(".damaged")))
        self._damaged = []

    def _publish(self, aside: Path, step: int, manifest: str, prune: bool) -> None:
        (aside / MANIFEST_FILE).write_text(manifest)
        replace_folder(aside, self.path(step))
        record = Record.read(self.folder.parent)
        if not record.has_saved:  # If its checkpoints go, the run must not be taken for one that was killed early.
            record.has_saved = True
            record.write()
        if not prune:
            say(f"warning: {self._shown(step)} is not finite, so all earlier checkpoints are kept.")
            return
        if self.keep < 0:
            return
        best = self._best_of(self.steps())
        for old in self.steps()[: -self.keep]:
            if old in best:
                continue
            shutil.rmtree(self.path(old).rename(aside))  # renamed first, so that a kill leaves no half of one

    def _hashes(self, folder: Path) -> dict[str, str]:
        """The hash of each file, by name. The ranks share out the reading."""
        paths = self.ranks.on_main(lambda: sorted(folder.glob("*.safetensors")))
        own = {}
        for path in paths[self.ranks.rank :: self.ranks.count]:
            with path.open("rb") as file:
                own[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        hashes = {}
        for part in self.ranks.gather(own):
            hashes.update(part)
        return hashes


def _score(row: dict[str, Any], flags: dict[str, Any], lowest_reward: float) -> float | None:
    """How good a step's evaluation was, where higher is better. It is None if the step had none.

    It is over all of the tasks, so that an evaluation gains nothing when its hard ones fail.
    """
    unscored = row.get("eval/unscored", 0)
    is_distilling = flags.get("advantage") == "none"  # Its rewards are not trained.
    if row.get("eval/reward") is not None and not is_distilling:
        return (1 - unscored) * row["eval/reward"] + unscored * lowest_reward
    cost = row.get("eval/teacher_kl" if is_distilling else "eval/loss")
    return None if cost is None else -cost / (1 - unscored)


def _state(models: Mapping[str, "ShardedModel"]) -> dict[str, Any]:
    state = {}
    for role, model in models.items():
        for name, tensor in model.state().items():
            state[f"{role}.{name}"] = tensor
    return state


def _is_finite_here(state: dict[str, Any]) -> bool:
    for tensor in state.values():
        own_part = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if not own_part.isfinite().all():
            return False
    return True


def _cause(error: BaseException) -> str:
    """torch wraps each rank's exception with its stack. This gives the first rank's own message."""
    failures = getattr(error, "failures", None)
    if failures:
        error, _stack = next(iter(failures.values()))
    return first_line(error)


def _check_unused(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} already holds files. Choose a new folder.")


def load_policy(
    path: Path, record: Record, config: "ModelConfig", ranks: "Ranks", temperature: float = 1.0
) -> "Policy":
    """The policy of a checkpoint, or of a LoRA run's model/. `config` is for the model that the run started from."""
    from safetensors.torch import load_file

    from verbatim.training.policy import Policy

    policy = Policy(config, ranks, temperature, record.flags["lora_rank"], record.flags["lora_alpha"])
    if path.name == "model":
        policy.load_adapter(load_file(adapter_folder(path) / "adapter_model.safetensors"))
        return policy
    _, step = record_of_checkpoint(path)
    checkpoints = Checkpoints(record.folder, ranks)
    if problem := checkpoints.damage(step):
        raise UserError(f"{path} is damaged: {problem}.")
    checkpoints.load(step, {"policy": policy})
    return policy


def export_checkpoint(checkpoint: Path, target: Path, model: str | None = None) -> ChatTemplate:
    """Write it as a Hugging Face folder. `model` is the one that its run started from, if that has moved."""
    import torch

    from verbatim.ranks import Ranks
    from verbatim.run.inputs import Inputs
    from verbatim.training.sharding import ModelConfig

    record, _ = record_of_checkpoint(checkpoint)
    flags = argparse.Namespace(**record.flags)
    folder = target.resolve()
    _check_unused(folder)
    if flags.lora_rank:
        _check_unused(adapter_folder(folder))

    inputs = Inputs(flags, Ranks(), ChatTemplate, record, model or flags.model)
    inputs.checked_revision("model", "the LoRA adapter" if flags.lora_rank else None)
    inputs.use_template_of(record)
    policy = load_policy(checkpoint.resolve(), record, ModelConfig(inputs.model_folder, torch.float32), inputs.ranks)
    export(folder, policy, inputs.template, model or flags.model, record.folder)
    return inputs.template


def main(argv: list[str] | None = None) -> None:
    parser = shared_flags.make_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="A folder such as RUN/checkpoints/step-000010.")
    parser.add_argument("folder", type=Path, help="A new folder for the model. A LoRA adapter goes beside it.")
    parser.add_argument("--model", help="The model that the run started from, if it has moved since.")
    args = parser.parse_args(argv)
    quiet_libraries()
    template = export_checkpoint(args.checkpoint, args.folder, args.model)
    say(f"wrote {args.folder}")
    say(f"to serve it: {serve_command(template, args.folder)}")


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
