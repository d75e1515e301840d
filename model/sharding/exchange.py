"""Data-parallel attention: each rank mixes its own sequences' tokens, and all share the MLPs.

Every device is given the whole batch, and picks out its rank's part. In each layer, an all-gather
brings every token to the devices' experts, and an all-to-all takes the results back to each token's
rank. Both have room for the worst routing, so no token is ever dropped.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.model.config import ModelConfig, Precision
from callwright.model.sharding.partition import Partition


class Exchange(NamedTuple):
    """Where the batch's tokens and rows are among the ranks. No rank has more than its share."""

    partition: Partition
    members: jax.Array  # [ranks, tokens / ranks] each rank's tokens in order, then any others
    places: jax.Array  # [tokens] each real token's index in the flattened `members`
    rows: jax.Array  # [rows / ranks] this rank's rows in order, then any others
    sequences: jax.Array  # [tokens / ranks] an index into those rows; one past the last is padding

    @classmethod
    def of(cls, partition: Partition, sequences: jax.Array, row_ranks: jax.Array) -> "Exchange":
        """`sequences` has each token's row, and `row_ranks` each row's rank."""
        count, rank = partition.ranks, partition.own_rank()
        tokens, rows = len(sequences) // count, len(row_ranks) // count
        token_ranks = row_ranks.at[sequences].get(mode="fill", fill_value=-1)
        is_member = token_ranks == jnp.arange(count)[:, None]
        members = jnp.argsort(~is_member, axis=1)[:, :tokens]
        places = token_ranks.clip(0) * tokens + (is_member * (is_member.cumsum(1) - 1)).sum(0)
        is_own_row, own = row_ranks == rank, members[rank]
        own_rows = (is_own_row.cumsum() - 1).at[sequences[own]].get(mode="clip")
        own_sequences = jnp.where(is_member[rank][own], own_rows, rows)
        return cls(partition, members, places, jnp.argsort(~is_own_row)[:rows], own_sequences)

    def own(self, whole: jax.Array, axis: int = 0) -> jax.Array:
        """This rank's tokens, from an array that has every token."""
        return jnp.take(whole, self.members[self.partition.own_rank()], axis, mode="clip")

    @jax.named_scope("dispatch")
    def gather(self, own: jax.Array) -> jax.Array:  # [own tokens or more, ...] -> [tokens, ...]
        by_rank: jax.Array = lax.all_gather(own[: len(self.sequences)], "expert", tiled=True)
        return by_rank[self.places]

    @jax.named_scope("combine")
    def combine(self, parts: jax.Array) -> jax.Array:  # [parts, tokens, hidden] -> [own, hidden]
        """Sum every device's partial results, for this rank's tokens."""
        received = lax.all_to_all(parts.sum(0)[self.members], "expert", 0, 0)
        return self.partition.all_reduce(received.sum(0), "heads")


def bytes_exchanged_per_token(config: ModelConfig, precision: Precision, mesh: Partition) -> int:
    """What all the devices together send for one token, in the layers' collectives.

    A ring all-reduce among n devices sends 2 (n - 1) copies of a vector.
    """
    vector = config.hidden_size * jnp.dtype(precision.dtype).itemsize
    in_group = 2 * (mesh.tensor - 1) * vector
    if not mesh.is_data_parallel:
        return config.layer_count * (mesh.expert * in_group + 2 * (mesh.device_count - 1) * vector)
    others = mesh.device_count - mesh.tensor
    routing = len(config.expert_layers) * 4 * config.experts.count if config.experts else 0
    return config.layer_count * 2 * (in_group + others * vector) + others * routing
