"""Fills a model from a checkpoint, quantizing each matrix as it arrives."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from callwright.kernels_pallas.kernels import compiler_options
from callwright.kernels_pallas.weight import Weight, round_up
from callwright.model.checkpoint import Checkpoint
from callwright.model.config import ModelConfig
from callwright.model.quantize import Precision, quantize
from callwright.model.targets import Target
from callwright.model.tensor_map import map_tensors
from callwright.model.transformer import Transformer, abstract_model

_PIECE_ROWS = 8192  # so that rounding an embedding table needs little spare memory


def load_model(checkpoint: Checkpoint, config: ModelConfig, precision: Precision) -> Transformer:
    shapes = checkpoint.tensor_shapes()
    map_tensors(abstract_model(config, precision), shapes)  # refuse before allocating
    model: Transformer = jax.jit(lambda: Transformer(config, precision))()
    targets = map_tensors(model, shapes)
    total = sum(math.prod(target.shape) for target in targets.values())
    with tqdm(total=total, desc="Loading weights", unit="", unit_scale=True) as progress:
        for name, tensor in checkpoint.tensors(targets):
            _fill(targets[name], tensor)
            progress.update(tensor.size)
    return model


def _fill(target: Target, tensor: np.ndarray) -> None:
    stored = target.parameter.get_value()
    tensor = tensor if target.axes is None else tensor.transpose(target.axes)
    if isinstance(stored, Weight):
        for index, row, piece in _pieces(target, tensor):
            stored = _compiled_write_rows()(stored, piece, np.array(index, np.int32), row)
    else:
        stored = _write_entry(stored, tensor, *target.index)
    # Unawaited, tensors would pile up in the device's queue.
    target.parameter.set_value(jax.block_until_ready(stored))


def _pieces(
    target: Target, tensor: np.ndarray
) -> Iterator[tuple[tuple[int, ...], int, np.ndarray]]:
    """Cut a tensor into (index in the stack, first row, matrix)."""
    for expert in np.ndindex(tensor.shape[:-2]):
        for section, matrix in enumerate(np.split(tensor[expert], target.sections)):
            first_row = target.first_row + section * round_up(len(matrix))
            for row in range(0, len(matrix), _PIECE_ROWS):
                yield (*target.index, *expert), first_row + row, matrix[row : row + _PIECE_ROWS]


@functools.partial(jax.jit, donate_argnums=0)
def _write_entry(stack: jax.Array, tensor: jax.Array, index: int) -> jax.Array:
    return stack.at[index].set(tensor.astype(stack.dtype).reshape(stack.shape[1:]))


@functools.cache
def _compiled_write_rows() -> Callable[..., Weight]:
    options = compiler_options(jax.default_backend())
    return jax.jit(_write_rows, donate_argnums=0, compiler_options=options)


def _write_rows(stack: Weight, matrix: jax.Array, index: jax.Array, row: jax.Array) -> Weight:
    padded = jnp.pad(matrix, [(0, round_up(side) - side) for side in matrix.shape])
    piece = quantize(padded, stack.format, stack.values.dtype)

    def write(whole: jax.Array, part: jax.Array, corner: tuple[jax.Array | int, ...]) -> jax.Array:
        return lax.dynamic_update_slice(whole, part[(None,) * len(index)], (*index, *corner))

    values = write(stack.values, piece.values, (row // stack.rows_per_byte, 0))
    scales, zero_points = jax.tree.map(
        functools.partial(write, corner=(0, row)),
        (stack.scales, stack.zero_points),
        (piece.scales, piece.zero_points),
    )
    return Weight(values, scales, zero_points, stack.encoding, stack.block_shape)
