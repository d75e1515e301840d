"""Sets JAX's GPU memory limits and compilation cache, unless JAX's own variables do."""

import os
from pathlib import Path

import jax

from callwright.model.checkpoint.storage import cache_folder
from callwright.serve.planning.targets import GPU_MEMORY_SHARE


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def take_gpu_memory() -> None:
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_memory() >> 30))
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def keep_compiled_steps() -> Path | None:
    """Turn on JAX's compilation cache. Returns a folder for ours, unless that is in a bucket."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    return Path(folder, "steps") if folder and "://" not in folder else None
