"""How much room the options ask for LoRA adapters."""

import dataclasses

from callwright.model.adapters import Adapters, AdapterSizes
from callwright.model.checkpoint.peft import PeftAdapter
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.serve.options import EngineOptions

_LORA_RANK = 16


def adapter_sizes(model: Transformer, options: EngineOptions) -> AdapterSizes | None:
    """With room for those of `--lora`, which are checked here and loaded by the engine."""
    ranks = [PeftAdapter(path, model).ranks() for path in options.adapters.values()]
    if not (slots := max(options.max_loras or 0, len(ranks))):
        return None
    rank, expert_rank = map(max, zip((0, 0), *ranks, strict=True))
    rank = options.lora_rank or rank or _LORA_RANK
    return AdapterSizes(slots, rank, options.lora_expert_rank or expert_rank)


def adapter_bytes(model: Transformer, options: EngineOptions) -> int:
    sizes = adapter_sizes(model, options)
    return bytes_per_device(Adapters(model, sizes)) if sizes else 0


def without_adapter_files(model: Transformer, options: EngineOptions) -> EngineOptions:
    """Options that need the same memory, and name no files, for arithmetic that is repeated."""
    if (sizes := adapter_sizes(model, options)) is None:
        return options
    slots, rank, expert_rank = sizes
    return dataclasses.replace(
        options, lora=(), max_loras=slots, lora_rank=rank, lora_expert_rank=expert_rank or None
    )
