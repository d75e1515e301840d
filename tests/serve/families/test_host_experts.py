"""Experts that stay in host memory. A CPU has that kind of memory too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.checks.samples import random_normal, random_weight
from callwright.kernels_pallas.common.operands import Matrices, TokenCount
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.kernels_pallas.moe import RoutedExperts
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.orbax.save import convert
from callwright.model.checkpoint.load import load_model
from callwright.model.checkpoint.storage import Store
from callwright.model.layers.host_experts import fetched
from callwright.model.sharding.parameters import bytes_per_device
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.startup_errors import StartupError
from tests.checkpoints import random_tokens, reference_model, write_checkpoint
from tests.engines import start_engine
from tests.serve.families import checks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_experts=16, num_hidden_layers=3)


def test_the_engine_matches_transformers(folder, tmp_path):
    """A step of 4 tokens fetches 8 experts, and a longer one all 16."""
    options = EngineOptions(**checks.OPTIONS, host_expert_layers=2)
    engine = start_engine(folder, options, [4, 80], step_cache=tmp_path)
    asked = [checks.request(random_tokens(n, n), prompt_logprobs=True) for n in (30, 2, 9)]
    for pair in zip(asked, engine.generate(asked), strict=True):
        assert checks.largest_gap(reference_model(folder), *pair) < 1e-3
    model = engine.deployment.model
    held = [one for one in jax.tree.leaves(model) if one.sharding.memory_kind == "pinned_host"]
    assert sum(one.nbytes for one in held) == bytes_per_device(model, on_host=True)
    assert [len(one) for one in held] == [2, 2]


@pytest.mark.parametrize("first_held", [0, 8, 24])
def test_a_device_fetches_only_its_own_experts(first_held):
    """Under expert parallelism. One token's logits are all tied, and the padding's are NaN."""
    stored = WeightFormat("int8")
    stacks = [random_weight(stored.describe((16, n, 128), jnp.float32)) for n in (256, 128)]
    x, logits = random_normal((8, 128), jnp.float32), np.array(random_normal((8, 32), jnp.float32))
    logits[0, first_held + 5], logits[1], logits[2:] = 9, 0, np.nan
    moe = kernels_for("xla", "cpu").operations(2).moe

    @jax.jit
    def run(stacks):
        matrices = (Matrices(one, jnp.array([8]), 8) for one in stacks)
        routed = RoutedExperts(*matrices, jnp.array(logits), jnp.array([first_held]), 2, False)
        return moe(x, fetched(routed, TokenCount.exactly(2))[0], None, TokenCount.exactly(2))[0, :2]

    host = jax.sharding.NamedSharding(
        jax.sharding.Mesh(jax.devices()[:1], ("a",)), jax.P(), memory_kind="pinned_host"
    )
    expected = run(stacks)
    assert np.abs(expected[0]).max() > 0
    np.testing.assert_allclose(run(jax.device_put(stacks, host)), expected, rtol=1e-5, atol=1e-7)


def test_a_converted_checkpoint_is_divided_between_the_two_memories(folder, tmp_path):
    def model_of(checkpoint, **options):
        values, own = checkpoint.read_json("config.json"), EngineOptions(quantize="int4", **options)
        return abstract_model(values, checkpoint.manifest, own, 1)

    source = Checkpoint(folder)
    convert(source, model_of(source), Store(tmp_path / "out"))
    models = [
        (one, model_of(one, host_expert_layers=1)) for one in (source, Checkpoint(tmp_path / "out"))
    ]
    loaded, restored = (load_model(*one, one[1].partition.mesh(jax.devices())) for one in models)
    assert [stack.layers for stack in restored.experts.down.stacks] == [(0, 1), (2,)]
    for ours, theirs in zip(*map(jax.tree.leaves, (restored, loaded)), strict=True):
        assert ours.sharding == theirs.sharding
        np.testing.assert_array_equal(ours, theirs)


def test_more_layers_than_there_are(folder):
    with pytest.raises(StartupError, match="is 4, but 3 layers have experts"):
        start_engine(folder, EngineOptions(host_expert_layers=4), [4])
