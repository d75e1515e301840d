"""Reads each GPU kernel's registers and spills from the compiler, at the real shapes.

It needs the [plan-gpu] extra, and no GPU.
Usage: python -m benchmarks.kernels.spills [--target GPU] [PATTERN]
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from callwright.serve.planning.targets import keep_off_the_hardware, target_named

keep_off_the_hardware()

from benchmarks.kernels.programs import Program, programs_of  # noqa: E402
from benchmarks.kernels.shapes import QWEN3_30B, QWEN36_35B  # noqa: E402
from callwright.kernels_pallas.registry import native_kernels  # noqa: E402
from callwright.serve.planning.compilers import compile_for_one, devices_of  # noqa: E402

STEP_TOKENS = (1, 64, 2048)

_REPORT = re.compile(r"(\d+) bytes spill stores.*\n.*Used (\d+) registers")
_STDOUT = 1


class Usage(NamedTuple):
    """Of one thread."""

    spilled_bytes: int
    registers: int


@contextlib.contextmanager
def recorded_usages() -> Iterator[list[Usage]]:
    """Afterwards, the list has ptxas's report on each kernel that is new to this process."""
    kept, usages = os.dup(_STDOUT), list[Usage]()
    sys.stdout.flush()
    # The compiler prints from C++, past `sys.stdout`.
    with (
        tempfile.TemporaryFile("w+") as log,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"),
    ):
        os.dup2(log.fileno(), _STDOUT)
        try:
            yield usages
        finally:
            os.dup2(kept, _STDOUT)
            os.close(kept)
        log.seek(0)
        usages += [Usage(*map(int, report)) for report in _REPORT.findall(log.read())]


def usages_of(device: Any, program: Program, *, may_be_known: bool = False) -> list[Usage]:
    with recorded_usages() as usages:
        compile_for_one(device, program.function, *program.operands)
    if not usages and not may_be_known:
        raise RuntimeError("the compiler reported on no kernel")
    return usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="compile the kernels that match it")
    parser.add_argument("--target", type=target_named, default="h100")
    arguments = parser.parse_args()
    pattern, device = arguments.pattern, devices_of(arguments.target)[0]
    kernels = native_kernels(device)
    programs: dict[str, dict[int, dict[str, Program]]] = {}
    for tokens in STEP_TOKENS:
        for model in (QWEN36_35B, QWEN3_30B):
            for label, program in programs_of(kernels, model, tokens):
                if re.search(pattern, label):
                    own = programs.setdefault(label, {}).setdefault(tokens, {})
                    own[repr(program.operands)] = program  # the models share some shapes
    if not programs:
        parser.error(f"no kernel matches {pattern!r}; try 'attention' or 'matmul, fp8'")

    print("The most registers, and bytes spilled, by the tokens in a step.\n")
    print(f"| Kernel | {' | '.join(map(str, STEP_TOKENS))} |\n|---|{'---|' * len(STEP_TOKENS)}")
    for label, by_tokens in programs.items():
        cells = []
        for own in by_tokens.values():
            worst = max(usage for one in own.values() for usage in usages_of(device, one))
            cells.append(f"{worst.registers}, {worst.spilled_bytes}")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
