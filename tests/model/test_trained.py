"""The trained Granite model, whose weights have the outliers that random ones lack."""

import numpy as np
import pytest
import tokenizers

from callwright.kernels_pallas.selection import select_kernels
from callwright.model.workload import workload_of
from tests.checkpoints import TEXT, reference_logprobs
from tests.model.stepping import load, stepped_logprobs


@pytest.fixture(scope="module")
def tokens(granite):
    return tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json")).encode(TEXT).ids


@pytest.fixture(scope="module")
def reference(granite, tokens):
    return reference_logprobs(granite, tokens)[0]


def our_logprobs(model, tokens, activations="off", **stepping):
    kernels = select_kernels("auto", workload_of(model), quantize_activations=activations)
    return stepped_logprobs(model, kernels, [tokens], **stepping)[0]


def perplexity(logprobs, tokens):
    return np.exp(-logprobs[np.arange(len(tokens) - 1), tokens[1:]].mean())


@pytest.mark.slow
def test_float32_matches_transformers(granite, tokens, reference):
    actual = our_logprobs(load(granite), tokens[:150], chunk=50, decoded=12)
    gap = np.abs(actual - reference[:150]).max()
    print(f"largest gap over all logits: {gap:.1e}")
    assert gap < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "cache", "limit"),
    [("int8", "auto", 0.01), ("int4", "auto", 0.10), ("fp8", "auto", 0.02), ("int8", "fp8", 0.02)],
)
def test_quantizing_barely_raises_perplexity(granite, tokens, reference, quantize, cache, limit):
    chunk = 32 if (quantize, cache) == ("int8", "auto") else 256  # 32 takes a CPU's integer sums
    actual = our_logprobs(load(granite, "bfloat16", quantize, cache), tokens, chunk=chunk)
    baseline = perplexity(reference, tokens)
    rise = perplexity(actual, tokens) / baseline - 1
    print(f"{quantize}, cache {cache}: {rise:+.2%} on {baseline:.3f} over {len(tokens)} tokens")
    assert abs(rise) < limit


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "activations"), [("int8", "auto"), ("fp8", "on")])
def test_8_bit_activations_cost_under_one_percent(
    granite, tokens, reference, quantize, activations
):
    """With the weights' own cost. At int8 it is a CPU's rounding, and at fp8 a Hopper GPU's."""
    actual = our_logprobs(load(granite, "bfloat16", quantize), tokens, activations, chunk=256)
    rise = perplexity(actual, tokens) / perplexity(reference, tokens) - 1
    print(f"{quantize} weights and activations: {rise:+.2%}")
    assert abs(rise) < 0.01
