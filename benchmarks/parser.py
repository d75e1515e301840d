"""Shows that parsing takes linear time: ten times the text should cost about ten times as much.

Usage: python -m benchmarks.parser
"""

import time
from collections.abc import Callable

from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from callwright.toolcalls.events import Call
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox

TOOLS = Toolbox([{"name": "save", "parameters": {"properties": {"body": {"type": "string"}}}}])
LINE = 'if (a < b) { print("<p>"); }\n'
SHORT_CALL = QWEN_XML.write([Call("save", {"body": "x"})]) + "\n"


def repeat(unit: str, size: int) -> str:
    return unit * (size // len(unit))


def call(size: int) -> list[Call]:
    return [Call("save", {"body": repeat(LINE, size)})]


# Each is (a megabyte or, for the slow floods, a tenth; its text by size).
CASES: dict[str, tuple[int, Callable[[int], str]]] = {
    "XML argument": (10**6, lambda size: QWEN_XML.write(call(size))),
    "JSON argument": (10**6, lambda size: HERMES_JSON.write(call(size))),
    "flood of <": (10**6, lambda size: repeat("<", size)),
    "flood of spaces": (10**6, lambda size: "<tool_call>" + repeat(" ", size)),
    "flood of openers": (10**5, lambda size: repeat("<tool_call>\n", size)),
    "calls that lack closers": (10**5, lambda size: repeat(SHORT_CALL.partition("</")[0], size)),
    "strings that never close": (10**5, lambda size: repeat("<tool_call>\n{'a\n", size)),
    "calls in reasoning": (
        10**5,
        lambda size: (
            "<think>" + "".join(SHORT_CALL.replace("x", str(i)) for i in range(size // 90))
        ),
    ),
}


def seconds(text: str, piece: int) -> float:
    start, parser = time.perf_counter(), Parser(TOOLS, QWEN_XML)
    for at in range(0, len(text), piece):
        parser.feed(text[at : at + piece])
    parser.finish("eos")
    return time.perf_counter() - start


def main() -> None:
    print("| Text | Sizes, MB | Ratio, whole | Ratio, streamed | Streamed, MB/s |")
    print("|---|---|---|---|---|")
    for name, (size, make) in CASES.items():
        small, large = make(size), make(10 * size)
        whole = seconds(large, len(large)) / seconds(small, len(small))
        elapsed = seconds(large, 16)
        streamed, speed = elapsed / seconds(small, 16), len(large) / 1e6 / elapsed
        sizes = f"{size / 1e6:g} and {size / 1e5:g}"
        print(f"| {name} | {sizes} | {whole:.1f} | {streamed:.1f} | {speed:.1f} |", flush=True)


if __name__ == "__main__":
    main()
