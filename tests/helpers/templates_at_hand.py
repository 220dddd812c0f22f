"""Every publisher's template that the trl package ships, read in place, and those of family_templates.py."""

import importlib.util
import re
from datetime import datetime
from functools import cache
from pathlib import Path

from family_templates import FAMILIES
from tiny import make_tokenizer

from chat_template import ChatTemplate

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
IMAGE_ONLY = ["idefics2", "idefics3", "llava_next", "smolvlm"]
NAMES = sorted({file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training")} - set(IMAGE_ONLY))
ALL_NAMES = NAMES + list(FAMILIES)
CONTROL = r"<\|[\w]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"
NOW = datetime(2001, 2, 3)


def from_source(source, **options):
    tokenizer = make_tokenizer(sorted(set(re.findall(CONTROL, source))), eos="</s>", template=source)
    return ChatTemplate(tokenizer, now=NOW, **options)


@cache
def load(name, **options):
    return from_source(FAMILIES.get(name) or (FOLDER / f"{name}.jinja").read_text(), **options)


def full_render(template, messages, tools=None, **options):
    options = dict(tools=tools, add_generation_prompt=True, strftime_now=NOW.strftime, tokenize=False) | options
    return template.tokenizer.apply_chat_template(messages, **options)


def encode(template, text):
    return template.tokenizer.encode(text, add_special_tokens=False)
