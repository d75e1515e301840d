"""Draws what `against_peer --save` wrote. It needs matplotlib.

Usage: python -m benchmarks.plot TIMINGS.json PICTURE.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "prefill": "Prefill of 512 tokens",
    "decode": "Decode, one stream",
    "8-streams": "Decode, 8 streams",
    "agent": "Agent, ten turns",
}


def main(timings: Path, picture: Path) -> None:
    figure = Figure(figsize=(7.5, 2.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, (name, pairs) in enumerate(json.loads(timings.read_text()).items()):
        ratios = [theirs / ours for ours, theirs in pairs]
        bar = axes.barh(LABELS[name], statistics.median(ratios), 0.6, color="#9db8d9")
        (dots,) = axes.plot(ratios, [row] * len(ratios), ".", color="#1b3a61")
    mark = axes.axvline(1, color="#c0392b")
    axes.invert_yaxis()
    axes.set_xlabel("Callwright's speed at int8, over llama.cpp's at Q8_0")
    axes.spines[["top", "right"]].set_visible(False)
    names = ["Median", "Each round", "llama.cpp"]
    figure.legend([bar, dots, mark], names, loc="outside right upper", frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
