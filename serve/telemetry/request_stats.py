"""Counts what one request did, for its log line and for the metrics."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.request import Output, Request
from callwright.serve.telemetry.metrics import Metrics
from callwright.toolcalls.events import Diagnostic

logger = logging.getLogger(__name__)


class RequestStats:
    def __init__(self, metrics: Metrics) -> None:
        self.id, self.reply_id = f"req_{uuid.uuid4().hex}", ""
        self.status: int | None = None  # a stream that fails takes its error's status, not 200
        self.unfinished_choices = 0  # each one counts toward the limit of the batch and the queue
        self.is_preparing = False  # it then holds one place, since its choices are not yet known
        self._metrics, self._arrival = metrics, time.monotonic()
        self._tokens, self._finishes = Counter[str](), Counter[str]()
        self._calls, self._codes = Counter[str](), Counter[str]()
        self._uncounted_prompts: dict[int, int] = {}  # their lengths, by choice
        self._last_token_time: dict[int, float] = {}  # by choice
        self._first_token_seconds: float | None = None

    def observer(self, requests: Sequence[Request], n: int) -> Callable[[int, Output], None]:
        """A callback for `AsyncEngine.generate`. A prompt counts once for all its `n` choices."""
        self._uncounted_prompts = {i: len(requests[i].prompt) for i in range(0, len(requests), n)}
        return self._add_output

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
            if last := self._last_token_time.get(index):
                for _ in range(count):
                    metrics.token_seconds.observe((now - last) / count)
            self._last_token_time[index] = now
        if output.finish_reason:
            self._finishes[output.finish_reason] += 1
            self.unfinished_choices = max(self.unfinished_choices - 1, 0)

    def add_calls(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._calls[outcome] += 1
            self._metrics.tool_calls.labels(outcome).inc()

    def add_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self._codes[diagnostic.code] += 1
            self._metrics.diagnostics.labels(diagnostic.code).inc()
            logger.debug("%s %r", self.id, diagnostic)

    def finish(self, method: str, path: str, route: str) -> None:
        """Counts the request as ended, and writes its log line."""
        seconds, first = time.monotonic() - self._arrival, self._first_token_seconds
        self._metrics.requests.labels(route, self.status).inc()
        self._metrics.request_seconds.labels(route).observe(seconds)
        fields = {
            "reply": self.reply_id,
            "seconds": f"{seconds:.3f}",
            "first_token": "" if first is None else f"{first:.3f}",
            **self._tokens,
            "finish": _counted(self._finishes),
            "calls": _counted(self._calls),
            "diagnostics": _counted(self._codes),
        }
        pairs = " ".join(f"{name}={value}" for name, value in fields.items() if value != "")
        level = logging.WARNING if self._codes or (self.status or 0) >= 500 else logging.INFO
        logger.log(level, "%s %s %s %s %s", self.id, method, path, self.status, pairs)


def _counted(counts: Counter[str]) -> str:
    return ",".join(f"{name}:{count}" for name, count in counts.items())
