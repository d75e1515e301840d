"""The shapes and formats that a model will ask of the kernels. Its weights are abstract."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jax.typing import DTypeLike

from callwright.kernels_pallas.common.weight import Weight, round_up
from callwright.kernels_pallas.paged_attention import AttentionKernel

ActivationChoice = Literal["auto", "on", "off"]


class Projection(NamedTuple):
    weights: Sequence[Weight]
    in_parts: bool = False


class Routing(NamedTuple):
    experts: int
    top_k: int
    norm_topk_prob: bool


class Mlp(NamedTuple):
    """The weights are (gate and up, down), or empty for a kind of expert that the MLP lacks."""

    routed: Sequence[Weight]
    shared: Sequence[Weight]
    routing: Routing | None


@dataclass(frozen=True, kw_only=True)
class Layers:
    """What only the fused operations need to know."""

    hidden_size: int
    norms: Sequence[tuple[int, ...]]
    """For each distinct call of `add_norm`, the output sizes of its dense matrices."""
    projections: Sequence[Projection]
    mlps: Sequence[Mlp]
    turned_size: int | None
    """How much of a head RoPE rotates. None for a model that does not call `gated_attention`."""
    has_query_key_norm: bool = True
    has_attention_gate: bool = False
    taps: int = 4
    """The kernel size of Gated DeltaNet's convolution."""
    delta_gate: Literal["silu", "sigmoid"] = "silu"


@dataclass(frozen=True)
class Workload:
    weights: Sequence[Weight]
    heads: int
    kv_heads: int
    head_size: int
    dtype: DTypeLike
    delta_heads: tuple[int, int, int, int] | None = None
    """Key heads, value heads, key size and value size."""
    has_fp8_cache: bool = False
    layers: Layers | None = None
    quantize_activations: ActivationChoice = "auto"

    def attention_sizes(self, kernel: AttentionKernel) -> dict[str, Any]:
        """The keyword arguments of `random_attention`, for this kernel's cache layout."""
        own = {name: vars(self)[name] for name in ("heads", "kv_heads", "dtype", "has_fp8_cache")}
        head_size = round_up(self.head_size, kernel.head_alignment)
        return own | {"head_size": head_size, "page_size": kernel.page_size}
