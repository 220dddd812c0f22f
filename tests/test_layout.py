"""Imports go one way, so that a file can be read without those above it."""

import ast
import re
import subprocess
import sys

from tiny import ROOT

from verbatim import old_names

# A module may import from its own layer and from later ones. It is in the layer of the longest name that it is under.
LAYERS = [
    {"train_grpo", "train_sft"},
    {"rollout", "checkpoint"},
    {"update", "chat_template", "envs"},  # `envs` stands for the built-in ones.
    {"advantages", "losses"},
    {"verbatim"},
    {"envs.__init__", "envs.base", "envs.tools"},
    {"episode"},
    {"verbatim.user_error", "verbatim.compact", "verbatim.old_names"},  # These import nothing of ours.
]


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    module_name(file): file for pattern in ("*.py", "envs/*.py", "verbatim/**/*.py") for file in ROOT.glob(pattern)
}


def layer_of(module):
    """None for a library, or for a file that a fork has added at the top."""
    module = "envs.__init__" if module == "envs" else module
    names = [
        (name, place) for place, layer in enumerate(LAYERS) for name in layer if f"{module}.".startswith(f"{name}.")
    ]
    return max(names, key=lambda entry: len(entry[0]), default=(None, None))[1]


def imports_of(file):
    """Every module that the file names, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}"
                yield dotted if dotted in FILES or dotted in old_names._NEW_NAMES else node.module


def test_imports_go_one_way():
    wrong = []
    for module, file in FILES.items():
        for imported in imports_of(file):
            if None not in (layer_of(module), layer_of(imported)) and layer_of(imported) < layer_of(module):
                wrong.append(f"{module} imports {imported}")
    assert wrong == []


def test_envs_holds_only_the_interface_the_tools_and_envs():
    for module in FILES.keys() - {"envs.base", "envs.tools"}:
        if module.startswith("envs."):
            assert re.search(r"^class \w+\(.*Env\b", FILES[module].read_text(), re.MULTILINE), module


def test_nothing_imports_what_is_only_for_old_programs():
    assert [module for module, file in FILES.items() if "verbatim.released" in imports_of(file)] == []


def test_what_a_worker_process_imports_brings_no_torch():
    modules = [module for module in FILES if module.startswith("verbatim.workers")] + ["envs.reward_function"]
    code = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_no_two_modules_import_each_other():
    graph = {module: set(imports_of(file)) & FILES.keys() for module, file in FILES.items()}
    while leaves := {module for module, imported in graph.items() if not imported}:
        graph = {module: imported - leaves for module, imported in graph.items() if module not in leaves}
    assert graph == {}


def test_none_of_our_code_uses_an_old_name():
    old = old_names._NEW_NAMES.keys() - FILES.keys()
    ours = [file for module, file in FILES.items() if layer_of(module) is not None]
    for file in [*ours, *ROOT.glob("scripts/**/*.py")]:
        assert not old & set(imports_of(file)), file
