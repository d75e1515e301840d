"""A hybrid MoE on the fused Hopper kernels, in the interpreter, behind the server."""

import json

import httpx
import openai
import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import EngineOptions, Request
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.prompts import PromptBuilder
from callwright.toolcalls import DIALECTS
from tests.backends import kernels_under_test
from tests.checkpoints import reference_model, write_checkpoint
from tests.engines import start_engine
from tests.serve.constraints.rig import function, required
from tests.serve.families.checks import largest_gap
from tests.servers import serving

TEMPLATE = "{% if tools %}{{ tools[0].function.name }}{% endif %}{{ messages[-1].content }}"
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@pytest.mark.slow
def test_a_forced_call_and_transformers_scores(request, tmp_path):
    kernels_under_test("gpu", request.config)  # for its skip
    folder = write_checkpoint(tmp_path, "qwen3_5_moe_text", template=TEMPLATE, **SMALL)
    limits = {"max_batch": 1, "step_tokens": 16, "max_context": 128, "cache_tokens": 128}
    options = EngineOptions(dtype="float32", kernels="interpret-gpu", **limits)
    engine = start_engine(folder, options, [1, 16])

    asked = Request([5, 6, 7, 8], max_tokens=2, ignore_eos=True, top_logprobs=5)
    assert largest_gap(reference_model(folder), asked, engine.generate([asked])[0]) < 1e-3

    app, async_engine = create_app(), AsyncEngine(engine)
    app.state.service = Service(
        async_engine, PromptBuilder(engine.checkpoint, tool_format=DIALECTS["hermes_json"]), 0
    )
    with serving(app) as url:
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Go"}],
            tools=[function("f", required(n={"enum": [1, 2]}), strict=True)],
            tool_choice={"type": "function", "function": {"name": "f"}},
            seed=0,
        )
        kernels = httpx.get(f"{url}/props").json()["kernels"]
    async_engine.stop()
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"n": 1}, {"n": 2})
    assert (
        kernels["moe"]["implementation"]
        == kernels["delta_net"]["implementation"]
        == "interpret-gpu"
    )
