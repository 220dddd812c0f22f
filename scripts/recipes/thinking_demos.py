"""For two_by_two.sh: print conversations in which a calculator reply starts with a think block.

Half of the first replies guess instead of calling, which leaves RL something to learn. Half of the second replies
follow a history with no thinking in it, so that the warm start favours neither template.
"""

import json
import random

from envs import Message
from envs.calculator import Calculator


def reply(reasoning: str, content: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}


def conversations(count: int) -> list[list[Message]]:
    rng = random.Random(0)
    found = []
    for index, task in enumerate(Calculator.tasks("train")[:count]):
        opening = Calculator().reset(task)
        product = task["a"] * task["b"]
        call = reply("I need the tool.", f"<calc>{task['a']}*{task['b']}</calc>")
        guess = reply("I can guess.", f"The answer is {product + rng.randint(1, 99)}.")
        earlier = call if index % 2 else reply("", call["content"])
        result = {"role": "user", "content": f"Result: {product}"}
        found.append([*opening, call if index % 2 else guess])
        found.append([*opening, earlier, result, reply("That is it.", f"The answer is {product}.")])
    return found


if __name__ == "__main__":
    for messages in conversations(200):
        print(json.dumps({"messages": messages}))
