"""The flags that several commands share."""

import argparse
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from callwright.serve.options import EngineOptions, option_choices

_HELP = {
    "dtype": "of unquantized weights, matmul inputs and the KV cache (default: %(default)s)",
    "quantize": "round an unquantized checkpoint's weights while loading (default: %(default)s)",
    "kv_cache_dtype": "fp8 takes a byte a value; auto follows --dtype (default: %(default)s)",
    "quantize_activations": "to 8 bits in a prefill; auto, where it pays (default: %(default)s)",
    "kernels": "auto takes Pallas on TPU and Hopper, if it checks out there (default: %(default)s)",
    "speculate": "guess ahead, from the context or with Qwen3.5's MTP head (default: %(default)s)",
    "tensor_parallel": "devices that split the heads (default: as many as divide the model)",
    "expert_parallel": "groups of such devices, which split the experts further",
    "max_context": "most tokens in a prompt and its reply (default: what model and cache allow)",
    "max_batch": "most requests that run at once (default: 64, or 8 on a CPU)",
    "step_tokens": "most tokens in a step, or a prefill chunk (default: 2048, or 256 on a CPU)",
    "cache_tokens": "size of the KV cache (default: what memory is free, or 1 GiB on a CPU)",
    "snapshot_mib": "memory for a hybrid model's saved states (default: a fifth of what is free)",
    "image_tokens": "most tokens for an image; a larger one is scaled down (default: %(default)s)",
    "text_only": "leave out the vision tower",
    "random_weights": "make weights on the devices and load none, for timing",
}


def add_engine_flags(parser: argparse._ActionsContainer, names: Collection[str] = _HELP) -> None:
    for field in dataclasses.fields(EngineOptions):
        if field.name in names:
            choices = option_choices(field.name)
            kind: dict[str, Any] = (
                {"choices": choices} if choices else {"type": int, "metavar": "N"}
            )
            kind = {"action": "store_true"} if field.type is bool else kind
            flag = "--" + field.name.replace("_", "-")
            parser.add_argument(flag, default=field.default, help=_HELP[field.name], **kind)


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    return EngineOptions(**{name: one for name, one in vars(arguments).items() if name in _HELP})


def as_flags(options: EngineOptions) -> list[str]:
    """Those that differ from the defaults."""
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in vars(options).items()
        if value != getattr(EngineOptions, name)
    ]


def argument_type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace a ValueError's message with one of its own."""

    def read_or_explain(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read_or_explain
