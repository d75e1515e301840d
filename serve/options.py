"""The options of the engine and the server. This imports no JAX, so that `--help` is quick."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from callwright.serve.startup_errors import StartupError

STEP_TIMEOUT, CPU_STEP_TIMEOUT = 120, 1800
CONNECTIONS_BEYOND_QUEUE = 1024
_MAY_BE_ZERO = "host_expert_layers", "host_cache_mib"


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field is the `callwright serve` flag of the same name. None is chosen per device."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantize: Literal["none", "int8", "int4", "fp8"] = "none"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    quantize_activations: Literal["auto", "on", "off"] = "auto"
    kernels: Literal["auto", "xla", "pallas", "pallas-mma", "interpret", "interpret-gpu"] = "auto"
    speculate: Literal["off", "lookup", "mtp"] = "lookup"
    tensor_parallel: int | None = None
    expert_parallel: int | None = None
    max_context: int | None = None
    max_batch: int | None = None
    step_tokens: int | None = None
    cache_tokens: int | None = None
    snapshot_mib: int | None = None
    image_tokens: int = 4096
    text_only: bool = False
    random_weights: bool = False
    revision: str | None = None
    mmproj: str | None = None
    video_tokens: int = 8192
    host_expert_layers: int | None = None
    introspect: bool = False
    lora: Sequence[str] = ()  # each is NAME=PATH
    max_loras: int | None = None
    lora_rank: int | None = None
    lora_expert_rank: int | None = None
    data_parallel_attention: Literal["auto", "on", "off"] = "auto"
    host_cache_mib: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = flag_name(name)
            if (choices := option_choices(name)) and value not in choices:
                raise StartupError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
            if type(value) is int and value < (least := int(name not in _MAY_BE_ZERO)):
                raise StartupError(f"{flag} must be at least {least}, not {value}")
        object.__setattr__(self, "lora", (self.lora,) if type(self.lora) is str else (*self.lora,))
        if len(self.adapters) < len(self.lora) or not all(map(all, self.adapters.items())):
            raise StartupError(
                f"each --lora must be NAME=PATH, with a name of its own: {self.lora}"
            )

    @property
    def adapters(self) -> dict[str, str]:
        """The paths of `lora`, by name."""
        return dict(one.partition("=")[::2] for one in self.lora)


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """How this process finds the other hosts. With no coordinator it runs alone."""

    coordinator: str | None = None  # the first host's HOST:PORT, or `auto` to let JAX detect it
    num_processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        count, index = self.num_processes, self.process_id
        if self.coordinator is None and ((count or 1) > 1 or index):
            raise StartupError("--num-processes and --process-id need --coordinator")
        found = re.fullmatch(r"auto|.+:(\d+)", self.coordinator or "auto")
        if not found or not 0 < int(found[1] or 1) < 65535:
            raise StartupError(f"--coordinator must be HOST:PORT or auto, not {self.coordinator!r}")
        if count is not None and not 0 <= (index or 0) < count:
            raise StartupError("--process-id runs from 0 to one less than --num-processes")

    @property
    def needs_detection(self) -> bool:
        return self.coordinator == "auto" or None in (self.num_processes, self.process_id)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Each field is the `callwright serve` flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_origin: Sequence[str] = ()
    max_queue: int = 256
    max_connections: int | None = None
    step_timeout: float | None = None
    drain_timeout: float = 20
    log_prompts: bool = False
    allow_updates: bool = False
    api_key_file: Path | None = None
    public_metrics: bool = False
    served_model_name: str | None = None
    default_sampling: Mapping[str, Any] | None = None
    stream_arguments: bool = False
    response_store: str | None = field(default=None, repr=False)  # it may hold a password
    response_store_mib: int = 256
    response_store_days: float = 30
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_queue", "step_timeout", "drain_timeout"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise StartupError(f"{flag_name(name)} must be 0 or more, not {value}")
        for name in ("max_connections", "response_store_mib"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise StartupError(f"{flag_name(name)} must be at least 1, not {count}")
        if not 0 < self.response_store_days <= 10_000:
            raise StartupError("--response-store-days must be over 0, and at most 10000")
        if self.served_model_name is not None and not self.served_model_name.strip():
            raise StartupError("--served-model-name is empty")
        if self.otlp_endpoint and not re.match(r"https?://[^/]", self.otlp_endpoint):
            raise StartupError("--otlp-endpoint must be a URL like http://collector:4318")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise StartupError("--api-key must be printable ASCII, with no spaces, and not empty")
        if self.allow_updates and self.api_key is None:
            raise StartupError("--allow-updates needs --api-key, as its routes read local files")
        for origin in self.allow_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]*", origin):
                example = "https://example.com:8443"
                raise StartupError(f"--allow-origin must be * or like {example}, not {origin!r}")

    @property
    def has_keys(self) -> bool:
        return self.api_key is not None or self.api_key_file is not None

    @property
    def connection_limit(self) -> int:
        return self.max_connections or self.max_queue + CONNECTIONS_BEYOND_QUEUE

    def stall_seconds(self, platform: str, kernels: str) -> float | None:
        if self.step_timeout is not None:
            return self.step_timeout or None
        if kernels.startswith("interpret"):
            return None  # in the Pallas interpreter, one prefill can take hours
        return CPU_STEP_TIMEOUT if platform == "cpu" else STEP_TIMEOUT


@dataclass(frozen=True)
class Launch:
    """What the command line asked for."""

    model: str
    engine: EngineOptions
    server: ServerOptions
    processors: Sequence[str]
    prompts: Mapping[str, Any]
    """The keyword arguments of `PromptBuilder`."""


def is_variable(text: str) -> bool:
    """Whether a file has what only a shell would expand. As a key, anyone could guess it."""
    return re.search(r"\$[{(]|^\$[A-Za-z_]", text) is not None


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def option_choices(name: str) -> tuple[str, ...]:
    annotation: Any = EngineOptions.__annotations__[name]
    return get_args(annotation) if get_origin(annotation) is Literal else ()
