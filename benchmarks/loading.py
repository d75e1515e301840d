"""Time and host memory for loading a model and quantizing it, converting it, and restoring it.

    python -m benchmarks.loading [MODEL] [--quantize int8] [--rounds 3]

Each runs in a new process, with the files in the system's cache and no compiled step kept.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from callwright.serve.cli.serve import DEFAULT_MODEL


def measure(model_name: str, quantize: str, output: str | None) -> dict[str, float]:
    import jax

    from callwright.model.checkpoint.files import Checkpoint
    from callwright.model.checkpoint.formats.orbax.save import convert
    from callwright.model.checkpoint.load import load_model
    from callwright.model.checkpoint.storage import Store
    from callwright.model.sharding.parameters import bytes_per_device
    from callwright.serve.engine.runner.deployment import abstract_model
    from callwright.serve.options import EngineOptions

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    jax.numpy.zeros(1).block_until_ready()
    before, start = peak(), time.perf_counter()
    checkpoint, options = Checkpoint(model_name), EngineOptions(quantize=quantize)
    model = abstract_model(checkpoint.read_json("config.json"), checkpoint.manifest, options, 1)
    if output:
        convert(checkpoint, model, Store(output))
    else:
        model = load_model(checkpoint, model, model.partition.mesh(jax.devices()))
    kept = bytes_per_device(model) if jax.default_backend() == "cpu" else 0
    return {"seconds": time.perf_counter() - start, "kept": kept, "above": peak() - before - kept}


def measure_apart(*arguments: str | None) -> dict[str, float]:
    code = f"import json, benchmarks.loading as b; print(json.dumps(b.measure(*{arguments!r})))"
    result = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    return json.loads(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = str(Path(folder) / "converted")
        runs = {
            "convert": [measure_apart(given.model, given.quantize, output)],
            "load": [],
            "restore": [],
        }
        for _ in range(given.rounds):
            runs["load"].append(measure_apart(given.model, given.quantize, None))
            runs["restore"].append(measure_apart(output, "none", None))

    print("| | Seconds | Weights kept, MiB | Peak above them, MiB |\n|---|---|---|---|")
    for name, own in runs.items():
        seconds = statistics.median(run["seconds"] for run in own)
        above = max(run["above"] for run in own)
        print(f"| {name} | {seconds:.1f} | {own[0]['kept'] >> 20} | {above >> 20} |")
    pairs = zip(runs["load"], runs["restore"], strict=True)
    ratios = sorted(load["seconds"] / restore["seconds"] for load, restore in pairs)
    spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    print(f"Restoring is {statistics.median(ratios):.1f} times as quick ({spread})")


if __name__ == "__main__":
    main()
