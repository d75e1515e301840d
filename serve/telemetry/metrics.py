"""The Prometheus metrics at /metrics. Every label takes its values from a fixed set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.engine import Engine
from callwright.toolcalls.events import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "callwright_"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Requests that ended", "route", "status")
        self.request_seconds = self._histogram("request", "End-to-end latency", "route")
        self.first_token_seconds = self._histogram("first_token", "Time to first token (TTFT)")
        self.token_seconds = self._histogram("token", "Inter-token latency")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens from the prefix cache")
        self.output_tokens = self._counter("output_tokens", "Output tokens, sampled or forced")
        self.forced_tokens = self._counter("forced_tokens", "Tokens that the sampler injected")
        self.tool_calls = self._counter("tool_calls", "Calls that the model began", "outcome")
        self.diagnostics = self._counter("diagnostics", "Diagnostics of chat turns", "code")
        # Start each series at 0, or Prometheus's rate() would miss its first event.
        for outcome in get_args(Outcome):
            self.tool_calls.labels(outcome)
        for code in Code:
            self.diagnostics.labels(code)

    def render(self, engine: Engine | None) -> bytes:
        """There is no engine while the model loads."""
        own = prometheus.generate_latest(self._registry)
        return own + prometheus.generate_latest(_EngineCollector(engine)) if engine else own

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(_PREFIX + name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> prometheus.Histogram:
        name, registry = f"{_PREFIX}{name}_seconds", self._registry
        return prometheus.Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)


@dataclass(frozen=True)
class _EngineCollector:
    engine: Engine

    def collect(self) -> Iterator[prometheus.Metric]:
        scheduler, limits, speculation = (
            self.engine.scheduler,
            self.engine.limits,
            self.engine.speculation,
        )
        held = scheduler.used_pages * limits.page_size
        for name, meaning, value in (
            ("running_requests", "Requests in the running batch", len(scheduler.running)),
            ("waiting_requests", "Requests waiting to be scheduled", len(scheduler.waiting)),
            ("cache_used_tokens", "KV cache held by running requests", held),
            ("cache_capacity_tokens", "The size of the KV cache", limits.cache_tokens),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("preemptions", "Requests preempted for lack of KV cache", scheduler.preemptions),
            (
                "guessed_tokens",
                "Draft tokens proposed for speculative decoding",
                speculation.drafted,
            ),
            ("accepted_tokens", "Draft tokens that were accepted", speculation.accepted),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, value)
