"""The metrics that are read from the engine at each scrape."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from callwright.serve.engine.engine import Engine
from callwright.serve.engine.sequence import SequenceState

PREFIX = "callwright_"


@dataclass(frozen=True)
class EngineCollector:
    engine: Engine

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._prefix_cache()
        yield from self._for_endpoint_pickers()

    def _load(self) -> Iterator[Metric]:
        scheduler, limits, drafts = (
            self.engine.scheduler,
            self.engine.limits,
            self.engine.speculation,
        )
        held = scheduler.used_pages * limits.page_size
        yield _gauge("running_requests", "Requests in the running batch", len(scheduler.running))
        yield _gauge("waiting_requests", "Requests that wait to run", len(scheduler.queued))
        yield _gauge("cache_used_tokens", "KV cache held by running requests", held)
        yield _gauge("cache_capacity_tokens", "The size of the KV cache", limits.cache_tokens)
        yield _counter("preemptions", "Requests that were preempted", scheduler.preemptions)
        yield _counter("guessed_tokens", "Draft tokens that were proposed", drafts.drafted)
        yield _counter("accepted_tokens", "Draft tokens that were accepted", drafts.accepted)

    def _prefix_cache(self) -> Iterator[Metric]:
        pools, limits = self.engine.scheduler.pools, self.engine.limits
        snapshots = [pool.snapshots for pool in pools if pool.snapshots]
        hosts = [pool.host for pool in pools if pool.host]
        evictions = CounterMetricFamily(PREFIX + "evictions", "Cache evictions", labels=["kind"])
        evictions.add_metric(["page"], sum(pool.blocks.evictions for pool in pools))
        evictions.add_metric(["snapshot"], sum(one.evictions for one in snapshots))
        evictions.add_metric(["host"], sum(host.evictions for host in hosts))
        yield evictions
        room = (limits.snapshot_count or 0) * len(pools)
        yield _gauge("snapshots", "Recurrent states kept", sum(one.count for one in snapshots))
        yield _gauge("snapshots_capacity", "Room for recurrent states", room)
        used = sum(host.used_bytes / limits.host_cache_bytes for host in hosts) / len(pools)
        fetched = sum(host.fetched_pages for host in hosts) * limits.page_size
        yield _gauge("host_cache_usage_ratio", "The share of the host cache in use", used)
        yield _counter("host_fetched_tokens", "Tokens brought back from the host cache", fetched)

    def _for_endpoint_pickers(self) -> Iterator[Metric]:
        """The Gateway API Inference Extension's protocol, under the names that pickers expect."""
        engine, scheduler, limits = self.engine, self.engine.scheduler, self.engine.limits
        running, waiting = list(scheduler.running), scheduler.queued
        pages = limits.ranks * limits.page_count
        usage = scheduler.used_pages / pages
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Queued requests", len(waiting))
        yield GaugeMetricFamily("vllm:num_requests_running", "Running requests", len(running))
        for name in ("kv", "gpu"):  # older pickers read the second
            yield GaugeMetricFamily(f"vllm:{name}_cache_usage_perc", "KV cache use, 0 to 1", usage)
        sizes = {"block_size": limits.page_size, "num_gpu_blocks": pages}
        yield _labelled("vllm:cache_config_info", "The KV cache's pages", 1, **sizes)
        if adapters := engine.deployment.worker.adapters:
            yield _labelled(
                "vllm:lora_requests_info",
                "Adapters in use, at the time that is its value",
                time.time(),
                max_lora=adapters.sizes.slots,
                running_lora_adapters=_adapters_of(running),
                waiting_lora_adapters=_adapters_of(waiting),
            )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(PREFIX + name, meaning, value)


def _labelled(name: str, meaning: str, value: float, **labels: object) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=list(labels))
    gauge.add_metric(list(map(str, labels.values())), value)
    return gauge


def _adapters_of(sequences: Iterable[SequenceState]) -> str:
    return ",".join(sorted({seq.request.adapter for seq in sequences if seq.request.adapter}))
