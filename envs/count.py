"""Counting drawn shapes, for models that take images. A miss gets another look."""

import random
import re

from PIL import Image, ImageDraw

from envs.base import Env, Message, Reply, Row, Step

_SHAPES = ("circle", "square", "triangle")
_COLOURS = ("red", "blue", "green", "orange", "purple")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_GRID = 3  # Each shape has a cell of its own, so none overlap.
_CELL_PIXELS = 128
_SECOND_TRY_REWARD = 0.5


class Count(Env):
    @classmethod
    def tasks(cls, split: str, most: int = 5) -> list[Row]:
        if not 1 <= most <= _GRID**2:
            raise ValueError(f"most must be from 1 to {_GRID**2}")
        seeds = range(1000) if split == "eval" else range(1000, 11_000)
        return [{"seed": seed, "count": 1 + seed % most, "shape": _SHAPES[seed // most % 3]} for seed in seeds]

    @classmethod
    def check(cls, task: Row) -> None:
        if task["shape"] not in _SHAPES or not 1 <= int(task["count"]) <= _GRID**2 or task["seed"] is None:
            raise ValueError(f'needs a "seed", a "count" from 1 to {_GRID**2}, and a "shape" of {", ".join(_SHAPES)}')

    def reset(self, task: Row) -> list[Message]:
        self._shape = task["shape"]
        self._count = int(task["count"])
        self._random = random.Random(str(task["seed"]))
        self._has_missed = False
        return self._look(f"How many {self._shape}s are there?")

    def step(self, reply: Reply) -> Step:
        is_right = _numbers_in(reply.content) == {self._count}
        if self._has_missed:
            return Step(_SECOND_TRY_REWARD if is_right else 0.0, done=True)
        if is_right:
            return Step(1.0, done=True, metrics={"first_try": 1})
        self._has_missed = True
        observation = self._look(f"No. Here they are again. How many {self._shape}s are there?")
        return Step(observation=observation, metrics={"first_try": 0})

    def _look(self, question: str) -> list[Message]:
        return [
            {"role": "user", "content": [{"type": "image", "image": self._draw()}, {"type": "text", "text": question}]}
        ]

    def _draw(self) -> Image.Image:
        """Each call lays the shapes out afresh."""
        image = Image.new("RGB", (_GRID * _CELL_PIXELS, _GRID * _CELL_PIXELS), "white")
        canvas = ImageDraw.Draw(image)
        for cell in self._random.sample(range(_GRID**2), self._count):
            row, column = divmod(cell, _GRID)
            x = (column + 0.5) * _CELL_PIXELS + self._random.randint(-12, 12)
            y = (row + 0.5) * _CELL_PIXELS + self._random.randint(-12, 12)
            radius = self._random.randint(32, 46)
            colour = self._random.choice(_COLOURS)
            if self._shape == "circle":
                canvas.circle((x, y), radius, fill=colour)
            else:
                canvas.regular_polygon((x, y, radius), 4 if self._shape == "square" else 3, fill=colour)
        return image


def _numbers_in(text: str) -> set[int]:
    """A reply that names several numbers has not answered."""
    words = re.findall(r"[0-9]{1,9}|[a-z]+", text.lower())
    digits = {int(word) for word in words if word.isdigit()}
    return digits | {_NUMBER_WORDS.index(word) for word in words if word in _NUMBER_WORDS}
