"""The image and the manifests are linted, not run. Each linter must also refuse a broken file."""

import json
import math
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from callwright.serve.cli.commands import parse_arguments
from tests.deploy.inference_pool_schema import INFERENCE_POOL
from tests.deploy.programs import ROOT, program

HADOLINT = ["hadolint", "--failure-threshold=style"]
VALIDATE = ["kubernetes-validate", "--strict", "--kubernetes-version=1.32"]
NPM_SCHEMAS = {"gateway.networking.k8s.io/v1": "gateway-api", "networking.gke.io/v1": "gke"}
MANIFESTS = sorted((ROOT / "deploy").glob("*.yaml"))


def lint(linter, path):
    command = [program(linter[0]), *linter[1:], path]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def resources(path, kind=None):
    documents = yaml.safe_load_all(path.read_text())
    flat = (one for document in documents for one in document.get("items", [document]))
    return [one for one in flat if kind in (None, one["kind"])]


def faults_in(resource, folder):
    """By the schema of whichever project defines its kind."""
    group = resource["apiVersion"]
    if group == "inference.networking.k8s.io/v1":
        return [one.message for one in Draft202012Validator(INFERENCE_POOL).iter_errors(resource)]
    if package := NPM_SCHEMAS.get(group):
        kind, module = resource["kind"], f"@kubernetes-models/{package}/{group}"
        check = f"import {{{kind}}} from '{module}'; new {kind}({json.dumps(resource)}).validate()"
        tools = Path(program("hadolint")).parents[1]
        node = [program("node"), "--input-type=module", "--eval", check]
        return subprocess.run(node, cwd=tools, capture_output=True, text=True).stderr.splitlines()
    (folder / "one.yaml").write_text(json.dumps(resource))
    result = lint(VALIDATE, folder / "one.yaml")
    # A kind with no schema gets only a warning.
    return [] if result.returncode == 0 and " passed for " in result.stdout else [result.stdout]


def test_the_dockerfile_passes():
    result = lint(HADOLINT, ROOT / "Dockerfile")
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_a_manifest_passes(path, tmp_path):
    assert [fault for one in resources(path) for fault in faults_in(one, tmp_path)] == []


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("USER 1000", "USER root", "DL3002"), (":3.13-slim-bookworm", "", "DL3006")],
)
def test_a_broken_dockerfile_fails(tmp_path, right, wrong, complaint):
    (tmp_path / "Dockerfile").write_text((ROOT / "Dockerfile").read_text().replace(right, wrong))
    result = lint(HADOLINT, tmp_path / "Dockerfile")
    assert result.returncode != 0
    assert complaint in result.stdout


@pytest.mark.parametrize(
    ("name", "kind", "right", "wrong", "complaint"),
    [
        ("tpu", "StatefulSet", "failureThreshold", "failureTreshold", "failureTreshold"),
        ("gpu", "Deployment", "replicas: 2", "replicas: two", "'two'"),
        ("inference-pool", "InferencePool", "FailOpen", "Open", "'Open'"),
        ("inference-pool", "HTTPRoute", "PathPrefix", "Prefix", "path/type"),
        ("inference-pool", "GCPBackendPolicy", "3600", "long", "timeoutSec"),
    ],
)
def test_a_broken_manifest_fails(tmp_path, name, kind, right, wrong, complaint):
    broken = tmp_path / "broken.yaml"
    broken.write_text((ROOT / f"deploy/{name}.yaml").read_text().replace(right, wrong))
    assert complaint in "".join(faults_in(resources(broken, kind)[0], tmp_path))


def test_the_build_context_has_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]]
    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


def test_each_slice_is_described_alike_everywhere():
    """No schema relates these fields, and a slice whose hosts disagree only hangs."""
    slices = resources(ROOT / "deploy/tpu.yaml", "StatefulSet")
    headless, front = resources(ROOT / "deploy/tpu.yaml", "Service")
    assert len(slices) > 1
    assert front["spec"]["selector"]["apps.kubernetes.io/pod-index"] == "0"
    for hosts in slices:
        count, template = hosts["spec"]["replicas"], hosts["spec"]["template"]
        (container,), label = (
            template["spec"]["containers"],
            template["metadata"]["labels"]["slice"],
        )
        settings = {
            e["name"]: e.get("value", "").replace("$(SLICE)", label) for e in container["env"]
        }
        pods = [f"{hosts['metadata']['name']}-{index}" for index in range(count)]
        names = [f"{name}.{headless['metadata']['name']}" for name in pods]
        topology = template["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
        chips = container["resources"]["limits"]["google.com/tpu"]

        assert math.prod(map(int, topology.split("x"))) == count * chips
        assert hosts["spec"]["serviceName"] == headless["metadata"]["name"]
        assert settings["TPU_WORKER_HOSTNAMES"].split(",") == names
        assert settings["CALLWRIGHT_COORDINATOR"].startswith(f"{names[0]}:")
        assert settings["CALLWRIGHT_NUM_PROCESSES"] == str(count)


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_server_has_its_secrets_its_flags_and_time_to_drain(name):
    pod = resources(ROOT / f"deploy/{name}.yaml")[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    secrets = {
        one["name"] for one in container["env"] if "secretKeyRef" in one.get("valueFrom", {})
    }
    flags = parse_arguments(container["args"])
    _, sleep = container["lifecycle"]["preStop"]["exec"]["command"]

    assert secrets == {"CALLWRIGHT_API_KEY", "CALLWRIGHT_RESPONSE_STORE"}
    assert flags.public_metrics
    assert pod["terminationGracePeriodSeconds"] > int(sleep) + flags.drain_timeout


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_no_deployment_is_a_single_point_of_failure(path):
    for deployment in resources(path, "Deployment"):
        spec = deployment["spec"]
        (spread,) = spec["template"]["spec"]["topologySpreadConstraints"]
        assert min(spec["replicas"], spread["minDomains"]) > 1
        assert spread["labelSelector"] == spec["selector"]
        budgets = [one["spec"]["selector"] for one in resources(path, "PodDisruptionBudget")]
        pools = [one["spec"]["endpointPickerRef"] for one in resources(path, "InferencePool")]
        assert spec["selector"] in budgets or pools[0]["failureMode"] == "FailOpen"


def test_the_pool_leads_to_the_replicas_and_to_its_picker():
    path = ROOT / "deploy/inference-pool.yaml"
    (pool,), (picker,) = resources(path, "InferencePool"), resources(path, "Service")
    replicas = resources(ROOT / "deploy/gpu.yaml")[0]["spec"]
    (port,) = replicas["template"]["spec"]["containers"][0]["ports"]
    reference = pool["spec"]["endpointPickerRef"]
    assert pool["spec"]["selector"] == replicas["selector"]
    assert pool["spec"]["targetPorts"] == [{"number": port["containerPort"]}]
    assert reference["name"] == picker["metadata"]["name"]
    assert reference["port"]["number"] == picker["spec"]["ports"][0]["port"]
