"""Errors that end a command. The command line imports these, so they must not need JAX."""

from callwright.kernels_pallas.errors import KernelError
from callwright.model.errors import CheckpointError, MeshError


class StartupError(ValueError):
    """The options cannot be served on this machine."""


class BenchError(RuntimeError):
    """A benchmark could not get a measurement from its server."""


# The command line prints the message of these errors without a traceback.
EXPLAINED = (BenchError, CheckpointError, KernelError, MeshError, StartupError)
