"""POST /v1/responses: runs a chat turn, and writes its events as Responses items."""

import contextlib
import functools
import itertools
import time
from collections.abc import AsyncGenerator, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.handler import GenerationHandler, json_reply
from callwright.serve.api.common.rollout import prompt_fields, token_fields_of
from callwright.serve.api.common.wire import (
    AsciiJsonResponse,
    Json,
    new_id,
    validated,
    without_nulls,
)
from callwright.serve.api.responses.items import OutputItem
from callwright.serve.api.responses.logprobs import TextLogprobs
from callwright.serve.api.responses.reader import ResponsesReader
from callwright.serve.api.responses.request import ResponsesBody
from callwright.serve.api.responses.store import NOT_STORED, ResponseStore
from callwright.serve.api.service import Service, ready_service
from callwright.serve.chat.turn import ChatTurn, Progress
from callwright.serve.errors import RequestError, StoreDownError
from callwright.serve.offload import offload
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.toolcalls.events import Code, Diagnostic, as_json


async def stored_response(request: Request) -> Response:
    service, response_id = ready_service(request), request.path_params["id"]
    store = service.responses
    if request.method == "DELETE":
        if await offload(lambda: store.delete(response_id)):
            return AsciiJsonResponse({"id": response_id, "object": "response", "deleted": True})
    elif request.query_params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed again", param="stream")
    elif stored := await offload(lambda: store.get(response_id)):
        return await json_reply(request, service, stored.response)
    raise HTTPException(404, f"the response {response_id!r} {NOT_STORED}")


def count_input_tokens(service: Service, fields: Json) -> Json:
    reader = ResponsesReader(validated(ResponsesBody, fields), service.responses)
    with _errors_name_input():
        count = len(service.prompts.tokens(reader.read()))
    return {"object": "response.input_tokens", "input_tokens": count}


class ResponsesHandler(GenerationHandler):
    def __init__(self, service: Service, stats: RequestStats, fields: Json) -> None:
        self._body = body = validated(ResponsesBody, fields)
        self._reader = reader = ResponsesReader(body, service.responses)
        with _errors_name_input():
            conversation = reader.read()
            options = body.reply_options(
                service.engine,
                service.client,
                reader.tools.function_names if service.streams_arguments(body) else (),
                body.max_output_tokens,
                top_logprobs=body.top_logprobs if body.wants_logprobs else None,
            )
            turn = ChatTurn(stats, service.async_engine, service.prompts, conversation, options)
        self._turn, self._store = turn, service.responses if body.store else None
        if self._store:
            self._store.check()
        self.is_streamed, (sampling,) = body.stream, options.samplings
        self.header = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name_for(body),
            **_echoed_fields(body),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            "background": False,
        }
        self._summarizes = body.summary is not None
        self._logprobs = TextLogprobs(service.engine.tokenizer) if body.wants_logprobs else None
        self._output: list[Json] = []
        self._open_item: OutputItem | None = None
        self._sequence = itertools.count()

    async def stream(self) -> AsyncGenerator[Json]:
        yield self._status_event("created", status="in_progress")
        yield self.keep_alive()
        outputs = []
        async with contextlib.aclosing(self._turn.run()) as steps:
            async for progress in steps:
                outputs.append(progress.output)
                for event in self._item_events(progress):
                    yield event
        ending = {"usage": self._usage(), "diagnostics": as_json(self._turn.diagnostics)}
        ending |= prompt_fields(self._body, self._turn.prompt_tokens)
        ending |= await token_fields_of(self._body, outputs)
        if progress.finish == "length":
            details = {"reason": "max_output_tokens"}
            last = self._status_event("incomplete", **ending, incomplete_details=details)
        else:
            last = self._status_event("completed", **ending, completed_at=int(time.time()))
        if self._store:
            await self._keep(self._store, last["response"])
        yield last

    async def full_reply(self) -> Json:
        *_, last = [event async for event in self.stream()]
        return dict(last["response"])

    def keep_alive(self) -> Json:
        return self._status_event("in_progress")

    def error_event(self, error: ErrorInfo) -> Json:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        return self._status_event("failed", error={"code": code, "message": error.message})

    def to_sse(self, event: Json) -> str:
        return super().to_sse(event | {"sequence_number": next(self._sequence)})

    async def _keep(self, store: ResponseStore, response: Json) -> None:
        """If the store cannot take it, the reply is still sent, and says that it was not kept."""
        try:
            await offload(functools.partial(store.put, response, self._reader.items))
        except (RequestError, StoreDownError) as error:
            self._turn.report(
                [Diagnostic(Code.FIELD_IGNORED, f"store was ignored: {error}", "store")]
            )
            response |= {"store": False, "diagnostics": as_json(self._turn.diagnostics)}

    def _item_events(self, progress: Progress) -> Iterator[Json]:
        if self._logprobs:
            self._logprobs.add(progress.output.tokens)
        for change in progress.changes:
            block = change.block
            if self._open_item is None:
                tool = self._reader.tools.identity(block.name) if block.kind == "call" else None
                self._open_item = OutputItem(block, tool, len(self._output), self._summarizes)
            logprobs = self._logprobs.take(change) if self._logprobs else []
            is_cut = progress.finish == "length" and change is progress.changes[-1]
            for event in self._open_item.events(change, logprobs, is_cut=is_cut):
                if event["type"] == "response.output_item.done":
                    self._output.append(event["item"])
                    self._open_item = None
                yield event

    def _status_event(self, stage: str, **fields: object) -> Json:
        unset = dict.fromkeys(("usage", "error", "incomplete_details", "completed_at"))
        # SDKs replace their copy of the response with this one, so include the unfinished item.
        output = [*self._output, *([self._open_item.snapshot] if self._open_item else [])]
        state = {"status": stage, "output": output, **unset, **fields}
        return {"type": f"response.{stage}", "response": self.header | state}

    def _usage(self) -> Json:
        usage = self._turn.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }


def _echoed_fields(body: ResponsesBody) -> Json:
    """The request's fields that a response repeats, with the defaults that SDKs require."""
    choice, form = body.tool_choice, body.text.format
    if isinstance(choice, dict) and choice.get("type") == "namespace":
        choice = {"type": "allowed_tools", "mode": "required", "tools": [choice]}
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = {"mode": "auto"} | without_nulls(choice)
    named = {"name": form.name} if form.type == "json_schema" else {}
    text_format = form.model_dump(by_alias=True, exclude_none=True, exclude={"name"}) | named
    return {
        **body.model_dump(include={"instructions", "parallel_tool_calls", "max_output_tokens"}),
        **body.model_dump(include={"store", "previous_response_id", "metadata", "top_logprobs"}),
        "tools": [{"type": "function"} | without_nulls(tool) for tool in body.tools],
        "tool_choice": choice,
        "reasoning": {"effort": body.reasoning.effort, "summary": body.summary},
        "text": {"format": text_format},
    }


@contextlib.contextmanager
def _errors_name_input() -> Iterator[None]:
    """Shared code blames the field `messages`, which this protocol calls `input`."""
    try:
        yield
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
