import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from callwright.kernels_pallas.checks.samples import random_attention
from callwright.kernels_pallas.paged_attention import FP8_BITS, from_cache, to_cache
from tests.kernels_pallas.cases import combinations

STEPS = {
    "decode at page edges": [(0, 1), (15, 16), (16, 17), (63, 64), (64, 65), (256, 257)],
    "first chunk": [(0, 37)],
    "chunks across edges, with decodes": [(60, 70), (5, 6), (250, 262), (127, 128)],
}
TOLERANCES = {"float32": 5e-5, "bfloat16": 2e-2}


def numpy_attention(queries, cache, layer, layout, scale):
    if cache.keys.dtype == np.int8:
        cache = [np.asarray(part).view(ml_dtypes.float8_e4m3fn) for part in cache]
    queries, keys, values = (np.asarray(part, np.float64) for part in (queries, *cache))
    results = []
    for query, sequence, position in zip(queries, *map(np.asarray, layout[:2]), strict=True):
        if sequence < len(layout.page_table):
            pages = np.asarray(layout.page_table)[sequence]
            seen_keys, seen_values = (
                np.concatenate(part[layer, pages])[: position + 1].reshape(
                    position + 1, -1, query.shape[1]
                )
                for part in (keys, values)
            )
            sharing = len(query) // seen_keys.shape[1]
            odds = np.exp(np.einsum("hd,khd->hk", query, seen_keys.repeat(sharing, 1)) * scale)
            odds /= odds.sum(-1, keepdims=True)
            results.append(np.einsum("hk,khd->hd", odds, seen_values.repeat(sharing, 1)))
    return np.array(results)


def check(kernel, chunks, dtype, padding, heads=6, kv_heads=2, head_size=128, scale=0.1, **options):
    operands = random_attention(
        chunks,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        page_size=kernel.page_size,
        dtype=dtype,
        padding=padding,
        **options,
    )
    actual = np.asarray(jax.jit(kernel.run, static_argnums=4)(*operands, scale), np.float64)
    expected = numpy_attention(*operands, scale)
    assert np.isfinite(actual).all()
    assert np.abs(actual[: len(expected)] - expected).max() < TOLERANCES[dtype] * expected.max()


@combinations(2, step=STEPS, dtype=TOLERANCES)
def test_ragged_steps(kernels, step, dtype):
    check(kernels.paged_attention, STEPS[step], dtype, padding=0 if "decode at" in step else 5)


@combinations(1, sizes=[(4, 2, None), (2, 2, 128), (12, 1, 256), (72, 1, 128)])
def test_head_arrangements(kernels, sizes):
    kernel, (heads, kv_heads, head_size) = kernels.paged_attention, sizes
    head_size = head_size or max(kernel.head_alignment, 8)
    check(kernel, [(62, 66), (3, 4)], "bfloat16", 1, heads, kv_heads, head_size)


@combinations(1, dtype=TOLERANCES)
def test_an_8_bit_cache(kernels, dtype):
    check(kernels.paged_attention, [(62, 66), (300, 301)], dtype, 1, 2, 1, has_fp8_cache=True)


def test_a_key_beyond_fp8_is_clipped_and_not_lost():
    stored = to_cache(jnp.array([1e4, -500, 0.3], jnp.bfloat16), FP8_BITS)
    assert from_cache(stored, jnp.float32).tolist() == [448, -448, 0.3125]


def test_a_context_of_many_blocks_with_scores_that_would_overflow(kernels):
    check(kernels.paged_attention, [(1100, 1101)], "float32", 0, heads=2, kv_heads=1, scale=3.0)


def test_pages_of_other_sequences_and_layers_are_not_read(kernels):
    kernel = kernels.paged_attention
    queries, cache, layer, layout = random_attention(
        [(2, 3), (300, 301)],
        heads=2,
        kv_heads=1,
        head_size=128,
        page_size=kernel.page_size,
        dtype="float32",
    )
    own = np.asarray(layout.page_table)[0, 0]
    poisoned = jax.tree.map(lambda part: np.full(part.shape, np.nan, part.dtype), cache)
    for dirty, clean in zip(poisoned, jax.device_get(cache), strict=True):
        dirty[1, own] = clean[1, own]
    run = jax.jit(kernel.run, static_argnums=4)
    clean, dirty = (run(queries, one, layer, layout, 0.1)[0] for one in (cache, poisoned))
    np.testing.assert_array_equal(clean, dirty)
    assert np.isfinite(dirty).all()
