"""How much the engine takes on at once, from the options and the device's memory."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from callwright.kernels_pallas.registry import Kernels
from callwright.model.cache.layout import page_and_slot_bytes
from callwright.model.config import ModelConfig
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.host_store import UNSAVED_TRANSFERS
from callwright.serve.engine.scheduler.host_cache import STAGED_TRANSFERS, TRANSFER_BYTES
from callwright.serve.jax_defaults import host_memory
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import StartupError

_CPU_CACHE_BYTES = 1 << 30
_CPU_STATE_BYTES = 6 << 30  # stands in for free device memory, to size recurrent state
_CPU_STEP_TOKENS = 256
_SNAPSHOTS_PER_REQUEST = 16
_INTERPRETED_CACHE_TOKENS = 2048  # an interpreter copies the whole cache on every call
_LOGITS_BYTES, _BYTES_PER_TOKEN = 1 << 28, 640 << 10  # a step's scratch, whatever the model
_STEP_TOKENS = (2048, 1024, 512)  # the default is the first whose scratch is a small share
_SCRATCH_SHARE = 1 / 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    """With data-parallel attention, each rank has its own step tokens, pages and snapshots."""

    max_context: int
    max_batch: int
    step_tokens: int
    page_size: int
    page_count: int
    snapshot_count: int | None = None
    """None for a model with no recurrent state."""
    ranks: int = 1
    host_cache_bytes: int = 0
    """For each device."""

    @property
    def slots_per_rank(self) -> int:
        return self.max_batch // self.ranks

    @property
    def state_slots(self) -> int:
        """One for each running request, then the empty one, then the snapshots."""
        return 0 if self.snapshot_count is None else self.slots_per_rank + 1 + self.snapshot_count

    @property
    def cache_tokens(self) -> int:
        return self.ranks * self.page_count * self.page_size

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_context // self.page_size)

    @functools.cached_property
    def buckets(self) -> list[int]:
        """The token counts that a rank's part of a step is padded to, each compiled once."""
        sizes = {4**power for power in range(self.step_tokens.bit_length())}
        sizes |= {2, self.slots_per_rank}
        return sorted({min(size, self.step_tokens) for size in sizes} | {self.step_tokens})

    def rows_for(self, bucket: int) -> int:
        return min(self.tokens_for(bucket), self.max_batch)

    def tokens_for(self, bucket: int) -> int:
        return self.ranks * bucket


def step_reserve(model: Transformer, tokens: int) -> int:
    """Scratch bytes for steps of up to this size. A compile test checks real steps fit in it."""
    config, floats, fetched = model.config, 0, 0  # floats for each token
    if delta := config.delta:
        floats += delta.heads * 4 * (delta.key_size + delta.value_size)
    if streams := config.streams:
        floats += 8 * streams.count * config.hidden_size
    if (experts := model.experts) and experts.host_layers:
        fetched = experts.host_bytes // experts.host_layers
    tokens = max(model.partition.ranks * tokens, min(_STEP_TOKENS))  # experts get every rank's
    return _LOGITS_BYTES + fetched + tokens * (_BYTES_PER_TOKEN + 4 * floats)


def step_tokens_for(model: Transformer, options: EngineOptions, free: int) -> int:
    """On an accelerator. Where memory is short, a smaller step leaves more for the cache."""
    affordable = (one for one in _STEP_TOKENS if step_reserve(model, one) <= _SCRATCH_SHARE * free)
    return options.step_tokens or max(options.max_batch or 1, next(affordable, _STEP_TOKENS[-1]))


