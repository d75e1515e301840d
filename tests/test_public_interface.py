"""The directions of imports, and the names that later releases must keep."""

import ast
import importlib
import operator
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("kernels_pallas", "model", "sampling", "toolcalls", "serve")
HTTP = ("starlette", "uvicorn", "pydantic", "prometheus_client", "serve.api")
REFERENCES = ("torch", "transformers", "tests", "benchmarks")

# For each package, what none of its files may import, even inside a function.
FORBIDDEN = {
    "kernels_pallas": ("model", "sampling", "toolcalls", "serve", "flax", "llguidance", *HTTP),
    "model": ("sampling", "toolcalls", "serve", "llguidance", *HTTP),
    "sampling": ("kernels_pallas", "model", "toolcalls", "serve", "flax", *HTTP),
    "toolcalls": ("kernels_pallas", "model", "sampling", "serve", "jax", "numpy", "flax", *HTTP),
    "serve": (),
    "serve.engine": ("toolcalls", "serve.prompts", "serve.constraints", "llguidance", *HTTP),
    "serve.constraints": ("serve.prompts", *HTTP),
    "serve.prompts": HTTP,
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_go_one_way(package):
    forbidden = tuple(f"{name}." for name in (*FORBIDDEN[package], *REFERENCES))
    imports = [
        (str(path.relative_to(ROOT)), name)
        for path in ROOT.joinpath(*package.split(".")).rglob("*.py")
        for name in imports_of(path)
    ]
    assert any(name.partition(".")[0] not in sys.stdlib_module_names for _, name in imports)
    assert [
        (path, name)
        for path, name in imports
        if f"{name.removeprefix('callwright.')}.".startswith(forbidden)
    ] == []


def test_the_manual_lists_exactly_the_exported_names():
    manual = (ROOT / "docs" / "python.md").read_text()
    listed = {
        module: sorted(re.findall(r"`(\w+)`", names))
        for module, names in re.findall(r"^\| `(callwright[\w.]+)` \|(.*)", manual, re.MULTILINE)
    }
    exporting = (
        ".".join(["callwright", *path.parent.relative_to(ROOT).parts])
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("__init__.py")
        if "__all__" in path.read_text()
    )
    modules = {name: importlib.import_module(name) for name in exporting}
    assert listed == {name: sorted(module.__all__) for name, module in modules.items()}
    for module in modules.values():
        operator.attrgetter(*module.__all__)(module)
