"""Answers a batch's requests with the handlers that the server uses."""

import asyncio
import json
import logging
import signal
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from callwright.model.checkpoint.files import local_path
from callwright.serve.api.app import HANDLERS
from callwright.serve.api.common.body import parse_json
from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.handler import GenerationHandler
from callwright.serve.api.common.wire import Json
from callwright.serve.api.service import Service
from callwright.serve.batch.files import BatchRequest, Results, open_results, read_requests
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.loading import load_service, on_devices
from callwright.serve.offload import offload
from callwright.serve.options import HostOptions, Launch
from callwright.serve.startup_errors import StartupError
from callwright.serve.telemetry.metrics import Metrics
from callwright.serve.telemetry.request_stats import RequestStats

_STOP_SECONDS = 10

logger = logging.getLogger(__name__)


def run(launch: Launch, source: Path, target: Path) -> None:
    requests = read_requests(source, HANDLERS, _setup_of(launch))
    with open_results(target, requests) as results:
        if left := [one for name, one in requests.items() if name not in results.statuses]:
            with on_devices(HostOptions()) as (hosts, step_cache):
                service = load_service(launch, hosts, step_cache)
                try:
                    asyncio.run(answer_all(service, left, results))
                except asyncio.CancelledError:
                    raise KeyboardInterrupt from None
                finally:
                    service.async_engine.stop(_STOP_SECONDS)
        failed = sum(status != 200 for status in results.statuses.values())
        logger.info("%s has all %d results, of which %d are errors", target, len(requests), failed)


def _setup_of(launch: Launch) -> str:
    """What a resumed run must share with the first. Sizes and memory may differ."""
    path, engine, prompts = local_path(launch.model), launch.engine, launch.prompts
    model = path.resolve() if path.exists() else launch.model, engine.revision, engine.adapters
    template = prompts.get("chat_template"), prompts.get("template_arguments")
    return json.dumps(
        [model, template, launch.server.default_sampling], sort_keys=True, default=str
    )


async def answer_all(service: Service, requests: list[BatchRequest], results: Results) -> None:
    """Twice a batch of them are open at once, so that the next is ready when one ends."""
    metrics, done, task = Metrics(), len(results.statuses), asyncio.current_task()
    assert task is not None
    # An exception from a signal handler could be swallowed by whatever code it interrupts.
    task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)

    async def work(queue: Iterable[BatchRequest]) -> None:
        for request in queue:
            status, body = await _answer(service, stats := RequestStats(metrics), request)
            results.add(request, status, stats.id, body)
            progress.update()

    with tqdm(total=done + len(requests), initial=done, desc="Batch", unit="request") as progress:
        queue = iter(requests)
        await asyncio.gather(*(work(queue) for _ in range(2 * service.engine.limits.max_batch)))


async def _answer(service: Service, stats: RequestStats, request: BatchRequest) -> tuple[int, Json]:
    def prepare() -> GenerationHandler:
        fields = parse_json(bytearray(request.body.encode())) | {"stream": False}
        return HANDLERS[request.url](service, stats, fields)

    try:
        return 200, await (await offload(prepare, len(request.body))).full_reply()
    except Exception as error:
        if failure := service.async_engine.failure:  # no result, so that a resumed run tries again
            raise StartupError(f"{failure}. Run the command again to resume") from error
        if not isinstance(error, RequestError | GenerationError):
            logger.exception("%s failed", stats.id)
        info = ErrorInfo.of(error)
        return info.status, info.body_for(request.url)
