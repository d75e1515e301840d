"""A model's GGUF files, presented as the folder that transformers would have written."""

import json
import logging
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from callwright.model.checkpoint.formats.gguf import config
from callwright.model.checkpoint.formats.gguf.choice import parts_of
from callwright.model.checkpoint.formats.gguf.header import Header
from callwright.model.checkpoint.formats.gguf.matrix import BlockMatrix
from callwright.model.checkpoint.formats.gguf.tensors import is_in_tower, restored_tensors
from callwright.model.checkpoint.formats.gguf.tokenizer import tokenizer_files
from callwright.model.checkpoint.formats.safetensors import Tensor, tensors_in
from callwright.model.errors import CheckpointError, HubError
from callwright.model.families import FAMILIES, read_config

logger = logging.getLogger(__name__)

_BLOCK = re.compile(r"^blk\.(\d+)\.")
_NGRAM_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


class GgufModel:
    """Only headers are read here, so the files need not have been downloaded."""

    def __init__(
        self, name: str, towers: list[str], header_of: Callable[[str], Header], *, is_guess: bool
    ) -> None:
        """`towers` are mmproj files. If the list `is_guess`, the first that fits is used."""
        self.files = parts_of(name)
        first, *_ = headers = list(map(header_of, self.files))
        stored = _tensors_of(headers)
        values = config.text_config(first, stored)
        contents = tokenizer_files(first)
        may_see = FAMILIES[values["model_type"]].may_have_tower
        if towers and not (may_see or is_guess):
            raise CheckpointError(f"{towers[0]} is not an mmproj file for {first.name}")
        if may_see and (found := _fitting_tower(first, towers, header_of, is_guess)):
            tower, images = found
            logger.info("Reading the vision tower from %s", tower)
            self.files.append(tower)
            values = config.with_tower(values, images, first.value("tokenizer.ggml.tokens", list))
            contents["preprocessor_config.json"] = json.dumps(config.preprocessor_config(images))
            stored |= _tensors_of([images])

        self.folder = Path(tempfile.mkdtemp(prefix="callwright-gguf-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        tensors = [_renamed(one, first) for one in stored.values()]
        tensors += _ngram_constants(first, self.folder / "ngram-constants.safetensors")
        self.tensors = {one.name: one for one in tensors}
        values["gguf_types"] = _block_types(self.tensors, values)
        for file, content in (contents | {"config.json": json.dumps(values, indent=1)}).items():
            (self.folder / file).write_text(content, encoding="utf-8")


def _fitting_tower(
    model: Header, towers: list[str], header_of: Callable[[str], Header], is_guess: bool
) -> tuple[str, Header] | None:
    for name in towers:
        try:
            if config.is_tower_of(header := header_of(name), model):
                return name, header
            raise CheckpointError(f"{name} is not an mmproj file for {model.name}")
        except CheckpointError as error:
            if not is_guess or isinstance(error, HubError):
                raise
            logger.warning("Passing over a vision tower: %s", str(error))
    logger.info("With no mmproj file, the model reads only text")
    return None


def _tensors_of(headers: list[Header]) -> dict[str, Tensor]:
    first, tensors = headers[0], [one for header in headers for one in header.tensors]
    if (count := first.value("split.count", int, 1) or 1) != len(headers):
        raise CheckpointError(
            f"{first.name} is one part of {count}. The parts must be named as in "
            f"model-00001-of-{count:05}.gguf"
        )
    by_name = {one.name: one for one in tensors}
    if len(by_name) != len(tensors):
        raise CheckpointError(f"{first.name} has two tensors with one name")
    if first.value("split.tensors.count", int, len(tensors)) != len(tensors):
        raise CheckpointError(f"the parts of {first.name} are not all from the same split")
    return by_name


def _ngram_prefix(header: Header) -> str:
    return f"model.layers.{[*header.value('{}.ple.layers', list, []), 0][0]}.ple.ple_embedding"


def _renamed(tensor: Tensor, header: Header) -> Tensor:
    """What stays on the host, an n-gram table or an MTP head, is known by its name."""
    name, table = tensor.name, f"{_ngram_prefix(header)}.ngram_embedding"
    if (block := _BLOCK.match(name)) and (extra := int(block[1]) - config.layer_count(header)) >= 0:
        return replace(tensor, name=_BLOCK.sub(f"mtp.blk.{extra}.", name))
    if name == f"{config.NGRAM_TABLE}.scale":
        return replace(tensor, name=f"{table}.weight_scale")
    if name == f"{config.NGRAM_TABLE}.weight":
        is_fp8 = tensor.block_type == "F8_E4M3"
        own = replace(tensor, type_name="F8_E4M3", block_type="") if is_fp8 else tensor
        return replace(own, name=f"{table}.weight")
    return tensor


def _ngram_constants(header: Header, path: Path) -> list[Tensor]:
    """GGUF has as metadata what other checkpoints have as tensors."""
    if not header.value("{}.ple.layers", list, []):
        return []
    arrays = {
        f"{_ngram_prefix(header)}.{ours}": np.array(header.value(f"{{}}.ple.{key}", list), np.int64)
        for key, ours in _NGRAM_CONSTANTS.items()
    }
    safetensors.numpy.save_file(arrays, path)
    return list(tensors_in(path))


def _block_types(tensors: Mapping[str, Tensor], values: dict[str, Any]) -> dict[str, str]:
    """Each quantized module's type, so that the config alone gives the model's size."""
    restored = restored_tensors(tensors, read_config(values), most_experts=1)
    return {
        name.removesuffix(".weight"): one.blocks.block_type
        for name, one in restored
        if isinstance(one, BlockMatrix) and not is_in_tower(one.blocks.name)
    }
