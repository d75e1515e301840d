"""The room for a model's LoRA adapters. It is fixed, so that loading one compiles no step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from callwright.model.layers.linear import Dense, Linear
from callwright.model.layers.lora import LowRank
from callwright.model.sharding.partition import Split
from callwright.model.transformer import Transformer


class AdapterSizes(NamedTuple):
    slots: int
    rank: int
    expert_rank: int  # 0 for no adapters on the routed experts, which take the most memory by far


class Adapters(nnx.Module):
    """The factors of a gate and up projection have twice the rank: the gate's, then the other's."""

    def __init__(self, model: Transformer, sizes: AdapterSizes) -> None:
        self.sizes = sizes
        self.factors: nnx.Dict[LowRank] = nnx.Dict()
        for name, module in adaptable(model):
            stack: tuple[int | Split, ...]
            if isinstance(module, Dense):
                stack, sides = module.matrices.splits[:1], module.matrices.splits[1:]
            else:
                stack = module.layer_count, *filter(None, [module.experts])
                sides = module.outputs, module.inputs
            rank = (sizes.rank, sizes.expert_rank)[len(stack) - 1] * (1 + name.endswith("gate_up"))
            if rank:
                self.factors[name] = LowRank(stack, sizes.slots, rank, sides, model.precision.dtype)

    def of(self, model: Transformer) -> dict[int, LowRank]:
        """The factors by the `id` of each of this very model's modules."""
        return {
            id(one): self.factors[name] for name, one in adaptable(model) if name in self.factors
        }


def adaptable(model: Transformer) -> Iterator[tuple[str, Linear | Dense]]:
    """The matrices of the decoder's layers, by name."""
    shared = model.experts.shared if model.experts else None
    owners: dict[str, Any] = {name: vars(model)[name] for name in ("attention", "delta", "dense")}
    for prefix, owner in (owners | {"experts": model.experts, "shared": shared}).items():
        for name, module in sorted(vars(owner).items()) if owner else ():
            if isinstance(module, Linear | Dense):
                yield f"{prefix}/{name}", module
