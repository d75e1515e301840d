"""Qwen3-Next, dense Qwen3-VL and SmolLM3, which are made of the other families' layers."""

import numpy as np
import pytest

from callwright.kernels_pallas.registry import kernels_for
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import random_tokens, reference_logprobs, write_checkpoint
from tests.model.quantized_checkpoints import FORMATS, quantized_twins
from tests.model.stepping import load, stepped_logprobs
from tests.serve.families.checks import check_images, check_text, start


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_vl", "smollm3"])
def test_the_engine_matches_transformers(tmp_path, family, templates):
    check_text(engine := start(write_checkpoint(tmp_path, family), cache_tokens=2048))
    if family == "qwen3_vl":
        shown = {"chat_template": templates("Qwen3-VL-Thinking")}
        check_images(engine, PromptBuilder(engine.checkpoint, engine.options, **shown))


def test_qwen3_nexts_interleaved_projections_may_be_quantized(tmp_path):
    original = write_checkpoint(tmp_path / "original", "qwen3_next", mlp_only_layers=[1])
    pack, config = FORMATS["block fp8"]()
    quantized, exact = quantized_twins(
        original, tmp_path, pack, config, lambda name: "qkvz" in name
    )
    model, tokens = load(quantized), random_tokens(20)
    assert {one.encoding for one in model.delta.qkv.formats + model.delta.gate.formats} == {"fp8"}
    (actual,) = stepped_logprobs(model, kernels_for("xla", "cpu"), [tokens], chunk=20)
    assert np.abs(actual - reference_logprobs(exact, tokens)[0]).max() < 1e-3
