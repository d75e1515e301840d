"""The names of the loaded LoRA adapters, and the slots that hold them."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from callwright.model.checkpoint.peft import PeftAdapter
from callwright.model.errors import CheckpointError
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.runner.worker import Worker
from callwright.serve.errors import RequestError


class LoadedAdapter(NamedTuple):
    slot: int
    serial: int
    """Different for every load, so that none finds another's entries in the prefix cache."""


class AdapterRegistry:
    def __init__(self, worker: Worker, runner: ModelRunner) -> None:
        self.loaded: dict[str, LoadedAdapter] = {}  # replaced whole, as other threads read it
        self.dropped: frozenset[str] = frozenset()
        self._worker, self._runner, self._serials = worker, runner, itertools.count()

    def find(self, name: str) -> LoadedAdapter:
        if (found := self.loaded.get(name)) is None:
            message = f"the adapter {name!r} is not loaded; those that are: {list(self.loaded)}"
            raise RequestError(message, param="model", code="model_not_found")
        return found

    def load(self, name: str, folder: str | Path, slots_in_use: Collection[int]) -> None:
        """`slots_in_use` are those of open requests, whose adapters may have been dropped."""
        if (adapters := self._worker.adapters) is None:
            raise CheckpointError("this engine has no room for adapters; see --max-loras")
        if not name or name in self.loaded:
            raise CheckpointError(f"an adapter needs a name that is not in use, and not {name!r}")
        taken = {*slots_in_use, *(one.slot for one in self.loaded.values())}
        if not (free := set(range(adapters.sizes.slots)) - taken):
            count = adapters.sizes.slots
            raise CheckpointError(f"all {count} places for adapters are in use; see --max-loras")
        PeftAdapter(folder, self._worker.model).check(adapters)
        self._runner.call("load_adapter", slot := min(free), str(folder))
        self.loaded = self.loaded | {name: LoadedAdapter(slot, next(self._serials))}

    def unload(self, name: str) -> None:
        self.find(name)
        self.dropped |= {name}
        self.loaded = {other: one for other, one in self.loaded.items() if other != name}
