"""The real models as `serve` would deploy them, with abstract operands for their steps."""

import dataclasses

from callwright.kernels_pallas.registry import kernels_for, with_options
from callwright.model.sharding.parameters import bytes_per_device
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.engine.runner.limits import plan_limits
from callwright.serve.engine.runner.programs import ModelPrograms

PLAIN, HYBRID, FLASH_NEXT = "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.8-Flash-Next.DERIVED"


def as_q4_k_m(config):
    """The config of a Qwen3 MoE's GGUF file, with the types that llama-quantize gives it."""
    count, types = config["num_hidden_layers"], {"model.embed_tokens": "Q4_K", "lm_head": "Q6_K"}
    for layer in range(count):
        is_finer = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
        modules = [f"self_attn.{one}_proj" for one in "qkvo"]
        modules += [f"mlp.experts.0.{one}_proj" for one in ("gate", "up", "down")]
        for module in modules:
            is_wide = is_finer and module.endswith(("v_proj", "down_proj"))
            types[f"model.layers.{layer}.{module}"] = "Q6_K" if is_wide else "Q4_K"
    return config | {"gguf_types": types}


def described(config, target, **options):
    """The model, its kernels and its limits."""
    options, platform = EngineOptions(**options), target.chip.platform
    model = abstract_model(config, None, options, target.count)
    kernels = kernels_for("xla" if options.kernels == "xla" else f"pallas-{platform}", platform)
    if options.kernels != "xla":
        prefill = with_options(kernels.grouped_matmul, quantize_x=True)
        kernels = dataclasses.replace(kernels, prefill_matmul=prefill)
    free = target.chip.memory - bytes_per_device(model)
    return model, kernels, plan_limits(model, kernels, options, free)


def forward_step(model, kernels, limits, mesh, tokens):
    programs = ModelPrograms(model, kernels, limits, mesh)
    return programs.forward, programs.forward_operands(tokens)


def draft_step(model, kernels, limits, mesh, tokens):
    programs = ModelPrograms(model, kernels, limits, mesh)
    return programs.draft, programs.draft_operands(tokens)
