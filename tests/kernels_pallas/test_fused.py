"""Each fused GPU kernel against its reference, in the interpreter that detects races."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.kernels.shapes import FORMATS, QWEN3_30B, QWEN36_35B, model_of
from callwright.kernels_pallas.checks.compare import MATCHES_REFERENCE
from callwright.kernels_pallas.checks.fused_samples import FusedSamples
from callwright.kernels_pallas.checks.workload import Layers, Mlp, Projection, Routing, Workload
from callwright.kernels_pallas.registry import Operations, kernels_for
from callwright.model.workload import workload_of
from tests.kernels_pallas.cases import slow

pytestmark = pytest.mark.parametrize("kernels", ["gpu"], indirect=True)

PLAIN = kernels_for("xla", "gpu")
LONE, FEW = (1, [1]), (4, [2, 1])


def narrow(name="int8", dtype=jnp.bfloat16, *, has_fp8_cache=False, **layers):
    def weight(outputs, inputs):
        return FORMATS[name].describe((1, outputs, inputs), dtype)

    mlp = [weight(256, 256), weight(256, 128)]
    usual = Layers(
        hidden_size=256,
        norms=[(6, 1)],
        projections=[Projection([weight(128, 256)] * 2), Projection([weight(128, 512)], True)],
        mlps=[Mlp(mlp, mlp, Routing(16, 2, True))],
        turned_size=12,
        has_attention_gate=True,
    )
    layers = dataclasses.replace(usual, **layers)
    return Workload([], 2, 1, 24, dtype, (1, 2, 16, 20), has_fp8_cache, layers)


def check(kernels, operation, workload, step):
    samples = list(FusedSamples(workload, kernels, *step).of(operation))
    assert samples
    pair = [getattr(one.operations(step[0]), operation) for one in (kernels, PLAIN)]
    assert operation in kernels.fused
    for call, operands in samples:
        MATCHES_REFERENCE.run(*(functools.partial(call, one) for one in pair), operands)


@pytest.mark.parametrize("operation", Operations._fields)
@pytest.mark.parametrize(("step", "dtype"), [slow(LONE, jnp.bfloat16), (FEW, jnp.float32)])
def test_a_narrow_model(kernels, operation, step, dtype):
    check(kernels, operation, narrow(dtype=dtype), step)


@pytest.mark.parametrize("name", [slow("bf16"), "int4", slow("fp8 blocks")])
def test_experts_in_other_formats(kernels, name):
    check(kernels, "moe", narrow(name), LONE)


def test_dense_matrices_that_a_prefill_leaves_to_xla(kernels):
    check(kernels, "add_norm", narrow(norms=[(512, 1)]), (72, [70]))


@pytest.mark.parametrize("operation", ["moe", slow("delta_net")])
def test_a_prefill(kernels, operation):
    weights = narrow().layers.mlps[0].routed
    workload = narrow(mlps=[Mlp(weights, weights, Routing(16, 2, True))])
    check(kernels, operation, workload, (72, [1, 40, 2, 24]))


@pytest.mark.slow
def test_a_dense_mlp_and_routing_weights_that_are_not_normalized(kernels):
    weights = narrow().layers.mlps[0].routed
    mlps = [Mlp((), weights, None), Mlp(weights, (), Routing(16, 2, False))]
    check(kernels, "moe", narrow(mlps=mlps), LONE)


@pytest.mark.slow
def test_attention_with_no_norm_or_gate_and_an_8_bit_cache(kernels):
    plain = {"has_query_key_norm": False, "has_attention_gate": False, "turned_size": 24}
    check(kernels, "gated_attention", narrow(has_fp8_cache=True, **plain), LONE)


def test_a_token_of_nan_spoils_no_other(kernels):
    ((call, (x, routed, *rest)),) = FusedSamples(narrow(), kernels, *FEW).of("moe")
    run = jax.jit(functools.partial(call, kernels.operations(FEW[0]).moe))
    clean = run(x, routed, *rest)
    x[0] = routed.logits[0] = np.nan
    np.testing.assert_allclose(
        *(np.float32(one[1:]) for one in (run(x, routed, *rest), clean)), rtol=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "operation"),
    [*((QWEN36_35B, name) for name in Operations._fields), (QWEN3_30B, "gated_attention")],
    ids=lambda value: getattr(value, "name", value),
)
def test_real_widths(kernels, shapes, operation):
    """A pipeline's every step is slow here, so of the projections only one of each kind is run."""
    workload = workload_of(model_of(shapes))
    query, *_ = projections = workload.layers.projections
    output = next(one for one in projections if one.in_parts)
    some = [Projection(query.weights[1:]), output]
    layers = dataclasses.replace(workload.layers, projections=some)
    check(kernels, operation, dataclasses.replace(workload, layers=layers), LONE)


def test_a_prefill_projection_keeps_the_dtype_that_is_asked_for(kernels):
    (_, operands), _ = FusedSamples(narrow(), kernels, 72, [72]).of("projection")
    for asked, expected in (None, jnp.bfloat16), (jnp.float32, jnp.float32):
        run = functools.partial(kernels.operations(72).projection, out_dtype=asked)
        assert {one.dtype for one in jax.eval_shape(run, *operands)} == {jnp.dtype(expected)}


def test_the_interpreter_reports_a_race(kernels, capsys):
    from callwright.kernels_pallas.common.mosaic import launch

    def write(block, _, out_ref):
        out_ref[0] = block

    options = kernels.fused["moe"].run.keywords
    if "interpret" not in options:
        pytest.skip("a real GPU detects nothing")
    output = jax.ShapeDtypeStruct((1,), jnp.int32)
    try:
        np.asarray(launch("race", [(2, write)], (), output, **options))
    except jax.errors.JaxRuntimeError as error:  # jax 0.11.2 only prints it
        print(error)
    assert "RACE DETECTED" in capsys.readouterr().out
