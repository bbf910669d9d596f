import gc
import importlib
import os
import shutil
from contextlib import suppress

import hypothesis
import pytest

from gpu_executor.core.threads import limit_spinning

limit_spinning()
os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
hypothesis.settings.register_profile("long", max_examples=4000)  # see tests/support/fuzzing.py


def _has_gpu():
    if not shutil.which("nvidia-smi"):  # spares most machines the import of torch
        return False
    import torch

    return torch.cuda.is_available()


# Triton reads this when a kernel is defined, so one process either compiles all kernels or interprets them all.
INTERPRET = os.environ.setdefault("TRITON_INTERPRET", "0" if _has_gpu() else "1") == "1"


# A first run compiles bytecode. Workers that all imported in one order would each compile it all.
_FIRST_IMPORTS = {
    "gw0": ("openai", "datasets"),
    "gw1": ("sympy", "numba"),
    "gw2": ("torch", "loradock_kernels.cpu.threads"),
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import a million objects that never die. Each full collection would walk them for a second."""
    gc.disable()
    try:
        for name in _FIRST_IMPORTS.get(os.environ.get("PYTEST_XDIST_WORKER"), ()):
            with suppress(ModuleNotFoundError):  # the gpu tests run on machines without the clients and trainers
                importlib.import_module(name)
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if INTERPRET and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter"):
        if not INTERPRET:
            pytest.skip("runs in Triton's interpreter: set TRITON_INTERPRET=1")
        from tests.support.interpreter import improve_interpreter

        improve_interpreter()


@pytest.fixture(scope="session", autouse=True)
def servers_without_recordings():
    """Many tests act while a stream runs, and from recordings a tiny model would finish it first.

    Engines in a test's own process keep the default, as do servers that are given `cuda_graphs=True`.
    """
    if INTERPRET:
        from testkit.stack import SMALL_EXECUTOR

        SMALL_EXECUTOR["cuda_graphs"] = False


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from testkit.models import make_model

    return make_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory, tiny_llama):
    """Three adapters of different ranks whose answers all differ."""
    from testkit.models import make_adapter

    folder = tmp_path_factory.mktemp("adapters")
    return {name: make_adapter(folder / name, tiny_llama, seed=r, r=r) for name, r in (("a", 16), ("b", 8), ("c", 32))}


@pytest.fixture
def poisoned_memory():
    """New tensors start as NaN, or the largest integer, so that reading what was never written shows."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
