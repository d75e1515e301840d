"""Start-up tells the truth about the device."""

import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from callwright.serve.engine import Engine
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.startup_errors import StartupError
from tests.model.gguf_files import TINY

CAUSE = "CUDA driver version is insufficient for CUDA runtime version"
SERVE = "import sys; from callwright.serve.cli import main; sys.exit(main())"
JOIN = """
import jax
from callwright.serve.engine.runner.hosts import joined
from callwright.serve.options import HostOptions
with joined(HostOptions(coordinator="{address}")):
    print(jax.config.values["jax_cuda_visible_devices"])
"""


def run(code, *arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | variables
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.mark.parametrize(
    ("asked", "is_joined"), [("", False), ("cpu", False), ("cuda", False), ("cuda,cpu", True)]
)
def test_a_gpu_plugin_that_fails_stops_the_server_unless_the_cpu_was_asked_for(
    tmp_path, asked, is_joined
):
    (tmp_path / "broken.py").write_text(f"def initialize(): raise RuntimeError({CAUSE!r})")
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = broken\n")
    hosts = [f"--coordinator={free_address()}", "--num-processes=1", "--process-id=0"] * is_joined
    flags = "serve", tmp_path / "absent.gguf", "--port=0", "--log-format=json", *hosts
    done = run(SERVE, *flags, PYTHONPATH=str(tmp_path), JAX_PLATFORMS=asked)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    wanted = (
        ["absent.gguf is missing"] if asked == "cpu" else [CAUSE, "[cuda12]", "JAX_PLATFORMS=cpu"]
    )
    message = json.loads(done.stderr.splitlines()[-1])["message"]
    assert [words for words in wanted if words not in message] == []


@pytest.mark.parametrize(("tasks", "visible"), [("1(x2)", "all"), ("4", "0")])
def test_under_slurm_a_lone_process_takes_all_of_its_hosts_gpus(tasks, visible):
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": "1", "PROCID": "0"}
    slurm |= {"LOCALID": "0", "STEP_TASKS_PER_NODE": tasks}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    done = run(JOIN.format(address=free_address()), JAX_PLATFORMS="cpu", **variables)
    assert done.stdout.split()[-1:] == [visible], done.stderr


def test_a_step_that_fails_to_compile_gives_a_message(monkeypatch):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError("INTERNAL: ptxas exited\nwith 255")

    monkeypatch.setattr(ModelRunner, "forward", fail)
    with pytest.raises(StartupError, match=r"ptxas exited with 255\. Try --kernels xla"):
        Engine(TINY)


def test_plan_takes_a_gguf_file_and_answers_without_a_compiler():
    made = json.loads(run(SERVE, "plan", TINY, "--target=v5p-8", "--json").stdout)
    assert (made["target"], made["fits"], made["quantizations"]) == ("v5p-8", True, [])
    assert "v5p" in made["not_compiled"]
    assert made["memory_per_chip"]["decode_step"] is None
