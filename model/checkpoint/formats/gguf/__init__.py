"""GGUF, as llama.cpp writes it. Every type loads without loss, and stays packed."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
from tqdm import tqdm

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.base import SourceTensor
from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.model.checkpoint.formats.gguf.matrix import BlockMatrix
from callwright.model.checkpoint.formats.gguf.tensors import restored_tensors
from callwright.model.families import read_config
from callwright.model.families.settings import Settings

if TYPE_CHECKING:
    from callwright.model.checkpoint.files import Checkpoint

logger = logging.getLogger(__name__)

_NOTABLE_GROWTH = 1.3


def is_gguf(values: dict[str, Any]) -> bool:
    """Whether this config.json was made from a GGUF file's header."""
    return "gguf_types" in values


def recognizes(checkpoint: "Checkpoint") -> bool:
    return is_gguf(checkpoint.read_json("config.json"))


def named_tensors(
    checkpoint: "Checkpoint", is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, SourceTensor]]:
    restored = restored_tensors(
        checkpoint.tensors, read_config(checkpoint.read_json("config.json"))
    )
    return ((name, one) for name, one in restored if is_wanted(name))


def format_finder(values: dict[str, Any]) -> Callable[[Sequence[str]], WeightFormat] | None:
    """A function from the spellings of a module to its format. None if nothing is quantized."""
    types = Settings(values).section("gguf_types")

    def format_of(names: Sequence[str]) -> WeightFormat:
        kinds = (BLOCK_TYPES[types.choice(name, *BLOCK_TYPES)] for name in names if name in types)
        return next((kind.format for kind in kinds), WeightFormat())

    return format_of if types.keys() else None


def report_growth(matrices: Iterable[tuple[SourceTensor, WeightFormat]]) -> None:
    """Each comes with the format that holds it, which it may share with one of another type."""
    counts = Counter[tuple[str, WeightFormat]]()
    for one, stored in matrices:
        if isinstance(one, BlockMatrix):
            counts[one.blocks.block_type, stored] += math.prod(one.shape)
    names, held, filed = set(), 0.0, 0.0
    for (name, stored), count in counts.items():
        parts = jax.tree.leaves(stored.describe((1024, 1024), "float32"))
        own = sum(part.size * part.dtype.itemsize for part in parts) / 1024**2
        size = BLOCK_TYPES[name].byte_count / BLOCK_TYPES[name].weights
        if own > _NOTABLE_GROWTH * size:
            names.add(name)
            held, filed = held + own * count, filed + size * count
    if names:
        logger.warning(
            "Tensors in %s are widened, with no loss. They take %s, against %s on disk",
            ", ".join(sorted(names)),
            *(tqdm.format_sizeof(size, "B") for size in (held, filed)),
        )
