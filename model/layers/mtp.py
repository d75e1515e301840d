"""The Qwen3.5 family's multi-token prediction (MTP) head: one layer that guesses a token ahead."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.paged_attention import KVPages
from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.checkpoint.quantize import Precision
from callwright.model.config import ModelConfig
from callwright.model.decoder import Decoder
from callwright.model.layers.linear import Linear
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.sharding.partition import Partition

_Part = TypeVar("_Part")


class MTPHead(Decoder):
    """It borrows the model's embedding and head, and keeps its keys in the model's pages."""

    def __init__(self, model: ModelConfig, precision: Precision, partition: Partition) -> None:
        experts = model.experts and dataclasses.replace(model.experts, layers=(0,))
        config = dataclasses.replace(model, layer_count=1, delta=None, experts=experts)
        super().__init__(config, precision, partition)
        hidden, norm = config.hidden_size, (config.norm_epsilon, config.norm_offset)
        self.token_norm, self.hidden_norm = RMSNorm(1, hidden, *norm), RMSNorm(1, hidden, *norm)
        self.merge = Linear(1, hidden, 2 * hidden, precision.other_format, precision.dtype)

    def __call__(
        self, hidden: jax.Array, following: jax.Array, pages: KVPages, step: Step
    ) -> tuple[jax.Array, KVPages]:
        """From a position's hidden state and the next token's embedding, guess the next state."""
        hidden = pad_axis(hidden, 0, len(following))
        both = jnp.concatenate([self.token_norm(following, 0), self.hidden_norm(hidden, 0)], -1)
        hidden, own = self.decode(self.merge(both, 0, step), Cache(pages), step)
        return hidden, own.attention


def without_drafter(by_path: Mapping[str, _Part]) -> dict[str, _Part]:
    """It is loaded apart: even a converted checkpoint keeps it as its source had it."""
    return {path: part for path, part in by_path.items() if not path.startswith("drafter.")}
