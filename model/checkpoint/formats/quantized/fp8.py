"""FP8 in blocks, as Qwen publishes it, or with one scale a tensor."""

import re
from collections.abc import Sequence

from callwright.model.checkpoint.formats.quantized.method import (
    Layout,
    Method,
    Scheme,
    as_pattern,
    matches,
    refuse,
)
from callwright.model.families.settings import Settings


def read_fp8(settings: Settings) -> Method:
    for key, usual in (("fmt", "e4m3"), ("scale_fmt", "float"), ("expert_dtype", "fp8")):
        if (found := settings.text(key, usual)) != usual:
            refuse(f"FP8 with {key} {found}")
    scheme = Scheme("fp8", settings.sides("weight_block_size") or (None, None))
    kept = settings.texts("modules_to_not_convert") or [
        "lm_head",
        *settings.texts("ignored_layers"),
    ]
    # An entry is the start of a name, up to a dot, or the end of one.
    pattern = "|".join(
        rf"(?:{as_pattern(one)})(?:(?<=\.)|\.|$)|.*{re.escape(one)}$" for one in kept
    )

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return None if matches(pattern, names) else scheme

    return Method([Layout(scales="weight_scale_inv"), Layout()], [scheme], scheme_of)
