"""llama.cpp's converter and tools, as `scripts/llama-cpp` installs them."""

import json
import subprocess
import sys
from pathlib import Path

from tests.conftest import unavailable

FOLDER = Path(__file__).parents[2] / ".build" / "llama.cpp"


def convert(*commands):
    """Each command is a folder, the file to write, and any more of the converter's flags."""
    lines = [
        [str(folder), "--outfile", str(file), "--outtype", "f32", *flags]
        for folder, file, *flags in commands
    ]
    _run(
        sys.executable,
        Path(__file__).with_name("run_converter.py"),
        FOLDER / "source",
        json.dumps(lines),
    )


def tool(name, *arguments):
    return _run(FOLDER / "tools" / "bin" / f"llama-{name}", *arguments)


def _run(*command):
    if not (FOLDER / "source").is_dir():
        unavailable("needs llama.cpp, which scripts/llama-cpp installs")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1200:]
    return done.stdout + done.stderr
