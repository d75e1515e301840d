"""Undoes what llama.cpp's converter does to tensors, and gives them transformers' names."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.model.checkpoint.formats.base import FloatTensor, SourceTensor, check_rows
from callwright.model.checkpoint.formats.gguf.matrix import BlockMatrix
from callwright.model.checkpoint.formats.gguf.names import Name
from callwright.model.checkpoint.formats.safetensors import Tensor
from callwright.model.config import DeltaConfig, ModelConfig
from callwright.model.errors import CheckpointError

_Named = Iterator[tuple[str, SourceTensor]]
_PAIRS_NEIGHBOURS = "granitemoe", "smollm3"  # llama.cpp's RoPE does, in these families
_UNUSED = re.compile(r"\.input_scale$|\.[kv]_scale$|\.ple_embedding\.")  # the last stay in files
_JOINED = {
    "indexer.q_proj.weight": ("indexer.k_proj.weight", "indexer.qk_proj.weight", np.concatenate),
    "v.patch_embd.weight": (
        "v.patch_embd.weight.1",
        "v.patch_embd.weight",
        lambda frames: np.stack(frames, axis=2),
    ),
}


def is_in_tower(name: str) -> bool:
    return name.startswith(("v.", "mm."))


def restored_tensors(
    tensors: Mapping[str, Tensor], config: ModelConfig, *, most_experts: int | None = None
) -> _Named:
    """No data is read until a tensor is asked for it."""
    may_quantize = not any(one.block_type for name, one in tensors.items() if not is_in_tower(name))
    rest = {name: one for name, one in tensors.items() if not _UNUSED.search(name)}
    scales = {name: rest.pop(name) for name in list(rest) if name.endswith(".scale")}

    def source(tensor: Tensor, scale: Tensor | None = None) -> SourceTensor:
        if tensor.block_type and len(tensor.shape) == 2:
            return BlockMatrix(tensor, scale)
        if scale is not None:
            raise CheckpointError(f"{scale.name} scales a tensor that is not quantized")
        return tensor.as_floats(may_quantize=may_quantize)

    def sources(name: str, tensor: Tensor) -> Iterator[tuple[int | None, SourceTensor]]:
        scale = scales.get(name.removesuffix(".weight") + ".scale")
        if not Name(name).module.endswith("_exps") or len(tensor.shape) != 3:
            yield None, source(tensor, scale)
            return
        for expert in range(tensor.shape[0])[:most_experts]:
            own = scale.at(expert) if scale and scale.shape[0] == tensor.shape[0] else scale
            yield expert, source(tensor.at(expert), own)

    for name, (ending, (other, whole, join)) in itertools.product(list(rest), _JOINED.items()):
        if name.endswith(ending) and (second := name.replace(ending, other)) in rest:
            halves = source(rest.pop(name)), source(rest.pop(second))
            yield Name(name.replace(ending, whole)).in_transformers(config), _joined(halves, join)
    for stored_name, tensor in rest.items():
        for expert, merged in sources(stored_name, tensor):
            for name, part in _unmerged(stored_name, merged, config):
                own = Name(name).in_transformers(config).replace("{}", str(expert))
                yield own, _with_values(name, _in_order(name, part, config), config)


def _joined(halves: tuple[SourceTensor, ...], join: Callable[..., np.ndarray]) -> FloatTensor:
    try:
        shape = join([np.empty(one.shape, dtype=[]) for one in halves]).shape
    except ValueError as error:
        raise CheckpointError(f"two halves of a GGUF tensor do not fit: {error}") from error
    return FloatTensor(shape, lambda *_: join([one.read() for one in halves]), may_quantize=False)


def _unmerged(name: str, tensor: SourceTensor, config: ModelConfig) -> _Named:
    """The converter stacks projections that have the same input."""
    own, delta, rows = Name(name), config.delta, tensor.shape[0]
    heights: dict[str, int] = {}
    if own.module == "ffn_gate_up_exps":
        heights = {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows // 2}
    elif own.module == "ssm_beta_alpha":
        heights = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    elif own.module == "attn_qkv_gate" and delta:
        values = delta.heads * delta.value_size
        heights = {"attn_qkv": 2 * delta.key_heads * delta.key_size + values, "attn_gate": values}
    elif own.module.endswith("_down_inject") and config.streams:
        stem = own.module.removesuffix("down_inject")
        heights = {f"{stem}down": config.streams.rank, f"{stem}inject": config.streams.count}
    elif own.module == "attn_qkv" and _has_attention(own, config):
        queries = config.heads * config.head_size * (1 + config.attention_gate)
        keys = config.kv_heads * config.head_size
        heights = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    if not heights:
        yield name, tensor
        return
    check_rows(name, tensor, sum(heights.values()))
    for (module, height), end in zip(heights.items(), np.cumsum([*heights.values()]), strict=True):
        yield own.with_module(module), tensor.with_rows(np.arange(end - height, end))


def _has_attention(name: Name, config: ModelConfig) -> bool:
    is_in_trunk = name.stack == "blk" and int(name.number) in config.attention_layers
    return is_in_trunk or name.stack == "mtp.blk"


def _in_order(name: str, tensor: SourceTensor, config: ModelConfig) -> SourceTensor:
    own, delta, order = Name(name), config.delta, None
    if not own.is_in_decoder:
        return tensor
    if config.family in _PAIRS_NEIGHBOURS and own.module in ("attn_q", "attn_k"):
        heads = config.heads if own.module == "attn_q" else config.kv_heads
        check_rows(name, tensor, heads * config.head_size)
        order = np.arange(tensor.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
    elif delta and config.family != "qwen3_next" and delta.heads > delta.key_heads:
        if own.module == "ssm_out":
            return _with_grouped_columns(tensor, delta)
        keys = 2 * delta.key_heads * delta.key_size
        layouts = {
            **dict.fromkeys(["attn_qkv", "ssm_conv1d"], (keys, delta.value_size)),
            **dict.fromkeys(["ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"], (0, 1)),
            "attn_gate": (0, delta.value_size),
        }
        if own.module in layouts:
            before, size = layouts[own.module]
            check_rows(name, tensor, before + delta.heads * size)
            order = np.concatenate([np.arange(before), before + _grouped(delta, size)])
    return tensor if order is None else tensor.with_rows(order)


def _grouped(delta: DeltaConfig, size: int) -> np.ndarray:
    """In the file, value heads take the key heads in turn. Ours are grouped by key head."""
    return np.arange(delta.heads * size).reshape(-1, delta.key_heads, size).swapaxes(0, 1).ravel()


def _with_grouped_columns(tensor: SourceTensor, delta: DeltaConfig) -> SourceTensor:
    if tensor.shape[-1] != delta.heads * delta.value_size:
        return tensor  # which is refused for its shape
    columns = _grouped(delta, delta.value_size)
    if isinstance(tensor, BlockMatrix) and delta.value_size % ALIGNMENT == 0:
        return replace(tensor, chosen_columns=columns)
    return _mapped(tensor, lambda matrix: matrix[:, columns])


def _with_values(name: str, tensor: SourceTensor, config: ModelConfig) -> SourceTensor:
    module = Name(name).module
    if module == "ssm_a":
        return _mapped(tensor, lambda decay: np.log(-decay))
    if module.endswith("conv1d"):
        return _mapped(tensor, np.asarray, (tensor.shape[0], 1, tensor.shape[-1]))
    if module == "ffn_gate_inp_shexp":
        return _mapped(tensor, np.asarray, (1, tensor.shape[-1]))
    if "norm" in module and module != "ssm_norm" and not is_in_tower(name):
        return _mapped(tensor, lambda scale: scale.astype(np.float32) - config.norm_offset)
    return tensor


def _mapped(
    tensor: SourceTensor,
    function: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...] | None = None,
) -> FloatTensor:
    own = shape or tensor.shape
    may_quantize = isinstance(tensor, FloatTensor) and tensor.may_quantize
    return FloatTensor(own, lambda *_: function(tensor.read()).reshape(own), may_quantize)
