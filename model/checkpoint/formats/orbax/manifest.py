"""`callwright.json`, which makes a folder a converted checkpoint. It is written last."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.errors import CheckpointError

MANIFEST = "callwright.json"
UNFINISHED = "callwright.unfinished"
"""Stands in the output while it is written."""
WEIGHTS = "weights"
FORMAT_VERSION = 1

_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\\]+")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    id: str
    """Random, so that cached files of two conversions to one place never mix."""
    formats: Mapping[str, Sequence[WeightFormat]]
    """For each `Linear`, by its path in the model, the format of every layer."""
    files: list[str]
    """The config, tokenizer and template."""
    tensor_files: list[str]
    """Safetensors files of what stays off the device, as the source had it."""

    def encode(self) -> bytes:
        formats = {path: _encode_formats(kinds) for path, kinds in self.formats.items()}
        return json.dumps({"format": FORMAT_VERSION, **vars(self), "formats": formats}).encode()

    @classmethod
    def decode(cls, content: bytes, place: str) -> "Manifest":
        try:
            fields = json.loads(content)
            if (version := fields.pop("format")) == FORMAT_VERSION:
                formats = {path: _decode_formats(one) for path, one in fields["formats"].items()}
                manifest = cls(**fields | {"formats": formats})
                for name in (manifest.id, *manifest.files, *manifest.tensor_files):
                    if not _FILE_NAME.fullmatch(name):
                        raise ValueError(f"{name!r} is no file name")
                return manifest
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{MANIFEST} in {place} is damaged: {error!r}") from error
        raise CheckpointError(
            f"{place} is a checkpoint of format {version!r}, and this Callwright reads format "
            f"{FORMAT_VERSION}. Upgrade Callwright, or convert the model again"
        )


def _encode_formats(formats: Sequence[WeightFormat]) -> list[dict[str, Any]]:
    return [
        dataclasses.asdict(kind) | {"layers": [n for n, own in enumerate(formats) if own == kind]}
        for kind in dict.fromkeys(formats)
    ]


def _decode_formats(entries: list[dict[str, Any]]) -> list[WeightFormat]:
    by_layer = {
        layer: WeightFormat(
            entry["encoding"],
            tuple(entry["block_shape"]),
            entry["has_zero_points"],
            entry["scale_dtype"],
        )
        for entry in entries
        for layer in entry["layers"]
    }
    return [by_layer[layer] for layer in range(len(by_layer))]
