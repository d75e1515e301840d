"""IBM's Granite MoE: the shared layers, with four constant multipliers."""

import dataclasses
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from callwright.model.config import ExpertsConfig, ModelConfig
from callwright.model.families.common import Family


class GraniteMoe(Family):
    renames: ClassVar[dict[str, str]] = {
        "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
        "block_sparse_moe.router.layer": "mlp.gate",
        "block_sparse_moe.router": "mlp.gate",
        "block_sparse_moe": "mlp",
    }

    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def to_config(self) -> ModelConfig:
        return dataclasses.replace(
            super().to_config(),
            attention_scale=self.attention_multiplier,
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def experts(self) -> ExpertsConfig:
        return ExpertsConfig(
            count=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            width=self.intermediate_size,
            normalize=True,
            layers=tuple(range(self.num_hidden_layers)),
        )
