import json
import logging
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from callwright.serve.cli import main
from tests.checkpoints import edit_json, random_tokens, reference_logprobs, write_checkpoint
from tests.servers import COMMAND, launched


def run(*arguments, text=""):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)


def assert_refused(result, cause):
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def serve_here(capsys, monkeypatch, caplog):
    """Runs `callwright serve` in this process, which spares it seconds of imports. It must fail."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    caplog.set_level(logging.INFO, "callwright")  # so that the level is put back

    def refused(*arguments):
        status = main(["serve", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return refused


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, template="<tool_call><function=NAME>")


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["interpret", "interpret-gpu"])
def test_the_served_model_runs_through_the_pallas_kernels(folder, kernels):
    prompt = random_tokens(6)
    options = ["--dtype=float32", "--max-batch=1", "--step-tokens=2", "--max-context=64"]
    with launched(folder, f"--kernels={kernels}", *options) as url:
        report = httpx.get(f"{url}/props").json()["kernels"]
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=300).json()["choices"]

    assert {entry["implementation"] for entry in report.values()} == {kernels}
    expected = reference_logprobs(folder, prompt)[0][range(5), prompt[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(list(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--kernels=pallas", "need a TPU or an NVIDIA GPU"),
        ("--max-context=9999", "beyond this model's 2048"),
        ("--tensor-parallel=2", "The meshes that can: --tensor-parallel 1"),
        ("--coordinator=host-0", "HOST:PORT"),
        ("--max-batch=0", "--max-batch must be at least 1"),
        ("--tool-format=hermes_json", "contradicts the chat template"),
        ("--chat-template=absent.jinja", "absent.jinja"),
    ],
)
def test_a_bad_flag_is_explained(serve_here, folder, flag, cause):
    assert_refused(serve_here(folder, "--port=0", flag), cause)


def test_a_bad_checkpoint_or_port_is_explained(serve_here, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(serve_here(folder, "--port", taken.getsockname()[1]), "cannot listen")
    (folder / "model.safetensors").write_bytes(b"")
    assert_refused(run("serve", folder, "--port=0"), "model.safetensors is truncated")
    edit_json(folder / "config.json", model_type="mamba")
    assert_refused(serve_here(folder, "--port=0"), "unknown architecture")


def test_plan_names_its_targets_and_the_extra_that_it_lacks(folder):
    assert_refused(run("plan", folder, "--target=v6e-3"), "v6e-{1,4,8")
    answer = run("plan", folder, "--target=h100").stdout
    assert "from arithmetic, with nothing compiled: its compiler needs the [plan-gpu]" in answer


def test_parse_passes_the_shared_check(shared):
    check = [shared / "checks" / "parse_cases.py", shared / "toolcalls" / "cases.jsonl"]
    result = subprocess.run(
        [sys.executable, *check, COMMAND, "parse"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_parse_reports_a_bad_line_and_goes_on():
    result = run("parse", text='{"text": 1}\n\nnonsense\n{"text": "fine"}\n')
    first, second, third = map(json.loads, result.stdout.splitlines())
    assert_refused(result, "line 1: text")
    assert ("error" in first, "line 3" in second["error"], third["content"]) == (True, True, "fine")


@pytest.mark.parametrize(
    "content",
    [b"[{", b"", b"[\xff]", b"[" * 99_999, b"7", b"[7]", b"[{}]", b'[{"function": 7}]', None],
    ids=lambda content: repr(content)[:20],
)
def test_parse_names_a_faulty_file_of_tools(tmp_path, capsys, content):
    path = tmp_path / "tools.json"
    path.mkdir() if content is None else path.write_bytes(content)
    assert main(["parse", f"--tools={path}"]) == 1
    assert f"cannot read the tools in {path}: " in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"{% if", b"undefined_name\n{% if", b"1 / 0 # {% if", b"\xff"])
@pytest.mark.parametrize("flag", ["--chat-template={}", "--processor={}:X"])
def test_serve_names_a_faulty_file(serve_here, folder, flag, content):
    (path := folder / "faulty.py").write_bytes(content)
    assert_refused(serve_here(folder, "--port=0", flag.format(path)), str(path))


def test_parse_explains_one_pasted_output():
    result = run("parse", "--text", "--tool=ls", text="Sure.\n<tool_call>\n<=ls>\n</function>")
    assert "ls {}" in result.stdout
    assert "drifted_tag: read '<=ls>' as '<function=ls>'" in result.stdout


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("serve.cli", "jax"),
        ("toolcalls.history", "jax"),
        ("serve.engine.engine", "pydantic starlette uvicorn jinja2 jsonschema llguidance torch"),
    ],
)
def test_a_module_does_not_need_what_its_users_may_lack(module, unwanted):
    hide = f"import sys; sys.modules.update(dict.fromkeys({unwanted.split()}))"
    code = f"{hide}; import callwright.{module}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
