"""What a checkpoint says about generating from it."""

from collections.abc import Mapping
from typing import Any

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.errors import CheckpointError
from callwright.sampling.params import SamplingParams
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import named_tokens, tokenizer_of

_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# Special tokens that always end a reply. A base model's files often name only one of them.
_END_MARKS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")


def default_sampling(checkpoint: Checkpoint) -> SamplingParams:
    config = checkpoint.read_json("generation_config.json", required=False)
    settings: dict[str, Any] = {
        key: config[key] for key in _SETTINGS if config.get(key) is not None
    }
    if config.get("do_sample") is False:
        settings["temperature"] = 0.0
    try:
        return SamplingParams(**settings)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"generation_config.json: {error}") from error


def check_sampling_defaults(settings: Mapping[str, Any]) -> None:
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise StartupError(f"--default-sampling takes {', '.join(_SETTINGS)}, not {unknown[0]!r}")
    try:
        SamplingParams(**settings)
    except ValueError as error:
        raise StartupError(f"--default-sampling: {error}") from error


def end_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Three files can name an end token, and real checkpoints do not keep them in step.

    The first is the one that ends a turn.
    """
    tokens = [tokenizer_of(checkpoint).token_id(named_tokens(checkpoint).get("eos_token", ""))]
    generation, model = (
        checkpoint.read_json(name, required=False)
        for name in ("generation_config.json", "config.json")
    )
    for config in (generation, model, model.get("text_config") or {}):
        named = config.get("eos_token_id")
        tokens += named if isinstance(named, list) else [named]
    tokens += map(tokenizer_of(checkpoint).control_tokens.get, _END_MARKS)
    size = tokenizer_of(checkpoint).size
    whole = (int(one) for one in tokens if isinstance(one, int | float) and one % 1 == 0)
    return tuple(dict.fromkeys(one for one in whole if 0 <= one < size))
