"""Saving, resuming and exporting. As a script, it turns any checkpoint into a Hugging Face folder:

python checkpoint.py runs/mine/checkpoints/step-000010 exported/
"""

import argparse
import hashlib
import json
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from verbatim.console import say
from verbatim.disk import files_by_step, make_empty_folder, replace_folder
from verbatim.loading import in_start_folder
from verbatim.model_files import check_same_weights, load_tokenizer, quiet_libraries
from verbatim.run import shared_flags
from verbatim.run.branches import run_and_step_of
from verbatim.run.export import adapter_folder, export
from verbatim.run.folder import (
    TEMPLATE_FILE,
    earlier_template,
    flags_at,
    has_saved,
    note_checkpoint,
    read_config,
    read_metrics,
    saved_revision,
)
from verbatim.templates.served import serve_command
from verbatim.user_error import UserError, first_line, restoring_stop_signals, run_script

if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.run.setup import Setup
    from verbatim.run.steps import Steps
    from verbatim.training.policy import ShardedModel

MANIFEST = "manifest.json"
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
        saved_before = self.ranks.on_main(lambda: has_saved(self.folder.parent))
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
            manifest = json.loads((self.path(step) / MANIFEST).read_text())
            expected = dict(manifest["sha256"])
        except (OSError, ValueError, LookupError, TypeError):
            expected = {}
        found = self._hashes(self.path(step))  # before any return, since all ranks must take part
        if not expected:
            return f"{MANIFEST} is unreadable"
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

        manifest = json.loads((self.path(step) / MANIFEST).read_text())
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

    def conclude(self, step: int, models: Mapping[str, Any], template: ChatTemplate, base_model: str) -> int:
        """Save a run's last step, and export the policy unless a signal cut it short. Returns the exit status."""
        run = self._typed_run
        self.save_if_new(step, models)
        signal = self.ranks.agreed_signal()
        if signal:
            say(f"stopped after step {step}. To resume, run the same command with --out {run}")
            return 128 + signal
        export(self.folder.parent / "model", models["policy"], template, base_model)
        say(f"finished: the model is in {run / 'model'}")
        say(f"to serve it: {serve_command(template, run / 'model')}")
        best = self.ranks.on_main(lambda: self._best_of(self.steps()))
        if best:
            say(f"the best evaluation is that of {self._shown(best[-1])}, which checkpoint.py can export")
        for earlier in best[:-1]:
            say(f"{self._shown(earlier)} is kept too: it was the best before a change to what is evaluated")
        return 0

    def _best_of(self, steps: list[int]) -> list[int]:
        """For --keep-best: the best step of each stretch of the run whose evaluations can be compared, in order.

        Of steps that score the same, it is the earliest.
        """
        if not self._keeps_best:
            return []
        run = self.folder.parent
        config = read_config(run)
        stretches: dict[int, dict[int, float]] = {}  # Each has its scores by step.
        rows = {row["step"]: row for row in read_metrics(run)}
        lowest = min([0, *(row.get("eval/reward_min") or 0 for row in rows.values())])
        for step in sorted(rows.keys() & steps):
            score = _score(rows[step], flags_at(config, step), lowest)
            if score is not None:
                stretch = bisect_left(config.get("evaluation_breaks", []), step)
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
        (aside / MANIFEST).write_text(manifest)
        replace_folder(aside, self.path(step))
        note_checkpoint(self.folder.parent)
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


