"""What every operation's kernel has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Implementation = Literal["xla", "pallas-tpu", "pallas-gpu", "interpret", "interpret-gpu"]


@dataclass(frozen=True)
class Kernel:
    implementation: Implementation
    reason: str
    run: Callable[..., Any]
