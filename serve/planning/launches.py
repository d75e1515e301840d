"""Counts the kernel launches of a GPU program, from XLA's dump of its thunks (runtime steps)."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

_THUNK = re.compile(r"( *)(\d+): (k\w+)")
_BOOKKEEPING = ("kSequential", "kAsyncStart", "kAsyncDone")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class LaunchCounts:
    """For one run. A data-dependent loop counts as one trip, and a conditional as its longest."""

    launches: int = 0
    """Kernels, library calls and copies, in a CUDA graph or not."""
    graph_launches: int = 0
    host_round_trips: int = 0
    """How often the host waits for the device to evaluate a condition."""
    intermediate_bytes: int = 0
    """The size of all results, except the arrays that are updated in place."""

    def __add__(self, other: "LaunchCounts") -> "LaunchCounts":
        return LaunchCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: int) -> "LaunchCounts":
        return LaunchCounts(*(times * count for count in astuple(self)))


def counted(compile_program: Callable[..., Any]) -> tuple[Any, LaunchCounts]:
    """Call `compile_program(**compiler_options)`, and count. XLA_FLAGS may name the dump folder."""
    with tempfile.TemporaryDirectory() as scratch:
        asked = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
        folder = Path(asked[1] if asked else scratch)
        compiled = compile_program(xla_dump_to=str(folder))
        newest = max(folder.glob("*.thunk_sequence.txt"), key=lambda path: path.stat().st_mtime_ns)
        return compiled, _Dump(newest, compiled.as_text()).count()


class _Dump:
    def __init__(self, sequence: Path, hlo: str) -> None:
        stem = sequence.name.removesuffix("thunk_sequence.txt")
        # There is a later sequence only if some pass, such as the one for graphs, changed it.
        later = sequence.with_name(f"{stem}thunk_sequence_after_thunk_passes.txt")
        lines = (later if later.exists() else sequence).read_text().splitlines()
        self._lines = [line for line in lines if line.strip()]
        metadata = sequence.with_name(f"{stem}thunk_metadata.txt").read_text()
        names = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
        instructions = dict(re.findall(r"%(\S+) = (.*)", hlo))
        self._instructions = {int(number): instructions.get(name, "") for name, number in names}
        entry = hlo[hlo.index("\nENTRY ") :].partition("->")[0]
        self._in_place = {one[0] for one in _ARRAY.finditer(entry) if one[2].count(",") > 1}

    def count(self) -> LaunchCounts:
        return self._total(self._lines, in_graph=False)

    def _total(self, lines: list[str], in_graph: bool) -> LaunchCounts:
        return sum((self._one(*block, in_graph) for block in _blocks(lines)), LaunchCounts())

    def _one(self, head: str, inner: list[str], in_graph: bool) -> LaunchCounts:
        if not (thunk := _THUNK.match(head)):  # a label, such as a branch's
            return self._total(inner, in_graph)
        kind, instruction = thunk[3], self._instructions.get(int(thunk[2]), "")
        wait = LaunchCounts(host_round_trips=int(not in_graph))
        if kind == "kCommandBuffer":
            return LaunchCounts(graph_launches=1) + self._total(inner, in_graph=True)
        if kind == "kConditional":
            branches = (self._one(*block, in_graph) for block in _blocks(inner))
            return max(branches, key=lambda one: one.launches) + wait
        if kind == "kWhile":
            split = next(n for n, line in enumerate(inner) if line.strip() == "body:")
            condition, body = (
                self._total(part, in_graph) for part in (inner[1:split], inner[split:])
            )
            known = re.search(r'"known_trip_count":{"n":"(\d+)"', instruction)
            trips = int(known[1]) if known else 1
            is_counted_by_host = known and not in_graph
            return body * trips + (
                LaunchCounts() if is_counted_by_host else (condition + wait) * (trips + 1)
            )
        if inner or kind in _BOOKKEEPING:
            return self._total(inner, in_graph)
        return LaunchCounts(launches=1, intermediate_bytes=self._result_bytes(instruction))

    def _result_bytes(self, instruction: str) -> int:
        results = re.split(r" [\w-]+\(", instruction, maxsplit=1)[0]
        aliased = re.findall(r"\{(\d*)\}: \(\d+, \{", instruction.partition("operand_aliasing=")[2])
        return sum(
            int(one[1] or 8) * math.prod(map(int, filter(None, one[2].split(",")))) // 8
            for index, one in enumerate(_ARRAY.finditer(results))
            if one[0] not in self._in_place and not {"", str(index)}.intersection(aliased)
        )


def _blocks(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each of the outermost lines, with the lines under it."""

    def depth(line: str) -> float:
        # XLA does not indent this label, which always follows its loop.
        return math.inf if line == "condition:" else len(line) - len(line.lstrip())

    starts = [n for n, line in enumerate(lines) if depth(line) <= depth(lines[0])]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        yield lines[start], lines[start + 1 : end]
