"""An agent that knows nothing of training. It uses a calculator, and compacts its history after each result.

It reads a task such as {"a": 23, "b": 47} from its standard input, and prints its reward.
"""

import json
import os
import re
import sys

from openai import OpenAI

EXAMPLE = [
    {"role": "system", "content": "You can use a calculator."},
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "<calc>12*34</calc>"},
    {"role": "user", "content": "What is 12 times 34? Notes: 12*34 gave 408."},
    {"role": "assistant", "content": "The answer is 408."},
]


def solve(client: OpenAI, a: int, b: int) -> float:
    question = f"What is {a} times {b}?"
    notes: list[str] = []
    for _ in range(3):
        # The earlier replies are gone. Only a note of what each one found is kept.
        summary = " ".join([question, "Notes:", *notes]) if notes else question
        messages: list = [*EXAMPLE, {"role": "user", "content": summary}]
        completion = client.chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=messages)
        reply = completion.choices[0].message.content or ""
        call = re.search(r"<calc>(\d{1,9})\*(\d{1,9})</calc>", reply)
        if not call:
            was_calculated = any(note.endswith(f" {a * b}.") for note in notes)
            return float(was_calculated and re.findall(r"\d+", reply)[-1:] == [str(a * b)])
        notes.append(f"{call[1]}*{call[2]} gave {int(call[1]) * int(call[2])}.")
    return 0.0


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(solve(OpenAI(), task["a"], task["b"]))
