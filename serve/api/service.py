"""What the routes serve from."""

import dataclasses
from collections.abc import AsyncGenerator, Collection, Sequence
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from callwright.serve.api.common.extensions import SamplingFields
from callwright.serve.api.responses.store import ResponseStore
from callwright.serve.chat.conversation import Conversation
from callwright.serve.chat.turn import ChatTurn, ReplyOptions
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Output, Request
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.telemetry.metrics import Metrics
from callwright.serve.telemetry.record import Record

READER_SECONDS = 60
"""A client that takes none of its reply for this long is dropped."""


@dataclass(frozen=True)
class Service:
    worker: AsyncEngine
    prompts: PromptBuilder
    started: int
    keep_alive_seconds: float = 3
    reader_seconds: float = READER_SECONDS
    responses: ResponseStore = field(default_factory=ResponseStore)
    record: Record = field(default_factory=lambda: Record(Metrics()))
    """Each request is served from a copy, which has its own record here."""

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    @property
    def model_name(self) -> str:
        return self.engine.checkpoint.name

    def generate(
        self, reply_id: str, requests: Sequence[Request], replies_per_prompt: int
    ) -> AsyncGenerator[tuple[int, Output]]:
        """The requests must have passed `engine.check`."""
        self.record.reply_id = reply_id
        return self.record.generate(self.worker, requests, replies_per_prompt)

    def turn(
        self,
        turn_id: str,
        conversation: Conversation,
        fields: SamplingFields,
        *,
        max_tokens: int | None,
        previewed: Collection[str],
        count: int = 1,
        stop: Sequence[str] = (),
        top_logprobs: int | None = None,
    ) -> ChatTurn:
        options = ReplyOptions(
            samplings=fields.samplings(self.engine.default_sampling, count),
            max_tokens=max_tokens,
            stop=list(filter(None, stop)),
            ignore_eos=fields.ignore_eos,
            cache_salt=fields.cache_salt,
            top_logprobs=top_logprobs,
            previewed=previewed if fields.stream else (),
        )
        self.record.reply_id = turn_id
        return ChatTurn(self.record, self.worker, self.prompts, conversation, options)


def service_of(request: HTTPConnection) -> Service:
    """The service, or a 503 if it is not fit to answer."""
    service: Service | None = request.app.state.service
    if service is None:
        raise HTTPException(503, "the model is still loading", {"Retry-After": "5"})
    if request.app.state.is_draining:
        headers = {"Retry-After": "1", "Connection": "close"}
        raise HTTPException(503, "the server is shutting down", headers)
    if service.worker.failure:
        raise HTTPException(503, service.worker.failure)
    return dataclasses.replace(service, record=request.state.record)
