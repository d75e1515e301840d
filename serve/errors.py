"""Errors whose messages are written for the user."""

from callwright.kernels_pallas.errors import KernelError
from callwright.model.errors import CheckpointError, MeshError
from callwright.sampling.errors import RequestError as RequestError


def too_long(tokens: int, limit: int) -> RequestError:
    """Agents match this message or this code, and respond by compacting their history."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum"
    return RequestError(message, param="prompt", code="context_length_exceeded")


class GenerationError(RuntimeError):
    """The request was accepted, and the engine could not finish it."""


class StartupError(ValueError):
    """The options cannot be served on this machine."""


class BenchError(RuntimeError):
    """A benchmark could not get a measurement from its server."""


# The command line prints the message of these errors without a traceback.
EXPLAINED = (BenchError, CheckpointError, KernelError, MeshError, StartupError)
