"""The settings of config.json that every family has. Unsupported values fail validation."""

import math
from typing import ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from callwright.model.checkpoint import CheckpointError
from callwright.model.config import ExpertsConfig, ModelConfig
from callwright.model.rotary import RotaryConfig, Yarn


class RopeSettings(BaseModel):
    rope_type: Literal["default", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True

    def to_yarn(self, context: int) -> Yarn | None:
        if self.rope_type != "yarn":
            return None
        original_context = self.original_max_position_embeddings or context
        factor = self.factor or context / original_context
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = 1 + growth
        if self.mscale and self.mscale_all_dim:
            amplitude = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return Yarn(
            factor=factor,
            original_context=original_context,
            amplitude=self.attention_factor or amplitude,
            beta_fast=self.beta_fast or 32,
            beta_slow=self.beta_slow or 1,
            truncate=self.truncate,
        )


class Family(BaseModel):
    renames: ClassVar[dict[str, str]] = {}
    """Parts of this family's tensor names, and what `tensor_map` calls them."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    # transformers 5 writes `rope_parameters`. Qwen's guide to long contexts adds `rope_scaling`.
    rope_theta: PositiveFloat = 10_000.0
    rope_parameters: RopeSettings = RopeSettings()
    rope_scaling: RopeSettings | None = None

    def to_config(self) -> ModelConfig:
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        experts = self.experts()
        if self.num_attention_heads % kv_heads:
            raise CheckpointError("config.json: num_key_value_heads must divide num_attention_heads")
        if experts and experts.chosen > experts.count:
            raise CheckpointError("config.json: num_experts_per_tok exceeds the number of experts")

        rope = self.rope_scaling or self.rope_parameters
        theta = rope.rope_theta or self.rope_parameters.rope_theta or self.rope_theta
        yarn = rope.to_yarn(self.max_position_embeddings)
        stretched_context = int(yarn.original_context * yarn.factor) if yarn else 0
        return ModelConfig(
            family=self.model_type,
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layer_count=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            mlp_width=self.intermediate_size,
            max_context=max(self.max_position_embeddings, stretched_context),
            norm_epsilon=self.rms_norm_eps,
            rotary=RotaryConfig(theta, yarn),
            attention_scale=head_size**-0.5,
            attention_bias=self.attention_bias,
            tied_embeddings=self.tie_word_embeddings,
            experts=experts,
        )

    def experts(self) -> ExpertsConfig | None:
        return None
