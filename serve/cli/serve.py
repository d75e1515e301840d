"""`callwright serve`: its flags."""

import argparse
import dataclasses
import os
import signal
from pathlib import Path
from typing import Any

from callwright.serve.cli.flags import add_engine_flags, argument_type, engine_options
from callwright.serve.cli.plugins import load_dialect
from callwright.serve.options import HostOptions
from callwright.serve.server_options import CPU_STEP_TIMEOUT, STEP_TIMEOUT, ServerOptions
from callwright.toolcalls.dialects import DIALECTS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_PROMPT_OPTIONS = (
    "chat_template",
    "tool_format",
    "repair_history",
    "auto_constraint",
    "fetch_images",
)


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [FLAGS]"
    parser.description = "Serve a model over OpenAI's and Anthropic's APIs, with a playground at /."
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub name, a folder, or the bucket path of a converted model (default: %(default)s)",
    )
    _add_server_flags(parser.add_argument_group("server"))
    add_engine_flags(parser.add_argument_group("model and memory"))
    _add_prompt_flags(parser.add_argument_group("prompts, tool calls and sampling"))
    _add_host_flags(parser.add_argument_group("many hosts"))


def run_serve(arguments: argparse.Namespace) -> int:
    def given(kind: Any) -> Any:
        return kind(**{one.name: getattr(arguments, one.name) for one in dataclasses.fields(kind)})

    options = engine_options(arguments), given(ServerOptions), given(HostOptions)
    from callwright.serve.server import run_server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_server(
        arguments.model,
        *options,
        processors=arguments.processor,
        prompt_options={name: getattr(arguments, name) for name in _PROMPT_OPTIONS},
    )
    return 0


def _add_server_flags(group: argparse._ActionsContainer) -> None:
    for name, kind, metavar, meaning in (
        ("host", str, "ADDRESS", "where to listen; 0.0.0.0 is every interface"),
        ("port", int, "N", "0 takes any free port"),
        ("max_queue", int, "N", "most requests that wait beyond --max-batch; others get a 429"),
        ("drain_timeout", float, "SECONDS", "what open requests get after SIGTERM or Ctrl-C"),
    ):
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=getattr(ServerOptions, name),
            metavar=metavar,
            help=f"{meaning} (default: %(default)s)",
        )
    group.add_argument(
        "--step-timeout",
        type=float,
        metavar="SECONDS",
        help="an engine that gets nowhere for this long has failed; 0 waits for ever (default: "
        f"{STEP_TIMEOUT}, or {CPU_STEP_TIMEOUT} on a CPU, or 0 with interpreted kernels)",
    )
    group.add_argument(
        "--api-key",
        type=str.strip,  # a secret from a file often ends in a newline
        default=os.environ.get("CALLWRIGHT_API_KEY") or None,
        metavar="KEY",
        help="clients send it as a bearer token or in x-api-key (default: $CALLWRIGHT_API_KEY)",
    )
    group.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages of this origin, or of any with '*', call the API; may be repeated",
    )
    group.add_argument(
        "--log-prompts",
        action="store_true",
        help="also log request bodies, diagnostics' text and exceptions' messages",
    )


def _add_prompt_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="replaces the checkpoint's template"
    )
    group.add_argument(
        "--tool-format",
        type=argument_type(load_dialect),
        metavar="DIALECT",
        help=f"for a template that shows none: {', '.join(DIALECTS)}, or file.py:NAME",
    )
    group.add_argument(
        "--no-history-repair",
        dest="repair_history",
        action="store_false",
        help="show the model its earlier malformed calls as they were",
    )
    group.add_argument(
        "--no-auto-constraint",
        dest="auto_constraint",
        action="store_false",
        help="leave calls that the model opens by itself unconstrained, unless a request says so",
    )
    group.add_argument(
        "--fetch-images",
        action="store_true",
        help="fetch http and https image links, from any address that this machine can reach",
    )
    group.add_argument(
        "--processor",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="load a logits processor, also as file.py:NAME; may be repeated",
    )


def _add_host_flags(group: argparse._ActionsContainer) -> None:
    for name, kind, metavar, meaning in (
        ("coordinator", str, "HOST:PORT", "for many hosts: the first one's address, or auto"),
        ("num_processes", int, "N", "how many hosts there are"),
        ("process_id", int, "N", "this host's number; 0 serves HTTP"),
    ):
        variable = f"CALLWRIGHT_{name.upper()}"
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=os.environ.get(variable) or None,
            metavar=metavar,
            help=f"{meaning} (default: ${variable})",
        )
