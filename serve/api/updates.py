"""The routes of --allow-updates, which change what the server runs."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callwright.model.errors import CheckpointError
from callwright.serve.api.common.body import parse_body
from callwright.serve.api.common.wire import AsciiJsonResponse, Fields, Json, validated
from callwright.serve.api.keys import OWNER
from callwright.serve.api.service import Service, ready_service
from callwright.serve.engine.engine import Engine, InFlight
from callwright.serve.errors import RequestError
from callwright.serve.offload import offload

_Body = TypeVar("_Body", bound=Fields)


class WeightsBody(Fields):
    model: str = Field(min_length=1)
    in_flight: InFlight = "finish"
    version: str | None = Field(None, min_length=1, max_length=256)


class AdapterName(Fields):
    lora_name: str = Field(min_length=1, max_length=256)


class AdapterBody(AdapterName):
    lora_path: str = Field(min_length=1)


async def _update_weights(service: Service, body: WeightsBody) -> None:
    update = service.async_engine.update_weights
    await update(body.model, in_flight=body.in_flight, version=body.version)


async def _load_adapter(service: Service, body: AdapterBody) -> None:
    if body.lora_name == service.model_name:
        raise RequestError("lora_name is the name of the model itself", param="lora_name")
    await service.async_engine.call(lambda one: one.load_adapter(body.lora_name, body.lora_path))


async def _unload_adapter(service: Service, body: AdapterName) -> None:
    await service.async_engine.call(lambda engine: engine.unload_adapter(body.lora_name))


def update_routes() -> list[Route]:
    def calling(method: Callable[[Engine], None]) -> Callable[[Service, Fields], Awaitable[None]]:
        return lambda service, _: service.async_engine.call(method)

    return [
        _route("/update_weights", WeightsBody, _update_weights),
        _route("/v1/load_lora_adapter", AdapterBody, _load_adapter),
        _route("/v1/unload_lora_adapter", AdapterName, _unload_adapter),
        _route("/release_cache", Fields, calling(Engine.release_cache)),
        _route("/restore_cache", Fields, calling(Engine.restore_cache)),
    ]


def _route(path: str, kind: type[_Body], act: Callable[[Service, _Body], Awaitable[None]]) -> Route:
    async def endpoint(request: Request) -> Response:
        service = ready_service(request)
        if service.client != OWNER:
            raise HTTPException(403, "this route takes only the key of --api-key")
        async with request.app.state.bodies.read(request) as data:
            fields: Json = await offload(lambda: parse_body(request, data)) if data else {}
        try:
            await act(service, validated(kind, fields))
        except CheckpointError as error:
            raise RequestError(str(error)) from error
        engine = service.engine
        return AsciiJsonResponse(
            {"weights_version": engine.weights_version, "adapters": engine.adapters}
        )

    return Route(path, endpoint, methods=["POST"])
