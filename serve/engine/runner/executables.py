"""Saves compiled steps on disk, so that a restart neither traces nor compiles them.

JAX's own cache is keyed by the traced program, so it cannot spare the tracing. This one is keyed by
all that a trace depends on, the source code included.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jaxlib import xla_client

_TRACED_PACKAGES = (
    "callwright.kernels_pallas",
    "callwright.model",
    "callwright.serve.engine.runner",
)
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")

logger = logging.getLogger(__name__)


class ExecutableCache:
    def __init__(self, folder: Path, devices: Sequence[Any], *settings: object) -> None:
        """The `repr` of `settings` must hold everything else that shapes the programs."""
        self._folder, self._devices = folder, devices
        environment = (
            [metadata.version(name) for name in ("jax", "jaxlib", "flax")],
            [os.environ.get(name) for name in _COMPILER_VARIABLES],
            jax.config.values,
            devices[0].client.platform_version,
            xla_client.get_topology_for_devices(list(devices)).fingerprint(),
        )
        digest = hashlib.sha256(repr((environment, devices, settings)).encode())
        for package in _TRACED_PACKAGES:
            for path in sorted(Path(str(resources.files(package))).rglob("*.py")):
                digest.update(path.read_bytes())
        self._key = digest.hexdigest()

    def get(self, name: str, lower: Callable[[], jax.stages.Lowered]) -> Any:
        """Load the program of this name, or else compile and save it."""
        path, client = self._folder / f"{name}-{self._key}", self._devices[0].client
        with contextlib.suppress(Exception):  # it is absent or damaged
            code, inputs, outputs = pickle.loads(path.read_bytes())
            load = serialize_executable.deserialize_and_load
            return load(code, inputs, outputs, client, self._devices)
        with _without_jax_cache():
            compiled = lower().compile()
        try:
            data = pickle.dumps(serialize_executable.serialize(compiled))
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(data)
            Path(file.name).replace(path)  # another server may be reading it
        except Exception as error:  # a full disk, or a program that cannot be serialized
            logger.warning("The step %s could not be saved for a restart: %s", name, error)
        return compiled


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    """A CPU program that came from JAX's cache loses its machine code if it is saved again."""

    def turn(is_on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_on)
        compilation_cache.reset_cache()

    was_on = jax.config.jax_enable_compilation_cache
    turn(False)
    try:
        yield
    finally:
        turn(was_on)
