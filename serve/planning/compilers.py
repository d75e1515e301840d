"""A target's real compiler, on a machine that lacks its chips."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from callwright.kernels_pallas.common.gpu import capability_of
from callwright.serve.planning.targets import Target
from callwright.serve.startup_errors import StartupError

_GPU = """
platform_name: "CUDA"
device_description_str: "NVIDIA {name}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  clock_rate_ghz: 1.98
  core_count: {gpu.multiprocessors}
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: {gpu.threads_per_multiprocessor}
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core}
  l2_cache_size: {l2}
  device_memory_size: {memory}
  memory_bandwidth: {bandwidth}
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""
_SLICE_SHAPES = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}


def missing_compiler(target: Target) -> str | None:
    """Why steps cannot be compiled for the target here, if they cannot."""
    if target.chip.platform == "tpu" and target.chip.name not in ("v5e", "v6e"):
        return f"Callwright cannot yet describe a {target.chip.name} to the compiler"
    if importlib.util.find_spec("libtpu" if target.chip.platform == "tpu" else "jax_cuda13_plugin"):
        return None
    return f"its compiler needs the [{target.extra}] extra, on Linux and Python 3.12 or later"


def devices_of(target: Target) -> list[Any]:
    """Compile-only devices: programs can be compiled for them, but not run."""
    chip = target.chip
    if cause := missing_compiler(target):
        raise StartupError(f"nothing can be compiled for {target}: {cause}")
    if (gpu := chip.gpu) is None:
        topology = topologies.get_topology_desc(f"{chip.name}:{_SLICE_SHAPES[target.count]}", "tpu")
    else:
        description = _GPU.format(
            name=chip.name.upper(),
            gpu=gpu,
            major=gpu.capability[0],
            minor=gpu.capability[1],
            extension="feature_extension: ACCELERATED_FEATURES" * (gpu.capability >= (9, 0)),
            shared=gpu.shared_kib << 10,
            shared_per_core=gpu.shared_kib + 1 << 10,
            l2=gpu.l2_mib << 20,
            memory=chip.memory * 5 // 4,  # the compiler plans for 80% of what it is told
            bandwidth=chip.bandwidth,
        )
        topology = topologies.get_topology_desc(
            chip.name, "cuda", target_config=description, topology=f"1x1x{target.count}"
        )
    return list(topology.devices[: target.count])


def stand_in_for(target: Target) -> Any:
    """What `select_kernels` asks of a device, for a target that has no compiler here."""
    device = SimpleNamespace(platform=target.chip.platform, device_kind=target.chip.name)
    if gpu := target.chip.gpu:
        device.compute_capability = ".".join(map(str, gpu.capability))
        device.core_count = gpu.multiprocessors
        device.shared_memory_per_block_optin = gpu.shared_kib << 10
    return device


def compile_jitted(jitted: Any, mesh: Mesh, *operands: Any, **compiler_options: Any) -> Any:
    # Pallas learns the kind of chip from the mesh.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), _mosaic_aimed_at(mesh.devices.flat[0]):
        return jitted.lower(*operands).compile(compiler_options or None)


@contextlib.contextmanager
def _mosaic_aimed_at(device: Any) -> Iterator[None]:
    """With no real GPU, Mosaic takes every target for a Hopper, and has no setting for that.

    It also keeps the first target that it compiled for, so a process can plan for only one.
    """
    if not (capability := capability_of(device)):
        yield
        return
    from jax.experimental.mosaic.gpu import core, utils

    with (
        mock.patch.object(utils, "_infer_arch", return_value=capability),
        core.artificial_shared_memory_limit(device.shared_memory_per_block_optin),
    ):
        yield


def compile_for_one(
    device: Any, function: Callable[..., Any], *operands: Any, **options: Any
) -> Any:
    mesh = Mesh([device], ("chip",))
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype), operands)
    return compile_jitted(jax.jit(function, in_shardings=whole, **options), mesh, *shapes)
