"""The real models as `serve` would deploy them, with abstract operands for their steps."""

import jax

from callwright.kernels_pallas.kernels import kernels_for
from callwright.model.drafting import DraftInputs
from callwright.model.parameters import bytes_per_device, parameters_of, parts_together
from callwright.model.step import Batch
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.batches import abstract_batch
from callwright.serve.engine.deployment import model_for
from callwright.serve.engine.limits import plan_limits
from callwright.serve.engine.programs import Programs

PLAIN, HYBRID, FLASH_NEXT = "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.8-Flash-Next.DERIVED"


def described(config, target, **options):
    """The model, its kernels and its limits."""
    options, platform = EngineOptions(**options), target.chip.platform
    model = model_for(config, None, options, target.count)
    kernels = kernels_for("xla" if options.kernels == "xla" else f"pallas-{platform}", platform)
    free = target.chip.memory - bytes_per_device(model)
    return model, kernels, plan_limits(model, kernels, options, free)


def forward_step(model, kernels, limits, mesh, tokens):
    programs, parameters = Programs(model, kernels, limits, mesh), parameters_of(model).values()
    weights = [jax.ShapeDtypeStruct(parts_together(p), p.get_value().dtype) for p in parameters]
    cache = jax.eval_shape(programs.empty_cache)
    return programs.forward, (weights, cache, abstract_batch(model, limits, tokens))


def draft_step(model, kernels, limits, mesh, tokens):
    _, (weights, cache, batch) = forward_step(model, kernels, limits, mesh, tokens)
    hidden = jax.ShapeDtypeStruct((tokens, model.config.hidden_size), "float32")
    places = batch.layout.positions if batch.images is None else batch.images.coordinates
    rows, length = batch.logit_tokens, jax.ShapeDtypeStruct((), "int32")
    inputs = DraftInputs(Batch(batch.tokens, batch.layout, rows), places, rows, length)
    return Programs(model, kernels, limits, mesh).draft, (weights, cache, hidden, inputs)
