"""From a checkpoint to a model on its devices, quantized and sharded a matrix at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight, WeightFormat, round_up
from callwright.kernels_pallas.registry import compiler_options
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.orbax.restore import restore
from callwright.model.checkpoint.formats.quantized import method_of
from callwright.model.checkpoint.formats.quantized.tensors import QuantizedTensor, gather_quantized
from callwright.model.checkpoint.formats.safetensors import FLOAT_TYPES, Tensor
from callwright.model.checkpoint.matching import is_unused, map_tensors
from callwright.model.checkpoint.quantize import quantize
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.checkpoint.weight_mapping import WeightMapping
from callwright.model.errors import CheckpointError
from callwright.model.layers.linear import Linear
from callwright.model.layers.mtp import MTPHead, without_drafter
from callwright.model.sharding.parameters import (
    Parameter,
    parameters_of,
    replace_nodes,
    whole_shape,
)
from callwright.model.transformer import Transformer

_PIECE_ROWS = 8192  # so that rounding an embedding table needs little spare memory

_Model = TypeVar("_Model", Transformer, MTPHead)
_Source = Tensor | QuantizedTensor


def load_model(checkpoint: Checkpoint, model: Transformer, mesh: Mesh) -> Transformer:
    """A copy of `model`, which comes from `describe_model`, with the checkpoint's weights."""
    if (head := model.drafter) is not None:  # first, since a checkpoint may lack it
        model = replace_nodes(model, [(head, _load_tensors(checkpoint, head, mesh))])
    if checkpoint.manifest:
        return restore(checkpoint.converted_weights(), model, mesh)
    return _load_tensors(checkpoint, model, mesh)


def _load_tensors(checkpoint: Checkpoint, model: _Model, mesh: Mesh) -> _Model:
    tensors = {name: one for name, one in checkpoint.tensors.items() if not is_unused(model, name)}
    sources: Mapping[str, _Source] = tensors
    optional: set[str] = set()
    if method := method_of(checkpoint.read_json("config.json")):
        sources, optional = gather_quantized(tensors, method)
    for source in sources.values():
        if isinstance(source, Tensor):
            source.require(*FLOAT_TYPES)
    shapes = {name: one.shape for name, one in sources.items()}
    targets = map_tensors(model, shapes, optional)
    if method:
        model = replace_nodes(model, _adopt_formats(sources, targets))
        targets = map_tensors(model, shapes, optional)

    filling = WeightLoader(without_drafter(parameters_of(model)).values(), mesh)
    total = sum(math.prod(target.shape) for target in targets.values())
    with tqdm(total=total, desc="Loading weights", unit="", unit_scale=True) as progress:
        for name in sorted(targets, key=lambda name: (sources[name].path, sources[name].offset)):
            source, target = sources[name], targets[name]
            if isinstance(target.owner, Linear):
                _fill_matrices(filling, target.owner, target, source)
            else:
                _fill_entry(filling, target.owner, target, source)
            progress.update(math.prod(target.shape))
    return filling.finish(model)


def _adopt_formats(
    sources: Mapping[str, _Source], targets: Mapping[str, WeightMapping]
) -> Iterator[tuple[Linear, Linear]]:
    found: dict[Linear, dict[int, tuple[WeightFormat, str]]] = {}
    for name, target in targets.items():
        if isinstance(linear := target.owner, Linear):
            source, own = sources[name], WeightFormat()
            if isinstance(source, QuantizedTensor):
                own = source.stored_format(
                    is_transposed=bool(target.axes), sections=target.sections
                )
            shared, first = found.setdefault(linear, {}).setdefault(target.index[0], (own, name))
            if own != shared:
                raise CheckpointError(
                    f"{first} and {name} are multiplied together, and must be quantized alike"
                )
    for linear, by_layer in found.items():
        yield (
            linear,
            linear.with_formats([by_layer[layer][0] for layer in range(linear.layer_count)]),
        )


def _fill_entry(
    filling: WeightLoader, parameter: Parameter, target: WeightMapping, source: _Source
) -> None:
    shape = whole_shape(parameter)[1:]
    tensor = source.read() if isinstance(source, Tensor) else source.dequantized()
    tensor = tensor.transpose(target.axes) if target.axes else tensor
    filling.write(parameter, tensor.reshape(shape), (*target.index, *[0] * len(shape)))


def _fill_matrices(
    filling: WeightLoader, linear: Linear, target: WeightMapping, source: _Source
) -> None:
    which, place = linear.place_of(target.index[0])
    stack = linear.stacks[which]
    for expert in np.ndindex(source.shape[:-2]):
        index = (place, *target.index[1:], *expert)
        if (device := filling.holder(stack.values, index)) is None:
            continue
        with jax.default_device(device):
            for row, piece in _pieces(source, expert, target, stack.format, linear.dtype):
                row += target.first_row
                filling.write(stack.values, piece.values, (*index, row // piece.rows_per_byte, 0))
                for parameter, part in zip(
                    stack.parts[1:], jax.tree.leaves(piece)[1:], strict=True
                ):
                    filling.write(parameter, part, (*index, 0, row // piece.block_shape[0]))


def _pieces(
    source: _Source,
    expert: tuple[int, ...],
    target: WeightMapping,
    stored: WeightFormat,
    dtype: Any,
) -> Iterator[tuple[int, Weight]]:
    """One matrix of a tensor, as (first row, padded weight)."""
    is_transposed = bool(target.axes)
    if isinstance(source, Tensor):
        matrix = source.read(expert).T if is_transposed else source.read(expert)
        height, rounded = len(matrix), _compiled_rounding(jax.default_backend())

        def convert(start: int, stop: int) -> Weight:
            return rounded(matrix[start:stop], stored, dtype)
    else:
        blocks = source.unpack(expert, is_transposed=is_transposed)
        height, convert = len(blocks.levels), functools.partial(blocks.rows, stored=stored)

    height //= target.sections
    for section in range(target.sections):
        for row in range(0, height, _PIECE_ROWS):
            start = section * height + row
            piece = convert(start, start + min(_PIECE_ROWS, height - row))
            yield section * round_up(height) + row, piece


@functools.cache
def _compiled_rounding(platform: str) -> Callable[..., Weight]:
    def rounded(matrix: jax.Array, stored: WeightFormat, dtype: Any) -> Weight:
        padded = jnp.pad(matrix, [(0, -side % ALIGNMENT) for side in matrix.shape])
        return quantize(padded, stored, dtype)

    return jax.jit(rounded, static_argnums=(1, 2), compiler_options=compiler_options(platform))
