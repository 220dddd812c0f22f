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
from collections.abc import Sequence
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
from verbatim.templates.renderer import read_template
from verbatim.user_error import UserError, run_script

# It learns a small game in a minute on a CPU. With transformers' usual initializer_range of 0.02, it does not.
TINY_LLAMA = dict(
    model_type="llama",
    num_hidden_layers=2,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    vocab_size=384,
    initializer_range=0.1,
)
_EPISODES = 300
_MOST_TURNS = 12
# Random moves teach it to ignore its prompt, so with more steps than the format needs, RL is slower to start.
_SFT_FLAGS = "--steps 40 --prompts-per-step 16 --lr 1e-3 --lr-schedule linear --eval-every 0 --save-every 0"


def save_random_model(folder: Path, shape: dict[str, Any], device: str = "cpu", texts: Sequence[str] = ()) -> Path:
    """Save a model with random weights. They are drawn on `device`, since a CPU takes a minute to draw many.

    Its tokenizer has a token for each byte, and for the commonest words of `texts`.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(texts, shape["vocab_size"])
    end_id = tokenizer.eos_token_id
    config = AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=end_id, pad_token_id=end_id)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_tokenizer(texts: Sequence[str], most_ids: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    markers = ["<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=most_ids - len(markers), initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    core.add_special_tokens(markers)
    template = read_template("chatml", None)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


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
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    print(f"making {folder / 'model'}, which takes under a minute", flush=True)
    conversations = _random_conversations(env_class)
    texts = [message[key] for messages in conversations for message in messages for key in ("role", "content")]
    with tempfile.TemporaryDirectory() as scratch:
        untrained = save_random_model(Path(scratch, "untrained"), TINY_LLAMA, texts=texts)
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
