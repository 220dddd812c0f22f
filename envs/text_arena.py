"""The games of the textarena package. Two players are both the policy in training, and one is fixed in evaluation."""

import copy
import random
import re
from typing import Any

import numpy as np
import textarena

from envs.base import Env, Message, Reply, Row, Step
from verbatim.loading import full_source, import_source
from verbatim.user_error import UserError, first_line

_EVAL_TASKS = 500
_TRAIN_TASKS = 100_000
_BRACKETED = re.compile(r"\[[^\[\]\n]{1,40}\]")
_NUMBERED_MOVES = [f"[{number}]" for number in range(21)]


class TextArena(Env):
    """The game with the id `game`. A task has a "seed", and with a "seat" the policy plays only that player.

    The other is then `opponent`: "random", or file.py:name of a function from an observation to a move.
    """

    own_process = True  # Games draw from the process's own random generators, so those on threads would share them.

    def __init__(self, game: str, opponent: str = "random") -> None:
        self._game_id = game
        self._opponent = opponent

    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        if split == "eval":
            return [{"seed": seed, "seat": seed % 2} for seed in range(_EVAL_TASKS)]
        return [{"seed": _EVAL_TASKS + number} for number in range(_TRAIN_TASKS)]

    @classmethod
    def check(cls, task: Row) -> None:
        if not str(task.get("seed")).isdecimal() or str(task.get("seat")) not in ("None", "0", "1"):
            raise ValueError('needs a whole number as its "seed", and may have a "seat" of 0 or 1')

    def reset(self, task: Row) -> list[Message]:
        seed = int(task["seed"])
        self._players = self._start_game(seed)
        self._draws = random.Random(seed)  # The opponent's own, so that its choices leave the deal as it is.
        has_seat = self._players == 2 and task.get("seat") is not None
        self._seat = int(task["seat"]) if has_seat else None
        if self._play_opponent():
            raise UserError(f"{self._game_id} ended before the policy's first move.")
        return self._context()

    def step(self, reply: Reply) -> Step:
        role = self._role(self._player)
        is_over, _ = self._game.step(reply.content)  # Its reasoning stays its own.
        if not is_over and not self._play_opponent():
            return Step(role=role, context=self._context())
        rewards, outcomes = self._game.close()
        own = range(self._players) if self._seat is None else [self._seat]
        role_rewards = {self._role(player): rewards[player] for player in own}
        ended_invalid = any(outcomes[player]["invalid_move"] for player in own)
        return Step(role=role, done=True, role_rewards=role_rewards, metrics={"invalid_move": ended_invalid})

    def _start_game(self, seed: int) -> int:
        """Returns the number of players. A game tells that only by refusing the wrong one."""
        for players in (2, 1):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                self._game = textarena.make(self._game_id)
                self._game.reset(num_players=players, seed=seed)
                return players
            except (AssertionError, ValueError) as error:
                problem = first_line(error)
        raise UserError(f'textarena cannot start "{self._game_id}" for one or two players: {problem}')

    def _role(self, player: int) -> str:
        return f"player_{player}" if self._players == 2 else ""

    def _context(self) -> list[Message]:
        """All that the player to move has been shown, and nothing of the other's."""
        return [{"role": "user", "content": self._observation.strip()}]

    def _play_opponent(self) -> bool:
        """Go on until it is the policy's move. Returns whether the game has ended."""
        while True:
            self._player, self._observation = self._game.get_observation()
            if not isinstance(self._observation, str):
                raise UserError(f'"{self._game_id}" gives no text. Use its id without "-raw".')
            if self._seat in (None, self._player):
                return False
            is_over, _ = self._game.step(self._opponents_move())
            if is_over:
                return True

    def _opponents_move(self) -> str:
        if self._opponent != "random":
            source, _, name = self._opponent.rpartition(":")
            return getattr(import_source(full_source(source)), name)(self._observation)
        moves = sorted({*_BRACKETED.findall(self._observation), *_NUMBERED_MOVES})
        self._draws.shuffle(moves)
        for move in moves:
            if _is_legal(self._game, move):
                return move
        raise UserError(
            f"the random opponent finds no legal move in {self._game_id}, which does not list its moves. "
            'Give --env-kwargs an "opponent" as file.py:name, a function from an observation to a move.'
        )


def _is_legal(game: Any, move: str) -> bool:
    """Try the move on a copy of the game."""
    states = (random.getstate(), np.random.get_state())
    trial = copy.deepcopy(game)
    complaints = []
    trial.state.set_invalid_move = lambda *args, **kwargs: complaints.append(args)
    trial.step(move)
    random.setstate(states[0])
    np.random.set_state(states[1])
    return not complaints
