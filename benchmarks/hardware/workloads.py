"""Requests through the real engine, with Qwen's default sampling and a grammar on half of them."""

import collections
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from callwright.sampling import SamplingParams
from callwright.sampling.grammar import Matcher, Vocabulary
from callwright.serve.engine import Engine, Request
from callwright.serve.engine.constraint import Allowed

QWEN_SAMPLING = SamplingParams(temperature=0.6, top_k=20, top_p=0.95)

_GRAMMAR = r"start: /[^\x00-\x1f]*/ /\n/"  # a line of any length, much like a string in a call
_SETTLING_STEPS, _PROFILED_STEPS, _PROFILE_ROWS = 4, 8, 30


class RepeatingMatcher:
    spans = ()

    def __init__(self, grammar: Matcher) -> None:
        self._grammar, self._place = grammar, grammar.copy()

    def allowed(self) -> Allowed:
        return Allowed(self._place.mask(), [])

    def allows(self, tokens: Any) -> bool:
        return self._place.allows(tokens)

    def advance(self, token: int) -> None:
        self._place.advance([token])
        if self._place.is_finished:
            self._place = self._grammar.copy()

    def fixed_tokens(self) -> list[int]:
        return []


class Workloads:
    def __init__(self, engine: Engine, steps: int) -> None:
        tokenizer, self._engine, self._steps = engine.tokenizer, engine, steps
        pieces = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        control = tokenizer.control_tokens.values()
        vocabulary = Vocabulary(pieces, tokenizer.encode, engine.end_tokens, control)
        self._grammar = vocabulary.compile(_GRAMMAR)

    def decode(self, streams: int, context: int) -> dict[str, Any]:
        ids = self._start_decoding(streams, context)
        try:
            start, host_start = time.perf_counter(), time.thread_time()
            tokens = sum(len(one.tokens) for _ in range(self._steps) for one in self._step())
            seconds, host = time.perf_counter() - start, time.thread_time() - host_start
        finally:
            self._cancel(ids)
        return {
            "ms a token": round(1000 * seconds * streams / tokens, 3),
            "tokens/s": round(tokens / seconds),
            # A driver that spins while it waits counts as the host's work.
            "CPU ms a step, on the stepping thread": round(1000 * host / self._steps, 3),
        }

    def prefill(self, length: int) -> dict[str, Any]:
        """The quicker of two new prompts, since the first may compile."""
        times = []
        for _ in range(2):
            request = self._request(random.getrandbits(32), length, max_tokens=1)
            start = time.perf_counter()
            self._engine.generate([request])
            times.append(time.perf_counter() - start)
        return {"ms": round(1000 * min(times), 1), "tokens/s": round(length / min(times))}

    def decode_profile(self, streams: int, context: int) -> dict[str, Any]:
        ids = self._start_decoding(streams, context)
        try:
            return _time_by_kernel(
                lambda: [self._step() for _ in range(_PROFILED_STEPS)], _PROFILED_STEPS
            )
        finally:
            self._cancel(ids)

    def prefill_profile(self, length: int) -> dict[str, Any]:
        request = self._request(random.getrandbits(32), length, max_tokens=1)
        return _time_by_kernel(lambda: self._engine.generate([request]), 1)

    def _start_decoding(self, streams: int, context: int) -> list[int]:
        """Prompts repeat from run to run, and all but their last token is then cached."""
        requests = [
            self._request(stream, context + 1, stream % 2 == 1) for stream in range(streams)
        ]
        ids = [self._engine.submit(request) for request in requests]
        try:
            waiting = set(ids)
            while waiting:
                waiting -= {output.request_id for output in self._step()}
            for _ in range(_SETTLING_STEPS):
                self._step()
        except Exception:
            self._cancel(ids)
            raise
        return ids

    def _request(
        self, seed: int, length: int, is_constrained: bool = False, max_tokens: int | None = None
    ) -> Request:
        return Request(
            random.Random(seed).choices(range(self._engine.tokenizer.size), k=length),
            sampling=QWEN_SAMPLING,
            max_tokens=max_tokens,
            ignore_eos=True,
            constraint=(lambda _: RepeatingMatcher(self._grammar)) if is_constrained else None,
        )

    def _step(self) -> list[Any]:
        outputs = self._engine.step()
        for output in outputs:
            if output.finish_reason:
                raise RuntimeError(f"a stream ended early: {output.error or output.finish_reason}")
        return outputs

    def _cancel(self, ids: list[int]) -> None:
        for one in ids:
            self._engine.cancel(one)


def _time_by_kernel(work: Any, steps: int) -> dict[str, Any]:
    """From the profiler: the device's kernels, or on a CPU its operations."""
    times, calls = collections.Counter[str](), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        (trace,) = Path(folder).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
            for line in plane.lines:
                is_kernels = plane.name.startswith("/device:") and line.name.startswith(
                    ("Stream", "XLA Ops")
                )
                for event in line.events:
                    if is_kernels or (plane.name == "/host:CPU" and _is_cpu_operation(event)):
                        times[event.name] += event.duration_ns
                        calls[event.name] += 1
    if not times:
        raise RuntimeError("the profiler saw no kernel")
    rows = [("all", times.total(), calls.total())]
    rows += [(name, ns, calls[name]) for name, ns in times.most_common(_PROFILE_ROWS)]
    return {name: f"{ns / steps / 1000:,.1f} µs in {n / steps:g} calls" for name, ns, n in rows}


def _is_cpu_operation(event: Any) -> bool:
    return jax.default_backend() == "cpu" and any(key == "hlo_op" for key, _ in event.stats)
