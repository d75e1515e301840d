"""Generation from token ids, with no HTTP."""

from callwright.model.errors import CheckpointError
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.images import Image
from callwright.serve.engine.request import Output, Request, ScoredToken, Steering
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import StartupError

__all__ = [
    "AsyncEngine",
    "CheckpointError",
    "Engine",
    "EngineOptions",
    "GenerationError",
    "Image",
    "Output",
    "Request",
    "RequestError",
    "ScoredToken",
    "StartupError",
    "Steering",
]
