"""AWQ at 4 bits, in AutoAWQ's GEMM layout."""

from collections.abc import Sequence

from callwright.model.checkpoint.formats.quantized.method import Method, Packing, Scheme, refuse
from callwright.model.families.settings import Settings

_LAYOUT = Packing(
    values="qweight",
    scales="scales",
    zero_points="qzeros",
    is_transposed=True,
    packed_along="out",
    order=(0, 2, 4, 6, 1, 3, 5, 7),
)


def read_awq(settings: Settings) -> Method:
    version = settings.text("version", settings.text("format", "gemm")).lower()
    if version != "gemm":
        refuse(f"AWQ in the {version} layout")
    if (bits := settings.count("bits", 4)) != 4:
        refuse(f"AWQ int{bits}")
    scheme = Scheme("int4", (1, settings.group_size()), has_zero_points=True)
    kept = ["lm_head", *settings.texts("modules_to_not_convert")]

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        # The entry "mlp.gate" means the router, so it must not match "mlp.gate_proj".
        is_kept = any(part in name.replace("gate_proj", "") for part in kept for name in names)
        return None if is_kept else scheme

    return Method([_LAYOUT], [scheme], scheme_of)
