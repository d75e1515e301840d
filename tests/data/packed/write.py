"""Packs known matrices with GPTQModel and AutoAWQ, which are too heavy to install for every test.

pip install gptqmodel==7.7.0 autoawq==0.2.9 && python -m tests.data.packed.write
"""

import importlib.util
import sys
import types

import safetensors.torch
import torch

from tests.model.quantized_checkpoints import FOLDER, GROUP, MATRICES, SIDE, known_matrix


def linear_of(number, **options):
    matrix, scales, zeros = (torch.tensor(part) for part in known_matrix(number, **options))
    linear = torch.nn.Linear(SIDE, SIDE, bias=False)
    linear.weight.data = matrix
    return linear, scales, zeros


def gptq(number, *, symmetric, version):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": 4, "group_size": GROUP, "sym": symmetric, "desc_act": False}
    packed = TorchLinear(**settings, in_features=SIDE, out_features=SIDE, bias=False)
    groups = torch.arange(SIDE, dtype=torch.int32) // GROUP
    packed.pack_original(*linear_of(number, symmetric=symmetric), groups)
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


PACKERS = {
    "gptq": lambda number: gptq(number, symmetric=True, version=1),
    "gptq-asymmetric": lambda number: gptq(number, symmetric=False, version=1),
    "gptq-v2": lambda number: gptq(number, symmetric=False, version=2),
    "awq": awq,
}

if __name__ == "__main__":
    for name, pack in PACKERS.items():
        tensors = {
            f"{number}.{part}": tensor.contiguous()
            for number in range(MATRICES)
            for part, tensor in pack(number).items()
        }
        safetensors.torch.save_file(tensors, FOLDER / f"{name}.safetensors")
