"""Keeping secrets out of what people share: a run's folder, the console, the report and wandb.

A secret is a URL's password, a string in a flag's JSON under a name such as "api_key", or an episode's key for the
endpoint. Whatever is printed or stored passes through `without_secrets`.
"""

import re
from typing import Any
from urllib.parse import unquote

HIDDEN = "[secret]"
ENDPOINT_KEY_PREFIX = "sk-verbatim-"

_URL_PASSWORD = re.compile(r"(://[^\s/:'\"\[]*:)(?!\d+/)([^\s'\"]+)(?=@)")  # Digits and a slash are a port.
_SECRET_NAME = re.compile(
    r"(^|_)(pass|password|passwd|passphrase|pwd|secrets?|credentials?|authorization|auth|bearer|cookie|apikey)$"
    r"|(^|_)(api|access|secret|private|license|subscription|auth|openai|anthropic|wandb)_keys?$"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!end_)(?<!stop_)(?<!start_)(?<!answer_)(?<![a-z])token$"
)
_SHORTEST = 6  # A shorter secret, such as "EMPTY", is hidden in its flag alone, since any text may hold those letters.

_known: set[str] = set()


def hidden(value: Any, name: str = "") -> Any:
    """A flag's value, or a dict of flags, without its secrets. From now on, they are hidden in any text too."""
    if isinstance(value, dict):
        holds_secrets = _is_secret(name, "")  # as in {"api_keys": {"search": ...}}
        return {key: hidden(item, name if holds_secrets else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name, value):
        _known.update([value, value.removeprefix("Bearer ")])
        return HIDDEN
    for _, password in _URL_PASSWORD.findall(value):
        _known.update([password, unquote(password)])
    return _URL_PASSWORD.sub(rf"\1{HIDDEN}", value)


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower().rstrip("_0123456789")
    if re.fullmatch(r"<[^<>\s]+>|\[[A-Z/]+\]", value):  # This is a model's token, as under "think_token".
        return False
    # Under a name such as "search_key", only the value tells a service's key from the name of a column.
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])[\w-]{20,}", value)
    is_some_key = words.rpartition("_")[2] == "key" and words != "answer_key"
    return bool(_SECRET_NAME.search(words) or (is_some_key and looks_random))


def without_secrets(text: str) -> str:
    for secret in sorted(_known - {HIDDEN}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)
    return without_endpoint_keys(text)


def without_endpoint_keys(text: str) -> str:
    return re.sub(rf"{ENDPOINT_KEY_PREFIX}[0-9a-f]+", "[key]", text)
