"""Runs the stages of a run on hardware, and saves each result as soon as it has it."""

import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Report:
    """A stage that fails is recorded, and the next one runs. None starts after the deadline."""

    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.stages: dict[str, dict[str, Any]] = {}
        self._folder, self._deadline = folder, time.monotonic() + seconds

    @property
    def failures(self) -> list[str]:
        return [name for name, stage in self.stages.items() if "error" in stage]

    def run(self, name: str, stage: Callable[[], dict[str, Any]]) -> None:
        start = time.monotonic()
        try:
            if start > self._deadline:
                raise TimeoutError("there was no time left to start it")
            outcome: dict[str, Any] = {"figures": stage()}
        except Exception:  # each compiler and driver has error types of its own
            outcome = {"error": traceback.format_exc(limit=-3)}
        self.stages[name] = outcome | {"seconds": round(time.monotonic() - start, 1)}
        print(self._section(name), flush=True)
        (self._folder / "figures.json").write_text(json.dumps(self.stages, indent=2))
        (self._folder / "report.md").write_text("\n".join(map(self._section, self.stages)))

    def _section(self, name: str) -> str:
        stage = self.stages[name]
        heading = f"## {name} ({stage['seconds']} s)\n\n"
        if "error" in stage:
            return f"{heading}FAILED\n\n```\n{stage['error']}```\n"
        rows = (f"| {measure} | {value} |\n" for measure, value in stage["figures"].items())
        return f"{heading}| Measure | Result |\n|---|---|\n{''.join(rows)}"
