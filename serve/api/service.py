"""What the routes serve from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.api.extensions import SamplingFields
from callwright.serve.api.response_store import ResponseStore
from callwright.serve.chat import ReplyOptions, Turn
from callwright.serve.conversation import Conversation
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.worker import Worker
from callwright.serve.prompts.builder import PromptBuilder


@dataclass(frozen=True)
class Service:
    worker: Worker
    prompts: PromptBuilder
    started: int
    keep_alive_seconds: float = 3
    responses: ResponseStore = field(default_factory=ResponseStore)

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    @property
    def model_name(self) -> str:
        return self.engine.checkpoint.name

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
    ) -> Turn:
        options = ReplyOptions(
            samplings=fields.samplings(self.engine.default_sampling, count),
            max_tokens=max_tokens,
            stop=list(filter(None, stop)),
            ignore_eos=fields.ignore_eos,
            top_logprobs=top_logprobs,
            previewed=previewed if fields.stream else (),
        )
        return Turn(turn_id, self.worker, self.prompts, conversation, options)


def service_of(request: Request) -> Service:
    """The service, or a 503 if it is not fit to answer."""
    service: Service | None = request.app.state.service
    if service is None:
        raise HTTPException(503, "the model is still loading", {"Retry-After": "5"})
    if service.worker.failure:
        raise HTTPException(503, service.worker.failure)
    return service
