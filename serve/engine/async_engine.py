"""Runs an engine on a thread of its own, for any number of asyncio clients."""

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from callwright.serve.engine.engine import Engine, InFlight, check_in_flight
from callwright.serve.engine.groups import check_ends_by_itself, is_twin, scoring_requests
from callwright.serve.engine.request import Output, Request, fold
from callwright.serve.errors import GenerationError, RequestError

_Result = TypeVar("_Result")
_DRAIN_POLL_SECONDS = 0.01
_Deliver = Callable[[Output], None]
# Submitting takes the engine's time for each token of the prompt, and for starting a constraint.
# The choices of a request that has more than this are submitted over several steps.
_SUBMITTED_TOKENS, _CONSTRAINT_TOKENS = 8192, 1024

logger = logging.getLogger(__name__)


class ShutdownError(GenerationError):
    """The server is stopping, and cut the request off. Another server could answer it."""


class AsyncEngine:
    """Only the engine's thread touches the engine. Others queue commands, run between steps."""

    def __init__(self, engine: Engine, stall_seconds: float | None = None) -> None:
        """A watchdog fails the engine if it has work but makes no progress for `stall_seconds`."""
        self.engine = engine
        self.failure: str | None = None  # shown to every client, so it never quotes a request
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure_kind = GenerationError
        self._deferred: list[Callable[[], None]] = []  # commands for after the next step
        self._listeners: dict[int, _Deliver] = {}  # by request id
        self._clients: set[_Deliver] = set()  # one for each open call of `generate`
        self._updates: set[object] = set()  # and for each of `update_weights`
        self._last_progress: float | None = None  # None while there is no work
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        if stall_seconds:
            threading.Thread(target=self._watch, args=(stall_seconds,), daemon=True).start()

    async def __aenter__(self) -> "AsyncEngine":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.fail("the engine was stopped", ShutdownError)
        await asyncio.to_thread(self.stop)

    async def results(self, requests: Sequence[Request]) -> list[Output]:
        """As `Engine.generate`, beside any other callers' requests."""
        pieces: list[list[Output]] = [[] for _ in requests]
        async with contextlib.aclosing(self.generate(requests)) as outputs:
            async for index, output in outputs:
                pieces[index].append(output)
        return list(map(fold, pieces))

    async def score(
        self, prompt: Sequence[int], continuations: Iterable[Sequence[int]], **fields: Any
    ) -> list[Output]:
        return await self.results(scoring_requests(prompt, continuations, **fields))

    async def update_weights(
        self,
        weights: Mapping[str, Any] | str | Path,
        *,
        in_flight: InFlight = "finish",
        version: str | None = None,
    ) -> str:
        """As `Engine.update_weights`. Requests that are to finish go on streaming meanwhile."""
        check_in_flight(in_flight)
        self._updates.add(own := object())
        try:
            while in_flight == "finish" and await self.call(Engine.drain):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            update = functools.partial(Engine.update_weights, in_flight=in_flight, version=version)
            return await self.call(lambda engine: update(engine, weights))
        finally:
            self._updates.remove(own)
            self._commands.put(lambda: setattr(self.engine.scheduler, "is_draining", False))

    async def call(self, function: Callable[[Engine], _Result]) -> _Result:
        """Run `function(engine)` on the engine's thread, between steps."""
        if self.failure:
            raise self._failure_kind(self.failure)
        result: concurrent.futures.Future[_Result] = concurrent.futures.Future()

        def run() -> None:
            self._last_progress = None  # loading weights may take longer than a step may
            if result.set_running_or_notify_cancel():
                try:
                    with self._lending_engine():
                        result.set_result(function(self.engine))
                except Exception as error:
                    result.set_exception(error)

        self._commands.put(run)
        return await asyncio.wrap_future(result)

    def stop(self, seconds: float | None = None) -> bool:
        """Returns False if a step is still running after `seconds`."""
        self._commands.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def fail(self, reason: str, kind: type[GenerationError] = GenerationError) -> None:
        """Ends every open request with an error. Safe from any thread, even while a step hangs."""
        if not self.failure:
            self._failure_kind, self.failure = kind, reason
        for deliver in self._clients.copy():
            deliver(_error(self.failure))

    async def generate(
        self,
        requests: Sequence[Request],
        observe: Callable[[int, Output], None] = lambda index, output: None,
    ) -> AsyncGenerator[tuple[int, Output]]:
        """Yields each output with its request's index. Closing it cancels the requests.

        `observe` is called as each output arrives, even if the consumer has fallen behind.
        """
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()
        ids: list[int] = []
        unsubmitted = collections.deque(enumerate(requests))

        def arrive(index: int, output: Output) -> None:
            outputs.put_nowait((index, output))
            observe(index, output)

        def deliver(index: int, output: Output) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(arrive, index, output)

        def submit() -> None:
            tokens = 0
            try:
                while unsubmitted and tokens < _SUBMITTED_TOKENS:
                    index, request = unsubmitted.popleft()
                    check_ends_by_itself(request)
                    is_alike = index > 0 and is_twin(requests[index - 1], request)
                    ids.append(self.engine.submit(request, beside=ids[-1] if is_alike else None))
                    self._listeners[ids[-1]] = functools.partial(deliver, index)
                    tokens += len(request.prompt) + len(request.sampling.logit_bias)
                    tokens += _CONSTRAINT_TOKENS if request.constraint else 0
                if unsubmitted:
                    self._deferred.append(submit)
            except RequestError as error:
                client(dataclasses.replace(_error(str(error)), refusal=error))
            except Exception as error:  # the engine rejected this request, and is still sound
                logger.exception("A request could not be submitted")
                client(_error(f"the request could not be started: {error}"))

        def cancel() -> None:
            unsubmitted.clear()
            for request_id in ids:
                if self._listeners.pop(request_id, None):
                    self.engine.cancel(request_id)

        self._clients.add(client := functools.partial(deliver, 0))
        try:
            if self.failure:
                raise self._failure_kind(self.failure)
            self._commands.put(submit)
            unfinished = len(requests)
            while unfinished:
                index, output = await outputs.get()
                if output.error:
                    raise output.refusal or self._failure_kind(output.error)
                unfinished -= output.finish_reason is not None
                yield index, output
        finally:
            self._clients.remove(client)
            self._commands.put(cancel)

    @contextlib.contextmanager
    def _lending_engine(self) -> Iterator[None]:
        """A caller that steps it must not take other tasks' outputs, or wait for their update."""
        scheduler = self.engine.scheduler
        if lifts_drain := bool(self._updates) and scheduler.is_draining:
            scheduler.is_draining = False
        self.engine.listeners = self._listeners
        try:
            yield
        finally:
            self.engine.listeners = {}
            scheduler.is_draining |= lifts_drain

    def _run(self) -> None:
        while True:
            try:
                if not self._run_commands():
                    return
                self._step()
            except BaseException as error:  # a panic in a Rust library is not an Exception
                # The failed step was donated the KV cache, so the engine cannot recover.
                logger.exception("The engine failed")
                self.fail(f"the engine failed with {type(error).__name__}; see the server's log")

    def _run_commands(self) -> bool:
        """Blocks while the engine is idle. Returns False once it is told to stop."""
        while self._deferred:
            self._commands.put(self._deferred.pop(0))
        while (is_idle := self.failure or not self.engine.can_step) or not self._commands.empty():
            if is_idle:
                self._last_progress = None
            if (command := self._commands.get()) is None:
                return False
            self._last_progress = self._last_progress or time.monotonic()
            command()
        return True

    def _step(self) -> None:
        self._last_progress = self._last_progress or time.monotonic()
        running = self.engine.scheduler.running
        before = [seq.computed for seq in running]
        outputs = self.engine.step()
        # A prefill chunk gives no output, so computed tokens count as progress too.
        if outputs or before != [seq.computed for seq in self.engine.scheduler.running]:
            self._last_progress = time.monotonic()
        for output in outputs:
            if deliver := self._listeners.get(output.request_id):
                if output.finish_reason:
                    del self._listeners[output.request_id]
                deliver(output)

    def _watch(self, seconds: float) -> None:
        while self._thread.is_alive() and not self.failure:
            time.sleep(min(seconds / 4, 1))
            if (last := self._last_progress) and time.monotonic() - last > seconds:
                reason = f"the engine stalled for {seconds:g} seconds; see --step-timeout"
                logger.error("Failing: %s", reason)
                self.fail(reason)


def _error(message: str) -> Output:
    return Output(request_id=-1, finish_reason="error", error=message)
