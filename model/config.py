"""The shape of a model, in one form for every family."""

from dataclasses import dataclass
from typing import Literal

from callwright.model.layers.rope import RotaryConfig


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    chosen: int
    width: int
    normalize: bool
    """Whether the chosen experts' shares are scaled to add up to 1."""
    layers: tuple[int, ...]
    """The layers that have experts. The others have a dense MLP."""
    shared_width: int | None = None
    """Of an expert that every token uses, if there is one."""


@dataclass(frozen=True, kw_only=True)
class DeltaConfig:
    layers: tuple[int, ...]
    """The layers that have a Gated DeltaNet. The others have attention."""
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    gate: Literal["silu", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    head_size: int
    group_size: int
    """Tokens are scored and chosen in groups of this many."""
    budget: int
    """The most tokens that the chosen groups hold."""


@dataclass(frozen=True, kw_only=True)
class StreamsConfig:
    count: int
    rank: int


@dataclass(frozen=True, kw_only=True)
class NgramConfig:
    layers: tuple[int, ...]
    longest: int
    heads_per_length: int
    size: int
    """Of a token's embedding, over all its heads."""
    taps: int
    table_rows: tuple[int, ...]
    """For each of the layers."""
    boundary_token: int
    """No n-gram reaches back across it."""

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    image_token: int
    layer_count: int
    hidden_size: int
    heads: int
    mlp_width: int
    patch_size: int
    frames_per_patch: int
    merge_size: int
    """A token covers this many patches each way."""
    position_count: int
    deep_layers: tuple[int, ...]
    """Their outputs are added after the decoder's first layers (DeepStack)."""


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
    norm_offset: float = 0.0
    """Added to each stored norm scale."""
    query_key_norm: bool = False
    attention_gate: bool = False
    experts: ExpertsConfig | None = None
    delta: DeltaConfig | None = None
    indexer: IndexerConfig | None = None
    streams: StreamsConfig | None = None
    ngrams: NgramConfig | None = None
    vision: VisionConfig | None = None
    has_drafter: bool = False
    """Whether the checkpoint's MTP head is loaded."""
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
