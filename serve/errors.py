"""Errors whose message is meant for the user, not for a traceback."""

from callwright.kernels_pallas.errors import KernelError
from callwright.model.errors import CheckpointError, MeshError


class RequestError(ValueError):
    """The request is at fault. `param` names its field and `code` is for programs."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def too_long(tokens: int, limit: int) -> RequestError:
    """Agent clients know this message, or this code, as the sign to compact."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum"
    return RequestError(message, param="prompt", code="context_length_exceeded")


class GenerationError(RuntimeError):
    """The request was accepted, and the engine could not finish it."""


class StartupError(ValueError):
    """The options cannot be served on this machine."""


class BenchError(RuntimeError):
    """The server could not be timed."""


EXPLAINED = (BenchError, CheckpointError, KernelError, MeshError, StartupError)
"""A command that meets one prints its message, and no traceback."""
