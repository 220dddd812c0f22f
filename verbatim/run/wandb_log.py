"""Weights & Biases. It is a copy of what the run folder holds, so no failure of it stops a run."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from envs.messages import image_sources
from episode import Episode
from verbatim.run.spread import spread_of
from verbatim.user_error import first_line

TABLE_EPISODES = 8
TIMEOUT_SECONDS = 30


def pictures_of(episode: Episode) -> list[Any]:
    """Those that it holds whole. An episode that was read from a file has only their hashes."""
    return [source for source in image_sources(episode.messages) if hasattr(source, "file_name")]


class WandbLog:
    def __init__(self, project: str, folder: Path, config: dict[str, Any], say: Callable[[str], None]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self.wandb = wandb
        self.say = say
        self.warned = False
        self.run: Any = None
        timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", TIMEOUT_SECONDS))
        for mode in (None, "offline"):  # first as the user has set wandb up, and then without its server
            try:
                self._start(project, folder, config, mode, timeout)
                break
            except Exception as error:
                how = " offline" if mode else ""
                say(f"warning: wandb did not start{how}: {first_line(error)}")
                self._attempt(wandb.teardown)  # its service still holds the run's id

    def _start(self, project: str, folder: Path, config: dict[str, Any], mode: Any, timeout: float) -> None:
        self.run = self.wandb.init(
            project=project,
            id=config["id"],
            name=folder.resolve().name,
            dir=folder,
            config={**config["flags"], "git_commit": config["git_commit"]},
            resume="allow",
            mode=mode,
            settings=self.wandb.Settings(console="off", init_timeout=timeout, finish_timeout=TIMEOUT_SECONDS),
        )
        # Plot against our own step, because wandb's may not go back, and a resumed run does.
        self.run.define_metric("*", step_metric="step")
        if self.run.url:
            self.say(f"wandb: {self.run.url}")
        else:
            self.say(f"wandb: offline; upload with: wandb sync {Path(self.run.dir).parent}")

    def log(self, row: dict[str, Any], episodes: Sequence[Episode], eval_episodes: Sequence[Episode]) -> None:
        def send() -> None:
            tables = {}
            if episodes:
                tables["episodes/train"] = self._table(row["step"], episodes)
            if eval_episodes:
                tables["episodes/eval"] = self._table(row["step"], eval_episodes)
            self.run.log(row | tables)

        if self.run:
            self._attempt(send)

    def finish(self, failed: bool) -> None:
        if self.run:
            self._attempt(lambda: self.run.finish(exit_code=int(failed)))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self.warned:
                self.say(f"warning: wandb failed, and the run goes on: {first_line(error)}")
            self.warned = True

    def _table(self, step: int, episodes: Sequence[Episode]) -> Any:
        rows = []
        episodes = spread_of(episodes, TABLE_EPISODES)
        for e in episodes:
            turn_rewards = json.dumps([turn.reward for turn in e.turns])
            rows.append([step, e.env, e.group, e.reward, turn_rewards, e.stop_reason, e.transcript()])
        columns = ["step", "env", "group", "reward", "turn_rewards", "stop_reason", "conversation"]
        pictures = [pictures_of(episode) for episode in episodes]
        if any(pictures):
            columns.append("images")
            for row, own in zip(rows, pictures, strict=True):
                row.append([self.wandb.Image(picture.pixels(), caption=str(picture)) for picture in own] or None)
        return self.wandb.Table(columns=columns, data=rows)
