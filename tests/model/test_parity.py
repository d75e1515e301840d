"""Log-probabilities against transformers, over chunked prefill and cached decode."""

import jax
import numpy as np
import pytest

from callwright.kernels_pallas.registry import kernels_for
from tests.backends import BACKENDS, kernels_under_test
from tests.checkpoints import edit_json, random_tokens, reference_logprobs, write_checkpoint
from tests.model.stepping import load, stepped_logprobs

SEQUENCES = [random_tokens(75, seed=1), random_tokens(20, seed=2)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "dense, tied, with biases": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "granite": ("granitemoe", {}),
    "granite, new names": ("granitemoe", {"save": {"save_original_format": False}}),
    "fused experts in shards": (
        "qwen3_moe",
        {"save": {"save_original_format": False, "max_shard_size": "200KB"}},
    ),
    "shares not normalized": ("qwen3_moe", {"norm_topk_prob": False}),
    "every other layer dense": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
    "first layer dense": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [0]}),
    "hybrid, dense, text alone, tied": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "hybrid, text alone, 3 to 1": (
        "qwen3_5_moe_text",
        {
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "save": {"save_original_format": False},
        },
    ),
    "yarn": ("qwen3_moe", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "yarn, tuned": (
        "qwen3",
        {
            "rope_parameters": YARN
            | {"rope_theta": 500.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 1.0}
        },
    ),
}


def plain_kernels():
    return kernels_for("xla", jax.default_backend())


def largest_gap(left, right):
    return max(np.abs(a - b).max() for a, b in zip(left, right, strict=True))


def gap_to_transformers(folder, kernels):
    actual = stepped_logprobs(load(folder), kernels, SEQUENCES, chunk=24, decoded=3)
    return largest_gap(actual, reference_logprobs(folder, *SEQUENCES))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"))


@pytest.mark.parametrize("backend", BACKENDS[:-1])
def test_every_implementation(request, moe, backend):
    assert gap_to_transformers(moe, kernels_under_test(backend, request.config)) < 1e-3


@pytest.mark.slow
def test_the_fused_gpu_kernels(request, moe):
    """On few tokens, since the interpreter takes seconds for each."""
    kernels, sequences = (
        kernels_under_test("gpu", request.config),
        [SEQUENCES[0][:5], SEQUENCES[1][:2]],
    )
    actual = stepped_logprobs(load(moe), kernels, sequences, chunk=2, decoded=1)
    assert largest_gap(actual, reference_logprobs(moe, *sequences)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant(tmp_path, variant):
    family, settings = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, family, **settings)
    assert gap_to_transformers(folder, plain_kernels()) < 1e-3


def test_yarn_added_to_an_older_config_as_qwen_describes(tmp_path):
    folder = write_checkpoint(tmp_path)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=1e5, rope_scaling=scaling)
    assert load(folder).config.max_context == 4096
    assert gap_to_transformers(folder, plain_kernels()) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("backend", ["tpu", "gpu"])
def test_quantized_kernels_agree_with_plain_jax(request, moe, backend, quantize):
    model, sequences = load(moe, quantize=quantize), [SEQUENCES[1][:8]]
    actual, expected = (
        stepped_logprobs(model, kernels, sequences, chunk=8)
        for kernels in (kernels_under_test(backend, request.config), plain_kernels())
    )
    assert largest_gap(actual, expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tpu", "gpu"])
def test_a_hybrid_runs_through_every_kernel(request, tmp_path, backend):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_checkpoint(tmp_path, "qwen3_5_text", **kinds, linear_num_value_heads=2)
    kernels, tokens = kernels_under_test(backend, request.config), SEQUENCES[0]
    actual = stepped_logprobs(load(folder), kernels, [tokens], chunk=70)
    assert largest_gap(actual, reference_logprobs(folder, tokens)) < 1e-3
