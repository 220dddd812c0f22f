"""A run's lifetime, for RL and SFT alike: it claims its folder, resumes, steps, evaluates, logs, saves and exports."""

import argparse
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from episode import Episode, as_python
from verbatim.console import say
from verbatim.hardware import keep_freed_memory, measuring_gpu, peak_memory, peak_operations
from verbatim.loading import remembering_start_folder
from verbatim.ranks import Ranks
from verbatim.run.export import export
from verbatim.run.folder import RunFolder
from verbatim.run.inputs import Inputs
from verbatim.run.log import RunLog
from verbatim.run.plan import settle_memory_flags
from verbatim.run.record import Record
from verbatim.run.state import snapshot
from verbatim.templates.served import serve_command
from verbatim.user_error import (
    Interrupted,
    RolloutFailed,
    Stopped,
    UserError,
    failing_together,
    first_line,
    restoring_stop_signals,
)

Metrics = dict[str, float]

_SIGNAL_POLL_SECONDS = 0.5
_TRAINER_SAVINGS = (
    "the first of these that is not yet in use: --activation-checkpointing, a lower --micro-batch-tokens, "
    "a higher --sequence-parallel, --offload-optimizer"
)
_ENGINE_SAVINGS = "a lower --gpu-memory-fraction, then --offload, then a higher --tensor-parallel"


