"""Times each kernel on this machine's device, beside plain JAX, tokamax and a copy.

Shapes are those of Qwen3.6-35B-A3B and Qwen3-30B-A3B, with random weights.
Usage: python -m benchmarks.kernels [PATTERN]
"""

import argparse
import re
from collections.abc import Iterator

import jax.numpy as jnp

from benchmarks.kernels import tokamax_peer
from benchmarks.kernels.cases import Attention, Case, DeltaRule, Matmul
from benchmarks.kernels.shapes import (
    FORMATS,
    FULL_LOAD,
    LIGHT_LOAD,
    QWEN3_30B,
    QWEN36_35B,
    Load,
    Shapes,
)
from benchmarks.kernels.timing import ON_CPU, PLATFORM, copy_bandwidth, describe_device
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.registry import kernels_for
from callwright.kernels_pallas.selection import select_kernels


def cases(model: Shapes, load: Load) -> Iterator[tuple[str, Case]]:
    for matrix, name in model.stored_matrices:
        for step, (rows, length) in load.steps.items():
            yield f"{matrix.name}, {name}, {step}", Matmul(matrix, FORMATS[name], rows * length)
    for name in ("bf16", "fp8"):
        for step, sizes in load.steps.items():
            case = Attention(model.heads, load.context, *sizes, has_fp8_cache=name == "fp8")
            yield f"attention, {name} cache, {step}", case
    if model.delta_heads:
        for step, sizes in load.steps.items():
            yield f"delta rule, {step}", DeltaRule(model.delta_heads, *sizes)


def print_table(model: Shapes, wanted: dict[str, Case], bandwidth: float) -> None:
    weight = FORMATS["fp8"].describe(model.matrices[0].shape, jnp.bfloat16)
    workload = Workload([weight], *model.heads, jnp.bfloat16, model.delta_heads)
    chosen, plain = select_kernels("auto", workload), kernels_for("xla", PLATFORM)
    has_pallas = any(entry["implementation"] != "xla" for entry in chosen.report().values())
    print("", *chosen.report().items(), sep="\n")
    print(f"\n| {model.name} | µs | Share of copy bandwidth | Plain JAX, µs | tokamax, µs |")
    print("|---|---|---|---|---|")
    for label, case in wanted.items():
        elapsed = case.time(chosen)
        cells = (
            f"{elapsed * 1e6:.1f}",
            f"{case.size() / elapsed / bandwidth:.0%}",
            f"{case.time(plain) * 1e6:.1f}" if has_pallas else "the same",
            tokamax_peer.outcome(case),
        )
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time the cases that match it")
    pattern, load = parser.parse_args().pattern, LIGHT_LOAD if ON_CPU else FULL_LOAD
    wanted = {
        model: {
            k: case for k, case in cases(model, load) if re.search(pattern, f"{model.name} {k}")
        }
        for model in (QWEN36_35B, QWEN3_30B)
    }
    if not any(wanted.values()):
        parser.error(f"no case matches {pattern!r}; try '35B.*attention' or 'fp8, decode$'")
    bandwidth = copy_bandwidth()
    print(f"{describe_device()}. A copy moves {bandwidth / 1e9:.0f} GB/s. {tokamax_peer.STATUS}")
    print(f"Prefill is {load.step_tokens} tokens, and the context is {load.context}.")
    for model, own in wanted.items():
        if own:
            print_table(model, own, bandwidth)


if __name__ == "__main__":
    main()
