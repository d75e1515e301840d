"""Matches a checkpoint's tensors to the model, and refuses those that do not fit."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from callwright.model.checkpoint.formats.base import SourceTensor, check_rows
from callwright.model.checkpoint.ngram_table import NGRAM_TENSOR
from callwright.model.checkpoint.weight_mapping import WeightMapping, weight_mappings
from callwright.model.config import ModelConfig
from callwright.model.errors import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.layers.mtp import MTPHead
from callwright.model.transformer import Transformer

_NAMES_SHOWN = 5
_TOWER = "model.visual."
_DRAFTER = "mtp."


def map_tensors(
    model: Transformer | MTPHead,
    shapes: Mapping[str, tuple[int, ...]],
    optional: Collection[str] = (),
    *,
    is_whole: bool = True,
) -> dict[str, WeightMapping]:
    """Map each tensor to its parameter. A misshapen or unexpected one is an error.

    So is a missing one, if they are to be the whole model's.
    """
    family = FAMILIES[model.config.family]
    stored = {family.common_name(name): name for name in shapes if is_used(model, name)}
    fused = any(name.endswith(("experts.gate_up_proj", "experts.down_proj")) for name in stored)
    targets = dict(weight_mappings(model, fused_experts=fused))
    targets = {name: one for name, one in targets.items() if is_whole or name in stored}
    _refuse("lacks", [name for name in targets if name not in stored])
    others = (own for name, own in stored.items() if name not in targets)
    _refuse("has unexpected", [name for name in others if name not in optional])

    for name, target in targets.items():
        if (shape := shapes[stored[name]]) == target.shape:
            continue
        may_transpose = family.may_transpose_experts and ".experts." in name
        if may_transpose and (shape[0], *shape[:0:-1]) == target.shape:
            targets[name] = dataclasses.replace(target, shape=shape, axes=(0, 2, 1))
        else:
            raise CheckpointError(
                f"{stored[name]} has the shape {shape}, but config.json implies {target.shape}"
            )
    return {stored[name]: target for name, target in targets.items()}


def separated(
    config: ModelConfig, tensors: Mapping[str, SourceTensor]
) -> Iterator[tuple[str, SourceTensor]]:
    """Take apart the tensors in which a family interleaves several of the model's matrices."""
    interleaved = FAMILIES[config.family].interleaved(config)
    for name, tensor in tensors.items():
        if (fused := next((one for one in interleaved if f".{one}." in name), None)) is None:
            yield name, tensor
            continue
        check_rows(name, tensor, sum(map(len, interleaved[fused].values())))
        for module, rows in interleaved[fused].items():
            yield name.replace(fused, module), tensor.with_rows(rows)


def stays_on_host(name: str) -> bool:
    """An n-gram table is read from its file, and the MTP head is loaded only when asked for."""
    return bool(NGRAM_TENSOR.fullmatch(name)) or name.startswith(_DRAFTER)


def is_used(model: Transformer | MTPHead, name: str) -> bool:
    """False for a tensor that is valid in the checkpoint, but is not loaded into this module."""
    if isinstance(model, MTPHead):
        return name.startswith(_DRAFTER)
    config = model.config
    if table := NGRAM_TENSOR.fullmatch(name):
        return config.ngrams is None or int(table[1]) not in config.ngrams.layers
    if name.startswith(_TOWER):
        return config.vision is not None or not FAMILIES[config.family].may_have_tower
    is_tied_copy = name.startswith("lm_head.") and config.tied_embeddings
    return not (is_tied_copy or (name.startswith(_DRAFTER) and config.delta is not None))


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        hints = {_TOWER: ". Try --text-only", _DRAFTER: ". Try --speculate lookup"}
        hint = "".join(hints[part] for part in hints if all(n.startswith(part) for n in names))
        raise CheckpointError(
            f"the checkpoint {fault} tensors: {', '.join(names[:_NAMES_SHOWN])}{more}{hint}"
        )
