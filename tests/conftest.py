import functools
import gc
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fixtures.templates import write_stand_in

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARED = Path(__file__).resolve().parents[2] / "shared"
COSTLY_FIXTURES = ("async_engine", "qwen_tokenizer", "research_engine")  # each serves many modules

# Most of the tests' time is XLA's, and many of them compile the same program.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache/callwright/tests"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run the real kernels on this machine's TPU or GPU, in place of their interpreters",
    )


def pytest_configure(config):
    if config.getoption("--accelerator"):
        # PyTorch, the reference, stays on the CPU, but several tests share the one device.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's would spin on the other's core


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep the tests that share a fixture on one worker, and hand out the longest groups first."""
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        costly = [name for name in COSTLY_FIXTURES if name in item.fixturenames]
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(costly[0] if costly else item.module.__name__))
    items.sort(key=lambda item: not item.nodeid.startswith("tests/serve/"))


def pytest_collection_finish():
    """PyTorch, JAX and the SDKs leave a million objects, which each collection would go through."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests compile a tiny program to run it a few times, so LLVM's optimizer only slows them.

    XLA's own passes, such as fusion, always run. LLVM's also run wherever the time or the compiled
    code matters: on trained weights, on an accelerator, and in the slow and the compile tests.
    """
    set_optimizing(
        item.config.getoption("--accelerator")
        or item.nodeid.startswith(("tests/compile/", "tests/installed/"))
        or any(map(item.get_closest_marker, ("slow", "optimized")))
        or any(name in item.fixturenames for name in ("granite", "async_engine"))
    )


def set_optimizing(is_on):
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_on)  # for the processes that we start
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_disable_most_optimizations", not is_on)


@pytest.fixture(autouse=True)
def repeatable_seeds(request, monkeypatch):
    """Random weights can write anything, so a request with no seed gets the same in every run."""
    if sequence := sys.modules.get("callwright.serve.engine.sequence"):
        seeds = random.Random(request.node.nodeid.partition("@")[0])
        monkeypatch.setattr(sequence, "secrets", SimpleNamespace(randbits=seeds.getrandbits))


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("needs the Qwen data and checks in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    """Gives the path of a real Qwen template by name, or without ../shared, of our stand-in."""
    if SHARED.is_dir() or os.environ.get("CI"):
        return lambda name: SHARED / "qwen" / "templates" / f"{name}.jinja"
    return functools.cache(
        functools.partial(write_stand_in, folder=tmp_path_factory.mktemp("templates"))
    )


@pytest.fixture(scope="session")
def granite():
    """The folder of the trained model."""
    import huggingface_hub

    try:
        patterns = ["*.json", "*.safetensors", "*.txt"]
        return Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=patterns))
    except Exception as error:
        unavailable(f"needs to download {GRANITE}: {type(error).__name__}")
