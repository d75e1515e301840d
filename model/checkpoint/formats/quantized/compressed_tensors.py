"""compressed-tensors, as llm-compressor writes it: W4A16, W8A16, W8A8, FP8 and NVFP4."""

from collections.abc import Sequence
from dataclasses import replace

from callwright.kernels_pallas.common.encodings import Encoding
from callwright.model.checkpoint.formats.quantized import method
from callwright.model.checkpoint.formats.quantized.method import (
    NVFP4,
    Method,
    Packing,
    Scheme,
    refuse,
)
from callwright.model.families.settings import Settings

_ENCODINGS: dict[tuple[str, int], tuple[Encoding, list[str]]] = {
    ("int", 4): ("int4", ["pack-quantized"]),
    ("int", 8): ("int8", ["int-quantized", "pack-quantized"]),
    ("float", 8): ("fp8", ["float-quantized"]),
}
_PACKED = Packing(values="weight_packed", packed_along="in")
_LAYOUTS = [
    replace(_PACKED, global_scale="weight_global_scale", divides_by_global_scale=True),
    _PACKED,
    Packing(),
]


def read_compressed_tensors(settings: Settings) -> Method:
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        refuse(f"compressed-tensors in the {sparse} format")
    if settings.section("transform_config").keys():
        refuse("compressed-tensors with a transform_config")
    groups, ignored = settings.section("config_groups"), settings.texts("ignore")
    schemes = [
        (group.texts("targets"), _scheme(group, settings.text("format", "")))
        for group in map(groups.section, groups.keys())
        if "weights" in group
    ]

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        if _is_listed(ignored, names):
            return None
        # A group that lists the module by name takes priority over one that lists its class.
        found = (
            one for by in (names, ["Linear"]) for listed, one in schemes if _is_listed(listed, by)
        )
        return next(found, None)

    orders = (groups.section(key).section("weights").value("actorder") for key in groups.keys())  # noqa: SIM118
    is_act_order = any(order in (True, "group", "dynamic") for order in orders)
    return Method(_LAYOUTS, [scheme for _, scheme in schemes], scheme_of, is_act_order)


def _scheme(group: Settings, usual_format: str) -> Scheme:
    weights, stored_as = group.section("weights"), group.text("format", usual_format)
    kind, bits = weights.text("type", "int"), weights.count("num_bits", 8)
    strategy = weights.text("strategy", "group" if "group_size" in weights else "tensor")
    if (kind, bits) == ("float", 4):
        return NVFP4 if strategy == "tensor_group" else refuse("MXFP4 (compressed-tensors)")
    encoding, expected = _ENCODINGS.get((kind, bits), (None, []))
    if encoding is None or stored_as not in (*expected, "naive-quantized", "mixed-precision", ""):
        refuse(f"compressed-tensors {kind}{bits} in the {stored_as} format")
    blocks = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, weights.group_size()),
        "block": weights.sides("block_structure"),
    }
    if (block := blocks.get(strategy)) is None:
        refuse(f"compressed-tensors with the {strategy} strategy")
    return Scheme(encoding, block, not weights.flag("symmetric", True), "bfloat16")


def _is_listed(entries: Sequence[str], names: Sequence[str]) -> bool:
    return any(
        method.matches(entry[3:], names) if entry.startswith("re:") else entry in names
        for entry in entries
    )
