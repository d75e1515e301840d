"""A model's shapes and formats, from a checkpoint's small files alone."""

from collections.abc import Iterator
from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.quantized import method_of
from callwright.model.checkpoint.formats.quantized.method import Method
from callwright.model.checkpoint.quantize import Precision
from callwright.model.checkpoint.weight_mapping import weight_mappings
from callwright.model.config import ModelConfig
from callwright.model.errors import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.layers.linear import Linear, linears_of
from callwright.model.layers.mtp import without_drafter
from callwright.model.sharding.parameters import replace_nodes
from callwright.model.sharding.partition import ONE_DEVICE, Partition
from callwright.model.transformer import Transformer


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
        pairs = []
        for path, linear in without_drafter(linears_of(model)).items():
            formats = manifest.formats.get(key := format_1_key(path), [])
            if len(formats) != linear.layer_count:
                raise CheckpointError(f"{MANIFEST} and config.json disagree about {key}")
            pairs.append((linear, linear.with_formats(formats)))
        model = replace_nodes(model, pairs)
    elif method := method_of(values):
        model = replace_nodes(model, _expect_formats(model, method))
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
    """As `--quantize` would name it: the encoding of most of the quantized weights."""
    linears = without_drafter(linears_of(model)).values()
    stacks = [stack for linear in linears for stack in linear.stacks]
    quantized = [stack for stack in stacks if stack.scales is not None]
    largest = max(quantized, key=lambda stack: stack.values.get_value().size, default=None)
    return largest.format.encoding if largest else "none"


def _expect_formats(model: Transformer, method: Method) -> Iterator[tuple[Linear, Linear]]:
    formats: dict[Linear, dict[int, WeightFormat]] = {}
    renames = FAMILIES[model.config.family].renames.items()
    for name, target in weight_mappings(model, fused_experts=True):
        if isinstance(linear := target.owner, Linear):
            # The lists name experts one by one, and may use the family's own names.
            module = name.removesuffix(".weight").replace(".experts.", ".experts.0.")
            module = module.replace("gate_up_proj", "gate_proj")
            spellings = [module, *(module.replace(common, own, 1) for own, common in renames)]
            scheme = None if linear is model.embedding else method.scheme_of(spellings)
            stored = scheme.stored_format() if scheme else WeightFormat()
            formats.setdefault(linear, {})[target.index[0]] = stored
    for linear, by_layer in formats.items():
        yield linear, linear.with_formats([by_layer[layer] for layer in range(linear.layer_count)])
