"""Generation from token ids, with no HTTP."""

from callwright.serve.engine.engine import Engine
from callwright.serve.engine.images import Image
from callwright.serve.engine.request import Output, Request
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.options import EngineOptions

__all__ = [
    "Engine",
    "EngineOptions",
    "GenerationError",
    "Image",
    "Output",
    "Request",
    "RequestError",
]
