"""Replacing the weights of a running engine, and lending its cache's memory."""

import copy
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from callwright.model.checkpoint.update import WeightUpdate
from callwright.serve.engine import CheckpointError, EngineOptions, RequestError
from callwright.serve.engine.request import fold
from examples import grpo
from tests.checkpoints import edit_tensors, random_tokens, reference_model, write_checkpoint
from tests.engines import start_engine
from tests.model.gguf_files import TINY
from tests.model.stepping import load
from tests.serve.families.checks import OPTIONS, largest_gap
from tests.serve.research.asking import asking, forward

PROMPT = random_tokens(70, 9)


def arrays_of(model):
    return {name: jnp.asarray(one.numpy()) for name, one in model.state_dict().items()}


def trained(model):
    torch.manual_seed(0)
    for parameter in (model := copy.deepcopy(model)).parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.fixture
def new(engine, reference):
    yield trained(reference)
    engine.update_weights(engine.checkpoint.folder)
    asked = asking(PROMPT, top_logprobs=5)
    assert largest_gap(reference, asked, *engine.generate([asked])) < 1e-3


def begin(engine, asked):
    engine.submit(asked)
    return [piece for _ in range(6) for piece in engine.step()]


def test_requests_in_flight_finish_first_and_the_cache_forgets(engine, reference, new):
    asked, old = asking(PROMPT, 12, top_logprobs=5), engine.weights_version
    pieces = begin(engine, asked)
    engine.submit(asked)
    assert engine.update_weights(arrays_of(new), version="step-7") == "step-7"
    rest, later = engine.run()
    early = fold([*pieces, rest])
    assert (early.weights_version, set(early.token_versions)) == (old, {old})
    assert (later.weights_version, later.cached_tokens) == ("step-7", 0)
    assert max(largest_gap(reference, asked, early), largest_gap(new, asked, later)) < 1e-3


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_a_paused_request_goes_on_under_the_new_weights(engine, reference, new, is_overlapped):
    engine._loop.async_scheduling, old = is_overlapped, engine.weights_version
    pieces = begin(engine, asking(PROMPT, 12))
    for name, array in arrays_of(new).items():  # a trainer may send a few tensors at a time
        version = engine.update_weights({name: array}, in_flight="pause")
    output = fold([*pieces, *engine.run()])
    assert [one for one, _ in itertools.groupby(output.token_versions)] == [old, version]
    logprobs = {
        name: forward(model, PROMPT + output.token_ids).logits[0, 69:].log_softmax(-1)
        for name, model in ((old, reference), (version, new))
    }
    for place, (token, name) in enumerate(zip(output.tokens, output.token_versions, strict=True)):
        assert token.logprob == pytest.approx(logprobs[name][place, token.token].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"model.norm.wieght": jnp.ones(72)}, "unexpected tensors: model.norm.wieght"),
        ({"model.norm.weight": jnp.ones(71)}, "has the shape"),
        ({"model.norm.weight": torch.ones(72)}, "JAX or NumPy array"),
    ],
)
def test_a_refused_update_changes_nothing(engine, reference, fault, words):
    version = engine.weights_version
    engine.drain()
    with pytest.raises(RuntimeError, match="after drain"):
        engine.generate([asking(PROMPT)])
    with pytest.raises(CheckpointError, match=words):
        engine.update_weights(arrays_of(trained(reference)) | fault)
    (output,) = engine.generate([asked := asking(PROMPT, top_logprobs=5)])
    assert (output.weights_version, largest_gap(reference, asked, output) < 1e-3) == (version, True)


def test_sources_that_cannot_be_read_are_refused(engine):
    (gone := jnp.ones(72)).delete()
    for source, words in (
        ({"model.norm.weight": gone}, "has been deleted"),
        ({}, "none of these"),
        ("~nobody-at-all/x", "not a usable path"),
        ("/" + "x" * 999, "not a usable path"),
    ):
        with pytest.raises(CheckpointError, match=words):
            engine.update_weights(source)


