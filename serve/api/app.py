"""The routes. They answer 503 until `app.state.service` is set."""

import dataclasses

import jax
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from callwright.serve.api.chat_completions import create_chat_completion
from callwright.serve.api.completions import create_completion
from callwright.serve.api.service import Service, service_of
from callwright.serve.api.wire import AsciiJsonResponse, Json, error_response
from callwright.serve.errors import GenerationError, RequestError


def create_app() -> Starlette:
    errors = (RequestError, GenerationError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(
        routes=[
            Route("/v1/chat/completions", create_chat_completion, methods=["POST"]),
            Route("/v1/completions", create_completion, methods=["POST"]),
            Route("/v1/models", _list_models),
            Route("/v1/models/{name:path}", _get_model),
            Route("/props", _props),
            Route("/health", _health),
        ],
        exception_handlers=dict.fromkeys(errors, error_response),
    )
    app.state.service = None
    return app


async def _health(request: Request) -> Response:
    service_of(request)
    return AsciiJsonResponse({"status": "ok"})


async def _list_models(request: Request) -> Response:
    return AsciiJsonResponse({"object": "list", "data": [_model(service_of(request))]})


async def _get_model(request: Request) -> Response:
    return AsciiJsonResponse(_model(service_of(request)))


def _model(service: Service) -> Json:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "callwright",
        "max_model_len": service.engine.limits.max_context,
    }


async def _props(request: Request) -> Response:
    service = service_of(request)
    engine, dialect = service.engine, service.prompts.dialect
    limits, scheduler = engine.limits, engine.scheduler
    sampling = dataclasses.asdict(engine.default_sampling)
    return AsciiJsonResponse(
        {
            "model": service.model_name,
            "architecture": engine.config.family,
            "dtype": engine.options.dtype,
            "quantize": engine.options.quantize,
            "device": jax.devices()[0].device_kind,
            "kernels": engine.kernels.report(),
            "tool_format": dialect.name if dialect else None,
            "max_context": limits.max_context,
            "max_batch": limits.max_batch,
            "step_tokens": limits.step_tokens,
            "cache_tokens": limits.cache_tokens,
            "page_size": limits.page_size,
            "default_sampling": {k: v for k, v in sampling.items() if isinstance(v, int | float)},
            "load": {
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
                "free_cache_tokens": scheduler.pool.free_count * limits.page_size,
                "preemptions": scheduler.preemptions,
            },
        }
    )
