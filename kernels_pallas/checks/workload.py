"""The shapes and formats that a model will ask of the kernels. Its weights are abstract."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jax.typing import DTypeLike

from callwright.kernels_pallas.common.weight import Weight


class Projection(NamedTuple):
    weights: Sequence[Weight]
    in_parts: bool = False


class Routing(NamedTuple):
    experts: int
    chosen: int
    normalize: bool


class Mlp(NamedTuple):
    """Each kind of expert is its gate and up projections, then its down projection; or nothing."""

    routed: Sequence[Weight]
    shared: Sequence[Weight]
    routing: Routing | None


@dataclass(frozen=True, kw_only=True)
class Layers:
    """What only the fused operations need to know."""

    hidden_size: int
    norms: Sequence[tuple[int, ...]]
    """For each kind of `add_norm`, the outputs of its dense matrices."""
    projections: Sequence[Projection]
    mlps: Sequence[Mlp]
    turned_size: int | None
    """Of RoPE. None for a model that does not call `gated_attention`."""
    has_query_key_norm: bool = True
    has_attention_gate: bool = False
    taps: int = 4
    delta_gate: Literal["silu", "sigmoid"] = "silu"


@dataclass(frozen=True)
class Workload:
    weights: Sequence[Weight]
    heads: int
    kv_heads: int
    head_size: int
    dtype: DTypeLike
    delta_heads: tuple[int, int, int, int] | None = None
    """Key heads, value heads, and the size of each kind."""
    has_fp8_cache: bool = False
    layers: Layers | None = None
