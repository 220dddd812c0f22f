"""For kuhn.sh: Kuhn poker by self-play. As a script, it takes train_grpo.py's flags, and logs the exploitability.

Each player puts in a chip and gets one of three cards. Then each passes or bets one more. A pass after a bet folds.
"""

import random
import sys
from itertools import permutations
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import train_grpo
from envs import Env, Message, Reply, Step
from envs.base import Row
from episode import Turn
from verbatim.user_error import UserError

_CARDS = ("jack", "queen", "king")
_ROLES = ("first", "second")
_MOVES = ("pass", "bet")
_UNFINISHED = [(), ("pass",), ("bet",), ("pass", "bet")]

History = tuple[str, ...]
Strategy = dict[tuple[str, History], float]  # the chance of a bet, by the card and the moves so far


class Kuhn(Env):
    """A task is a deal. With a "seat", the policy plays only that one, against random moves.

    Without `roles`, both players' turns get the first player's chips, as in an env that knows of no roles.
    """

    moves = _MOVES

    def __init__(self, roles: bool = True) -> None:
        self._has_roles = roles

    @classmethod
    def tasks(cls, split: str) -> list[Row]:
        deals = [{"cards": list(cards)} for cards in permutations(_CARDS, 2)]
        if split == "train":
            return deals
        return [deal | {"seat": seat, "seed": seed} for deal in deals for seat in (0, 1) for seed in range(20)]

    def reset(self, task: Row) -> list[Message]:
        self._cards = task["cards"]
        self._seat = task.get("seat")
        self._opponent = random.Random(str(task))
        self._history: History = ()
        self._play_opponent()
        return self._context()

    def step(self, reply: Reply) -> Step:
        role = _ROLES[len(self._history) % 2] if self._has_roles else ""
        self._history += ("bet" if reply.text == "bet" else "pass",)
        self._play_opponent()
        if self._history in _UNFINISHED:
            return Step(role=role, context=self._context())
        chips = _first_players_chips(self._cards, self._history)
        if self._seat is not None:
            return Step(-chips if self._seat else chips, role=role, done=True)
        if not self._has_roles:
            return Step(chips, done=True)
        return Step(role=role, done=True, role_rewards={"first": chips, "second": -chips})

    def _play_opponent(self) -> None:
        if self._history in _UNFINISHED and self._seat not in (None, len(self._history) % 2):
            self._history += (self._opponent.choice(_MOVES),)

    def _context(self) -> list[Message]:
        return _prompt(self._cards[len(self._history) % 2], self._history)


def _prompt(card: str, history: History) -> list[Message]:
    return [{"role": "user", "content": f"Card: {card}. Moves: {' '.join(history) or 'none'}."}]


def _first_players_chips(cards: list[str], history: History) -> int:
    if history[-2:] == ("bet", "pass"):
        return 1 if len(history) == 2 else -1
    stake = 2 if "bet" in history else 1
    return stake if _CARDS.index(cards[0]) > _CARDS.index(cards[1]) else -stake


def exploitability(strategy: Strategy) -> float:
    """The chips that a best response wins from it in a hand, on average over both seats. It is 0 at an equilibrium."""

    def best_value(seat: int, card: str, history: History, chances: dict[str, float]) -> float:
        """`chances` has, for each card of the other player, the chance of that deal and of its moves so far."""
        if history not in _UNFINISHED:
            value = 0.0
            for other, chance in chances.items():
                chips = _first_players_chips([other, card] if seat else [card, other], history)
                value += chance * (-chips if seat else chips)
            return value
        if len(history) % 2 == seat:
            return max(best_value(seat, card, (*history, move), chances) for move in _MOVES)
        bets = {other: chance * strategy[other, history] for other, chance in chances.items()}
        passes = {other: chance - bets[other] for other, chance in chances.items()}
        return best_value(seat, card, (*history, "bet"), bets) + best_value(seat, card, (*history, "pass"), passes)

    values = []
    for seat in (0, 1):
        values += [best_value(seat, card, (), {other: 1 / 6 for other in _CARDS if other != card}) for card in _CARDS]
    return sum(values) / 2


def _strategy_of(run: Any) -> Strategy:
    """A reply is one token, and any but "bet" is a pass, so one pass of the model gives the exact strategy."""
    template = run.template
    bet = template.codec.encode("bet")
    if len(bet) != 1 or run.args.max_turn_tokens != 1:
        raise UserError('the exploitability is exact only with --max-turn-tokens 1, and a token for "bet".')
    situations = [(card, history) for card in _CARDS for history in _UNFINISHED]
    turns = [Turn.of(template.prompt(_prompt(*situation)), bet) for situation in situations]
    chances = run.policy.score(list(enumerate(turns)), len(turns)).outputs.exp()
    return dict(zip(situations, chances.tolist(), strict=True))


def _main() -> None:
    with train_grpo.Run(train_grpo.parse()) as run:
        for _step in run.steps:
            metrics = run.learn(run.sample())
            metrics["eval/exploitability"] = exploitability(_strategy_of(run))
            run.sync()
            run.finish(metrics)


if __name__ == "__main__":
    train_grpo.run_script(_main)
