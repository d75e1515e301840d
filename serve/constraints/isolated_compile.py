"""Compiles a client's grammar in a child process, which runs this file, before the server does.

A long chain of rules overflows llguidance's stack, and a slow compilation cannot be interrupted.
"""

import json
import subprocess
import sys
import threading
from typing import Any

import llguidance

_STACK_BYTES = 2 << 20  # no more than any of the server's threads has


def compile_in_subprocess(syntax: str, definition: str, seconds: float) -> str:
    """The grammar in the form that llguidance compiles. Raises ValueError or TimeoutError."""
    command, given = [sys.executable, "-P", __file__], json.dumps([syntax, definition])
    try:
        child = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        raise TimeoutError from error
    if child.returncode < 0:
        raise ValueError("it is too deeply nested or too large")
    if not child.stdout:
        raise RuntimeError(f"could not try a grammar: {child.stderr}")
    result = json.loads(child.stdout)
    if "error" in result:
        raise ValueError(result["error"])
    return str(result["grammar"])


def _try(syntax: Any, definition: str) -> None:
    try:
        grammar = llguidance.grammar_from(syntax, definition)
    except ValueError as error:
        print(json.dumps({"error": str(error)[:500]}))
        return
    # Only a crash or a timeout matters here. The server's own compilation reports other errors.
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_ff_tokens()
    matcher.compute_bitmask()
    print(json.dumps({"grammar": grammar}))


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    trial = threading.Thread(target=_try, args=json.load(sys.stdin))
    trial.start()
    trial.join()
