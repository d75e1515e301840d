"""`callwright.json`, which describes a converted checkpoint. It is written last."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.errors import CheckpointError

MANIFEST = "callwright.json"
FORMAT_VERSION = 1

_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\\]+")


@dataclass(frozen=True)
class Manifest:
    id: str  # random, so that the cached files of two conversions to one path never mix
    formats: Mapping[str, Sequence[WeightFormat]]  # each layer's format, by its `Linear`'s key
    files: list[str]  # the config, tokenizer and template
    tensor_files: list[str]  # safetensors files that hold the n-gram tables and the MTP head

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
    by_layer: dict[int, WeightFormat] = {}
    for entry in entries:
        rest = tuple(entry["block_shape"]), entry["has_zero_points"], entry["scale_dtype"]
        by_layer |= dict.fromkeys(entry["layers"], WeightFormat(entry["encoding"], *rest))
    return [by_layer[layer] for layer in range(len(by_layer))]
