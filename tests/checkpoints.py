"""Tiny random checkpoints, written by transformers."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

TEXT = (Path(__file__).parent / "data" / "harbour.txt").read_text()
TOKENIZER_SIZE = 500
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
_FAMILIES = {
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
    config = transformers.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide a fault
                parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, **save or {})
    write_tokenizer(folder, template)
    return folder


def write_tokenizer(folder, template=None):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    ordinary = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE - len(ordinary),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(ordinary)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template
    ).save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logprobs(folder, *sequences):
    """For each sequence, transformers' [tokens, vocabulary] in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = (model(torch.tensor([list(tokens)])).logits[0] for tokens in sequences)
        return [one.log_softmax(-1).numpy() for one in logits]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, TOKENIZER_SIZE, count).tolist()
