"""What one request did, for its log line and the metrics."""

import collections
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Sequence

from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.request import Output, Request
from callwright.serve.telemetry.metrics import Metrics
from callwright.toolcalls.events import Diagnostic

logger = logging.getLogger(__name__)


class Record:
    def __init__(self, metrics: Metrics) -> None:
        self.id, self.reply_id = f"req_{uuid.uuid4().hex}", ""
        self.status: int | None = None
        """A stream that breaks has the status that it would have had as a whole reply."""
        self.places = 0
        """How much of the batch and the queue it takes: one for each unfinished reply."""
        self._metrics, self._arrival = metrics, time.monotonic()
        self._tokens: collections.Counter[str] = collections.Counter()
        self._calls: collections.Counter[str] = collections.Counter()
        self._codes: collections.Counter[str] = collections.Counter()
        self._finishes: collections.Counter[str] = collections.Counter()
        self._uncounted_prompts: dict[int, int] = {}
        self._last_token: dict[int, float] = {}
        self._first_token_seconds: float | None = None

    def generate(
        self, worker: AsyncEngine, requests: Sequence[Request], replies_per_prompt: int
    ) -> AsyncGenerator[tuple[int, Output]]:
        """The worker's outputs, counted as they arrive. A prompt counts once."""
        self.places = len(requests)
        firsts = range(0, len(requests), replies_per_prompt)
        self._uncounted_prompts = {index: len(requests[index].prompt) for index in firsts}
        return worker.generate(requests, self._add_output)

    def _add_output(self, index: int, output: Output) -> None:
        metrics, now = self._metrics, time.monotonic()
        if length := self._uncounted_prompts.pop(index, 0):
            self._tokens.update(prompt=length, cached=output.cached_tokens)
            metrics.prompt_tokens.inc(length)
            metrics.cached_tokens.inc(output.cached_tokens)
        if count := len(output.tokens):
            self._tokens["output"] += count
            metrics.output_tokens.inc(count)
            metrics.forced_tokens.inc(sum(token.is_forced for token in output.tokens))
            if self._first_token_seconds is None:
                self._first_token_seconds = now - self._arrival
                metrics.first_token_seconds.observe(self._first_token_seconds)
            if last := self._last_token.get(index):
                for _ in range(count):
                    metrics.token_seconds.observe((now - last) / count)
            self._last_token[index] = now
        if output.finish_reason:
            self._finishes[output.finish_reason] += 1
            self.places = max(self.places - 1, 0)

    def add_calls(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._calls[outcome] += 1
            self._metrics.tool_calls.labels(outcome).inc()

    def add_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self._codes[diagnostic.code] += 1
            self._metrics.diagnostics.labels(diagnostic.code).inc()
            logger.debug("%s %r", self.id, diagnostic)

    def end(self, route: str) -> None:
        self._metrics.requests.labels(route, self.status).inc()
        self._metrics.request_seconds.labels(route).observe(time.monotonic() - self._arrival)

    def log(self, method: str, path: str) -> None:
        first = self._first_token_seconds
        fields = {
            "reply": self.reply_id,
            "seconds": f"{time.monotonic() - self._arrival:.3f}",
            "first_token": "" if first is None else f"{first:.3f}",
            **self._tokens,
            "finish": _counted(self._finishes),
            "calls": _counted(self._calls),
            "diagnostics": _counted(self._codes),
        }
        pairs = " ".join(f"{name}={value}" for name, value in fields.items() if value != "")
        level = logging.WARNING if self._codes or (self.status or 0) >= 500 else logging.INFO
        logger.log(level, "%s %s %s %s %s", self.id, method, path, self.status, pairs)


def _counted(counts: collections.Counter[str]) -> str:
    return ",".join(f"{name}:{count}" for name, count in counts.items())
