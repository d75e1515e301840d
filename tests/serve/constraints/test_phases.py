"""The phase before each character of a reply."""

import functools
import itertools

import pytest

from callwright.serve.constraints.phases import PhaseTracker
from callwright.toolcalls import DIALECTS, Call, Parser, Toolbox

TOOLS = Toolbox([{"name": "get_tide", "parameters": {"properties": {"a": {}, "b": {}}}}])
TRICKY = 'say "name": {<function=x>, '


@pytest.mark.parametrize("constrained", ["nothing", "calls"])
@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_a_reply_with_reasoning_prose_and_two_calls(dialect, constrained):
    calls = [
        Call("get_tide", {"a": TRICKY, "b": [1, {"c": "é"}]}),
        Call("get_tide", {"a": "Porto"}),
    ]
    text = f"Hmm.\n</think>\n\nLet me see.\n{dialect.write(calls)}"
    options = {"starts_in_reasoning": True, "constrained": constrained}
    tracker, phases = PhaseTracker(functools.partial(Parser, TOOLS, dialect, **options)), []
    for byte in text.encode():
        phases.append((tracker.phase.name, byte))
        tracker.push(bytes([byte]))
    runs = [
        (name, bytes(byte for _, byte in run).decode())
        for name, run in itertools.groupby(phases, lambda one: one[0])
    ]

    def texts(phase):
        return [run for name, run in runs if name == phase]

    assert texts("REASONING")[0].startswith("Hmm.")
    assert "Let me see." in texts("PROSE")[0]
    assert [one.strip(' ">') for one in texts("NAME")] == ["get_tide"] * 2
    first, second, third = texts("VALUE")
    assert ("<function=x>" in first, '{"c": "é"}]' in second, "Porto" in third) == (True,) * 3
    assert tracker.phase.name == "PROSE"
