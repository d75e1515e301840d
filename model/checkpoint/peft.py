"""Reads a LoRA adapter in the format of PEFT, and writes it into a slot of `Adapters`."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from callwright.model.adapters import Adapters, adaptable
from callwright.model.checkpoint.files import local_path, read_json
from callwright.model.checkpoint.formats.safetensors import Tensor, tensors_in
from callwright.model.checkpoint.matching import is_used
from callwright.model.checkpoint.tensor_names import plain_name
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.checkpoint.weight_mapping import WeightMapping, weight_mappings
from callwright.model.errors import CheckpointError
from callwright.model.families import FAMILIES
from callwright.model.layers.linear import Dense
from callwright.model.sharding.parameters import parameters_of, whole_shape
from callwright.model.transformer import Transformer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_([AB])(?:\.\w+)?\.weight")
_OTHER_METHODS = "use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora"
_KEEP_THE_BASE = None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_FUSED_EXPERTS = "gate_up_proj", "down_proj"


class _Update(NamedTuple):
    """The low-rank change to one tensor of the model."""

    target: WeightMapping
    rank: int
    read: Callable[[], tuple[np.ndarray, np.ndarray]]  # [..., rank, in] and scaled [..., out, rank]


class PeftAdapter:
    """Opening one checks every name and shape against the model, and reads no weights."""

    def __init__(self, folder: str | Path, model: Transformer) -> None:
        self._folder = folder = local_path(folder)
        if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
            raise CheckpointError(f"{folder} is not a folder with a PEFT adapter: no {missing[0]}")
        self._config, self._model = read_json(folder / CONFIG), model
        self._check_method()
        self._targets = {
            name: target
            for is_fused in (False, True)
            for name, target in weight_mappings(model, fused_experts=is_fused)
        }
        names = {id(m.matrices if isinstance(m, Dense) else m): n for n, m in adaptable(model)}
        self._updates: dict[tuple[str, int], list[_Update]] = defaultdict(list)  # by layer too
        for module, (down, up) in self._pairs():
            for update in self._updates_of(module, down, up):
                if (name := names.get(id(update.target.owner))) is None:
                    raise self._error(f"it adapts {module}, which is not in a decoder layer")
                self._updates[name, update.target.index[0]].append(update)
        if not self._updates:
            raise self._error("it changes none of this model's layers")

    def ranks(self) -> tuple[int, int]:
        """The `rank` and the `expert_rank` that it needs."""
        ranks = [0, 0]
        for (name, _), updates in self._updates.items():
            is_routed = name in ("experts/gate_up", "experts/down")
            own = (-(-one.rank // one.target.sections) for one in updates)
            ranks[is_routed] = max(ranks[is_routed], *own)
        return ranks[0], ranks[1]

    def check(self, adapters: Adapters) -> None:
        """Reads every weight, so that `write` cannot fail halfway."""
        flags = "--lora-rank", "--lora-expert-rank"
        for flag, needed, room in zip(flags, self.ranks(), adapters.sizes[1:], strict=True):
            if needed > room:
                raise self._error(f"it needs {flag} {needed}, and this engine has {room}")
        updates = (one for own in self._updates.values() for one in own)
        if not all(np.isfinite(factor).all() for one in updates for factor in one.read()):
            raise self._error("some of its weights are not finite")

    def write(self, adapters: Adapters, slot: int, mesh: Mesh) -> Adapters:
        """Replace all that the slot holds. The old module's arrays are given up."""
        loader = WeightLoader(parameters_of(adapters).values(), mesh, in_place=True)
        for name, factors in adapters.factors.items():
            layers, *experts, _, rank, inputs = whole_shape(factors.down)
            for layer in range(layers):
                down = np.zeros((*experts, 1, rank, inputs), np.float32)
                up = np.zeros((*experts, 1, factors.outputs.size, rank), np.float32)
                for update in self._updates.get((name, layer), ()):
                    _place(update, down[..., 0, :, :], up[..., 0, :, :])
                for parameter, piece in (factors.down, down), (factors.up, up):
                    loader.write(parameter, piece, (layer, *[0] * len(experts), slot, 0, 0))
        return loader.finish(adapters)

    def _check_method(self) -> None:
        config = self._config
        if config.get("peft_type", "LORA") != "LORA":
            raise self._error(f"its peft_type is {config['peft_type']}, and not LORA")
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            self._alphas = [(re.compile(rf"(.*\.)?({one})"), alpha) for one, alpha in patterns]
        except (AttributeError, re.error) as error:
            raise self._error(
                "its alpha_pattern must map regular expressions to numbers"
            ) from error
        if used := next(filter(config.get, _OTHER_METHODS), None):
            raise self._error(f"{used} is not supported")
        if (start := config.get("init_lora_weights")) not in _KEEP_THE_BASE:
            raise self._error(f"{start} changed the base model, so convert it to plain LoRA first")

    def _pairs(self) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        """Each adapted module's name, with its A and its B."""
        tensors = {one.name: one for one in tensors_in(self._folder / WEIGHTS)}
        for name, tensor in tensors.items():
            is_head = plain_name(name).startswith("lm_head.")  # it counts even if it is tied
            if not is_head and not is_used(self._model, plain_name(name)):
                continue
            if not (found := _FACTOR.fullmatch(name)):
                raise self._error(f"{name} is not a LoRA factor")
            pair = [
                tensors.get(name.replace(f".lora_{found[2]}", f".lora_{side}")) for side in "AB"
            ]
            if not (pair[0] and pair[1]) or len(tensor.shape) != 2:
                raise self._error(f"{name} is not one of a pair of matrices")
            if found[2] == "A":
                yield found[1], (pair[0], pair[1])

    def _updates_of(self, module: str, down: Tensor, up: Tensor) -> Iterator[_Update]:
        config = self._model.config
        family = FAMILIES[config.family]
        name = family.common_name(plain_name(f"{module}.weight")).removesuffix(".weight")
        # The rows of each of the model's matrices in this one, or the parameters of a module.
        parts: dict[str, Any] = {f"{name}.weight": slice(None), name: slice(None)}
        parts |= {f"{name}.{one}": slice(None) for one in _FUSED_EXPERTS}
        parent, _, leaf = name.rpartition(".")
        interleaved = family.interleaved(config).get(leaf, {})
        parts |= {f"{parent}.{one}.weight": rows for one, rows in interleaved.items()}
        known = {one: self._targets[one] for one in parts if one in self._targets}
        if not known:
            raise self._error(f"it adapts {module}, which this model lacks")

        def fits(target: WeightMapping) -> bool:
            *experts, outputs, inputs = target.shape
            outputs = sum(map(len, interleaved.values())) or outputs
            ranks, is_whole = down.shape[0], down.shape[0] % math.prod(experts) == 0
            return is_whole and (down.shape[1], *up.shape) == (inputs, outputs, ranks)

        fitting = {
            one: target for one, target in known.items() if len(target.shape) > 1 and fits(target)
        }
        if not fitting:
            shapes = " or ".join(str(target.shape) for target in known.values())
            raise self._error(f"{module} has factors {down.shape} and {up.shape}, for {shapes}")
        for one, target in fitting.items():
            experts = target.shape[:-2]
            rank = down.shape[0] // math.prod(experts)
            own = module + one.removeprefix(name).removesuffix(".weight") * (not interleaved)
            read = functools.partial(_read, down, up, parts[one], experts, self._scale(own, rank))
            yield _Update(target, rank, read)

    def _scale(self, module: str, rank: int) -> float:
        """PEFT matches a pattern with the module's name, or with that of a targeted parameter."""
        config, name = self._config, module.removeprefix("base_model.model.")
        parameters = config.get("target_parameters") or ()
        if any(f".{name}.weight".endswith(f".{one}") for one in parameters):
            name += ".weight"
        alphas = (alpha for pattern, alpha in self._alphas if pattern.fullmatch(name))
        if not isinstance(alpha := next(alphas, config.get("lora_alpha")), int | float):
            raise self._error(f"its lora_alpha is {alpha!r}, and not a number")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"the adapter in {self._folder} cannot be loaded: {cause}")


def _read(
    down: Tensor, up: Tensor, rows: Any, experts: tuple[int, ...], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """PEFT stacks experts along the rank: as the outer axis in A, and as the inner one in B."""
    first, second = (one.as_floats().read().astype(np.float32) for one in (down, up))
    second = second[rows].reshape(-1, len(first) // math.prod(experts), *experts)
    second = np.moveaxis(second, -1, 0) if experts else second
    return first.reshape(*experts, -1, first.shape[1]), scale * second


def _place(update: _Update, down: np.ndarray, up: np.ndarray) -> None:
    """Into one layer's factors, in which an up projection has the second half of each side."""
    target, (own_down, own_up) = update.target, update.read()
    down, up = down[target.index[1:]], up[target.index[1:]]
    first_rank = down.shape[-2] // 2 * bool(target.first_row)
    ranks = slice(first_rank, first_rank + update.rank)
    down[..., ranks, : own_down.shape[-1]] = own_down
    for section, rows in enumerate(np.split(own_up, target.sections, axis=-2)):
        first = target.first_row + section * up.shape[-2] // 2
        up[..., first : first + rows.shape[-2], ranks] = rows
