"""Times each kernel, and a forward pass, beside plain JAX on this machine's device.

Shapes are those of Qwen3-30B-A3B, and of Qwen3.6-35B-A3B for the delta rule, with random weights.
Usage: python -m benchmarks.kernels
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.kernels import Kernels, compiler_options, kernels_for
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.samples import (
    random_attention,
    random_delta,
    random_normal,
    random_weight,
)
from callwright.kernels_pallas.selection import select_kernels
from callwright.kernels_pallas.tiling import tile_by_group
from callwright.kernels_pallas.weight import Weight
from callwright.model.cache_layout import empty_cache
from callwright.model.families import read_config
from callwright.model.linear import linears_of
from callwright.model.quantize import Precision, Quantization
from callwright.model.step import Batch
from callwright.model.transformer import Transformer
from callwright.serve.engine.steps import forward

CONFIG = read_config(
    {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
)
DELTA_HEADS = (16, 32, 128, 128)
PLATFORM = jax.default_backend()
# A CPU gets less of everything, so that it finishes in minutes.
STREAMS, PREFILL, CONTEXT, REPEATS = (4, 128, 512, 1) if PLATFORM == "cpu" else (32, 2048, 8192, 50)

jit = functools.partial(jax.jit, compiler_options=compiler_options(PLATFORM))
Case = tuple[str, Callable[[Kernels], float], int | None]  # label, timer, bytes that must be read


def seconds(call: Callable[[], Any]) -> float:
    """The median of five runs. Calls are queued in a run, so that dispatch overlaps the device."""

    def run() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / REPEATS

    jax.block_until_ready(call())
    return statistics.median(run() for _ in range(5))


def copy_bandwidth() -> float:
    """Bytes read and written each second."""
    block = jnp.zeros(1 << 26, jnp.int32)
    add = jit(lambda x: x + 1, donate_argnums=0)  # in place, so that no allocation is timed

    def call() -> jax.Array:
        nonlocal block
        block = add(block)
        return block

    return 2 * block.nbytes / seconds(call)


def time_matmul(weight: Weight, experts: np.ndarray, kernels: Kernels) -> float:
    kernel = kernels.grouped_matmul
    tiling = tile_by_group(jnp.asarray(experts), 128, kernel.tile_rows(len(experts), 128))
    x = random_normal((len(experts), weight.in_features), jnp.bfloat16)[tiling.sources]
    run = jit(kernel.run, static_argnums=4)
    return seconds(lambda: run(x, weight, tiling.groups, tiling.count, jnp.bfloat16))


def time_attention(chunks: list[tuple[int, int]], kernels: Kernels) -> float:
    kernel = kernels.paged_attention
    operands = random_attention(
        chunks, heads=32, kv_heads=4, head_size=128, page_size=kernel.page_size, dtype=jnp.bfloat16
    )
    run = jit(kernel.run, static_argnums=4)
    return seconds(lambda: run(*operands, CONFIG.attention_scale))


def time_delta(lengths: list[int], kernels: Kernels) -> float:
    assert kernels.gated_delta is not None
    inputs, states, *rest = random_delta(lengths, *DELTA_HEADS)
    run = jit(kernels.gated_delta.run, donate_argnums=1)

    def call() -> jax.Array:
        nonlocal states
        outputs, states = run(inputs, states, *rest)
        return outputs

    return seconds(call)


def time_forward(model: Any, rows: int, length: int, kernels: Kernels) -> float:
    pages = CONTEXT // kernels.paged_attention.page_size
    cache = empty_cache(model, kernels, rows * pages)
    layout = TokenLayout(
        jnp.repeat(jnp.arange(rows), length),
        jnp.tile(jnp.arange(CONTEXT - length, CONTEXT), rows),
        jnp.arange(rows * pages).reshape(rows, pages),
    )
    batch = Batch(jnp.arange(rows * length), layout, jnp.arange(rows))
    weights, structure = jax.tree.flatten(model)
    step = jit(
        lambda weights, *rest: forward(structure.unflatten(weights), *rest, kernels=kernels),
        donate_argnums=1,
    )

    def call() -> jax.Array:
        nonlocal cache
        logits, _, cache = step(weights, cache, batch)
        return logits

    return seconds(call)


def cases(model: Any) -> Iterator[Case]:
    generator = np.random.default_rng(0)
    quantizations: tuple[Quantization, ...] = ("none", "int8", "int4", "fp8")
    for name in quantizations:
        stored = Precision.named("bfloat16", name).mlp_format
        weight = random_weight(stored.describe((128, 1536, 2048), jnp.bfloat16))
        expert_bytes = sum(part.nbytes for part in jax.tree.leaves(weight)) // 128
        for tokens in (1, STREAMS, PREFILL):
            experts = np.concatenate([generator.permutation(128)[:8] for _ in range(tokens)])
            timer = functools.partial(time_matmul, weight, experts)
            yield f"experts, {name}, {tokens} tokens", timer, len(set(experts)) * expert_bytes
    for rows, length in ((1, 1), (STREAMS, 1), (1, PREFILL)):
        shape = f"{rows} x {length} tokens at {CONTEXT}"
        timer = functools.partial(time_attention, [(CONTEXT - length, CONTEXT)] * rows)
        yield f"attention, {shape}", timer, rows * CONTEXT * 2 * 4 * 128 * 2
        timer = functools.partial(time_delta, [length] * rows)
        yield f"delta rule, {rows} x {length} tokens", timer, 2 * rows * 32 * 128 * 128 * 4
        timer = functools.partial(time_forward, model, rows, length)
        yield f"two layers and the head, int8, {shape}", timer, None


def random_model() -> Any:
    model = Transformer(CONFIG, Precision.named("bfloat16", "int8"))
    for stack in (stack for linear in linears_of(model).values() for stack in linear.stacks):
        for part, value in zip(
            stack.parts, jax.tree.leaves(random_weight(stack.weight)), strict=True
        ):
            part.set_value(value)
    return jax.tree.map(
        lambda part: part if isinstance(part, jax.Array) else random_normal(part.shape, part.dtype),
        model,
    )


def main() -> None:
    model = random_model()
    workload = dataclasses.replace(model.workload(), delta_heads=DELTA_HEADS)
    chosen, plain = select_kernels("auto", workload), kernels_for("xla", PLATFORM)
    has_pallas = any(entry["implementation"] != "xla" for entry in chosen.report().values())
    bandwidth = copy_bandwidth()
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, copies {bandwidth / 1e9:.0f} GB/s"
    )
    print(*chosen.report().items(), sep="\n")
    print("\n| Case | ms | Speed over plain JAX | Share of copy bandwidth |\n|---|---|---|---|")
    for label, timer, size in cases(model):
        elapsed = timer(chosen)
        ratio = f"{timer(plain) / elapsed:.2f}" if has_pallas else ""
        share = f"{size / elapsed / bandwidth:.0%}" if size else ""
        print(f"| {label} | {elapsed * 1e3:.3f} | {ratio} | {share} |", flush=True)


if __name__ == "__main__":
    main()
