"""Packs known matrices with libraries that are too heavy to install for every test.

pip install gptqmodel==7.7.0 autoawq==0.2.9 nvidia-modelopt && python -m tests.data.packed.write
"""

import importlib.util
import sys
import types

import safetensors.torch
import torch

from tests.model.quantized_checkpoints import (
    FOLDER,
    GROUP,
    MATRICES,
    SCATTERED_GROUPS,
    SIDE,
    known_matrix,
)


def linear_of(number, **options):
    matrix, scales, zeros = (torch.tensor(part) for part in known_matrix(number, **options))
    linear = torch.nn.Linear(SIDE, SIDE, bias=False)
    linear.weight.data = matrix
    return linear, scales, zeros


def gptq(number, *, symmetric, version, bits=4, act_order=False):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": act_order}
    packed = TorchLinear(**settings, in_features=SIDE, out_features=SIDE, bias=False)
    groups = torch.tensor(SCATTERED_GROUPS) if act_order else torch.arange(SIDE) // GROUP
    parts = linear_of(number, symmetric=symmetric, bits=bits, act_order=act_order)
    packed.pack_original(*parts, groups.int())
    if version == 1:
        convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(**settings))
    return packed.state_dict()


def awq(number):
    # The package's own __init__ imports models that transformers 5 no longer has.
    package = types.ModuleType("awq")
    package.__path__ = importlib.util.find_spec("awq").submodule_search_locations
    package.__spec__ = importlib.util.find_spec("awq")
    sys.modules["awq"] = package
    from awq.modules.linear.gemm import WQLinear_GEMM

    linear, scales, zeros = linear_of(number, symmetric=False)
    return WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T).state_dict()


def modelopt_nvfp4(number):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    if number:
        return {}  # one is enough, since its dequantized numbers are stored too
    matrix = linear_of(number, symmetric=False)[0].weight.data
    packed, scales, whole = NVFP4QTensor.quantize(matrix, 16)
    sizes = {"scale": scales, "double_scale": whole, "block_sizes": {-1: 16}}
    return {
        "weight": packed._quantized_data,
        "weight_scale": scales,
        "weight_scale_2": whole,
        "dequantized": packed.dequantize(torch.float32, **sizes),
    }


PACKERS = {
    "gptq": lambda number: gptq(number, symmetric=True, version=1),
    "gptq-asymmetric": lambda number: gptq(number, symmetric=False, version=1),
    "gptq-v2": lambda number: gptq(number, symmetric=False, version=2),
    "gptq-int8": lambda number: gptq(number, symmetric=False, version=1, bits=8),
    "gptq-act-order": lambda number: gptq(number, symmetric=False, version=1, act_order=True),
    "awq": awq,
    "modelopt-nvfp4": modelopt_nvfp4,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PACKERS:
        tensors = {
            f"{number}.{part}": tensor.contiguous()
            for number in range(MATRICES)
            for part, tensor in PACKERS[name](number).items()
        }
        safetensors.torch.save_file(tensors, FOLDER / f"{name}.safetensors")
