"""OpenTelemetry traces: a span for each request, with one inside it for each stage."""

import importlib.metadata
import time
import urllib.parse
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from callwright.serve.telemetry.request_stats import RequestStats

_EXPORT_SECONDS = 3  # a collector that is down delays a shutdown by no more than this


class Tracer:
    """Spans are written when their request has ended, so that tracing costs a step nothing."""

    def __init__(self, endpoint: str) -> None:
        if not urllib.parse.urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        own = {
            "service.name": "callwright",
            "service.version": importlib.metadata.version("callwright"),
        }
        resource = Resource.create(own).merge(OTELResourceDetector().detect())  # variables win
        self._provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("callwright")

    def record(
        self, stats: RequestStats, method: str, route: str, headers: Mapping[str, str]
    ) -> str:
        """Returns the trace's id."""
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        span = self._tracer.start_span(
            f"{method} {route}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            start_time=nanoseconds(stats.arrival),
            attributes={
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": stats.status or 0,
                "gen_ai.response.id": stats.reply_id,
                "gen_ai.response.finish_reasons": list(stats.finishes),
                "gen_ai.usage.input_tokens": stats.tokens["prompt"],
                "gen_ai.usage.cache_read.input_tokens": stats.tokens["cached"],
                "gen_ai.usage.output_tokens": stats.tokens["output"],
                "callwright.request_id": stats.id,
                "callwright.key": stats.client or "",
            },
        )
        inside = trace.set_span_in_context(span)
        for name, start, end in stats.stages():
            self._tracer.start_span(name, inside, start_time=nanoseconds(start)).end(
                nanoseconds(end)
            )
        if (stats.status or 0) >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(nanoseconds(time.monotonic()))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()
