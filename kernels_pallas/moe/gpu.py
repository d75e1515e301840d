"""The experts of a decode step for GPUs, with no sorting or packing of tokens.

There is a "slot" for each (token, rank) of the top-k. Several slots may name the same expert. The
first of them multiplies every row by it and the others stay idle, so each expert is read once. The
extra rows are free, because the matmul is bound by memory.

`moe_gate_up` applies SwiGLU and each row's routing weight, which is zero for a row that did not
choose the expert. `moe_down` adds up the down projections. Both also run the shared expert.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_COLUMN, full, iota
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices, TokenCount
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.grouped_matmul.mainloop import multiply
from callwright.kernels_pallas.grouped_matmul.panels import Panels, panel_count, split_count
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert, reference
from callwright.kernels_pallas.moe.routing_gpu import chosen_expert, load_column, route
from callwright.kernels_pallas.moe.sorting_gpu import sort_by_expert
from callwright.kernels_pallas.projection.gpu import as_terms, multiply_part, store_panel

_IDLE = -1
_MAX_PARTS = 16  # the next kernel reads them all


class _Activations(NamedTuple):
    """What `moe_gate_up` hands to `moe_down`. Activations are terms [slots, rows, width]."""

    routed: Any = None
    experts: Any = None  # int32 [slots] each slot's expert on this device, or _IDLE
    shared: Any = None


def moe(
    x: jax.Array,  # [rows, hidden]
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    matmul: MatmulKernel,
    **options: Any,
) -> jax.Array:  # [parts, rows, hidden]
    if tokens.most > MAX_DECODE_TOKENS:
        sort = functools.partial(sort_by_expert, **options)
        return reference.moe(x, routed, shared, tokens, matmul=matmul, sort=sort)
    hidden = _gate_up(x, routed, shared, tokens, **options)
    routed_down, shared_down = (one.down if one else None for one in (routed, shared))
    return _down(hidden, routed_down, shared_down, x.shape, **options)


def _gate_up(
    x: jax.Array,  # [rows, hidden]
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    gpu: Gpu,
    **options: Any,
) -> _Activations:
    rows, tasks, outputs = len(x), list[mosaic.BlockTask](), _Activations()

    def activations(slots: int, matrices: Matrices) -> list[Any]:
        shape = slots, rows, matrices.stack.out_features // 2
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * term_count(x.dtype)

    if shared:
        blocks = panel_count(shared.gate_up.stack) // 2
        tasks.append((blocks, functools.partial(_shared_gate_up, gpu)))
        outputs = outputs._replace(shared=activations(1, shared.gate_up))
    if routed:
        slots = tokens.most * routed.chosen
        blocks = slots * panel_count(routed.gate_up.stack) // 2
        tasks.append((blocks, functools.partial(_routed_gate_up, gpu)))
        experts = jax.ShapeDtypeStruct((slots,), jnp.int32)
        outputs = outputs._replace(routed=activations(slots, routed.gate_up), experts=experts)
    # For a single token, repeating the top-k in every block is quicker than another launch.
    routes = route(routed, tokens, gpu=gpu, **options) if routed and tokens.most > 1 else None
    inputs = as_terms(x[None]), routed, routes, shared, tokens.actual
    hidden: _Activations = mosaic.launch("moe_gate_up", tasks, inputs, outputs, gpu=gpu, **options)
    return hidden


def _shared_gate_up(gpu: Gpu, panel: jax.Array, refs: Any, out: _Activations) -> None:
    x_refs, _, _, shared, _ = refs
    hidden = _swiglu(gpu, shared.gate_up, 0, panel, x_refs)
    if shared.logits is not None:
        weights = mosaic.sigmoid(load_column(shared.logits, 0))
        hidden = [one * mosaic.broadcast_row(weights, one) for one in hidden]
    _store_terms(gpu, out.shared, 0, panel, hidden)


def _routed_gate_up(gpu: Gpu, block: jax.Array, refs: Any, out: _Activations) -> None:
    x_refs, routed, routes, _shared, count_ref = refs
    slot, panel = mosaic.unravel(block, panel_count(routed.gate_up.stack) // 2)
    (token, rank), rows = mosaic.unravel(slot, routed.chosen), routed.logits.shape[0]
    choice = chosen_expert(routed, routes, token, rank, count_ref[0])
    first_token = jnp.where(choice.is_chosen, iota((rows,), layout=PER_COLUMN), rows).min()
    expert = choice.expert - routed.first_held[0]
    has_work = (first_token == token) & (expert >= 0) & (expert < routed.gate_up.count)

    @pl.when(panel == 0)
    def _() -> None:
        out.experts[slot] = jnp.where(has_work, expert, _IDLE)

    @pl.when(has_work)
    def _() -> None:
        weights = jnp.where(choice.is_chosen, choice.weights, 0)
        hidden = [
            one * mosaic.broadcast_row(weights, one)
            for one in _swiglu(gpu, routed.gate_up, expert, panel, x_refs)
        ]
        _store_terms(gpu, out.routed, slot, panel, hidden)


def _swiglu(
    gpu: Gpu, matrices: Matrices, expert: Any, panel: jax.Array, x_refs: Any
) -> list[jax.Array]:
    stack, matrix = matrices.stack, matrices.first[0] + expert
    panels, steps = [panel, panel + panel_count(stack) // 2], stack.in_features // ALIGNMENT
    totals = multiply(gpu, Panels(stack, matrix, panels, steps), x_refs, 0)
    pairs = zip(totals[: stack.rows_per_byte], totals[stack.rows_per_byte :], strict=True)
    return [gate * mosaic.sigmoid(gate) * up for gate, up in pairs]


def _store_terms(
    gpu: Gpu, term_refs: Any, slot: Any, panel: jax.Array, hidden: list[jax.Array]
) -> None:
    terms = zip(*(bfloat16_terms(one, len(term_refs)) for one in hidden), strict=True)
    for ref, own in zip(term_refs, terms, strict=True):
        store_panel(gpu, ref.at[slot], panel, own)


def _down(
    hidden: _Activations,
    routed: Matrices | None,
    shared: Matrices | None,
    shape: tuple[int, ...],
    *,
    gpu: Gpu,
    **options: Any,
) -> jax.Array:
    """Each of the first parts sums some routed slots. The shared expert's split-K parts follow."""
    rows, tasks, routed_parts, shared_parts = shape[0], list[mosaic.BlockTask](), 0, 0

    def add_slots(block: jax.Array, refs: Any, out_ref: Any) -> None:
        own, matrices, _ = refs
        part, panel = mosaic.unravel(block, panel_count(matrices.stack))

        def add_slot(turn: jax.Array, totals: list[jax.Array]) -> Any:
            expert = own.experts[slot := turn * routed_parts + part]

            def added() -> list[jax.Array]:
                products = multiply_part(gpu, matrices, expert, panel, 0, 1, own.routed, slot)
                return list(map(jnp.add, totals, products))

            return lax.cond(expert == _IDLE, lambda: totals, added)

        zeros = [full((MMA_ROWS, rows), 0) for _ in range(matrices.stack.rows_per_byte)]
        turns = own.experts.shape[0] // routed_parts
        store_panel(gpu, out_ref.at[part], panel, lax.fori_loop(0, turns, add_slot, zeros))

    def multiply_shared(block: jax.Array, refs: Any, out_ref: Any) -> None:
        own, _, matrices = refs
        panel, part = mosaic.unravel(block, shared_parts)
        totals = multiply_part(gpu, matrices, 0, panel, part, shared_parts, own.shared, 0)
        store_panel(gpu, out_ref.at[routed_parts + part], panel, totals)

    if routed:
        slots, panels = len(hidden.experts), panel_count(routed.stack)
        most = min(slots, max(1, gpu.wanted_blocks // panels), _MAX_PARTS)
        routed_parts = max(parts for parts in range(1, most + 1) if slots % parts == 0)
        tasks.append((routed_parts * panels, add_slots))
    if shared:
        panels = panel_count(shared.stack)
        busy = panels + sum(count for count, _ in tasks)
        shared_parts = split_count(gpu, busy, rows, shared.stack.in_features)
        tasks.append((shared_parts * panels, multiply_shared))
    parts = jax.ShapeDtypeStruct((routed_parts + shared_parts, *shape), jnp.float32)
    inputs = hidden, routed, shared
    return jnp.asarray(mosaic.launch("moe_down", tasks, inputs, parts, gpu=gpu, **options))