class TrainingRun:
    """The folder, checkpoints and log of a run of train_grpo.py or train_sft.py.

    Enter it before any weights load, since it may refuse to resume. Leaving it frees the folder and the signals.
    """

    def __init__(self, setup: "Setup", script: str, need_critic: Collection[str] = ()) -> None:
        args = setup.args
        self._setup = setup
        self.folder = setup.claim_folder(script, need_critic)
        self.checkpoints = Checkpoints(self.folder.typed_path, setup.ranks, args.keep_checkpoints, args.keep_best)
        self.done = 0  # The run goes on after this step.
        self.exit_status = 0

    def __enter__(self) -> "TrainingRun":
        with ExitStack() as stack:
            stack.callback(self.folder.release)
            stack.enter_context(restoring_stop_signals())
            self.done = self.checkpoints.newest(self._setup.args.steps)
            self._ending = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._ending.close()

    @contextmanager
    def resumed(
        self, trained: Mapping[str, "ShardedModel"], evaluate: Callable[[], Any], episode_limit: int = 0
    ) -> Iterator["Steps"]:
        """The steps that remain. It loads `trained`, saves them on an error or a signal, and exports at the end."""
        from verbatim.run.log import RunLog
        from verbatim.run.steps import Schedule, Steps

        args = self._setup.args
        ranks = self._setup.ranks
        if self.done:
            self.checkpoints.load(self.done, trained)

        def count_updates() -> int:
            return sum(model.updates for model in trained.values())

        with RunLog(
            self.folder, ranks, args.steps, episode_limit, args.wandb_project, self.done
        ) as log:  # Nothing can refuse the resume any more.
            schedule = Schedule(args.steps, args.eval_every, args.save_every)
            save = partial(self.checkpoints.save_if_new, models=trained)
            steps = Steps(ranks, log, schedule, self.done, evaluate, save, count_updates, self.checkpoints.is_best)
            with steps.saving_on_stop():
                yield steps
            self.exit_status = self.checkpoints.conclude(steps.done, trained, self._setup.template, args.model)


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


def _template_at(run: Path, step: int, flags: argparse.Namespace, model_folder: Path) -> ChatTemplate:
    """The template that a step was trained with, which --allow-changes may have replaced since."""
    # The run's folder holds one template, and a model that has a second one for tools needs both.
    has_named_templates = isinstance(load_tokenizer(model_folder).chat_template, dict)
    if has_named_templates and not flags.chat_template:
        return ChatTemplate.from_flags(flags, model_folder)
    earlier = earlier_template(read_config(run), step)
    with tempfile.TemporaryDirectory() as scratch:
        file = run / TEMPLATE_FILE
        if earlier is not None:
            file = Path(scratch, TEMPLATE_FILE)
            file.write_text(earlier, encoding="utf-8")
        return ChatTemplate.from_flags(argparse.Namespace(**vars(flags) | {"chat_template": str(file)}), model_folder)


def export_checkpoint(checkpoint: Path, target: Path, model: str | None = None) -> ChatTemplate:
    """Write it as a Hugging Face folder. `model` is the one that its run started from, if that has moved."""
    import torch

    from verbatim.ranks import Ranks
    from verbatim.run.setup import Setup
    from verbatim.training.policy import Policy
    from verbatim.training.sharding import ModelConfig

    run, step = run_and_step_of(checkpoint)
    run_config = read_config(run)

    ranks = Ranks()
    checkpoints = Checkpoints(run, ranks)
    problem = checkpoints.damage(step)
    if problem:
        raise UserError(f"{checkpoint} is damaged: {problem}.")
    flags = argparse.Namespace(**{"processor_kwargs": {}, "raw_prompts": False} | flags_at(run_config, step))
    flags.model = model or flags.model
    flags.out = str(run)
    folder = target.resolve()
    _check_unused(folder)
    if flags.lora_rank:
        _check_unused(adapter_folder(folder))

    setup = Setup(flags, ranks, flags.model, ChatTemplate)
    needed_by = "the LoRA adapter" if flags.lora_rank else None
    check_same_weights(
        flags.model, saved_revision(run_config, "model"), setup.models["model"].revision(ranks), needed_by
    )
    model_folder = setup.model_folder
    template = _template_at(run, step, flags, model_folder)
    config = ModelConfig(model_folder, torch.float32)
    policy = Policy(config, ranks, lora_rank=flags.lora_rank, lora_alpha=flags.lora_alpha)
    checkpoints.load(step, {"policy": policy})
    export(folder, policy, template, flags.model)
    return template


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
