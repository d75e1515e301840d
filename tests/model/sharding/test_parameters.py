"""A model's weights are a pytree that can be replaced, and is never changed in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.batch import Batch
from callwright.model.cache.layout import empty_cache
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.load import load_model
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.sharding.parameters import replace_nodes
from callwright.model.transformer import Transformer
from tests.checkpoints import edit_tensors, random_tokens, reference_logprobs, write_checkpoint
from tests.model.stepping import load

TOKENS = random_tokens(8)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def logprobs(model):
    kernels, count = kernels_for("xla", jax.default_backend()), len(TOKENS)
    layout = TokenLayout(np.zeros(count, np.int32), np.arange(count), jnp.zeros((1, 1), np.int32))
    hidden, _ = model(
        Batch(np.array(TOKENS), layout, None), empty_cache(model, kernels, 1), kernels
    )
    return jax.nn.log_softmax(model.own_logits(hidden, kernels))[:, : model.config.vocabulary_size]


def test_a_compiled_step_takes_swapped_weights(folder):
    def retrain(tensors):
        tensors.update({name: -one for name, one in tensors.items() if "down_proj" in name})

    old, (before,) = load(folder), reference_logprobs(folder, TOKENS)
    edit_tensors(folder, retrain)
    new, (after,) = load(folder), reference_logprobs(folder, TOKENS)
    assert np.abs(before - after).max() > 0.1

    step = jax.jit(logprobs).lower(old).compile()  # it refuses any other tree structure
    patched = replace_nodes(old, [(old.experts.down, new.experts.down)])
    for model, expected in ((new, after), (patched, after), (old, before)):
        np.testing.assert_allclose(step(model), expected, atol=1e-3)
    assert patched.embedding.stacks[0].weight.values is old.embedding.stacks[0].weight.values


def test_loading_leaves_the_abstract_model_alone(folder):
    checkpoint = Checkpoint(folder)
    config = read_config(checkpoint.read_json("config.json"))
    abstract = Transformer(config, Precision.named("float32", "none"))
    loaded = load_model(checkpoint, abstract, abstract.partition.mesh(jax.devices()))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(abstract))


def test_a_profile_names_the_layers(folder):
    program = jax.jit(logprobs).lower(load(folder)).as_text(debug_info=True)
    for scope in ("embedding", "rope", "add_rms_norm", "attention/linear", "moe", "lm_head"):
        assert f"{scope}/" in program
