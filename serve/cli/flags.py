"""The engine's flags, which several commands share, and helpers for declaring flags."""

import argparse
from collections.abc import Callable, Collection, Mapping
from typing import Any

from callwright.serve.options import EngineOptions, flag_name, option_choices

_HELP = {
    "--dtype": "the type of unquantized weights, matmul inputs and the KV cache",
    "--quantize": "quantize an unquantized checkpoint's weights while loading them",
    "--kv-cache-dtype": "the type of the KV cache; auto follows --dtype",
    "--quantize-activations": "use 8-bit activations in prefill; auto does so where it is faster",
    "--kernels": "auto uses each Pallas kernel that passes a start-up check on a TPU or NVIDIA GPU",
    "--speculate": "speculative decoding, with draft tokens from n-gram lookup or the MTP head",
    "--tensor-parallel": "how many devices split the heads (default: as many as divide the model)",
    "--expert-parallel": "how many tensor-parallel groups split the experts",
    "--data-parallel-attention": "give each of those groups its own requests and cache; auto does "
    "so where that caches far more tokens",
    "--host-cache-mib": "host memory for the KV pages and snapshots that the device evicts",
    "--max-context": "token limit of a prompt plus its reply (default: what model and cache allow)",
    "--max-batch": "how many requests continuous batching runs at once (default: 64; CPU 8)",
    "--step-tokens": "the token budget of a step, for chunked prefill (default: 2048; CPU 256)",
    "--cache-tokens": "the size of the KV cache (default: all free device memory; CPU 1 GiB)",
    "--snapshot-mib": "memory for caching recurrent states (default: a fifth of what is free)",
    "--host-expert-layers": "how many layers keep their experts in host memory, which is slow "
    "(default: none, unless a 4-bit model nearly fits its GPU)",
    "--image-tokens": "the token limit of an image; a larger image is scaled down",
    "--video-tokens": "the token limit of a video's frames; a longer video gets smaller frames",
    "--introspect": "compile a second set of steps, for steering, layers' outputs and routing",
    "--lora": "serve a PEFT adapter, which requests choose by giving NAME as model; repeatable",
    "--max-loras": "how many adapters can be loaded at once (default: as many as --lora names)",
    "--lora-rank": "the highest rank of an adapter (default: that of --lora, or else 16)",
    "--lora-expert-rank": "the same for adapters of routed experts (default: that of --lora)",
    "--text-only": "do not load the vision tower",
    "--random-weights": "use random weights and load none, for benchmarks",
    "--revision": "the branch, tag or commit of a model on the hub (default: main)",
    "--mmproj": "the GGUF file with the vision tower (default: the one beside the model)",
}
_TEXT_METAVARS = {"revision": "REVISION", "mmproj": "FILE"}


def flag_adder(parser: argparse._ActionsContainer, helps: Mapping[str, str]) -> Callable[..., None]:
    """Like `add_argument`, with help from a table. A default is shown unless the help has one."""

    def add(flag: str, **settings: Any) -> None:
        shows_default = settings.get("default") and "(default:" not in helps[flag]
        suffix = " (default: %(default)s)" if shows_default else ""
        parser.add_argument(flag, help=helps[flag] + suffix, **settings)

    return add


def add_engine_flags(parser: argparse._ActionsContainer, only: Collection[str] = ()) -> None:
    add = flag_adder(parser, _HELP)
    for name, default in vars(EngineOptions()).items():
        if only and name not in only:
            continue
        if isinstance(default, bool):
            add(flag_name(name), action="store_true")
        elif choices := option_choices(name):
            add(flag_name(name), default=default, choices=choices)
        elif name == "lora":
            add(flag_name(name), action="append", default=[], metavar="NAME=PATH")
        elif name in _TEXT_METAVARS:
            add(flag_name(name), metavar=_TEXT_METAVARS[name])
        else:
            add(flag_name(name), default=default, type=int, metavar="N")


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    given = {name: value for name, value in vars(arguments).items() if flag_name(name) in _HELP}
    return EngineOptions(**given)


def as_flags(options: EngineOptions) -> list[str]:
    """The flags for the options that differ from their defaults."""
    return [
        flag_name(name) + ("" if one is True else f"={one}")
        for name, value in vars(options).items()
        if value != getattr(EngineOptions, name)
        for one in (value if isinstance(value, tuple) else [value])
    ]


def argument_type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keeps the message of a ValueError, which argparse would replace with its own."""

    def read_or_explain(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read_or_explain
