"""The table of routes, and the read-only ones. Most answer 503 until `app.state.service` is set."""

import dataclasses
import datetime
from collections.abc import Awaitable, Callable
from functools import partial

import jax
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from callwright.model.checkpoint.describe import quantization_of
from callwright.serve.api.access import AccessMiddleware
from callwright.serve.api.chat.route import ChatHandler
from callwright.serve.api.common.body import BodyBuffers
from callwright.serve.api.common.errors import error_response
from callwright.serve.api.common.handler import GenerationHandler, json_endpoint
from callwright.serve.api.common.wire import AsciiJsonResponse, Json
from callwright.serve.api.completions.route import CompletionHandler
from callwright.serve.api.keys import ApiKeys
from callwright.serve.api.messages.route import MessagesHandler, count_tokens
from callwright.serve.api.responses import route as responses
from callwright.serve.api.service import SHUT_DOWN, Service, ready_service
from callwright.serve.api.tokenize import apply_template, detokenize, tokenize, tokenizer_info
from callwright.serve.api.updates import update_routes
from callwright.serve.errors import GenerationError, RequestError, StoreDownError
from callwright.serve.limits import LIMITS
from callwright.serve.options import ServerOptions
from callwright.serve.playground import playground
from callwright.serve.startup_errors import needing_extra
from callwright.serve.telemetry.metrics import CONTENT_TYPE, Metrics
from callwright.serve.telemetry.middleware import ID_HEADERS, StatsMiddleware

HANDLERS: dict[str, type[GenerationHandler]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/responses": responses.ResponsesHandler,
    "/v1/messages": MessagesHandler,
}
_POST_ROUTES: dict[str, Callable[[Request], Awaitable[Response]]] = {
    **{path: handler.endpoint for path, handler in HANDLERS.items()},
    "/v1/responses/input_tokens": partial(json_endpoint, responses.count_input_tokens),
    "/v1/messages/count_tokens": partial(json_endpoint, count_tokens),
    "/tokenize": partial(json_endpoint, tokenize),
    "/detokenize": partial(json_endpoint, detokenize),
    "/apply-template": partial(json_endpoint, apply_template),
}


def create_app(options: ServerOptions | None = None) -> Starlette:
    options = options or ServerOptions()
    keys = ApiKeys(options.api_key, options.api_key_file)
    middleware = [Middleware(StatsMiddleware), Middleware(AccessMiddleware, options, keys)]
    if options.allow_origin:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=options.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
        middleware.insert(0, cors)
    errors = (RequestError, GenerationError, StoreDownError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in _POST_ROUTES.items()),
            Route("/v1/responses/{id}", responses.stored_response, methods=["GET", "DELETE"]),
            Route("/v1/models", _list_models),
            Route("/v1/models/{name:path}", _get_model),
            *(update_routes() if options.allow_updates else ()),
            Route("/tokenizer_info", _tokenizer_info),
            Route("/props", _props),
            Route("/health", _health),
            Route("/metrics", _metrics),
            Route("/", playground),
        ],
        middleware=middleware,
        exception_handlers=dict.fromkeys(errors, error_response),
    )
    app.state.options, app.state.metrics, app.state.bodies = options, Metrics(), BodyBuffers()
    app.state.service, app.state.is_draining, app.state.open_requests = None, False, {}
    app.state.shutdown_reason = SHUT_DOWN
    app.state.tracer = None
    if options.otlp_endpoint:
        with needing_extra("otel", "--otlp-endpoint"):
            from callwright.serve.telemetry.traces import Tracer
        app.state.tracer = Tracer(options.otlp_endpoint)
    return app


async def _health(request: Request) -> Response:
    ready_service(request)
    return AsciiJsonResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    """Never answers 503, since metrics matter most when something is wrong."""
    state = request.app.state
    text = state.metrics.render(state.service.engine if state.service else None)
    return Response(text, media_type=CONTENT_TYPE)


async def _tokenizer_info(request: Request) -> Response:
    return AsciiJsonResponse(tokenizer_info(ready_service(request)))


async def _list_models(request: Request) -> Response:
    service = ready_service(request)
    cards = [_model_card(service, name) for name in (service.model_name, *service.engine.adapters)]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return AsciiJsonResponse({"object": "list", "data": cards, **page})


async def _get_model(request: Request) -> Response:
    service, name = ready_service(request), request.path_params["name"]
    name = name if name in service.engine.adapters else service.model_name
    return AsciiJsonResponse(_model_card(service, name))


def _model_card(service: Service, name: str) -> Json:
    """Has the fields of both OpenAI's and Anthropic's model objects."""
    return {
        "id": name,
        "parent": None if name == service.model_name else service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "callwright",
        "max_model_len": service.engine.limits.max_context,
        "type": "model",
        "display_name": name,
        "created_at": datetime.datetime.fromtimestamp(service.started, datetime.UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.engine.limits.max_context,
    }


async def _props(request: Request) -> Response:
    service = ready_service(request)
    engine, dialect = service.engine, service.prompts.dialect
    limits, scheduler, model = engine.limits, engine.scheduler, engine.deployment.model
    sampling = dataclasses.asdict(engine.default_sampling)
    return AsciiJsonResponse(
        {
            "model": service.model_name,
            "architecture": engine.config.family,
            "dtype": engine.options.dtype,
            "quantize": quantization_of(model),
            "kv_cache_dtype": engine.options.kv_cache_dtype.replace("auto", engine.options.dtype),
            "device": jax.local_devices()[0].device_kind,
            "tensor_parallel": model.partition.tensor,
            "expert_parallel": model.partition.expert,
            "data_parallel_attention": model.partition.is_data_parallel,
            "hosts": engine.deployment.hosts.count,
            "kernels": engine.kernels.report(),
            "tool_format": dialect.name if dialect else None,
            "chat_template": service.prompts.template,
            "auto_constraint": service.prompts.auto_constraint,
            "processors": [processor.name for processor in engine.processors],
            "adapters": engine.adapters,
            "weights_version": engine.weights_version,
            "speculate": engine.options.speculate,
            "max_context": limits.max_context,
            "max_batch": limits.max_batch,
            "max_queue": request.app.state.options.max_queue,
            "max_connections": request.app.state.options.connection_limit,
            "request_limits": dataclasses.asdict(LIMITS),
            "step_tokens": limits.step_tokens,
            "cache_tokens": limits.cache_tokens,
            "host_cache_mib": engine.options.host_cache_mib,
            "snapshots": limits.snapshot_count,
            "image_tokens": engine.image_format.most_tokens if engine.image_format else None,
            "page_size": limits.page_size,
            "default_sampling": {k: v for k, v in sampling.items() if isinstance(v, int | float)},
            "load": {
                "running": len(scheduler.running),
                "waiting": len(scheduler.queued),
                "free_cache_tokens": limits.cache_tokens - scheduler.used_pages * limits.page_size,
                "preemptions": scheduler.preemptions,
                "guessed_tokens": engine.speculation.drafted,
                "accepted_tokens": engine.speculation.accepted,
            },
        }
    )
