"""Safetensors checkpoints in GPTQ, AWQ, FP8, ModelOpt or compressed-tensors, without loss."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.base import SourceTensor
from callwright.model.checkpoint.formats.quantized.awq import read_awq
from callwright.model.checkpoint.formats.quantized.compressed_tensors import read_compressed_tensors
from callwright.model.checkpoint.formats.quantized.fp8 import read_fp8
from callwright.model.checkpoint.formats.quantized.gptq import read_gptq
from callwright.model.checkpoint.formats.quantized.method import Method, refuse
from callwright.model.checkpoint.formats.quantized.modelopt import read_modelopt
from callwright.model.checkpoint.formats.quantized.tensors import gather_quantized
from callwright.model.families.settings import Settings

if TYPE_CHECKING:
    from callwright.model.checkpoint.files import Checkpoint

_READERS = {
    "fp8": read_fp8,
    "gptq": read_gptq,
    "awq": read_awq,
    "modelopt": read_modelopt,
    "compressed-tensors": read_compressed_tensors,
}


def recognizes(checkpoint: "Checkpoint") -> bool:
    return method_of(checkpoint.read_json("config.json")) is not None


def named_tensors(
    checkpoint: "Checkpoint", is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, SourceTensor]]:
    tensors = {name: one for name, one in checkpoint.tensors.items() if is_wanted(name)}
    if method := method_of(checkpoint.read_json("config.json")):
        yield from gather_quantized(tensors, method)


def format_finder(values: dict[str, Any]) -> Callable[[Sequence[str]], WeightFormat] | None:
    """A function from the spellings of a module to its format. None if all load as floats."""
    if (method := method_of(values)) is None or method.is_act_order:
        return None

    def format_of(names: Sequence[str]) -> WeightFormat:
        scheme = None if "model.embed_tokens" in names else method.scheme_of(names)
        return scheme.stored_format() if scheme else WeightFormat()

    return format_of


def method_of(values: dict[str, Any]) -> Method | None:
    """Read the `quantization_config` of a config.json. Return None if there is none."""
    whole = Settings(values).section("text_config").overlaid(Settings(values))
    if "quantization" in whole and "bits" in whole.section("quantization"):
        refuse("MLX")
    settings = whole.section("quantization_config")
    if not settings.keys():
        return None
    unnamed = "modelopt" if "quant_algo" in settings else "a method that config.json does not name"
    name = settings.text("quant_method", unnamed)
    if name.lower() not in _READERS:
        refuse(name)
    return _READERS[name.lower()](settings)
