"""Runs an engine on a thread of its own, for any number of asyncio clients."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence

from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Output, Request
from callwright.serve.errors import GenerationError

_Deliver = Callable[[Output], None]

logger = logging.getLogger(__name__)


class Worker:
    """Only its thread touches the engine. Others send it commands, which run between steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None
        """Why the engine no longer runs."""
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[int, _Deliver] = {}
        self._clients: set[_Deliver] = set()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def fail(self, reason: str) -> None:
        """End every open request with an error. Any thread may call it, even if a step hangs."""
        self.failure = self.failure or reason
        for deliver in self._clients.copy():
            deliver(Output(request_id=-1, finish_reason="error", error=self.failure))

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, Output]]:
        """Outputs as they come, each with its request's index. Closing this cancels the rest."""
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()
        ids: list[int] = []

        def deliver(index: int, output: Output) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(outputs.put_nowait, (index, output))

        def submit() -> None:
            for index, request in enumerate(requests):
                ids.append(self.engine.submit(request))
                self._listeners[ids[-1]] = functools.partial(deliver, index)

        def cancel() -> None:
            for request_id in ids:
                if self._listeners.pop(request_id, None):
                    self.engine.cancel(request_id)

        for request in requests:
            self.engine.check(request)
        self._clients.add(client := functools.partial(deliver, 0))
        try:
            if self.failure:
                raise GenerationError(self.failure)
            self._commands.put(submit)
            unfinished = len(requests)
            while unfinished:
                index, output = await outputs.get()
                if output.error:
                    raise GenerationError(output.error)
                unfinished -= output.finish_reason is not None
                yield index, output
        finally:
            self._clients.remove(client)
            self._commands.put(cancel)

    def _run(self) -> None:
        while self._run_commands():
            for output in self._step():
                deliver = self._listeners[output.request_id]
                if output.finish_reason:
                    del self._listeners[output.request_id]
                deliver(output)

    def _run_commands(self) -> bool:
        """Wait for work if there is none. False once told to stop."""
        while self.failure or self.engine.is_idle or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _step(self) -> list[Output]:
        try:
            return self.engine.step()
        except Exception as error:
            # The cache was donated to the failed step, so there is no going on.
            logger.exception("The engine failed")
            self.fail(f"the engine failed: {error}")
            return []
