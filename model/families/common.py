"""The part of config.json that every family has."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from callwright.model.config import ExpertsConfig, ModelConfig
from callwright.model.families.settings import Settings
from callwright.model.layers.rope import RotaryConfig, Yarn


@dataclass(frozen=True)
class Family:
    read: Callable[[Settings], ModelConfig]
    renames: Mapping[str, str] = field(default_factory=dict)  # to the names in weight_mapping.py
    may_have_tower: bool = False
    may_transpose_experts: bool = False
    interleaved: Callable[[ModelConfig], Mapping[str, Mapping[str, np.ndarray]]] = lambda _: {}
    """For each module of the checkpoint that holds several of the model's, the rows of each."""

    def common_name(self, name: str) -> str:
        for own, common in self.renames.items():
            name = name.replace(own, common)
        return name


def read_common(
    settings: Settings, family: str, head_size: int | None = None, rotary_share: float | None = None
) -> ModelConfig:
    """`rotary_share` is the default `partial_rotary_factor`, for a family that allows one."""
    settings.choice("hidden_act", "silu")
    settings.choice("use_sliding_window", False)
    hidden_size, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size = settings.count("head_dim", head_size or hidden_size // heads)
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", "a divisor of num_attention_heads")
    context = settings.count("max_position_embeddings")
    rotary = _read_rotary(settings, context, head_size, rotary_share)
    if rotary.yarn:
        context = max(context, int(rotary.yarn.original_context * rotary.yarn.factor))
    return ModelConfig(
        family=family,
        vocabulary_size=settings.count("vocab_size"),
        hidden_size=hidden_size,
        layer_count=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp_width=settings.count("intermediate_size"),
        max_context=context,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rotary=rotary,
        attention_scale=head_size**-0.5,
        attention_bias=settings.flag("attention_bias"),
        tied_embeddings=settings.flag("tie_word_embeddings"),
    )


def read_experts(
    settings: Settings, *, width: int, norm_topk_prob: bool, layers: tuple[int, ...]
) -> ExpertsConfig:
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    count, chosen = settings.count(key), settings.count("num_experts_per_tok")
    if chosen > count:
        settings.refuse("num_experts_per_tok", "at most the number of experts")
    return ExpertsConfig(
        count=count, chosen=chosen, width=width, norm_topk_prob=norm_topk_prob, layers=layers
    )


def sparse_layers(settings: Settings, layer_count: int) -> tuple[int, ...]:
    every, dense = settings.count("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    return tuple(layer for layer in range(every - 1, layer_count, every) if layer not in dense)


def rope_settings(settings: Settings) -> Settings:
    # transformers 5 writes `rope_parameters`. Qwen's guide to long contexts adds `rope_scaling`.
    return settings.section("rope_parameters").overlaid(settings.section("rope_scaling"))


def _read_rotary(
    settings: Settings, context: int, head_size: int, share: float | None
) -> RotaryConfig:
    rope, scaling = rope_settings(settings), settings.section("rope_scaling")
    theta = settings.overlaid(rope).number("rope_theta", 10_000.0)
    if share is None:
        share = settings.overlaid(rope).choice("partial_rotary_factor", 1)
    size = int(head_size * settings.overlaid(rope).number("partial_rotary_factor", share))
    if size % 2 or not 0 < size <= head_size:
        rope.refuse("partial_rotary_factor", "a share of the head that is an even number")
    if "type" in scaling and "rope_type" not in scaling:
        rope = rope.with_value("rope_type", None)
    if rope.choice("rope_type" if "rope_type" in rope else "type", "default", "yarn") == "default":
        return RotaryConfig(theta, size)

    original_context = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original_context)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if "mscale" in rope and "mscale_all_dim" in rope:
        above, below = (1 + growth * rope.number(key) for key in ("mscale", "mscale_all_dim"))
        amplitude = above / below
    yarn = Yarn(
        factor=factor,
        original_context=original_context,
        amplitude=rope.number("attention_factor", amplitude),
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
    )
    return RotaryConfig(theta, size, yarn)
