"""The machines that can be planned for. Importable without JAX."""

import os
import re
from dataclasses import dataclass
from typing import Literal

_GIB = 1 << 30
GPU_MEMORY_SHARE = 0.92
"""What the server takes of a GPU. JAX would leave a quarter unused."""


@dataclass(frozen=True)
class GpuFigures:
    """What a compiler needs to know of a GPU that is not there."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # the most for one thread block
    l2_mib: int
    threads_per_multiprocessor: int = 2048


@dataclass(frozen=True)
class Chip:
    name: str
    platform: Literal["tpu", "gpu"]
    memory: int
    """The bytes that a program can use."""
    bandwidth: int
    """Bytes a second, as its maker publishes."""
    counts: tuple[int, ...]
    """The numbers of chips that a machine or slice can have."""
    gpu: GpuFigures | None = None
    cores_in_name: int = 1
    """How much a device counts in a target's name. A v5p-8 has four."""


@dataclass(frozen=True)
class Target:
    chip: Chip
    count: int

    def __str__(self) -> str:
        return f"{self.chip.name}-{self.count * self.chip.cores_in_name}"

    @property
    def extra(self) -> str:
        return "tpu" if self.chip.platform == "tpu" else "plan-gpu"


def _gpu(name: str, gib: float, gigabytes_per_second: int, figures: GpuFigures) -> Chip:
    memory = int(gib * _GIB * GPU_MEMORY_SHARE)
    return Chip(name, "gpu", memory, gigabytes_per_second * 10**9, (1, 2, 4, 8), figures)


_SLICES, _HOPPER = (1, 4, 8, 16, 32, 64), GpuFigures((9, 0), 132, 227, 50)
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "tpu", int(15.75 * _GIB), 819 * 10**9, _SLICES),
        Chip("v5p", "tpu", 95 * _GIB, 2765 * 10**9, _SLICES[1:], cores_in_name=2),
        Chip("v6e", "tpu", int(31.24 * _GIB), 1640 * 10**9, _SLICES),
        Chip("v7x", "tpu", 94 * _GIB, 3690 * 10**9, (2, *_SLICES[2:])),  # half a chip is a device
        _gpu("a100", 79.1, 1935, GpuFigures((8, 0), 108, 163, 40)),
        _gpu("l40s", 44.3, 864, GpuFigures((8, 9), 142, 99, 96, 1536)),
        _gpu("rtx4090", 23.5, 1008, GpuFigures((8, 9), 128, 99, 72, 1536)),
        _gpu("h100", 79.1, 3350, _HOPPER),
        _gpu("h200", 139.8, 4800, _HOPPER),
        _gpu("b200", 178.3, 8000, GpuFigures((10, 0), 148, 227, 126)),
        _gpu("rtx5090", 31.3, 1792, GpuFigures((12, 0), 170, 99, 96, 1536)),
    )
}


def target_named(name: str) -> Target:
    """With no count, it is the smallest machine."""
    plain = name.lower().replace("v5litepod", "v5e").replace("tpu7x", "v7x")
    if (found := re.fullmatch(r"(\w+)(?:-(\d+))?", plain)) and (chip := CHIPS.get(found[1])):
        count = int(found[2]) / chip.cores_in_name if found[2] else chip.counts[0]
        if count in chip.counts:
            return Target(chip, int(count))
    known = (
        f"{chip.name}-{{{','.join(str(count * chip.cores_in_name) for count in chip.counts)}}}"
        for chip in CHIPS.values()
    )
    raise ValueError(f"unknown target {name!r}; use {', '.join(known)}")


def keep_off_the_hardware() -> None:
    """Set up compiling without a device. Call it before importing JAX, or libtpu will query the
    cloud's metadata server."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_ENABLE_COMPILATION_CACHE="false",  # without the chips, it cannot be read
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v6e-4",  # any will do
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns that a full memory is full
