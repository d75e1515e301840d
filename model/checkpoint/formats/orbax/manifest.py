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
FORMAT_VERSION = 2
"""The newest. A checkpoint that needs nothing new is written as format 1, for older releases."""

_FORMAT_1_ENCODINGS = "float", "int8", "int4", "fp8"
_ADDED_IN_FORMAT_2 = "has_minima", "has_super_scales", "codebook"
_FILE_NAME = re.compile(r"(additional_chat_templates/)?(?!\.\.?$)[^/\\]+")


@dataclass(frozen=True)
class Manifest:
    id: str  # random, so that the cached files of two conversions to one path never mix
    formats: Mapping[str, Sequence[WeightFormat]]  # each layer's format, by its `Linear`'s key
    files: list[str]  # the config, tokenizer and template
    tensor_files: list[str]  # safetensors files that hold the n-gram tables and the MTP head
    lowest_version: int = 1  # that the tensor files need; it is not stored

    def encode(self) -> bytes:
        formats = {path: _encode_formats(kinds) for path, kinds in self.formats.items()}
        is_old = all(_is_format_1(one) for kinds in self.formats.values() for one in kinds)
        version = self.lowest_version if is_old else 2
        files = {"files": self.files, "tensor_files": self.tensor_files}
        return json.dumps({"format": version, "id": self.id, "formats": formats, **files}).encode()

    @classmethod
    def decode(cls, content: bytes, place: str) -> "Manifest":
        try:
            fields = json.loads(content)
            if (version := fields.pop("format")) in range(1, FORMAT_VERSION + 1):
                formats = {path: _decode_formats(one) for path, one in fields["formats"].items()}
                manifest = cls(**fields | {"formats": formats})
                for name in (manifest.id, *manifest.files, *manifest.tensor_files):
                    if not _FILE_NAME.fullmatch(name):
                        raise ValueError(f"{name!r} is no file name")
                return manifest
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{MANIFEST} in {place} is damaged: {error!r}") from error
        raise CheckpointError(
            f"{place} is a checkpoint of format {version!r}, and this Callwright reads up to "
            f"format {FORMAT_VERSION}. Upgrade Callwright, or convert the model again"
        )


def _is_format_1(kind: WeightFormat) -> bool:
    is_new = any(getattr(kind, name) for name in _ADDED_IN_FORMAT_2)
    return kind.encoding in _FORMAT_1_ENCODINGS and not is_new


def _encode_formats(formats: Sequence[WeightFormat]) -> list[dict[str, Any]]:
    def entry(kind: WeightFormat) -> dict[str, Any]:
        fields = dataclasses.asdict(kind).items()
        own = {name: value for name, value in fields if value or name not in _ADDED_IN_FORMAT_2}
        return own | {"layers": [n for n, one in enumerate(formats) if one == kind]}

    return list(map(entry, dict.fromkeys(formats)))


def _decode_formats(entries: list[dict[str, Any]]) -> list[WeightFormat]:
    by_layer: dict[int, WeightFormat] = {}
    for entry in entries:
        kind = WeightFormat(
            entry["encoding"],
            tuple(entry["block_shape"]),
            entry["has_zero_points"],
            entry["scale_dtype"],
            entry.get("has_minima", False),
            entry.get("has_super_scales", False),
            tuple(entry.get("codebook", ())),
        )
        by_layer |= dict.fromkeys(entry["layers"], kind)
    return [by_layer[layer] for layer in range(len(by_layer))]
