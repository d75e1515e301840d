"""POST /v1/responses, and the routes of a stored response."""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from callwright.serve.api.common.replies import Reply
from callwright.serve.api.common.wire import (
    AsciiJsonResponse,
    Failure,
    Json,
    dump,
    new_id,
    validated,
    without_nulls,
)
from callwright.serve.api.responses.items import Item
from callwright.serve.api.responses.reader import ResponsesReader
from callwright.serve.api.responses.request import ResponsesBody
from callwright.serve.api.responses.store import ResponseStore
from callwright.serve.api.service import Service, service_of
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.toolcalls.events import as_json

_UNKNOWN = "is not stored: it was never made, had store false, or has been deleted or evicted"


async def stored_response(request: Request) -> Response:
    store, response_id = service_of(request).responses, request.path_params["id"]
    if request.method == "DELETE":
        if store.delete(response_id):
            return AsciiJsonResponse({"id": response_id, "object": "response", "deleted": True})
    elif request.query_params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed again", param="stream")
    elif stored := await run_in_threadpool(store.get, response_id):
        return AsciiJsonResponse(stored.response)
    raise HTTPException(404, f"the response {response_id!r} {_UNKNOWN}")


def count_input_tokens(service: Service, fields: Json) -> Json:
    body = validated(ResponsesBody, fields)
    with _blaming_input():
        conversation = ResponsesReader(body).read(*_items(body, service.responses))
        count = len(service.prompts.tokens(conversation))
    return {"object": "response.input_tokens", "input_tokens": count}


class ResponsesReply(Reply):
    def __init__(self, service: Service, fields: Json) -> None:
        body = validated(ResponsesBody, fields)
        self.is_streamed = body.stream
        self._store = service.responses if body.store else None
        self._input, first_own = _items(body, service.responses)
        reader = ResponsesReader(body)
        self._origins, response_id = reader.tools.origins, new_id("resp_")
        with _blaming_input():
            self._turn = service.turn(
                response_id,
                reader.read(self._input, first_own),
                body,
                max_tokens=body.max_output_tokens,
                previewed=reader.tools.function_names if body.stream_arguments else (),
            )
        sampling = body.samplings(service.engine.default_sampling)[0]
        self._fixed = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            **body.echo(),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            "background": False,
        }
        self._output: list[Json] = []
        self._open: Item | None = None
        self._sequence = itertools.count()

    async def events(self) -> AsyncGenerator[Json]:
        yield self._lifecycle("created", status="in_progress")
        yield self.keep_alive()
        async with contextlib.aclosing(self._turn.run()) as steps:
            async for progress in steps:
                for change in progress.changes:
                    if change.stage == "begin":
                        origin = self._origins.get(change.block.name)
                        item = self._open = Item(change.block, origin, len(self._output))
                    is_cut = progress.finish == "length" and change is progress.changes[-1]
                    for event in item.events(change, is_cut=is_cut):
                        if event["type"] == "response.output_item.done":
                            self._output.append(event["item"])
                            self._open = None
                        yield event
        ending = {"usage": self._usage(), "diagnostics": as_json(self._turn.diagnostics)}
        if progress.finish == "length":
            details = {"reason": "max_output_tokens"}
            last = self._lifecycle("incomplete", **ending, incomplete_details=details)
        else:
            last = self._lifecycle("completed", **ending, completed_at=int(time.time()))
        if self._store:
            await run_in_threadpool(self._store.put, last["response"], self._input)
        yield last

    async def whole(self) -> Json:
        *_, last = [event async for event in self.events()]
        return dict(last["response"])

    def keep_alive(self) -> Json:
        return self._lifecycle("in_progress")

    def failed(self, failure: Failure) -> Json:
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        return self._lifecycle("failed", error={"code": code, "message": failure.message})

    def frame(self, event: Json) -> str:
        return super().frame(event | {"sequence_number": next(self._sequence)})

    def _lifecycle(self, stage: str, **fields: object) -> Json:
        unset = dict.fromkeys(("usage", "error", "incomplete_details", "completed_at"))
        # Clients replace their copy with this one, so it must have the item that is still open.
        output = [*self._output, *([self._open.so_far] if self._open else [])]
        state = {"status": stage, "output": output, **unset, **fields}
        return {"type": f"response.{stage}", "response": self._fixed | state}

    def _usage(self) -> Json:
        usage = self._turn.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }


def _items(body: ResponsesBody, store: ResponseStore) -> tuple[list[Json], int]:
    """The whole conversation's items, and where the request's own begin."""
    items: list[Json] = []
    if (previous := body.previous_response_id) is not None:
        if (stored := store.get(previous)) is None:
            raise RequestError(
                f"previous_response_id {previous!r} {_UNKNOWN}",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        items = stored.items
    return [*items, *_resolved(body.input, store)], len(items)


def _resolved(items: list[Json], store: ResponseStore) -> Iterator[Json]:
    characters = 0
    for item in items:
        if item.get("type") != "item_reference" and without_nulls(item).keys() != {"id"}:
            yield item
        elif found := store.output_item(str(item.get("id"))):
            characters += len(dump(found))
            check_limit("body_bytes", characters, "the size of the items referred to", "input")
            yield found
        else:
            raise RequestError(f"the item {item.get('id')!r:.200} {_UNKNOWN}", param="input")


@contextlib.contextmanager
def _blaming_input() -> Iterator[None]:
    """The code that all protocols share calls the conversation `messages`."""
    try:
        yield
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
