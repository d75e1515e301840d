from pathlib import Path

import pytest

from callwright.serve.cli.plugins import load_dialect
from callwright.toolcalls.dialects import DIALECTS, detect_dialect
from callwright.toolcalls.events import Call, Code
from tests.toolcalls.helpers import codes_of, parse_both_ways

EXAMPLE = Path(__file__).parents[2] / "examples" / "pythonic_dialect.py"
PYTHONIC = load_dialect(f"{EXAMPLE}:PYTHONIC")
CALLS = [Call("get_tide", {"port": "Cork", "days": 2}), Call("list_jobs", {})]


@pytest.mark.parametrize("dialect", [*DIALECTS.values(), PYTHONIC], ids=lambda one: one.name)
def test_a_dialect_agrees_with_itself(dialect):
    text = dialect.write(CALLS)
    parsed = parse_both_ways(f"Sure.\n{text}", dialect=dialect)
    assert (parsed.content, parsed.calls, parsed.diagnostics) == ("Sure.", CALLS, [])
    assert text.startswith(dialect.begin_call("get_tide"))
    assert detect_dialect(text, [PYTHONIC]) is dialect


@pytest.mark.parametrize(
    ("text", "stopped", "code"),
    [
        ("<call>get_tide(((</call>", "eos", Code.MALFORMED_CALL),
        ("<call>get_tide(port={1, 2})</call>", "eos", Code.MALFORMED_CALL),
        ("<call>other()</call>", "eos", Code.UNKNOWN_TOOL),
        ("<call>list_jobs()", "eos", Code.MISSING_CLOSER),
        ("<call>list_jobs()", "length", Code.TRUNCATED_CALL),
    ],
)
def test_ones_own_dialect_gets_the_same_diagnostics(text, stopped, code):
    assert codes_of(parse_both_ways(text, dialect=PYTHONIC, stopped=stopped)) == [code]


@pytest.mark.parametrize("reference", ["yaml", "absent.py:X", "absent_module:X", f"{EXAMPLE}:read"])
def test_a_dialect_that_cannot_be_loaded_is_named(reference):
    with pytest.raises(ValueError, match=reference.rpartition(":")[2]):
        load_dialect(reference)


def test_every_code_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "tool-calls.md").read_text()
    assert [code for code in Code if f"| `{code}` |" not in manual] == []
