"""The loaded model and the other state that all requests share."""

from dataclasses import dataclass, field, replace

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.api.common.errors import CLOSING
from callwright.serve.api.common.fields import ConversationFields, SamplingFields
from callwright.serve.api.keys import OWNER
from callwright.serve.api.responses.store import MemoryBackend, ResponseStore, StoreBackend
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.engine import Engine
from callwright.serve.options import ServerOptions
from callwright.serve.prompts.builder import PromptBuilder

READER_SECONDS = 60  # a client that reads none of its reply for this long is disconnected
SHUT_DOWN = "the server shut down before the reply ended"


@dataclass(frozen=True)
class Service:
    async_engine: AsyncEngine
    prompts: PromptBuilder
    started: int  # Unix time
    keep_alive_seconds: float = 3
    reader_seconds: float = READER_SECONDS
    options: ServerOptions = field(default_factory=ServerOptions)
    store: StoreBackend = field(default_factory=MemoryBackend)
    client: str = OWNER
    """Each request gets a copy of the service, with the name of its API key."""

    @property
    def responses(self) -> ResponseStore:
        return ResponseStore(self.store, self.client)

    @property
    def engine(self) -> Engine:
        return self.async_engine.engine

    @property
    def model_name(self) -> str:
        return self.options.served_model_name or self.engine.checkpoint.name

    def name_for(self, body: SamplingFields) -> str:
        """The `model` of a request's reply."""
        return body.adapter(self.engine) or self.model_name

    def streams_arguments(self, body: ConversationFields) -> bool:
        asked = body.stream_arguments
        return self.options.stream_arguments if asked is None else asked


def ready_service(request: Request) -> Service:
    """Raises a 503 while the server loads or shuts down, and after the engine has failed."""
    service: Service | None = request.app.state.service
    if service is None:
        raise HTTPException(503, "the model is still loading", {"Retry-After": "5"})
    if request.app.state.is_draining:
        raise HTTPException(503, "the server is shutting down", CLOSING)
    if service.async_engine.failure:
        raise HTTPException(503, service.async_engine.failure)
    return replace(service, client=request.state.stats.client or OWNER)
