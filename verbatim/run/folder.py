"""The folder under --out: locking it, starting a branch in it, and recording what this start of the run is."""

import argparse
import json
import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

import filelock

from verbatim.console import say
from verbatim.disk import replace_folder, write_atomically
from verbatim.loading import in_start_folder
from verbatim.ranks import Ranks
from verbatim.run import record, resume
from verbatim.run.inputs import Inputs
from verbatim.run.record import CONFIG_FILE, TRAINED_QUESTIONS_FILE, Record, has_evaluation, read_metrics
from verbatim.run.shared_flags import Kind, trial_id
from verbatim.user_error import UserError


class RunFolder:
    """A run's folder. Rank 0 locks it until `release`, or until the process ends in any way.

    Making one refuses flags that the run in it cannot go on with, before anything is downloaded. `claim` refuses other
    inputs. Only `commit` changes a run that is there. `why_fixed` says why a flag cannot change at all, if it cannot.
    """

    def __init__(
        self, args: argparse.Namespace, ranks: Ranks, trainer: str, why_fixed: Callable[[str, Record], str | None]
    ) -> None:
        self._args = args
        self._ranks = ranks
        self._trainer = trainer
        self._script = record.started_script()
        self._script_name = self._script.stem if self._script else trainer
        self._started = ranks.on_main(datetime.now)
        self._lock: filelock.FileLock | None = None
        self.typed_path = Path(args.out or f"runs/{trainer}-{self._started:%Y%m%d-%H%M%S}")  # for messages
        self.path = self.typed_path.absolute()
        self._saved = ranks.on_main(self._saved_run)
        self.resumed = self._saved if self._saved and ranks.on_main(lambda: self._has_begun) else None
        self._changes = []
        if saved := self.resumed:
            last_step = ranks.on_main(lambda: max((row["step"] for row in read_metrics(self.path)), default=0))
            is_new_branch = bool(saved.branched_from and last_step <= saved.branched_from["step"])
            self._may_change = args.allow_changes or is_new_branch
            self._changes = resume.flag_changes(saved, args, self._script_name, why_fixed, self._may_change)

    def claim(self, inputs: Inputs, readers: dict[str, str | None], evaluation: int | None) -> Record:
        """Lock the folder, and return the record of this start. Call it once the data has been read.

        `readers` names, for each model's flag, a part of the run that reads its weights and not a checkpoint's.
        `evaluation` is a hash of what is evaluated.
        """
        args = self._args
        replaced = {change["flag"] for change in self._changes}
        revisions = {
            flag: inputs.checked_revision(flag, readers.get(flag))
            if self.resumed and flag not in replaced
            else model.revision(self._ranks)
            for flag, model in inputs.models.items()
        }
        flags = resume.stored_flags(args) | {"out": str(self.typed_path)}
        decisive = [name for name in flags if args.kinds.get(name, Kind.LEARNS) & Kind.DECIDES_RESULT]
        self._trained = inputs.data_record.trained
        self.record = now = Record(
            self.path,
            inputs.template.source,
            self._trainer,
            self._script_name,
            started=self._saved.started if self._saved else self._started.isoformat(timespec="seconds"),
            id=self._saved.id if self._saved else self._ranks.on_main(_new_id),
            flags=flags,
            given=sorted(args.given),
            deciding=[name for name in decisive if flags[name] != args.defaults.get(name)],
            context_tokens=inputs.max_context_tokens,
            code=record.code_hashes(self._script, inputs.data_record.env_files),
            git_commit=record.git_commit(),
            packages=record.package_versions(),
            revisions={flag: asdict(revision) for flag, revision in revisions.items()},
            data=inputs.data_record.as_json(),
            evaluation=None if evaluation is None else f"{evaluation:016x}",
            branched_from=self._saved.branched_from if self._saved else None,
        )
        if self.resumed:
            self._changes += resume.other_changes(
                self.resumed, now, inputs.data_record.changed_sources, self._may_change
            )
        self._ranks.on_main(self._take)
        if not all(self._ranks.gather((self.path / CONFIG_FILE).exists())):
            raise UserError(f"--out {self.typed_path} must be on a file system that all nodes share.")
        return now

    def commit(self, done: int) -> None:
        """Write this start's record, once it is sure to go on after step `done`. Only rank 0 calls this."""
        now = self.record
        now.has_saved = done > 0
        if saved := self.resumed:
            # A change whose steps were lost with a checkpoint now holds from this step on.
            now.changes = [change | {"step": min(change["step"], done)} for change in saved.changes]
            for change in self._changes:
                now.changes.append({"step": done, **change})
                say(f"note: after step {done}, {record.in_words(change)}.")
            evaluated = [row["step"] for row in read_metrics(self.path) if has_evaluation(row) and row["step"] <= done]
            last = max(evaluated, default=0)
            breaks = {min(step, last) for step in saved.evaluation_breaks}
            measuring = [name for name, kind in self._args.kinds.items() if Kind.MEASURES in kind]
            if evaluated and resume.evaluation_differs(saved, now, measuring, self._changes):
                breaks.add(last)
            now.evaluation_breaks = sorted(breaks)
            now.evaluation = now.evaluation or saved.evaluation
        if len(self._trained):
            write_atomically(self.path / TRAINED_QUESTIONS_FILE, self._trained.astype("<u8").tobytes())
        now.write()

    def release(self) -> None:
        """Let another run have the folder."""
        if self._lock:
            self._lock.release()

    @property
    def _has_begun(self) -> bool:
        return bool(self._saved and self._saved.has_trained)

    @in_start_folder()
    def _saved_run(self) -> Record | None:
        from_checkpoint = vars(self._args).get("from_checkpoint")
        saved = resume.saved_run(self._args.out, from_checkpoint, self._trainer)
        if saved and saved.folder != self.path:
            _, step = record.record_of_checkpoint(from_checkpoint or "")
            origin = {"checkpoint": os.path.realpath(from_checkpoint or ""), "step": step}
            saved = replace(saved, folder=self.path, id=_new_id(), evaluation_breaks=[], branched_from=origin)
            saved.has_saved = False
        if saved and saved.branched_from and not saved.has_saved and not saved.checkpoints:
            self._start_branch(saved, Path(saved.branched_from["checkpoint"]))
        return saved

    def _start_branch(self, saved: Record, checkpoint: Path) -> None:
        """Make the folder a run that has stopped at the checkpoint. Its record comes first, so a kill costs nothing."""
        self._acquire()
        aside = self.path / "checkpoints" / "partial"
        try:
            saved.write()
            if (trained := checkpoint.parents[1] / TRAINED_QUESTIONS_FILE).exists():
                shutil.copy(trained, self.path)
            shutil.rmtree(aside, ignore_errors=True)
            shutil.copytree(checkpoint, aside)
            (aside / record.MANIFEST_FILE).write_text(json.dumps(record.read_manifest(checkpoint), indent=2))
            replace_folder(aside, aside.with_name(checkpoint.name))
        except (OSError, ValueError) as error:
            raise UserError(f"cannot copy {checkpoint} to --out {self.typed_path}: {error}.") from None
        finally:
            self.release()

    def _take(self) -> None:
        self._acquire()
        if not (self.path / CONFIG_FILE).exists():
            self.record.write()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Slurm may already have put its log here.
            others = {file.name for file in self.path.iterdir() if not file.match("slurm-*.out")}
            others -= {".lock", f"{CONFIG_FILE}.partial", "lost+found"}
            if others and CONFIG_FILE not in others:
                raise UserError(
                    f"--out {self.typed_path} holds other files, such as {min(others)}. Choose a new or empty folder."
                )
            self._lock = filelock.FileLock(self.path / ".lock", thread_local=False)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"--out {self.typed_path} is in use by a running process. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise UserError(f"--out {self.typed_path} cannot be used: {error.strerror}.") from None


def _new_id() -> str:
    return trial_id() or secrets.token_hex(4)
