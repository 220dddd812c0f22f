import functools
import importlib.metadata
import importlib.util
import os
import re
import sys

import pytest

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

from verbatim.model_files import quiet_libraries

quiet_libraries()

if importlib.util.find_spec("hypothesis"):  # The tests for GPUs do without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def names_only_gpu_tests(config):
    return all("test_gpu.py" in path for path in config.args)


def asks_for_gpu_tests(config):
    """By `-m gpu`, or by naming only tests/test_gpu.py."""
    by_mark = re.search(r"(?<!not )\bgpu\b", config.option.markexpr)
    return bool(by_mark) or names_only_gpu_tests(config)


def vllm_is_for_gpus():
    """The community build for CPUs has another name, and vLLM's own says +cpu."""
    try:
        return "+cpu" not in importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return False


def pytest_configure(config):
    """The other tests have a CPU's tolerances, and start more ranks than there may be GPUs."""
    import torch

    if torch.version.cuda is None or asks_for_gpu_tests(config):
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if vllm_is_for_gpus():
        sys.modules["vllm"] = None  # It cannot run on a CPU, so `importorskip` must not find it.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` must not import the other files: a GPU machine may lack their libraries."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None


def passes_engine_vllm(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "'--engine', 'vllm'" in repr(parameters)


def pytest_collection_modifyitems(config, items):
    import torch

    lacks_vllm = importlib.util.find_spec("vllm") is None
    for item in items:
        if lacks_vllm and passes_engine_vllm(item):
            item.add_marker(pytest.mark.skip(reason="needs a vLLM that runs here"))
        if item.get_closest_marker("gpu"):
            can_run = torch.cuda.is_available() or names_only_gpu_tests(config)  # They then take a tiny size.
            item.add_marker(pytest.mark.skipif(not can_run, reason="needs a GPU, and -m gpu"))
        elif not (item.get_closest_marker("slow") or item.get_closest_marker("long")):
            item.add_marker(pytest.mark.fast)


@pytest.fixture(scope="session")
def ranks():
    from verbatim.ranks import Ranks

    return Ranks()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny model."""
    from tiny import save_model

    return functools.cache(lambda architecture="llama": save_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The same for models that take images, by their family."""
    from vision_models import save_vision_model

    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of each optimizer step before clipping, by the name of the weight."""
    from verbatim.training.policy import Policy

    found, step = [], Policy.step

    def noted(policy, *arguments):
        found.append({name: weight.grad.full_tensor().clone() for name, weight in policy.model.named_parameters()})
        return step(policy, *arguments)

    monkeypatch.setattr(Policy, "step", noted)
    return found
