"""Imports go one way, so that a file can be read without those above it."""

import ast
import re
import subprocess
import sys

import pytest
from tiny import ROOT

# A module may import from its own line and from later ones. It is on the line of the longest name that it is under.
LAYERS = [
    {"train_grpo", "train_sft"},
    {"rollout"},
    {"checkpoint", "update", "chat_template", "advantages", "losses", "envs"},  # `envs` stands for the built-in ones.
    {"verbatim.report"},
    {"verbatim.run"},
    {"verbatim.agents"},
    {"verbatim.sampling", "verbatim.training"},
    {"verbatim.data", "verbatim.workers"},
    {"verbatim.templates"},
    {"verbatim"},
    {"envs.base", "envs.tools", "episode"},
    {"verbatim.user_error", "verbatim.redaction"},
]
PLACES = {name: place for place, layer in enumerate(LAYERS) for name in layer}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    module_name(file): file for pattern in ("*.py", "envs/*.py", "verbatim/**/*.py") for file in ROOT.glob(pattern)
}


def part_of(module):
    """Its name in LAYERS, or None for a library or for a file that a fork has added at the top."""
    return max((name for name in PLACES if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def named_in(source):
    """Every module that the source imports, inside functions and for type checking too, or looks up by a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}"
                yield dotted if dotted in FILES else node.module
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:\w+", str(node.value)):
            yield node.value.partition(":")[0]
        elif isinstance(node, ast.Call) and re.search("import_module|__import__|resolve_name", ast.unparse(node.func)):
            yield from (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))


GRAPH = {module: set(named_in(file.read_text())) & FILES.keys() for module, file in FILES.items()}


def in_cycles(graph):
    while leaves := {name for name, imported in graph.items() if not imported}:
        graph = {name: imported - leaves for name, imported in graph.items() if name not in leaves}
    return graph


def parts_imported():
    graph = {name: set() for name in PLACES}
    for module, imported in GRAPH.items():
        if part_of(module):
            graph[part_of(module)] |= set(map(part_of, imported)) - {part_of(module), None}
    return graph


def test_imports_go_one_way():
    edges = [
        (module, one) for module, imported in GRAPH.items() for one in imported if part_of(module) and part_of(one)
    ]
    assert [edge for edge in edges if PLACES[part_of(edge[1])] < PLACES[part_of(edge[0])]] == []


@pytest.mark.parametrize("source", ['find("update:make_optimizer")', 'importlib.import_module("update")'])
def test_a_module_that_is_named_by_a_string_counts_as_imported(source):
    assert "update" in named_in(source)


def test_no_two_modules_or_folders_import_each_other():
    assert in_cycles(GRAPH) == {} and in_cycles(parts_imported()) == {}


def test_sampling_and_training_do_not_know_each_other():
    graph = parts_imported()
    assert "verbatim.training" not in graph["verbatim.sampling"]
    assert "verbatim.sampling" not in graph["verbatim.training"]


def test_no_private_name_is_imported_from_another_module():
    for module, file in FILES.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and part_of(node.module):
                assert not [alias.name for alias in node.names if alias.name.startswith("_")], module


def test_envs_holds_only_the_interface_the_tools_and_envs():
    for module in FILES.keys() - {"envs.base", "envs.tools"}:
        if module.startswith("envs."):
            assert re.search(r"^class \w+\(.*Env\b", FILES[module].read_text(), re.MULTILINE), module


def test_scripts_holds_only_commands():
    assert [file.name for file in ROOT.glob("scripts/*.py") if '__name__ == "__main__"' not in file.read_text()] == []


def test_what_a_worker_process_imports_brings_no_torch():
    modules = [module for module in FILES if module.startswith("verbatim.workers")] + ["envs.reward_function"]
    code = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
