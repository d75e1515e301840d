"""How to load and run a model. Importable without JAX, so that `--help` is quick."""

from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from callwright.serve.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field is the `callwright serve` flag of the same name. None suits the device."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantize: Literal["none", "int8", "int4", "fp8"] = "none"
    kernels: Literal["auto", "xla", "pallas", "interpret", "interpret-gpu"] = "auto"
    max_context: int | None = None
    max_batch: int | None = None
    step_tokens: int | None = None
    cache_tokens: int | None = None
    snapshot_mib: int | None = None
    image_tokens: int = 4096
    text_only: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = "--" + name.replace("_", "-")
            if (choices := option_choices(name)) and value not in choices:
                raise StartupError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
            if type(value) is int and value < 1:
                raise StartupError(f"{flag} must be at least 1, not {value}")


def option_choices(name: str) -> tuple[str, ...]:
    annotation: Any = EngineOptions.__annotations__[name]
    return get_args(annotation) if get_origin(annotation) is Literal else ()
