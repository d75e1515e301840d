"""`callwright batch`: its flags. The work is in serve/batch."""

import argparse
import signal
from pathlib import Path

from callwright.serve.cli.serve import add_model_arguments, launch_of


def add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] --input FILE --output FILE [FLAGS]"
    parser.description = "Answer a JSONL file in OpenAI's batch format. Run it again to resume."
    for name, meaning in ("input", "the requests"), ("output", "where the results are appended"):
        flags = f"-{name[0]}", f"--{name}"
        parser.add_argument(*flags, type=Path, metavar="FILE", help=meaning)
    add_model_arguments(parser)


def run_batch(arguments: argparse.Namespace) -> int:
    if not (arguments.input and arguments.output):  # either may have come from --config
        arguments.command.error("--input and --output are required")
    launch = launch_of(arguments)
    from callwright.serve.batch.run import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run(launch, arguments.input.expanduser(), arguments.output.expanduser())
    return 0
