"""The errors of one request. Their messages are written for its client."""

from callwright.sampling.errors import RequestError as RequestError


def too_long(tokens: int, limit: int) -> RequestError:
    """Agents match this message or this code, and respond by compacting their history."""
    message = f"prompt is too long: {tokens} tokens > {limit} maximum"
    return RequestError(message, param="prompt", code="context_length_exceeded")


class GenerationError(RuntimeError):
    """The request was accepted, and the engine could not finish it."""


class StoreDownError(RuntimeError):
    """The store of responses cannot be used for now."""
