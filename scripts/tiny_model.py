"""Make a tiny model from nothing, and teach it an env's format with SFT on random moves. It learns no strategy.

python scripts/tiny_model.py scripts/recipes/lake.py:Lake runs/lake-start

The env lists its replies in `moves`. The model is left in FOLDER/model, and one that is there already is kept.
"""

import io
import json
import random
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import filelock

import envs
import train_sft
from envs import Message, Reply
from verbatim.model_files import quiet_libraries
from verbatim.run.shared_flags import make_parser
from verbatim.user_error import UserError, run_script

_EPISODES = 300
_MOST_TURNS = 12
# Random moves teach it to ignore its prompt, so with more steps than the format needs, RL is slower to start.
_SFT_FLAGS = "--steps 40 --prompts-per-step 16 --lr 1e-3 --lr-schedule linear --eval-every 0 --save-every 0"


def _random_conversations(env_class: Any) -> list[list[Message]]:
    """An env that replaces the context starts a new conversation."""
    draws = random.Random(0)
    tasks = env_class.tasks("train")
    conversations = []
    for _ in range(_EPISODES):
        env = env_class()
        conversations.append(env.reset(draws.choice(tasks)))
        for turn in range(1, _MOST_TURNS + 1):
            move = draws.choice(env.moves)
            conversations[-1].append({"role": "assistant", "content": move})
            step = env.step(Reply(move, move))
            if step.done or turn == _MOST_TURNS:
                break
            if step.context:
                conversations.append(step.context)
            else:
                conversations[-1].append({"role": "user", "content": step.observation})
    return conversations


def _make(env_class: Any, folder: Path) -> int:
    import torch
    from support.random_models import TINY_LLAMA, save_random_model
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    print(f"making {folder / 'model'}, which takes under a minute", flush=True)
    conversations = _random_conversations(env_class)
    texts = [message[key] for messages in conversations for message in messages for key in ("role", "content")]
    with tempfile.TemporaryDirectory() as scratch:
        untrained = save_random_model(Path(scratch, "untrained"), TINY_LLAMA, torch.device("cpu"), texts)
        data = Path(scratch, "random_moves.jsonl")
        data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
        places = ["--model", str(untrained), "--data", str(data), "--out", str(Path(scratch, "sft"))]
        with redirect_stdout(io.StringIO()):  # Its lines would name the temporary folder.
            status = train_sft.main([*places, *_SFT_FLAGS.split(), "--dtype", "float32"])
        if status == 0:
            shutil.move(Path(scratch, "sft", "model"), folder / "model.partial")
            (folder / "model.partial").rename(folder / "model")
    return status


def main(argv: list[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("env", help="An env, as for --env.")
    parser.add_argument("folder", type=Path, help="Where to make the model.")
    args = parser.parse_args(argv)
    quiet_libraries()
    env_class = envs.load(args.env)
    if not getattr(env_class, "moves", None):
        raise UserError(f"{env_class.__name__} needs `moves`, a list of the replies that it takes.")
    args.folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(args.folder / ".lock"):  # Several seeds may start at once.
        return 0 if (args.folder / "model").exists() else _make(env_class, args.folder)


if __name__ == "__main__":
    run_script(main)
