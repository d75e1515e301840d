"""New weights that a trainer has sharded in its own way."""

import jax
import numpy as np

from callwright.model.checkpoint.update import WeightUpdate
from callwright.model.sharding.partition import Partition
from tests.checkpoints import reference_model
from tests.model.stepping import load


def test_arrays_on_a_mesh_with_explicit_axes(checkpoints):
    folder, mesh = checkpoints["plain"], jax.make_mesh((4,), ("x",))
    arrays = {
        name: jax.device_put(
            one.numpy(), jax.NamedSharding(mesh, jax.P(*[None] * (one.ndim - 1), "x"))
        )
        for name, one in reference_model(folder).state_dict().items()
    }
    expected = load(folder, quantize="int8", partition=Partition(1, 2))
    update = WeightUpdate(jax.tree.map(lambda one: one * 0, expected), arrays)
    update.apply(expected.partition.mesh(jax.devices()))
    for pair in zip(*map(jax.tree.leaves, (update.model, expected)), strict=True):
        np.testing.assert_array_equal(*pair)
