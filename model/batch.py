"""The inputs of one forward pass."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.gated_delta.schedule import Schedule, schedule_of
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.paged_attention.query_tiles import plan_once
from callwright.kernels_pallas.registry import Kernels, Operations
from callwright.model.layers.lora import Adaptation, LowRank
from callwright.model.layers.rope import RotaryConfig, rotation
from callwright.model.sharding.exchange import Exchange
from callwright.model.sharding.partition import ONE_DEVICE, Partition


class ImageInputs(NamedTuple):
    is_image: jax.Array  # [tokens]
    features: jax.Array  # [1 + deep layers, tokens, hidden]; zero for text
    coordinates: jax.Array  # [3, tokens] the time, row and column that M-RoPE uses as positions
    group_coordinates: jax.Array | None = None  # of the first token in each one's indexer group


NO_LAYER = -2
FINAL_NORM = -1


class Controls(NamedTuple):
    """What requests ask of the model besides logits. In a `Batch`, each has a row a sequence."""

    adapters: Any  # [rows] a slot, or NO_ADAPTER
    tapped_layers: Any  # [rows] whose output is wanted, or FINAL_NORM, or NO_LAYER
    steered_layers: Any  # [rows] to whose output the vector is added, or NO_LAYER
    vectors: Any  # [rows, hidden]


class Taps(NamedTuple):
    """What a step with `Controls` reports."""

    hidden: Any  # [tokens, hidden] the output of each token's tapped layer
    experts: Any  # [layers that have experts, tokens, top-k]


class Batch(NamedTuple):
    """A ragged batch: some tokens from each sequence, end to end, followed by padding."""

    tokens: jax.Array  # [tokens]
    layout: TokenLayout
    logit_tokens: jax.Array  # [rows] the indices of the tokens whose logits are wanted
    states: StateLayout | None = None  # only for a model with recurrent layers
    images: ImageInputs | None = None
    ngrams: jax.Array | None = None  # [n-gram layers, tokens, size]
    controls: Controls | None = None
    ranks: jax.Array | None = None  # [rows] only with data-parallel attention


@dataclass(frozen=True)
class Step:
    """The context of one forward pass: values that are computed once and used by every layer."""

    kernels: Kernels
    batch: Batch
    tokens: TokenCount
    rotation: jax.Array  # [2, rows, 1, rotated size / 2] the cosines and sines of RoPE
    delta_schedule: Schedule | None
    controls: Controls | None = None  # with a row for each token
    adaptation: Adaptation | None = None
    exchange: Exchange | None = None
    all_ranks: "Step | None" = None
    """With data-parallel attention, this step has one rank's tokens, and that one has them all."""

    @classmethod
    def of(
        cls,
        batch: Batch,
        places: jax.Array,
        rotary: RotaryConfig,
        kernels: Kernels,
        partition: Partition = ONE_DEVICE,
    ) -> "Step":
        """Pad the batch to the rows that the kernels need. `places` holds the RoPE positions."""
        if partition.is_data_parallel:
            assert batch.ranks is not None
            exchange = Exchange.of(partition, batch.layout.sequences, batch.ranks)
            own = cls.of(_own_part(batch, exchange), exchange.own(places, -1), rotary, kernels)
            return replace(own, exchange=exchange, all_ranks=cls.of(batch, places, rotary, kernels))
        most = len(batch.tokens)
        tokens = TokenCount(batch.layout.is_real.sum(keepdims=True), most)
        batch = _padded(batch, rows := kernels.rows_for(most))
        turns = rotation(rotary, pad_axis(places, -1, rows))
        sequences = jnp.minimum(batch.layout.sequences, len(batch.layout.page_table) - 1)
        controls = jax.tree.map(lambda one: one[sequences], batch.controls)
        schedule = batch.states and schedule_of(batch.states)
        return cls(kernels, batch, tokens, turns, schedule, controls)

    def with_adapters(self, factors: dict[int, LowRank]) -> "Step":
        """An adapter changes an MLP between its matmuls, so the fused kernel cannot serve."""
        assert self.controls is not None
        fused = {name: one for name, one in self.kernels.fused.items() if name != "moe"}
        adaptation = Adaptation(factors, self.controls.adapters)
        kernels = replace(self.kernels, fused=fused)
        all_ranks = self.all_ranks and self.all_ranks.with_adapters(factors)
        return replace(self, kernels=kernels, adaptation=adaptation, all_ranks=all_ranks)

    def own(self, whole: jax.Array) -> jax.Array:
        """This step's rows, from an array that has every rank's tokens."""
        return pad_axis(self.exchange.own(whole) if self.exchange else whole, 0, self.rows)

    def gathered(self, own: jax.Array) -> jax.Array:
        """Every rank's tokens, with no padding for the kernels."""
        return self.exchange.gather(own) if self.exchange else own[: self.tokens.most]

    @property
    def whole(self) -> "Step":
        return self.all_ranks or self

    @property
    def rows(self) -> int:
        return len(self.batch.tokens)

    def adapted(
        self, module: Any, product: jax.Array, x: jax.Array, layer: jax.Array | int
    ) -> jax.Array:
        return self.adaptation.added(module, product, x, layer) if self.adaptation else product

    def with_query_tiles(self, heads_per_kv_head: int) -> "Step":
        layout = plan_once(self.layout, heads_per_kv_head, self.kernels.paged_attention)
        return replace(self, batch=self.batch._replace(layout=layout))

    @property
    def operations(self) -> Operations:
        return self.kernels.operations(self.tokens.most)

    @property
    def layout(self) -> TokenLayout:
        return self.batch.layout


def _own_part(batch: Batch, exchange: Exchange) -> Batch:
    own, rows, sequences = exchange.own, exchange.rows, exchange.sequences
    is_real = sequences < len(rows)
    has_tokens = (sequences[:, None] == jnp.arange(len(rows))).any(0)
    positions = jnp.where(is_real, own(batch.layout.positions), 0)
    states, images = batch.states, batch.images
    if states:
        kept = (jnp.where(has_tokens, one[rows], 0) for one in (states.slots, states.committed))
        states = StateLayout(sequences, *kept)
    if images:
        places = jax.tree.map(lambda one: own(one, 1), images[1:])
        images = ImageInputs(own(images.is_image) & is_real, *places)
    return Batch(
        own(batch.tokens),
        TokenLayout(sequences, positions, batch.layout.page_table[rows]),
        batch.logit_tokens,
        states,
        images,
        None if batch.ngrams is None else own(batch.ngrams, 1),
        jax.tree.map(lambda one: one[rows], batch.controls),
    )


def _padded(batch: Batch, rows: int) -> Batch:
    layout, images = batch.layout, batch.images
    spare = 0, rows - len(batch.tokens)
    sequences = jnp.pad(layout.sequences, spare, constant_values=len(layout.page_table))
    if images:
        images = images._replace(
            is_image=jnp.pad(images.is_image, spare), features=pad_axis(images.features, 1, rows)
        )
    return batch._replace(
        tokens=jnp.pad(batch.tokens, spare),
        layout=layout._replace(sequences=sequences, positions=jnp.pad(layout.positions, spare)),
        states=batch.states and batch.states._replace(sequences=sequences),
        images=images,
        ngrams=None if batch.ngrams is None else pad_axis(batch.ngrams, 1, rows),
    )
