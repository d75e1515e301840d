"""One hybrid MoE with every research feature on. No test may compile a step, or leak a page."""

import jax
import pytest

from callwright.sampling import ByProcessor, Processor, Result, Span
from callwright.serve.engine import EngineOptions
from callwright.serve.prompts import PromptBuilder
from examples.early_stopping import CONFIDENCE
from examples.guidance import GUIDANCE
from examples.gumbel_watermark import GUMBEL
from examples.no_repeat_ngram import NO_REPEAT
from tests.checkpoints import reference_model, write_checkpoint
from tests.engines import start_engine
from tests.fixtures.templates import template_path
from tests.scripted import SCRIPT

STEPS = "forward", "sample_slots", "score", "copy_entry", "hold_logits", "fill_slot"


def _probe(logits, context):
    values = {
        "phase": context.phase,
        "position": context.position,
        "last": context.last(1)[0],
        "first": context.tokens[0],
        "noise": jax.random.uniform(context.key),
        "hidden": context.hidden[3],
    }
    is_due = context.output_length == context.settings["at"]
    return Result(values=values, span=is_due, token=context.settings["token"])


PROBE = Processor(
    name="probe",
    settings={"at": -1, "token": -1},
    step=_probe,
    hidden_layer=1,
    spans=lambda *_: [Span([7, 8, 9], ByProcessor("probe"))],
)


@pytest.fixture(scope="session")
def research_engine(tmp_path_factory):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    template = "{% set reasons = True %}" + template_path("qwen_xml").read_text()
    folder = tmp_path_factory.mktemp("research")
    write_checkpoint(folder, "qwen3_5_moe_text", template=template, **kinds)
    sizes = {"max_batch": 8, "step_tokens": 64, "cache_tokens": 4096, "max_context": 2048}
    options = EngineOptions(dtype="float32", max_loras=2, lora_rank=4, lora_expert_rank=4, **sizes)
    processors = [SCRIPT, NO_REPEAT, GUIDANCE, PROBE, CONFIDENCE, GUMBEL]
    return start_engine(folder, options, [8, 64], processors=processors)


@pytest.fixture
def engine(research_engine):
    compiled = []

    def listen(event, *_, fun_name="", **__):
        compiled.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield research_engine
    research_engine._loop.async_scheduling = False
    jax.jit(lambda x: x + len(compiled))(0)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled, "the listener hears nothing"
    assert [name for name in compiled if any(step in name for step in STEPS)] == []
    assert research_engine.is_idle
    assert research_engine.scheduler.used_pages == 0


@pytest.fixture(scope="session")
def reference(research_engine):
    return reference_model(research_engine.checkpoint.folder)


@pytest.fixture(scope="session")
def prompts(research_engine):
    return PromptBuilder(research_engine.checkpoint)
