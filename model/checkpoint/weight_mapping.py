"""The weight mapping: each tensor's name in transformers, and the parameter that it fills."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx

from callwright.kernels_pallas.common.weight import round_up
from callwright.model.decoder import Decoder
from callwright.model.layers.attention import SelfAttention
from callwright.model.layers.convolution import Convolution
from callwright.model.layers.gated_delta_net import GatedDeltaNet
from callwright.model.layers.linear import Dense, Linear
from callwright.model.layers.moe import MoE, SwiGLU
from callwright.model.layers.mtp import MTPHead
from callwright.model.layers.ngram_embedding import NgramLayer
from callwright.model.layers.residual import HyperConnection, PreNorm
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.layers.vision import LayerNorm, Merger, VisionTower
from callwright.model.sharding.parameters import Parameter, whole_shape
from callwright.model.transformer import Transformer


@dataclass(frozen=True)
class WeightMapping:
    owner: Parameter | Linear
    index: tuple[int, ...]  # (layer, expert), or (layer,) if the tensor holds all of the layer
    shape: tuple[int, ...]  # the shape that the tensor must have
    first_row: int = 0
    sections: int = 1  # how many matrices are stacked in the tensor's rows; each is padded
    axes: tuple[int, ...] | None = None  # the transposition to apply


_Mappings = Iterator[tuple[str, WeightMapping]]

# For each kind of module, transformers' name for each of its attributes.
_PARTS: Mapping[type, Mapping[str, str]] = {
    SelfAttention: {
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        "o_proj": "output",
        "q_norm": "query_norm",
        "k_norm": "key_norm",
        "indexer.index_qk_proj": "indexer.query_key",
        "indexer.q_layernorm": "indexer.query_norm",
        "indexer.k_layernorm": "indexer.key_norm",
    },
    GatedDeltaNet: {
        "in_proj_qkv": "qkv",
        "in_proj_z": "gate",
        "in_proj_b": "beta",
        "in_proj_a": "time_step",
        "dt_bias": "time_step_bias",
        "A_log": "a_log",
        "conv1d": "convolution",
        "norm": "norm",
        "out_proj": "output",
    },
    HyperConnection: {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "shares",
    },
    NgramLayer: {
        "key_proj": "key",
        "value_proj": "value",
        "norm_key": "key_norm",
        "norm_query": "query_norm",
        "norm_conv": "convolution_norm",
        "conv1d": "convolution",
    },
    MTPHead: {
        "pre_fc_norm_embedding": "token_norm",
        "pre_fc_norm_hidden": "hidden_norm",
        "fc": "merge",
    },
    VisionTower: {
        "norm1": "attention_norm",
        "norm2": "mlp_norm",
        "attn.qkv": "qkv",
        "attn.proj": "output",
        "mlp.linear_fc1": "up",
        "mlp.linear_fc2": "down",
    },
    Merger: {"norm": "norm", "linear_fc1": "up", "linear_fc2": "down"},
}
_RESIDUAL_NAMES = {
    PreNorm: ("input_layernorm", "post_attention_layernorm", "norm"),
    HyperConnection: ("attn_hyper_connection", "mlp_hyper_connection", "hyper_connection_mixer"),
}


def weight_mappings(model: Transformer | MTPHead, *, fused_experts: bool) -> _Mappings:
    """A model's mappings leave out its MTP head, which is loaded separately."""
    if isinstance(model, MTPHead):
        yield from _decoder("mtp", model, fused_experts)
        yield from _module("mtp", model, 0)
        return
    shape = model.config.vocabulary_size, model.config.hidden_size
    for name, table in (("model.embed_tokens", model.embedding), ("lm_head", model.head)):
        if table is not None:
            yield f"{name}.weight", WeightMapping(table, (0,), shape)
    yield from _decoder("model", model, fused_experts)
    if model.vision is not None:
        yield from _vision("model.visual", model.vision)


