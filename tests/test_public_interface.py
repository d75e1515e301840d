"""What an earlier release made public keeps working. `serve/api/test_interface.py` has the rest."""

import importlib
import operator
import pkgutil
import re
from pathlib import Path

import pytest

from callwright.serve.cli.commands import _parser
from callwright.toolcalls.events import Code
from tests.interface import PINNED, fields_of, flags_of, parameters_of

ROOT = Path(__file__).parents[1]
FOLDERS = ("kernels_pallas", "model", "sampling", "toolcalls", "serve")


def positional(parameters):
    return parameters[: parameters.index("*")] if "*" in parameters else parameters


def breaches(before, now):
    """The parameters that would break a caller: lost, moved, changed, or new and required."""
    was_required = {one for one in before if "=" not in one}
    now = [name if (name := one.partition("=")[0]) in was_required else one for one in now]
    moved = [
        one for place, one in enumerate(positional(before)) if positional(now)[place:][:1] != [one]
    ]
    lost = [one for one in before if one not in (*now, "*", *moved)]
    return moved + lost + [one for one in now if one not in before and not {"=", "*"} & set(one)]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (["a", "b=1", "*", "c=2", "d=3"], []),
        (["a=0", "b=1", "c=2"], []),
        (["b=1", "a", "*", "c=2"], ["a", "b=1"]),
        (["a", "*", "b=1", "c=2"], ["b=1"]),
        (["a", "b=1", "*", "c=3"], ["c=2"]),
        (["a", "b=1", "*", "c=2", "d"], ["d"]),
    ],
)
def test_which_changes_of_a_signature_break_a_caller(now, expected):
    assert breaches(["a", "b=1", "*", "c=2"], now) == expected


@pytest.mark.parametrize("name", PINNED["names"])
def test_a_name_keeps_its_parameters_and_fields(name):
    pinned, value = PINNED["names"][name], pkgutil.resolve_name(name)
    module, exported = name.split(":")
    assert exported.partition(".")[0] in importlib.import_module(module).__all__
    if "parameters" in pinned:
        assert breaches(pinned["parameters"], parameters_of(value)) == []
    assert set(pinned.get("fields", ())) <= set(fields_of(value))
    assert [key for key in pinned.get("keys", ()) if key not in value] == []


def test_every_flag_keeps_its_default_and_its_choices(monkeypatch):
    for variable in ("API_KEY", "COORDINATOR", "NUM_PROCESSES", "PROCESS_ID"):
        monkeypatch.delenv(f"CALLWRIGHT_{variable}", raising=False)
    flags = flags_of(_parser())
    for name, pinned in PINNED["flags"].items():
        kept = [one for one in pinned["choices"] if one in flags[name]["choices"]]
        assert flags[name] | {"choices": kept} == pinned, name
    released = {name.split()[0] for name in PINNED["flags"]}
    added = (name for name in flags.keys() - PINNED["flags"].keys() if name.split()[0] in released)
    assert [name for name in added if flags[name]["required"]] == []


def test_every_diagnostic_keeps_its_code():
    assert set(PINNED["diagnostic_codes"]) <= set(Code)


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
