"""For lake.sh: a frozen lake of 5 x 5, with a map for each task and a reward only at the goal.

As a script, it prints the best held-out score of a policy that sees neither the map nor the words.
"""

import random
import re
import sys
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from envs import Env, Message, Reply, Step
from envs.base import Row

_SIZE = 5
_HOLES = 4
_GOAL = (_SIZE - 1, _SIZE - 1)
_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_EVAL_MAPS = 256
_TRAIN_MAPS = 128  # They are few, so that a method which remembers a task meets it again.

Cell = tuple[int, int]


class Lake(Env):
    """Every task starts in the corner opposite the goal. The two switches show which part of the view is read."""

    moves = tuple(_MOVES)

    def __init__(self, shows_map: bool = True, shows_words: bool = True) -> None:
        self._shows_map = shows_map
        self._shows_words = shows_words

    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        maps = _solvable_maps()[:_EVAL_MAPS] if split == "eval" else _solvable_maps()[_EVAL_MAPS:]
        return [{"map": _drawn(holes, (0, 0))} for holes in maps]

    def reset(self, task: Row) -> list[Message]:
        marks = {divmod(place, _SIZE): mark for place, mark in enumerate("".join(task["map"].split()))}
        self._holes = frozenset(cell for cell, mark in marks.items() if mark == "H")
        self._cell = next(cell for cell, mark in marks.items() if mark == "S")
        return self._view()

    def step(self, reply: Reply) -> Step:
        info = {"state": self._cell}  # It is where the move was chosen.
        if reply.content not in _MOVES:
            return Step(done=True, info=info)
        self._cell = _moved(self._cell, reply.content)
        if self._cell == _GOAL or self._cell in self._holes:
            return Step(float(self._cell == _GOAL), done=True, info=info)
        return Step(context=self._view(), info=info)

    def _view(self) -> list[Message]:
        """The map as it is now, and in words what lies beside the player, which a tiny model finds easier to read."""
        walls = [f"{move}Wall" for move in _MOVES if _moved(self._cell, move) == self._cell]
        holes = [f"{move}Hole" for move in _MOVES if _moved(self._cell, move) in self._holes]
        near = " ".join(["Near:", *walls, *holes]) if self._shows_words else "Near:"
        drawing = _drawn(self._holes, self._cell)
        if not self._shows_map:
            drawing = re.sub("[HSG]", ".", drawing)
        return [{"role": "user", "content": f"{drawing}\n{near}"}]


def _moved(cell: Cell, move: str) -> Cell:
    row, column = (place + change for place, change in zip(cell, _MOVES[move], strict=True))
    return (row, column) if 0 <= row < _SIZE and 0 <= column < _SIZE else cell


def _connected_to_goal(holes: frozenset[Cell]) -> set[Cell]:
    found = {_GOAL}
    while more := {_moved(cell, move) for cell in found for move in _MOVES} - found - holes:
        found |= more
    return found


@cache
def _solvable_maps() -> list[frozenset[Cell]]:
    """The holes of each map. No two are the same, so no held-out map is trained on."""
    draws = random.Random(0)
    inner_cells = [divmod(place, _SIZE) for place in range(1, _SIZE**2 - 1)]
    maps: dict[frozenset[Cell], None] = {}
    while len(maps) < _EVAL_MAPS + _TRAIN_MAPS:
        holes = frozenset(draws.sample(inner_cells, _HOLES))
        if (0, 0) in _connected_to_goal(holes):
            maps[holes] = None
    return list(maps)


def _drawn(holes: frozenset[Cell], start: Cell) -> str:
    marks = dict.fromkeys(holes, "H") | {start: "S", _GOAL: "G"}
    return "\n".join("".join(marks.get((row, column), ".") for column in range(_SIZE)) for row in range(_SIZE))


def best_blind_score() -> float:
    """Without the map and the words, a policy can only pick a route. This tries every one on the held-out maps."""

    def most_solved(route: list[Cell], maps: list[frozenset[Cell]]) -> int:
        maps = [holes for holes in maps if route[-1] not in holes]
        if route[-1] == _GOAL or not maps:
            return len(maps)
        onward = {_moved(route[-1], move) for move in _MOVES} - set(route)
        return max((most_solved([*route, cell], maps) for cell in onward), default=0)

    return most_solved([(0, 0)], _solvable_maps()[:_EVAL_MAPS]) / _EVAL_MAPS


if __name__ == "__main__":
    print(f"The best fixed route scores {best_blind_score():.3f} on the held-out maps.")
