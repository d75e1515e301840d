"""Qwen3, dense and mixture-of-experts. Qwen3-Coder is the latter."""

import dataclasses

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from callwright.model.config import ExpertsConfig, ModelConfig
from callwright.model.families.common import Family


class Qwen3(Family):
    head_dim: PositiveInt | None = 128

    def to_config(self) -> ModelConfig:
        return dataclasses.replace(super().to_config(), query_key_norm=True)


class Qwen3Moe(Qwen3):
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def experts(self) -> ExpertsConfig | None:
        every = self.decoder_sparse_step
        sparse = range(every - 1, self.num_hidden_layers, every)
        layers = tuple(layer for layer in sparse if layer not in self.mlp_only_layers)
        if not layers or not self.num_experts:
            return None
        return ExpertsConfig(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
            layers=layers,
        )
