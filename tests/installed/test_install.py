"""Installs outside the checkout, on the oldest Python, and serves there."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.checkpoints import random_tokens, reference_logprobs, write_checkpoint
from tests.servers import WEATHER, client_for, launched

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("kernels_pallas", "model", "sampling", "serve", "toolcalls")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(run(ROOT / "scripts" / "python", "11", "11"), "-m", "venv", folder)
    return folder


def files_of(root):
    """Modules, and the files beside them, such as the playground's page and `py.typed`."""
    paths = (path for source in SOURCES for path in (root / source).rglob("[!.]*.*"))
    return {path.relative_to(root) for path in paths if path.suffix != ".pyc"}


def install(environment, requirement):
    pip = [environment / "bin" / "python", "-m", "pip", "--quiet"]
    run(*pip, "uninstall", "--yes", "callwright")
    run(*pip, "install", requirement)
    return environment / "bin" / "callwright"


def test_a_wheel_holds_every_file_and_serves_the_default_model(environment, granite, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    command = install(environment, next(tmp_path.glob("*.whl")))

    package = next(environment.glob("lib/*/site-packages/callwright"))
    assert files_of(package) == files_of(ROOT)

    (tmp_path / "model.py").write_text("raise SystemExit('a user module shadows ours')")
    with launched(command=command, cwd=tmp_path) as url:
        reply = client_for(url).chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "What is the weather in Porto?"}],
            tools=[WEATHER],
            temperature=0,
        )
        assert "<title>Callwright</title>" in httpx.get(url).text
    assert reply.choices[0].message.tool_calls[0].function.name == "get_weather"


def test_a_git_url_installs_and_matches_transformers(environment, tmp_path):
    command = install(environment, f"git+{ROOT.as_uri()}")
    folder, prompt = write_checkpoint(tmp_path / "model"), random_tokens(40)
    with launched(
        folder, "--dtype=float32", "--step-tokens=16", command=command, cwd=tmp_path
    ) as url:
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = httpx.post(f"{url}/v1/completions", json=body).json()["choices"]
    expected = reference_logprobs(folder, prompt)[0][range(39), prompt[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(list(expected), abs=1e-3)
