"""What /metrics reports. Every label takes its values from a fixed set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.engine import Engine
from callwright.toolcalls.events import Code

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "callwright_"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Requests that ended", "route", "status")
        self.request_seconds = self._histogram("request", "From arrival to the end", "route")
        self.first_token_seconds = self._histogram("first_token", "From arrival to the first token")
        self.token_seconds = self._histogram("token", "From one token of a reply to the next")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, cached or not")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in the cache")
        self.output_tokens = self._counter("output_tokens", "Tokens of replies, drawn or forced")
        self.forced_tokens = self._counter("forced_tokens", "Tokens that the sampler injected")
        self.tool_calls = self._counter("tool_calls", "Calls that the model began", "outcome")
        self.diagnostics = self._counter("diagnostics", "Diagnostics of chat turns", "code")
        # A rate misses the first event of a series that did not exist before it.
        for outcome in get_args(Outcome):
            self.tool_calls.labels(outcome)
        for code in Code:
            self.diagnostics.labels(code)

    def render(self, engine: Engine | None) -> bytes:
        """There is no engine while the model loads."""
        own = generate_latest(self._registry)
        return own + generate_latest(_EngineState(engine)) if engine else own

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        name = f"{_PREFIX}{name}_seconds"
        return Histogram(name, meaning, labels, registry=self._registry, buckets=_SECONDS)


@dataclass(frozen=True)
class _EngineState:
    engine: Engine

    def collect(self) -> Iterator[Metric]:
        scheduler, limits, ledger = self.engine.scheduler, self.engine.limits, self.engine.ledger
        held = limits.cache_tokens - scheduler.pool.free_count * limits.page_size
        for name, meaning, value in (
            ("running_requests", "Replies in the batch", len(scheduler.running)),
            ("waiting_requests", "Replies that wait for the batch", len(scheduler.waiting)),
            ("cache_used_tokens", "Room in the KV cache that running replies hold", held),
            ("cache_capacity_tokens", "The size of the KV cache", limits.cache_tokens),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("preemptions", "Times that a reply gave its pages back", scheduler.preemptions),
            ("guessed_tokens", "Tokens that speculation tried", ledger.guessed),
            ("accepted_tokens", "Guessed tokens that were right", ledger.accepted),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, value)