def test_a_proposal_keeps_its_version_and_holds_no_twin_back(engine):
    waiting, old = engine.submit(asking(PROMPT, 1, stepwise=True)), engine.weights_version
    (proposed,) = engine.run()
    new = engine.update_weights(engine.checkpoint.folder)
    engine.submit(asking(PROMPT, 1), beside=waiting)
    assert [one.token_versions for _ in range(3) for one in engine.step()] == [(new,)]
    engine.extend(waiting, proposed.proposal.token)
    assert [one.token_versions for one in engine.run()] == [(old,)]


@pytest.mark.slow
def test_a_checkpoint_brings_its_own_ngram_table(tmp_path):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    old = write_checkpoint(tmp_path / "old", "qwen4_exp_text", **kinds, ple_layer_ids=[1])
    new = shutil.copytree(old, tmp_path / "new")
    edit_tensors(new, lambda all: [one.neg_() for name, one in all.items() if "ngram_emb" in name])
    engine = start_engine(old, EngineOptions(**OPTIONS), [80])
    engine.update_weights(new)
    (output,) = engine.generate([asked := asking(PROMPT, top_logprobs=5)])
    gaps = [largest_gap(reference_model(one), asked, output) for one in (new, old)]
    assert gaps[0] < 1e-3 < gaps[1]


def test_the_cache_is_freed_and_taken_back(engine, reference):
    pieces = begin(engine, asked := asking(PROMPT, 12, top_logprobs=5))
    held = jax.tree.leaves(engine.deployment.worker._cache)
    engine.release_cache()
    assert all(one.is_deleted() for one in held)
    assert not engine.can_step
    with pytest.raises(RuntimeError, match="restore_cache"):
        engine.step()
    with pytest.raises(RequestError, match="cannot finish while the cache is released"):
        engine.update_weights(engine.checkpoint.folder)
    engine.restore_cache()
    assert largest_gap(reference, asked, fold([*pieces, *engine.run()])) < 1e-3


def test_new_weights_are_quantized_as_they_would_be_at_loading(tmp_path):
    new = trained(reference_model(write_checkpoint(tmp_path / "old")))
    new.save_pretrained(tmp_path / "new")
    update = WeightUpdate(model := load(tmp_path / "old", quantize="int4"), arrays_of(new))
    update.apply(model.partition.mesh(jax.devices()))
    expected = load(tmp_path / "new", quantize="int4")
    for pair in zip(*map(jax.tree.leaves, (update.model, expected)), strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_tied_head_by_itself_replaces_the_embedding(tmp_path):
    model = load(write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=True))
    shape = model.config.vocabulary_size, model.config.hidden_size
    update = WeightUpdate(model, {"lm_head.weight": np.ones(shape)})
    update.apply(model.partition.mesh(jax.devices()))
    np.testing.assert_array_equal(update.model.embedding.stacks[0].weight.values[0, :9, :9], 1)


def test_floats_cannot_replace_the_blocks_of_a_gguf_file():
    model = load(TINY)
    shape = model.config.vocabulary_size, model.config.hidden_size
    with pytest.raises(CheckpointError, match="start from the unquantized model"):
        WeightUpdate(model, {"model.embed_tokens.weight": jnp.ones(shape)})


@pytest.mark.slow
def test_grpo_raises_the_reward(tmp_path):
    rewards, gaps = zip(*itertools.islice(grpo.train(tmp_path), 12), strict=True)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert max(gaps) < 1e-3


def test_a_version_that_the_caller_has_used_is_not_counted_again(engine, reference):
    weights = {"model.norm.weight": arrays_of(reference)["model.norm.weight"]}
    last = int(engine.update_weights(weights))
    engine.update_weights(weights, version=str(last + 1))
    assert engine.update_weights(weights) == str(last + 2)
