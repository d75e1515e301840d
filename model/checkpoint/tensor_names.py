"""A tensor's name as transformers would have it."""

import re

# What torch.compile, PEFT, DDP and other training tools leave in the names of tensors.
_TRAINING_MARKS = {
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.": "",
    r"^(module\.|base_model\.model\.)+": "",
    r"(language_model\.)+": "language_model.",
    r"^(model\.)?(language_model\.)?visual\.": "model.visual.",
    r"^(model\.)?(language_model\.)?(?=lm_head\.|mtp\.)": "",
    r"^(model\.)?language_model\.(model\.)?": "model.language_model.",
}


def plain_name(name: str) -> str:
    for mark, plain in _TRAINING_MARKS.items():
        name = re.sub(mark, plain, name)
    return name
