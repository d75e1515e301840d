"""The image and the manifests are linted, not run. Each linter must also refuse a broken file."""

import re
import subprocess
import tomllib

import pytest
import yaml

from tests.deploy.programs import ROOT, program

HADOLINT = ["hadolint", "--failure-threshold=style"]
VALIDATE = ["kubernetes-validate", "--strict", "--kubernetes-version=1.32"]
MANIFESTS = sorted((ROOT / "deploy").glob("*.yaml"))


def lint(linter, path):
    command = [program(linter[0]), *linter[1:], path]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def resources(path):
    return list(yaml.safe_load_all(path.read_text()))


def test_the_dockerfile_passes():
    result = lint(HADOLINT, ROOT / "Dockerfile")
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_a_manifest_passes(path):
    result = lint(VALIDATE, path)
    assert result.returncode == 0, result.stdout
    # A kind with no schema gets only a warning.
    assert result.stdout.count(" passed for ") == len(resources(path)), result.stdout


@pytest.mark.parametrize(
    ("linter", "name", "right", "wrong", "complaint"),
    [
        (HADOLINT, "Dockerfile", "USER 1000", "USER root", "DL3002"),
        (HADOLINT, "Dockerfile", ":3.13-slim-bookworm", "", "DL3006"),
        (VALIDATE, "deploy/tpu.yaml", "failureThreshold", "failureTreshold", "failureTreshold"),
        (VALIDATE, "deploy/gpu.yaml", "replicas: 2", "replicas: two", "'two'"),
    ],
    ids=["root", "untagged", "misspelt", "mistyped"],
)
def test_a_broken_file_fails(tmp_path, linter, name, right, wrong, complaint):
    broken = tmp_path / (ROOT / name).name
    broken.write_text((ROOT / name).read_text().replace(right, wrong))
    result = lint(linter, broken)
    assert result.returncode != 0
    assert complaint in result.stdout


def test_the_build_context_has_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]]
    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


def test_the_slice_is_described_alike_everywhere():
    """No schema relates these fields, and a slice whose hosts disagree only hangs."""
    hosts, headless, front = resources(ROOT / "deploy/tpu.yaml")
    count, pod = hosts["spec"]["replicas"], hosts["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = {entry["name"]: entry.get("value") for entry in container["env"]}
    pods = [f"{hosts['metadata']['name']}-{index}" for index in range(count)]
    names = [f"{name}.{headless['metadata']['name']}" for name in pods]
    rows, columns = map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x"))

    assert rows * columns == count * container["resources"]["limits"]["google.com/tpu"]
    assert hosts["spec"]["serviceName"] == headless["metadata"]["name"]
    assert settings["TPU_WORKER_HOSTNAMES"].split(",") == names
    assert settings["CALLWRIGHT_COORDINATOR"].startswith(f"{names[0]}:")
    assert settings["CALLWRIGHT_NUM_PROCESSES"] == str(count)
    assert list(front["spec"]["selector"].values()) == [pods[0]]


@pytest.mark.parametrize(("name", "sleeps_first"), [("gpu", True), ("tpu", False)])
def test_a_server_has_its_key_and_time_to_drain(name, sleeps_first):
    """On a slice, it is the other hosts that sleep, while the first one drains."""
    pod = resources(ROOT / f"deploy/{name}.yaml")[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (key,) = (entry for entry in container["env"] if entry["name"] == "CALLWRIGHT_API_KEY")
    drain = int(re.search(r"--drain-timeout=(\d+)", " ".join(container["args"]))[1])
    hook = " ".join(container["lifecycle"]["preStop"]["exec"]["command"])
    sleep = int(re.search(r"sleep (\d+)", hook)[1])

    assert "secretKeyRef" in key["valueFrom"]
    assert sleeps_first or sleep > drain
    assert pod["terminationGracePeriodSeconds"] > sleep + drain * sleeps_first
