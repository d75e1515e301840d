"""The experts of a small step for Hopper GPUs, with no sorting or packing.

Each choice of each token has a slot, and the shared expert has one more. The first slot that names
an expert multiplies every row by it, which costs no more than one row while memory is the limit.
So an expert is read once. The first kernel applies SwiGLU and each row's share, which is zero for a
row that did not choose the expert. The second adds up the down projections.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import (
    PER_COLUMN,
    WANTED_BLOCKS,
    WGMMA_ROWS,
    Job,
    down,
    full,
    iota,
    launch,
    sigmoid,
    unravel,
)
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices, TokenCount
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.common.weight import ALIGNMENT
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.grouped_matmul.wgmma import Slabs, multiply, slab_count, split_count
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert, reference
from callwright.kernels_pallas.moe.routing_gpu import choice_of, load_column, route
from callwright.kernels_pallas.moe.sorting_gpu import sort_by_expert
from callwright.kernels_pallas.projection.gpu import as_terms, multiply_part, store_slab

_IDLE = -1
_MOST_PARTS = 16  # the next kernel reads them all


class _Hidden(NamedTuple):
    """Between the two kernels. Activations are bfloat16 terms [slots, rows, width]."""

    routed: Any = None
    experts: Any = None  # int32 [slots]: each slot's expert among those held, or _IDLE
    shared: Any = None


def moe(
    x: jax.Array,
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    matmul: MatmulKernel,
    **options: Any,
) -> jax.Array:
    if tokens.most > MAX_DECODE_TOKENS:
        sort = functools.partial(sort_by_expert, **options)
        return reference.moe(x, routed, shared, tokens, matmul=matmul, sort=sort)
    hidden = _gate_up(x, routed, shared, tokens, options)
    routed_down, shared_down = (one.down if one else None for one in (routed, shared))
    return _down(hidden, routed_down, shared_down, x.shape, options)


def _gate_up(
    x: jax.Array,
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    options: dict[str, Any],
) -> _Hidden:
    rows, jobs, outputs = len(x), list[Job](), _Hidden()

    def activations(slots: int, matrices: Matrices) -> list[Any]:
        shape = slots, rows, matrices.stack.out_features // 2
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * term_count(x.dtype)

    if shared:
        jobs.append((slab_count(shared.gate_up.stack) // 2, _shared_gate_up))
        outputs = outputs._replace(shared=activations(1, shared.gate_up))
    if routed:
        slots = tokens.most * routed.chosen
        jobs.append((slots * slab_count(routed.gate_up.stack) // 2, _routed_gate_up))
        experts = jax.ShapeDtypeStruct((slots,), jnp.int32)
        outputs = outputs._replace(routed=activations(slots, routed.gate_up), experts=experts)
    # A lone token's blocks each find their expert sooner than a launch would.
    routes = route(routed, tokens, **options) if routed and tokens.most > 1 else None
    inputs = as_terms(x[None]), routed, routes, shared, tokens.actual
    hidden: _Hidden = launch("moe_gate_up", jobs, inputs, outputs, **options)
    return hidden


def _shared_gate_up(slab: jax.Array, refs: Any, out: _Hidden) -> None:
    x_refs, _, _, shared, _ = refs
    hidden = _swiglu(shared.gate_up, 0, slab, x_refs)
    if shared.logits is not None:
        shares = sigmoid(load_column(shared.logits, 0))
        hidden = [one * down(shares, one) for one in hidden]
    _store_terms(out.shared, 0, slab, hidden)


def _routed_gate_up(block: jax.Array, refs: Any, out: _Hidden) -> None:
    x_refs, routed, routes, _shared, count_ref = refs
    slot, slab = unravel(block, slab_count(routed.gate_up.stack) // 2)
    (token, rank), rows = unravel(slot, routed.chosen), routed.logits.shape[0]
    choice = choice_of(routed, routes, token, rank, count_ref[0])
    first_token = jnp.where(choice.is_chosen, iota((rows,), layout=PER_COLUMN), rows).min()
    expert = choice.expert - routed.first_held[0]
    has_work = (first_token == token) & (expert >= 0) & (expert < routed.gate_up.count)

    @pl.when(slab == 0)
    def _() -> None:
        out.experts[slot] = jnp.where(has_work, expert, _IDLE)

    @pl.when(has_work)
    def _() -> None:
        shares = jnp.where(choice.is_chosen, choice.shares, 0)
        hidden = [one * down(shares, one) for one in _swiglu(routed.gate_up, expert, slab, x_refs)]
        _store_terms(out.routed, slot, slab, hidden)


def _swiglu(matrices: Matrices, expert: Any, slab: jax.Array, x_refs: Any) -> list[jax.Array]:
    stack, matrix = matrices.stack, matrices.first[0] + expert
    slabs, steps = [slab, slab + slab_count(stack) // 2], stack.in_features // ALIGNMENT
    totals = multiply(Slabs(stack, matrix, slabs, steps), x_refs, 0)
    pairs = zip(totals[: stack.rows_per_byte], totals[stack.rows_per_byte :], strict=True)
    return [gate * sigmoid(gate) * up for gate, up in pairs]


def _store_terms(term_refs: Any, slot: Any, slab: jax.Array, hidden: list[jax.Array]) -> None:
    terms = zip(*(bfloat16_terms(one, len(term_refs)) for one in hidden), strict=True)
    for ref, own in zip(term_refs, terms, strict=True):
        store_slab(ref.at[slot], slab, own)


def _down(
    hidden: _Hidden,
    routed: Matrices | None,
    shared: Matrices | None,
    shape: tuple[int, ...],
    options: dict[str, Any],
) -> jax.Array:
    """The routed slots are dealt out to the first parts. The shared expert's splits follow."""
    rows, jobs, routed_parts, shared_parts = shape[0], list[Job](), 0, 0

    def add_slots(block: jax.Array, refs: Any, out_ref: Any) -> None:
        own, matrices, _ = refs
        part, slab = unravel(block, slab_count(matrices.stack))

        def add_slot(turn: jax.Array, totals: list[jax.Array]) -> Any:
            expert = own.experts[slot := turn * routed_parts + part]

            def added() -> list[jax.Array]:
                products = multiply_part(matrices, expert, slab, 0, 1, own.routed, slot)
                return list(map(jnp.add, totals, products))

            return lax.cond(expert == _IDLE, lambda: totals, added)

        zeros = [full((WGMMA_ROWS, rows), 0) for _ in range(matrices.stack.rows_per_byte)]
        turns = own.experts.shape[0] // routed_parts
        store_slab(out_ref.at[part], slab, lax.fori_loop(0, turns, add_slot, zeros))

    def multiply_shared(block: jax.Array, refs: Any, out_ref: Any) -> None:
        own, _, matrices = refs
        slab, part = unravel(block, shared_parts)
        totals = multiply_part(matrices, 0, slab, part, shared_parts, own.shared, 0)
        store_slab(out_ref.at[routed_parts + part], slab, totals)

    if routed:
        slots, slabs = len(hidden.experts), slab_count(routed.stack)
        most = min(slots, max(1, WANTED_BLOCKS // slabs), _MOST_PARTS)
        routed_parts = max(parts for parts in range(1, most + 1) if slots % parts == 0)
        jobs.append((routed_parts * slabs, add_slots))
    if shared:
        slabs = slab_count(shared.stack)
        busy = slabs + sum(count for count, _ in jobs)
        shared_parts = split_count(busy, rows, shared.stack.in_features)
        jobs.append((shared_parts * slabs, multiply_shared))
    parts = jax.ShapeDtypeStruct((routed_parts + shared_parts, *shape), jnp.float32)
    result: jax.Array = launch("moe_down", jobs, (hidden, routed, shared), parts, **options)
    return result
