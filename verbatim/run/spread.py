"""Choosing which of a step's episodes to log."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from episode import Episode
from verbatim.run.metrics import grouped

_EXTREMES = 3


def spread_of(episodes: Sequence[Episode], limit: int) -> Sequence[Episode]:
    """The worst, the best and one that failed, and then one each from tasks that are evenly spaced.

    The tasks do not depend on the rewards, so each evaluation logs the same ones. A negative limit keeps all.
    """
    if limit < 0 or len(episodes) <= limit:
        return episodes
    usable = sorted((episode for episode in episodes if episode.usable), key=lambda episode: episode.reward)
    failed = [episode for episode in episodes if episode.failed]
    extremes = usable[:1] + usable[-1:] + failed[:1]

    groups = list(grouped(episodes).values())
    count = min(len(groups), max(1, limit - _EXTREMES))
    spaced = [groups[index * len(groups) // count] for index in range(count)]
    # Each group's first episode comes before any group's second.
    in_turn = chain((group[0] for group in spaced), *zip_longest(*groups))
    chosen = {id(episode): episode for episode in chain(extremes, in_turn) if episode is not None}
    return list(chosen.values())[:limit]
