"""Counts what one request did, for its log line, its trace and the metrics."""

import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from callwright.serve.api.keys import OWNER
from callwright.serve.chat.outcomes import Outcome
from callwright.serve.engine.request import Output, Request
from callwright.serve.telemetry.metrics import Metrics
from callwright.toolcalls.events import Diagnostic

_STAGES = "queue", "prefill", "decode"

logger = logging.getLogger(__name__)


@dataclass
class _Choice:
    uncounted_prompt: int  # its length, if this is the prompt's first choice
    length: int = 0
    last_token_time: float | None = None
    has_ended: bool = False


class RequestStats:
    def __init__(self, metrics: Metrics, callers_id: str | None = None) -> None:
        self.id, self.reply_id = callers_id or f"req_{uuid.uuid4().hex}", ""
        self.client: str | None = None  # the name of its API key, once that is accepted
        self.status: int | None = None  # a stream that fails takes its error's status, not 200
        self.unfinished_choices = 0  # each one counts toward the limit of the batch and the queue
        self.is_preparing = False  # it then holds one place, since its choices are not yet known
        self.arrival, self.tokens = time.monotonic(), Counter[str]()
        self.finishes, self._calls, self._codes = Counter[str](), Counter[str](), Counter[str]()
        self._metrics = metrics
        self._choices: list[_Choice] = []
        self._stage_starts: list[float] = []
        self._last_output: float | None = None
        self._first_token_seconds: float | None = None

    def observer(self, requests: Sequence[Request], n: int) -> Callable[[int, Output], None]:
        """A callback for `AsyncEngine.generate`. A prompt counts once for all its `n` choices."""
        self._choices = [_Choice(len(one.prompt) * (i % n == 0)) for i, one in enumerate(requests)]
        self._stage_starts = [time.monotonic()]
        return self._add_output

    def stages(self) -> list[tuple[str, float, float]]:
        """Those that it reached, each with its start and end. The first choice to run sets them."""
        times = itertools.pairwise([*self._stage_starts, self._last_output or time.monotonic()])
        return [(name, *span) for name, span in zip(_STAGES, times, strict=False)]

    def _add_output(self, index: int, output: Output) -> None:
        metrics, choice, now = self._metrics, self._choices[index], time.monotonic()
        self._last_output = now
        if len(self._stage_starts) == 1 and output.started_at:
            metrics.queue_seconds.observe(output.started_at - self._stage_starts[0])
            metrics.prefill_seconds.observe(now - output.started_at)
            self._stage_starts += output.started_at, now
        if length := choice.uncounted_prompt:
            choice.uncounted_prompt = 0
            self.tokens.update(prompt=length, cached=output.cached_tokens)
            metrics.prompt_tokens.inc(length)
            metrics.prompt_length.observe(length)
            metrics.cached_tokens.inc(output.cached_tokens)
        if count := len(output.tokens):
            self.tokens["output"] += count
            metrics.output_tokens.inc(count)
            metrics.forced_tokens.inc(sum(token.is_forced for token in output.tokens))
            if self._first_token_seconds is None:
                self._first_token_seconds = now - self.arrival
                metrics.first_token_seconds.observe(self._first_token_seconds)
            if last := choice.last_token_time:
                for _ in range(count):
                    metrics.token_seconds.observe((now - last) / count)
            choice.length, choice.last_token_time = choice.length + count, now
        if output.finish_reason:
            self.finishes[output.finish_reason] += 1
            self.unfinished_choices = max(self.unfinished_choices - 1, 0)
            self._end(choice, output.finish_reason)

    def _end(self, choice: _Choice, reason: str) -> None:
        if not choice.has_ended:
            choice.has_ended = True
            self._metrics.finishes.labels(reason).inc()
            self._metrics.output_length.observe(choice.length)

    def add_calls(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._calls[outcome] += 1
            self._metrics.tool_calls.labels(outcome).inc()

    def add_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self._codes[diagnostic.code] += 1
            self._metrics.diagnostics.labels(diagnostic.code).inc()
            logger.debug("%s %r", self.id, diagnostic)

    def finish(self, method: str, path: str, route: str, trace_id: str = "") -> None:
        """Counts the request as ended, and writes its log line."""
        metrics, seconds = self._metrics, time.monotonic() - self.arrival
        metrics.requests.labels(route, self.status).inc()
        metrics.request_seconds.labels(route).observe(seconds)
        if len(self._stage_starts) == 1 and not self._last_output:  # it left before any output
            metrics.queue_seconds.observe(time.monotonic() - self._stage_starts[0])
        for choice in self._choices:
            self._end(choice, "abort")
        if self.client:
            metrics.key_requests.labels(self.client, self.status).inc()
            for kind, count in self.tokens.items():
                metrics.key_tokens.labels(self.client, kind).inc(count)
        fields = {
            "reply": self.reply_id,
            "seconds": seconds,
            "first_token": self._first_token_seconds,
            **self.tokens,
            "finish": self.finishes,
            "calls": self._calls,
            "diagnostics": self._codes,
            "key": None if self.client == OWNER else self.client,
            "trace": trace_id,
        }
        fields = {name: value for name, value in fields.items() if value or value == 0}
        pairs = " ".join(f"{name}={_as_text(value)}" for name, value in fields.items())
        head = {"request_id": self.id, "method": method, "path": path, "status": self.status}
        level = logging.WARNING if self._codes or (self.status or 0) >= 500 else logging.INFO
        logger.log(level, "%s %s %s %s %s", *head.values(), pairs, extra={"fields": head | fields})


def _as_text(value: object) -> str:
    if isinstance(value, Counter):
        return ",".join(f"{name}:{count}" for name, count in value.items())
    return f"{value:.3f}" if isinstance(value, float) else str(value)
