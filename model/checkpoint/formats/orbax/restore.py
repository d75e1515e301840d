"""Reads a converted checkpoint onto any mesh.

It uses TensorStore, which Orbax is built on. Orbax's own restore can only shard an array evenly,
but the shards here may be padded, overlapping or not contiguous.
"""

import itertools
import math

import tensorstore
from jax.sharding import Mesh
from tqdm import tqdm

from callwright.model.checkpoint.files import WEIGHTS
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.storage import Store
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.errors import CheckpointError
from callwright.model.layers.linear import linears_of
from callwright.model.layers.mtp import without_drafter
from callwright.model.sharding.parameters import parameters_of, whole_shape
from callwright.model.transformer import Transformer


def restore(store: Store, model: Transformer, mesh: Mesh) -> Transformer:
    parameters, context = without_drafter(parameters_of(model)), tensorstore.Context()
    database = {"driver": "ocdbt", "base": store.address(WEIGHTS)}

    def opened(path: str) -> tensorstore.TensorStore:
        spec = {"kvstore": database | {"path": path}, "fill_missing_data_reads": False}
        return tensorstore.open({"driver": "zarr3", **spec}, read=True, context=context).result()

    loader = WeightLoader(parameters.values(), mesh)
    total = sum(math.prod(whole_shape(one)) for one in parameters.values())
    progress = tqdm(total=total, desc="Restoring weights", unit="", unit_scale=True)
    with progress, store.reporting("restore the weights in"):
        stored = _stored_stacks(model)
        for path, parameter in parameters.items():
            (own_layers, *rest), first = whole_shape(parameter), 0
            path, layers, skipped = stored.get(path, (path, own_layers, 0))
            name = format_1_key(path)
            for number in itertools.count():
                length, *own = (piece := opened(f"{name}.{number}")).shape
                if own != rest or first + length > layers:
                    raise CheckpointError(
                        f"{name} has the shape {piece.shape}, but config.json implies "
                        f"{(layers, *rest)}"
                    )
                loader.write(parameter, piece, (first - skipped, *[0] * len(rest)))
                progress.update(piece.size * own_layers // layers)
                if (first := first + length) == layers:
                    break
    return loader.finish(model)


def _stored_stacks(model: Transformer) -> dict[str, tuple[str, int, int]]:
    """A stored stack has all layers of one format, but a model may keep some in host memory.

    For each path of a stack's array: the stored path, its layers, and how many to skip.
    """
    stored = {}
    for path, linear in linears_of(model).items():
        for number, stack in enumerate(linear.stacks):
            whole = [*dict.fromkeys(linear.formats)].index(stack.format)
            layers = [n for n, one in enumerate(linear.formats) if one == stack.format]
            for name in stack.parts:
                place = f"{path}.stacks.{whole}.{name}", len(layers), layers.index(stack.layers[0])
                stored[f"{path}.stacks.{number}.{name}"] = place
    return stored
