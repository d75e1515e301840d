"""Hugging Face's SmolLM3: a dense model in which some layers have no RoPE."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.common import Family, read_common
from callwright.model.families.settings import Settings


def _read(settings: Settings) -> ModelConfig:
    settings.choice("mlp_bias", False)
    settings = settings.with_default("tie_word_embeddings", True)
    config = read_common(settings.with_default("rope_theta", 2_000_000), "smollm3")
    layers, every = range(config.layer_count), settings.count("no_rope_layer_interval", 4)
    # Despite its name, the setting has a 1 for each layer that does have RoPE.
    has_rope = settings.counts("no_rope_layers") or [(layer + 1) % every for layer in layers]
    if len(has_rope) < len(layers):
        settings.refuse("no_rope_layers", "a 0 or a 1 for each layer")
    return dataclasses.replace(config, nope_layers=tuple(n for n in layers if not has_rope[n]))


SMOLLM3 = Family(_read)
