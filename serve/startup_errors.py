"""Errors that end a command. The command line imports these, so they must not need JAX."""

import contextlib
from collections.abc import Iterator

from callwright.kernels_pallas.errors import KernelError
from callwright.model.errors import CheckpointError, MeshError


class StartupError(ValueError):
    """The options cannot be served on this machine."""


class BenchError(RuntimeError):
    """A benchmark could not get a measurement from its server."""


# The command line prints the message of these errors without a traceback.
EXPLAINED = (BenchError, CheckpointError, KernelError, MeshError, StartupError)


@contextlib.contextmanager
def needing_extra(extra: str, flag: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"pip install '.[{extra}]' in Callwright's folder"
        raise StartupError(f"{flag} needs the package {error.name}. Run {advice}") from error
