"""Tiny random checkpoints, written by transformers."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.fixtures.tokenizer import TEXT as TEXT
from tests.fixtures.tokenizer import TOKENIZER_SIZE, write_tokenizer

VOCABULARY_SIZE = 530  # real checkpoints also have more logits than tokens

# Sizes that are multiples of nothing, so that every kernel needs its padding.
_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 2, 1],
    "mrope_interleaved": True,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 20,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5},
}
_HYBRID_MOE = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 28}
_VL = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "rope_parameters": _ROPE | {"mrope_section": [6, 3, 3]},
}
_VISION = {
    "depth": 4,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_heads": 3,
    "out_hidden_size": 72,
    "num_position_embeddings": 36,
    "initializer_range": 0.1,
}
IMAGE_MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
IMAGE_TOKEN = TOKENIZER_SIZE + 1
_FAMILIES = {
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID_MOE,
    "qwen3_next": _HYBRID_MOE
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "qwen3_vl": _VL,
    "qwen3_vl_moe": _VL | _EXPERTS,
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": None},
    "qwen4_exp": _HYBRID_MOE
    | {
        "output_gate_type": "sigmoid",
        "hc_count": 3,
        "hc_lowrank": 12,
        "ple_layer_ids": [3],
        "ple_embed_dim": 40,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 300,
        "split_ngram_parts": 4,
        "indexer_n_heads": 16,  # with few, many scores are 0, and ties are broken arbitrarily
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {
        "head_dim": 24,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(folder, family="qwen3_moe", *, template=None, save=None, **settings):
    """A family with a vision tower is written whole, or its decoder alone as `FAMILY_text`."""
    fields = _COMMON | _FAMILIES[family.removesuffix("_text")] | settings
    if is_multimodal := "text_config" in transformers.CONFIG_MAPPING[family].sub_configs:
        deep = {"deepstack_visual_indexes": [0, 2]} if family.startswith("qwen3_vl") else {}
        markers = (
            "vision_start_token_id",
            "image_token_id",
            "vision_end_token_id",
            "video_token_id",
        )
        fields = {"text_config": fields, "vision_config": _VISION | deep}
        fields |= {name: token for token, name in enumerate(markers, TOKENIZER_SIZE)}
    config = transformers.AutoConfig.for_model(family, **fields)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # These start at 0 or 1, which would hide a fault.
            if parameter.ndim == 1 or "ple.conv1d" in name:
                parameter += 0.3 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # as in trained models, some heads remember for long
                parameter.uniform_(-6, 1)
    model.save_pretrained(folder, **save or {})
    write_tokenizer(folder, template, IMAGE_MARKERS * is_multimodal)
    return folder


def _auto_class(config):
    is_multimodal = "text_config" in config.sub_configs
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )


def reference_model(folder):
    auto = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def reference_logprobs(folder, *sequences):
    """For each sequence, transformers' [tokens, vocabulary] in float32."""
    model = reference_model(folder)
    with torch.no_grad():
        logits = (model(torch.tensor([list(tokens)])).logits[0] for tokens in sequences)
        return [one.log_softmax(-1).numpy() for one in logits]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, TOKENIZER_SIZE, count).tolist()
