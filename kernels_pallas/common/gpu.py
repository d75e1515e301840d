"""The figures of an NVIDIA GPU that decide which instructions, tiles and splits a kernel uses."""

from dataclasses import dataclass
from typing import Any

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)

_SPARE_SMEM = 3 << 10  # for barriers, reductions and alignment


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, ...]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory (SMEM) for one thread block."""
    may_use_wgmma: bool = True

    @classmethod
    def of(cls, device: Any) -> "Gpu":
        return cls(capability_of(device), device.core_count, device.shared_memory_per_block_optin)

    @property
    def uses_wgmma(self) -> bool:
        """Only Hopper has this tensor-core instruction. The others multiply with `mma`."""
        return self.may_use_wgmma and self.capability == HOPPER

    @property
    def has_tma(self) -> bool:
        """Without the tensor memory accelerator, threads copy with `cp.async`, and only inwards."""
        return self.capability >= HOPPER

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ADA

    @property
    def wanted_blocks(self) -> int:
        """A launch with fewer uses split-K or flash decoding to get more."""
        return 2 * self.multiprocessors

    def buffer_bytes(self, blocks: int = 1) -> int:
        """The SMEM for a block's buffers, if this many blocks are to share a multiprocessor."""
        return self.shared_bytes // blocks - _SPARE_SMEM


H100 = Gpu(HOPPER, 132, 227 << 10)
"""What an interpreter stands in for."""


def capability_of(device: Any) -> tuple[int, ...]:
    """CUDA's compute capability. It is empty for any other device, such as AMD's "gfx942"."""
    parts = str(getattr(device, "compute_capability", "")).split(".")
    return tuple(map(int, parts)) if all(map(str.isdigit, parts)) else ()
