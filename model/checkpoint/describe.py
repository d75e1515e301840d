"""Works out a model's shapes and weight formats without reading any weights."""

from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.quantized import method_of
from callwright.model.checkpoint.formats.quantized.method import Method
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
    elif method := method_of(values):
        model = with_formats(model, _expected_formats(model, method))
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
    quantized = [stack for stack in stacks if stack.format.encoding != "float"]
    largest = max(quantized, key=lambda stack: stack.values.get_value().size, default=None)
    return largest.format.encoding if largest else "none"


def _converted_formats(model: Transformer, manifest: Manifest) -> _Formats:
    formats: _Formats = {}
    for path, linear in without_drafter(linears_of(model)).items():
        stored = manifest.formats.get(key := format_1_key(path), [])
        if len(stored) != linear.layer_count:
            raise CheckpointError(f"{MANIFEST} and config.json disagree about {key}")
        formats |= {(linear, layer): one for layer, one in enumerate(stored)}
    return formats


def _expected_formats(model: Transformer, method: Method) -> _Formats:
    formats: _Formats = {}
    renames = FAMILIES[model.config.family].renames.items()
    for name, target in weight_mappings(model, fused_experts=True):
        if isinstance(linear := target.owner, Linear):
            # The config's module lists name experts one by one, and may use the family's names.
            module = name.removesuffix(".weight").replace(".experts.", ".experts.0.")
            module = module.replace("gate_up_proj", "gate_proj")
            spellings = [module, *(module.replace(common, own, 1) for own, common in renames)]
            scheme = None if linear is model.embedding else method.scheme_of(spellings)
            formats[linear, target.index[0]] = scheme.stored_format() if scheme else WeightFormat()
    return formats
