"""NVIDIA's ModelOpt: NVFP4 and FP8, for the whole model or module by module."""

import fnmatch
import re
from collections.abc import Sequence

from callwright.model.checkpoint.formats.quantized.method import (
    NVFP4,
    Method,
    Packing,
    Scheme,
    refuse,
)
from callwright.model.families.settings import Settings

_SCHEMES = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": Scheme("fp8", (None, None)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", (1, None)),
}
_LAYOUTS = [Packing(global_scale="weight_scale_2", packed_along="in"), Packing()]
_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")


def read_modelopt(settings: Settings) -> Method:
    layers = settings.section("quantized_layers")
    by_module = {name: _scheme(layers.section(name)) for name in layers.keys()}  # noqa: SIM118
    usual = None if by_module else _scheme(settings)
    ignored = settings.texts("ignore") + settings.texts("exclude_modules")

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        if any(fnmatch.filter(names, pattern) for pattern in ignored):
            return None
        spellings = (*names, *(_ONE_EXPERT.sub("", name) for name in names))
        return next(filter(None, map(by_module.get, spellings)), usual)

    return Method(_LAYOUTS, list({*by_module.values(), *filter(None, [usual])}), scheme_of)


def _scheme(settings: Settings) -> Scheme:
    algorithm = settings.text("quant_algo", "no algorithm")
    return _SCHEMES.get(algorithm) or refuse(f"ModelOpt with {algorithm}")
