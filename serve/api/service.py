"""What the routes serve from."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.engine.engine import Engine
from callwright.serve.engine.worker import Worker
from callwright.serve.prompts.builder import PromptBuilder


@dataclass(frozen=True)
class Service:
    worker: Worker
    prompts: PromptBuilder
    started: int

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    @property
    def model_name(self) -> str:
        return self.engine.checkpoint.name


def service_of(request: Request) -> Service:
    """The service, or a 503 if it is not fit to answer."""
    service: Service | None = request.app.state.service
    if service is None:
        raise HTTPException(503, "the model is still loading", {"Retry-After": "5"})
    if service.worker.failure:
        raise HTTPException(503, service.worker.failure)
    return service