class Training:
    """Enter it, read the data from `inputs`, and `claim` the folder. Then load the weights, `resume`, and take `steps`.

    In each step, call `learned` after the update and `finish` at the end. Every way out saves the last finished step.
    Only a clean one exports, and a signal raises `Stopped`. The two classes lie above this package, and `need_critic`
    are the estimators that add a critic.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        trainer: str,
        template_class: Any,
        checkpoints_class: Any,
        need_critic: Collection[str] = (),
    ) -> None:
        self.args = args
        self.done = 0  # The weights are those of this step.
        self.last_step = args.steps
        self.metrics: Metrics = {}  # Of the step that is under way.
        self.state: dict[Any, Any] = {}  # A loop's own. A checkpoint holds it as it was when its step finished.
        self.computing: list[Any] = []  # All the models that an update runs, trained or not.
        self.stack = ExitStack()  # What a script enters here before `resume` is left only after the export.
        self.before_export: Callable[[], None] = lambda: None  # It gives back the memory that an engine holds.
        self._trainer = trainer
        self._template_class = template_class
        self._checkpoints_class = checkpoints_class
        self._need_critic = need_critic
        self._models: Mapping[str, Any] = {}
        self._unlogged: Sequence[Episode] | None = None  # The episodes of a step that is done and not yet logged.
        self._eval_episodes: Sequence[Episode] = ()
        self._updates_when_done = 0
        self._step_start = 0.0
        self._is_finished = True  # Whether step `done` has had its `finish`.
        self._signal = 0

    def __enter__(self) -> "Training":
        args = self.args
        keep_freed_memory()
        with ExitStack() as stack:
            stack.enter_context(remembering_start_folder())
            stack.enter_context(restoring_stop_signals())
            self._folder = RunFolder(args, Ranks(), self._trainer, self._why_fixed)
            stack.callback(self._folder.release)
            settle_memory_flags(args, Ranks(), has_critic=vars(args).get("advantage") in self._need_critic)
            self.ranks = Ranks(vars(args).get("tensor_parallel", 1))
            self.inputs = Inputs(args, self.ranks, self._template_class, self._folder.resumed, args.model)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> bool:
        is_handled = self.stack.__exit__(*error)
        if self._signal:
            raise Stopped(self._signal)
        return bool(is_handled)

    def claim(self, model_reader: str | None, evaluation: int | None) -> None:
        """`model_reader` names a part of the run, other than LoRA, that reads the starting weights after a resume."""
        args = self.args
        model_reader = "the LoRA adapter" if args.lora_rank else model_reader
        readers = {"model": model_reader, "teacher": "distillation", "reward_model": "the reward"}
        record = self._folder.claim(self.inputs, readers, evaluation)
        self.inputs.template.now = datetime.fromisoformat(record.started)
        self.checkpoints = self._checkpoints_class(
            self._folder.typed_path, self.ranks, args.keep_checkpoints, args.keep_best
        )
        self.done = self.checkpoints.newest(args.steps)

    def resume(
        self, models: Mapping[str, Any], evaluate: Callable[[], tuple[list[Episode], Metrics]], episode_limit: int = 0
    ) -> None:
        """Load the checkpoint into the trained `models`. After that, nothing can refuse the resume any more."""
        self._models = models
        self.computing += models.values()
        self._evaluate = evaluate
        if self.done:
            self.checkpoints.load(self.done, models)
            self.state = snapshot(self.checkpoints.state)
        log = RunLog(self._folder, self.ranks, self.args.steps, episode_limit, self.args.wandb_project, self.done)
        self._log = self.stack.enter_context(log)
        self._updates_when_done = self._updates()
        self.ranks.catch_signals()
        self.stack.callback(self._wait_for_write)
        self.stack.push(self._conclude)

    def steps(self) -> Iterator[int]:
        """The numbers of the steps that remain. It ends early after a signal."""
        if self._is_due(self.args.eval_every) and not self._log.evaluated:
            self._unlogged = ()
            self._take_evaluation()
            self._write()
        self._log.start_bar()
        while self.done < self.last_step and not self.ranks.agreed_signal():
            self.metrics = {}
            for model in self.computing:
                model.operations = 0.0
            self._step_start = time.perf_counter()
            yield self.done + 1

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add a phase's time and memory to the step's metrics."""
        start = time.perf_counter()
        try:
            with measuring_gpu(self.metrics, phase):
                yield
        except RuntimeError as error:
            if "out of memory" not in str(error):  # vLLM's own allocator does not raise torch's class for it.
                raise
            advice = _TRAINER_SAVINGS if phase == "update" else _ENGINE_SAVINGS
            raise UserError(f"out of memory in the {phase}: {first_line(error)}\nTry {advice}.") from None
        self.add(f"time/{phase}", time.perf_counter() - start)

    def add(self, metric: str, amount: float) -> None:
        self.metrics[metric] = self.metrics.get(metric, 0) + amount

    def learned(self, metrics: Metrics, episodes: Sequence[Episode] = ()) -> None:
        """The weights are now the next step's. Whatever happens next, it will be logged and can be saved."""
        self.done += 1
        self._is_finished = False
        self.metrics = metrics | self.metrics
        self._unlogged = episodes
        self._updates_when_done = self._updates()

    def finish(self, metrics: Metrics) -> None:
        """Evaluate if that is due, log, and save if that is due."""
        self._updates_when_done = self._updates()  # A program may have added updates of its own.
        self._keep_state()
        self.metrics |= _as_numbers(metrics) | {"time/step": time.perf_counter() - self._step_start}
        self.metrics |= self._rates()
        is_evaluated = self._is_due(self.args.eval_every)
        if is_evaluated:
            with self.timed("eval"):
                self._take_evaluation()
        self.metrics |= peak_memory()
        self._write()
        self.checkpoints.raise_if_failed()
        if self._is_due(self.args.save_every) or (is_evaluated and self.checkpoints.is_best(self.done)):
            self.save()

    def save(self) -> None:
        """Start to save the step that is done, unless it has been saved."""
        self.checkpoints.save(self.done, self._models)

    def wait(self, seconds: float) -> None:
        """Sleep, unless a signal ends the run."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.ranks.signal:
            time.sleep(min(_SIGNAL_POLL_SECONDS, seconds))
        if self.ranks.agreed_signal():
            raise Interrupted

    def _rates(self) -> Metrics:
        """What the step's counts come to for each second."""
        metrics = self.metrics
        rates = {}
        if "time/engine_idle" in metrics:
            rates["time/engine_idle_share"] = metrics["time/engine_idle"] / metrics["time/step"]
        for tokens, phase in (("sampled", "time/rollout"), ("computed", "time/update")):
            if f"tokens/{tokens}" in metrics and phase in metrics:
                rates[f"speed/{tokens}_per_device"] = metrics[f"tokens/{tokens}"] / metrics[phase] / self.ranks.count
        if peak := peak_operations(self.inputs.dtype):
            operations = sum(model.operations for model in self.computing)
            rates["speed/share_of_peak"] = operations / metrics["time/update"] / self.ranks.count / peak
        return rates

    def _keep_state(self) -> None:
        self.checkpoints.state = snapshot(self.state)
        self._is_finished = True

    def _wait_for_write(self) -> None:
        """After an error. A second one must not hide it."""
        try:
            self.checkpoints.wait()
        except Exception as error:
            say(f"warning: {first_line(error)}")

    def _why_fixed(self, name: str, saved: Record) -> str | None:
        """Why a flag that differs cannot change even with --allow-changes, or None if it can."""
        if name in ("model", "lora_rank", "lora_alpha"):
            return "the checkpoint's weights depend on it"
        if name == "advantage" and (saved.flags[name] in self._need_critic) != (
            self.args.advantage in self._need_critic
        ):
            return "it would add or remove the critic"
        if name in ("max_staleness", "prompts_per_step") and saved.flags.get("max_staleness"):
            return "the checkpoint lists the groups that were in flight"
        return None

    def _take_evaluation(self) -> None:
        try:
            self._eval_episodes, metrics = self._evaluate()
        except RolloutFailed as error:
            say(f"warning: the evaluation after step {self.done} failed, and the run goes on. {error}")
            self._eval_episodes = error.episodes
            metrics = {"eval/failed": sum(episode.failed for episode in error.episodes)}
        self.metrics |= metrics

    def _write(self) -> None:
        episodes, eval_episodes = self._unlogged, self._eval_episodes
        self._unlogged = None
        self._eval_episodes = ()
        if episodes is None or not self.metrics:
            return
        with failing_together(self.ranks):
            try:
                self._log.step(self.done, self.metrics, episodes, eval_episodes)
            except OSError as error:
                raise UserError(
                    f"cannot log step {self.done}: {first_line(error)}. Make room, then run the same command."
                ) from None

    def _conclude(self, kind: type | None, error: BaseException | None, _: Any) -> bool:
        if isinstance(error, SystemExit):
            self._rescue()
            raise RuntimeError(f"something called sys.exit({error.code!r}) in the middle of the run") from error
        if error and not isinstance(error, Interrupted):
            if isinstance(error, Exception):
                self._rescue()
            return False
        self._write()  # A program's own loop may have ended in the middle of a step.
        if self._updates() != self._updates_when_done:
            raise UserError(f"the loop ended during an update, so the weights are not saved as step {self.done}.")
        if not self._is_finished:
            self._keep_state()
        self.save()
        self.checkpoints.wait()
        run = self._folder.typed_path
        self._signal = self.ranks.agreed_signal()
        if self._signal:
            say(f"stopped after step {self.done}. To resume, run the same command with --out {run}")
            return True
        template = self.inputs.template
        self.before_export()
        path = self._folder.path
        export(path / "model", self._models["policy"], template, self.args.model, path, self.args.export_dtype)
        say(f"finished: the model is in {run / 'model'}")
        say(f"to serve it: {serve_command(template, run / 'model')}")
        self.checkpoints.name_the_best()
        return True

    def _rescue(self) -> None:
        """Log and save what can be. A second error here must not hide the first."""
        if self.done == 0:
            return
        if not self.ranks.all_arrive():
            return say(f"warning: step {self.done} cannot be saved now, since not all ranks have stopped.")
        try:
            self._write()
        except Exception as error:
            say(f"warning: step {self.done} was not logged: {first_line(error)}")
        if any(self.ranks.gather(self._updates() != self._updates_when_done)):
            return say(
                f"warning: step {self.done} cannot be saved now, since the next has already changed the weights."
            )
        if any(self.ranks.gather(self.checkpoints.has_failed)):
            return
        if any(self.ranks.gather(not self._is_finished and bool(self.state))):
            return say(f"warning: step {self.done} cannot be saved, since it did not finish with its run.state.")
        try:
            self.save()
            self.checkpoints.wait()
        except Exception as error:
            say(f"warning: {first_line(error)}")
        else:
            say(f"step {self.done} is saved. The same command resumes after it.")

    def _updates(self) -> int:
        """How many optimizer steps have been started."""
        return sum(model.updates for model in self._models.values())

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.done % every == 0 or self.done == self.last_step)


def _as_numbers(metrics: Mapping[str, Any]) -> Metrics:
    numbers = {str(name): as_python(value) for name, value in metrics.items()}
    for name, value in numbers.items():
        if not isinstance(value, int | float):
            raise UserError(f"the metric {name} must be one number, not {value!r:.80}.")
    return {name: int(value) if isinstance(value, bool) else value for name, value in numbers.items()}
