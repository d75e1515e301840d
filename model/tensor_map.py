"""Which part of the model each tensor of a checkpoint fills."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx

from callwright.kernels_pallas.weight import round_up
from callwright.model.checkpoint import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.feed_forward import GatedWeights
from callwright.model.layers import Linear, Norm
from callwright.model.transformer import Transformer

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Target:
    parameter: nnx.Param[Any]
    index: tuple[int, ...]
    """Its place in the parameter's stack. An index that is too short means every expert."""
    shape: tuple[int, ...]
    """The shape that the tensor must have."""
    first_row: int = 0
    sections: int = 1
    """How many matrices the tensor's rows hold. Each is padded by itself."""


def map_tensors(model: Transformer, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Target]:
    """Place a checkpoint's tensors. One that is missing, misshapen or unexpected is an error."""
    renames = FAMILIES[model.config.family].renames

    def common_name(name: str) -> str:
        for own, common in renames.items():
            name = name.replace(own, common)
        return name

    stored = {common_name(name): name for name in shapes}
    if model.config.tied_embeddings:
        stored.pop("lm_head.weight", None)  # some tools save the tied copy
    fused = any(name.endswith("experts.gate_up_proj") for name in stored)
    targets = dict(_targets(model, fused))

    _refuse("lacks", [name for name in targets if name not in stored])
    _refuse("has unexpected", [stored[name] for name in stored if name not in targets])
    for name, target in targets.items():
        if (shape := shapes[stored[name]]) != target.shape:
            raise CheckpointError(
                f"{stored[name]} has the shape {shape}, but config.json implies {target.shape}"
            )
    return {stored[name]: target for name, target in targets.items()}


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise CheckpointError(
            f"the checkpoint {fault} tensors: {', '.join(names[:_NAMES_SHOWN])}{more}"
        )


_Targets = Iterator[tuple[str, Target]]


def _targets(model: Transformer, fused_experts: bool) -> _Targets:
    config, attention = model.config, model.attention
    yield from _module("model.embed_tokens", model.embedding, 0)
    yield from _module("model.norm", model.final_norm, 0)
    yield from _module("lm_head", model.head, 0)
    per_layer = {
        "input_layernorm": model.attention_norm,
        "post_attention_layernorm": model.mlp_norm,
        "self_attn.q_proj": attention.query,
        "self_attn.k_proj": attention.key,
        "self_attn.v_proj": attention.value,
        "self_attn.o_proj": attention.output,
        "self_attn.q_norm": attention.query_norm,
        "self_attn.k_norm": attention.key_norm,
    }
    for layer in range(config.layer_count):
        for name, module in per_layer.items():
            yield from _module(f"model.layers.{layer}.{name}", module, layer)
    if model.dense is not None:
        for index, layer in enumerate(config.dense_layers):
            yield from _one_mlp(f"model.layers.{layer}.mlp", model.dense, (index,))
    if (experts := model.experts) is not None:
        count, hidden = experts.config.count, config.hidden_size
        for index, layer in enumerate(config.expert_layers):
            prefix = f"model.layers.{layer}.mlp"
            yield f"{prefix}.gate.weight", Target(experts.router, (index,), (count, hidden))
            if fused_experts:
                yield from _all_experts(f"{prefix}.experts", experts, index, count)
            else:
                for expert in range(count):
                    yield from _one_mlp(f"{prefix}.experts.{expert}", experts, (index, expert))


def _module(prefix: str, module: Linear | Norm | None, index: int) -> _Targets:
    if isinstance(module, Norm):
        yield f"{prefix}.weight", Target(module.scale, (index,), module.scale.shape[1:])
    elif isinstance(module, Linear):
        yield f"{prefix}.weight", Target(module.matrices, (index,), (module.outputs, module.inputs))
        if module.bias is not None:
            yield f"{prefix}.bias", Target(module.bias, (index,), (module.outputs,))


def _one_mlp(prefix: str, mlp: GatedWeights, index: tuple[int, ...]) -> _Targets:
    gate_up, shape = mlp.gate_up.matrices, (mlp.width, mlp.gate_up.inputs)
    yield f"{prefix}.gate_proj.weight", Target(gate_up, index, shape)
    yield f"{prefix}.up_proj.weight", Target(gate_up, index, shape, first_row=round_up(mlp.width))
    yield f"{prefix}.down_proj.weight", Target(mlp.down.matrices, index, shape[::-1])


def _all_experts(prefix: str, mlp: GatedWeights, index: int, count: int) -> _Targets:
    width, hidden = mlp.width, mlp.gate_up.inputs
    gate_up = Target(mlp.gate_up.matrices, (index,), (count, 2 * width, hidden), sections=2)
    yield f"{prefix}.gate_up_proj", gate_up
    yield f"{prefix}.down_proj", Target(mlp.down.matrices, (index,), (count, hidden, width))
