"""Headless Chromium, and a server whose model says what it is told to."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from callwright.model.checkpoint.files import Checkpoint
from callwright.serve.tokenizer import tokenizer_of
from examples import early_stopping
from tests import scripted
from tests.browser.actions import KEY
from tests.checkpoints import write_checkpoint
from tests.conftest import unavailable
from tests.servers import launched

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} <tool_call><function=NAME>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}"
)


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or unavailable("needs chromium on PATH")
    # It resolves no name, so neither the page nor the browser itself can reach beyond loopback.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*flags, "--disable-quic"])


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 32768}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", template=TEMPLATE, **sizes)


@pytest.fixture(scope="session")
def url(browser, model):
    flags = ["--max-batch=1", "--max-queue=1", "--step-tokens=4", "--dtype=float32"]
    script = f"--processor={scripted.__file__}:SCRIPT"
    flags.append(f"--processor={early_stopping.__file__}:CONFIDENCE")
    with launched(model, *flags, script, f"--api-key={KEY}") as url:
        yield url


@pytest.fixture
def page(browser, url):
    """Every test also shows that the page throws nothing, and asks for nothing from elsewhere."""
    with browser.new_context(has_touch=True) as context:
        page, errors, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        yield page
    assert errors == []
    assert set(asked) <= {f"{url}/", f"{url}/props", f"{url}/v1/chat/completions"}


@pytest.fixture
def script(page, model):
    """Enters the key. The function sets the model's next text, and returns the bodies sent."""
    tokenizer, bodies, added = tokenizer_of(Checkpoint(model)), [], {}

    def add_fields(route):
        bodies.append(route.request.post_data_json)
        processors = bodies[-1].get("processors", {}) | added.get("processors", {})
        route.continue_(post_data=bodies[-1] | added | {"processors": processors})

    def say(text, is_endless=False, **fields):
        added.clear()
        added.update(fields, processors=scripted.wanting(tokenizer, text))
        if is_endless:
            added["processors"]["script"]["tokens"].pop()  # the end token
        return bodies

    page.route("**/chat/completions", add_fields)
    page.get_by_label("API key").fill(KEY)
    return say
