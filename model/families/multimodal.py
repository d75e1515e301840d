"""Families whose config.json has a `text_config` for the decoder and a `vision_config`."""

import dataclasses
from collections.abc import Callable

from callwright.model.config import ModelConfig, VisionConfig
from callwright.model.families.common import Family, rope_settings
from callwright.model.families.settings import Settings


def multimodal_family(
    read_text: Callable[[Settings], ModelConfig], *, sections: tuple[int, int, int]
) -> Family:
    """A text-only config also loads. `sections` is the M-RoPE default."""

    def read(settings: Settings) -> ModelConfig:
        if "text_config" not in settings:
            return read_text(settings)
        text = settings.section("text_config")
        config = read_text(text)
        is_tied = settings.flag("tie_word_embeddings", config.tied_embeddings)
        config = dataclasses.replace(config, tied_embeddings=is_tied)
        if "vision_config" not in settings:
            return config
        given = rope_settings(text).counts("mrope_section") or sections
        if len(given) != len(sections):
            text.refuse("mrope_section", "three numbers")
        rotary = dataclasses.replace(config.rotary, sections=given)
        return dataclasses.replace(config, rotary=rotary, vision=_read_vision(settings, config))

    return Family(read, renames={"model.language_model.": "model."}, may_have_tower=True)


def _read_vision(settings: Settings, config: ModelConfig) -> VisionConfig:
    vision = settings.section("vision_config")
    vision.choice("hidden_act", "gelu_pytorch_tanh")
    vision.choice("in_channels", 3)
    vision.choice("out_hidden_size", config.hidden_size)
    return VisionConfig(
        image_token=settings.token("image_token_id"),
        video_token=settings.token("video_token_id") if "video_token_id" in settings else None,
        layer_count=vision.count("depth"),
        hidden_size=vision.count("hidden_size"),
        heads=vision.count("num_heads"),
        mlp_width=vision.count("intermediate_size"),
        patch_size=vision.count("patch_size", 16),
        frames_per_patch=vision.count("temporal_patch_size", 2),
        merge_size=vision.count("spatial_merge_size", 2),
        position_count=vision.count("num_position_embeddings", 2304),
        # Configs of the hybrid families have this setting, but transformers ignores it.
        deep_layers=() if config.delta else vision.counts("deepstack_visual_indexes"),
    )
