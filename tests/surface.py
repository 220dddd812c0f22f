"""What a program can rely on: modules with their names and arguments, the scripts' flags, and the commands.

As a script in a checkout of a release, it prints the description that tests/test_release.py holds later code to:

    python tests/surface.py > surface.json
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest import mock

SCRIPTS = (
    "train_grpo train_sft rollout chat_template checkpoint benchmark report wandb_dashboard "
    "benchmark_endpoint benchmark_host benchmark_images check_gpu"
).split()


def plain_repr(value):
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def describe_arguments(function):
    """Each argument as [name, kind], and then its default if it has one."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = [parameter.name, parameter.kind.name]
        if parameter.default is not parameter.empty:
            entry.append("<function>" if inspect.isfunction(parameter.default) else plain_repr(parameter.default))
        described.append(entry)
    return described


def describe(value):
    """The arguments of a function or a class, and None for any other value."""
    is_ours = getattr(value, "__module__", "builtins") not in ("builtins", "typing", "collections.abc")
    if inspect.isclass(value) and value.__init__ in (argparse.ArgumentParser.__init__, argparse.HelpFormatter.__init__):
        return None  # These arguments are Python's own, and differ between its versions.
    if is_ours and (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        with suppress(ValueError):  # An exception class has no signature of its own.
            return describe_arguments(value)
    return None


def look_up(module, dotted_name):
    value = importlib.import_module(module)
    for name in dotted_name.split("."):
        value = getattr(value, name)
    return value


def public_names(body, prefix=""):
    for node in body:
        names = []
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign):
            names = [part.id for target in node.targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        elif isinstance(node, ast.AnnAssign) and not prefix:  # A dataclass's fields are among its arguments.
            names = [node.target.id]
        for name in names:
            if not name.startswith("_"):
                yield prefix + name
                if isinstance(node, ast.ClassDef):
                    yield from public_names(node.body, f"{name}.")


def imported_names(body, ours):
    """Each name that a module takes from another of ours, with that other module. A program can import it from both."""
    for node in body:
        if isinstance(node, ast.ImportFrom) and node.module in ours:
            for alias in node.names:
                if not alias.name.startswith("_"):
                    yield alias.name, node.module


class Parsing(Exception):
    pass


def describe_flags(script):
    """Each flag of the parser that the script's `main` builds."""

    def stop(parser, *arguments):
        raise Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            importlib.import_module(script).main([])
    except Parsing as parsing:
        actions = parsing.args[0]._actions
    flags = {}
    for action in actions:
        for flag in action.option_strings or [action.dest]:
            flags[flag] = dict(
                dest=action.dest,
                default=repr(action.default),
                nargs=action.nargs,
                required=action.required,
                choices=list(action.choices or ()),
            )
    return flags


def describe_checkout(root):
    files = {file.stem: file for file in [*root.glob("*.py"), *root.glob("scripts/*.py")]}
    for file in [*root.glob("envs/*.py"), *root.glob("verbatim/**/*.py")]:
        files[".".join(file.with_suffix("").parts).removesuffix(".__init__")] = file
    del files["verbatim._packaging"]
    modules, imports = {}, {}
    for module, file in sorted(files.items()):
        body = ast.parse(file.read_text()).body
        modules[module] = {name: describe(look_up(module, name)) for name in public_names(body)}
        if file.parent.name != "scripts":
            imports[module] = sorted(imported_names(body, files))
    runnable = [*root.glob("scripts/**/*.sh"), *root.glob("scripts/**/*.py"), *root.glob("chat_templates/*")]
    return dict(
        top_level=sorted(file.stem for file in root.glob("*.py")),
        modules=modules,
        imports=imports,
        flags={script: describe_flags(script) for script in SCRIPTS},
        commands=tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"],
        files=sorted(str(file.relative_to(root)) for file in runnable),
    )


def one_entry_a_line(value, depth):
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    entries = [f"{json.dumps(key)}: {one_entry_a_line(item, depth - 1)}" for key, item in value.items()]
    return "{\n" + ",\n".join(entries) + "\n}"


if __name__ == "__main__":
    sys.path[:0] = [".", "scripts"]
    print(one_entry_a_line(describe_checkout(Path()), depth=3))
