"""Matches a checkpoint's tensors to the model, and refuses those that do not fit."""

import dataclasses
from collections.abc import Mapping

from callwright.model.checkpoint import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.ngram_table import NGRAM_TENSOR
from callwright.model.targets import Target, targets_of
from callwright.model.transformer import Transformer

_NAMES_SHOWN = 5
_TOWER = "model.visual."


def map_tensors(model: Transformer, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Target]:
    """Place a checkpoint's tensors. One that is missing, misshapen or unexpected is an error."""
    family = FAMILIES[model.config.family]

    def common_name(name: str) -> str:
        for own, common in family.renames.items():
            name = name.replace(own, common)
        return name

    stored = {common_name(name): name for name in shapes}
    fused = any(
        name.endswith("experts.gate_up_proj") and name.startswith("model.") for name in stored
    )
    targets = dict(targets_of(model, fused_experts=fused))
    _refuse("lacks", [name for name in targets if name not in stored])
    others = (name for name in stored if name not in targets)
    _refuse("has unexpected", [stored[name] for name in others if not _is_unused(model, name)])

    for name, target in targets.items():
        if (shape := shapes[stored[name]]) == target.shape:
            continue
        if (
            family.may_transpose_experts
            and ".experts." in name
            and (shape[0], *shape[:0:-1]) == target.shape
        ):
            targets[name] = dataclasses.replace(target, shape=shape, axes=(0, 2, 1))
        else:
            raise CheckpointError(
                f"{stored[name]} has the shape {shape}, but config.json implies {target.shape}"
            )
    return {stored[name]: target for name, target in targets.items()}


def _is_unused(model: Transformer, name: str) -> bool:
    """Whether the tensor belongs in the checkpoint, but not on the device."""
    config = model.config
    if table := NGRAM_TENSOR.fullmatch(name):
        return config.ngrams is not None and int(table[1]) in config.ngrams.layers
    if name.startswith(_TOWER):
        return FAMILIES[config.family].may_have_tower and config.vision is None
    is_tied_copy = name == "lm_head.weight" and config.tied_embeddings
    return is_tied_copy or (name.startswith("mtp.") and config.delta is not None)


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        hint = ". Try --text-only" if all(name.startswith(_TOWER) for name in names) else ""
        raise CheckpointError(
            f"the checkpoint {fault} tensors: {', '.join(names[:_NAMES_SHOWN])}{more}{hint}"
        )
