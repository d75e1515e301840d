"""Loads a checkpoint onto the devices, quantizing and sharding one matrix at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from callwright.kernels_pallas.common.weight import WeightFormat, round_up
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats import gguf, quantized, safetensors
from callwright.model.checkpoint.formats.base import SourceTensor
from callwright.model.checkpoint.formats.orbax.restore import restore
from callwright.model.checkpoint.formats.unpacked import common_format
from callwright.model.checkpoint.matching import is_used, map_tensors, separated
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.checkpoint.weight_mapping import WeightMapping
from callwright.model.layers.linear import Linear, with_formats
from callwright.model.layers.mtp import MTPHead, without_drafter
from callwright.model.sharding.parameters import parameters_of, replace_nodes, whole_shape
from callwright.model.transformer import Transformer

# A format is a module with `recognizes(checkpoint)` and `named_tensors(checkpoint, is_wanted)`.
# The first one that recognizes a checkpoint reads it, and its tensors load in the order yielded.
FORMATS = [gguf, quantized, safetensors]

_PIECE_ROWS = 8192  # so that quantizing an embedding table needs little spare memory
_Model = TypeVar("_Model", Transformer, MTPHead)


def load_model(checkpoint: Checkpoint, model: Transformer, mesh: Mesh) -> Transformer:
    """Return a copy of `model`, which comes from `describe_model`, with the weights loaded."""
    if (head := model.drafter) is not None:  # first, so that a missing head is reported quickly
        model = replace_nodes(model, [(head, _load_tensors(checkpoint, head, mesh))])
    if checkpoint.manifest:  # these are the model's own arrays, so they need no weight mapping
        return restore(checkpoint.converted_weights(), model, mesh)
    return _load_tensors(checkpoint, model, mesh)


def _load_tensors(checkpoint: Checkpoint, model: _Model, mesh: Mesh) -> _Model:
    tensors = tensors_of(checkpoint, model)
    shapes = {name: one.shape for name, one in tensors.items()}
    optional = {name for name, one in tensors.items() if one.is_optional}
    model = with_formats(model, _formats_of(tensors, map_tensors(model, shapes, optional)))
    mappings = map_tensors(model, shapes, optional)  # these point into the new model
    gguf.report_growth(
        (tensors[name], one.owner.formats[one.index[0]])
        for name, one in mappings.items()
        if isinstance(one.owner, Linear)
    )

    loader = WeightLoader(without_drafter(parameters_of(model)).values(), mesh)
    total = sum(math.prod(mapping.shape) for mapping in mappings.values())
    with tqdm(total=total, desc="Loading weights", unit="", unit_scale=True) as progress:
        for name in filter(mappings.__contains__, tensors):
            load_tensor(loader, mappings[name], tensors[name])
            progress.update(math.prod(mappings[name].shape))
    return loader.finish(model)


def tensors_of(checkpoint: Checkpoint, model: _Model) -> dict[str, SourceTensor]:
    reader = next(one for one in FORMATS if one.recognizes(checkpoint))
    tensors = dict(reader.named_tensors(checkpoint, functools.partial(is_used, model)))
    return dict(separated(model.config, tensors))


def load_tensor(loader: WeightLoader, mapping: WeightMapping, tensor: SourceTensor) -> None:
    if isinstance(owner := mapping.owner, Linear):
        _load_matrices(loader, owner, mapping, tensor)
        return
    array, shape = tensor.read(), whole_shape(owner)[1:]
    array = array.transpose(mapping.axes) if mapping.axes else array
    loader.write(owner, array.reshape(shape), (*mapping.index, *[0] * len(shape)))


def _formats_of(
    tensors: Mapping[str, SourceTensor], mappings: Mapping[str, WeightMapping]
) -> dict[tuple[Linear, int], WeightFormat]:
    found: dict[tuple[Linear, int], list[WeightFormat]] = defaultdict(list)
    for name, mapping in mappings.items():
        if isinstance(linear := mapping.owner, Linear):
            asked = linear.formats[layer := mapping.index[0]]
            own = tensors[name].stored_format(asked, bool(mapping.axes), mapping.sections)
            found[linear, layer].append(own)
    return {place: common_format(formats) for place, formats in found.items()}


def _load_matrices(
    loader: WeightLoader, linear: Linear, mapping: WeightMapping, tensor: SourceTensor
) -> None:
    which, place = linear.place_of(mapping.index[0])
    stack, transposed = linear.stacks[which], bool(mapping.axes)
    height = tensor.shape[-1 if transposed else -2] // mapping.sections
    for expert in np.ndindex(tensor.shape[:-2]):
        index = (place, *mapping.index[1:], *expert)
        if (device := loader.holder(stack.values, index)) is None:
            continue
        with jax.default_device(device):
            rows = tensor.rows(expert, transposed, stack.format, linear.dtype)
            for section, first in product(range(mapping.sections), range(0, height, _PIECE_ROWS)):
                start = section * height + first
                piece = rows(start, start + min(_PIECE_ROWS, height - first))
                row = mapping.first_row + section * round_up(height) + first
                for name, layout in stack.format.layouts.items():
                    corner = layout.oriented(layout.entries(row), 0)
                    loader.write(stack.parts[name], piece.parts[name], (*index, *corner))
            del rows  # otherwise this matrix stays in memory while the next one is read
