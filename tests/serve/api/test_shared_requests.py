"""The troublesome requests in ../shared/requests, judged by the runner that comes with them."""

import importlib.util
import json
import shutil

import pytest
import tokenizers

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import start_engine
from tests.scripted import SCRIPT
from tests.serve.api.replies import whole_reply
from tests.servers import HTTP, serving

pytestmark = pytest.mark.slow

TEMPLATES = {"xml": "Qwen3.6", "json": "Qwen3", "vision": "Qwen3-VL-Instruct"}
MARKERS = {"vision_start": 151652, "vision_end": 151653, "image": 151655, "video": 151656}


@pytest.fixture(scope="module")
def qwen_engine(qwen_tokenizer, tmp_path_factory):
    """One model for all three dialects. The cases count tokens, so it has Qwen's vocabulary."""
    folder = tmp_path_factory.mktemp("cases")
    write_checkpoint(folder, "qwen3_vl_moe", vocab_size=151936, eos_token_id=151645)
    shutil.copytree(qwen_tokenizer, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **{f"{name}_token_id": i for name, i in MARKERS.items()})
    options = EngineOptions(
        dtype="float32", max_batch=1, step_tokens=128, cache_tokens=2048, image_tokens=80
    )
    engine = AsyncEngine(start_engine(folder, options, [1, 128], processors=[SCRIPT]))
    yield engine
    engine.stop()


@pytest.fixture(scope="module")
def runner(shared):
    spec = importlib.util.spec_from_file_location("runner", shared / "checks" / "request_cases.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def tokenizer(qwen_tokenizer):
    return tokenizers.Tokenizer.from_file(str(qwen_tokenizer / "tokenizer.json"))


@pytest.mark.parametrize("dialect", TEMPLATES)
def test_every_case_is_right_whole_and_streamed(
    shared, templates, qwen_engine, runner, tokenizer, monkeypatch, dialect
):
    lines = (shared / "requests" / "cases.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["dialect"] == dialect]
    app, engine, template = create_app(), qwen_engine.engine, templates(TEMPLATES[dialect])
    prompts = PromptBuilder(engine.checkpoint, engine.options, chat_template=template)
    app.state.service = Service(qwen_engine, prompts, 0)

    def post_streamed(address, body):
        response = HTTP.post(address, json=body | {"stream": True})
        if response.is_error:
            return response.status_code, {"error": response.text}
        return 200, whole_reply(response.url.path, response)

    with serving(app) as url:
        faults = {case["id"]: runner.run(url, tokenizer, case) for case in cases}
        monkeypatch.setattr(runner, "post", post_streamed)
        faults |= {f"{case['id']}, streamed": runner.run(url, tokenizer, case) for case in cases}
    assert cases
    assert not any(faults.values()), "\n".join(f"{k}: {v}" for k, v in faults.items() if v)
