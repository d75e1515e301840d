"""Trained Granite on the fused Hopper kernels, in the interpreter, against transformers.

The interpreter is slow, so the model is cut to its first layer, or to GRANITE_LAYERS of its 24.
"""

import dataclasses
import os

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers

from tests.backends import kernels_under_test
from tests.checkpoints import TEXT, reference_logprobs
from tests.model.stepping import load, stepped_logprobs

WORDS = 1024  # the output head is cut too; these are mostly single bytes and common pieces


def with_progress(kernels):
    """Print a dot for each layer of each step."""

    def moe(*operands, **options):
        jax.debug.callback(lambda: print(end=".", flush=True), ordered=True)
        return kernels.fused["moe"].run(*operands, **options)

    printing = dataclasses.replace(kernels.fused["moe"], run=moe)
    return dataclasses.replace(kernels, fused={**kernels.fused, "moe": printing})


@pytest.mark.slow
def test_a_prompt_and_decoded_tokens(request, granite, tmp_path):
    layers = int(os.environ.get("GRANITE_LAYERS", "1"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        granite, dtype=torch.bfloat16, num_hidden_layers=layers
    )
    model.resize_token_embeddings(WORDS)
    model.save_pretrained(tmp_path)  # in bfloat16, as it is published
    del model
    text = tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json")).encode(TEXT).ids
    tokens = [token for token in text if token < WORDS][: 5 if layers > 1 else 3]
    expected = reference_logprobs(tmp_path, tokens)[0]

    kernels = with_progress(kernels_under_test("gpu", request.config))
    assert kernels.fuses(len(tokens))
    decoded = len(tokens) // 2
    (actual,) = stepped_logprobs(load(tmp_path), kernels, [tokens], len(tokens) - decoded, decoded)
    gap = np.abs(actual - expected).max()
    print(f"{layers} layers, largest gap: {gap:.1e}")
    assert gap < 1e-3