def check_weights_fit(model: Transformer, devices: Sequence[Any]) -> None:
    """Refuse a model that this host's memory cannot hold. The devices share it."""
    needed, device = bytes_per_device(model, on_host=True), devices[0]
    needed += bytes_per_device(model) if device.platform == "cpu" else 0
    if needed > (available := host_memory() // len(devices)):
        raise StartupError(
            f"the weights need {needed / 2**30:.1f} GiB of host memory for each device "
            f"({device.device_kind}), and there is {available / 2**30:.1f} GiB. `callwright plan` "
            "tells what would fit, with --quantize or on more devices"
        )


def check_host_cache(options: EngineOptions) -> None:
    if (asked := options.host_cache_mib) > (most := host_memory() >> 20):
        raise StartupError(f"--host-cache-mib is {asked}, but this host has only {most} MiB")


def check_cache_dtype(options: EngineOptions, platform: str) -> None:
    if options.kv_cache_dtype == "fp8" and platform == "tpu" and jax.__version_info__ < (0, 12, 1):
        raise StartupError(
            f"on a TPU, --kv-cache-dtype fp8 needs jax 0.12.1 or later. The compiler of "
            f"{jax.__version__} would copy the whole cache in every step"
        )


def free_bytes(devices: Sequence[Any]) -> int | None:
    """On the fullest device. None for a CPU."""
    if devices[0].platform == "cpu":
        return None
    stats = [device.memory_stats() for device in devices]
    return int(min(one["bytes_limit"] - one["bytes_in_use"] for one in stats))


def plan_limits(
    model: Transformer,
    kernels: Kernels,
    options: EngineOptions,
    free: int | None,
    tower_bytes: int = 0,
    *,
    keeps_reserve: bool = False,
) -> EngineLimits:
    """Fill in what was not given. `free` is what the weights leave of a device; None on a CPU.

    The steps' reserve is a high estimate, so `--cache-tokens` may use it unless `keeps_reserve`.
    """
    on_cpu, free = free is None, _CPU_STATE_BYTES if free is None else free
    attention = kernels.paged_attention
    max_context = options.max_context
    cache_tokens = options.cache_tokens and -(-options.cache_tokens // model.partition.ranks)
    context = max_context or model.config.max_context
    bytes_per_page, bytes_per_slot = page_and_slot_bytes(model, kernels)
    step_tokens = step_tokens_for(model, options, free)
    if on_cpu and not options.step_tokens:
        step_tokens = max(_CPU_STEP_TOKENS, options.max_batch or 1)
    reserve = step_reserve(model, step_tokens) + tower_bytes  # the tower runs beside the steps
    if options.host_cache_mib:
        reserve += (STAGED_TRANSFERS + UNSAVED_TRANSFERS + 1) * max(TRANSFER_BYTES, bytes_per_slot)
    ranks, snapshot_count = model.partition.ranks, None
    slots = (options.max_batch or 0) // ranks or -(-(8 if on_cpu else 64) // ranks)
    if bytes_per_slot:
        fifth = max(free - reserve, 0) // 5 // bytes_per_slot
        slots = slots if options.max_batch else max(1, min(slots, fifth))
        snapshot_count = min(fifth, _SNAPSHOTS_PER_REQUEST * slots)
        if options.snapshot_mib:
            snapshot_count = (options.snapshot_mib << 20) // bytes_per_slot
        free -= (slots + 1 + snapshot_count) * bytes_per_slot

    def pages_for(tokens: int) -> int:
        return -(-tokens // attention.page_size)

    if on_cpu:
        page_count = _CPU_CACHE_BYTES // bytes_per_page
        if attention.implementation != "xla":
            page_count = min(page_count, pages_for(_INTERPRETED_CACHE_TOKENS))
        page_count = max(page_count, pages_for(max_context or 1))
    else:
        page_count = int(0.95 * (free - reserve)) // bytes_per_page
        needed = pages_for(cache_tokens or 1) * bytes_per_page
        free -= reserve * keeps_reserve
        if needed > free or (page_count < 1 and not cache_tokens):
            raise StartupError(
                f"only {max(free, 0) / 2**30:.1f} GiB of device memory is left for the cache. Try "
                "--quantize, or less for --cache-tokens, --max-batch or --snapshot-mib"
            )
    usable = slots * pages_for(context)
    page_count = pages_for(cache_tokens) if cache_tokens else min(page_count, usable)

    capacity = page_count * attention.page_size
    return EngineLimits(
        max_context=min(context, capacity),
        max_batch=slots * ranks,
        step_tokens=min(step_tokens, capacity),
        page_size=attention.page_size,
        page_count=page_count,
        snapshot_count=snapshot_count,
        ranks=ranks,
    )


def report_cut_context(limits: EngineLimits, config: ModelConfig, options: EngineOptions) -> None:
    if limits.max_context < (context := options.max_context or config.max_context):
        logger.log(
            logging.WARNING if options.max_context else logging.INFO,
            "The cache holds %d tokens, so the context is cut to that from %d. See --cache-tokens",
            limits.max_context,
            context,
        )
