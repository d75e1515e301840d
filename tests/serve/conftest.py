"""One tiny engine for the tests of everything above it, and servers around it."""

import contextlib

import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import write_checkpoint
from tests.engines import start_engine
from tests.fixtures.templates import MINIMAL as TEMPLATE
from tests.scripted import SCRIPT
from tests.servers import serving
from tests.vocabularies import write_qwen_tokenizer


@pytest.fixture(scope="session")
def qwen_tokenizer(shared, tmp_path_factory):
    return write_qwen_tokenizer(shared / "qwen" / "tokenizer", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def async_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    # These tests run tens of thousands of steps, so the model is as small as can be.
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_checkpoint(folder, template=TEMPLATE, max_position_embeddings=65536, **sizes)
    options = EngineOptions(dtype="float32", max_batch=4, step_tokens=256, max_context=49152)
    async_engine = AsyncEngine(start_engine(folder, options, [4, 32, 256], processors=[SCRIPT]))
    yield async_engine
    async_engine.stop()


@pytest.fixture(scope="session")
def serve(async_engine):
    """Starts a server with these options for its prompts, and returns its URL."""
    with contextlib.ExitStack() as stack:
        urls = {}

        def start(**options):
            if (key := repr(options)) not in urls:
                app = create_app()
                prompts = PromptBuilder(async_engine.engine.checkpoint, **options)
                app.state.service = Service(async_engine, prompts, 0)
                urls[key] = stack.enter_context(serving(app))
            return urls[key]

        yield start
