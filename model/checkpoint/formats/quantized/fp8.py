"""FP8 in blocks, as Qwen publishes it, or with one scale for each tensor."""

import re
from collections.abc import Sequence

from callwright.model.checkpoint.formats.quantized import method
from callwright.model.checkpoint.formats.quantized.method import Method, Packing, Scheme, refuse
from callwright.model.families.settings import Settings


def read_fp8(settings: Settings) -> Method:
    for key, usual in (("fmt", "e4m3"), ("scale_fmt", "float"), ("expert_dtype", "fp8")):
        if (found := settings.text(key, usual)) != usual:
            refuse(f"FP8 with {key} {found}")
    scheme = Scheme("fp8", settings.sides("weight_block_size") or (None, None))
    kept = settings.texts("modules_to_not_convert")
    kept = kept or ["lm_head", *settings.texts("ignored_layers")]
    # An entry matches the start of a module's name, up to a dot, or the end of the name.
    pattern = "|".join(
        rf"(?:{method.as_pattern(one)})(?:(?<=\.)|\.|$)|.*{re.escape(one)}$" for one in kept
    )

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return None if method.matches(pattern, names) else scheme

    return Method([Packing(scales="weight_scale_inv"), Packing()], [scheme], scheme_of)
