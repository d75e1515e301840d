"""Replaces a loaded model's weights in place, in the formats that it has."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.base import FloatTensor, SourceTensor
from callwright.model.checkpoint.formats.unpacked import common_format
from callwright.model.checkpoint.load import load_tensor, tensors_of
from callwright.model.checkpoint.matching import map_tensors, separated
from callwright.model.checkpoint.ngram_table import NGRAM_TENSOR
from callwright.model.checkpoint.tensor_names import plain_name
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.checkpoint.weight_mapping import WeightMapping
from callwright.model.config import QUANTIZED_TO
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.model.layers.linear import Linear
from callwright.model.sharding.parameters import Parameter
from callwright.model.transformer import Transformer

WeightSource = Mapping[str, Any] | Checkpoint
"""Arrays by their names in transformers, which may be only some of them, or a whole checkpoint."""


class WeightUpdate:
    """Making one checks every name, shape and format, and changes nothing."""

    def __init__(self, model: Transformer, source: WeightSource) -> None:
        self.model = model
        if is_whole := isinstance(source, Checkpoint):
            self._tensors = _tensors_in(source, model)
        else:
            arrays = dict(_as_tensors(source.items()))
            has_embedding = any(name.endswith(".embed_tokens.weight") for name in arrays)
            if model.config.tied_embeddings and "lm_head.weight" in arrays and not has_embedding:
                arrays["model.embed_tokens.weight"] = arrays.pop("lm_head.weight")
            self._tensors = dict(separated(model.config, arrays))
        shapes = {name: one.shape for name, one in self._tensors.items()}
        optional = {name for name, one in self._tensors.items() if one.is_optional}
        self._mappings = map_tensors(model, shapes, optional, is_whole=is_whole)
        if not is_whole and (table := next(filter(NGRAM_TENSOR.fullmatch, shapes), None)):
            raise CheckpointError(f"{table} is read from its file, so it must come in a checkpoint")
        if not self._mappings:
            raise CheckpointError("none of these tensors is one that this model has loaded")
        for name, mapping in self._mappings.items():
            _check_format(name, mapping, self._tensors[name])

    def apply(self, mesh: Mesh) -> None:
        """Afterwards `model` is the new one. If a file fails to be read, it is partly new."""
        changed = {id(one): one for own in self._mappings.values() for one in _parameters(own)}
        loader = WeightLoader(changed.values(), mesh, in_place=True)
        try:
            for name in filter(self._mappings.__contains__, self._tensors):
                load_tensor(loader, self._mappings[name], self._tensors[name])
        finally:
            self.model = loader.finish(self.model)


def _tensors_in(checkpoint: Checkpoint, model: Transformer) -> dict[str, SourceTensor]:
    if checkpoint.manifest:
        raise CheckpointError(f"{checkpoint.name} is converted. Update from the original format")
    theirs, ours = read_config(checkpoint.read_json("config.json")), model.config
    for field in dataclasses.fields(ours):
        is_optional = field.name in ("vision", "has_drafter", "max_context")
        if not is_optional and getattr(theirs, field.name) != getattr(ours, field.name):
            raise CheckpointError(f"{checkpoint.name} is another model: its {field.name} differs")
    return tensors_of(checkpoint, model)


def _as_tensors(arrays: Iterable[tuple[Any, Any]]) -> Iterable[tuple[str, FloatTensor]]:
    for name, array in arrays:
        is_array = isinstance(name, str) and isinstance(array, jax.Array | np.ndarray)
        if not is_array or not jnp.issubdtype(array.dtype, jnp.floating):
            raise CheckpointError(f"{name!r} must name a JAX or NumPy array of floats")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise CheckpointError(f"{name} has been deleted, as when it was donated to a step")
        yield plain_name(name), FloatTensor(array.shape, functools.partial(_part_of, array))


def _part_of(array: Any, at: Any = ()) -> Any:
    """On a mesh with explicit axes, which is JAX's default, most slices would be refused."""
    if isinstance(array, jax.Array) and isinstance(placed := array.sharding, NamedSharding):
        mesh = Mesh(placed.mesh.devices, placed.mesh.axis_names)
        array = jax.device_put(array, NamedSharding(mesh, placed.spec))
    return array[at]


def _check_format(name: str, mapping: WeightMapping, tensor: SourceTensor) -> None:
    if not isinstance(linear := mapping.owner, Linear):
        return
    held = linear.formats[mapping.index[0]]
    own = tensor.stored_format(held, bool(mapping.axes), mapping.sections)
    is_reachable = held in QUANTIZED_TO or not isinstance(tensor, FloatTensor)
    if common_format([held, own]) != held or not is_reachable:
        raise CheckpointError(
            f"{name} cannot be brought into the {held.encoding} format that it was loaded in. To "
            "update from floats, start from the unquantized model, with or without --quantize"
        )


def _parameters(mapping: WeightMapping) -> Iterable[Parameter]:
    if not isinstance(owner := mapping.owner, Linear):
        return [owner]
    return owner.stacks[owner.place_of(mapping.index[0])[0]].parts.values()
