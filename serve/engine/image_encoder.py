"""Runs the vision tower, and keeps its last few results: an image may span several steps."""

from collections import OrderedDict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from callwright.kernels_pallas.kernels import compiler_options
from callwright.model.transformer import Transformer
from callwright.model.vision import Patches, VisionTower, cut_patches
from callwright.serve.engine.images import Image, ImageFormat

_KEPT = 4


class ImageEncoder:
    def __init__(self, model: Transformer, form: ImageFormat, step_sizes: Sequence[int]) -> None:
        """It compiles without running: on a CPU, the largest image takes minutes."""
        self._tower, self._form = model.vision, form
        self._kept: OrderedDict[bytes, np.ndarray] = OrderedDict()
        run = jax.jit(
            VisionTower.__call__, compiler_options=compiler_options(jax.default_backend())
        )
        smallest = np.zeros((form.token_side, form.token_side, 3), np.uint8)
        self._compiled = {
            size: run.lower(self._tower, self._patches(smallest, size)).compile()
            for size in tqdm(form.buckets, desc="Compiling the vision tower", unit="shape")
        }
        depth, hidden = 1 + len(form.vision.deep_layers), model.config.hidden_size
        self.blanks = {
            size: jnp.zeros((depth, size, hidden), model.precision.dtype) for size in step_sizes
        }
        """For each size of step, the features when it has no image."""

    def encode(self, image: Image) -> np.ndarray:
        """[1 + deep layers, tokens and then padding, hidden]."""
        if (features := self._kept.pop(image.digest, None)) is None:
            tokens = image.pixels[..., 0].size // self._form.token_side**2
            size = next(size for size in self._compiled if size >= tokens)
            features = np.asarray(
                self._compiled[size](self._tower, self._patches(image.pixels, size))
            )
        self._kept[image.digest] = features
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return features

    def _patches(self, pixels: np.ndarray, size: int) -> Patches:
        form = self._form
        normalized = (pixels / np.float32(255) - np.array(form.mean)) / np.array(form.deviation)
        return cut_patches(normalized.astype(np.float32), form.vision, size)
