"""The shape of a model, in one form for every family."""

from dataclasses import dataclass

from callwright.model.rotary import RotaryConfig


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    chosen: int
    width: int
    normalize: bool
    """Whether the chosen experts' shares are scaled to add up to 1."""
    layers: tuple[int, ...]
    """The layers that have experts. The others have a dense MLP."""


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
    query_key_norm: bool = False
    experts: ExpertsConfig | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return self.experts.layers if self.experts else ()

    @property
    def dense_layers(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.layer_count) if i not in self.expert_layers)
