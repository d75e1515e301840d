"""`callwright plan`: its flags and its report. The planning is in serve/planning."""

import argparse
import dataclasses
import functools
import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from callwright.serve.cli.flags import add_engine_flags, argument_type, engine_options, flag_adder
from callwright.serve.planning.targets import CHIPS, keep_off_the_hardware, target_named

if TYPE_CHECKING:
    from callwright.serve.planning.plan import DeploymentPlan, MeshPlan

_PCIE_4 = 31.5e9  # bytes a second
_HELP = {
    "model": "a model as for serve, or just its config.json",
    "--target": f"one of {', '.join(CHIPS)}, and the number of chips, as in v6e-4",
    "--json": "print JSON, with sizes in bytes",
}


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser, _HELP)
    add("model", metavar="MODEL")
    add("--target", required=True, type=argument_type(target_named))
    add("--json", action="store_true")
    add_engine_flags(parser)


def run_plan(arguments: argparse.Namespace) -> int:
    keep_off_the_hardware()
    from callwright.model.checkpoint.files import is_gguf_file, read_json
    from callwright.serve.engine.runner.adapter_room import without_adapter_files
    from callwright.serve.engine.runner.advice import quantization_fits, remedies
    from callwright.serve.engine.runner.deployment import abstract_model, open_checkpoint
    from callwright.serve.engine.runner.fit import mesh_choices, with_best_mesh
    from callwright.serve.planning.plan import make_plan, mesh_plan

    options, path = engine_options(arguments), Path(arguments.model).expanduser()
    if path.suffix.lower() == ".json" or (
        path.is_file() and not path.suffix and not is_gguf_file(path)
    ):
        values, manifest = read_json(path), None
    else:
        checkpoint = open_checkpoint(arguments.model, options)
        values, manifest = checkpoint.read_json("config.json"), checkpoint.manifest
    target = arguments.target
    build = functools.partial(abstract_model, values, manifest, device_count=target.count)
    room = target.chip.memory, target.chip.platform
    options = without_adapter_files(model := build(options), options)
    plan = make_plan(with_best_mesh(model, build, options, *room), options, target)
    lists_fits = options.quantize == "none"
    fits = quantization_fits(build, options, *room) if lists_fits or plan.reason else []
    if plan.reason:
        advice = remedies(fits, build, options, *room)
        plan = dataclasses.replace(plan, reason=f"{plan.reason}. {advice}")
    if target.count > 1:
        meshes = [mesh_plan(one, options, target) for one in mesh_choices(build, options)]
        plan = dataclasses.replace(plan, meshes=meshes)
    if lists_fits:
        plan = dataclasses.replace(plan, quantizations=fits)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if arguments.json else as_text(plan))
    return 0


def as_text(plan: "DeploymentPlan") -> str:
    sizes = (
        f"  {name.replace('_', ' '):20}{size / 2**30:7.2f} GiB"
        for name, size in vars(plan.memory_per_chip).items()
        if size
    )
    kernels = (
        f"  {name:20}{one['implementation']} ({one['reason']})"
        for name, one in plan.kernels.items()
    )
    programs = [
        f"  {name:20}{one.launches:,} launches, {one.graph_launches} CUDA graphs, "
        f"{one.host_round_trips} host round trips, {one.intermediate_bytes / 1e9:.2f} GB written"
        for name, one in plan.programs.items()
    ]
    bound = (
        f"Lower bound: {plan.ms_per_token_lower_bound:.2f} ms a token, the time to read "
        f"{plan.bytes_read_per_token / 1e9:.2f} GB a chip at the published bandwidth. It is not a "
        "measurement, and real steps take longer."
    )
    choices = [
        f"  {one.quantize:20}{one.weights / 2**30:7.2f} GiB, "
        + (f"leaving a context of {one.max_context:,}" if one.max_context else "does not fit")
        + f", with --host-expert-layers {one.host_expert_layers}" * bool(one.host_expert_layers)
        for one in plan.quantizations
    ]
    meshes = [
        f"  {_mesh_flags(one)}\n    caches {one.cache_tokens:,} tokens, for a context of "
        f"{one.max_context:,}, and exchanges {one.bytes_exchanged_per_token / 1e6:.2f} MB a token"
        for one in plan.meshes
    ]
    on_host = (
        f"Host memory: {plan.host_bytes_per_chip / 2**30:.2f} GiB a chip, for --host-expert-layers "
        f"{plan.host_expert_layers}. A token fetches {plan.host_bytes_per_token / 1e6:.0f} MB, "
        f"which adds {1000 * plan.host_bytes_per_token / _PCIE_4:.1f} ms or more on PCIe 4.0 x16."
    )
    target, cause = plan.target, plan.not_compiled
    lines = [
        f"Fits on {target}." if plan.fits else f"Does not fit on {target}: {plan.reason}.",
        *([f"This is from arithmetic, with nothing compiled: {cause}."] if cause else []),
        f"Weights: {plan.quantize.replace('none', 'unquantized')}, with {_mesh_flags(plan)}",
        "Memory per chip:",
        *sizes,
        f"Cache: {plan.cache_tokens:,} tokens, for a context of {plan.max_context:,} and "
        f"{plan.max_batch} requests at once, in steps of {plan.step_tokens:,} tokens",
        *([textwrap.fill(on_host, 100)] if plan.host_expert_layers else []),
        "Kernels:",
        *kernels,
        *(["Programs, as compiled:", *programs] if programs else []),
        *(["With each mesh:", *meshes] if meshes else []),
        *(["With each --quantize:", *choices] if choices else []),
        textwrap.fill(bound, 100),
    ]
    return "\n".join(lines)


def _mesh_flags(plan: "DeploymentPlan | MeshPlan") -> str:
    from callwright.model.sharding.mesh import flags_of
    from callwright.model.sharding.partition import Partition

    sizes = plan.expert_parallel, plan.tensor_parallel
    return flags_of(Partition(*sizes, plan.data_parallel_attention))
