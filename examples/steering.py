"""Activation steering (Turner et al., 2023): adds the difference that two sets of prompts make.

The engine needs `EngineOptions(introspect=True)`.
"""

from collections.abc import Sequence

import numpy as np

from callwright.serve.engine import Engine, Request, Steering


def steering(
    engine: Engine, towards: Sequence[str], away: Sequence[str], layer: int, strength: float = 1
) -> Steering:
    """For `Request(prompt, steering=...)`."""

    def mean_state(texts: Sequence[str]) -> np.ndarray:
        prompts = map(engine.tokenizer.encode, texts)
        asked = [
            Request(one, max_tokens=0, returns=["hidden"], hidden_layer=layer) for one in prompts
        ]
        states = [one.hidden[-1] for one in engine.generate(asked) if one.hidden is not None]
        return np.asarray(np.mean(states, axis=0))

    return Steering(layer, strength * (mean_state(towards) - mean_state(away)))
