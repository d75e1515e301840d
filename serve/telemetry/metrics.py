"""The Prometheus metrics at /metrics. Every label takes its values from a small set."""

import importlib.metadata
from typing import get_args

import prometheus_client as prometheus

from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import FinishReason
from callwright.serve.telemetry.engine_metrics import PREFIX, EngineCollector
from callwright.toolcalls.events import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Dashboards name the bounds of the coarser steps, so those must stay.
_STEPS = 1, 1.5, 2, 2.5, 3.5, 5, 7.5
_SECONDS = [round(step * 10.0**power, 5) for power in range(-3, 3) for step in _STEPS]
_TOKENS = [2**power for power in range(21)]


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
        self.queue_seconds = self._histogram("queue", "Time from submission to the first step")
        self.prefill_seconds = self._histogram("prefill", "Time from then to the first output")
        self.prompt_length = self._lengths("prompt_length", "The length of each prompt")
        self.output_length = self._lengths("output_length", "The length of each choice")
        self.finishes = self._counter("finishes", "Choices that ended", "reason")
        self.key_requests = self._counter("key_requests", "Requests, by API key", "key", "status")
        self.key_tokens = self._counter("key_tokens", "Tokens, by API key", "key", "kind")
        build = prometheus.Info(PREFIX + "build", "The version", registry=self._registry)
        build.info({"version": importlib.metadata.version("callwright")})
        # Start each series at 0, or Prometheus's rate() would miss its first event.
        for outcome in get_args(Outcome):
            self.tool_calls.labels(outcome)
        for reason in (*get_args(FinishReason), "abort"):
            self.finishes.labels(reason)
        for code in Code:
            self.diagnostics.labels(code)

    def render(self, engine: Engine | None) -> bytes:
        """There is no engine while the model loads."""
        own = prometheus.generate_latest(self._registry)
        return own + prometheus.generate_latest(EngineCollector(engine)) if engine else own

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(PREFIX + name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> prometheus.Histogram:
        name, registry = f"{PREFIX}{name}_seconds", self._registry
        return prometheus.Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)

    def _lengths(self, name: str, meaning: str) -> prometheus.Histogram:
        name = f"{PREFIX}{name}_tokens"
        return prometheus.Histogram(name, meaning, registry=self._registry, buckets=_TOKENS)
