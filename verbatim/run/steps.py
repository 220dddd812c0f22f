"""What happens around each step of a training run: timing, evaluating, logging, saving, retrying and stopping."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from episode import Episode
from verbatim.console import say
from verbatim.hardware import measuring_gpu, peak_memory
from verbatim.ranks import Ranks
from verbatim.run.log import RunLog, timed
from verbatim.run.shared_flags import is_due
from verbatim.user_error import Interrupted, RolloutFailed, UserError, failing_together, first_line

Metrics = dict[str, float]
T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.5
_MAX_WAIT_SECONDS = 600
_TRAINER_SAVINGS = (
    "the first of these that is not yet in use: --activation-checkpointing, a lower --micro-batch-tokens, "
    "a higher --sequence-parallel, --offload-optimizer"
)
_ENGINE_SAVINGS = "a lower --gpu-memory-fraction, then --offload, then a higher --tensor-parallel"


@dataclass
class Schedule:
    last_step: int
    eval_every: int
    save_every: int


@dataclass
class _Row:
    """What a finished step has yet to log."""

    metrics: Metrics
    episodes: Sequence[Episode]
    eval_episodes: Sequence[Episode] = ()


class Steps:
    """The steps that remain, to iterate over. In each, call `learned` after the update, and `finish` at the end.

    `done` is the step that the run resumes after. `save` writes a step's checkpoint, unless there already is one.
    `count_updates` gives the number of optimizer steps that have been started. `is_best` says whether a step
    that has just been logged must be saved for its evaluation.
    """

    def __init__(
        self,
        ranks: Ranks,
        log: RunLog,
        schedule: Schedule,
        done: int,
        evaluate: Callable[[], tuple[list[Episode], Metrics]],
        save: Callable[[int], None],
        count_updates: Callable[[], int],
        is_best: Callable[[int], bool] = lambda step: False,
    ) -> None:
        self.done = done
        self._ranks = ranks
        self._log = log
        self._schedule = schedule
        self._evaluate = evaluate
        self._save = save
        self._is_best = is_best
        self._count_updates = count_updates
        self._updates_when_done = count_updates()
        self._unlogged: _Row | None = None
        self._is_saving = False
        self._measured: Metrics = {}
        self._start_time = 0.0

    def __iter__(self) -> Iterator[int]:
        if self._is_due(self._schedule.eval_every) and not self._log.evaluated:
            episodes, metrics = self._evaluate_or_pass()
            self._write(_Row(metrics, [], episodes))
        self._log.start_bar()
        while self.done < self._schedule.last_step and not self._ranks.agreed_signal():
            self._measured = {}
            self._start_time = time.perf_counter()
            yield self.done + 1

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Measure a phase's time and memory."""
        try:
            with timed(self._measured, phase), measuring_gpu(self._measured, phase):
                yield
        except RuntimeError as error:
            if "out of memory" not in str(error):  # vLLM's own allocator does not raise torch's class for it.
                raise
            advice = _TRAINER_SAVINGS if phase == "update" else _ENGINE_SAVINGS
            raise UserError(f"out of memory in the {phase}: {first_line(error)}\nTry {advice}.") from None

    def note_engine_idle(self, seconds: float) -> None:
        self._measured["time/engine_idle"] = seconds

    def learned(self, step: int, metrics: Metrics, episodes: Sequence[Episode] = ()) -> None:
        """The weights are now those of `step`. Whatever happens next, it will be logged and can be saved."""
        self.done = step
        self._updates_when_done = self._count_updates()
        self._unlogged = _Row(dict(metrics), episodes)

    def end_here(self) -> None:
        """Make the step that is done the last one, with its evaluation and its checkpoint."""
        self._schedule.last_step = self.done

    def finish(self, metrics: Metrics | None = None) -> None:
        """Evaluate if that is due, log, and save if that is due. `metrics` are added to those given to `learned`."""
        assert self._unlogged
        self._unlogged.metrics |= metrics or {}
        self._updates_when_done = self._count_updates()  # A program may have added updates of its own.
        self._measured["time/step"] = time.perf_counter() - self._start_time
        if "time/engine_idle" in self._measured:
            self._measured["time/engine_idle_share"] = self._measured["time/engine_idle"] / self._measured["time/step"]
        if self._is_due(self._schedule.eval_every):
            with self.timed("eval"):
                self._unlogged.eval_episodes, eval_metrics = self._evaluate_or_pass()
            self._measured |= eval_metrics
        self._log_step()
        was_evaluated = self._is_due(self._schedule.eval_every)
        if self._is_due(self._schedule.save_every) or (was_evaluated and self._is_best(self.done)):
            self._save_done()

    def retrying(self, roll_out: Callable[[int], T], max_attempts: int, wait_seconds: float) -> T:
        """Call `roll_out` with the attempt's number, from 0, until it does not fail. The wait doubles each time."""
        attempt = 0
        while True:
            try:
                return roll_out(attempt)
            except RolloutFailed as error:
                attempt += 1
                # If the very first step fails, the cause is most likely a mistake, and someone is watching.
                if self.done == 0 or attempt == max_attempts:
                    raise
                say(f"warning: attempt {attempt} of {max_attempts} at step {self.done + 1} failed. {error}")
            self._measured["episode/retried_steps"] = attempt
            self._save_done()
            say(f"trying again with other tasks in {wait_seconds:g} s")
            self._wait(wait_seconds)
            wait_seconds = max(wait_seconds, min(2 * wait_seconds, _MAX_WAIT_SECONDS))

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Inside this, a signal ends the loop quietly, and an error first saves the last finished step."""
        self._ranks.catch_signals()
        try:
            yield
        except Interrupted:
            self._log_step()
        except SystemExit as error:
            self._rescue()
            raise RuntimeError(f"something called sys.exit({error.code!r}) in the middle of the run") from error
        except Exception:
            self._rescue()
            raise
        else:
            self._log_step()  # A program's own loop may have ended in the middle of a step.
            if self._count_updates() != self._updates_when_done:
                raise UserError(f"the loop ended during an update, so the weights are not saved as step {self.done}.")

    def _rescue(self) -> None:
        """Log and save what can be. A second error here must not hide the first."""
        if self.done == 0 or self._is_saving:
            return
        if not self._ranks.all_arrive():
            say(f"warning: step {self.done} cannot be saved now, since not all ranks have stopped.")
            return
        try:
            self._log_step()
        except Exception as error:
            say(f"warning: step {self.done} was not logged: {first_line(error)}")
        has_moved = self._count_updates() != self._updates_when_done
        if any(self._ranks.gather(has_moved)):
            say(f"warning: step {self.done} cannot be saved now, since the next one has already changed the weights.")
            return
        try:
            self._save_done()
        except Exception as error:
            say(f"warning: {first_line(error)}")
        else:
            say(f"step {self.done} is saved. The same command resumes after it.")

    def _evaluate_or_pass(self) -> tuple[list[Episode], Metrics]:
        try:
            return self._evaluate()
        except RolloutFailed as error:
            say(f"warning: the evaluation after step {self.done} failed, and the run goes on. {error}")
            failed = [episode for episode in error.episodes if episode.failed]
            return list(error.episodes), {"eval/failed": len(failed)}

    def _log_step(self) -> None:
        row = self._unlogged
        self._unlogged = None
        if row:
            row.metrics |= peak_memory() | self._measured
            self._write(row)

    def _write(self, row: _Row) -> None:
        with failing_together(self._ranks):
            try:
                self._log.step(self.done, row.metrics, row.episodes, row.eval_episodes)
            except OSError as error:
                raise UserError(
                    f"cannot log step {self.done}: {first_line(error)}. Make room, then run the same command."
                ) from None

    def _save_done(self) -> None:
        self._is_saving = True  # It stays so if the save fails, since a second try would fail too.
        self._save(self.done)
        self._is_saving = False

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._ranks.signal:
            time.sleep(min(_SIGNAL_POLL_SECONDS, seconds))
        if self._ranks.agreed_signal():
            raise Interrupted

    def _is_due(self, every: int) -> bool:
        return is_due(self.done, every, self._schedule.last_step)
