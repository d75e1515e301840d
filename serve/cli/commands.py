"""The `callwright` command. Heavy imports wait until a subcommand needs them."""

import argparse
import importlib.metadata
import logging
import sys
from collections.abc import Sequence

from callwright.serve.cli.batch import add_batch_arguments, run_batch
from callwright.serve.cli.bench import add_bench_arguments, run_bench
from callwright.serve.cli.config_file import read_config
from callwright.serve.cli.convert import add_convert_arguments, run_convert
from callwright.serve.cli.parse import add_parse_arguments, run_parse
from callwright.serve.cli.plan import add_plan_arguments, run_plan
from callwright.serve.cli.serve import add_serve_arguments, run_serve
from callwright.serve.startup_errors import EXPLAINED
from callwright.serve.telemetry.logs import DATE_FORMAT, LOG_FORMAT


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format=LOG_FORMAT, datefmt=DATE_FORMAT)
    logging.getLogger("callwright").setLevel(logging.INFO)
    options = argparse.Namespace()
    try:
        options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        return int(options.run(options))
    except EXPLAINED as error:
        if getattr(options, "log_format", None) == "json":
            logging.getLogger(__name__).error("%s", str(error))
        else:
            print(f"callwright: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not getattr(options, "config", None):
        return options
    add_serve_arguments(serve := argparse.ArgumentParser(add_help=False))
    serve_only = set(serve._option_string_actions) - set(options.command._option_string_actions)
    flags = read_config(options.config, options.command, serve_only)
    return parser.parse_args([arguments[0], *flags, *arguments[1:]])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="callwright", description="An inference server that does not lose tool calls."
    )
    version = importlib.metadata.version("callwright")
    parser.add_argument("--version", action="version", version=f"callwright {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, add_arguments, run, summary in (
        ("serve", add_serve_arguments, run_serve, "serve a model over HTTP"),
        ("batch", add_batch_arguments, run_batch, "answer a file of requests, with no server"),
        ("plan", add_plan_arguments, run_plan, "check whether a model would fit an accelerator"),
        ("bench", add_bench_arguments, run_bench, "benchmark a server or a local model"),
        ("convert", add_convert_arguments, run_convert, "save a checkpoint that loads quickly"),
        ("parse", add_parse_arguments, run_parse, "find the tool calls in a model's output"),
    ):
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.set_defaults(run=run, command=command)
        add_arguments(command)
    return parser
