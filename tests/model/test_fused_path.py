"""Trained Granite on the fused Hopper kernels, in the interpreter, against transformers.

The interpreter is slow, so the model is cut down. GRANITE_WHOLE=1 runs all 24 layers and the whole
vocabulary.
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

IS_WHOLE = os.environ.get("GRANITE_WHOLE") == "1"
WHOLE_STEPS = 4, 2  # the tokens of the prompt, and those that are then decoded
WORDS = 1024  # these are mostly single bytes and common pieces


def cut_down(granite, folder):
    """The first layer and the first words, saved in bfloat16 as the model is published."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        granite, dtype=torch.bfloat16, num_hidden_layers=1
    )
    model.resize_token_embeddings(WORDS)
    model.save_pretrained(folder)
    return folder


def with_progress(kernels):
    """Print a dot for each layer of each step."""

    def moe(*operands, **options):
        jax.debug.callback(lambda: print(end=".", flush=True), ordered=True)
        return kernels.fused["moe"].run(*operands, **options)

    printing = dataclasses.replace(kernels.fused["moe"], run=moe)
    return dataclasses.replace(kernels, fused={**kernels.fused, "moe": printing})


@pytest.mark.slow
def test_a_prompt_and_decoded_tokens(request, granite, tmp_path):
    folder, (prompt, decoded) = granite, WHOLE_STEPS if IS_WHOLE else (2, 1)
    tokens = tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json")).encode(TEXT).ids
    if not IS_WHOLE:
        folder, tokens = cut_down(granite, tmp_path), [token for token in tokens if token < WORDS]
    tokens = tokens[: prompt + decoded]
    assert len(tokens) == prompt + decoded
    expected = reference_logprobs(folder, tokens)[0]

    kernels = with_progress(kernels_under_test("gpu", request.config))
    assert kernels.fuses(prompt)
    (actual,) = stepped_logprobs(load(folder), kernels, [tokens], prompt, decoded)
    gaps = np.abs(actual - expected).max(1)
    print(f"\nLargest gap over {actual.shape[1]} log-probabilities, at each token: {gaps}")
    assert (actual.argmax(1) == expected.argmax(1)).all()
    assert gaps.max() < 1e-3
