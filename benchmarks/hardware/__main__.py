"""Checks every kernel, then times the engine at Qwen3.6-35B-A3B's shape with random fp8 weights.

It downloads nothing. Usage: python -m benchmarks.hardware [--tiny] [--out FOLDER]
"""

import argparse
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.hardware import choices
from benchmarks.hardware.report import Report
from benchmarks.hardware.workloads import Workloads
from benchmarks.kernels.cases import Attention, Matmul
from benchmarks.kernels.shapes import FORMATS, QWEN36_35B, TINY, Shapes, config_of
from benchmarks.kernels.timing import copy_bandwidth, describe_device
from callwright.kernels_pallas.registry import Kernels
from callwright.serve.bench.local import stand_in
from callwright.serve.engine import Engine, EngineOptions
from callwright.serve.jax_defaults import keep_compiled_steps, take_gpu_memory

_LAST_START_SECONDS = 7 * 60  # a stage takes well under a minute


class Sizes(NamedTuple):
    shapes: Shapes
    streams: tuple[int, ...]
    long_context: int
    """For the prefill, and for one stream."""
    short_context: int
    step_tokens: int
    steps: int

    def context_for(self, streams: int) -> int:
        return self.long_context if streams == 1 else self.short_context


FULL = Sizes(QWEN36_35B, (1, 16, 64), 8192, 1024, 2048, 100)
SMALL = Sizes(TINY, (1, 2), 64, 16, 4, 8)


def start_engine(sizes: Sizes) -> Engine:
    options = EngineOptions(
        quantize="fp8",
        random_weights=True,
        speculate="off",  # on random weights it would show nothing
        max_batch=max(sizes.streams),
        step_tokens=sizes.step_tokens,
        cache_tokens=4 * max(sizes.streams) * (sizes.short_context + sizes.steps)
        + 8 * sizes.long_context,
    )
    with tempfile.TemporaryDirectory() as name:
        (config := Path(name, "shape.json")).write_text(json.dumps(config_of(sizes.shapes)))
        return Engine(stand_in(config, Path(name)), options)


def kernel_verdicts(kernels: Kernels) -> dict[str, Any]:
    """The start-up check has held each to its reference. A fallback is a failure here."""
    verdicts = {k: "{implementation}: {reason}".format(**v) for k, v in kernels.report().items()}
    if any("failed its check" in verdict for verdict in verdicts.values()):
        raise RuntimeError(json.dumps(verdicts, indent=2))
    return verdicts


def bandwidth_shares(engine: Engine, sizes: Sizes) -> dict[str, Any]:
    bandwidth, shapes = copy_bandwidth(), sizes.shapes
    cases: dict[str, Matmul | Attention] = {
        "attention, one stream": Attention(shapes.heads, sizes.long_context, 1, 1),
        **{
            f"{m.name}, prefill": Matmul(m, FORMATS["fp8"], sizes.step_tokens)
            for m in shapes.expert_matrices
        },
    }
    figures = {"a copy": f"{bandwidth / 1e9:.0f} GB/s"}
    for name, case in cases.items():
        seconds = case.time(engine.kernels)
        figures[name] = f"{seconds * 1e6:.1f} µs, {case.size() / seconds / bandwidth:.0%} of a copy"
    return figures


def measure(report: Report, engine: Engine, sizes: Sizes) -> None:
    """What matters most comes first, in case time runs out."""
    work, most = Workloads(engine, sizes.steps), max(sizes.streams)
    decode = {n: functools.partial(work.decode, n, sizes.context_for(n)) for n in sizes.streams}
    prefill = functools.partial(work.prefill, sizes.long_context)
    report.run("Kernels against their references", lambda: kernel_verdicts(engine.kernels))
    for streams, stage in decode.items():
        report.run(f"Decode of {streams}, at a context of {sizes.context_for(streams)}", stage)
    report.run(f"Prefill of {sizes.long_context}", prefill)
    for streams in (1, most):
        profile = functools.partial(work.decode_profile, streams, sizes.context_for(streams))
        report.run(f"Time by kernel in a decode step of {streams}", profile)
    report.run("Time by kernel in the prefill", lambda: work.prefill_profile(sizes.long_context))

    def otherwise(choice: Callable[[Engine], Any], stage: Callable[[], Any]) -> Any:
        with choice(engine):
            return stage()

    if engine.kernels.grouped_matmul.implementation == "pallas-gpu":
        report.run("Kernels on mma", lambda: kernel_verdicts(choices.mma_kernels(engine)))
        for name, timed in ("Decode of 1", decode[1]), ("Prefill", prefill):
            report.run(
                f"{name}, on mma", functools.partial(otherwise, choices.without_wgmma, timed)
            )
    for name, choice, stage in (
        ("Decode of 1, asynchronous scheduling flipped", choices.flipped_scheduling, decode[1]),
        ("Decode of 1, no dependent launch", choices.without_dependent_launch, decode[1]),
        (f"Decode of {most}, no fused kernels", choices.without_fusion, decode[most]),
        ("Prefill, no 8-bit activations", choices.without_8bit_prefill, prefill),
        ("Decode of 1, no fused kernels", choices.without_fusion, decode[1]),
    ):
        report.run(name, functools.partial(otherwise, choice, stage))
    report.run("Kernels alone", lambda: bandwidth_shares(engine, sizes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the command, on any device")
    parser.add_argument("--out", type=Path, default=Path(".build/hardware"), help="for the report")
    arguments, engines = parser.parse_args(), []
    sizes, report = SMALL if arguments.tiny else FULL, Report(arguments.out, _LAST_START_SECONDS)
    take_gpu_memory()
    keep_compiled_steps()
    if not arguments.tiny and jax.default_backend() == "cpu":
        parser.error("this needs an accelerator with 60 GiB, and JAX found none. Try --tiny")

    def start() -> dict[str, Any]:
        engines.append(start_engine(sizes))
        return {
            "device": describe_device(),
            "host cores": os.cpu_count(),
            "model": sizes.shapes.name,
        }

    report.run("Start-up", start)
    for engine in engines:
        measure(report, engine, sizes)
    print(f"Saved in {arguments.out}. Failed: {', '.join(report.failures) or 'nothing'}.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
