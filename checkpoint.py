"""Saving, resuming and exporting. As a script, it turns any checkpoint into a Hugging Face folder:

python checkpoint.py runs/mine/checkpoints/step-000010 exported/
"""

import argparse
import json
import shutil
from bisect import bisect_left
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chat_template import ChatTemplate
from verbatim.console import say
from verbatim.disk import files_by_step, make_empty_folder, replace_folder
from verbatim.loading import in_start_folder
from verbatim.model_files import quiet_libraries
from verbatim.run import shared_flags, state
from verbatim.run.export import adapter_folder, export
from verbatim.run.record import MANIFEST_FILE, Record, read_manifest, read_metrics, record_of_checkpoint
from verbatim.templates.served import serve_command
from verbatim.user_error import UserError, first_line, run_script

if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.run.shards import Shard
    from verbatim.training.policy import Policy, ShardedModel
    from verbatim.training.sharding import ModelConfig

STATE_FILE = "state.json"


class Checkpoints:
    """A checkpoint is safetensors shards, a loop's `run.state`, and a manifest of hashes. Nothing is pickled.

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
        self.state: dict[Any, Any] = {}  # Likewise, a snapshot of `run.state`. It is replaced, and never changed.
        self.has_failed = False  # After a write that failed, another would fail too.
        self._writing: Future[None] | None = None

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
        if not self._keeps_best:
            return False
        self.wait()
        return self.ranks.on_main(lambda: step in self._best_of([*self.steps(), step]))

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
        """Save the step, unless it has been saved. If the hosts have room for a copy, training goes on meanwhile."""
        from verbatim.run.shards import copied_to_host, hosts_have_room, own_shards

        self.wait()
        self._set_damaged_aside()
        if not step or step in self.ranks.on_main(self.steps):
            return
        shards = own_shards(_tensors_of(models), self.ranks)
        has_room = hosts_have_room(shards, self.ranks)
        if has_room:
            shards = copied_to_host(shards)
        layouts = {role: model.managed_optimizer.layout() for role, model in models.items() if model.managed_optimizer}
        manifest = {"step": step, **self.notes, "optimizers": layouts}
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(self._write, shards, manifest, self.state)
        thread.shutdown(wait=False)
        if not has_room:
            self.wait()

    def wait(self) -> None:
        """Wait for the save that is being written. If that fails, every rank raises."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        """Stop the run if a write has failed. It waits for none that goes well."""
        if any(self.ranks.gather(self.has_failed)):
            self.wait()

    def load(self, step: int, models: Mapping[str, "ShardedModel"]) -> None:
        """Works for any number of ranks: each reads the slices that it now owns."""
        import torch.distributed.checkpoint as dcp

        manifest = read_manifest(self.path(step))
        for role, model in models.items():
            if model.managed_optimizer:
                model.managed_optimizer.prepare(manifest.get("optimizers", {}).get(role))
        reader = dcp.HuggingFaceStorageReader(str(self.path(step)))
        try:
            dcp.load(_tensors_of(models), storage_reader=reader, process_group=self.ranks.host_group)
        except dcp.CheckpointException as error:
            raise UserError(f"{self._shown(step)} does not fit the model: {_cause(error)}") from None
        self.notes = {name: value for name, value in manifest.items() if name not in ("step", "sha256", "optimizers")}
        if STATE_FILE in manifest["sha256"]:
            self.state = state.from_json((self.path(step) / STATE_FILE).read_text())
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

    def _write(self, shards: list["Shard"], manifest: dict[str, Any], loop_state: dict[Any, Any]) -> None:
        """Write aside, rename, and only then prune: a kill or a full disk at any point leaves the last one whole."""
        from verbatim.run.shards import hash_of, write_shards

        step = manifest["step"]
        aside = self.folder / "partial"

        def on_all(work: Callable[[], Any], only_main: bool = False) -> list[Any]:
            """Each rank's result. If one fails, all raise."""
            result = problem = None
            try:
                result = work() if self.ranks.is_main or not only_main else None
            except Exception as error:
                problem = first_line(error)
            results, problems = zip(*self.ranks.gather((result, problem), self.ranks.save_group), strict=True)
            if any(problems):
                self.has_failed = True
                shutil.rmtree(aside, ignore_errors=True)
                raise UserError(
                    f"cannot save {self._shown(step)}: {next(filter(None, problems))}. Earlier checkpoints are "
                    "untouched. Make room, then run the same command to resume."
                )
            return list(results)

        def publish() -> None:
            hashes = {name: digest for of_rank, _ in written for name, digest in of_rank.items()}
            if loop_state:
                (aside / STATE_FILE).write_text(state.to_json(loop_state))
                hashes[STATE_FILE] = hash_of(aside / STATE_FILE)
            (aside / MANIFEST_FILE).write_text(json.dumps(manifest | {"sha256": hashes}, indent=2))
            # Weights that have become NaN are saved to be looked at, but must not push out the last sound ones.
            self._publish(aside, step, prune=all(is_finite for _, is_finite in written))

        on_all(lambda: make_empty_folder(aside), only_main=True)
        written = on_all(lambda: write_shards(shards, aside, self.ranks.rank))
        shards.clear()
        on_all(publish, only_main=True)

    def _publish(self, aside: Path, step: int, prune: bool) -> None:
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
        from verbatim.run.shards import hash_of

        paths = self.ranks.on_main(lambda: sorted([*folder.glob("*.safetensors"), *folder.glob(STATE_FILE)]))
        own = {path.name: hash_of(path) for path in paths[self.ranks.rank :: self.ranks.count]}
        return {name: digest for part in self.ranks.gather(own) for name, digest in part.items()}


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


def _tensors_of(models: Mapping[str, "ShardedModel"]) -> dict[str, Any]:
    return {f"{role}.{name}": tensor for role, model in models.items() for name, tensor in model.state().items()}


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


def export_checkpoint(
    checkpoint: Path, target: Path, model: str | None = None, dtype: str | None = None
) -> ChatTemplate:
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
    dtype = dtype or record.flags.get("export_dtype", "float32")
    export(folder, policy, inputs.template, model or flags.model, record.folder, dtype)
    return inputs.template


def main(argv: list[str] | None = None) -> None:
    parser = shared_flags.make_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="A folder such as RUN/checkpoints/step-000010.")
    parser.add_argument("folder", type=Path, help="A new folder for the model. A LoRA adapter goes beside it.")
    parser.add_argument("--model", help="The model that the run started from, if it has moved since.")
    parser.add_argument(
        "--export-dtype",
        choices=shared_flags.EXPORT_DTYPES,
        help="The precision of the weights. If not given, it is the run's --export-dtype, which is float32 by default.",
    )
    args = parser.parse_args(argv)
    quiet_libraries()
    template = export_checkpoint(args.checkpoint, args.folder, args.model, args.export_dtype)
    say(f"wrote {args.folder}")
    say(f"to serve it: {serve_command(template, args.folder)}")


def cli() -> None:
    run_script(main)


if __name__ == "__main__":
    cli()
