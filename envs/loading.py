"""From the name given to --env to a class."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

from envs.alarms import Origin, watch_for_alarms
from envs.base import Env
from envs.reward_function import env_of_scorers
from envs.reward_scorer import Scorer
from envs.user_modules import full_source, import_source
from verbatim.user_error import UserError

BUILT_IN = {
    "calculator": "calculator:Calculator",
    "calculator_tools": "calculator:CalculatorTools",
    "multiply": "multiply:Multiply",
    "gsm8k": "gsm8k:Gsm8k",
    "gsm8k_retry": "gsm8k:Gsm8kRetry",
    "math": "math_answer:Math",
    "command": "command:Command",
    "count": "count:Count",
    "judge": "judge:Judge",
    "skyrl_gym": "skyrl:SkyrlGym",
    "reasoning_gym": "reasoning:ReasoningGym",
}


_names: dict[object, str] = {}  # For each class from a file, a name that loads it from any folder.


@cache
def load(name: str) -> type[Env]:
    """The class for a built-in name, or for `file.py:name` or `package.module:name`.

    That name is an env class, a reward function or a list of them. Commas join the names of several functions.
    """
    if name in BUILT_IN:
        return _load_built_in(name)
    source, _, attributes = name.rpartition(":")
    is_module_name = all(part.isidentifier() for part in source.split("."))
    if not source.endswith(".py") and not is_module_name:
        raise UserError(
            f'no env "{name}". Use path/file.py:name, package.module:name, or one of: {", ".join(BUILT_IN)}.'
        )
    source = full_source(source)  # Running the file may change the working folder.
    watch_for_alarms()  # The file may say `from signal import alarm`.
    env_class = _load_from(source, attributes)
    _names[env_class] = f"{source}:{attributes}"
    return env_class


def name_of(env_class: object) -> str | None:
    """The name under which another process can load a class that `load` has read from a file."""
    return _names.get(env_class)


def _load_from(source: str, attributes: str) -> type[Env]:
    scorers = []
    for attribute in attributes.split(","):
        found = _find(source, attribute)
        if isinstance(found, list | tuple):
            for index, function in enumerate(found):
                scorers.append(_scorer(function, Origin(source, attribute, index)))
        elif not isinstance(found, type) or "," in attributes:
            scorers.append(_scorer(found, Origin(source, attribute)))
        elif issubclass(found, Env):
            return found
        else:
            raise UserError(f"{source}:{attribute} must be a subclass of envs.Env.")
    return env_of_scorers(scorers)


def _find(source: str, attribute: str) -> Any:
    module = import_source(source)
    found = getattr(module, attribute, None)
    if not callable(found) and not isinstance(found, list | tuple):
        defined = ", ".join(_defined_names(module)) or "none"
        raise UserError(f'{source} defines no class or function "{attribute}" (found: {defined}).')
    return found


def _scorer(function: Any, origin: Origin) -> Scorer:
    if not callable(function) or isinstance(function, type):
        raise UserError(
            f"{origin.source}:{origin.attribute} holds {function!r:.80}, which is not a reward function. "
            "For a reward model, pass --reward-model."
        )
    return Scorer(function, origin)


def _load_built_in(name: str) -> type[Env]:
    module_name, class_name = BUILT_IN[name].split(":")
    try:
        module = importlib.import_module(f"envs.{module_name}")
    except ModuleNotFoundError as error:
        package = str(error.name).replace("_", "-")
        raise UserError(f"the {name} env needs an optional package. Run: pip install {package}") from None
    return getattr(module, class_name)


def _defined_names(module: ModuleType) -> list[str]:
    """The classes and functions that a module defines itself, without those that it imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
