"""Holds each kernel to its reference, at the shapes that a model will ask of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.checks.fused_samples import Samples
from callwright.kernels_pallas.checks.samples import (
    random_attention,
    random_delta,
    random_normal,
    random_weight,
)
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices
from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight, pad_axis, round_up
from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.gated_delta.schedule import schedule_of
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, Product
from callwright.kernels_pallas.registry import PREFILL_TOKENS, AttentionKernel, DeltaKernel, Kernels

_ONLY_SMALL_STEPS = ("projection", "gated_attention")  # a prefill takes their references
_CHECKED_OUTPUTS = 2048
_FULL_STEP_OUTPUTS = 256 * ALIGNMENT  # over all tiles; enough to occupy a GPU without a split


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a kernel must pass to be chosen."""

    verdict: str
    run: Callable[[Callable[..., Any], Callable[..., Any], Sequence[Any]], None]
    """(kernel, reference, operands). It raises if the kernel is unfit."""


def _compare(
    kernel: Callable[..., Any], reference: Callable[..., Any], operands: Sequence[Any]
) -> None:
    results = (jax.tree.leaves(jax.jit(one)(*operands)) for one in (kernel, reference))
    for actual, expected in zip(*results, strict=True):
        _require_close(actual, expected)


COMPARISON = Trial("matches plain JAX on", _compare)


def check_matmul(
    kernel: MatmulKernel, reference: MatmulKernel, workload: Workload, trial: Trial = COMPARISON
) -> None:
    """Each distinct matrix, with a few low tiles, which a GPU splits, and with many high ones."""
    _check_tiles(kernel, reference, workload, trial, is_prefill=False)


def _check_tiles(
    kernel: MatmulKernel,
    reference: MatmulKernel,
    workload: Workload,
    trial: Trial,
    is_prefill: bool,
) -> None:
    def of_two_tiles(one: MatmulKernel, tiles: int) -> Callable[..., jax.Array]:
        def run(x: jax.Array, weight: Weight, groups: jax.Array, count: jax.Array) -> jax.Array:
            x, groups = pad_axis(x, 0, tiles), pad_axis(groups, 0, tiles)
            if not is_prefill:
                return one.run(x, weight, groups, count, x.dtype)[:2]
            # Rounding the rows comes with gathering them, or with SwiGLU.
            rest, rows = (
                (Matrices(weight, jnp.zeros(1, int), 3), groups, count, x.dtype, x.dtype),
                x.reshape(-1, x.shape[2]),
            )
            sources = jnp.arange(len(rows)).reshape(x.shape[:2])[:, ::-1]
            gated = Product(jnp.concatenate([x, x[:, ::-1]], -1), *rest, is_gated=True)
            return jnp.stack(one.run_all([Product(rows, *rest, sources), gated]))[:, :2]

        return run

    groups, count = jnp.array([2, 0]), jnp.int32(2)
    for like in {repr(like): like for like in map(_small_stack, workload.weights)}.values():
        weight = random_weight(like)
        many = _FULL_STEP_OUTPUTS // like.out_features
        steps = (3, min(kernel.tile_heights)), (many, max(kernel.tile_heights))
        for tiles, rows in steps[is_prefill:]:
            x = random_normal((2, rows, like.in_features), workload.dtype)
            operands = x, weight, groups, count
            trial.run(of_two_tiles(kernel, tiles), of_two_tiles(reference, 2), operands)


def check_attention(
    kernel: AttentionKernel,
    reference: AttentionKernel,
    workload: Workload,
    trial: Trial = COMPARISON,
) -> None:
    """A decode step, long enough for a GPU to split, and a mixed one that is too short."""

    def scaled(one: AttentionKernel) -> Callable[..., jax.Array]:
        # Even odds would average a long context to nearly zero, which hides a lost part of it.
        scale = 2 * workload.head_size**-0.5
        return lambda queries, cache, layer, layout: one.run(queries, cache, layer, layout, scale)

    for chunks in ([(0, 1), (64, 65), (800, 801)], [(0, 70), (250, 330), (127, 128)]):
        operands = random_attention(
            chunks,
            heads=workload.heads,
            kv_heads=workload.kv_heads,
            head_size=round_up(workload.head_size, kernel.head_alignment),
            page_size=kernel.page_size,
            dtype=workload.dtype,
            has_fp8_cache=workload.has_fp8_cache,
        )
        trial.run(scaled(kernel), scaled(reference), operands)


def check_delta(
    kernel: DeltaKernel, reference: DeltaKernel, workload: Workload, trial: Trial = COMPARISON
) -> None:
    """Outputs and states, on a decode step, a mixed one and a prefill."""
    assert workload.delta_heads is not None
    key_heads, heads, *sizes = workload.delta_heads
    key_size, value_size = (round_up(size, kernel.head_alignment) for size in sizes)
    for lengths in ([1, 3, 1], [1, 90, 30], [121, 0, 0]):
        operands = random_delta(lengths, key_heads, heads, key_size, value_size)
        trial.run(scheduled(kernel), scheduled(reference), operands)


def check_prefill_matmul(
    kernel: MatmulKernel, reference: MatmulKernel, workload: Workload, trial: Trial = COMPARISON
) -> None:
    _check_tiles(kernel, reference, workload, trial, is_prefill=True)


def check_fused(
    operation: str, chosen: Kernels, plain: Kernels, workload: Workload, trial: Trial = COMPARISON
) -> None:
    """On a lone token, a small step with padding and sequences of several tokens, and a prefill."""
    steps = [(1, [1]), (MAX_DECODE_TOKENS, [4, *[1] * 6, 16]), (PREFILL_TOKENS, [1, 150, 20])]
    for most, lengths in steps[: 2 if operation in _ONLY_SMALL_STEPS else 3]:
        kernel, reference = (getattr(one.operations(most), operation) for one in (chosen, plain))
        for call, operands in Samples(workload, chosen, most, lengths).of(operation):
            trial.run(functools.partial(call, kernel), functools.partial(call, reference), operands)


def scheduled(kernel: DeltaKernel) -> Callable[..., Any]:
    """The rule, with a layout in place of its schedule."""
    return lambda *given: kernel.run(given[0], given[1], given[2], schedule_of(given[3]))


def _small_stack(weight: Weight) -> Weight:
    """Three abstract matrices like the weight's own, cut short if it is an output head."""
    outputs = min(weight.out_features, _CHECKED_OUTPUTS)
    return weight.format.describe((3, outputs, weight.in_features), weight.values.dtype)


def _require_close(actual: jax.Array, expected: jax.Array) -> None:
    tolerance = 1e-4 if expected.dtype == jnp.float32 else 2e-2
    got, wanted = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    if not error <= tolerance:
        raise KernelError(f"its result is off by {error:.1e} of the largest value")
