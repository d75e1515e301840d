"""The shape and precision of a model, in one form for every family."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.layers.rope import RotaryConfig

Quantization = Literal["none", "int8", "int4", "fp8"]

_INT8 = WeightFormat("int8")
_FORMATS = {
    "none": (WeightFormat(), WeightFormat()),
    "int8": (_INT8, _INT8),
    "fp8": (WeightFormat("fp8"), _INT8),
    "int4": (WeightFormat("int4", (1, 32), has_zero_points=True, scale_dtype="bfloat16"), _INT8),
}

QUANTIZED_TO = frozenset(one for pair in _FORMATS.values() for one in pair)
"""The formats that floats can be brought into."""


@dataclass(frozen=True)
class Precision:
    dtype: DTypeLike  # of matmul inputs, unquantized matrices and, by default, the KV cache
    mlp_format: WeightFormat  # for experts and dense MLPs, which are nearly all of the weights
    other_format: WeightFormat  # for attention and embeddings, which suffer most from rounding
    has_fp8_cache: bool = False

    @classmethod
    def named(cls, dtype: str, quantization: Quantization, cache: str = "auto") -> "Precision":
        return cls(jnp.dtype(dtype), *_FORMATS[quantization], has_fp8_cache=cache == "fp8")


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    chosen: int  # the router's top-k
    width: int
    norm_topk_prob: bool  # whether the routing weights of the chosen experts are scaled to sum to 1
    layers: tuple[int, ...]  # the other layers have a dense MLP
    shared_width: int | None = None  # of the shared expert, which every token uses


@dataclass(frozen=True, kw_only=True)
class DeltaConfig:
    layers: tuple[int, ...]  # the layers that have a Gated DeltaNet in place of attention
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # the kernel size of the convolution
    gate: Literal["silu", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    head_size: int
    group_size: int  # sparse attention scores and chooses tokens in groups of this many
    budget: int  # the most tokens that the chosen groups may hold


@dataclass(frozen=True, kw_only=True)
class StreamsConfig:
    count: int  # how many residual streams the hyper-connections keep
    rank: int


@dataclass(frozen=True, kw_only=True)
class NgramConfig:
    layers: tuple[int, ...]
    longest: int
    heads_per_length: int
    size: int  # of a token's embedding, over all its heads
    taps: int
    table_rows: tuple[int, ...]  # one count for each of the layers
    boundary_token: int  # no n-gram reaches back across this token

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    image_token: int
    video_token: int | None = None
    layer_count: int
    hidden_size: int
    heads: int
    mlp_width: int
    patch_size: int
    frames_per_patch: int
    merge_size: int  # a token covers a square with this many patches on a side
    position_count: int
    deep_layers: tuple[int, ...]  # DeepStack adds their outputs to the decoder's first layers


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocabulary_size: int
    hidden_size: int
    layer_count: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_context: int
    norm_epsilon: float
    rotary: RotaryConfig
    attention_scale: float
    attention_bias: bool
    tied_embeddings: bool
    norm_offset: float = 0.0  # added to each stored RMSNorm scale
    query_key_norm: bool = False
    attention_gate: bool = False
    nope_layers: tuple[int, ...] = ()  # the attention layers that have no RoPE
    experts: ExpertsConfig | None = None
    delta: DeltaConfig | None = None
    indexer: IndexerConfig | None = None
    streams: StreamsConfig | None = None
    ngrams: NgramConfig | None = None
    vision: VisionConfig | None = None
    has_drafter: bool = False  # whether the checkpoint's MTP head is loaded
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return self.experts.layers if self.experts else ()

    @property
    def dense_layers(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.layer_count) if i not in self.expert_layers)

    @property
    def delta_layers(self) -> tuple[int, ...]:
        return self.delta.layers if self.delta else ()

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.layer_count) if i not in self.delta_layers)
