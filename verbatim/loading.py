"""Loading the user's code: from the name given to --env to a class."""

import _signal
import ast
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from envs.base import Env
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
    "textarena": "text_arena:TextArena",
}


_names: dict[object, str] = {}  # For each class from a file, a name that loads it from any folder.


@dataclass(frozen=True)
class FunctionOrigin:
    """Where a worker process finds a function."""

    source: str  # a file's full path, or a module's name
    attribute: str
    index: int | None = None  # its place, if the attribute is a list

    def find(self) -> Callable[..., Any]:
        found = getattr(import_source(self.source), self.attribute)
        if self.index is None:
            return found
        return found[self.index]


@cache
def load(name: str) -> type[Env]:
    """The class for a built-in name, or for `file.py:name` or `package.module:name`.

    That name is an env class, a reward function or a list of them. Commas join the names of several functions.
    """
    if name in BUILT_IN:
        return load_built_in(name, BUILT_IN[name])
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


def file_of(name: str) -> Path | None:
    """The file of an env that is not built in."""
    source = name.rpartition(":")[0]
    file = import_source(full_source(source)).__file__ if source else None
    return Path(file) if file else None


def name_of(env_class: object) -> str | None:
    """The name under which another process can load a class that `load` has read from a file."""
    return _names.get(env_class)


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that `function` takes."""
    if not kwargs:
        return {}
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(kwargs)
    return {key: value for key, value in kwargs.items() if key in parameters}


def _load_from(source: str, attributes: str) -> type[Env]:
    origins = []
    for attribute in attributes.split(","):
        found = _find(source, attribute)
        if isinstance(found, list | tuple):
            origins += [FunctionOrigin(source, attribute, index) for index in range(len(found))]
        elif not isinstance(found, type) or "," in attributes:
            origins.append(FunctionOrigin(source, attribute))
        elif issubclass(found, Env):
            return found
        else:
            raise UserError(f"{source}:{attribute} must be a subclass of envs.Env.")
    return load_built_in("reward function", "reward_function:env_of_origins")(origins)


def _find(source: str, attribute: str) -> Any:
    module = import_source(source)
    found = getattr(module, attribute, None)
    if not callable(found) and not isinstance(found, list | tuple):
        defined = ", ".join(_defined_names(module)) or "none"
        raise UserError(f'{source} defines no class or function "{attribute}" (found: {defined}).')
    return found


def load_built_in(name: str, place: str) -> Any:
    """What lies at `place` in envs/. The envs import this package, so it knows them only by name."""
    module_name, class_name = place.split(":")
    try:
        module = importlib.import_module(f"envs.{module_name}")
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        package = "pillow" if missing == "PIL" else missing.replace("_", "-")
        raise UserError(f"the {name} env needs an optional package. Run: pip install {package}") from None
    return getattr(module, class_name)


def _defined_names(module: ModuleType) -> list[str]:
    """The classes and functions that a module defines itself, without those that it imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]


# ---- Importing a file by its path, or a module by its name ----


def full_source(source: str) -> str:
    """A name for `file.py` or `package.module` that holds in any working folder, and in a worker process."""
    with in_start_folder():
        if not source.endswith(".py"):
            _search_also(Path(os.getcwd()))
            return source
        path = Path(source).resolve()
    if not path.is_file():
        raise UserError(f"env file {source} does not exist.")
    return str(path)


@cache
def import_source(source: str) -> ModuleType:
    """The module for a result of `full_source`."""
    try:
        if source.endswith(".py"):
            return _run_file(Path(source))
        return importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UserError(f'no module "{source}". Install it, or give a path that ends in .py.') from None
        kind = "file" if source.endswith(".py") else "module"
        raise UserError(f"env {kind} {source} failed to import:\n{traceback.format_exc(limit=-1)}") from None


