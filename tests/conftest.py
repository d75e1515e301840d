import functools
import os
from pathlib import Path

import pytest

from tests.fixtures.templates import write_stand_in

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARED = Path(__file__).resolve().parents[2] / "shared"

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep a module on one worker, so that it builds its fixtures once."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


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
