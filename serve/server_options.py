"""How a server meets its clients. Importable without JAX, so that `--help` is quick."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from callwright.serve.errors import StartupError

STEP_TIMEOUT = 120
CPU_STEP_TIMEOUT = 1800


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Each field is the `callwright serve` flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_origin: Sequence[str] = ()
    max_queue: int = 256
    step_timeout: float | None = None
    drain_timeout: float = 20
    log_prompts: bool = False

    def __post_init__(self) -> None:
        for name in ("max_queue", "step_timeout", "drain_timeout"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise StartupError(f"--{name.replace('_', '-')} must be 0 or more, not {value}")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise StartupError("--api-key must be printable ASCII, with no spaces, and not empty")
        for origin in self.allow_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]*", origin):
                raise StartupError(
                    f"--allow-origin must be * or like https://example.com:8443, not {origin!r}"
                )

    def stall_seconds(self, platform: str, kernels: str) -> float | None:
        if self.step_timeout is not None:
            return self.step_timeout or None
        if kernels.startswith("interpret"):
            return None  # one prefill can take hours
        return CPU_STEP_TIMEOUT if platform == "cpu" else STEP_TIMEOUT