def _decoder(prefix: str, decoder: Decoder, fused_experts: bool) -> _Mappings:
    config = decoder.config
    before_mixer, before_mlp, before_head = _RESIDUAL_NAMES[type(decoder.before_head)]
    yield from _module(f"{prefix}.{before_head}", decoder.before_head, 0)
    for name, module, layers in (
        (before_mixer, decoder.before_mixer, range(config.layer_count)),
        (before_mlp, decoder.before_mlp, range(config.layer_count)),
        ("self_attn", decoder.attention, config.attention_layers),
        ("linear_attn", decoder.delta, config.delta_layers),
        ("ple", decoder.ngrams, config.ngrams.layers if config.ngrams else ()),
        ("mlp", decoder.dense, config.dense_layers),
    ):
        for index, layer in enumerate(layers):
            yield from _module(f"{prefix}.layers.{layer}.{name}", module, index)
    if (experts := decoder.experts) is not None:
        for index, layer in enumerate(config.expert_layers):
            yield from _experts(f"{prefix}.layers.{layer}.mlp", experts, index, fused_experts)


def _module(name: str, module: Any, index: int) -> _Mappings:
    def whole(parameter: Parameter) -> WeightMapping:
        return WeightMapping(parameter, (index,), whole_shape(parameter)[1:])

    match module:
        case None:
            return
        case nnx.Param():
            yield name, whole(module)
        case RMSNorm() | LayerNorm():
            size = math.prod(whole_shape(module.scale)[1:])
            yield f"{name}.weight", WeightMapping(module.scale, (index,), (size,))
        case Linear():
            shape = module.outputs.size, module.inputs.size
            yield f"{name}.weight", WeightMapping(module, (index,), shape)
        case Dense():
            yield f"{name}.weight", whole(module.matrices)
        case Convolution():
            _, taps, channels = whole_shape(module.taps)
            mapping = WeightMapping(module.taps, (index,), (channels, 1, taps), axes=(2, 1, 0))
            yield f"{name}.weight", mapping
        case PreNorm():
            yield from _module(name, module.norm, index)
        case SwiGLU():
            yield from _one_mlp(name, module, (index,))
        case _:
            for theirs, ours in _PARTS[type(module)].items():
                part = module
                for attribute in ours.split("."):
                    part = None if part is None else getattr(part, attribute)
                yield from _module(f"{name}.{theirs}", part, index)
    if isinstance(module, Linear | Dense | LayerNorm) and module.bias is not None:
        yield f"{name}.bias", whole(module.bias)


def _experts(prefix: str, experts: MoE, index: int, is_fused: bool) -> _Mappings:
    count, width, hidden = experts.config.count, experts.width, experts.gate_up.inputs.size
    yield from _module(f"{prefix}.gate", experts.router, index)
    yield from _module(f"{prefix}.shared_expert", experts.shared, index)
    yield from _module(f"{prefix}.shared_expert_gate", experts.shared_gate, index)
    if is_fused:
        gate_up = WeightMapping(experts.gate_up, (index,), (count, 2 * width, hidden), sections=2)
        yield f"{prefix}.experts.gate_up_proj", gate_up
        down = WeightMapping(experts.down, (index,), (count, hidden, width))
        yield f"{prefix}.experts.down_proj", down
    else:
        for expert in range(count):
            yield from _one_mlp(f"{prefix}.experts.{expert}", experts, (index, expert))


def _one_mlp(prefix: str, mlp: SwiGLU, index: tuple[int, ...]) -> _Mappings:
    gate_up, shape = mlp.gate_up, (mlp.width, mlp.gate_up.inputs.size)
    yield f"{prefix}.gate_proj.weight", WeightMapping(gate_up, index, shape)
    yield f"{prefix}.up_proj.weight", WeightMapping(gate_up, index, shape, round_up(mlp.width))
    yield f"{prefix}.down_proj.weight", WeightMapping(mlp.down, index, shape[::-1])


def _vision(prefix: str, tower: VisionTower) -> _Mappings:
    config = tower.config
    patch = (config.hidden_size, 3, config.frames_per_patch, config.patch_size, config.patch_size)
    yield f"{prefix}.patch_embed.proj.weight", WeightMapping(tower.embedding.matrices, (0,), patch)
    yield from _module(f"{prefix}.patch_embed.proj.bias", tower.embedding.bias, 0)
    yield from _module(f"{prefix}.pos_embed.weight", tower.positions, 0)
    yield from _module(f"{prefix}.merger", tower.merger, 0)
    for layer in range(config.layer_count):
        yield from _module(f"{prefix}.blocks.{layer}", tower, layer)
    for index in range(len(config.deep_layers)):
        yield from _module(f"{prefix}.deepstack_merger_list.{index}", tower.deep_mergers, index)
