"""A rollout on all ranks: each engine plays its share of the groups, and every rank gets all the episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from episode import Episode
from verbatim.compact import without_garbage_collection
from verbatim.console import Progress, say
from verbatim.sampling.scheduler import FinishGroup, Job, Scheduler, StartPlay
from verbatim.user_error import Interrupted, RolloutFailed, UserError, failing_together
from verbatim.workers.results import fail

if TYPE_CHECKING:
    from verbatim.ranks import Ranks
    from verbatim.sampling.engine import Engine
    from verbatim.sampling.reward_model import RewardModel


@dataclass
class RankEpisodes:
    """What one rank brings back from a rollout."""

    episodes: list[Episode]
    failure: str | None = None  # Why its reward model gave no scores.


class Sampler:
    """This rank's scheduler and reward model, and the gathering of all ranks' episodes."""

    def __init__(
        self,
        ranks: "Ranks",
        engine: "Engine",
        reward_model: "RewardModel | None",
        env_timeout: float,
        batched: bool,
        max_running: int,
    ) -> None:
        self.ranks = ranks
        self.reward_model = reward_model
        self.scheduler = Scheduler(engine, env_timeout, batched, self._submit_for_scoring, max_running)
        self.shown_errors: set[str] = set()
        self.make_room: Callable[[], None] = lambda: None  # It ends any other episodes that are under way.

    def play(self, groups: list[list[Job]], start_play: StartPlay, finish_group: FinishGroup) -> list[Episode]:
        """Every rank calls this with the same groups. A group stays whole, so its prompt is in one prefix cache."""
        ranks = self.ranks
        self.make_room()
        with failing_together(ranks):
            if ranks.is_leader:
                share = self._lead(groups[ranks.engine_index :: ranks.engine_count], start_play, finish_group)
            else:
                self.scheduler.engine.follow()
                share = RankEpisodes([])
        return self.gathered(share)

    def gathered(self, share: RankEpisodes) -> list[Episode]:
        """The episodes of all ranks, by group. If they are no good, or a signal has come, it raises on all ranks."""
        return self.gathered_part(share, whole_mostly_fails=True)

    def gathered_part(self, share: RankEpisodes, whole_mostly_fails: bool) -> list[Episode]:
        """Like `gathered`, for a part of what was started. Its failures raise only if the whole mostly fails too."""
        if self.ranks.agreed_signal():
            raise Interrupted
        with without_garbage_collection():
            shares = self.ranks.gather(share)
        episodes = [episode for gathered in shares for episode in gathered.episodes]
        episodes.sort(key=lambda episode: episode.group)
        for gathered in shares:
            if gathered.failure:
                _mark_unscored(episodes, gathered.failure)
                raise _failure(gathered.failure, episodes)
        if whole_mostly_fails:
            _refuse_if_most_failed(episodes)
        self._show_new_errors(episodes)
        return episodes

    def _lead(self, groups: list[list[Job]], start_play: StartPlay, finish_group: FinishGroup) -> RankEpisodes:
        scheduler = self.scheduler
        episodes = []
        try:
            for group in groups:
                scheduler.add(group, start_play, finish_group)
            with Progress(scheduler, self.ranks.engine_count) as progress:
                for finished in scheduler.play_until(lambda: not scheduler.busy or self.ranks.signal, progress):
                    episodes += finished
        finally:
            scheduler.engine.finish()  # After an error too, since the engine's other ranks wait for it.
            scheduler.abandon()
        return self.scored(episodes)

    def scored(self, episodes: list[Episode]) -> RankEpisodes:
        """Wait for the reward model's scores of `episodes`, which have been submitted to it."""
        if self.reward_model:
            try:
                self.reward_model.finish(interrupted=lambda: self.ranks.signal)
            except UserError as error:
                return RankEpisodes(episodes, failure=str(error))
        return RankEpisodes(episodes)

    def _submit_for_scoring(self, episode: Episode) -> None:
        if self.reward_model:
            self.reward_model.submit(episode)

    def _show_new_errors(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if episode.error and _kind_of(episode.error) not in self.shown_errors:
                self.shown_errors.add(_kind_of(episode.error))
                say(f"warning: an episode of {episode.env} failed. Others like it are only counted.\n{episode.error}")


def _refuse_if_most_failed(episodes: list[Episode]) -> None:
    failed = [episode for episode in episodes if episode.failed]
    if len(failed) > len(episodes) / 2:
        first = failed[0]
        count = f"{len(failed)} of {len(episodes)}"
        raise _failure(f"{count} episodes failed. The first, in {first.env}:\n{first.error}", episodes)


def _mark_unscored(episodes: list[Episode], reason: str) -> None:
    """Their rewards lack the reward model's part, so they must not be logged as if they were whole."""
    for episode in episodes:
        if episode.usable:
            fail(episode, UserError(reason))


def _failure(message: str, episodes: list[Episode]) -> RolloutFailed:
    error = RolloutFailed(message)
    error.episodes = episodes
    return error


def _kind_of(error: str) -> str:
    """Errors count as one kind if they come from the same lines, whatever values they quote."""
    places = [line for line in error.splitlines() if line.startswith("  File")]
    return "".join(places) or error[:30]
