"""Targets for the real TPU and H100 compilers, which run without the hardware.

Run through `make test-compile`: libtpu needs an environment of its own.
"""

import os

# Set before JAX is imported. Otherwise libtpu asks the cloud's metadata address where it is.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v6e-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    JAX_PLATFORMS="cpu",
)

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from callwright.kernels_pallas.kernels import kernels_for

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 80000000000
  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


@dataclass
class Target:
    platform: str
    mesh: Mesh

    @property
    def kernels(self):
        return kernels_for(f"pallas-{self.platform}", self.platform)

    def compile(self, function, *operands, **options):
        sharding = NamedSharding(self.mesh, PartitionSpec())
        placed = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=sharding), operands
        )
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(function, **options).lower(*placed).compile()

    def kernel_count(self, compiled):
        call = "tpu_custom_call" if self.platform == "tpu" else "mosaic_gpu"
        return compiled.as_text().count(f'custom_call_target="{call}')


@pytest.fixture(scope="session", params=["v5e", "v6e", "h100"])
def target(request):
    if request.param == "h100":
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=H100, topology="1x1x1"
        )
    else:
        topology = topologies.get_topology_desc(f"{request.param}:2x2", "tpu")
    mesh = Mesh(np.array(topology.devices[:1]), ("chip",))
    return Target("gpu" if request.param == "h100" else "tpu", mesh)
