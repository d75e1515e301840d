"""The Qwen3.5 family's multi-token prediction (MTP) head: one layer that drafts a token."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.paged_attention import KVPages
from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.config import ModelConfig, Precision
from callwright.model.decoder import Decoder
from callwright.model.layers.linear import Linear
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.sharding.partition import Partition

_Part = TypeVar("_Part")


class MTPHead(Decoder):
    """It shares the model's embedding, output head and page table."""

    def __init__(self, model: ModelConfig, precision: Precision, partition: Partition) -> None:
        experts = model.experts and dataclasses.replace(model.experts, layers=(0,))
        config = dataclasses.replace(model, layer_count=1, delta=None, experts=experts)
        super().__init__(config, precision, partition)
        hidden, norm = config.hidden_size, (config.norm_epsilon, config.norm_offset)
        self.token_norm, self.hidden_norm = RMSNorm(1, hidden, *norm), RMSNorm(1, hidden, *norm)
        self.merge = Linear(1, hidden, 2 * hidden, precision.other_format, precision.dtype)

    @jax.named_scope("mtp")
    def __call__(
        self,
        hidden: jax.Array,  # [rows, hidden]
        following: jax.Array,  # [rows, hidden] the embedding of each position's next token
        pages: KVPages,
        step: Step,
    ) -> tuple[jax.Array, KVPages]:  # [tokens, hidden] the next position's predicted state
        both = jnp.concatenate([self.token_norm(following, 0), self.hidden_norm(hidden, 0)], -1)
        hidden, own, _ = self.decode(self.merge(both, 0, step), Cache(pages), step)
        return hidden, own.attention


def without_drafter(by_path: Mapping[str, _Part]) -> dict[str, _Part]:
    """The MTP head is loaded separately, because `convert` copies its tensors unchanged."""
    return {path: part for path, part in by_path.items() if not path.startswith("drafter.")}