def _run_file(path: Path) -> ModuleType:
    _search_also(path.parent)  # so that it can import the files beside it
    levels = _relative_import_levels(path)
    root = path.parents[max(levels, 1) - 1]
    while (root.parent / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if (root / "__init__.py").is_file():
        _search_also(root.parent)  # so that it can import its own package by name
    if levels == 0:
        return _run_as(f"user_env_{path.stem}", path)

    package = ".".join([_package_name(root), *path.parent.relative_to(root).parts])
    package_module = importlib.import_module(package)
    if path.stem == "__init__":
        return package_module
    name = f"{package}.{path.stem.replace('.', '_')}"
    return sys.modules.get(name) or _run_as(name, path)


def _relative_import_levels(path: Path) -> int:
    """The most dots that an import in the file starts with."""
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _package_name(folder: Path) -> str:
    """The name to import a folder under: its own, if that finds it. A folder called "envs", for one, needs another."""
    if folder.name.isidentifier() and folder.name != "__main__":
        found = importlib.util.find_spec(folder.name)
        if found and folder in [Path(place).resolve() for place in found.submodule_search_locations or ()]:
            return folder.name

    name = f"user_package_{zlib.crc32(bytes(folder)):x}"
    if name in sys.modules:
        return name
    if (folder / "__init__.py").is_file():
        _run_as(name, folder / "__init__.py")
    else:
        spec = ModuleSpec(name, loader=None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _run_as(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


# ---- The folder that a run was started in, which relative paths mean wherever an env's os.chdir goes ----
#
# An env's move is not undone, since its own relative paths may depend on it.

_start_folder: ContextVar[str | None] = ContextVar("start_folder", default=None)


@contextmanager
def remembering_start_folder() -> Iterator[None]:
    """Remember the working folder for `in_start_folder`. Put this around a run, before any env is imported."""
    token = _start_folder.set(os.getcwd())
    try:
        yield
    finally:
        _start_folder.reset(token)


@contextmanager
def in_start_folder() -> Iterator[None]:
    """Go back to the start folder for a moment. This moves all threads, so use it only before episodes are played."""
    start = _start_folder.get()
    if start is None:
        yield
        return
    current = os.open(".", os.O_RDONLY)  # An env may have removed this folder, which then has no name.
    try:
        os.chdir(start)
        yield
    finally:
        os.fchdir(current)
        os.close(current)


# ---- Noticing code that sets an alarm, which Python allows only on a main thread ----

# Some libraries try to handle Ctrl-C when they are imported, and do without on a thread. That is no reason to move.
_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGXCPU)


class _NotOnMainThread(BaseException):
    """Raised where an alarm is set. It is no Exception, so that `except Exception: return 0.0` lets it pass."""


# The event to set if the code that is being watched tries to set an alarm.
alarm_watch: ContextVar[threading.Event | None] = ContextVar("tried_alarm", default=None)


@cache
def watch_for_alarms() -> None:
    """Wrap the functions that set an alarm. Unless `alarm_watch` is set, they act as they always do.

    `signal.signal` looks up `_signal.signal` at each call, so an earlier `from signal import signal` is caught too.
    The timers are watched for code that set its handler at import: their alarm would go off in the trainer's loop.
    """
    _signal.signal = _watched(_signal.signal, lambda number, *rest: number in _TIMER_SIGNALS)
    signal.alarm = _watched(signal.alarm, lambda seconds: seconds != 0)
    signal.setitimer = _watched(signal.setitimer, lambda which, seconds, *rest: seconds != 0)


def _watched(original: Callable[..., Any], is_for_an_alarm: Callable[..., bool]) -> Callable[..., Any]:
    @wraps(original)
    def watched(*args: Any) -> Any:
        tried_alarm = alarm_watch.get()
        if tried_alarm and threading.current_thread() is not threading.main_thread() and is_for_an_alarm(*args):
            tried_alarm.set()
            raise _NotOnMainThread
        return original(*args)

    return watched
