"""The machines that can be planned for. Importable without JAX."""

import os
import re
from dataclasses import dataclass
from typing import Literal

_GIB = 1 << 30
GPU_MEMORY_SHARE = 0.92
"""What the server takes of a GPU. JAX would leave a quarter unused."""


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


@dataclass(frozen=True)
class Target:
    chip: Chip
    count: int

    def __str__(self) -> str:
        return f"{self.chip.name}-{self.count}"

    @property
    def extra(self) -> str:
        return "tpu" if self.chip.platform == "tpu" else "plan-gpu"


_SLICES, _SERVERS = (1, 4, 8, 16, 32, 64), (1, 2, 4, 8)
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "tpu", int(15.75 * _GIB), 819 * 10**9, _SLICES),
        Chip("v6e", "tpu", int(31.24 * _GIB), 1640 * 10**9, _SLICES),
        Chip("h100", "gpu", int(79.1 * _GIB * GPU_MEMORY_SHARE), 3350 * 10**9, _SERVERS),
        Chip("h200", "gpu", int(139.8 * _GIB * GPU_MEMORY_SHARE), 4800 * 10**9, _SERVERS),
    )
}


def target_named(name: str) -> Target:
    found = re.fullmatch(r"(\w+)(?:-(\d+))?", name.lower().replace("v5litepod", "v5e"))
    if found and (chip := CHIPS.get(found[1])) and int(found[2] or 1) in chip.counts:
        return Target(chip, int(found[2] or 1))
    known = (f"{chip.name}-{{{','.join(map(str, chip.counts))}}}" for chip in CHIPS.values())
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
