"""GPTQ at 4 or 8 bits, as GPTQModel and AutoGPTQ write it."""

from collections.abc import Sequence
from typing import Literal

from callwright.model.checkpoint.formats.quantized import method
from callwright.model.checkpoint.formats.quantized.method import Method, Packing, Scheme, refuse
from callwright.model.families.settings import Settings


def read_gptq(settings: Settings) -> Method:
    kind = settings.text("checkpoint_format", settings.text("format", "gptq"))
    if kind not in ("gptq", "gptq_v2") or settings.flag("is_marlin_format"):
        refuse(f"GPTQ repacked for {kind.replace('gptq', 'marlin')}")
    dynamic = settings.section("dynamic")
    rules = {
        key: None if key.startswith("-:") else _scheme(settings.overlaid(dynamic.section(key)))
        for key in dynamic.keys()  # noqa: SIM118
    }
    usual, has_head = _scheme(settings), settings.flag("lm_head")
    schemes = [usual, *filter(None, rules.values())]

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        if "lm_head" in names and not has_head:
            return None
        for key, scheme in rules.items():
            if method.matches(key.removeprefix("-:").removeprefix("+:"), names):
                return scheme
        return usual

    # GPTQModel subtracts from the packed word, so a zero point of 0 borrows from its neighbour.
    borrows = "gptqmodel" in str(settings.section("meta").value("quantizer"))
    decrement: Literal["per_field", "per_word"] = "per_word" if borrows else "per_field"
    layout = Packing(
        values="qweight",
        scales="scales",
        zero_points="qzeros",
        groups="g_idx",
        is_transposed=True,
        packed_along="in",
        zero_point_decrement=None if kind == "gptq_v2" else decrement,
        is_symmetric=not any(scheme.has_zero_points for scheme in schemes),
    )
    is_act_order = settings.flag("desc_act") and not settings.flag("static_groups")
    return Method([layout], schemes, scheme_of, is_act_order and settings.group_size() is not None)


def _scheme(settings: Settings) -> Scheme:
    if (bits := settings.count("bits", 4)) not in (4, 8):
        refuse(f"GPTQ int{bits}")
    block = 1, settings.group_size()
    return Scheme("int4" if bits == 4 else "int8", block, not settings.flag("sym", True))
