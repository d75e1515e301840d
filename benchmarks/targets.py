"""Measures the speed targets for an H100, at Qwen3.6-35B-A3B's shape with random fp8 weights.

It needs only JAX and Flax, and downloads nothing. Usage: python -m benchmarks.targets [--tiny]
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks.cases import Attention, Matmul
from benchmarks.forward import OneStream, hybrid_model
from benchmarks.shapes import FORMATS, FULL_LOAD, LIGHT_LOAD, QWEN36_35B, TINY, Load, Shapes
from benchmarks.timing import PLATFORM, copy_bandwidth, describe_device
from callwright.kernels_pallas.kernels import Kernels, kernels_for
from callwright.kernels_pallas.selection import select_kernels
from callwright.model.parameters import bytes_per_device
from callwright.model.random_weights import fill_randomly
from callwright.model.transformer import Transformer
from callwright.model.workload import workload_of

MOST_DECODE_MS = 3.0
LEAST_PREFILL_RATE = 30_000
LEAST_BANDWIDTH_SHARE = 0.7
MOST_PLAIN_RATIO = 3

_WORKING_BYTES = 6 << 30  # beside the weights


class Row(NamedTuple):
    measure: str
    result: str
    target: str
    is_met: bool


def kernel_rows(shapes: Shapes, load: Load, chosen: Kernels, plain: Kernels) -> Iterator[Row]:
    bandwidth = copy_bandwidth()
    for streams in (1, load.streams):
        cases: dict[str, Matmul | Attention] = {
            **{one.name: Matmul(one, FORMATS["fp8"], streams) for one in shapes.expert_matrices},
            "attention": Attention(shapes.heads, load.context, streams, 1),
        }
        for name, case in cases.items():
            elapsed, plain_elapsed = case.time(chosen), case.time(plain)
            share = case.size() / elapsed / bandwidth
            yield Row(
                f"Decode of {streams}: {name}",
                f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s; "
                f"{elapsed * 1e6:.1f} µs, and plain JAX {plain_elapsed * 1e6:.1f}",
                f"{LEAST_BANDWIDTH_SHARE:.0%} or more, and ahead",
                share >= LEAST_BANDWIDTH_SHARE and elapsed < plain_elapsed,
            )


def step_rows(model: Transformer, load: Load, chosen: Kernels, plain: Kernels) -> Iterator[Row]:
    stream = OneStream(model, chosen, load)
    decode_ms = 1000 * stream.decode_seconds()
    yield Row(
        f"Decode, one stream, at a context of {load.context:,}",
        f"{decode_ms:.2f} ms a token",
        f"{MOST_DECODE_MS} or less",
        decode_ms <= MOST_DECODE_MS,
    )
    rate = load.context / stream.prefill_seconds()
    yield Row(
        f"Prefill of {load.context:,} tokens",
        f"{rate:,.0f} tokens/s",
        f"{LEAST_PREFILL_RATE:,} or more",
        rate >= LEAST_PREFILL_RATE,
    )
    ratio = 1000 * OneStream(model, plain, load).decode_seconds() / decode_ms
    yield Row(
        "Decode with `--kernels xla`",
        f"{ratio:.2f} times as long",
        f"{MOST_PLAIN_RATIO} or less",
        ratio <= MOST_PLAIN_RATIO,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the command, on any device")
    is_tiny, device = parser.parse_args().tiny, jax.devices()[0]
    shapes, load = (TINY, LIGHT_LOAD) if is_tiny else (QWEN36_35B, FULL_LOAD)
    model = hybrid_model(shapes)
    needed = bytes_per_device(model) + _WORKING_BYTES
    if not is_tiny and (device.memory_stats() or {}).get("bytes_limit", 0) < needed:
        parser.error(
            f"this needs an accelerator with {needed >> 30} GiB, and found {device.device_kind}. "
            "Try --tiny, or benchmarks.kernels"
        )
    # At full size, a kernel that fails its check must not be timed as plain JAX.
    chosen = select_kernels("auto" if is_tiny else "pallas", workload_of(model))
    print(f"{shapes.name} on {describe_device()}.", *chosen.report().items(), sep="\n")
    fill_randomly(model, model.partition.mesh([device]))

    print("\n| Measure | Result | Target | Met |\n|---|---|---|---|")
    plain = kernels_for("xla", PLATFORM)
    for rows in (step_rows(model, load, chosen, plain), kernel_rows(shapes, load, chosen, plain)):
        for *cells, is_met in rows:
            verdict = "does not apply" if is_tiny else "yes" if is_met else "no"
            print(f"| {' | '.join(cells)} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
