"""The config.json that a GGUF file's header stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from callwright.model.checkpoint.formats.gguf.header import Header
from callwright.model.checkpoint.formats.safetensors import Tensor
from callwright.model.errors import CheckpointError

_MODEL_TYPES = {
    "granitemoe": "granitemoe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen4exp": "qwen4_exp",
    "smollm3": "smollm3",
}
# These are copied where the file has them. A family refuses a config that lacks what it needs.
_SETTINGS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
_ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
NGRAM_TABLE = "per_layer_token_embd"


def model_type_of(header: Header) -> str:
    architecture = header.value("general.architecture", str)
    if architecture == "clip":
        raise CheckpointError(f"{header.name} is an mmproj file. Name the model that is beside it")
    if architecture not in _MODEL_TYPES:
        raise CheckpointError(
            f"unknown architecture: {header.name} is {architecture!r}. The supported GGUF "
            f"architectures are {', '.join(_MODEL_TYPES)}"
        )
    if any("hadamard" in key for key in header.metadata):
        raise CheckpointError(f"{header.name} has Hadamard-rotated weights, which cannot be loaded")
    return _MODEL_TYPES[architecture]


def layer_count(header: Header) -> int:
    """The file counts the MTP head's layers too."""
    return int(
        header.value("{}.block_count", int) - header.value("{}.nextn_predict_layers", int, 0)
    )


def text_config(header: Header, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """`tensors` are those of all the parts, by GGUF's names."""
    model_type, layers = model_type_of(header), range(layer_count(header))
    for name in ("token_embd.weight", *(f"blk.{n}." for n in layers[-1:])):
        if not any(one.startswith(name) for one in tensors):
            raise CheckpointError(f"{header.name} lacks the tensor {name}*, which its header needs")
    if len(layers) > len(tensors):
        raise CheckpointError(f"{header.name} claims more layers than it has tensors")
    hidden_size = header.value("{}.embedding_length", int)
    width = header.value("{}.expert_feed_forward_length", int, 0)
    config = {
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": len(layers),
        "num_attention_heads": (heads := header.value("{}.attention.head_count", int)),
        "head_dim": hidden_size // max(heads, 1),
        "intermediate_size": header.value("{}.feed_forward_length", int, width or None) or width,
        "max_position_embeddings": header.value("{}.context_length", int),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "norm_topk_prob": True,
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in tensors],
        **_copied(header, _SETTINGS),
    }
    for name, tensor in tensors.items():
        if name.endswith("_exps.weight") and tensor.shape[0] != config.get("num_experts"):
            raise CheckpointError(f"{name} in {header.name} disagrees with the key expert_count")
    config["rope_parameters"] = _rope(
        header, header.value("{}.attention.key_length", int, config["head_dim"])
    )
    if "linear_num_value_heads" in config:
        values = header.value("{}.ssm.inner_size", int)
        config["linear_value_head_dim"] = values // (
            header.value("{}.ssm.time_step_rank", int) or 1
        )
        config["layer_types"] = [
            "linear_attention" if f"blk.{n}.ssm_a" in tensors else "full_attention" for n in layers
        ]
    if pattern := header.value("{}.attention.rope_pattern", list, []):
        config["no_rope_layers"] = [int(bool(one)) for one in pattern]
    return config | (_flash_next(header, tensors) if model_type == "qwen4_exp" else {})


def _copied(header: Header, names: Mapping[str, str]) -> dict[str, Any]:
    prefix = header.value("general.architecture", str)
    found = {ours: header.metadata.get(f"{prefix}.{theirs}") for theirs, ours in names.items()}
    return {name: value for name, value in found.items() if value is not None}


def _rope(header: Header, head_size: int) -> dict[str, Any]:
    rope = _copied(header, _ROPE_SETTINGS)
    if rope.get("rope_type") == "none":
        del rope["rope_type"]
    if sections := header.value("{}.rope.dimension_sections", list, []):
        rope["mrope_section"] = sections[:3]
    size = header.value("{}.rope.dimension_count", int, 0)
    if size and head_size and size != head_size:
        # A little more, so that no rounding takes the product below the whole number.
        rope["partial_rotary_factor"] = size / head_size + 1e-12
    elif size:
        rope["partial_rotary_factor"] = 1
    return rope


def _flash_next(header: Header, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    # With a recent transformers the converter writes only zeros. The published models have 4.
    group_size = max(header.value("{}.attention.compress_ratios", list), default=0) or 4
    # No key names the gate, since llama.cpp knows no other.
    config = {"output_gate_type": "sigmoid", "indexer_compress_ratio": group_size}
    if not (layers := header.value("{}.ple.layers", list, [])):
        return config
    sizes, table = (
        header.value("{}.ple.head_vocab_sizes", list),
        tensors.get(f"{NGRAM_TABLE}.weight"),
    )
    lengths = header.value("{}.ple.ngram_size", int) - 1
    has_heads = 0 < len(sizes) == lengths * header.value("{}.ple.heads_per_ngram", int)
    if table is None or len(layers) > 1 or not has_heads or sum(sizes) > table.shape[0]:
        raise CheckpointError(f"{header.name} lacks the n-gram table that its header describes")
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * header.value("{}.embedding_length_per_layer_input", int),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": table.shape[0],
    }


def is_tower_of(tower: Header, model: Header) -> bool:
    """Qwen3-VL and Qwen3.5 have towers of one width. Only the first feeds several layers."""
    kind, width = map(tower.metadata.get, ["clip.projector_type", "clip.vision.projection_dim"])
    deep_layers = sum(map(bool, tower.value("clip.vision.is_deepstack_layers", list, [])))
    wanted = model.value("{}.embedding_length", int), model.value("{}.n_deepstack_layers", int, 0)
    return (kind, width, deep_layers) == ("qwen3vl_merger", *wanted)


def with_tower(text: dict[str, Any], tower: Header, tokens: Sequence[str]) -> dict[str, Any]:
    """Add what an mmproj file says."""

    def count(key: str) -> int:
        return int(tower.value(f"clip.vision.{key}", int))

    if count("block_count") > len(tower.tensors):
        raise CheckpointError(f"{tower.name} claims more layers than it has tensors")
    is_deep = tower.value("clip.vision.is_deepstack_layers", list, [])
    vision = {
        "depth": count("block_count"),
        "hidden_size": count("embedding_length"),
        "intermediate_size": count("feed_forward_length"),
        "num_heads": count("attention.head_count"),
        "patch_size": count("patch_size"),
        "spatial_merge_size": tower.value("clip.vision.spatial_merge_size", int, 2),
        "num_position_embeddings": (count("image_size") // (count("patch_size") or 1)) ** 2,
        "deepstack_visual_indexes": [layer for layer, one in enumerate(is_deep) if one],
    }
    marks = {key: tokens.index(mark) for key, mark in _VISION_TOKENS.items() if mark in tokens}
    return {"model_type": text["model_type"], "text_config": text, "vision_config": vision, **marks}


def preprocessor_config(tower: Header) -> dict[str, Any]:
    names = {"mean": "image_mean", "std": "image_std"} | {
        n: n for n in ("min_pixels", "max_pixels")
    }
    found = {ours: tower.metadata.get(f"clip.vision.image_{n}") for n, ours in names.items()}
    return {name: value for name, value in found.items() if value is not None}
