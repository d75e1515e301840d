"""Real agents read a file through the server. Run these with `make test-clients`.

The model is tiny and random. A processor makes it want the call, and then the answer, which it can
know only if the client ran the call and sent back the result.
"""

import dataclasses
import json
import os
import secrets
import socket
import subprocess

import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import Engine, EngineOptions
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.prompts import PromptBuilder
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.checkpoints import write_checkpoint
from tests.scripted import SCRIPT, wanting
from tests.servers import serving
from tests.vocabularies import write_qwen_tokenizer

THOUGHT = "The file should be read first."
QUESTION = "What does the file a.txt say?"


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the clients could get out"
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, vocab_size=151936, eos_token_id=151645, max_position_embeddings=65536)
    write_qwen_tokenizer(shared / "qwen" / "tokenizer", folder)
    engine = Engine(folder, EngineOptions(dtype="float32", max_batch=2), processors=[SCRIPT])
    prompts = PromptBuilder(
        engine.checkpoint, chat_template=shared / "qwen/templates/Qwen3.6.jinja"
    )
    app, async_engine = create_app(), AsyncEngine(engine)
    app.state.service = Service(async_engine, prompts, 0)
    with serving(app) as url:
        yield url, engine
    async_engine.stop()


@pytest.fixture
def converse(server, tmp_path, monkeypatch):
    """Runs a client in an empty home, and checks that it finishes the round trip."""
    engine, secret, prompts = server[1], secrets.token_hex(8), []
    submit = engine.submit
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text(f"{secret}\n")

    def run(command, call, environment):
        def scripted(request):
            prompts.append(prompt := engine.tokenizer.decode(request.prompt))
            text = f"It says {secret}." if secret in prompt else "A title"
            if secret not in prompt and "<tools>" in prompt:
                text = QWEN_XML.write([call])
            text = f"{THOUGHT}\n</think>\n\n" * prompt.endswith("<think>\n") + text
            sampling = dataclasses.replace(
                request.sampling, processors=wanting(engine.tokenizer, text)
            )
            return submit(dataclasses.replace(request, sampling=sampling))

        monkeypatch.setattr(engine, "submit", scripted)
        environment |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        result = subprocess.run(
            command,
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert f"It says {secret}." in result.stdout, result.stderr
        assert result.returncode == 0
        return next(prompt for prompt in prompts if secret in prompt)

    return run


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("qwen", Call("exec_command", {"cmd": "cat a.txt"})),
        # This name makes Codex send its tools as an input item, with a custom tool for all work.
        (
            "gpt-6.2-sol",
            Call("exec", {"input": 'text(await tools.exec_command({cmd: "cat a.txt"}))'}),
        ),
    ],
    ids=["function", "custom tool"],
)
def test_codex(server, converse, tmp_path, model, call):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(f"""
        model = "{model}"
        model_provider = "callwright"
        model_context_window = 65536
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [model_providers.callwright]
        name = "Callwright"
        base_url = "{server[0]}/v1"
        wire_api = "responses"
    """)
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=danger-full-access", QUESTION]
    assert THOUGHT in converse(command, call, {})


def test_claude_code(server, converse, tmp_path):
    environment = {
        "ANTHROPIC_BASE_URL": server[0],
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "qwen",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
    }
    call = Call("Read", {"file_path": str(tmp_path / "project" / "a.txt")})
    assert THOUGHT in converse(["claude", "--print", QUESTION], call, environment)


@pytest.mark.parametrize("package", ["openai-compatible", "openai", "anthropic"])
def test_opencode(server, converse, tmp_path, package):
    provider = {
        "npm": f"@ai-sdk/{package}",
        "options": {"baseURL": f"{server[0]}/v1", "apiKey": "none"},
        "models": {"qwen": {"limit": {"context": 65536, "output": 8192}}},
    }
    config = {"model": "callwright/qwen", "provider": {"callwright": provider}, "share": "disabled"}
    (tmp_path / "project" / "opencode.json").write_text(json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    call = Call("read", {"filePath": str(tmp_path / "project" / "a.txt")})
    converse(["opencode", "run", QUESTION], call, environment)


def test_qwen_code(server, converse, tmp_path):
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    (tmp_path / ".qwen").mkdir()
    (tmp_path / ".qwen" / "settings.json").write_text(json.dumps(settings))
    environment = {
        "OPENAI_BASE_URL": f"{server[0]}/v1",
        "OPENAI_API_KEY": "none",
        "OPENAI_MODEL": "qwen",
    }
    call = Call("read_file", {"file_path": str(tmp_path / "project" / "a.txt")})
    assert THOUGHT in converse(["qwen", QUESTION], call, environment)
