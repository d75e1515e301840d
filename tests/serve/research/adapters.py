"""Adapters that PEFT itself writes."""

import copy

import peft
import torch

from tests.checkpoints import reference_model

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def write_adapter(base, folder, seed=0, **settings):
    """Returns the adapted model, as PEFT runs it."""
    model = copy.deepcopy(reference_model(base))
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted
