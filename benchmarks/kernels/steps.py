"""Compiles a model's whole steps for a GPU, and prints their launches, bytes and spills as JSON.

It needs the [plan-gpu] extra, and no GPU. A kernel that overflows shared memory fails to compile.
Usage: python -m benchmarks.kernels.steps CONFIG --target GPU [--tokens N ...] [engine flags]
"""

import argparse
import functools
import json
from pathlib import Path

from benchmarks.kernels.spills import recorded_usages
from callwright.kernels_pallas.checks.compare import Checker
from callwright.kernels_pallas.selection import select_kernels
from callwright.model.workload import workload_of
from callwright.serve.cli.flags import add_engine_flags, engine_options
from callwright.serve.engine.runner import fit
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.engine.runner.limits import step_reserve
from callwright.serve.planning import plan
from callwright.serve.planning.compilers import devices_of
from callwright.serve.planning.launches import counted
from callwright.serve.planning.targets import target_named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--target", type=target_named, required=True)
    parser.add_argument("--tokens", type=int, nargs="+", help="default: 1, and a full step")
    add_engine_flags(parser)
    arguments = parser.parse_args()
    options, target = engine_options(arguments), arguments.target
    model = abstract_model(json.loads(arguments.config.read_text()), None, options, target.count)
    model, devices = fit.fitted(model, options, target.chip.memory, "gpu"), devices_of(target)
    unchecked = Checker("", None)
    kernels = select_kernels(options.kernels, workload_of(model), devices[0], unchecked)
    limits = fit.limits_within(model, kernels, options, target.chip.memory)
    deployment = model, kernels, limits, model.partition.mesh(devices)

    for tokens in arguments.tokens or (1, limits.step_tokens):
        with recorded_usages() as usages:
            compiled, counts = counted(functools.partial(plan.compile_step, *deployment, tokens))
        memory, needed = (
            compiled.memory_analysis(),
            plan.bytes_read_per_step(model, kernels, tokens),
        )
        figures = {
            "tokens": tokens,
            "kernels": sorted({one["implementation"] for one in kernels.report().values()}),
            **vars(counts),
            "spilled_bytes": max(usages).spilled_bytes,
            "scratch_bytes": memory.temp_size_in_bytes,
            "reserved_bytes": step_reserve(model, limits.step_tokens),
            "host_bytes": memory.host_argument_size_in_bytes,
        }
        if kernels.fuses(tokens):  # each intermediate is written and read
            figures |= {
                "bytes_needed": needed,
                "bytes_moved": needed + 2 * counts.intermediate_bytes,
            }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
