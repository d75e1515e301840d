import jax
import numpy as np
import pytest

from callwright.kernels_pallas.common.tiling import Tiling, tile_by_group


@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize("group_count", [1, 7, 50])
def test_each_row_lands_in_a_tile_of_its_group(size, group_count):
    @jax.jit
    def tile(groups):
        return vars(tile_by_group(groups, group_count, size))

    generator = np.random.default_rng(0)
    for real in generator.integers(1, 41, 50):
        groups = np.append(generator.integers(0, group_count, real), [group_count] * (40 - real))
        tiling = jax.device_get(tile(groups))
        places = tiling["places"][:real]

        assert tiling["count"] == sum(-(-np.bincount(groups[:real]) // size))
        assert places.max() < tiling["count"] * size
        assert list(tiling["sources"].ravel()[places]) == list(range(real))
        # Spare places and spare tiles too name only rows and groups that are in use.
        assert (groups[tiling["sources"]] == tiling["groups"][:, None]).all()
        assert set(tiling["groups"]) == set(groups[:real])


@pytest.mark.parametrize("size", [1, 4])
def test_other_devices_rows_may_lie_anywhere_or_be_all(size):
    run = jax.jit(lambda groups: vars(tile_by_group(groups, 3, size, has_gaps=True)))
    tiling = Tiling(**jax.device_get(run(np.array([3, 2, 3, 0, 2, 3]))))
    places = tiling.places[np.array([1, 3, 4])]
    assert tiling.count == (3 if size == 1 else 2)
    assert tiling.sources.ravel()[places].tolist() == [1, 3, 4]
    assert tiling.groups[places // size].tolist() == [2, 0, 2]

    tiling = Tiling(**jax.device_get(run(np.full(6, 3))))
    assert tiling.count == 1
    assert set(tiling.groups.tolist()) <= {0, 1, 2}
