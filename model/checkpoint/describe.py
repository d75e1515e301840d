"""Works out a model's shapes and weight formats without reading any weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats import gguf, quantized
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.unpacked import common_format
from callwright.model.checkpoint.weight_mapping import weight_mappings
from callwright.model.config import ModelConfig, Precision
from callwright.model.errors import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.layers.linear import Linear, linears_of, with_formats
from callwright.model.layers.mtp import without_drafter
from callwright.model.sharding.partition import ONE_DEVICE, Partition
from callwright.model.transformer import Transformer

_Formats = dict[tuple[Linear, int], WeightFormat]


def describe_model(
    config: ModelConfig,
    precision: Precision,
    partition: Partition = ONE_DEVICE,
    *,
    values: dict[str, Any],
    manifest: Manifest | None = None,
) -> Transformer:
    """`values` is config.json. A checkpoint that is quantized or converted keeps its formats."""
    model = Transformer(config, precision, partition)
    if manifest:
        model = with_formats(model, _converted_formats(model, manifest))
    elif format_of := (gguf if gguf.is_gguf(values) else quantized).format_finder(values):
        model = with_formats(model, _expected_formats(model, format_of))
    else:
        return model
    asked, own = precision.mlp_format.encoding, quantization_of(model)
    if asked not in ("float", own):
        raise CheckpointError(
            f"this checkpoint is {'converted' if manifest else 'quantized'} already ({own}), and "
            f"is loaded as it is. Leave out --quantize {asked}, or start from the unquantized model"
        )
    return model


def quantization_of(model: Transformer) -> str:
    """The encoding of the largest quantized weight, by the name that `--quantize` uses."""
    linears = without_drafter(linears_of(model)).values()
    stacks = [stack for linear in linears for stack in linear.stacks]
    packed = [stack for stack in stacks if stack.format.encoding != "float"]
    largest = max(packed, key=lambda stack: stack.values.get_value().size, default=None)
    return largest.format.encoding if largest else "none"


def _converted_formats(model: Transformer, manifest: Manifest) -> _Formats:
    formats: _Formats = {}
    for path, linear in without_drafter(linears_of(model)).items():
        stored = manifest.formats.get(key := format_1_key(path), [])
        if len(stored) != linear.layer_count:
            raise CheckpointError(f"{MANIFEST} and config.json disagree about {key}")
        formats |= {(linear, layer): one for layer, one in enumerate(stored)}
    return formats


def _expected_formats(
    model: Transformer, format_of: Callable[[Sequence[str]], WeightFormat]
) -> _Formats:
    family = FAMILIES[model.config.family]
    renames = [*family.renames.items()]
    for fused, modules in family.interleaved(model.config).items():
        renames += [(fused, module) for module in modules]
    found: dict[tuple[Linear, int], list[WeightFormat]] = defaultdict(list)
    for name, target in weight_mappings(model, fused_experts=True):
        if isinstance(linear := target.owner, Linear):
            # The config's module lists name experts one by one, and may use the family's names.
            whole = name.removesuffix(".weight").replace(".experts.", ".experts.0.")
            for module in (whole.replace("gate_up", half) for half in ("gate", "up")):
                spellings = [module, *(module.replace(common, own, 1) for own, common in renames)]
                found[linear, target.index[0]].append(format_of(spellings))
    return {place: common_format(formats) for place, formats in found.items()}
