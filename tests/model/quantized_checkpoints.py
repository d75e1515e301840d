"""Tiny checkpoints in each published format, packed by that format's own library."""

import importlib.util
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors.torch
import torch

from tests.checkpoints import edit_json
from tests.conftest import unavailable

FOLDER = Path(__file__).parents[1] / "data" / "packed"
SIDE, GROUP, MATRICES = 160, 32, 3
# Every projection is SIDE by SIDE, so that a few packed matrices can fill a whole model.
SQUARE = {
    "hidden_size": SIDE,
    "moe_intermediate_size": SIDE,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": SIDE // 4,
    "initializer_range": 0.08,
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False}
PACKED = {
    "gptq": _GPTQ | {"sym": True},
    "gptq-asymmetric": _GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}},
    "gptq-v2": _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq-int8": _GPTQ | {"sym": False, "bits": 8, "meta": {"quantizer": ["gptqmodel:7.7.0"]}},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
}


SCATTERED_GROUPS = np.random.RandomState(0).permutation(SIDE) // GROUP


def known_matrix(number, *, symmetric, bits=4, act_order=False):
    """A matrix that so many bits hold exactly, with its scales and zero points [out, groups]."""
    generator, groups = np.random.RandomState(number), (SIDE, SIDE // GROUP)
    levels = generator.randint(0, 2**bits, (SIDE, SIDE))
    scales = generator.uniform(0.005, 0.02, groups).astype(np.float16).astype(np.float32)
    zeros = np.full(groups, 8) if symmetric else generator.randint(0, 2**bits, groups)
    scales /= 2 ** (bits - 4)
    own = SCATTERED_GROUPS if act_order else np.arange(SIDE) // GROUP
    matrix = (levels - zeros[:, own]) * scales[:, own]
    return matrix.astype(np.float32), scales, zeros.astype(np.float32)


def is_projection(name):
    return name.endswith("_proj.weight")


def quantized_twins(original, folder, pack, config, chosen=is_projection):
    """A quantized copy, and a float32 one with the same numbers. `pack` gives both for a tensor."""
    quantized, exact = {}, {}
    for name, tensor in safetensors.torch.load_file(original / "model.safetensors").items():
        parts, exact[name] = pack(name, tensor) if chosen(name) else ({name: tensor}, tensor)
        quantized |= parts
    for kind, tensors in (("quantized", quantized), ("exact", exact)):
        shutil.copytree(original, folder / kind)
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(own, folder / kind / "model.safetensors", {"format": "pt"})
    edit_json(folder / "quantized" / "config.json", quantization_config=config)
    return folder / "quantized", folder / "exact"


def prepacked(kind):
    config = PACKED.get(kind, PACKED["gptq-asymmetric"] | {"desc_act": True})
    how = {"bits": config["bits"], "act_order": config.get("desc_act")}
    tensors = safetensors.torch.load_file(FOLDER / f"{kind}.safetensors")

    def pack(name, _):
        number, module = sum(name.encode()) % MATRICES, name.removesuffix(".weight")
        own = {module + key[1:]: one for key, one in tensors.items() if key[0] == str(number)}
        return own, torch.tensor(known_matrix(number, symmetric=kind == "gptq", **how)[0])

    return pack, dict(config)


def block_fp8():
    """transformers packs only whole blocks, so an edge is padded for it and cut off again."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    packer = Fp8Quantize(
        SimpleNamespace(quantization_config=SimpleNamespace(**config, scale_fmt=None))
    )

    def pack(name, tensor):
        rows, columns = tensor.shape[-2:]
        padded = torch.nn.functional.pad(tensor, (0, -columns % 128, 0, -rows % 128))
        parts = packer.convert({name: padded})
        spread = parts[f"{name}_scale_inv"].repeat_interleave(128, -1).repeat_interleave(128, -2)
        exact = (parts[name].float() * spread)[..., :rows, :columns]
        return parts | {name: parts[name][..., :rows, :columns]}, exact

    return pack, config


def compressed(preset, scale_dtype=torch.bfloat16, **changes):
    if not importlib.util.find_spec("compressed_tensors"):
        unavailable("needs the compressed-tensors library")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    stored_as = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(stored_as)

    def pack(name, tensor):
        block = weights.block_structure or (1, weights.group_size or tensor.shape[1])
        block = tensor.shape if weights.strategy == "tensor" else block
        low, high = (
            sign * torch.max_pool2d(sign * tensor[None], block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, weights)
        if weights.strategy == "tensor":
            scales, zeros = scales.ravel(), zeros.ravel()
        scales = scales.to(scale_dtype)
        given = {"weight": tensor, "weight_scale": scales.float(), "weight_zero_point": zeros}
        parts = compressor.compress(given, scheme)
        exact = compressor.decompress(parts, scheme)["weight"]
        parts |= {"weight_scale": scales, "input_scale": torch.ones(1)}
        return {name.removesuffix("weight") + key: one for key, one in parts.items()}, exact

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored_as, ignore=["lm_head", "re:.*mlp.gate$"]
    )
    return pack, config.model_dump(mode="json")


def compressed_nvfp4():
    _, config = compressed("NVFP4")
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import FP4_E2M1_DATA

    def pack(name, tensor):
        whole = 448 * 6 / tensor.abs().max()
        blocks = tensor.reshape(len(tensor), -1, 16)
        scales = (blocks.abs().amax(-1) / 6 * whole).to(torch.float8_e4m3fn)
        steps = scales.float()[..., None] / whole
        levels = FP4_E2M1_DATA.cast_to_fp4((blocks / steps).clamp(-6, 6))
        parts = {
            "weight_packed": pack_fp4_to_uint8(levels.reshape(tensor.shape)),
            "weight_scale": scales,
            "weight_global_scale": whole[None],
            "input_global_scale": torch.ones(1),
        }
        exact = (levels * steps).reshape(tensor.shape)
        return {name.removesuffix("weight") + key: one for key, one in parts.items()}, exact

    return pack, config


def modelopt_nvfp4():
    tensors = safetensors.torch.load_file(FOLDER / "modelopt-nvfp4.safetensors")

    def pack(name, _):
        own = {name.removesuffix(".weight") + key[1:]: one for key, one in tensors.items()}
        return own, own.pop(name.replace("weight", "dequantized"))

    return pack, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


NVFP4 = {"compressed-tensors": compressed_nvfp4, "ModelOpt": modelopt_nvfp4}
FORMATS = {
    **{kind: lambda kind=kind: prepacked(kind) for kind in PACKED},
    "block fp8": block_fp8,
    "W4A16": lambda: compressed("W4A16", group_size=GROUP),
    "W4A16 asymmetric": lambda: compressed("W4A16_ASYM", torch.float16, group_size=GROUP),
    "W4A16 by channel": lambda: compressed("W4A16", group_size=None, strategy="channel"),
    "W8A16": lambda: compressed("W8A16", group_size=GROUP, strategy="group"),
    "W8A8": lambda: compressed("W8A8"),
    "W8A8 asymmetric": lambda: compressed("W8A8", symmetric=False),
    "FP8 by tensor": lambda: compressed("FP8"),
    "FP8 by channel": lambda: compressed("FP8_DYNAMIC", torch.float32),
    "FP8 by block": lambda: compressed("FP8_BLOCK"),
}
