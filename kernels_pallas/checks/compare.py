"""Compares each kernel with its reference, at the shapes that a model will ask of it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.checks.fused_samples import FusedSamples
from callwright.kernels_pallas.checks.samples import (
    random_attention,
    random_delta,
    random_normal,
    random_weight,
)
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.kernels_pallas.common.kernel import with_options
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices
from callwright.kernels_pallas.common.weight import Weight, pad_axis, round_up
from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.gated_delta.schedule import schedule_of
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, TiledMatmul
from callwright.kernels_pallas.registry import MIN_8BIT_PREFILL_TOKENS, Kernels

_Case = tuple[Callable[..., Any], Callable[..., Any], Sequence[Any]]
"""A call of the kernel, the same call of the reference, and the operands of both."""

_DECODE_ONLY = ("projection", "gated_attention")  # a prefill step runs their references
_CHECKED_OUTPUTS = 2048
_FULL_STEP_OUTPUTS = 256 * ALIGNMENT  # over all tiles; enough to occupy a GPU without split-K


@dataclasses.dataclass(frozen=True)
class Checker:
    """What a kernel must pass to be chosen. With no device, `callwright plan` only compiles it."""

    verdict: str
    run: Callable[[Callable[..., Any], Callable[..., Any], Sequence[Any]], None] | None
    """Takes (kernel, reference, operands), and raises if the kernel is unfit. None passes all."""


def _compare(
    kernel: Callable[..., Any], reference: Callable[..., Any], operands: Sequence[Any]
) -> None:
    results = (jax.tree.leaves(jax.jit(one)(*operands)) for one in (kernel, reference))
    for actual, expected in zip(*results, strict=True):
        tolerance = 1e-4 if expected.dtype == jnp.float32 else 2e-2
        got, wanted = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        if not error <= tolerance:
            raise KernelError(f"its result is off by {error:.1e} of the largest value")


MATCHES_REFERENCE = Checker("matches plain JAX on", _compare)


def check_kernel(
    operation: str,
    chosen: Kernels,
    plain: Kernels,
    workload: Workload,
    checker: Checker = MATCHES_REFERENCE,
) -> None:
    """Check the chosen kernel for one operation against the plain JAX one."""
    if checker.run is None:
        return
    cases = _BASIC_CASES.get(operation, partial(_fused_cases, operation))
    for case in cases(chosen, plain, workload):
        checker.run(*case)


def with_schedule(kernel: Any) -> Callable[..., Any]:
    """A delta rule kernel that takes a `StateLayout`, and makes the schedule itself."""
    return lambda *operands: kernel.run(*operands[:3], schedule_of(operands[3]))


def _matmul_cases(chosen: Kernels, plain: Kernels, workload: Workload) -> Iterator[_Case]:
    """A few low tiles, for which a GPU uses split-K, and many high ones."""

    def run(kernel: MatmulKernel, tiles: int, x: Any, weight: Any, groups: Any, count: Any) -> Any:
        x, groups = pad_axis(x, 0, tiles), pad_axis(groups, 0, tiles)
        return kernel.run(x, weight, groups, count, x.dtype)[:2]

    kernel, reference = chosen.grouped_matmul, plain.grouped_matmul
    for weight, many in _distinct_weights(workload):
        for tiles, rows in (3, min(kernel.tile_rows)), (many, max(kernel.tile_rows)):
            operands = _two_tiles(weight, rows, workload)
            yield partial(run, kernel, tiles), partial(run, reference, 2), operands


def _prefill_matmul_cases(chosen: Kernels, plain: Kernels, workload: Workload) -> Iterator[_Case]:
    """A kernel may round the rows while it gathers them or applies SwiGLU, so both are checked."""

    def run(kernel: MatmulKernel, tiles: int, x: Any, weight: Any, groups: Any, count: Any) -> Any:
        x, groups = pad_axis(x, 0, tiles), pad_axis(groups, 0, tiles)
        rest = Matrices(weight, jnp.zeros(1, int), 3), groups, count, x.dtype, x.dtype
        rows = x.reshape(-1, x.shape[2])
        gathered = TiledMatmul(rows, *rest, jnp.arange(len(rows)).reshape(x.shape[:2])[:, ::-1])
        gated = TiledMatmul(jnp.concatenate([x, x[:, ::-1]], -1), *rest, swiglu=True)
        return jnp.stack(kernel.run_all([gathered, gated]))[:, :2]

    kernel, reference = chosen.prefill_matmul, with_options(plain.grouped_matmul, quantize_x=True)
    assert kernel is not None
    for weight, many in _distinct_weights(workload):
        operands = _two_tiles(weight, max(kernel.tile_rows), workload)
        yield partial(run, kernel, many), partial(run, reference, 2), operands


def _distinct_weights(workload: Workload) -> Iterator[tuple[Weight, int]]:
    """Three random matrices of each shape and format, and how many tiles would fill a GPU."""

    def small_stack(weight: Weight) -> Weight:
        outputs = min(weight.out_features, _CHECKED_OUTPUTS)
        return weight.format.describe((3, outputs, weight.in_features), weight.values.dtype)

    for like in {repr(like): like for like in map(small_stack, workload.weights)}.values():
        yield random_weight(like), _FULL_STEP_OUTPUTS // like.out_features


def _two_tiles(weight: Weight, rows: int, workload: Workload) -> Sequence[Any]:
    x = random_normal((2, rows, weight.in_features), workload.dtype)
    return x, weight, jnp.array([2, 0]), jnp.int32(2)


def _attention_cases(chosen: Kernels, plain: Kernels, workload: Workload) -> Iterator[_Case]:
    """A decode step long enough for flash decoding to split, and a mixed step that is too short."""
    # A flat softmax would average a long context to nearly zero, and hide a lost part of it.
    scale = 2 * workload.head_size**-0.5

    def run(kernels: Kernels, queries: Any, cache: Any, layer: Any, layout: Any) -> Any:
        return kernels.paged_attention.run(queries, cache, layer, layout, scale)

    for chunks in ([(0, 1), (64, 65), (800, 801)], [(0, 70), (250, 330), (127, 128)]):
        operands = random_attention(chunks, **workload.attention_sizes(chosen.paged_attention))
        yield partial(run, chosen), partial(run, plain), operands


def _delta_cases(chosen: Kernels, plain: Kernels, workload: Workload) -> Iterator[_Case]:
    """A decode step, a mixed step and a prefill step."""
    assert workload.delta_heads is not None
    assert chosen.gated_delta is not None
    key_heads, heads, *sizes = workload.delta_heads
    key_size, value_size = (round_up(size, chosen.gated_delta.head_alignment) for size in sizes)
    for lengths in ([1, 3, 1], [1, 90, 30], [121, 0, 0]):
        operands = random_delta(lengths, key_heads, heads, key_size, value_size)
        yield with_schedule(chosen.gated_delta), with_schedule(plain.gated_delta), operands


def _fused_cases(name: str, chosen: Kernels, plain: Kernels, workload: Workload) -> Iterator[_Case]:
    """One token; a padded decode step in which some sequences have several; and a prefill step."""
    steps = [(1, [1]), (MAX_DECODE_TOKENS, [4, *[1] * 6, 16])]
    if name not in _DECODE_ONLY:
        steps.append((MIN_8BIT_PREFILL_TOKENS, [1, 150, 20]))
    for tokens, lengths in steps:
        kernel, reference = (getattr(one.operations(tokens), name) for one in (chosen, plain))
        for call, operands in FusedSamples(workload, chosen, tokens, lengths).of(name):
            yield partial(call, kernel), partial(call, reference), operands


_BASIC_CASES: dict[str, Callable[[Kernels, Kernels, Workload], Iterator[_Case]]] = {
    "grouped_matmul": _matmul_cases,
    "prefill_matmul": _prefill_matmul_cases,
    "paged_attention": _attention_cases,
    "gated_delta": _delta_cases,
}
